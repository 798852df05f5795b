"""What torch.distributed and MPI do for a group: three collectives on flat NumPy arrays.

The library plans them; `ferry_group_engine` in group.h has their contracts. Each takes an input,
an output, the op's number or the root, and a deadline on the monotonic clock.
"""

import datetime
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorferry._base.errors import (
    DeadlineExceeded,
    Error,
    FailedPrecondition,
    InvalidArgument,
    Unavailable,
)
from tensorferry._value.nests import map_leaves
from tensorferry._value.spec import Spec

# The order is that of `ferry_reduction`.
OPS = ("sum", "mean", "min", "max", "prod")

# Between looks for Ctrl-C, and between looks at a request that has long been waiting.
_SLICE = 0.1
_MAX_NAP = 0.001

# Above this, a tensor on a GPU is reduced where it is. The library never gathers so much.
_MAX_STAGED_BYTES = 64 << 10

# Gloo reduces only in place. So a large tensor goes in pieces, and one is copied while another
# travels. Each piece costs a lap of all the ranks, and more than two gain nothing.
_MIN_PIECE_BYTES = 4 << 20
_MAX_PIECES = 2

# Requests that were given up, with their memory. MPI may still write it. A thread of Gloo's would
# take the GIL to free it, which aborts a process that is on its way out.
_abandoned: list[object] = []

_Array = NDArray[Any]


def _too_late(engine: str) -> DeadlineExceeded:
    error = DeadlineExceeded(f"time ran out while waiting for the other ranks through {engine}")
    error.may_have_run = True
    return error


def _lost(engine: str, cause: Exception) -> Unavailable:
    error = Unavailable(f"a collective through {engine} failed: {cause}")
    error.may_have_run = True
    return error


def _poll(is_done: Callable[[], bool], deadline: float, engine: str) -> None:
    """Spins at first, and then naps for a small part of the time that it has waited."""
    start = time.monotonic()
    while not is_done():
        now = time.monotonic()
        if now >= deadline:
            raise _too_late(engine)
        if now - start > 5 * _MAX_NAP:
            time.sleep(min((now - start) / 100, _MAX_NAP))


class TorchEngine:
    """Runs on the CPU if the process group can, and otherwise through the current GPU."""

    dtypes = ("int8", "uint8", "float16", "bfloat16")

    def __init__(self, process_group: Any) -> None:
        import torch
        import torch.distributed as dist

        if not dist.is_available() or not dist.is_initialized():
            raise FailedPrecondition(
                "torch.distributed is not initialized; call its init_process_group first, or use "
                "Group.from_env() under torchrun"
            )
        self.rank: int = dist.get_rank(process_group)
        if self.rank < 0:
            raise InvalidArgument("this process is not in that process group")
        self.world_size: int = dist.get_world_size(process_group)
        self._torch = torch
        self._dist = dist
        self._group = process_group
        backends = dict(
            pair.split(":") for pair in dist.get_backend_config(process_group).split(",")
        )
        self.name: str = backends.get("cpu") or next(iter(backends.values()))
        self._staging = None if "cpu" in backends else next(iter(backends))
        # The kind of device whose large tensors do not pass through the host.
        self.direct_device = "cuda" if backends.get("cuda") == "nccl" else None
        kinds = dist.ReduceOp
        self._ops = (kinds.SUM, kinds.SUM, kinds.MIN, kinds.MAX, kinds.PRODUCT)
        # Renamed in torch 2.13, which warns of the old name.
        self._gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor

    def all_gather(self, source: _Array, target: _Array, _: int, deadline: float) -> None:
        given = self._tensor(source)
        given = given if self._staging is None else given.to(self._staging)
        self._fill(target, deadline, self._gather, given)

    def broadcast(self, _: _Array, target: _Array, root: int, deadline: float) -> None:
        if self._group is not None:
            root = self._dist.get_global_rank(self._group, root)
        self._fill(target, deadline, self._dist.broadcast, root)

    def all_reduce(self, source: _Array, target: _Array, op: int, deadline: float) -> None:
        if self.name != "gloo" or self._staging is not None:
            if source is not target:
                np.copyto(target, source)
            self._fill(target, deadline, self._dist.all_reduce, self._ops[op])
            return

        def copy_pieces() -> Iterator[Any]:
            count = min(max(target.nbytes // _MIN_PIECE_BYTES, 1), _MAX_PIECES)
            for index in range(count):
                piece = slice(len(target) * index // count, len(target) * (index + 1) // count)
                if source is not target:
                    np.copyto(target[piece], source[piece])
                yield self._tensor(target[piece])

        self._run(deadline, self._dist.all_reduce, copy_pieces(), self._ops[op])

    def outline(self, value: object, op: int) -> object:
        """Puts a spec in the place of each tensor that is better reduced on its device."""

        def replace(leaf: Any) -> object:
            is_tensor = isinstance(leaf, self._torch.Tensor)
            if not is_tensor or leaf.device.type != self.direct_device:
                return leaf
            dtype = str(leaf.dtype).removeprefix("torch.")
            fits = dtype in ("float32", "float64") or (
                OPS[op] != "mean" and dtype in (*self.dtypes, "int32", "int64")
            )
            is_large = (
                fits and leaf.layout is self._torch.strided and leaf.nbytes > _MAX_STAGED_BYTES
            )
            return Spec(tuple(leaf.shape), dtype) if is_large else leaf

        return map_leaves(replace, value)

    def reduce_on_device(self, tensor: Any, op: int, deadline: float) -> object:
        """Reduces a tensor that `outline` left out."""
        result = tensor.detach().clone(memory_format=self._torch.contiguous_format)
        self._run(deadline, self._dist.all_reduce, [result], self._ops[op])
        return result.div_(self.world_size) if OPS[op] == "mean" else result

    def _tensor(self, array: _Array) -> Any:
        if array.dtype.kind == "V":  # NumPy's kind for bfloat16.
            return self._torch.from_numpy(array.view(np.int16)).view(self._torch.bfloat16)
        return self._torch.from_numpy(array)

    def _fill(self, target: _Array, deadline: float, collective: Any, argument: object) -> None:
        tensor = self._tensor(target)
        staged = tensor if self._staging is None else tensor.to(self._staging)
        self._run(deadline, collective, [staged], argument)
        if staged is not tensor:
            tensor.copy_(staged)

    def _run(
        self, deadline: float, collective: Any, tensors: Iterable[Any], argument: object
    ) -> None:
        """Starts the collective on each tensor, and then waits for all."""
        started = []
        try:
            for tensor in tensors:
                work = collective(tensor, argument, group=self._group, async_op=True)
                started.append((tensor, work))
            for tensor, work in started:
                if tensor.is_cpu and self.name == "gloo":
                    self._wait_for_gloo(work, deadline)
                else:  # NCCL takes a wait that runs out for a reason to abort.
                    _poll(work.is_completed, deadline, self.name)
                    work.wait()
        except BaseException as cause:
            _abandoned.extend(pair for pair in started if not pair[1].is_completed())
            if isinstance(cause, RuntimeError | ValueError) and not isinstance(cause, Error):
                raise _lost(self.name, cause) from cause
            raise

    def _wait_for_gloo(self, work: Any, deadline: float) -> None:
        while True:
            # Zero would mean no limit.
            seconds = min(max(deadline - time.monotonic(), 0.001), _SLICE)
            try:
                work.wait(datetime.timedelta(seconds=seconds))
                return
            except RuntimeError:
                if work.is_completed():
                    work.wait()  # Raises again, unless only the slice ran out.
                    return
            if time.monotonic() >= deadline:
                raise _too_late(self.name)


class MpiEngine:
    """Runs on a communicator of mpi4py."""

    name = "MPI"
    # Not the narrow integers, whose sums saturate in the vector code of Open MPI 4.
    dtypes = ("uint32",)

    def __init__(self, comm: Any) -> None:
        try:
            from mpi4py import MPI
        except ImportError as error:
            raise ImportError(
                f"a group on MPI needs mpi4py and an MPI library ({error}); pip install mpi4py"
            ) from error

        self._comm = MPI.COMM_WORLD if comm is None else comm
        if not isinstance(self._comm, MPI.Intracomm):
            raise TypeError(f"comm must be an intracommunicator, not {type(comm).__name__}")
        if self._comm == MPI.COMM_NULL:
            raise InvalidArgument("this process is not in that communicator")
        self.rank: int = self._comm.Get_rank()
        self.world_size: int = self._comm.Get_size()
        self._ops = (MPI.SUM, MPI.SUM, MPI.MIN, MPI.MAX, MPI.PROD)
        self._failure = MPI.Exception

    def all_gather(self, source: _Array, target: _Array, _: int, deadline: float) -> None:
        self._run(deadline, self._comm.Iallgather, source, target)

    def broadcast(self, _: _Array, target: _Array, root: int, deadline: float) -> None:
        self._run(deadline, self._comm.Ibcast, target, root)

    def all_reduce(self, source: _Array, target: _Array, op: int, deadline: float) -> None:
        from mpi4py import MPI

        # The blocking form is the tuned one. The barrier keeps a rank out of it if another has
        # given up.
        self._run(deadline, self._comm.Ibarrier)
        try:
            self._comm.Allreduce(
                MPI.IN_PLACE if source is target else source, target, self._ops[op]
            )
        except self._failure as cause:
            raise _lost(self.name, cause) from cause

    def _run(self, deadline: float, collective: Any, *arguments: object) -> None:
        request = None
        try:
            request = collective(*arguments)
            _poll(request.Test, deadline, self.name)
        except self._failure as cause:
            raise _lost(self.name, cause) from cause
        except BaseException:
            _abandoned.append((request, arguments))
            raise
