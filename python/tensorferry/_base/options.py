"""Defaults and checks for the options that several classes share."""

import contextlib
import re
from collections.abc import Collection
from typing import TypeAlias

from tensorferry import _native
from tensorferry._base.errors import InvalidArgument
from tensorferry._base.tls import Tls, unpack_tls

Count: TypeAlias = float  # An int, or a float without a fraction, such as 1e6.
Size: TypeAlias = float | str  # A number of bytes, or a text such as "2GiB".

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


def read_size(text: str) -> float | None:
    """The bytes that `text` says, or None. K and KiB are 1,024 of them, and KB is 1,000."""
    match = re.fullmatch(r"(.+?)(?:([kmgt])(b|ib)?|b)?", text.strip().lower())
    if match:
        number, prefix, unit = match.groups()
        scale: int = (1000 if unit == "b" else 1024) ** ("kmgt".index(prefix) + 1 if prefix else 0)
        with contextlib.suppress(ValueError):
            if 0 <= (size := float(number) * scale) < 2**63:
                return size
    return None


def check_size(given: Size, name: str, *, may_be_zero: bool = False) -> int:
    """Returns whole bytes. A fraction of one, as `0.8 * memory` has, is dropped."""
    size = read_size(given) if isinstance(given, str) else given
    if size is None:
        raise InvalidArgument(f'{name} must be a size, such as "512MiB", not {given!r}')
    if may_be_zero and size == 0:
        return 0
    if isinstance(size, float) and 0 < size < 1:
        raise InvalidArgument(f"{name} must be at least 1 byte, not {given!r}")
    return _native.check_count(
        size // 1 if isinstance(size, float) and size < 2**63 else size, name
    )


def check_timeout(timeout: float | None) -> float | None:
    return None if timeout is None else _native.check_seconds(timeout, "timeout")


def pack_dialing(
    *,
    connect_timeout: float = CONNECT_TIMEOUT,
    token: str | None = None,
    shared_memory: bool = True,
    max_message_bytes: Size = MAX_MESSAGE_BYTES,
    peer_timeout: float = PEER_TIMEOUT,
    tls: Tls | None = None,
    **others: object,
) -> tuple[object, ...]:
    """Those of a client's options that say how to dial, as the extension takes them."""
    max_message_bytes = check_size(max_message_bytes, "max_message_bytes")
    return connect_timeout, token, shared_memory, max_message_bytes, peer_timeout, unpack_tls(tls)
