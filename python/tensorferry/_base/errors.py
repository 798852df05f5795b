"""The errors, and how an exception travels from a handler to its callers."""

import re
import traceback
from typing import Any

from tensorferry._native import Code as Code

# Of each text that describes an exception. An error must fit where a huge message would not.
_MAX_TEXT_LENGTH = 64 * 1024

_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


Code.__doc__ = "What kind of failure an `Error` is. The numbers are gRPC's."

_FAILURE_CODES = tuple(code for code in Code if code != Code.OK)


class Error(RuntimeError):
    """The base of tensorferry's errors.

    Attributes:
        code: The kind of failure.
        may_have_run: Whether retrying the call could repeat work.
    """

    code: Code = Code.UNKNOWN
    may_have_run: bool = False


class Cancelled(Error):
    """The call or Ref was cancelled, its client closed, or its batch dropped unanswered."""

    code = Code.CANCELLED


class InvalidArgument(Error, ValueError):
    """An argument, or a handler's result, is wrong in a way that no retry cures."""

    code = Code.INVALID_ARGUMENT


class DeadlineExceeded(Error, TimeoutError):
    """A timeout ran out."""

    code = Code.DEADLINE_EXCEEDED


class NotFound(Error):
    """There is no such method, file, task or item, or the value was freed."""

    code = Code.NOT_FOUND


class AlreadyExists(Error):
    """The name or address is taken."""

    code = Code.ALREADY_EXISTS


class ResourceExhausted(Error):
    """A limit was reached. The message says which."""

    code = Code.RESOURCE_EXHAUSTED


class FailedPrecondition(Error):
    """The object is in the wrong state, such as a closed client or a started server."""

    code = Code.FAILED_PRECONDITION


class Unavailable(Error, ConnectionError):
    """The server cannot be reached, is stopping, or was lost during the call."""

    code = Code.UNAVAILABLE


class Unauthenticated(Error):
    """The client and the server do not have the same token, or TLS refused one of them."""

    code = Code.UNAUTHENTICATED


class DataLoss(Error):
    """A file is damaged or foreign, or a session lost a request."""

    code = Code.DATA_LOSS


class QueueClosed(Error):
    """The `BatchQueue` or `FifoQueue` was closed."""

    code = Code.OUT_OF_RANGE


class RemoteError(Error):
    """An exception that a handler raised. One of the classes above arrives as that class too.

    Attributes:
        type_name: The name of its class, such as "KeyError".
        message: Its text.
        traceback: Its formatted traceback, or "" if it had none.
    """

    may_have_run = True

    def __init__(self, message: str = "", type_name: str = "Error", traceback: str = "") -> None:
        super().__init__(message)
        self.message = message
        self.type_name = type_name
        self.traceback = traceback

    def __str__(self) -> str:
        text = _headline(self.code, self.type_name, self.message)
        if self.traceback:
            text += f"\n\nOn the server:\n{self.traceback.rstrip()}"
        return printable(text)


_CLASSES = {kind.code: kind for kind in Error.__subclasses__()}


def _make_remote_class(kind: type[Error]) -> type[RemoteError]:
    """What a handler's `kind` arrives as. It goes by that name, so pickle needs another way."""

    def reduce(error: RemoteError) -> tuple[object, ...]:
        return _make_remote, (kind.code, *error.args), vars(error)

    fields = {"__module__": "tensorferry", "__doc__": kind.__doc__, "__reduce__": reduce}
    return type(kind.__name__, (kind, RemoteError), fields)


_REMOTE_CLASSES = {
    code: _make_remote_class(kind) for code, kind in _CLASSES.items() if kind is not RemoteError
}


def _make_remote(code: Code, *texts: str) -> RemoteError:
    return _REMOTE_CLASSES.get(code, RemoteError)(*texts)


def _headline(code: Code, type_name: str, message: str) -> str:
    """The message, behind the name of the class unless the code says as much."""
    is_implied = code != Code.UNKNOWN and type_name == _CLASSES.get(code, Error).__name__
    return message if is_implied and message else ": ".join(filter(None, (type_name, message)))


def printable(text: str) -> str:
    """Escapes what a terminal would act on or choke on, except newlines and tabs."""
    return _UNPRINTABLE.sub(lambda match: ascii(match.group())[1:-1], text)


def make_error(number: int, message: str, may_have_run: bool, details: object) -> Error:
    """The exception for a status. `details` comes from a peer, and so may be anything."""
    code = Code(number) if 0 <= number <= max(Code) else Code.UNKNOWN
    fields = details.items() if isinstance(details, dict) else ()
    texts = {key: text for key, text in fields if isinstance(text, str)}
    message = texts.get("message", message)
    if code == Code.UNKNOWN or "type" in texts:
        type_name, trace = texts.get("type", "Error"), texts.get("traceback", "")
        error: Error = _make_remote(code, message, type_name, trace)
    else:
        error = _CLASSES.get(code, Error)(printable(message))
    error.code = code
    error.may_have_run = may_have_run
    return error


def describe_failure(cause: object, is_passed_on: bool) -> tuple[int, str, dict[str, Any]]:
    """The code, one-line message and details that callers get for an exception or a string.

    A RemoteError that `is_passed_on` stays as it came. One that was raised again is described like
    any exception, so that it has the traceback of both servers.
    """
    code = Code.UNKNOWN
    if isinstance(cause, Error) and cause.code in _FAILURE_CODES:
        code = Code(cause.code)
    if isinstance(cause, str):
        details = {"type": "Error", "message": cause, "traceback": ""}
    elif not isinstance(cause, BaseException):
        raise TypeError(f"fail() takes an exception or a str, not {type(cause).__name__}")
    elif is_passed_on and isinstance(cause, RemoteError):
        details = {"type": cause.type_name, "message": cause.message, "traceback": cause.traceback}
    else:
        details = {
            "type": type(cause).__name__,
            "message": _message_of(cause),
            "traceback": "".join(traceback.format_exception(cause)) if cause.__traceback__ else "",
        }
    details = {key: _shorten(text) for key, text in details.items()}
    return code, printable(_headline(code, details["type"], details["message"])), details


def _message_of(exception: BaseException) -> str:
    try:
        return str(exception)
    except Exception:
        return "<str() of the exception failed>"


def _shorten(text: str) -> str:
    if len(text) <= _MAX_TEXT_LENGTH:
        return text
    half = _MAX_TEXT_LENGTH // 2
    return f"{text[:half]} [... {len(text) - 2 * half} characters left out ...] {text[-half:]}"
