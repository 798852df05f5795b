"""A folder uses only the folders that docs/architecture.md lists above it."""

import ast
import re

import pytest
from support import ROOT

TABLE = re.findall(
    r"^\| `(\S+)/` \|", (ROOT / "docs" / "architecture.md").read_text(), re.MULTILINE
)
INCLUDE = re.compile(r'^\s*#\s*include\s*[<"](.+)[>"]', re.MULTILINE)


def layer_of(path):
    (layer,) = (folder for folder in TABLE if path.is_relative_to(ROOT / folder))
    return layer


def includes(path):
    """The files of ours that `path` includes."""
    for name in INCLUDE.findall(path.read_text()):
        places = (folder / name for folder in (path.parent, ROOT / "src", ROOT / "include"))
        yield from [place.resolve() for place in places if place.is_file()][:1]


def test_table_lists_every_folder():
    folders = [*(ROOT / "src").glob("*/"), *(ROOT / "tools").glob("*/")]
    assert {str(folder.relative_to(ROOT)) for folder in folders if folder.is_dir()} <= set(TABLE)


@pytest.mark.parametrize("layer", [folder for folder in TABLE if folder != "python/tensorferry"])
def test_folder_includes_only_what_is_above_it(layer):
    above = TABLE[: TABLE.index(layer)] if layer.startswith("src/") else ["include/ferry"]
    pairs = [(path, used) for path in (ROOT / layer).rglob("*.[ch]") for used in includes(path)]
    assert pairs
    assert [pair for pair in pairs if layer_of(pair[1]) not in [*above, layer]] == []


def test_folder_calls_only_what_is_above_it():
    """A public header declares functions of any layer, so includes alone would not tell."""
    sources = {path: path.read_text() for path in (ROOT / "src").rglob("*.c")}
    definition = re.compile(r"^(?!static|typedef)\w[^(;=]*\b(ferry_\w+)\([^;{]*\{", re.MULTILINE)
    homes = {name: path for path, text in sources.items() for name in definition.findall(text)}
    assert homes["ferry_client_submit"].parent.name == "rpc"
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


def test_package_does_not_import_its_command_or_drop_ins():
    package = ROOT / "python" / "tensorferry"
    outer = {"_cli", "compat"}
    for path in package.rglob("*.py"):
        own = path.relative_to(package).parts[0].replace("__main__.py", "_cli")
        nodes = ast.walk(ast.parse(path.read_text()))
        imports = [ast.unparse(n) for n in nodes if isinstance(n, ast.Import | ast.ImportFrom)]
        assert set(re.findall(r"\w+", " ".join(imports))) & outer <= {own}, path
