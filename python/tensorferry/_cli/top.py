"""`ferry top`."""

import argparse
import itertools
import json
import sys
import time

import tensorferry as ferry
from tensorferry._cli import flags
from tensorferry._cli.readings import Reading, Watcher
from tensorferry._cli.text import describe_error

SUMMARY = "watch a server's rates, batch sizes, and queue and handler times"
USAGE = "ADDRESS"
HELP = """\
The figures cover the latest interval. `batch` is the mean number of rows in a
run of the handler, `queue` a call's wait for that run, and `handler` the run
itself. `busy` is the share of the time in the handler, 100% for each thread.
A line below the table names the argument that kept a method's calls from
sharing a batch. Workers and replicas are added up, and each has a line of its
own. A narrow terminal shows fewer columns. Press q to leave.
Each replay buffer and rollout queue has a line above the table, with its size,
its ratio of samples to inserts, and how much of the time each side waits.

examples:
  ferry top 127.0.0.1:7000
  ferry top 10.0.0.1:7000,10.0.0.2:7000
  ferry top 127.0.0.1:7000 --interval 60 >> load.log
  ferry top 127.0.0.1:7000 --json | jq .methods.act.queue_time.p99
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_client_flags(parser)
    parser.add_argument(
        "-i",
        "--interval",
        type=flags.period,
        default=1.0,
        metavar="SECONDS",
        help="the time that a reading covers (default: 1)",
    )
    parser.add_argument(
        "-n", "--count", type=flags.count, metavar="N", help="print N readings and exit"
    )
    parser.add_argument(
        "--json", action="store_true", help="print one reading as JSON, or with -n one a line"
    )


def run(options: argparse.Namespace) -> None:
    with flags.connect(options) as client:
        watcher = Watcher(client, options.connect_timeout)
        watcher.read()
        if options.json:
            for _ in range(options.count or 1):
                print(json.dumps(_next_reading(watcher, options)), flush=True)
            return
        from tensorferry._cli import dashboard

        if options.count is None and dashboard.can_fill_screen():
            dashboard.fill_screen(watcher, options.address, options.interval)
            return
        for _ in range(options.count) if options.count else itertools.count():
            dashboard.print_reading(_next_reading(watcher, options), options.address)


def _next_reading(watcher: Watcher, options: argparse.Namespace) -> Reading:
    """Outlasts a restart, unless the run is meant to end by itself."""
    has_complained = False
    while True:
        time.sleep(options.interval)
        try:
            if reading := watcher.read():
                return reading
        except ferry.Error as error:
            if options.json or options.count:
                raise
            if not has_complained:
                print(f"ferry: {describe_error(error)}; still trying", file=sys.stderr)
            has_complained = True
