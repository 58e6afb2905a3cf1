"""Devices, and waiting for their I/O. May import `core`."""
