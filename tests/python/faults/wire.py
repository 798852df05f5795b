"""A client written from docs/wire.md, which can say what the real one never would."""

import contextlib
import socket
import ssl
import struct
from typing import NamedTuple

import pytest
from support import LINKS, PATIENCE

SOCKET_LINKS = [name for name in LINKS if name not in ("shm", "tcp6")]
on_sockets = pytest.mark.parametrize("link", SOCKET_LINKS)

HELLO = struct.pack("<8s4HQqQ24x", b"\x89FERRY\r\n", 1, 2, 1, 4, 1 << 32, 30 * 10**9, 0)
CALL, REPLY, GOODBYE, CHUNK, CANCEL, PING, CREDIT = range(1, 8)
ITEM, WINDOW, STATE = 9, 10, 12
IN_CHUNKS, IS_ERROR, AS_STREAM = 1, 16, 128
NONE = b"\0"

_HEADER = struct.Struct("<BBBxIQQq")
_CHUNK_BYTES = 1 << 20


class Frame(NamedTuple):
    type: int
    flags: int
    id: int  # For credit, the limit on calls.
    payload: bytes


def tuple_head(count):
    return struct.pack("<BI", 9, count)


def tensor_head(*shape):
    """Of a tensor of uint8."""
    return struct.pack(f"<BBB{len(shape)}q", 6, 5, len(shape), *shape)


def integer(number):
    return struct.pack("<Bq", 2, number)


def frame(kind, number, value=b"", *, flags=0, name=b""):
    """One that holds its value."""
    sizes = (len(name), len(name + value), number, len(value))
    return _HEADER.pack(kind, flags, *sizes, 2**63 - 1) + name + value


def window(number, items, cost):
    return _HEADER.pack(WINDOW, 0, 0, 0, number, cost, items)


def dial(rig, address):
    """A bare socket to one of the rig's servers."""
    if address.startswith("unix:"):
        stream = rig.enter_context(socket.socket(socket.AF_UNIX))
        stream.settimeout(PATIENCE)
        stream.connect(address.removeprefix("unix:"))
        return stream
    host, _, port = address.rpartition(":")
    return rig.enter_context(socket.create_connection((host, int(port)), PATIENCE))


def open_stream(rig, address):
    """A socket on which the next thing to send is a hello."""
    stream = dial(rig, address)
    if tls := rig.client_options.get("tls"):
        context = ssl.create_default_context(cafile=tls.ca)
        name = address.rpartition(":")[0]
        return rig.enter_context(context.wrap_socket(stream, server_hostname=name))
    return stream


def wait_for_hang_up(stream):
    with contextlib.suppress(ConnectionError, ssl.SSLError):
        while stream.recv(1 << 16):
            pass


class Peer:
    """A connection, past its handshake, to a server without a token."""

    def __init__(self, rig, address):
        self.stream = open_stream(rig, address)
        self._input = rig.enter_context(self.stream.makefile("rb"))
        self._last_id = 0
        self.stream.sendall(HELLO)
        assert self._read(len(HELLO))[:8] == HELLO[:8]
        self.stream.sendall(bytes(32))
        assert self._read(88)[0] == 1
        self.stream.sendall(b"\0")
        assert self._read(1) == b"\1"

    def close(self):
        self._input.close()
        self.stream.close()

    def begin_call(self, name, value_bytes):
        self._last_id += 1
        sizes = (len(name), len(name), self._last_id, value_bytes)
        self.stream.sendall(_HEADER.pack(CALL, IN_CHUNKS, *sizes, 2**63 - 1) + name.encode())

    def send_chunks(self, data):
        for start in range(0, len(data), _CHUNK_BYTES):
            chunk = data[start : start + _CHUNK_BYTES]
            self.stream.sendall(_HEADER.pack(CHUNK, 0, 0, len(chunk), self._last_id, 0, 0) + chunk)

    def call(self, name, argument):
        value = tuple_head(1) + argument
        self.begin_call(name, len(value))
        self.send_chunks(value)

    def read_frame(self):
        """The next one that is not about the server's state."""
        kind, flags, _, payload_bytes, number, _, _ = _HEADER.unpack(self._read(_HEADER.size))
        frame = Frame(kind, flags, number, self._read(payload_bytes))
        return self.read_frame() if kind == STATE else frame

    def read_reply(self):
        while (frame := self.read_frame()).type != REPLY:
            assert frame.type != GOODBYE, frame.payload
        return frame

    def read_error(self):
        """The code and the message of the next reply."""
        frame = self.read_reply()
        assert frame.flags & IS_ERROR
        head = struct.Struct("<5x xq 2x xQ")
        code, size = head.unpack_from(frame.payload)
        return code, frame.payload[head.size : head.size + size].decode()

    def _read(self, size):
        data = self._input.read(size)
        assert len(data) == size, "the server hung up"
        return data
