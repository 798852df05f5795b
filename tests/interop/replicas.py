"""A program that starts a replica for each address on its input, and stops the one before it.

It prints each new replica's pid and address. It forks, so that Python starts only once.
"""

import os
import signal
import sys
import time

import numpy as np

import tensorferry as ferry


def tag(numbers):
    time.sleep(0.01)  # So that every client has a call under way at any time, at little cost.
    return np.concatenate([numbers, np.full_like(numbers, os.getpid())], axis=1)


def serve(address):
    server = ferry.Server(address)
    one, two = ferry.Spec((1,), "int64"), ferry.Spec((2,), "int64")
    server.bind("tag", tag, 64, signature=(one,), returns=two)
    server.start()
    print(os.getpid(), server.address, flush=True)
    server.serve()


def main():
    pids = {}
    for address in map(str.strip, sys.stdin):
        host = address.rpartition(":")[0]
        if host in pids:
            os.kill(pids[host], signal.SIGTERM)
            assert os.waitpid(pids[host], 0)[1] == 0
        pids[host] = os.fork()
        if pids[host] == 0:
            serve(address)
            os._exit(0)


if __name__ == "__main__":
    main()
