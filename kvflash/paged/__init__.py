"""KV in pages on any torch device, above a store. May import torch, `BlockStore`, no engine."""

from kvflash.core.errors import naming_extra

with naming_extra("paged", "torch"):
    from kvflash.paged.allocator import PoolFullError
    from kvflash.paged.codecs import Codec
    from kvflash.paged.compression import compress
    from kvflash.paged.layout import Layout, Plane
    from kvflash.paged.order import Order, Request, order_requests
    from kvflash.paged.pool import PagedSequence, PagePool, PoolStats
    from kvflash.paged.step import Step

__all__ = [
    "Codec",
    "Layout",
    "Order",
    "PagePool",
    "PagedSequence",
    "Plane",
    "PoolFullError",
    "PoolStats",
    "Request",
    "Step",
    "compress",
    "order_requests",
]
