"""Eviction policies: pure logic, no I/O. May import `core`."""
