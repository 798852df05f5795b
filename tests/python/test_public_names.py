"""A program that is written against one release keeps working in the next."""

import enum
import inspect
import re

import public_names
import pytest
from support import ROOT


@pytest.fixture(scope="module")
def current():
    return public_names.current()


def test_nothing_public_is_removed(current):
    assert public_names.lacking(current, public_names.recorded()) == []


def test_everything_public_is_recorded(current):
    new = public_names.lacking(public_names.recorded(), current)
    assert new == [], "if these are to stay for good, run tests/python/public_names.py"


def test_library_exports_what_its_headers_declare():
    headers = (path for path in (ROOT / "include/ferry").iterdir() if path.name != "group_mpi.h")
    text = "".join(path.read_text() for path in headers)
    declared = re.findall(r"^FERRY_API[^(]*\b(\w+)\(", text, re.MULTILINE)
    assert public_names.c_functions() == set(declared)


def test_every_python_name_has_a_docstring():
    objects = public_names.python_objects()
    named = {
        name: found
        for name, found in objects.items()
        if not isinstance(found, enum.Enum) and (callable(found) or isinstance(found, property))
    }
    # A method may inherit its docstring, but a class says what sets it apart.
    docs = {name: inspect.getdoc(each) for name, each in named.items()}
    docs |= {name: each.__doc__ for name, each in named.items() if isinstance(each, type)}
    assert [name for name, doc in docs.items() if not doc and "__" not in name] == []
