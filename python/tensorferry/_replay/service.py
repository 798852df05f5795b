"""What buffers and model stores share: each is local, or stands for a remote one."""

from typing import TYPE_CHECKING, Any, Self

from tensorferry import _native
from tensorferry._client.client import Client
from tensorferry._value.converters import Converter, cached_converter
from tensorferry._value.files import Path, file_at


class Service:
    """A mixin for a class of the extension."""

    _client: Client | None = None
    _name = ""

    if TYPE_CHECKING:

        def _connect(self, channel: _native.Channel, name: str, /) -> None: ...

    @classmethod
    def connect(cls, client: Client, name: str) -> Self:
        """Stands for the one that `client`'s server has mounted as `name`. Sends nothing yet.

        It has the same methods, takes the client's `timeout`, `tensors` and `device` as their
        defaults, and pickles.
        """
        if not isinstance(client, Client):
            raise TypeError(f"client must be a Client, not {type(client).__name__}")
        service = cls.__new__(cls)
        service._connect(client._channel, name)
        service._client = client
        service._name = name
        return service

    def _converter(self, tensors: str | None, device: object) -> Converter | None:
        if self._client is not None:
            defaults = self._client._options
            if device is None and str(tensors).lower() != "numpy":  # NumPy has no devices.
                device = defaults["device"]
            tensors = defaults["tensors"] if tensors is None else tensors
        return cached_converter(tensors, device, "numpy")

    def __reduce__(self) -> tuple[Any, ...]:
        if self._client is None:
            kind = type(self).__name__
            raise TypeError(f"cannot pickle a local {kind}; mount it, and pickle {kind}.connect()")
        return type(self).connect, (self._client, self._name)

    def __repr__(self) -> str:
        place = "" if self._client is None else f" {self._name!r} at {self._client._address}"
        return f"<tensorferry.{type(self).__name__}{place}>"


class Buffer(Service):
    """A service that has a file."""

    if TYPE_CHECKING:

        def _load(self, path: bytes, timeout: float | None, /) -> None: ...
        def _save(self, path: bytes, timeout: float | None, /) -> None: ...

    def save(self, path: Path, *, timeout: float | None = None) -> None:
        """Writes it as it is now, whole or not at all, while all else goes on.

        What consumers hold is included. A connected one is `FailedPrecondition`.
        """
        with file_at(path) as name:
            self._save(name, timeout)

    @classmethod
    def load(cls, path: Path, *, timeout: float | None = None) -> Self:
        """Restores a saved one, with its options and all its state.

        It fails as `tensorferry.load` does.
        """
        buffer = cls.__new__(cls)
        with file_at(path) as name:
            buffer._load(name, timeout)
        return buffer
