"""Every Python block of the README and the docs runs as a script of its own."""

import re
import sys
import textwrap

import pytest
from support import ROOT, Child

BLOCK = re.compile(r"^( *)```python\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)


def blocks():
    for page in [*ROOT.glob("README.md"), *sorted(ROOT.glob("docs/*.md"))]:
        text = page.read_text()
        for match in BLOCK.finditer(text):
            line = text.count("\n", 0, match.start()) + 1
            yield pytest.param(textwrap.dedent(match[2]), id=f"{page.relative_to(ROOT)}:{line}")


def test_readme_has_an_example():
    assert BLOCK.search((ROOT / "README.md").read_text())


@pytest.mark.parametrize("source", list(blocks()))
def test_block_runs(source, tmp_path):
    script = tmp_path / "example.py"
    script.write_text(source)
    with Child(sys.executable, "-X", "faulthandler", script, cwd=tmp_path) as child:
        child.finish()
        assert "Traceback" not in child.errors  # From a thread or a process that it started.
