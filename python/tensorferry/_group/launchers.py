"""What torchrun, mpirun and srun tell a process through its environment."""

import os
from typing import Literal, NamedTuple

from tensorferry._base.errors import FailedPrecondition, InvalidArgument

# Where Open MPI, MPICH and srun say how many processes they started, and which this one is.
_MPI_SIZES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")
_MPI_RANKS = ("OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID")

_TORCH_NAMES = ("RANK", "WORLD_SIZE", "MASTER_ADDR")


class Launch(NamedTuple):
    """How this process was started."""

    engine: Literal["torch", "mpi"] | None  # None if it is alone.
    size: int | None  # None if only MPI knows.
    evidence: str  # Such as "WORLD_SIZE is 2".


def read_launch() -> Launch:
    """Raises `FailedPrecondition` if this is one of several ranks, but variables are missing."""
    mpi = _read_mpi()
    size = _read_number("WORLD_SIZE")
    missing = [name for name in _TORCH_NAMES if not os.environ.get(name, "").strip()]
    if size is not None and not missing:
        if (_read_number("RANK") or 0) >= size:
            raise _incomplete(f"{_describe('RANK')}, but WORLD_SIZE is {size}")
        # Under torchrun, each of srun's tasks may be a job of its own.
        if size == 1 and (mpi.size or 1) > 1 and "TORCHELASTIC_RUN_ID" not in os.environ:
            raise _incomplete(f"WORLD_SIZE is 1, but {mpi.evidence}")
        return Launch("torch", size, _describe("WORLD_SIZE"))
    if mpi.engine is not None:
        return mpi
    if (size or 1) > 1:
        raise _incomplete(f"WORLD_SIZE is {size}, but {missing[-1]} is not set")
    if missing == ["WORLD_SIZE"]:
        raise _incomplete("RANK and MASTER_ADDR are set, but WORLD_SIZE is not")
    for name in ("RANK", "LOCAL_RANK", *(_MPI_RANKS if mpi.size is None else ())):
        if (_read_number(name) or 0) > 0:
            raise _incomplete(f"{_describe(name)}, but no variable gives a count of ranks above 1")
    return Launch(None, 1, "")


def _read_mpi() -> Launch:
    for name in _MPI_SIZES:
        if size := _read_number(name):
            return Launch("mpi" if size > 1 else None, size, _describe(name))
    if "PMIX_RANK" in os.environ:
        return Launch("mpi", None, _describe("PMIX_RANK"))
    return Launch(None, None, "")


def _read_number(name: str) -> int | None:
    """Some scripts set a rank or a size to -1 for a process that is alone."""
    text = os.environ.get(name, "").strip()
    if text in ("", "-1"):
        return None
    if not text.isdecimal():
        raise InvalidArgument(f"{name} must be a number, not {text!r}")
    return int(text)


def _describe(name: str) -> str:
    return f"{name} is {os.environ[name].strip()}"


def _incomplete(cause: str) -> FailedPrecondition:
    return FailedPrecondition(
        f"{cause}; start the processes with torchrun, mpirun or srun, or use "
        "Group(address, rank, world_size)"
    )
