"""Runs the `ferry` command: in this process, in a child, or in a child with a terminal."""

import contextlib
import fcntl
import io
import json
import os
import pty
import re
import select
import struct
import subprocess
import sys
import termios
import time
from typing import NamedTuple
from unittest import mock

from support import PATIENCE, Child

from tensorferry._cli import main

PATIENT = ("--connect-timeout", str(PATIENCE))
HOSTILE = "[bold red]x[/]\x1b]0;title\x07\x9b31m\u202e"

# A shell's background job inherits an ignored SIGINT, and Python would keep it so.
_LAUNCH = (
    sys.executable,
    "-E",  # PYTHONUNBUFFERED would hide a missing flush.
    "-Xutf8",
    "-P",
    "-c",
    "import runpy, signal; signal.signal(signal.SIGINT, signal.default_int_handler);"
    "runpy.run_module('tensorferry', run_name='__main__')",
)


class Outcome(NamedTuple):
    status: int
    output: str
    errors: str

    def json(self, status=0):
        assert self.status == status, self.errors
        return json.loads(self.output, parse_constant=_refuse)

    def error(self, status=1):
        """The one line that a failure prints."""
        assert self.status == status, self
        assert len(self.errors.splitlines()) == 1, self.errors
        return self.errors


def _refuse(constant):
    raise AssertionError(f"{constant} is not JSON")


def run(*argv, stdin=b""):
    with (
        contextlib.redirect_stdout(io.StringIO()) as output,
        contextlib.redirect_stderr(io.StringIO()) as errors,
        mock.patch("sys.stdin", io.TextIOWrapper(io.BytesIO(stdin))),
    ):
        status = main([str(word) for word in argv])
    return Outcome(status, output.getvalue(), errors.getvalue())


def ask(command, server, *argv, **options):
    """Runs a subcommand against a server that is up."""
    return run(command, server.address, *PATIENT, *argv, **options)


def spawn(*argv, **options):
    return Child(*_LAUNCH, *map(str, argv), **options)


def assert_inert(text):
    assert "[bold red]x[/]\\x1b]0;" in text
    assert text.replace("\n", "").isprintable()


class Terminal(contextlib.ExitStack):
    def __init__(self, *argv, columns=80, lines=24):
        super().__init__()
        self.raw = b""
        self._near, self._far = pty.openpty()
        self.callback(os.close, self._near)
        self.callback(os.close, self._far)
        fcntl.ioctl(self._far, termios.TIOCSWINSZ, struct.pack("4H", lines, columns, 0, 0))
        kept = {key: value for key, value in os.environ.items() if key not in ("COLUMNS", "LINES")}
        self.process = self.enter_context(
            subprocess.Popen(
                [*_LAUNCH, *map(str, argv)],
                **dict.fromkeys(("stdin", "stdout", "stderr"), self._far),
                env=kept | {"TERM": "xterm"},
            )
        )
        self.callback(self.process.kill)
        self._seen = 0

    @property
    def text(self):
        return re.sub(r"\x1b\[[?\d;]*[a-zA-Z]|\r", "", self.raw.decode(errors="ignore"))

    @property
    def echoes(self):
        return bool(termios.tcgetattr(self._far)[3] & termios.ECHO)

    def press(self, key):
        os.write(self._near, key)

    def expect(self, pattern):
        """Waits for text that comes after the last match."""
        self._read_until(lambda: re.compile(pattern).search(self.text, self._seen))
        self._seen = re.compile(pattern).search(self.text, self._seen).end()

    def finish(self):
        self._read_until(lambda: self.process.poll() is not None and not self._read())
        return self.process.returncode

    def _read_until(self, condition):
        deadline = time.monotonic() + PATIENCE
        while not condition():
            assert time.monotonic() < deadline, self.text[-4000:]
            self._read()

    def _read(self):
        ready, _, _ = select.select([self._near], [], [], 0.05)
        if ready:
            self.raw += os.read(self._near, 1 << 16)
        return ready
