"""`ferry bench`."""

import argparse
import functools
import json
import math
import sys
import time
from typing import Any

import numpy as np

import tensorferry as ferry
from tensorferry._cli import arguments, flags
from tensorferry._cli.call import describe_method
from tensorferry._cli.load import Load
from tensorferry._cli.text import Failure, describe_error, format_number, format_seconds, one_line
from tensorferry._value.nests import map_leaves

SUMMARY = "put load on a method, and measure throughput and latency"
USAGE = "ADDRESS METHOD [ARG ...]"
HELP = f"""\
Without ARGs it makes them from the method's signature: random floats from 0 to
1, and zeros for integers. Each caller is a thread that calls again as soon as
it has its answer. The exit status is 1 if any call failed.

{arguments.HELP}
examples:
  ferry bench 127.0.0.1:7000 act --concurrency 64 --duration 10
  ferry bench 127.0.0.1:7000 classify image.npy -n 1000 --json
"""

_DURATION = 5.0
_REFRESH = 0.2


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_client_flags(parser)
    arguments.add_flags(parser)
    parser.add_argument(
        "-c",
        "--concurrency",
        type=flags.count,
        default=1,
        metavar="N",
        help="how many calls are in flight (default: 1)",
    )
    parser.add_argument(
        "-d",
        "--duration",
        type=flags.period,
        metavar="SECONDS",
        help=f"stop after this long (default: {_DURATION:g}, unless there is a --count)",
    )
    parser.add_argument("-n", "--count", type=flags.count, metavar="N", help="stop after N calls")
    parser.add_argument(
        "--length",
        type=flags.count,
        default=1,
        metavar="N",
        help="for the axes that the signature leaves open (default: 1)",
    )
    parser.add_argument(
        "--timeout",
        type=flags.period,
        default=30.0,
        metavar="SECONDS",
        help="each call's deadline (default: %(default)g)",
    )
    parser.add_argument("--json", action="store_true", help="print JSON, with times in seconds")


def run(options: argparse.Namespace) -> None:
    given = arguments.read(options)
    duration = options.duration or (math.inf if options.count else _DURATION)
    with flags.connect(options) as client:
        method = describe_method(client, options)
        is_blind = not given and method["signature"] is None
        if given or is_blind:
            args, kwargs = arguments.decode(given, method, options)
        else:
            args = map_leaves(lambda spec: _make_sample(spec, options.length), method["signature"])
            kwargs = {}
        call = functools.partial(client.call, options.method, args, kwargs, timeout=options.timeout)
        load = Load(call, options.count)
        try:
            _drive(load, options, duration)
        finally:
            load.stop(cancel=client.close)
            if load.has_run():
                _print_report(load.report(), client.transport, options)
    _check(load, is_blind)


def _make_sample(spec: Any, length: int) -> Any:
    if isinstance(spec, ferry.Spec):
        shape = [each if isinstance(each, int) else length for each in spec.shape]
        try:
            if spec.dtype.kind in "SU":
                return np.full(shape, "a" * length, f"{spec.dtype.kind}{max(length, 1)}")
            if spec.dtype.kind in "biu":  # Zero is a valid index and a valid label.
                return np.zeros(shape, spec.dtype)
            return np.random.default_rng(0).random(shape, np.float32).astype(spec.dtype)
        except (MemoryError, ValueError) as error:
            raise Failure(f"cannot make a tensor of shape {shape}: {error}") from None
    return "a" * length if spec is str else b"a" * length if spec is bytes else None


def _drive(load: Load, options: argparse.Namespace, duration: float) -> None:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

    with Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TextColumn("{task.fields[status]}", markup=False),
        console=Console(stderr=True, quiet=not sys.stderr.isatty()),
        auto_refresh=False,
        transient=True,
    ) as bar:
        task = bar.add_task(one_line(options.method), total=1, status="")
        load.start(options.concurrency)
        start = time.monotonic()
        while (elapsed := time.monotonic() - start) < duration:
            if load.wait(min(_REFRESH, duration - elapsed)):
                return
            report = load.report()
            ended = report["calls"] + report["errors"]
            done = max(report["seconds"] / duration, ended / (options.count or math.inf))
            rate = format_number(report["calls_per_second"])
            status = f"{rate} calls/s, {report['errors']:,} errors"
            bar.update(task, completed=done, status=status, refresh=True)


def _print_report(
    report: dict[str, Any], transport: str | None, options: argparse.Namespace
) -> None:
    if options.json:
        setting = {"method": options.method, "transport": transport}
        print(json.dumps(setting | {"concurrency": options.concurrency} | report))
        return
    latency = (f"{name} {format_seconds(value)}" for name, value in report["latency"].items())
    kinds = ", ".join(f"{count:,} {kind}" for kind, count in report["errors_by_kind"].items())
    print(f"method      {one_line(options.method)}, {options.concurrency} in flight, {transport}")
    print(f"calls       {report['calls']:,} in {format_seconds(report['seconds'])}")
    print(f"throughput  {format_number(report['calls_per_second'])} calls/s")
    print(f"latency     {'  '.join(latency)}")
    print(f"errors      {kinds or 0}")


def _check(load: Load, is_blind: bool) -> None:
    report = load.report()
    error = load.fatal_error or load.first_error
    if error is None:
        if not report["calls"]:
            raise Failure("no call ended in that time; try a longer --duration")
        return
    cause = describe_error(error)
    if is_blind and not report["calls"] and isinstance(error, ferry.RemoteError):
        cause += " (the method has no signature, so give it ARGs if it takes any)"
    if load.fatal_error:
        raise Failure(cause)
    raise Failure(f"{report['errors']:,} of the calls failed, the first because {cause}")
