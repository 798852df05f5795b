"""Device names, in TensorFlow's grammar."""

import functools
import re
from typing import NamedTuple

from tensorferry._base.errors import InvalidArgument

JOB_NAME = re.compile(r"\w[\w.-]*")
LOCAL_JOB = "localhost"

_NUMBERED = ("replica", "task")
_SHORT_TYPES = ("cpu", "gpu", "tpu")  # These need no "device:".


class DeviceName(NamedTuple):
    """The parts of a name. None is a part that is left open."""

    job: str | None = None
    replica: int | None = None
    task: int | None = None
    kind: str | None = None
    number: int | None = None

    def within(self, outer: "DeviceName") -> "DeviceName":
        """Takes from `outer` the parts that this name leaves open."""
        pairs = zip(self, outer, strict=True)
        return DeviceName._make(theirs if ours is None else ours for ours, theirs in pairs)

    def __str__(self) -> str:
        named = zip(("job", *_NUMBERED), self, strict=False)
        text = "".join(f"/{key}:{part}" for key, part in named if part is not None)
        if self.kind is None:
            return text
        return f"{text}/device:{self.kind}:{'*' if self.number is None else self.number}"


def parse_device_name(name: object) -> DeviceName:
    """Parts may be missing, `*` or in any order. Only a job's name keeps its letter case."""
    if not isinstance(name, str):
        raise TypeError(
            f'a device name is a str, such as "/job:worker/task:1", not {type(name).__name__}'
        )
    return _parse(name)


@functools.lru_cache(maxsize=1024)
def _parse(name: str) -> DeviceName:
    parts: dict[str, object] = {}
    try:
        for text in filter(str.strip, name.split("/")):
            for key, part in _parse_part([word.strip() for word in text.split(":")]).items():
                if parts.setdefault(key, part) != part:
                    raise ValueError(
                        f"it has two {key if key in ('job', *_NUMBERED) else 'device'}s"
                    )
    except ValueError as problem:
        raise InvalidArgument(
            f"{name!r} is not a device name: {problem}. A full one is "
            '"/job:worker/replica:0/task:1/device:CPU:0", and any part may be left out'
        ) from None
    return DeviceName._make(map(parts.get, DeviceName._fields))


def _parse_part(words: list[str]) -> dict[str, object]:
    key, *values = words
    key = key.lower()
    if key in _SHORT_TYPES:
        key, values = "device", words
    if key == "device":
        if len(values) not in (1, 2) or not values[0].isidentifier():
            raise ValueError(f"{':'.join(words)!r} should be like device:CPU:0")
        number = _parse_number(values[1], "device") if len(values) == 2 else None
        return {"kind": values[0].upper(), "number": number}
    if key not in ("job", *_NUMBERED):
        raise ValueError(f"{words[0]!r} is none of job, replica, task, device and cpu")
    if len(values) != 1:
        raise ValueError(f"{':'.join(words)!r} should be {key}: and one value, up to the next /")
    if key in _NUMBERED:
        return {key: _parse_number(values[0], key)}
    if values[0] != "*" and not JOB_NAME.fullmatch(values[0]):
        raise ValueError(f"{values[0]!r} cannot be the name of a job")
    return {key: None if values[0] == "*" else values[0]}


def _parse_number(text: str, what: str) -> int | None:
    if text != "*" and not text.isdecimal():
        raise ValueError(f"a {what} has a number from 0, not {text!r}")
    return None if text == "*" else int(text)
