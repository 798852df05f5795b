"""The small parts of a function's results, which serve later reductions so that it runs once.

ferry/federated.h has the form of a note, and workers take theirs in C.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from tensorferry.federated._copies import duplicate

_MAX_NOTE_BYTES = 4 << 10
_MAX_NOTES_BYTES = 64 << 20
_NODE_BYTES = 64


class Note(NamedTuple):
    length: int | None  # None if `kept` is the whole result.
    kept: Any  # Or else a list of (key or index, item).


def count_note_bytes(client_count: int, note_count: int) -> int:
    """The most bytes for one note."""
    return min(_MAX_NOTES_BYTES // max(client_count, 1), _MAX_NOTE_BYTES) // max(note_count, 1)


def take_note(value: Any, max_bytes: int) -> Note:
    if _room_after(value, max_bytes) >= 0:
        return Note(None, duplicate(value))
    is_sequence = isinstance(value, list | tuple)
    if not is_sequence and not isinstance(value, Mapping):
        return Note(0, [])
    pairs = enumerate(value) if is_sequence else value.items()
    share = max_bytes // max(len(value), 1)
    kept = [(key, duplicate(item)) for key, item in pairs if _room_after(item, share) >= 0]
    return Note(len(value) if is_sequence else 0, kept)


def read_note(note: Note, keys: set[str | int | None]) -> Any:
    """A stand-in for the result that has these items, where None is all. Raises KeyError."""
    length, kept = note
    if length is None:
        return kept
    items = dict(kept)
    return {key: items[key + length if isinstance(key, int) and key < 0 else key] for key in keys}


def _room_after(value: Any, room: int) -> int:
    """The bytes left after `value`. Negative if it does not fit, or its size is unknown."""
    room -= _NODE_BYTES
    if value is None or isinstance(value, int | float):
        return room
    if isinstance(value, str | bytes):
        return room - len(value)
    if isinstance(value, Mapping):
        room, value = room - _NODE_BYTES * len(value), value.values()
    elif not isinstance(value, list | tuple):
        try:
            return room - int(value.nbytes)
        except Exception:  # A sparse tensor has the attribute, and raises.
            return -1
    for item in value:
        if room < 0:
            break
        room = _room_after(item, room)
    return room
