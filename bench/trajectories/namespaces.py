"""A network of only a loopback, for a peer that would listen on every interface.

Both functions need a process that has one thread so far.
"""

import ctypes
import fcntl
import os
import socket
import struct

CLONE_NEWUSER, CLONE_NEWNET = 0x10000000, 0x40000000
SIOCSIFFLAGS, IFF_UP = 0x8914, 1


def call(name: str, *args: int) -> None:
    if getattr(ctypes.CDLL(None, use_errno=True), name)(*args) != 0:
        number = ctypes.get_errno()
        raise OSError(number, f"{name} for a network namespace: {os.strerror(number)}")


def isolate() -> None:
    """Moves this process into a new one. Its user stays the same."""
    ids = {"setgroups": "deny", "uid_map": os.getuid(), "gid_map": os.getgid()}
    call("unshare", CLONE_NEWUSER | CLONE_NEWNET)
    for name, value in ids.items():
        with open(f"/proc/self/{name}", "w") as file:
            file.write(value if isinstance(value, str) else f"{value} {value} 1")
    with socket.socket() as handle:
        fcntl.ioctl(handle, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))


def join(pid: int) -> None:
    """Moves this process into that of another, which has called `isolate`."""
    for name, kind in ("user", CLONE_NEWUSER), ("net", CLONE_NEWNET):
        with open(f"/proc/{pid}/ns/{name}", "rb") as file:
            call("setns", file.fileno(), kind)
