"""Echoes made of the standard library alone."""

import pickle
import socket
from multiprocessing import connection
from pathlib import Path
from typing import Any

import numpy as np

from bench.child import answer
from bench.links import LOOPBACK, Link
from bench.work import Call, Floats, Vector, Work

WAIT_ALL = int(socket.MSG_WAITALL)


class BareTcp(Link[Vector]):
    """Blocking sockets that move a known number of bytes into a reused buffer, with no framing."""

    def serve(self, work: Vector, directory: Path) -> None:
        listener = socket.create_server((LOOPBACK, 0))
        answer(str(listener.getsockname()[1]))
        peer, _ = listener.accept()
        peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        send, receive_into = peer.sendall, peer.recv_into
        buffer = bytearray(work.size_bytes)
        while receive_into(buffer, 0, WAIT_ALL):
            send(buffer)

    def connect(self, work: Vector, address: str) -> Call:
        peer = socket.create_connection((LOOPBACK, int(address)))
        peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        send, receive_into = peer.sendall, peer.recv_into
        buffer = bytearray(work.size_bytes)
        reply = np.frombuffer(buffer, np.float32)

        def call(request: Any) -> Floats:
            send(request)
            receive_into(buffer, 0, WAIT_ALL)
            return reply

        return call


class Pickle(Link[Work]):
    """Pickle protocol 5 over `multiprocessing.connection`, on a Unix socket."""

    def serve(self, work: Work, directory: Path) -> None:
        handler = work.handler()
        listener = connection.Listener(str(directory / "pickle"))
        answer(listener.address)
        peer = listener.accept()
        while True:
            peer.send_bytes(pickle.dumps(handler(peer.recv()), protocol=5))

    def connect(self, work: Work, address: str) -> Call:
        peer = connection.Client(address)

        def call(request: Any) -> Any:
            peer.send_bytes(pickle.dumps(request, protocol=5))
            return peer.recv()

        return call
