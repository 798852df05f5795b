"""Signatures as text, such as `float32[?, 128], {mask: bool[tokens], text: str}`."""

import ast
import re
from typing import Any

import numpy as np

import tensorferry as ferry
from tensorferry import _native
from tensorferry._cli.text import UsageError
from tensorferry._value.spec import format_specs

_PLAIN_LEAVES = {"str": str, "bytes": bytes, "none": None}

# With these replaced, a signature is a Python expression. Quoted keys are matched to be kept.
_SHORTHAND = re.compile(r"""("[^"]*"|'[^']*')|(?<=\w)\s*(\[\s*\])|([?*]|-1\b)""")


def parse_dtype(name: str) -> np.dtype[Any]:
    name = name.strip().lower()
    if name not in _native.DTYPES:
        raise UsageError(f"{name!r} is not a dtype; there are {', '.join(_native.DTYPES)}")
    return ferry.Spec((), name).dtype


def parse_signature(text: str) -> tuple[Any, ...]:
    """A nest of specs for each of the comma-separated arguments."""
    source = _SHORTHAND.sub(lambda match: match[1] or ("[()]" if match[2] else "None"), text)
    try:
        tree = ast.parse(f"[{source}]", mode="eval").body
        if isinstance(tree, ast.List):
            return tuple(map(_nest, tree.elts))
    except (SyntaxError, ValueError):
        pass
    raise UsageError(f"cannot read the signature {text!r}; an example is 'float32[?, 3], int64'")


def _nest(node: ast.expr | None) -> Any:
    match node:
        case ast.Constant(value=None):
            return None
        case ast.Name(id=name) if name.lower() in _PLAIN_LEAVES:
            return _PLAIN_LEAVES[name.lower()]
        case ast.Name(id=name):
            return ferry.Spec((), parse_dtype(name))
        case ast.Subscript(value=ast.Name(id=name), slice=axes):
            lengths = axes.elts if isinstance(axes, ast.Tuple) else [axes]
            return ferry.Spec(tuple(map(_length, lengths)), parse_dtype(name))
        case ast.List(elts=items):
            return list(map(_nest, items))
        case ast.Tuple(elts=items):
            return tuple(map(_nest, items))
        case ast.Dict(keys=keys, values=values):
            return {_key(key): _nest(value) for key, value in zip(keys, values, strict=True)}
    raise ValueError


def _length(node: ast.expr) -> int | str | None:
    match node:
        case ast.Name(id=length) | ast.Constant(value=int() | str() | None as length):
            return length
    raise ValueError


def _key(node: ast.expr | None) -> str | int:
    match node:
        case ast.Name(id=key) | ast.Constant(value=str() | int() as key):
            return key
    raise ValueError


def format_signature(signature: tuple[Any, ...] | list[Any]) -> str:
    """In the form that `parse_signature` reads."""
    return ", ".join(format_specs(nest, is_parsable=True) for nest in signature)
