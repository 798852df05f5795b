"""Prioritized replay and the model store."""
