"""Values in files."""

import contextlib
import errno
import os
from collections.abc import Iterator
from typing import Any

from tensorferry import _native
from tensorferry._base.errors import Code, Error, InvalidArgument, NotFound, make_error
from tensorferry._value.converters import choose_converter

Path = str | bytes | os.PathLike[str] | os.PathLike[bytes]


class FileNotFound(NotFound, FileNotFoundError):
    """A file, or the folder to save one in, is missing."""


class FileForbidden(Error, PermissionError):
    """The process may not read or write a file."""

    code = Code.PERMISSION_DENIED


_CODES = {
    errno.ENOENT: Code.NOT_FOUND,
    errno.EACCES: Code.PERMISSION_DENIED,
    errno.EISDIR: Code.INVALID_ARGUMENT,
}


@contextlib.contextmanager
def file_at(path: Path) -> Iterator[bytes]:
    """Gives `path` to the extension, and makes its errors the builtin ones as well."""
    name = os.fsencode(path)
    if b"\0" in name:
        raise InvalidArgument("path must not contain a zero byte")
    try:
        yield name
    except Error as error:
        for kind, number in (FileNotFound, errno.ENOENT), (FileForbidden, errno.EACCES):
            if error.code == kind.code:
                builtin = kind(*error.args)
                builtin.errno = number
                raise builtin from None
        raise


def read_file(path: Path) -> bytes:
    """The bytes of a file of any format, with the errors of `load`."""
    with file_at(path) as name:
        try:
            with open(name, "rb") as file:
                return file.read()
        except OSError as error:
            code = _CODES.get(error.errno or 0, Code.FAILED_PRECONDITION)
            message = f"cannot read {os.fsdecode(name)}: {error.strerror}"
            raise make_error(code, message, False, None) from None


def save(path: Path, value: object, *, timeout: float | None = None) -> None:
    """Writes a value to a file, whole or not at all, and returns once it is on the disk.

    A value is whatever a call can send, such as a `state_dict()`. Nothing is pickled.
    """
    if not isinstance(path, str | bytes | os.PathLike):
        raise TypeError(
            f"save takes the path and then the value, not a {type(path).__name__} first"
        )
    with file_at(path) as name:
        _native.save(name, value, timeout)


def load(
    path: Path, *, tensors: str | None = None, device: object = None, timeout: float | None = None
) -> Any:
    """Reads the value that `save` wrote.

    A damaged or foreign file is `DataLoss`, and a missing one both `NotFound` and
    `FileNotFoundError`.

    Args:
        path: The file.
        tensors: "numpy" (the default), "torch" or "jax".
        device: Where the tensors go, such as "cuda". It implies torch in place of NumPy.
        timeout: The seconds after which it gives up with `DeadlineExceeded`.
    """
    converter = choose_converter(tensors, device, "numpy")
    with file_at(path) as name:
        return _native.load(name, converter, timeout)
