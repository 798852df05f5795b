"""What torch.distributed and MPI do for a group: three collectives on flat NumPy arrays.

The library plans them; `ferry_group_engine` in group.h has their contracts. Each takes an input,
an output, the op's number or the root, and a deadline on the monotonic clock.
"""

import datetime
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorferry._base.errors import Error, FailedPrecondition, InvalidArgument, Unavailable
from tensorferry._group import mpi_exit
from tensorferry._group.waiting import keep_for_good, lost, poll, too_late
from tensorferry._value.nests import map_leaves
from tensorferry._value.spec import Spec

# The order is that of `ferry_reduction`.
OPS = ("sum", "mean", "min", "max", "prod")

_SLICE = 0.1  # Between looks for Ctrl-C.

# Above this, a tensor on a GPU is reduced where it is. The library never gathers so much.
_MAX_STAGED_BYTES = 64 << 10

# Gloo reduces only in place. So a large tensor goes in pieces, and one is copied while another
# travels. Each piece costs a lap of all the ranks, and more than two gain nothing.
_MIN_PIECE_BYTES = 4 << 20
_MAX_PIECES = 2

# When Gloo's own limit passes it closes its connections, so that comes later than ours: by torch's
# default limit. Gloo has no way to say "none", and adds its limit to a clock of nanoseconds.
_GLOO_MARGIN = 30 * 60.0
_MAX_GLOO_SECONDS = 3650 * 86400.0

# The process groups on which this rank has given up a collective.
_out_of_step: "weakref.WeakSet[Any]" = weakref.WeakSet()

_Array = NDArray[Any]

# Starts a collective, given the process group, a tensor and the options. The functions of
# `torch.distributed` would do the same, but they take no timeout.
_Start = Callable[[Any, Any, Any], Any]


def gloo_timeout(seconds: float | None) -> datetime.timedelta:
    """A limit of torch's own that ends no wait of `seconds` early. None is no limit."""
    limit = _MAX_GLOO_SECONDS if seconds is None else max(seconds, 0) + _GLOO_MARGIN
    return datetime.timedelta(seconds=min(limit, _MAX_GLOO_SECONDS))


def _check_in_step(is_in_step: bool, what: str) -> None:
    """A retry through a new group would meet the other ranks' next collective."""
    if not is_in_step:
        raise Unavailable(f"the ranks are out of step, since a collective on this {what} failed")


def _start_broadcast(group: Any, tensor: Any, options: Any) -> Any:
    return group.broadcast([tensor], options)


def _start_all_reduce(group: Any, tensor: Any, options: Any) -> Any:
    return group.allreduce([tensor], options)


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
        _check_in_step((process_group or dist.group.WORLD) not in _out_of_step, "process group")
        self.world_size: int = dist.get_world_size(process_group)
        self._torch = torch
        self._c10d = dist.distributed_c10d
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

    def all_gather(self, source: _Array, target: _Array, _: int, deadline: float) -> None:
        given = self._tensor(source)
        given = given if self._staging is None else given.to(self._staging)
        options = self._c10d.AllgatherOptions()

        def start(group: Any, tensor: Any, options: Any) -> Any:
            # Renamed in torch 2.13.
            gather = getattr(group, "all_gather_single", None) or group._allgather_base
            return gather(tensor, given, options)

        self._fill(target, deadline, start, options)

    def broadcast(self, _: _Array, target: _Array, root: int, deadline: float) -> None:
        options = self._c10d.BroadcastOptions()
        options.rootRank = root
        self._fill(target, deadline, _start_broadcast, options)

    def all_reduce(self, source: _Array, target: _Array, op: int, deadline: float) -> None:
        if self.name != "gloo" or self._staging is not None:
            if source is not target:
                np.copyto(target, source)
            self._fill(target, deadline, _start_all_reduce, self._reduce_options(op))
            return

        def copy_pieces() -> Iterator[Any]:
            count = min(max(target.nbytes // _MIN_PIECE_BYTES, 1), _MAX_PIECES)
            for index in range(count):
                piece = slice(len(target) * index // count, len(target) * (index + 1) // count)
                if source is not target:
                    np.copyto(target[piece], source[piece])
                yield self._tensor(target[piece])

        self._run(deadline, _start_all_reduce, copy_pieces(), self._reduce_options(op))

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
        self._run(deadline, _start_all_reduce, [result], self._reduce_options(op))
        return result.div_(self.world_size) if OPS[op] == "mean" else result

    def _reduce_options(self, op: int) -> Any:
        options = self._c10d.AllreduceOptions()
        options.reduceOp = self._ops[op]
        return options

    def _tensor(self, array: _Array) -> Any:
        if array.dtype.kind == "V":  # NumPy's kind for bfloat16.
            return self._torch.from_numpy(array.view(np.int16)).view(self._torch.bfloat16)
        return self._torch.from_numpy(array)

    def _fill(self, target: _Array, deadline: float, start: _Start, options: Any) -> None:
        tensor = self._tensor(target)
        staged = tensor if self._staging is None else tensor.to(self._staging)
        self._run(deadline, start, [staged], options)
        if staged is not tensor:
            tensor.copy_(staged)

    def _run(self, deadline: float, start: _Start, tensors: Iterable[Any], options: Any) -> None:
        """Starts the collective on each tensor, and then waits for all."""
        options.timeout = gloo_timeout(deadline - time.monotonic())
        started = []
        try:
            group = self._c10d._get_default_group() if self._group is None else self._group
            for tensor in tensors:
                started.append((tensor, start(group, tensor, options)))
            for tensor, work in started:
                if tensor.is_cpu and self.name == "gloo":
                    self._wait_for_gloo(work, deadline)
                else:  # NCCL takes a wait that runs out for a reason to abort.
                    poll(work.is_completed, deadline, self.name)
                    work.wait()
        except BaseException as cause:
            if started:
                _out_of_step.add(group)
            if not all(work.is_completed() for _, work in started):
                # Freeing the process group would wait for them, perhaps for ever.
                keep_for_good((group, start, started))
            if isinstance(cause, RuntimeError | ValueError) and not isinstance(cause, Error):
                raise lost(self.name, cause) from cause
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
                raise too_late(self.name)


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
        self._watch = mpi_exit.watch(self._comm)
        _check_in_step(self._watch.is_in_step, "communicator")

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
            self._watch.is_in_step = False
            raise lost(self.name, cause) from cause

    def _run(self, deadline: float, collective: Any, *arguments: object) -> None:
        request = None
        try:
            request = collective(*arguments)
            poll(request.Test, deadline, self.name)
        except BaseException as cause:
            keep_for_good((request, arguments))
            self._watch.is_in_step = False
            if isinstance(cause, self._failure):
                raise lost(self.name, cause) from cause
            raise
