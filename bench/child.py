"""The child's end of the protocol in `processes`, and the entry point of a Python child."""

import ctypes
import json
import pickle
import resource
import signal
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

PR_SET_PDEATHSIG = 1


def orders() -> Iterator[Any]:
    for line in sys.stdin:
        yield json.loads(line)


def answer(value: object) -> None:
    print(json.dumps(value), file=sys.__stdout__, flush=True)


def answer_times(
    call: Callable[[Any], Any], block: Sequence[Any], check: Callable[[Any], object]
) -> None:
    """Times `call` on each of `block`, and gives each round's last result to `check`."""
    answer("ready")
    for seconds in orders():
        times: list[float] = []
        end = time.perf_counter() + seconds
        while not times or time.perf_counter() < end:
            start = time.perf_counter()
            for argument in block:
                result = call(argument)
            times.append((time.perf_counter() - start) / len(block))
        check(result)
        answer(statistics.median(times))


def die_with_parent() -> None:
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)


def main() -> None:
    die_with_parent()
    _, most_descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_descriptors, most_descriptors))
    sys.stdout = sys.stderr  # A stray print must not pass for an answer.
    function, args, kwargs = pickle.loads(bytes.fromhex(next(orders())))
    function(*args, **kwargs)


if __name__ == "__main__":
    main()
