"""Ops, and tracing them into computations."""
