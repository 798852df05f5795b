"""Other libraries' interfaces on tensorferry, so that a program changes only its imports.

For `import postman`, write `from tensorferry.compat import postman`.
"""

__all__: list[str] = []
