"""Serving functions, computations and services."""
