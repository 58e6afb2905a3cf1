"""A store on each node of a Ray cluster, and clients that use them as one. May import ray."""

try:
    from kvflash.adapters.ray.control import start, stop
    from kvflash.adapters.ray.fronts import Client, SyncClient, connect, connect_sync
except ModuleNotFoundError as error:
    if error.name != "ray":
        raise
    raise ModuleNotFoundError(
        'ray is not installed; run pip install ".[ray]" in kvflash\'s source', name=error.name
    ) from error

__all__ = ["Client", "SyncClient", "connect", "connect_sync", "start", "stop"]
