"""Specs, nests and tensors, on their way to and from the extension and files."""
