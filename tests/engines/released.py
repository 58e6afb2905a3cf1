"""Blocks as the first release stored them: with no labels and no names, but with a catalog."""

import hashlib


def put_as_released(store, scope, blocks, page=0):
    """`blocks` are by name. The page lists them all, unless it is None."""
    store.put(scope.keys(blocks), blocks.values())
    if page is not None:
        listing = b"".join(len(name).to_bytes(2, "little") + name for name in blocks)
        seed = b"kvflash/catalog/1" + scope.root + page.to_bytes(4, "little")
        store.put([hashlib.sha256(seed).digest()], [listing])
