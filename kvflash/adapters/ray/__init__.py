"""A store on each node of a Ray cluster, and clients that use them as one. May import ray."""

from kvflash.core.errors import naming_extra

with naming_extra("ray", "ray"):
    from kvflash.adapters.ray.control import start, stop
    from kvflash.adapters.ray.fronts import Client, SyncClient, connect, connect_sync

__all__ = ["Client", "SyncClient", "connect", "connect_sync", "start", "stop"]
