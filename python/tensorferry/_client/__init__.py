"""Calling a server, and waiting for its replies."""
