"""The command line."""

import argparse
import inspect
import signal
import sys
from pathlib import Path

from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from bench import plots, record, report
from bench.processes import ROOT, BenchError
from bench.results import Outcome, Run
from bench.rows import ROWS


def parse_arguments() -> argparse.Namespace:
    methods = "\n\n".join(f"{name}: {inspect.getdoc(row)}" for name, row in ROWS.items())
    parser = argparse.ArgumentParser(
        prog="python -m bench",
        description="Measures tensorferry beside its peers. A missed target is only reported;\n"
        "a wrong result or a broken row makes the exit status 1.",
        epilog=f"rows:\n\n{methods}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("rows", nargs="*", metavar="ROW", help="default: all of them")
    parser.add_argument("--quick", action="store_true", help="fewer and shorter rounds")
    parser.add_argument("--ours", action="store_true", help="leave the peers out")
    parser.add_argument(
        "--record", action="store_true", help="put these rows' figures and plots into docs/"
    )
    parser.add_argument(
        "--json",
        type=Path,
        default=ROOT / "build/bench/results.json",
        metavar="PATH",
        help="where the results go, with the plots beside them (default: build/bench/results.json)",
    )
    parser.add_argument(
        "--build",
        type=Path,
        default=ROOT / "build/bench",
        metavar="DIR",
        help="a CMake build with -DFERRY_BENCH=ON (default: build/bench)",
    )
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.rows if name not in ROWS]:
        parser.error(f"no row named {', '.join(unknown)}; the rows are {', '.join(ROWS)}")
    if arguments.record:
        try:
            record.check(report.results_json([], quick=arguments.quick, ours_only=arguments.ours))
        except BenchError as error:
            parser.error(str(error))
    return arguments


def run_rows(arguments: argparse.Namespace) -> list[Outcome]:
    """Runs the chosen rows. One that fails does not stop the others."""
    names = arguments.rows or list(ROWS)
    outcomes = []
    # A refresh thread would compete with what is measured, so the display moves between rounds.
    with Progress(
        SpinnerColumn(),
        TimeElapsedColumn(),
        TextColumn("{task.description}"),
        console=Console(stderr=True),
        auto_refresh=False,
        transient=True,
    ) as progress:
        task = progress.add_task("", total=None)
        for number, name in enumerate(names, 1):
            title = f"{number}/{len(names)} {name}"

            def show(step: str, title: str = title) -> None:
                progress.update(task, description=f"{title}: {step}", refresh=True)

            outcome = Outcome(name, method=" ".join((ROWS[name].__doc__ or "").split()))
            try:
                run = Run(arguments.quick, arguments.ours, arguments.build.resolve(), show)
                outcome.figures = ROWS[name](run)
            except BenchError as error:
                outcome.error = str(error)
            progress.console.print(f"{title}: {report.summary(outcome)}", highlight=False)
            outcomes.append(outcome)
    return outcomes


def main() -> int:
    arguments = parse_arguments()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        outcomes = run_rows(arguments)
    except KeyboardInterrupt:
        return 130
    report.print_table(outcomes)
    results = report.results_json(outcomes, quick=arguments.quick, ours_only=arguments.ours)
    report.write_json(arguments.json, results)
    for path in arguments.json, *plots.draw(record.condense(results), arguments.json.parent):
        print(f"Wrote {path}")
    if arguments.record:
        record.update(results)
    return int(any(outcome.error for outcome in outcomes))


if __name__ == "__main__":
    sys.exit(main())
