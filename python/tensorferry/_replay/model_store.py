"""Weight distribution."""

from typing import Any

from tensorferry import _native
from tensorferry._replay.service import Service


class ModelStore(Service, _native.ModelStore):
    """Holds the newest version of a model's weights, for any number of readers.

        store.publish(model.state_dict())
        version, weights = store.latest(newer_than=version, tensors="torch")

    It is thread-safe. `Server.mount` serves it, and `ModelStore.connect` reaches it.
    """

    def __init__(self) -> None:
        self._create()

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
            newer_than: The version that the caller has. If that is above the store's, the store
                has restarted, and any version will do.
            tensors: "numpy" (the default), "torch" or "jax".
            device: Where the tensors go, such as "cuda". It implies torch in place of NumPy.
            timeout: The seconds after which it gives up with `DeadlineExceeded`.
        """
        return self._fetch(True, newer_than, self._converter(tensors, device), timeout)

    def poll(
        self,
        newer_than: int = 0,
        *,
        tensors: str | None = None,
        device: object = None,
        timeout: float | None = None,
    ) -> tuple[int, Any] | None:
        """Like `latest`, but returns None instead of waiting."""
        return self._fetch(False, newer_than, self._converter(tensors, device), timeout)

    def stats(self, timeout: float | None = None) -> dict[str, int]:
        """The newest "version", which is 0 before the first, and its "bytes" on the wire."""
        return self._stats(timeout)
