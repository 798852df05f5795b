"""A folder uses only the folders that docs/architecture.md lists above it."""

import ast
import collections
import re

import pytest
from support import ROOT

PAGE = (ROOT / "docs" / "architecture.md").read_text()
TABLE = re.findall(r"^\| `(\S+)/` \|", PAGE, re.MULTILINE)
BINDING = ROOT / "python" / "ext"
PACKAGE = ROOT / "python" / "tensorferry"
PARTS = re.findall(r"^\| `(\w+)` \|", PAGE.partition("## The Python package")[2], re.MULTILINE)
INCLUDE = re.compile(r'^\s*#\s*include\s*[<"](.+)[>"]', re.MULTILINE)


def layer_of(path):
    return max((folder for folder in TABLE if path.is_relative_to(ROOT / folder)), key=len)


def includes(path):
    """The files of ours that `path` includes."""
    for name in INCLUDE.findall(path.read_text()):
        own = (BINDING,) if path.is_relative_to(BINDING) else ()
        places = (folder / name for folder in (path.parent, *own, ROOT / "src", ROOT / "include"))
        yield from [place.resolve() for place in places if place.is_file()][:1]


def test_table_lists_every_folder():
    paths = [path for top in ("src", "tools") for path in (ROOT / top).rglob("*.[ch]")]
    for folder in {path.parent for path in paths}:
        layer = layer_of(folder)
        (row,) = re.findall(rf"^\| `{layer}/` .*", PAGE, re.MULTILINE)
        assert folder == ROOT / layer or f"`{folder.name}/`" in row


def test_no_folder_has_many_more_than_twenty_modules():
    tops = ("src", "tools", "python", "tests", "bench")
    paths = [path for top in tops for path in (ROOT / top).rglob("*")]
    modules = {path.with_suffix("") for path in paths if path.suffix in (".c", ".h", ".py")}
    counts = collections.Counter(module.parent for module in modules)
    assert {folder: count for folder, count in counts.items() if count > 22} == {}


@pytest.mark.parametrize("layer", [folder for folder in TABLE if folder != "python/tensorferry"])
def test_folder_includes_only_what_is_above_it(layer):
    above = TABLE[: TABLE.index(layer)] if layer.startswith("src/") else ["include/ferry"]
    paths = [path for path in (ROOT / layer).rglob("*.[ch]") if layer_of(path) == layer]
    pairs = [(path, used) for path in paths for used in includes(path)]
    assert pairs
    assert [pair for pair in pairs if layer_of(pair[1]) not in [*above, layer]] == []


def test_folder_calls_only_what_is_above_it():
    """A public header declares functions of any layer, so includes alone would not tell."""
    sources = {path: path.read_text() for path in (ROOT / "src").rglob("*.c")}
    definition = re.compile(r"^(?!static|typedef)\w[^(;=]*\b(ferry_\w+)\([^;{]*\{", re.MULTILINE)
    homes = {name: path for path, text in sources.items() for name in definition.findall(text)}
    assert homes["ferry_client_submit"].parent.name == "client"
    upward = [
        (str(path.relative_to(ROOT)), name)
        for path, text in sources.items()
        for name in set(re.findall(r"\bferry_\w+", re.sub(r'//.*|"(?:\\.|[^"\\\n])*"', "", text)))
        & homes.keys()
        if TABLE.index(layer_of(homes[name])) > TABLE.index(layer_of(path))
    ]
    assert upward == []


def test_core_never_includes_python():
    paths = [path for folder in ("include", "src") for path in (ROOT / folder).rglob("*.[ch]")]
    assert [path for path in paths if "Python.h" in INCLUDE.findall(path.read_text())] == []


def imported_parts(node):
    """The parts of the package that `node` imports when it runs."""
    if isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING":
        return
    if isinstance(node, ast.Import | ast.ImportFrom):
        prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
        for package, *rest in ((prefix + alias.name).split(".") for alias in node.names):
            if package == "tensorferry" and rest[:1] != ["_native"]:
                # The top level has the public names of all the parts down to "federated".
                yield rest[0] if rest and rest[0] in PARTS else "federated"
    for child in ast.iter_child_nodes(node):
        yield from imported_parts(child)


def test_table_lists_every_part_of_the_package():
    parts = {path.relative_to(PACKAGE).parts[0] for path in PACKAGE.rglob("*.py")}
    assert {part.removesuffix(".py") for part in parts} == {
        *PARTS,
        "__init__",
        "__main__",
        "_hooks",
    }


def test_part_of_the_package_imports_only_what_is_above_it():
    upward = [
        (str(path.relative_to(PACKAGE)), used)
        for index, part in enumerate(PARTS)
        for path in [*PACKAGE.glob(f"{part}.py"), *PACKAGE.glob(f"{part}/*.py")]
        for used in imported_parts(ast.parse(path.read_text()))
        if used not in PARTS[: index + 1]
    ]
    assert upward == [
        ("_graph/dispatch.py", "_executor"),  # For the default session.
        ("engines/_iree_worker.py", "federated"),  # A program of its own, which nothing imports.
    ]
