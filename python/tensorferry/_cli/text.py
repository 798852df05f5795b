"""Errors and numbers as the command shows them."""

import sys

import tensorferry as ferry


class Failure(Exception):
    """Ends the command with its message and status 1."""


class UsageError(Exception):
    """Ends the command with its message and status 2."""


def one_line(text: str) -> str:
    """Escapes all that is not a visible character or a space, since `text` may be a peer's."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def say(text: str) -> None:
    print(f"ferry: {one_line(text)}", file=sys.stderr, flush=True)


def describe_error(error: Exception) -> str:
    if isinstance(error, ferry.RemoteError):
        text = ": ".join(filter(None, (f"the handler raised {error.type_name}", error.message)))
    elif isinstance(error, OSError) and error.strerror:
        text = f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    else:
        text = str(error)
    return one_line(" ".join(text.split()))


def format_number(number: float | None) -> str:
    """Three digits, as in 0.25, 12.5 and 1.25M."""
    if number is None:
        return "-"
    number = float(f"{number:.3g}")
    for scale, suffix in ((1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k")):
        if number >= scale:
            return f"{number / scale:g}{suffix}"
    return f"{round(number, 2):g}"


def format_seconds(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    seconds = float(f"{seconds:.3g}")
    scale, unit = (1e6, "µs") if seconds < 1e-3 else (1e3, "ms") if seconds < 1 else (1, "s")
    return f"{round(seconds * scale, 2):g}{unit}"
