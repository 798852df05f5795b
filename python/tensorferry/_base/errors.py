"""The errors, and how an exception travels from a handler to its callers."""

import re
import traceback
from typing import Any

from tensorferry._native import Code as Code

# Of each text that describes an exception. An error must fit where a huge message would not.
_MAX_TEXT_LENGTH = 64 * 1024

_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


Code.__doc__ = "What kind of failure an `Error` is. The numbers are gRPC's."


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
    """An exception that a handler raised.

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
        text = f"{self.type_name}: {self.message}" if self.message else self.type_name
        if self.traceback:
            text += f"\n\nOn the server:\n{self.traceback.rstrip()}"
        return printable(text)


_CLASSES = {kind.code: kind for kind in Error.__subclasses__()}


def printable(text: str) -> str:
    """Escapes what a terminal would act on or choke on, except newlines and tabs."""
    return _UNPRINTABLE.sub(lambda match: ascii(match.group())[1:-1], text)


def make_error(number: int, message: str, may_have_run: bool, details: object) -> Error:
    """The exception for a status. `details` comes from a peer, and so may be anything."""
    code = Code(number) if 0 <= number <= max(Code) else Code.UNKNOWN
    fields = details.items() if isinstance(details, dict) else ()
    texts = {key: text for key, text in fields if isinstance(text, str)}
    message = texts.get("message", message)
    if code == Code.UNKNOWN:
        error: Error = RemoteError(message, texts.get("type", "Error"), texts.get("traceback", ""))
    else:
        error = _CLASSES.get(code, Error)(printable(message))
    error.code = code
    error.may_have_run = may_have_run
    return error


def describe_failure(cause: object, keeps_class: bool) -> tuple[int, str, dict[str, Any]]:
    """The code, one-line message and details that callers get for an exception or a string."""
    code = Code.UNKNOWN
    if isinstance(cause, str):
        details = {"type": "Error", "message": cause, "traceback": ""}
    elif not isinstance(cause, BaseException):
        raise TypeError(f"fail() takes an exception or a str, not {type(cause).__name__}")
    elif keeps_class and isinstance(cause, RemoteError):
        details = {"type": cause.type_name, "message": cause.message, "traceback": cause.traceback}
    elif keeps_class and isinstance(cause, Error) and cause.code not in (Code.OK, Code.UNKNOWN):
        code = cause.code
        details = {"message": _message_of(cause)}
    else:
        details = {
            "type": type(cause).__name__,
            "message": _message_of(cause),
            "traceback": "".join(traceback.format_exception(cause)) if cause.__traceback__ else "",
        }
    details = {key: _shorten(text) for key, text in details.items()}
    line = ": ".join(filter(None, (details.get("type"), details["message"])))
    return code, printable(line), details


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
