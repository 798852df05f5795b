"""Finds the callables that `ferry serve` is given."""

import contextlib
import functools
import importlib
import importlib.util
import os
import re
import sys
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from tensorferry._cli.text import Failure, UsageError
from tensorferry._graph.computation import Computation

_TARGET = re.compile(
    r"\s*(?:(?P<name>[^=]+?)\s*=\s*)??(?P<source>/.+\.py|[^=]+\.py|\w+(?:\.\w+)*)"
    r"\s*:\s*(?P<attribute>\w+(?:\.\w+)*)(?P<call>\(\))?\s*"
)
_MODEL = re.compile(r"\s*(?:(?P<name>[^=/]+?)\s*=\s*)?(?P<source>.+\.onnx)\s*", re.IGNORECASE)


class Target(NamedTuple):
    name: str
    source: str  # A module's name, or a path that ends in ".py" or ".onnx".
    attribute: str  # Empty for an ONNX model.
    is_factory: bool

    @property
    def is_model(self) -> bool:
        return not self.attribute


def parse(text: str) -> Target:
    match = _TARGET.fullmatch(text)
    if model := _MODEL.fullmatch(text):
        # An equals sign may be part of a path, as in lr=0.1/model.onnx.
        name, source = (None, text) if os.path.exists(text) else model.groups()
        return Target(name or Path(source).stem, source, "", False)
    if not match:
        raise UsageError(
            f"write {text!r} as module:callable or path/to/file.py:callable, or name a .onnx file"
        )
    name = match["name"] or match["attribute"].rpartition(".")[2]
    return Target(name, match["source"], match["attribute"], bool(match["call"]))


def parse_unnamed(name: str, text: str, folder: str) -> Target:
    """A target that is given apart from its name. A relative path starts from `folder`."""
    text = text.strip()
    match = _TARGET.fullmatch(text)
    target = Target(name, text, "", False) if text.lower().endswith(".onnx") else parse(text)
    source = target.source
    if match and match["name"]:  # The equals sign is part of its path.
        source = text.rpartition(":")[0].strip()
    if target.is_model or source.endswith(".py"):
        source = os.path.join(folder, os.path.expanduser(source))
    return target._replace(name=name, source=source)


def load(target: Target, outputs: list[str] | None) -> Callable[..., object]:
    source, attribute = target.source, target.attribute
    if target.is_model:
        return Computation._load(source, outputs, keeps_bytes=False)
    module = _import_file(source) if source.endswith(".py") else _import_module(source)
    try:
        found: Any = functools.reduce(getattr, attribute.split("."), module)
    except AttributeError as error:
        raise Failure(f"cannot serve {source}:{attribute}: {error}") from None
    if target.is_factory:
        with _running_users_code(f"{source}:{attribute}()"):
            found = found()
    if isinstance(found, type):
        raise Failure(
            f"{attribute} is a class; to serve an instance, write '{source}:{attribute}()'"
        )
    if not callable(found):
        raise Failure(f"{source}:{attribute} is not callable: its type is {type(found).__name__}")
    function: Callable[..., object] = found
    return function


def _import_module(name: str) -> ModuleType:
    _make_importable(os.getcwd())
    with _running_users_code(f"importing {name}"):
        try:
            return importlib.import_module(name)
        except ModuleNotFoundError as error:
            if not f"{name}.".startswith(f"{error.name}."):
                raise  # The module is there, but something that it imports is not.
    raise Failure(f"there is no module {name} in the working directory or on Python's path")


def _import_file(source: str) -> ModuleType:
    path = Path(source).expanduser().absolute()
    if not path.is_file():
        raise Failure(f"there is no file {source}")
    _make_importable(os.getcwd())
    _make_importable(str(path.parent))
    # Under its own name where that is free, so that its neighbours and pickles find this copy.
    name = path.stem
    while name in sys.modules:
        file = getattr(sys.modules[name], "__file__", None)
        if file and Path(file).resolve() == path.resolve():
            return sys.modules[name]
        name += "_"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    with _running_users_code(f"importing {source}"):
        spec.loader.exec_module(module)
    return module


def _make_importable(directory: str) -> None:
    if directory not in sys.path:
        sys.path.insert(0, directory)


@contextlib.contextmanager
def _running_users_code(what: str) -> Iterator[None]:
    """Keeps standard output for the address, and shows a traceback without our own frames."""
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    except (Exception, SystemExit) as error:
        report = traceback.TracebackException.from_exception(error)
        ours = (__file__, contextlib.__file__, importlib.__file__, "<frozen importlib")
        report.stack[:] = [frame for frame in report.stack if not frame.filename.startswith(ours)]
        sys.stderr.writelines(report.format())
        raise Failure(f"{what} failed") from None
