"""`ferry call`."""

import argparse
import sys
from typing import Any

import tensorferry as ferry
from tensorferry._cli import arguments, flags, results
from tensorferry._cli.text import Failure, one_line

SUMMARY = "call a method and print or save its result"
USAGE = "ADDRESS METHOD [ARG ...]"
HELP = f"""\
{arguments.HELP}
examples:
  ferry call 127.0.0.1:7000 add 2 b=3
  ferry call 127.0.0.1:7000 act '{{"obs": [0.5, 1.5], "done": false}}'
  ferry call 127.0.0.1:7000 classify image.npy -o scores.npy
  jq .obs step.json | ferry call 127.0.0.1:7000 act -
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_client_flags(parser)
    arguments.add_flags(parser)
    parser.add_argument(
        "-o", "--output", default="-", metavar="FILE", help="save the result: .json, .npy or .npz"
    )
    parser.add_argument(
        "--timeout", type=flags.period, metavar="SECONDS", help="the deadline (default: none)"
    )
    parser.add_argument(
        "--traceback", action="store_true", help="show the traceback of a handler that raises"
    )


def run(options: argparse.Namespace) -> None:
    given = arguments.read(options)
    with results.open_output(options.output) as save, flags.connect(options) as client:
        args, kwargs = arguments.decode(given, describe_method(client, options), options)
        try:
            result = client.call(options.method, args, kwargs, timeout=options.timeout)
        except ferry.RemoteError as error:
            if options.traceback:
                for line in error.traceback.splitlines():
                    print(one_line(line), file=sys.stderr)
            raise
        except (OverflowError, TypeError, UnicodeError) as error:
            raise Failure(error) from None
        save(result)


def describe_method(client: ferry.Client, options: argparse.Namespace) -> dict[str, Any]:
    """For a name that is not listed, the call itself will say which ones are near."""
    methods = client.methods(timeout=options.connect_timeout)
    return methods.get(options.method, {"signature": None, "parameters": ()})
