"""How the benchmarks' figures get into the docs."""

import shutil

import pytest
from bench import record, report, tables
from bench.processes import ROOT, BenchError
from bench.results import Comparison, Figure, Outcome, Point, Reading


@pytest.fixture
def root(tmp_path):
    for path in record.RECORD, record.PAGE:
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / path, tmp_path / path)
    return tmp_path


def results_of(**rows):
    """A row is a list of figures, or the text of its error."""
    outcomes = [
        Outcome(name, "", error=row) if isinstance(row, str) else Outcome(name, "", row)
        for name, row in rows.items()
    ]
    results = report.results_json(outcomes, quick=False, ours_only=False)
    return results | {"hardware": record.load(ROOT)["hardware"]}


def test_page_shows_the_recorded_figures():
    text = (ROOT / record.PAGE).read_text(encoding="utf-8")
    assert tables.fill(text, record.load(ROOT)) == text, "run `python -m bench.record`"


def test_rows_that_ran_replace_theirs_and_leave_the_rest(root):
    peer = Comparison("a snail", Reading([24690.0]), ratio=2.0, target=3)
    curve = [
        Figure("", "calls/s", Reading([rate]), point=Point("by sea", size, f"{size} boats"))
        for size, rate in ((2, 70.0), (20, 5432.1))
    ]
    small = Figure("a letter", "µs", Reading([1.0, 12345.0, 1e9]), [peer])
    record.update(results_of(small=[small], large="it broke", **{"growth-clients": curve}), root)

    before, after = record.load(ROOT)["rows"], record.load(root)["rows"]
    assert {name for name in after if after[name] != before.get(name)} == {
        "small",
        "growth-clients",
    }
    assert after.keys() >= before.keys()
    page = (root / record.PAGE).read_text(encoding="utf-8")
    assert "| `small` | a letter | 12.3 ms | a snail: 24.7 ms | 2 | 3, **missed** |" in page
    assert "| calls/s | 2 boats | 20 boats |\n|---|---|---|\n| by sea | 70 | 5,430 |" in page
    plot = (root / record.RECORD).with_name("headline.svg")
    assert "a snail: 24.7 ms" in plot.read_text(encoding="utf-8")


def test_same_figures_give_the_same_files(root):
    def written():
        record.update(None, root)
        return {path: path.read_bytes() for path in root.rglob("*") if path.is_file()}

    assert written() == written()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"quick": True}, "--quick"),
        ({"ours_only": True}, "--ours"),
        ({"hardware": {"cpu": "an abacus", "cores": 1}}, "another machine"),
    ],
)
def test_run_that_cannot_be_compared_is_refused(root, change, message):
    with pytest.raises(BenchError, match=message):
        record.update(results_of() | change, root)
