"""Executors, sessions with them, and the values and queues that live there."""
