"""Turns, shedding and `handler_timeout`, as clients see them. The C tests have the policies."""

import asyncio
import threading

import pytest
from support import BRIEF, PATIENCE, eventually, method_stats, results, wait_for_pending

import tensorferry as ferry
from tensorferry.prometheus import Collector


def test_client_waits_for_one_batch_of_another_that_has_thousands_queued(local):
    gate = local.gate()
    server, greedy = local.serve(gate)
    polite = local.connect(server.address)
    futures = [greedy.f.submit(0)]
    gate.wait_for_entry()
    futures += [greedy.f.submit(number) for number in range(1, 2000)]
    wait_for_pending(server, "f", 1999)
    futures += [polite.f.submit("first"), polite.f.submit("second")]
    wait_for_pending(server, "f", 2001)
    gate.open()
    assert results(futures) == [*range(2000), "first", "second"]
    assert gate.seen == [0, 1, "first", 2, "second", *range(3, 2000)]


def test_shed_call_fails_before_its_deadline_and_has_not_run(local):
    """Each round has three runs take a while, so that no caller far back in the queue has a chance.

    A stall of the machine can only make the method forget its overload, and cost another round.
    """
    entered, leave, seen = threading.Semaphore(0), threading.Semaphore(0), []

    def handler(value):
        seen.append(value)
        entered.release()
        assert leave.acquire(timeout=PATIENCE)

    def sheds():
        assert client.f.submit("late", timeout=timeout).exception(PATIENCE)
        wait_for_pending(server, "f", count - len(seen))
        for _ in range(3):
            threading.Event().wait(BRIEF / 10)
            leave.release()
            assert entered.acquire(timeout=PATIENCE)
        errors.append(client.f.submit("late", timeout=timeout).exception(PATIENCE))
        return "overloaded" in str(errors[-1])

    count, timeout, errors = 1000, 0.25, []
    server, client = local.serve(handler)
    futures = [client.f.submit(number) for number in range(count)]
    assert entered.acquire(timeout=PATIENCE)
    eventually(sheds)
    assert isinstance(errors[-1], ferry.DeadlineExceeded)
    assert not errors[-1].may_have_run
    leave.release(count)
    results(futures)
    assert seen == list(range(count))
    assert method_stats(server, "f")["shed"] >= 1


def test_stats_show_the_calls_that_a_handler_has(local):
    gate = local.gate()
    server, client = local.serve(gate, 2, max_wait=float("inf"))
    futures = [client.f.submit(number) for number in range(4)]
    gate.wait_for_entry()
    wait_for_pending(server, "f", 2)
    stats = client.stats()["methods"]["f"]
    assert (stats["running"], stats["handler_time"]["count"]) == (2, 0)
    assert stats["busy_seconds"] == stats["oldest_running_seconds"] > 0
    metrics = {
        sample.name: sample.value
        for family in Collector(server).collect()
        for sample in family.samples
        if sample.labels.get("method") == "f"
    }
    assert (metrics["ferry_running_calls"], metrics["ferry_shed_total"]) == (2, 0)
    assert metrics["ferry_busy_seconds_total"] == metrics["ferry_oldest_running_seconds"] > 0
    gate.open()
    results(futures)
    eventually(lambda: method_stats(server, "f")["handler_time"]["count"] == 2)
    stats = method_stats(server, "f")
    assert (stats["running"], stats["oldest_running_seconds"]) == (0, 0)
    assert stats["busy_seconds"] == pytest.approx(2 * stats["handler_time"]["mean"])


def test_hung_handler_fails_its_callers_and_holds_the_server_unready_until_it_returns(local):
    gate = local.gate()
    server, client = local.serve(gate, 2, max_wait=float("inf"), handler_timeout=BRIEF)
    for future in [client.f.submit(number) for number in range(2)]:
        with pytest.raises(ferry.DeadlineExceeded, match=r"handler_timeout of 0\.05 s") as raised:
            future.result(PATIENCE)
        assert raised.value.may_have_run
    assert not server.ready
    assert method_stats(server, "f")["running"] == 2
    assert client.echo(1) == 1
    gate.open()
    eventually(lambda: server.ready)


def test_handler_timeout_cancels_an_async_def(local):
    async def hang():
        await asyncio.Event().wait()

    server, client = local.serve(hang, handler_timeout=BRIEF)
    with pytest.raises(ferry.DeadlineExceeded, match="handler_timeout"):
        client.f()
    eventually(lambda: server.ready and method_stats(server, "f")["running"] == 0)


def test_handler_timeout_is_for_each_step_of_a_stream(local):
    gate = local.gate()
    server = local.server()
    server.bind_stream("f", lambda: None, gate, handler_timeout=BRIEF)
    with pytest.raises(ferry.DeadlineExceeded, match="handler_timeout"):
        list(local.start(server).f.stream())


def test_methods_that_share_a_queue_keep_their_own_handler_timeouts(local):
    queue = ferry.BatchQueue(2)
    server = local.server()
    server.bind_queue("hasty", queue, handler_timeout=BRIEF)
    server.bind_queue("patient", queue, handler_timeout=float("inf"))
    client = local.start(server)
    hasty, patient = client.hasty.submit(1), client.patient.submit(2)
    batch = queue.get(max_wait=float("inf"), timeout=PATIENCE)
    assert "handler_timeout" in str(hasty.exception(PATIENCE))
    batch.reply(batch.inputs[0])
    assert patient.result(PATIENCE) == 2


@pytest.mark.parametrize("seconds", [0, -1, float("nan"), "30"])
def test_handler_timeout_must_be_a_positive_time(local, seconds):
    with pytest.raises((ferry.InvalidArgument, TypeError), match="handler_timeout"):
        local.server().bind("f", print, handler_timeout=seconds)
