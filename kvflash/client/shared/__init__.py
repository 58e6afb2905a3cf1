"""The socket transport: what only a client of a shared store needs."""
