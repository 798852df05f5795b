"""A rollout reaches one consumer that finishes with it, or is counted as stale."""

import ast
import gc
import os
import pickle
import random
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import BRIEF, HERE, PATIENCE, Rig, assert_same, eventually

import tensorferry as ferry


def rollout(number):
    tokens = np.arange(number, number + 1 + number % 7, dtype=np.int32)
    return {"id": number, "tokens": tokens, "prompt": f"é{number}", "reward": number / 2}


def filled(count, capacity=8):
    queue = ferry.RolloutQueue(capacity)
    for number in range(count):
        queue.put(rollout(number), version=number)
    return queue


def mounted(rig, queue, address=None):
    server = rig.server(address)
    server.mount("queue", queue)
    return server, ferry.RolloutQueue.connect(rig.start(server), "queue")


def ids(queue, count, **options):
    with queue.get(count, timeout=PATIENCE, **options) as rollouts:
        assert_same(rollouts, [rollout(each["id"]) for each in rollouts])
        return [each["id"] for each in rollouts]


@pytest.fixture(params=["local", "connected"])
def queue(request, local):
    """Holds four rollouts."""
    return filled(4) if request.param == "local" else mounted(local, filled(4))[1]


def test_any_value_comes_back_as_it_was_put(queue):
    ids(queue, 4)
    values = [None, "text", [1, 2.0, (b"x",)], np.arange(100_000.0), {3: np.float16(1)}]
    for value in values:
        queue.put(value)
    taken = queue.get(5, min_version=10**18)
    with taken as rollouts:
        assert_same(rollouts, values)
    assert taken.versions == [None] * 5
    with pytest.raises(ferry.FailedPrecondition, match="get"), taken:
        pass
    assert len(queue) == 0


def test_lists_of_tokens_may_together_pass_the_limit_on_a_values_leaves(local):
    _, queue = mounted(local, ferry.RolloutQueue(2))
    tokens = [7] * 600_000
    queue.put(tokens)
    queue.put(tokens)
    with queue.get(2) as rollouts:
        assert [each == tokens for each in rollouts] == [True, True]


def test_rollouts_come_again_unchanged_after_an_error_or_when_dropped(queue):
    def fail():
        with queue.get(3) as rollouts:
            rollouts[0]["tokens"][:] = -1
            assert (len(queue), queue.stats()["held"]) == (1, 3)
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fail()
    queue.get(2)
    assert ids(queue, 4) == [0, 1, 2, 3]
    assert queue.stats()["held"] == 0


def test_older_versions_are_dropped_and_counted(queue):
    queue.put(rollout(4), version=np.int64(0))
    taken = queue.get(1, min_version=2)
    assert taken.versions == [2]
    with taken, pytest.raises(ferry.DeadlineExceeded):
        queue.get(2, min_version=2, timeout=BRIEF)
    stats = queue.stats()
    assert stats.pop("bytes") > rollout(3)["tokens"].nbytes
    del (
        stats["waiting"],
        stats["sample_wait_seconds"],
    )  # The server may not have seen the timeout yet.
    assert stats == {
        "size": 1,
        "capacity": 8,
        "max_bytes": 1 << 30,
        "added": 5,
        "sampled": 1,
        "held": 0,
        "stale": 3,
        "closed": False,
        "insert_wait_seconds": 0,
    }


def test_stats_say_which_side_waits(queue):
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(ids, queue, 5)
        eventually(lambda: queue.stats()["waiting"] == "samples")
        queue.put(rollout(4))
        assert waiting.result() == [0, 1, 2, 3, 4]
        puts = pool.submit(lambda: [queue.put(0, timeout=PATIENCE) for _ in range(9)])
        eventually(lambda: queue.stats()["waiting"] == "inserts")
        queue.close()
        assert isinstance(puts.exception(), ferry.QueueClosed)
    stats = queue.stats()
    assert min(stats["insert_wait_seconds"], stats["sample_wait_seconds"]) > 0


def test_stack_pads_and_a_failure_to_stack_loses_nothing(queue):
    with pytest.raises(
        ferry.InvalidArgument, match=r'"tokens"\] differs.* int32\[1\] .* int32\[2\]'
    ):
        queue.get(3, collate="stack")
    with pytest.raises(ferry.InvalidArgument, match="cannot hold"):
        queue.get(3, collate="stack", pad=0.5)
    with queue.get(3, collate="stack", pad={"tokens": np.int64(-1)}) as batch:
        expected = {
            "id": np.arange(3),
            "tokens": np.array([[0, -1, -1], [1, 2, -1], [2, 3, 4]], np.int32),
            "prompt": ["é0", "é1", "é2"],
            "reward": np.arange(3) / 2,
        }
        assert_same(batch, expected)


@pytest.mark.parametrize(
    ("action", "error", "words"),
    [
        (lambda queue: queue.get(0), ferry.InvalidArgument, "count must be"),
        (lambda queue: queue.get(1, pad=0), ferry.InvalidArgument, "needs collate"),
        (lambda queue: queue.get(1, collate="concat"), ferry.InvalidArgument, "concat"),
        (lambda queue: queue.get(1, min_version=1.5), TypeError, "min_version must be an int"),
        (lambda queue: queue.get(1, tensors="nope"), ferry.InvalidArgument, "nope"),
        (lambda queue: queue.put(0, version="1"), TypeError, "version must be an int"),
        (lambda queue: queue.put(0, version=2**63 - 1), ferry.InvalidArgument, "version must be"),
        (lambda queue: queue.put({"x": object()}), TypeError, r'rollout\["x"\]'),
        (lambda queue: queue.put(), TypeError, "rollout"),
        (lambda queue: ferry.RolloutQueue(1, max_bytes=0), ferry.InvalidArgument, "max_bytes"),
    ],
)
def test_bad_arguments_change_nothing(action, error, words):
    queue = filled(2)
    before = queue.stats()
    with pytest.raises(error, match=words):
        action(queue)
    assert queue.stats() == before


def test_closed_queue_drains_and_no_consumer_leaves_while_rollouts_may_come_back(queue):
    queue.close()
    with pytest.raises(ferry.QueueClosed):
        queue.put(0)
    with ThreadPoolExecutor(1) as pool:
        taken = queue.get(8)
        with pytest.raises(ferry.QueueClosed):  # It does not wait for itself.
            queue.get(timeout=PATIENCE)
        assert isinstance(pool.submit(queue.get, timeout=BRIEF).exception(), ferry.DeadlineExceeded)
        other = pool.submit(ids, queue, 8)
        del taken
        assert other.result() == [0, 1, 2, 3]
    with pytest.raises(ferry.QueueClosed):
        queue.get(timeout=PATIENCE)


def test_waiting_puts_stay_within_the_servers_budget_but_for_one_of_each_client(local):
    queue = filled(1, capacity=1)
    server = local.server(max_buffered_bytes=1 << 20)
    server.mount("queue", queue)
    flooder, other = local.start(server), local.client(server.address)
    for _ in range(2):
        puts = [flooder["queue.put"].submit(bytes(400_000)) for _ in range(5)]
        for refused in puts[3:]:
            with pytest.raises(ferry.ResourceExhausted, match="max_buffered_bytes"):
                refused.result()
        last = other["queue.put"].submit(bytes(400_000))
        eventually(lambda: server.stats()["methods"]["queue.put"]["pending"] == 4)
        for _ in range(4):
            with queue.get(timeout=PATIENCE):
                pass
        for put in *puts[:3], last:
            put.result()
    assert queue.stats()["added"] == 9


def test_rollouts_outlive_their_queues_name(local):
    for taken in filled(1).get(), pickle.loads(pickle.dumps(mounted(local, filled(1))[1])).get():
        gc.collect()
        with taken as rollouts:
            assert_same(rollouts, [rollout(0)])


def wait_and_fork():
    full = filled(1, capacity=1)
    for wait in lambda: full.put(0), ferry.RolloutQueue(1).get:
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        try:
            signal.setitimer(signal.ITIMER_REAL, BRIEF)
            wait()
        except KeyboardInterrupt:
            continue
        raise AssertionError("it did not wait")
    with Rig("shm") as rig:
        _, queue = mounted(rig, full)
        with queue.get():
            if (pid := os.fork()) == 0:
                sys.exit()  # Leaves the block with an error.
            assert os.waitpid(pid, 0)[1] == 0
        assert (len(queue), queue.stats()["held"]) == (0, 0)


def test_ctrl_c_ends_a_wait_and_a_forked_child_gives_nothing_back(local):
    local.spawn(wait_and_fork).finish()


def saved_queue():
    """What `data/rollouts-v2.ferry` was saved from. Neither may ever change."""
    queue = ferry.RolloutQueue(5, max_bytes=10_000)
    for number, version in enumerate([0, 1, 2, None, 1]):
        queue.put(rollout(number), version)
    ids(queue, 1, min_version=1)
    queue.close()
    return queue


def test_stored_file_opens(tmp_path):
    stored = HERE / "data/rollouts-v2.ferry"
    queue = ferry.RolloutQueue.load(stored)
    assert queue.stats() == saved_queue().stats()
    queue.save(tmp_path / "again")
    assert (tmp_path / "again").read_bytes() == stored.read_bytes()
    assert queue.get(5).versions == [2, None, 1]
    assert ids(queue, 5) == [2, 3, 4]
    with pytest.raises(ferry.InvalidArgument, match=r"RolloutQueue\.load"):
        ferry.load(stored)
    (tmp_path / "cut").write_bytes(stored.read_bytes()[:-1])
    with pytest.raises(ferry.DataLoss):
        ferry.RolloutQueue.load(tmp_path / "cut")


def test_both_sides_are_told_of_a_restart_once(local, tmp_path):
    first = filled(2)
    server, consumer = mounted(local, first, f"unix:{local.directory}/queue")
    producer = ferry.RolloutQueue.connect(consumer._client, "queue")
    closer = ferry.RolloutQueue.connect(consumer._client, "queue")
    producer.put(rollout(2))
    taken = consumer.get(2)
    first.save(tmp_path / "queue")
    closer.put("forgotten")
    server.stop(grace=0)
    mounted(local, ferry.RolloutQueue.load(tmp_path / "queue"), server.address)

    def is_back():
        try:
            return len(consumer) == 3
        except ferry.Unavailable:
            return False

    eventually(is_back)
    with pytest.raises(ferry.Unavailable, match="confirmed"), taken:
        pass
    for action in lambda: producer.put(rollout(3)), consumer.get, closer.close:
        with pytest.raises(ferry.Unavailable, match="restarted"):
            action()
    producer.put(rollout(3))
    closer.close()
    assert ids(consumer, 5) == [0, 1, 2, 3]


def produce(client, first, report):
    queue = ferry.RolloutQueue.connect(client, "queue")
    for number in range(first, first + 1000):
        queue.put(rollout(number))
        report("put", [number])
    signal.pause()


def consume(client, count, report):
    queue = ferry.RolloutQueue.connect(client, "queue")
    while True:
        with queue.get(count) as rollouts:
            assert_same(rollouts, [rollout(each["id"]) for each in rollouts])
            report("used", [each["id"] for each in rollouts])


def kill_at_random(address, path):
    """Forks producers and consumers, and kills each after a random number of reports."""
    client, generator = ferry.Client(address), random.Random(0)
    log = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT)

    def start(work, argument):
        if pid := os.fork():
            return pid
        try:
            work(client, argument, lambda *entry: os.write(log, f"\n{entry!r}".encode()))
        finally:
            os._exit(1)

    for turn in range(20):
        pids = [start(produce, 2000 * turn), start(produce, 2000 * turn + 1000)]
        pids += [start(consume, generator.randint(1, 12)) for _ in range(2)]
        size = os.fstat(log).st_size + generator.randint(100, 2000)
        eventually(lambda size=size: os.fstat(log).st_size > size)
        for pid in generator.sample(pids, 4):
            os.kill(pid, signal.SIGKILL)
            assert os.waitpid(pid, 0)[1] == signal.SIGKILL


def test_no_rollout_is_lost_or_torn_as_clients_are_killed_and_the_queue_is_saved(local, tmp_path):
    queue, done = ferry.RolloutQueue(8), threading.Event()
    server, _ = mounted(local, queue)

    def check_saves():
        while not done.wait(BRIEF):
            queue.save(tmp_path / "queue")
            copy = ferry.RolloutQueue.load(tmp_path / "queue")
            copy.close()
            numbers = [ids(copy, 1)[0] for _ in range(len(copy))]
            assert len(set(numbers)) == len(numbers)

    with ThreadPoolExecutor(1) as pool:
        saves = pool.submit(check_saves)
        try:
            local.spawn(kill_at_random, server.address, tmp_path / "log").finish()
        finally:
            done.set()
        saves.result()
    queue.close()
    eventually(lambda: queue.stats()["held"] == 0)
    seen = {"put": set(), "used": {ids(queue, 1)[0] for _ in range(len(queue))}}
    for line in (tmp_path / "log").read_text().splitlines():
        if line.endswith(")"):  # A kill may cut a write short.
            kind, numbers = ast.literal_eval(line)
            seen[kind].update(numbers)
    assert len(seen["used"]) == queue.stats()["added"] > 20
    assert seen["put"] <= seen["used"]
