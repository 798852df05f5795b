"""What only the embedded group promises: finding rank 0, and ranks that are late, dead or wrong."""

import os
import pickle
import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import certificates
import ml_dtypes
import numpy as np
import pytest
from support import BRIEF, PATIENCE, assert_same, eventually

import tensorferry as ferry


class World:
    """Ranks on threads of this process."""

    def __init__(self, rig):
        self.rig = rig
        self.file = rig.directory / "group"
        self.address = f"file://{self.file}"
        self.pool = rig.enter_context(ThreadPoolExecutor(8))

    def use_tcp(self):
        self.address = f"tcp://{self.rig.vacant_address()}"

    def rank(self, rank, size=2, address=None, **options):
        group = ferry.Group(address or self.address, rank, size, timeout=PATIENCE, **options)
        return self.rig.enter_context(group)

    def ranks(self, size=2, **options):
        """Ranks that have all joined."""
        groups = [self.rank(rank, size, **options) for rank in reversed(range(size))][::-1]
        assert self.sum(groups, 1) == [size] * size
        return groups

    def sum(self, groups, value):
        return list(self.pool.map(lambda group: group.all_reduce(value), groups))

    def wait_for_parked(self, count):
        with ferry.Client(self.file.read_text().split()[0]) as client:
            eventually(lambda: client.stats()["methods"]["group.collect"]["pending"] == count)


@pytest.fixture
def world(local):
    return World(local)


@pytest.mark.parametrize("shared_memory", [True, False])
@pytest.mark.parametrize("is_tcp", [True, False])
def test_one_address_serves_one_group_after_another(world, is_tcp, shared_memory):
    if is_tcp:
        world.use_tcp()

    def work(rank):
        for number in range(3):
            options = {"timeout": PATIENCE, "shared_memory": shared_memory}
            with ferry.Group(world.address, rank, 3, **options) as group:
                assert group.all_gather(number) == [number] * 3

    list(world.pool.map(work, range(3)))
    assert not world.file.exists()


def test_tokens_and_certificates_guard_the_group(world):
    world.use_tcp()
    identity = certificates.issue(world.rig.directory, "job")
    tls = ferry.Tls(*identity, ca=identity.cert)
    groups = world.ranks(token="secret", tls=tls, shared_memory=False)
    for options in ({"token": "guess", "tls": tls}, {"token": "secret"}):
        with pytest.raises(ferry.Unauthenticated):
            world.rank(1, **options).barrier()
    assert world.sum(groups, 2) == [4, 4]


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_every_float_of_16_bits_is_rounded_as_numpy_does(world, dtype):
    first = np.arange(1 << 16, dtype=np.uint16).view(dtype)
    second = np.random.default_rng(0).permutation(first)
    groups = world.ranks()
    for op, function in (("sum", np.add), ("prod", np.multiply)):
        other = world.pool.submit(groups[1].all_reduce, second, op)
        with np.errstate(all="ignore"):
            expected = function(first.astype("f4"), second.astype("f4")).astype(dtype).astype("f4")
            np.testing.assert_array_equal(groups[0].all_reduce(first, op).astype("f4"), expected)
        other.result()


@pytest.mark.parametrize("impatient", [0, 1])
def test_timeout_names_the_missing_rank_and_fails_the_collective_for_all(world, impatient):
    groups = world.ranks(3)
    other = world.pool.submit(groups[1 - impatient].all_reduce, 100)
    message = f"ranks? .*2 did not come to collective 2 before rank {impatient} ran out of time"
    for wait in (
        lambda: groups[impatient].all_reduce(100, timeout=BRIEF),
        other.result,
        lambda: groups[2].all_reduce(100),
    ):
        with pytest.raises(ferry.DeadlineExceeded, match=message) as caught:
            wait()
        assert not caught.value.may_have_run
    assert world.sum(groups, 1) == [3, 3, 3]


def test_collectives_that_race_their_timeouts_end_alike_on_every_rank(world):
    def work(group):
        outcomes = []
        for number, seconds in enumerate(np.random.default_rng(group.rank).uniform(0, 3e-4, 300)):
            try:
                outcomes.append(group.all_reduce(number, timeout=seconds if number % 2 else None))
            except ferry.DeadlineExceeded as error:
                outcomes.append("unknown" if error.may_have_run else None)
        return outcomes

    for number, outcomes in enumerate(zip(*world.pool.map(work, world.ranks(3)), strict=True)):
        allowed = [{3 * number}, {None}] if number % 2 else [{3 * number}]
        assert set(outcomes) - {"unknown"} in allowed


def test_rank_that_never_joined_is_named_and_may_still_come(world):
    member = world.rank(1)
    with pytest.raises(ferry.DeadlineExceeded, match="rank 0 did not come"):
        member.barrier(timeout=BRIEF)
    host = world.rank(0)
    with pytest.raises(ferry.DeadlineExceeded, match=r"rank 1 \(never joined\)"):
        host.barrier(timeout=BRIEF)
    assert world.sum([host, member], 1) == [2, 2]


def meet_and_wait(address, rank, size):
    group = ferry.Group(address, rank, size)
    group.all_reduce(1)
    print("met")
    sys.stdin.read()


@pytest.mark.parametrize("victim", [0, 2])
def test_dead_rank_is_named_at_once_and_for_good(world, victim):
    child = world.rig.spawn(meet_and_wait, world.address, victim, 3)
    groups = [world.rank(rank, 3) for rank in range(3) if rank != victim]
    assert world.sum(groups, 1) == [3, 3]
    child.read_line()
    waiting = world.pool.submit(groups[1].barrier)
    world.wait_for_parked(1)
    child.kill()
    for wait in (waiting.result, groups[0].barrier, groups[1].barrier):
        with pytest.raises(ferry.Unavailable, match=f"rank {victim} (is gone|has left)"):
            wait()


def test_frozen_rank_0_is_named(world):
    child = world.rig.spawn(meet_and_wait, world.address, 0, 2)
    member = world.rank(1)
    member.all_reduce(1)
    child.process.send_signal(signal.SIGSTOP)
    os.waitpid(child.process.pid, os.WUNTRACED)
    with pytest.raises(ferry.DeadlineExceeded, match="rank 0, which does not answer") as caught:
        member.barrier(timeout=BRIEF)
    assert caught.value.may_have_run


def broadcast_and_exit(address, length, is_abrupt):
    group = ferry.Group(address, 0, 3)
    group.broadcast(np.arange(length))
    if is_abrupt:
        os._exit(0)


@pytest.mark.parametrize("shared_memory", [True, False])
@pytest.mark.parametrize(("length", "is_abrupt"), [(10, True), (4 << 20, False)])
def test_last_result_outlives_rank_0(world, length, is_abrupt, shared_memory):
    child = world.rig.spawn(broadcast_and_exit, world.address, length, is_abrupt)
    groups = [world.rank(rank, 3, shared_memory=shared_memory) for rank in (1, 2)]
    for result in world.pool.map(ferry.Group.broadcast, groups):
        assert_same(result, np.arange(length))
    child.finish()
    with pytest.raises(ferry.Unavailable, match="rank 0"):
        groups[0].barrier()


@pytest.mark.parametrize("is_tcp", [True, False])
def test_duplicate_rank_and_another_world_size_are_refused(world, is_tcp):
    if is_tcp:
        world.use_tcp()
    groups = world.ranks()
    timeout = None if is_tcp else 1.0  # A file might be about to change.
    with pytest.raises(ferry.AlreadyExists, match="has a rank 1 already"):
        world.rank(1).barrier(timeout=timeout)
    with pytest.raises(ferry.InvalidArgument, match="world_size of 3, but rank 0 has 2"):
        world.rank(2, 3).barrier(timeout=timeout)
    assert world.sum(groups, 1) == [2, 2]


def leave_garbage(world):
    world.file.write_bytes(b"\xff\x00 no address\n\n")


def leave_dead_address(world):
    world.file.write_text(f"{world.rig.vacant_address()}\n7\n")


def leave_silent_address(world):
    listener = world.rig.enter_context(socket.create_server(("127.0.0.1", 0)))
    world.file.write_text(f"127.0.0.1:{listener.getsockname()[1]}\n7\n")


def leave_address_of_another_server(world):
    server = world.rig.server(token="theirs")
    server.start()
    world.file.write_text(f"{server.address}\n7\n")


def leave_address_of_another_group(world):
    theirs = world.rig.directory / "theirs"
    host = world.rank(0, address=f"file://{theirs}")
    world.pool.submit(host.all_reduce, 100)
    world.file.write_text(f"{theirs.read_text().split()[0]}\n7\n")


def leave_whole_run_alive(world):
    world.ranks()


def leave_rank_0_of_a_finished_run_alive(world):
    world.ranks()[1].close()


def leave_rank_0_alive_and_alone(world):
    world.rank(0)


@pytest.mark.parametrize(
    "leave", [function for name, function in globals().items() if name.startswith("leave_")]
)
def test_file_of_an_earlier_run_does_no_harm(world, leave):
    leave(world)
    early = world.pool.submit(world.rank(1).all_reduce, 1)
    with pytest.raises(TimeoutError):
        early.result(3 * BRIEF)
    assert world.rank(0).all_reduce(1) == 2
    assert early.result() == 2


@pytest.mark.parametrize("rank", [0, 1])
def test_close_ends_a_wait_and_a_second_thread_is_refused(world, rank):
    groups = world.ranks()
    waits = [world.pool.submit(groups[rank].barrier) for _ in range(2)]
    eventually(lambda: any(wait.done() for wait in waits))
    groups[rank].close()
    assert {str(wait.exception()) for wait in waits} == {
        "another thread is in a collective of this group",
        "the group is closed",
    }
    with pytest.raises(ferry.FailedPrecondition, match="closed"):
        groups[rank].barrier()
    with pytest.raises(ferry.Unavailable, match=f"rank {rank} has"):
        for _ in range(2):  # The first may still meet the barrier that the closed rank had sent.
            groups[1 - rank].barrier()


def test_member_that_is_closed_in_a_collective_says_that_it_may_have_run(world):
    groups = world.ranks()
    wait = world.pool.submit(groups[1].barrier)
    world.wait_for_parked(1)
    groups[1].close()
    assert isinstance(wait.exception(), ferry.FailedPrecondition)
    assert wait.exception().may_have_run


def fork_between_collectives(address, rank):
    group = ferry.Group(address, rank, 2)
    group.all_reduce(1)
    if os.fork() == 0:
        with pytest.raises(ferry.FailedPrecondition, match="forked"):
            group.barrier()
        del group
        sys.exit(0)
    assert os.wait()[1] == 0
    assert os.path.exists(address.removeprefix("file://"))
    group.all_reduce(1)


@pytest.mark.parametrize("rank", [0, 1])
def test_forked_child_neither_uses_nor_ends_the_group(world, rank):
    child = world.rig.spawn(fork_between_collectives, world.address, rank)
    group = world.rank(1 - rank)
    assert [group.all_reduce(1), group.all_reduce(1)] == [2, 2]
    child.finish()


def test_jax_arrays_come_back_as_jax_arrays():
    import jax

    with ferry.Group("127.0.0.1:0", 0, 1) as group:
        assert isinstance(group.all_reduce([jax.numpy.ones(2)])[0], jax.Array)
        assert isinstance(group.all_gather(jax.numpy.ones(2))[0], jax.Array)


def test_bad_arguments_are_refused(world):
    for arguments, message in [
        ((world.address, 2, 2), "rank must be below the world_size of 2"),
        ((world.address, -1, 2), "rank must be from 0"),
        ((world.address, 0, 0), "world_size must be at least 1"),
        (("tcp://127.0.0.1:0", 0, 2), "port 0"),
        (("/some/path", 0, 2), "file:///path"),
    ]:
        with pytest.raises(ferry.InvalidArgument, match=message):
            ferry.Group(*arguments)
    with pytest.raises(TypeError, match="rank must be an int, not str"):
        ferry.Group(world.address, "0", 2)
    with pytest.raises(TypeError, match="cannot pickle a Group"):
        pickle.dumps(world.rank(0))


def test_relative_socket_is_found_from_another_working_directory(world, monkeypatch):
    monkeypatch.chdir(world.file.parent)
    host = world.rank(0, listen="unix:socket")
    monkeypatch.chdir("/")
    assert world.sum([host, world.rank(1)], 1) == [2, 2]
