"""The child's end of the protocol in `processes`, and the entry point of a Python child."""

import ctypes
import json
import pickle
import resource
import signal
import sys
from collections.abc import Iterator
from typing import Any

PR_SET_PDEATHSIG = 1


def orders() -> Iterator[Any]:
    for line in sys.stdin:
        yield json.loads(line)


def answer(value: object) -> None:
    print(json.dumps(value), file=sys.__stdout__, flush=True)


def main() -> None:
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    _, most_descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_descriptors, most_descriptors))
    sys.stdout = sys.stderr  # A stray print must not pass for an answer.
    function, args, kwargs = pickle.loads(bytes.fromhex(next(orders())))
    function(*args, **kwargs)


if __name__ == "__main__":
    main()
