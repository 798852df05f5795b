"""What programs may rely on: C names, layouts and enumerators, Python names and parameters, flags.

The record holds what the public headers and the docs show. Run this file to write it again. A line
that goes from it breaks programs, and needs an upgrade step in the changelog.
"""

import enum
import importlib
import inspect
import pkgutil
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from support import HERE, ROOT

import tensorferry

RECORD = HERE / "data" / "public-names.txt"
INCLUDE = ROOT / "include"
PROGRAMS = Path(sys.executable).parent
FOR_CONTRIBUTORS = {"architecture", "benchmarks", "testing", "wire"}
PROTOCOLS = {"add", "await", "call", "enter", "getitem", "iter", "len", "matmul", "mul", "sub"}


def output_of(*command):
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def c_functions():
    library = ROOT / "build" / "c" / "libferry.so"
    return set(output_of("nm", "--dynamic", "--defined-only", "-j", library).split())


def preprocessed(include):
    return output_of("cc", "-E", "-dD", "-P", f"-I{include}", include / "ferry" / "ferry.h")


def c_declared():
    """The functions, types, enumerators and macros, but for the headers' guards and helpers."""
    names = re.findall(r"\b(?:FERRY|ferry)_\w+", preprocessed(INCLUDE))
    return {name for name in names if not name.endswith(("_H", "_"))}


def printed_by(statements, include):
    """Runs C statements that each print a line of the record, or add to one."""
    code = ["#include <ferry/ferry.h>", "#include <stdio.h>", "int main(void) {", *statements, "}"]
    with tempfile.TemporaryDirectory() as folder:
        program = Path(folder) / "record"
        program.with_suffix(".c").write_text("\n".join(code))
        output_of("cc", f"-I{include}", program.with_suffix(".c"), "-o", program)
        return parse(output_of(program).strip())


def c_enumerators(include=INCLUDE):
    """Maps each enumerator to its value, which programs have compiled in. Counts may grow."""
    bodies = re.findall(r"enum ferry_\w+ \{(.*?)\}", preprocessed(include), re.DOTALL)
    names = re.findall(r"\bFERRY_\w+", re.sub(r"#.*", "", "\n".join(bodies)))
    names = [name for name in names if not name.endswith("_COUNT")]
    return printed_by((f'printf("\\n{name}: %d", {name});' for name in names), include)


def c_structs(include=INCLUDE):
    """Maps each struct to its size, and its fields at their offsets. `reserved` may shrink."""
    structs = re.findall(r"struct (ferry_\w+) \{(.*?)\}", preprocessed(include), re.DOTALL)
    code = []
    for name, body in structs:
        code.append(f'printf("\\n{name}: %zu", sizeof({name}));')
        for declaration in body.split(";")[:-1]:
            field = re.search(r"\(\*(\w+)\)|(\w+)(?:\[\d+\])?$", declaration)
            if (field := field[1] or field[2]) != "reserved":
                code.append(f'printf(" %zu={field}", offsetof({name}, {field}));')
    return printed_by(code, include)


def python_objects():
    """Maps each public dotted name to its object."""
    walk = pkgutil.walk_packages(tensorferry.__path__, "tensorferry.")
    modules = ["tensorferry", *(each.name for each in walk if "._" not in each.name)]
    objects = {}
    for module in map(importlib.import_module, modules):
        for name in module.__all__:
            found = objects[f"{module.__name__}.{name}"] = getattr(module, name)
            for base in reversed(found.__mro__ if inspect.isclass(found) else ()):
                if base.__module__.startswith("tensorferry"):
                    for member in filter(is_public, [*vars(base), *inspect.get_annotations(base)]):
                        objects[f"{module.__name__}.{name}.{member}"] = getattr(found, member, None)
    return objects


def is_public(member):
    return not member.startswith("_") or (member.strip("_") in PROTOCOLS and member[:2] == "__")


def parameters_of(function):
    """Each way to pass an argument: its name, and its position where it has one."""
    if isinstance(function, enum.EnumType):  # Its signature is Python's, and varies with that.
        return set()
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        return set()
    ways = set()
    for position, each in enumerate(each for each in parameters if each.name != "self"):
        ways.add(
            {
                each.POSITIONAL_ONLY: f"{position}",
                each.POSITIONAL_OR_KEYWORD: f"{position}={each.name}",
                each.VAR_POSITIONAL: "*",
                each.KEYWORD_ONLY: each.name,
                each.VAR_KEYWORD: "**",
            }[each.kind]
        )
    return ways


def flags_of(*command):
    text = output_of(PROGRAMS / command[0], *command[1:], "--help")
    options = "".join(re.findall(r"^  -.*?(?:  |$)", text, re.MULTILINE))
    return set(re.findall(r"(?<= )--?[a-zA-Z][\w-]*", options))


def current():
    """Maps each name to its value, fields, parameters or flags."""
    commands = re.findall(r"^    (\w+)  ", output_of(PROGRAMS / "ferry", "--help"), re.MULTILINE)
    commands = [("ferryd",), ("ferry",), *(("ferry", name) for name in commands)]
    names = {name: set() for name in c_functions() | c_declared()} | c_structs() | c_enumerators()
    names |= {name: parameters_of(found) for name, found in python_objects().items()}
    return names | {" ".join(command): flags_of(*command) for command in commands}


def documented_words():
    """The words in the code of the users' docs."""
    pages = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]
    text = "\n".join(page.read_text() for page in pages if page.stem not in FOR_CONTRIBUTORS)
    code = "\n".join(re.findall(r"```.*?```|`[^`]+`", text, re.DOTALL))
    return {*re.findall(r"\w+", code), *re.findall(r"--?[a-zA-Z][\w-]*", code)}


def shown(names):
    """The names, keywords and flags that the headers or the docs show."""
    words = documented_words()
    kept = {}
    for name, ways in names.items():
        if name.startswith(("ferry_", "FERRY_")):
            kept[name] = ways
        elif all(part in words or part[:2] == "__" for part in re.split(r"[. ]", name)[-2:]):
            kept[name] = {way for way in ways if way[0] in "*0123456789" or way in words}
    return kept


def parse(text):
    lines = (line.partition(":") for line in text.splitlines())
    return {name: set(rest.split()) for name, _, rest in lines}


def recorded():
    return parse(RECORD.read_text())


def lacking(have, want):
    """What of `want` is not in `have`."""
    names = [name for name in want if name not in have]
    return names + [
        f"{name}: {w}" for name in want if name in have for w in want[name] - have[name]
    ]


if __name__ == "__main__":
    record = sorted(shown(current()).items())
    lines = (f"{name}: {' '.join(sorted(ways))}" if ways else name for name, ways in record)
    RECORD.write_text("\n".join(lines) + "\n")
