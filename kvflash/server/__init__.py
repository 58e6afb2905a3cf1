"""One store for all processes of a host. It imports `store` and the layers below that.

The server (`server`, `session`, `placement`, `served`) owns the index and the space. Each client
(`client`, `connector`, `link`, `reader`, `writer`, `pins`, `events`) moves its own payload.
"""
