"""A store on each node of a Ray cluster, and clients that use them as one. May import ray."""

from kvflash.core.errors import naming_extra

with naming_extra("ray", "ray"):
    from kvflash.cluster.api import Client, SyncClient, connect, connect_sync
    from kvflash.cluster.control import start, stop

__all__ = ["Client", "SyncClient", "connect", "connect_sync", "start", "stop"]
