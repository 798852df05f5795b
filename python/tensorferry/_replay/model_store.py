"""Weight distribution."""

import threading
import weakref
from typing import Any, Self

from tensorferry import _native
from tensorferry._client.client import Client
from tensorferry._replay.service import Service

# For each client and name, the incarnation of the store that weights last came from.
_incarnations: weakref.WeakKeyDictionary[Client, dict[str, int]] = weakref.WeakKeyDictionary()

# The same for each thread, under the address and the name, since a reader may replace its client.
_thread = threading.local()


class _Version(int):
    """A version's number, with the incarnation of the store that gave it. Pickles name it."""

    incarnation = 0


class ModelStore(Service, _native.ModelStore):
    """Holds the newest version of a model's weights, for any number of readers.

        store.publish(model.state_dict())
        version, weights = store.latest(newer_than=version, tensors="torch")

    It is thread-safe. `Server.mount` serves it, and `ModelStore.connect` reaches it.
    """

    def __init__(self) -> None:
        self._create()

    @classmethod
    def connect(cls, client: Client, name: str) -> Self:
        """Stands for the store that `client`'s server has mounted as `name`. Sends nothing yet.

        It has the same methods, takes the client's `timeout`, `tensors` and `device` as their
        defaults, and pickles.
        """
        store = super().connect(client, name)
        if held := vars(_thread).get(f"{client._address} {name}"):
            _incarnations.setdefault(client, {}).setdefault(name, held)
        return store

    def publish(self, weights: object, *, timeout: float | None = None) -> int:
        """Makes a copy of any value the newest version, and returns its number, counted from 1."""
        return self._publish(weights, timeout)

    def latest(
        self,
        newer_than: int = 0,
        *,
        tensors: str | None = None,
        device: object = None,
        timeout: float | None = None,
    ) -> tuple[int, Any]:
        """Waits for a newer version, and returns its number and a copy of its weights.

        Args:
            newer_than: The version that the caller has, as `latest` or `poll` returned it. If the
                store has restarted since it gave that, any version will do.
            tensors: "numpy" (the default), "torch" or "jax".
            device: Where the tensors go, such as "cuda". It implies torch in place of NumPy.
            timeout: The seconds after which it gives up with `DeadlineExceeded`.
        """
        latest: tuple[int, Any] = self._read(True, newer_than, tensors, device, timeout)
        return latest

    def poll(
        self,
        newer_than: int = 0,
        *,
        tensors: str | None = None,
        device: object = None,
        timeout: float | None = None,
    ) -> tuple[int, Any] | None:
        """Like `latest`, but returns None instead of waiting."""
        latest: tuple[int, Any] | None = self._read(False, newer_than, tensors, device, timeout)
        return latest

    def stats(self, timeout: float | None = None) -> dict[str, int]:
        """The newest "version", which is 0 before the first, and its "bytes" on the wire."""
        return self._stats(timeout)

    def _read(
        self,
        may_wait: bool,
        newer_than: int,
        tensors: str | None,
        device: object,
        timeout: float | None,
    ) -> Any:
        converter = self._converter(tensors, device)
        carried = newer_than.incarnation if isinstance(newer_than, _Version) else 0
        held = carried or self._held_incarnation()
        latest, incarnation = self._fetch(may_wait, newer_than, held, converter, timeout)
        if self._client is None:
            return latest
        if latest is not None or not carried:
            self._reader().incarnation = incarnation
        if latest is not None or not held:
            _incarnations.setdefault(self._client, {})[self._name] = incarnation
            vars(_thread)[f"{self._client._address} {self._name}"] = incarnation
        if latest is None:
            return None
        version = _Version(latest[0])
        version.incarnation = incarnation
        return version, latest[1]

    def _reader(self) -> threading.local:
        """Each thread is a reader, since each may hold a version of its own."""
        reader: threading.local | None = vars(self).get("_local")
        return reader or vars(self).setdefault("_local", threading.local())

    def _held_incarnation(self) -> int:
        """The store that a plain int is taken to be from: this thread's last, else its client's."""
        if self._client is None:
            return 0
        own: int = getattr(self._reader(), "incarnation", 0)
        return own or _incarnations.get(self._client, {}).get(self._name, 0)

    def __reduce__(self) -> tuple[Any, ...]:
        return *super().__reduce__(), self._held_incarnation()

    def __setstate__(self, incarnation: int) -> None:
        self._reader().incarnation = incarnation
        if self._client is not None:
            _incarnations.setdefault(self._client, {}).setdefault(self._name, incarnation)
