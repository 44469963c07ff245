"""The Python interface, which needs no server."""
