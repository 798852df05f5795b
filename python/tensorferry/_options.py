"""Defaults and checks that the server, the client and the queue share."""

from collections.abc import Collection

from tensorferry._errors import InvalidArgument

MAX_MESSAGE_BYTES = 4 << 30
MAX_BUFFERED_BYTES = 2 << 30
MAX_PENDING = 65_536
PEER_TIMEOUT = 30.0


def check_choice(given: object, name: str, choices: Collection[str]) -> str:
    """Returns the choice that `given` is, in any letter case."""
    if isinstance(given, str) and given.lower() in choices:
        return given.lower()
    listed = ", ".join(f'"{choice}"' for choice in choices)
    raise InvalidArgument(f"{name} must be one of {listed}, not {given!r}")
