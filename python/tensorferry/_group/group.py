"""Process groups."""

import operator
import os
import sys
import time
import weakref
from typing import Any, NoReturn, Self, SupportsIndex

import numpy as np

from tensorferry import _native
from tensorferry._base.closing import Stage, at_exit
from tensorferry._base.errors import FailedPrecondition, InvalidArgument
from tensorferry._base.options import check_choice, check_timeout
from tensorferry._base.tls import Tls, unpack_tls
from tensorferry._group import mpi_exit
from tensorferry._group.engines import OPS, MpiEngine, TorchEngine, gloo_timeout
from tensorferry._group.launchers import read_launch
from tensorferry._group.placement import find_converter, map_pairs, place, place_like
from tensorferry._value.spec import Spec

_TIMEOUT = 600.0

_open_groups: "weakref.WeakSet[Group]" = weakref.WeakSet()

# The default process group that `from_env` initialized, under the process that did.
_own_worlds: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()


class Group(_native.Group):
    """Collectives on nests among the processes of one job.

        with ferry.Group("file:///shared/job", rank, world_size) as group:
            totals = group.all_reduce({"loss": loss, "rows": rows})

    This makes the embedded group, a service on rank 0 for small values and few ranks. It waits for
    nobody: a rank joins in its first collective. `from_torch`, `from_mpi` and `from_env` give the
    same methods on those engines.

    Every rank makes the same collectives in the same order, one at a time. Inputs are never
    changed. If the ranks disagree, all get `InvalidArgument`, and the group goes on.

    Args:
        address: "file:///path", where rank 0 writes its address, or its "tcp://host:port".
        rank: This process's number, from 0.
        world_size: The number of ranks.
        timeout: The seconds for each collective that gives no `timeout=`. None is no limit.
        token: The secret that the ranks share. None reads FERRY_TOKEN.
        tls: Encrypts the connections. Rank 0 is the server, and the others are its clients.
        insecure: Lets rank 0 listen beyond loopback with no token or client certificates.
        listen: Where rank 0 listens. By default `address`, or "127.0.0.1:0" for a file, so a
            file for several machines needs "0.0.0.0:0".
        shared_memory: Whether to use shared memory when rank 0 is on this host.
    """

    _engine: TorchEngine | MpiEngine | None = None

    def __init__(
        self,
        address: str,
        rank: int,
        world_size: int,
        *,
        timeout: float | None = _TIMEOUT,
        token: str | None = None,
        tls: Tls | None = None,
        insecure: bool = False,
        listen: str | None = None,
        shared_memory: bool = True,
    ) -> None:
        self._rank = _check_rank(rank, "rank")
        self._world_size = _native.check_count(world_size, "world_size")
        self._timeout = check_timeout(timeout)
        link = (token, unpack_tls(tls), insecure, listen, shared_memory)
        self._create(address, self._rank, self._world_size, *link)
        _open_groups.add(self)

    @classmethod
    def from_torch(cls, process_group: Any = None, *, timeout: float | None = _TIMEOUT) -> Self:
        """A group on a process group of `torch.distributed`, by default its default one.

        It sends nothing yet, and closing it leaves the process group as it is.
        """
        return cls._on(TorchEngine(process_group), timeout)

    @classmethod
    def from_mpi(cls, comm: Any = None, *, timeout: float | None = _TIMEOUT) -> Self:
        """A group on a communicator of mpi4py, by default `COMM_WORLD`.

        It sends nothing yet, and closing it leaves the communicator as it is. From then on an
        uncaught exception ends the whole job, and any other exit fails the others' collectives.
        """
        return cls._on(MpiEngine(comm), timeout)

    @classmethod
    def from_env(cls, *, timeout: float | None = _TIMEOUT) -> Self:
        """The group of whatever started this process.

        That is `torch.distributed` if it is initialized, or under torchrun, where this initializes
        it. It is MPI under mpirun or srun, and otherwise a group of this process alone.
        """
        if torch_world() is not None:
            return cls.from_torch(timeout=timeout)
        launch = read_launch()
        if launch.engine == "torch":
            _initialize_torch(check_timeout(timeout))
            return cls.from_torch(timeout=timeout)
        if launch.engine == "mpi":
            group = cls.from_mpi(timeout=timeout)
            if launch.size not in (None, group.world_size):
                raise FailedPrecondition(
                    f"{launch.size} processes were started, but MPI sees {group.world_size}; use "
                    "the mpirun of the MPI that mpi4py loads, or srun --mpi=pmix"
                )
            return group
        return cls("127.0.0.1:0", 0, 1, timeout=timeout)

    @classmethod
    def _on(cls, engine: TorchEngine | MpiEngine, timeout: float | None) -> Self:
        group = cls.__new__(cls)
        group._engine = engine
        group._rank = engine.rank
        group._world_size = engine.world_size
        group._timeout = check_timeout(timeout)
        dtypes = sum(1 << _native.DTYPES.index(name) for name in engine.dtypes)
        group._create_on(engine, engine.rank, engine.world_size, dtypes)
        return group

    @property
    def rank(self) -> int:
        """This process's number, from 0."""
        return self._rank

    @property
    def world_size(self) -> int:
        """The number of ranks."""
        return self._world_size

    def all_reduce(self, value: Any, op: str = "sum", *, timeout: float | None = None) -> Any:
        """Combines the ranks' nests of tensors and numbers, leaf by leaf.

        Each tensor comes back in its own library, on its own device and with its own dtype, except
        that the sum of bools is int64, and the mean of bools or integers float64.

        Args:
            value: The same structure, dtypes and shapes on every rank.
            op: "sum", "mean", "min", "max" or "prod".
            timeout: Replaces the group's.
        """
        number = OPS.index(check_choice(op, "op", OPS))
        timeout = self._timeout if timeout is None else timeout
        if isinstance(self._engine, TorchEngine) and self._engine.direct_device:
            return self._reduce_on_devices(self._engine, value, number, timeout)
        return map_pairs(place_like, self._all_reduce(value, number, timeout), value)

    def _reduce_on_devices(
        self, engine: TorchEngine, value: object, op: int, timeout: float | None
    ) -> Any:
        seconds = check_timeout(timeout)
        deadline = float("inf") if seconds is None else time.monotonic() + seconds

        def finish(result: object, given: object) -> object:
            if not isinstance(result, Spec) or isinstance(given, Spec):
                return place_like(result, given)
            try:
                return engine.reduce_on_device(given, op, deadline)
            except BaseException:
                self.close()  # The ranks are out of step.
                raise

        return map_pairs(finish, self._all_reduce(engine.outline(value, op), op, timeout), value)

    def broadcast(
        self,
        value: Any = None,
        root: int = 0,
        *,
        tensors: str | None = None,
        device: object = None,
        timeout: float | None = None,
    ) -> Any:
        """Returns a copy of `root`'s value, which may be any value, on every rank.

        Args:
            value: On other ranks it is not sent, and only shows where the result's tensors go.
            root: The rank whose value it is.
            tensors: "numpy", "torch" or "jax". By default the library of `value`'s first tensor.
            device: Where the tensors go. By default the device of `value`'s first tensor.
            timeout: Replaces the group's.
        """
        root = _check_rank(root, "root")
        converter = find_converter(value, tensors, device)
        timeout = self._timeout if timeout is None else timeout
        return place(
            self._broadcast(value if root == self._rank else None, root, timeout), converter
        )

    def all_gather(
        self,
        value: Any,
        *,
        tensors: str | None = None,
        device: object = None,
        timeout: float | None = None,
    ) -> list[Any]:
        """Returns a list of the ranks' values, which may differ in any way.

        The keywords are those of `broadcast`.
        """
        is_plain = type(value) is np.ndarray and tensors is None and device is None
        converter = None if is_plain else find_converter(value, tensors, device)
        values = self._all_gather(value, 0, self._timeout if timeout is None else timeout)
        return values if converter is None else [place(each, converter) for each in values]

    def barrier(self, timeout: float | None = None) -> None:
        """Waits until every rank has called it."""
        self._barrier(None, 0, self._timeout if timeout is None else timeout)

    def close(self) -> None:
        """Leaves the group. So does leaving `with`, dropping it or ending the interpreter."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError("cannot pickle a Group; each process makes its own, with its own rank")

    def __repr__(self) -> str:
        kind = "embedded" if self._engine is None else self._engine.name
        return f"<tensorferry.Group ({kind}): rank {self._rank} of {self._world_size}>"


def torch_world() -> object:
    """The default process group of `torch.distributed`, or None. It does not import torch."""
    dist = sys.modules.get("torch.distributed")
    return dist.group.WORLD if dist and dist.is_available() and dist.is_initialized() else None


def _check_rank(rank: object, name: str) -> int:
    if isinstance(rank, bool) or not isinstance(rank, SupportsIndex):
        raise TypeError(f"{name} must be an int, not {type(rank).__name__}")
    number = operator.index(rank)
    if not 0 <= number <= sys.maxsize:
        raise InvalidArgument(f"{name} must be from 0 to below the world_size, not {number}")
    return number


def _initialize_torch(timeout: float | None) -> None:
    import torch
    import torch.distributed as dist

    has_nccl = torch.cuda.is_available() and dist.is_nccl_available()
    backend = "cpu:gloo,cuda:nccl" if has_nccl else "gloo"
    # The start, and NCCL's watchdog, have only this limit.
    dist.init_process_group(backend, timeout=gloo_timeout(timeout))
    _own_worlds[os.getpid()] = torch_world()


@at_exit(Stage.GROUPS)
def _close_groups() -> None:
    """Rank 0 may still owe the others their last result."""
    for group in list(_open_groups):
        group.close()
    if torch_world() is not None and _own_worlds.get(os.getpid()) is torch_world():
        sys.modules["torch.distributed"].destroy_process_group()
    mpi_exit.tell_other_ranks()
