"""A program that is written against one release keeps working in the next."""

import enum
import inspect
import re
import shutil

import public_names
import pytest
from public_names import INCLUDE


@pytest.fixture(scope="module")
def current():
    return public_names.current()


def test_nothing_public_is_removed(current):
    assert public_names.lacking(current, public_names.recorded()) == []


def test_record_holds_what_the_docs_and_headers_show_and_no_more(current):
    assert public_names.recorded() == public_names.shown(current), (
        "run tests/python/public_names.py"
    )


def test_name_or_keyword_that_no_page_shows_is_no_promise():
    names = {"tensorferry.Server.bind": {"0=name", "max_wait", "unheard_of"}}
    names["tensorferry.Server.unheard_of"] = set()
    assert public_names.shown(names) == {"tensorferry.Server.bind": {"0=name", "max_wait"}}


@pytest.mark.parametrize(
    ("fields", "lost"),
    [
        ("uint64_t scope;", {"16", "8=id"}),
        ("uint64_t id; uint64_t scope;", {"0=scope", "8=id"}),
        ("uint64_t scope; uint64_t id; uint64_t more;", {"16"}),
    ],
)
def test_record_notices_a_field_that_goes_or_moves_and_a_struct_that_grows(tmp_path, fields, lost):
    header = shutil.copytree(INCLUDE, tmp_path / "include") / "ferry" / "value.h"
    header.write_text(re.sub(r"(?<=struct ferry_handle \{)[^}]*", fields, header.read_text()))
    changed = public_names.c_structs(tmp_path / "include")
    record = {"ferry_handle": public_names.recorded()["ferry_handle"]}
    assert set(public_names.lacking(changed, record)) == {f"ferry_handle: {way}" for way in lost}


def test_record_notices_enumerators_that_shift(tmp_path):
    header = shutil.copytree(INCLUDE, tmp_path / "include") / "ferry" / "value.h"
    header.write_text(header.read_text().replace("enum ferry_kind {", "enum ferry_kind { FIRST,"))
    changed = public_names.c_enumerators(tmp_path / "include")
    record = {name: public_names.recorded()[name] for name in ("FERRY_KIND_NONE", "FERRY_OK")}
    assert public_names.lacking(changed, record) == ["FERRY_KIND_NONE: 0"]


def uncommented(header):
    """One comment serves the declarations under it, up to the next empty line."""
    found = []
    for paragraph in header.split("\n\n"):
        above = paragraph.partition("\n//")[0] if not paragraph.startswith("//") else ""
        found += re.findall(r"^(?:FERRY_API|typedef|#define FERRY_(?!\w+_H$)).*", above, re.M)
    return found


def test_every_c_name_has_a_comment():
    headers = sorted((INCLUDE / "ferry").iterdir())
    assert [line for path in headers for line in uncommented(path.read_text())] == []
    bare = ["typedef struct ferry_a ferry_a;", "FERRY_API void ferry_b(void);", "#define FERRY_C 1"]
    assert uncommented("\n\n".join(["// A heading.", *bare])) == bare


def test_library_exports_what_its_headers_declare():
    headers = (path for path in (INCLUDE / "ferry").iterdir() if path.name != "group_mpi.h")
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
