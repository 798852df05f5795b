"""Defaults and checks for the options that several classes share."""

from collections.abc import Collection

from tensorferry import _native
from tensorferry._base.errors import InvalidArgument
from tensorferry._base.tls import Tls, unpack_tls

CONNECT_TIMEOUT: float = _native.DEFAULT_CONNECT_TIMEOUT
MAX_MESSAGE_BYTES: int = _native.DEFAULT_MAX_MESSAGE_BYTES
MAX_BUFFERED_BYTES: int = _native.DEFAULT_MAX_BUFFERED_BYTES
MAX_PENDING: int = _native.DEFAULT_MAX_PENDING
PEER_TIMEOUT: float = _native.DEFAULT_PEER_TIMEOUT


def check_choice(given: object, name: str, choices: Collection[str]) -> str:
    """Returns the choice that `given` is, in any letter case."""
    if isinstance(given, str) and given.lower() in choices:
        return given.lower()
    listed = ", ".join(f'"{choice}"' for choice in choices)
    raise InvalidArgument(f"{name} must be one of {listed}, not {given!r}")


def check_timeout(timeout: float | None) -> float | None:
    return None if timeout is None else _native.check_seconds(timeout, "timeout")


def pack_dialing(
    *,
    connect_timeout: float = CONNECT_TIMEOUT,
    token: str | None = None,
    shared_memory: bool = True,
    max_message_bytes: int = MAX_MESSAGE_BYTES,
    peer_timeout: float = PEER_TIMEOUT,
    tls: Tls | None = None,
    **others: object,
) -> tuple[object, ...]:
    """Those of a client's options that say how to dial, as the extension takes them."""
    return connect_timeout, token, shared_memory, max_message_bytes, peer_timeout, unpack_tls(tls)
