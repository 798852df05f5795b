"""BatchQueue and Batch: batching under the user's own loop."""

import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import BRIEF, PATIENCE, assert_same, results, wait_for_pending

import tensorferry as ferry


def echo_one_batch(queue, **options):
    with queue.get(timeout=PATIENCE, **options) as batch:
        (rows,) = batch.inputs
        batch.reply(rows)
        return rows.tolist()


def test_batch_has_inputs_and_size_and_answers_its_callers(rig):
    _, client, queue = rig.serve_queue(3)
    futures = [client.f.submit(np.full(2, tag), tag) for tag in range(3)]
    batch = queue.get(max_wait=math.inf, timeout=PATIENCE)
    assert batch.size == 3
    assert_same(batch.inputs, (np.array([[0, 0], [1, 1], [2, 2]]), np.arange(3)))
    reply = batch.inputs[1] * 10
    batch.reply(reply)
    reply[:] = -1
    assert results(futures) == [0, 10, 20]


@pytest.mark.parametrize(("collate", "size"), [("stack", 2), ("concat", 6), ("list", 2)])
def test_size_counts_rows_under_concat_and_calls_otherwise(rig, collate, size):
    server, client, queue = rig.serve_queue(8, collate=collate)
    futures = [client.f.submit(np.full(3, tag)) for tag in range(2)]
    wait_for_pending(server, "f", 2)
    with queue.get(timeout=PATIENCE) as batch:
        assert batch.size == len(batch.inputs[0]) == size
        batch.reply(batch.inputs[0])
    assert_same(results(futures), [np.full(3, tag) for tag in range(2)])


def test_get_runs_out_of_time_and_loses_nothing(rig):
    _, client, queue = rig.serve_queue(2)
    with pytest.raises(ferry.DeadlineExceeded):
        queue.get(timeout=0)
    future = client.f.submit(1)
    with pytest.raises(ferry.DeadlineExceeded):
        queue.get(max_wait=math.inf, timeout=BRIEF)
    assert echo_one_batch(queue, max_wait=BRIEF) == [1]
    assert future.result(PATIENCE) == 1


def test_batches_may_be_answered_late_in_any_order_from_any_thread(rig):
    _, client, queue = rig.serve_queue(2, collate="concat")
    future = client.f.submit(np.arange(6))
    batches = [queue.get(timeout=PATIENCE) for _ in range(3)]
    with ThreadPoolExecutor(1) as pool:
        list(pool.map(lambda batch: batch.reply(batch.inputs[0]), reversed(batches)))
    assert_same(future.result(PATIENCE), np.arange(6))


def test_inputs_outlive_their_batch(rig):
    _, client, queue = rig.serve_queue(1)
    kept = []
    for tag in range(10):
        future = client.f.submit(np.full(10_000, tag))
        with queue.get(timeout=PATIENCE) as batch:
            kept.append(batch.inputs[0])
            batch.reply(None)
        future.result(PATIENCE)
    assert_same(kept, [np.full((1, 10_000), tag) for tag in range(10)])


def test_fail_reaches_every_caller(rig):
    _, client, queue = rig.serve_queue(2)
    futures = [client.f.submit(tag) for tag in range(2)]
    queue.get(max_wait=math.inf, timeout=PATIENCE).fail(KeyError("no such model"))
    for future in futures:
        with pytest.raises(ferry.RemoteError, match=r"KeyError.*no such model"):
            future.result(PATIENCE)


def test_dropped_batch_fails_its_callers(rig):
    _, client, queue = rig.serve_queue(1)
    future = client.f.submit(1)
    queue.get(timeout=PATIENCE)
    with pytest.raises(ferry.Cancelled):
        future.result(PATIENCE)


def test_leaving_with_unanswered_fails_the_callers(rig):
    _, client, queue = rig.serve_queue(1)
    future = client.f.submit(1)
    with queue.get(timeout=PATIENCE) as batch:
        assert batch.size == 1
    with pytest.raises(ferry.Cancelled):
        future.result(PATIENCE)


def test_exception_in_with_fails_the_callers_and_propagates(rig):
    _, client, queue = rig.serve_queue(1)
    future = client.f.submit(1)
    with pytest.raises(OSError, match="disk full"), queue.get(timeout=PATIENCE):
        raise OSError("disk full")
    with pytest.raises(ferry.RemoteError, match="disk full"):
        future.result(PATIENCE)


def test_batch_is_answered_once(local):
    _, client, queue = local.serve_queue(1)
    future = client.f.submit(1)
    batch = queue.get(timeout=PATIENCE)
    batch.reply("first")
    with pytest.raises(ferry.FailedPrecondition):
        batch.reply("second")
    with pytest.raises(ferry.FailedPrecondition):
        batch.fail(ValueError("third"))
    assert future.result(PATIENCE) == "first"


def test_reply_with_wrong_rows_fails_both_sides(rig):
    _, client, queue = rig.serve_queue(1)
    future = client.f.submit(1)
    with pytest.raises(ferry.InvalidArgument):
        queue.get(timeout=PATIENCE).reply(np.zeros(2))
    assert isinstance(future.exception(PATIENCE), ferry.InvalidArgument)


def test_caller_that_leaves_a_running_batch_does_not_disturb_the_others(rig):
    server, client, queue = rig.serve_queue(2)
    leaver = rig.connect(server.address)
    leaver.f.submit(np.zeros(10_000))
    future = client.f.submit(np.ones(10_000))
    with queue.get(max_wait=math.inf, timeout=PATIENCE) as batch:
        leaver.close(grace=0)
        client.echo(0)
        batch.reply(batch.inputs[0])
    assert_same(future.result(PATIENCE), np.ones(10_000))


def test_keywords_are_refused(rig):
    _, client, _ = rig.serve_queue(1)
    with pytest.raises(ferry.InvalidArgument, match="keyword"):
        client.f(x=1)


def test_set_batch_size_applies_to_rows_not_yet_handed_out(rig):
    _, client, queue = rig.serve_queue(2, collate="concat")
    future = client.f.submit(np.arange(8))
    assert echo_one_batch(queue) == [0, 1]
    queue.set_batch_size(5)
    assert echo_one_batch(queue) == [2, 3, 4, 5, 6]
    assert echo_one_batch(queue) == [7]
    assert_same(future.result(PATIENCE), np.arange(8))


def test_set_batch_size_wakes_a_get_that_waits_for_more(rig):
    server, client, queue = rig.serve_queue(8)
    with ThreadPoolExecutor(1) as pool:
        taken = pool.submit(echo_one_batch, queue, max_wait=math.inf)
        futures = [client.f.submit(tag) for tag in range(3)]
        wait_for_pending(server, "f", 3)
        queue.set_batch_size(3)
        assert taken.result() == results(futures) == [0, 1, 2]


@pytest.mark.parametrize("size", [0, -1])
def test_batch_size_must_be_positive(size):
    with pytest.raises(ValueError, match=r"batch.size"):
        ferry.BatchQueue(size)
    with pytest.raises(ValueError, match=r"batch.size"):
        ferry.BatchQueue(1).set_batch_size(size)


def test_one_queue_serves_several_names_and_servers(rig):
    queue = ferry.BatchQueue(4)
    futures = []
    for tag in (0, 2):
        server = rig.server()
        server.bind_queue("a", queue)
        server.bind_queue("b", queue)
        client = rig.start(server)
        futures += [client.a.submit(tag), client.b.submit(tag + 1)]
    assert sorted(echo_one_batch(queue, max_wait=math.inf)) == results(futures) == [0, 1, 2, 3]


def test_close_wakes_every_get_and_fails_waiting_and_later_calls(rig):
    server, client, queue = rig.serve_queue(2)
    with ThreadPoolExecutor(3) as pool:
        getters = [pool.submit(queue.get, max_wait=math.inf, timeout=PATIENCE) for _ in range(3)]
        waiting = client.f.submit(1)
        wait_for_pending(server, "f", 1)
        queue.close()
        queue.close()
        for future in [*getters, waiting, client.f.submit(2)]:
            assert isinstance(future.exception(PATIENCE), ferry.QueueClosed)
    assert client.echo(3) == 3


def test_batch_can_be_answered_after_close(rig):
    _, client, queue = rig.serve_queue(1)
    future = client.f.submit(1)
    batch = queue.get(timeout=PATIENCE)
    queue.close()
    batch.reply("late")
    assert future.result(PATIENCE) == "late"


def test_iteration_ends_when_the_queue_closes(rig):
    _, client, queue = rig.serve_queue(4)

    def consume():
        rows = 0
        for batch in queue:
            rows += batch.size
            batch.reply(batch.inputs[0] + 1)
        return rows

    with ThreadPoolExecutor(1) as pool:
        consumed = pool.submit(consume)
        try:
            assert results([client.f.submit(tag) for tag in range(20)]) == list(range(1, 21))
        finally:
            queue.close()
        assert consumed.result(PATIENCE) == 20


def test_stop_leaves_the_queue_open_for_another_server(rig):
    first, _, queue = rig.serve_queue(1)
    first.stop()
    second = rig.server()
    second.bind_queue("f", queue)
    future = rig.start(second).f.submit(5)
    assert echo_one_batch(queue) == [5]
    assert future.result(PATIENCE) == 5
