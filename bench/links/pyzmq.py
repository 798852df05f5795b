"""pyzmq with raw buffers: no pickle, no header, and no `send_multipart`."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import zmq

from bench.child import answer
from bench.links import LOOPBACK, Link
from bench.work import Call, Floats, Vector

# pyzmq's flags are enums, which are slower to pass than ints.
MORE, NOBLOCK = int(zmq.SNDMORE), int(zmq.NOBLOCK)


def open_socket(kind: zmq.SocketType) -> zmq.Socket[bytes]:
    return zmq.Context.instance().socket(kind)


def serve_echo(socket: zmq.Socket[bytes]) -> None:
    send, receive = socket.send, socket.recv
    while True:
        send(receive())


def serve_batches(
    socket: zmq.Socket[bytes],
    handler: Callable[[Floats, list[bytes]], Any],
    length: int,
    batch_size: int,
) -> None:
    """Waits for one request, drains the others that wait, and answers them as one batch.

    The handler gets the batch, and who sent each row.
    """
    inputs = np.empty((batch_size, length), np.float32)
    rows = [row.data for row in inputs]
    send, receive, receive_into = socket.send, socket.recv, socket.recv_into
    while True:
        callers: list[bytes] = []
        try:
            for row in rows:
                callers.append(receive(NOBLOCK if callers else 0))
                receive_into(row)
        except zmq.Again:
            pass
        for caller, output in zip(callers, handler(inputs[: len(callers)], callers), strict=True):
            send(caller, MORE)
            send(output)


@dataclass(frozen=True)
class Zmq(Link[Vector]):
    """PAIR sockets for an echo, and DEALER to ROUTER for batches."""

    tcp: bool = False

    def serve(self, work: Vector, directory: Path) -> None:
        socket = open_socket(zmq.ROUTER if work.batch_size else zmq.PAIR)
        socket.bind(f"tcp://{LOOPBACK}:*" if self.tcp else f"ipc://{directory}/zmq")
        answer(socket.getsockopt_string(zmq.LAST_ENDPOINT))
        if work.batch_size:
            handler = work.handler()
            serve_batches(socket, lambda inputs, _: handler(inputs), work.length, work.batch_size)
        else:
            serve_echo(socket)

    def connect(self, work: Vector, address: str) -> Call:
        socket = open_socket(zmq.DEALER if work.batch_size else zmq.PAIR)
        socket.connect(address)
        send, receive = socket.send, socket.recv

        def call(request: Any) -> Floats:
            send(request)
            return np.frombuffer(receive(), np.float32)

        return call
