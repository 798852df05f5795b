"""The names that public classes and functions go by."""

import sys


def publish(module_name: str) -> None:
    """Makes tracebacks and pickles name a public module, which outlives the private ones."""
    module = sys.modules[module_name]
    for name in module.__all__:
        public = getattr(module, name)
        if getattr(public, "__module__", module_name) != module_name:
            public.__module__ = module_name
