"""One suite on every kind of group, and how `from_env` chooses among them."""

import contextlib
import ctypes
import datetime
import json
import os
import sys
import time

import group_suite
import launchers
import numpy as np
import pytest
from support import BRIEF, PATIENCE, Child

import tensorferry as ferry
from tensorferry.compat import classy_meters

pytestmark = pytest.mark.timeout(10 * PATIENCE)  # A world runs in the set-up of its first test.

# The number of ranks, and the engine that they must end up on.
WORLDS = {
    "embedded": (3, "embedded"),
    "mpirun": (3, "MPI"),
    "torchrun": (2, "gloo"),
    "gloo": (3, "gloo"),
    "nccl": (2, "nccl"),
}


def start(kind, size, folder):
    if kind in ("mpirun", "torchrun"):
        return [getattr(launchers, kind)(size, group_suite.__file__, "launched", folder)]
    env = os.environ | launchers.LOOPBACK | {"SUITE_DEVICE": "cuda" if kind == "nccl" else "cpu"}
    script = (sys.executable, group_suite.__file__, kind, folder)
    return [Child(*script, str(rank), str(size), env=env) for rank in range(size)]


@pytest.fixture(scope="module", params=WORLDS)
def reports(request, tmp_path_factory):
    """What each rank of a world says about each check."""
    size, engine = WORLDS[request.param]
    if engine == "nccl" and pytest.importorskip("torch").cuda.device_count() < size:
        pytest.skip("NCCL needs a GPU for each rank")
    folder = tmp_path_factory.mktemp("world")
    with contextlib.ExitStack() as stack:
        children = [stack.enter_context(child) for child in start(request.param, size, folder)]
        for child in children:
            child.finish(timeout=9 * PATIENCE)
    found = [json.loads((folder / f"report{rank}").read_text()) for rank in range(size)]
    for rank, report in enumerate(found):
        assert report["group"] == f"<tensorferry.Group ({engine}): rank {rank} of {size}>"
    return found


def assert_passed(reports, name):
    assert not any(report[name] for report in reports), "\n".join(each[name] for each in reports)


@pytest.mark.parametrize("name", group_suite.CHECKS)
def test_suite(reports, name):
    assert_passed(reports, name)


def test_timeout_and_ctrl_c_end_a_wait(reports):
    assert_passed(reports, "waits_end")


def test_torch_makes_few_collectives_on_the_given_process_group(reports):
    if "engine" not in reports[0]:
        pytest.skip("only for torch.distributed")
    assert_passed(reports, "engine")


class SlowToGo:
    def __del__(self, sleep=time.sleep, seconds=BRIEF):
        sleep(seconds)


def give_up_or_come_late(rank, folder):
    import torch.distributed as dist

    os.environ.update(launchers.LOOPBACK)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    group = ferry.Group.from_torch()
    if rank == 0:
        sys.stdin.read()
        group.barrier()
        dist.destroy_process_group()
        return
    with pytest.raises(ferry.DeadlineExceeded):
        group.barrier(timeout=BRIEF)
    # From here on, Gloo's thread cannot have the GIL until the interpreter is on its way out.
    sys.modules["__main__"].slow = SlowToGo()
    print("gave up")
    sys.setswitchinterval(10 * PATIENCE)
    ctypes.PyDLL(None).getchar()


def test_collective_that_was_given_up_may_end_during_the_exit(tmp_path):
    pytest.importorskip("torch")
    with (
        Child.of(give_up_or_come_late, 0, str(tmp_path)) as late,
        Child.of(give_up_or_come_late, 1, str(tmp_path)) as early,
    ):
        assert early.read_line(6 * PATIENCE) == "gave up"
        late.finish()
        early.finish()


def outlast_the_process_group(rank, folder):
    """Rank 0 is late for each kind of collective. At the end it stays, and the other exits."""
    import torch.distributed as dist

    os.environ.update(launchers.LOOPBACK)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    dist.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=BRIEF / 2))
    group = ferry.Group.from_torch(timeout=None)
    if rank == 0:
        run = group._engine._run
        group._engine._run = lambda *arguments: (time.sleep(2 * BRIEF), run(*arguments))
    assert (group.all_reduce(np.ones(100_000)) == 2).all()
    assert (group.broadcast(np.full(1000, rank), timeout=3600) == 0).all()
    if rank == 0:
        sys.stdin.read()
    else:
        with pytest.raises(ferry.DeadlineExceeded):
            group.barrier(timeout=BRIEF)
    dist.destroy_process_group()


def test_timeout_outlasts_that_of_gloo_and_holds_up_no_exit(tmp_path):
    pytest.importorskip("torch")
    with (
        Child.of(outlast_the_process_group, 0, str(tmp_path)) as late,
        Child.of(outlast_the_process_group, 1, str(tmp_path)) as early,
    ):
        early.finish(timeout=6 * PATIENCE)
        late.finish()


def run_on_mpi(folder, source):
    script = folder / "script.py"
    prologue = "import sys, threading, tensorferry as ferry\n"
    script.write_text(f"{prologue}group = ferry.Group.from_env(timeout=None)\n{source}")
    return launchers.mpirun(3, script)


def test_exception_on_one_mpi_rank_ends_the_job(tmp_path):
    source = "if group.rank == 1: raise KeyError('the cause')\nthreading.Event().wait()"
    with run_on_mpi(tmp_path, source) as job:
        job.finish(1)
        assert "KeyError: 'the cause'" in job.errors


def test_mpi_rank_that_exits_fails_the_collectives_of_the_others(tmp_path):
    source = (
        "from mpi4py import MPI\n"
        "freed = MPI.COMM_WORLD.Dup()\n"
        "ferry.Group.from_mpi(freed).barrier()\n"
        "MPI.Intracomm(freed).Free()\n"
        "if group.rank == 1: sys.exit()\n"
        "for each in group, group, ferry.Group.from_mpi():\n"
        "    try: each.all_reduce(1)\n"
        "    except ferry.Unavailable as error: print(error)\n"
    )
    with run_on_mpi(tmp_path, source) as job:
        assert job.finish().count("rank 1 has exited") == 6


@pytest.fixture
def environment(monkeypatch):
    for name in list(os.environ):
        if name.startswith(("OMPI_", "PMI", "SLURM_", "MASTER_", "RANK", "LOCAL_RANK", "WORLD_")):
            monkeypatch.delenv(name)
    return monkeypatch


@pytest.mark.parametrize(
    "given",
    [
        {},
        {"SLURM_NTASKS": "4", "SLURM_PROCID": "0"},
        {"SLURM_STEP_NUM_TASKS": " 1 "},
        {"OMPI_COMM_WORLD_SIZE": "1", "SLURM_STEP_NUM_TASKS": "2", "SLURM_PROCID": "1"},
        {"RANK": "0", "LOCAL_RANK": "-1"},
    ],
)
def test_process_that_was_started_alone_is_a_group_of_one(environment, given):
    for name, text in given.items():
        environment.setenv(name, text)
    with ferry.Group.from_env() as group:
        assert (group.rank, group.world_size) == (0, 1)
        assert group.all_reduce({"n": 3}, "mean") == {"n": 3.0}
        assert group.all_gather("x") == ["x"]
    ferry.meters.Mean().sync_state()


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ("WORLD_SIZE=2", "MASTER_ADDR is not set"),
        ("WORLD_SIZE=2 MASTER_ADDR=127.0.0.1 RANKS=1", "but RANK is not set"),
        ("WORLDSIZE=2 MASTER_ADDR=127.0.0.1 RANK=0", "WORLD_SIZE is not"),
        ("WORLD_SIZE=1 MASTER_ADDR=127.0.0.1 RANK=1", "RANK is 1, but WORLD_SIZE is 1"),
        ("WORLD_SIZE=1 MASTER_ADDR=127.0.0.1 RANK=0 PMI_SIZE=2", "but PMI_SIZE is 2"),
        ("RANK=1", "RANK is 1"),
        ("LOCAL_RANK=1", "LOCAL_RANK is 1"),
        ("SLURM_PROCID=3", "SLURM_PROCID is 3"),
    ],
)
def test_one_of_several_ranks_is_never_taken_for_a_process_alone(environment, given, cause):
    for pair in given.split():
        environment.setenv(*pair.split("="))
    for attempt in ferry.Group.from_env, ferry.meters.Mean().sync_state:
        with pytest.raises(ferry.FailedPrecondition, match=cause):
            attempt()


@pytest.mark.parametrize(
    "name", ["OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS", "PMIX_RANK"]
)
def test_meter_needs_a_group_under_mpirun_and_srun(environment, name):
    environment.setenv(name, "2")
    for meter in ferry.meters.Accuracy(), classy_meters.AccuracyMeter([1]):
        with pytest.raises(ferry.FailedPrecondition, match=f"{name} is 2, but there is no group"):
            meter.sync_state()


def test_from_torch_needs_a_process_group():
    with pytest.raises(ferry.FailedPrecondition, match="init_process_group"):
        ferry.Group.from_torch()


def test_mpi_that_sees_fewer_ranks_than_were_started_is_refused(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import os, pytest, tensorferry as ferry\n"
        "from mpi4py import MPI\n"
        "del os.environ['OMPI_COMM_WORLD_SIZE']\n"
        "os.environ['SLURM_STEP_NUM_TASKS'] = '4'\n"
        "with pytest.raises(ferry.FailedPrecondition, match='4 processes.*MPI sees 1'):\n"
        "    ferry.Group.from_env()\n"
    )
    with launchers.mpirun(1, script) as child:
        child.finish()
