"""TLS settings."""

import dataclasses
import os

_Path = str | os.PathLike[str]


@dataclasses.dataclass(frozen=True)
class Tls:
    """What a server or a client needs for TLS. The files are PEM, and each reads them once.

    Args:
        cert: This side's certificate, followed by its chain. A server needs one.
        key: The certificate's key, with no password. By default it is in `cert`.
        ca: Whom the other side's certificate must come from. With it, a server demands one from
            each client. Without it, a client trusts the system's store.
        server_name: For a client, the name that the server's certificate must have. By default
            the host that is dialled, or "localhost" for a Unix socket.
    """

    cert: _Path | None = None
    key: _Path | None = None
    ca: _Path | None = None
    server_name: str | None = None

    def __post_init__(self) -> None:
        # Absolute, so that a pickled client finds them from any working directory.
        for name in ("cert", "key", "ca"):
            path = getattr(self, name)
            if isinstance(path, str | bytes) and "-----BEGIN" in os.fsdecode(path):
                raise TypeError(f"{name} must be the path of a PEM file, not its text")
            if path is not None:
                path = os.path.abspath(os.path.expanduser(os.fsdecode(path)))
                object.__setattr__(self, name, path)


def unpack_tls(tls: Tls | None) -> tuple[object, ...] | None:
    """Returns `tls=` as the extension takes it."""
    if tls is None:
        return None
    if not isinstance(tls, Tls):
        raise TypeError(f"tls must be a ferry.Tls or None, not {type(tls).__name__}")
    files = (path and os.fsencode(path) for path in (tls.cert, tls.key, tls.ca))
    return (*files, tls.server_name)
