"""One store for all processes of a host: sockets, sessions, the daemon. May import `volume`."""
