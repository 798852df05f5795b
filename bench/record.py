"""Keeps the latest figures of each row in docs/, and writes the tables and plots there from them.

`python -m bench --record` does so after a run. `python -m bench.record RESULTS` takes a run that
is over, and without an argument only writes the tables and plots again.
"""

import argparse
import json
import re
from pathlib import Path
from typing import Any

from bench import plots, tables
from bench.processes import ROOT, BenchError
from bench.tables import Rows

RECORD = Path("docs/benchmarks/results.json")
PAGE = Path("docs/benchmarks.md")


def rounded(value: Any) -> Any:
    """A nest with its floats cut to the digits that are shown, and without None."""
    if isinstance(value, dict):
        return {key: rounded(item) for key, item in value.items() if item is not None}
    return float(f"{value:.3g}") if isinstance(value, float) else value


def condense(results: dict[str, Any]) -> Rows:
    """The medians of the rows that did not fail."""

    def condensed(figure: dict[str, Any]) -> Any:
        peers = {name: peer | {"samples": None} for name, peer in figure["peers"].items()}
        ours = figure["ours"]["median"]
        if figure["limit"] is None:
            return rounded(figure | {"ours": ours, "peers": peers})
        # A count of bytes keeps its digits.
        return rounded(figure) | {"ours": round(ours, 2), "limit": round(figure["limit"], 2)}

    return {
        name: [condensed(figure) for figure in row["figures"]]
        for name, row in results["rows"].items()
        if row["figures"] and not row["error"]
    }


def load(root: Path) -> dict[str, Any]:
    path = root / RECORD
    return json.loads(path.read_text(encoding="utf-8")) if path.exists() else {"rows": {}}


def save(root: Path, record: dict[str, Any]) -> None:
    """A line for each figure, so that a diff reads like the tables."""

    def line(value: object) -> str:
        return json.dumps(value, ensure_ascii=False)

    rows = [
        f"  {line(name)}: [\n" + ",\n".join(f"    {line(each)}" for each in figures) + "]"
        for name, figures in sorted(record["rows"].items())
    ]
    head = "".join(f"{line(key)}: {line(record[key])},\n " for key in ("hardware", "versions"))
    (root / RECORD).parent.mkdir(parents=True, exist_ok=True)
    (root / RECORD).write_text("{" + head + '"rows": {\n' + ",\n".join(rows) + "}}\n", "utf-8")


def hardware_of(results: dict[str, Any]) -> dict[str, Any]:
    return {key: results["hardware"][key] for key in ("cpu", "cores")}


def check(results: dict[str, Any], root: Path = ROOT) -> None:
    """Refuses results that cannot stand beside the recorded ones."""
    if results["quick"] or results["ours_only"]:
        raise BenchError("a run with --quick or --ours cannot be recorded")
    recorded = load(root).get("hardware")
    if recorded not in (None, hardware_of(results)):
        raise BenchError(
            f"{RECORD} has figures from {recorded['cores']} cores of another machine "
            f"({recorded['cpu']}); delete it, and record every row on this one"
        )


def update(results: dict[str, Any] | None, root: Path = ROOT) -> None:
    """Replaces the rows that `results` has, and keeps the others."""
    record = load(root)
    if results:
        check(results, root)
        record["hardware"] = hardware_of(results)
        record["versions"] = {
            name: re.sub(r"\+.*", "", version)
            for name, version in results["versions"].items()
            if version
        }
        record["rows"] |= condense(results)
    elif not record["rows"]:
        raise BenchError(f"{RECORD} is missing: run `python -m bench --record`")
    save(root, record)
    plots.draw(record["rows"], (root / RECORD).parent)
    text = (root / PAGE).read_text(encoding="utf-8")
    (root / PAGE).write_text(tables.fill(text, record), encoding="utf-8")
    shown = tables.names_in(text)
    print(f"Wrote {RECORD}, the plots beside it, and the tables of {PAGE}")
    if hidden := record["rows"].keys() - shown:
        print(f"Recorded, but named by no marker: {' '.join(sorted(hidden))}")
    if missing := shown - record["rows"].keys():
        print(f"Named by a marker, but not recorded: {' '.join(sorted(missing))}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.record", description=__doc__)
    parser.add_argument("results", nargs="?", type=Path, help="such as build/bench/results.json")
    path = parser.parse_args().results
    try:
        update(path and json.loads(path.read_text(encoding="utf-8")))
    except (BenchError, OSError, json.JSONDecodeError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
