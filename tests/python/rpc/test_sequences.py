"""Sequences: their order, their resets, and what a failure leaves of their state."""

import asyncio
import concurrent.futures
import gc
import io
import logging
import os
import random
import threading
import weakref

import numpy as np
import psutil
import pytest
from support import BRIEF, PATIENCE, Child, eventually, isolated, method_stats, results

import tensorferry as ferry

RAISE, HOLD = 7, 8  # Digits that make the handler raise, and wait for its gate.


class Digits:
    """Appends each call's digit to its state, so a result spells all the steps before it."""

    def __init__(self, gate=None):
        self.gate = gate
        self.seen = []

    def __call__(self, digit, state):
        digits = np.ravel(digit).tolist()
        self.seen += digits
        if HOLD in digits:
            self.gate(None)
        new = state * 10 + digit
        if isinstance(state, np.ndarray):
            state[...] = -1  # Nothing may read this again.
        if RAISE in digits:
            raise ValueError("no sevens")
        return new, new


def serve_digits(rig, batch_size=8, **options):
    digits = Digits(rig.gate())
    signature = (ferry.Spec((), "int64"),)
    server, client = rig.serve(digits, batch_size, state=0, signature=signature, **options)
    return server, client, digits


def wait_for_open(server, count):
    eventually(lambda: method_stats(server, "f")["sequences"] == count)


def assert_refused(sequence, match):
    with pytest.raises(ferry.FailedPrecondition, match=match) as caught:
        sequence(1)
    assert not caught.value.may_have_run


@pytest.mark.parametrize("batch_size", [None, 8])
def test_each_sequence_has_its_own_state(rig, batch_size):
    server, client, _ = serve_digits(rig, batch_size)
    with client.f.open() as one, client.f.open() as other:
        assert [one(1), other(4), one(2), other.submit(5).result(), one(3)] == [1, 4, 12, 45, 123]
        assert asyncio.run(other.aio(6)) == 456
        assert method_stats(server, "f")["sequences"] == 2
        one.reset()
        assert [one(digit=9), other(1)] == [9, 4561]
    wait_for_open(server, 0)
    assert_refused(one, "closed")


def test_pipelined_steps_run_in_order_and_never_share_a_batch(rig):
    batches = []

    def count(owner, step, state):
        batches.append(owner.tolist())
        return step == state, state + 1

    _, client = rig.serve(count, 8, state=0, num_threads=3)
    sequences = [client.f.open() for _ in range(4)]
    futures = [one.submit(n, step) for step in range(200) for n, one in enumerate(sequences)]
    assert all(results(futures))
    assert all(len(set(owners)) == len(owners) for owners in batches)


def test_coroutines_and_threads_take_turns(local):
    _, client = local.serve(lambda x, state: (state, state + 1), 4, state=0)
    sequence = client.f.open()

    async def gather():
        return await asyncio.gather(*(sequence.aio(0) for _ in range(300)))

    assert asyncio.run(gather()) == list(range(300))
    large = np.zeros(1 << 20, np.uint8)  # Its sender lets go of the lock.
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert sorted(pool.map(sequence, [large] * 60)) == list(range(300, 360))


@pytest.mark.parametrize("between", ["reset", "rows", "submit", "swap", "cancel", "failure"])
def test_coroutine_that_is_out_of_turn_does_not_run(local, between):
    _, client, digits = serve_digits(local)
    sequence = client.f.open()

    async def play():
        await sequence.aio(1)
        first = sequence.aio(object() if between == "failure" else 2)
        if between == "submit":
            assert await sequence.submit(5) == 15
        elif between in ("reset", "rows"):
            sequence.reset(rows=True if between == "rows" else None)
        second = sequence.aio(3)
        tasks = [
            *map(asyncio.create_task, (second, first) if between == "swap" else (first, second))
        ]
        if between == "cancel":
            tasks[0].cancel()
        return await asyncio.gather(*tasks, return_exceptions=True), await sequence.aio(4)

    errors, last = asyncio.run(play())
    first_type = {"cancel": asyncio.CancelledError, "failure": TypeError}.get(between)
    assert [*map(type, errors)] == [
        first_type or ferry.FailedPrecondition,
        ferry.FailedPrecondition,
    ]
    assert last == {"reset": 4, "rows": 4, "submit": 154}.get(between, 14)
    assert not {2, 3} & {*digits.seen}


def test_task_that_is_cancelled_after_its_reply_needs_a_reset(local):
    _, client, digits = serve_digits(local)
    sequence = client.f.open()

    async def play():
        task = asyncio.create_task(sequence.aio(HOLD))
        await asyncio.sleep(0)
        digits.gate.open()
        assert sequence(1) == 81  # So the task's reply is here, and the task has had no turn.
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task

    asyncio.run(play())
    assert_refused(sequence, r"given up.*reset\(\)")
    sequence.reset()
    assert [sequence(2), sequence(3)] == [2, 23]


def test_step_that_did_not_run_fails_those_behind_it_and_keeps_the_state(rig):
    _, client, digits = serve_digits(rig)
    sequence = client.f.open()
    held, wrong, behind = sequence.submit(HOLD), sequence.submit("two"), sequence.submit(3)
    digits.gate.open()
    assert held.result() == HOLD
    with pytest.raises(ferry.FailedPrecondition, match="earlier step") as caught:
        behind.result()
    assert not caught.value.may_have_run
    assert isinstance(wrong.exception(), ferry.InvalidArgument)
    assert sequence(4) == 84
    assert digits.seen == [HOLD, 4]


def test_failure_that_nobody_read_is_not_skipped(local):
    _, client, _ = serve_digits(local)
    sequence = client.f.open()
    sequence(1)
    eventually(sequence.submit("two").done)
    assert_refused(sequence, r"earlier step.*args\[0\]")
    assert sequence(3) == 13


def test_shed_step_fails_those_behind_it(local):
    _, client, digits = serve_digits(local, max_pending=1)
    sequence = client.f.open()
    held = sequence.submit(HOLD)
    digits.gate.wait_for_entry()
    waiting, shed, behind = (sequence.submit(digit) for digit in (1, 2, 3))
    assert isinstance(shed.exception(), ferry.ResourceExhausted)
    assert isinstance(behind.exception(), ferry.FailedPrecondition)
    digits.gate.open()
    assert results([held, waiting]) == [8, 81]
    assert sequence(4) == 814


@pytest.mark.parametrize("is_first", [True, False])
def test_step_that_may_have_run_needs_a_whole_reset(rig, is_first):
    server, client, _ = serve_digits(rig)
    sequence = client.f.open()
    if not is_first:
        sequence(1)
    failed, behind = sequence.submit(RAISE), sequence.submit(2)
    assert isinstance(behind.exception(), ferry.FailedPrecondition)
    assert failed.exception().may_have_run
    wait_for_open(server, 0)
    assert_refused(sequence, r"reset\(\).*no sevens")
    sequence.reset(rows=[True])
    assert_refused(sequence, "may have run")
    sequence.reset()
    assert [sequence(3), sequence(4)] == [3, 34]


@pytest.mark.parametrize("how", ["timeout", "cancel"])
def test_step_that_was_given_up_never_moves_the_state(rig, how):
    _, client, digits = serve_digits(rig)
    sequence = client.f.open()
    sequence(1)
    held = sequence.submit(HOLD, timeout=BRIEF if how == "timeout" else None)
    behind = sequence.submit(2)
    if how == "cancel":
        digits.gate.wait_for_entry()
        held.cancel()
    assert isinstance(behind.exception(), ferry.FailedPrecondition)
    if how == "cancel" or held.exception().may_have_run:
        assert_refused(sequence, "may have run")
    sequence.reset()
    after = sequence.submit(3)
    digits.gate.open()
    assert [after.result(), sequence(4)] == [3, 34]


@pytest.mark.parametrize("bad", ["two", RAISE])
def test_reset_stays_pending_until_a_step_that_carries_it_succeeds(local, bad):
    _, client, _ = serve_digits(local)
    sequence = client.f.open()
    sequence(1)
    sequence.reset()
    with pytest.raises(ferry.Error):
        sequence(bad)
    assert [sequence(2), sequence(3)] == [2, 23]


def test_reset_between_pipelined_steps_keeps_its_place(local):
    _, client, digits = serve_digits(local)
    sequence = client.f.open()
    futures = [sequence.submit(HOLD), sequence.submit(1)]
    sequence.reset()
    futures += [sequence.submit(2), sequence.submit(3)]
    sequence.close()
    digits.gate.open()
    assert results(futures) == [8, 81, 2, 23]


def test_restart_is_found_out(rig):
    server, client, _ = serve_digits(rig)
    used, unused = client.f.open(), client.f.open()
    used(1)
    server.stop(grace=0)
    second = rig.server(server.address)
    second.bind("f", Digits(), 8, state=0)
    second.start()
    eventually(lambda: client.echo.submit(0).exception() is None)
    assert unused(5) == 5
    for _ in range(2):
        assert_refused(used, "connection.*lost")
    assert method_stats(second, "f")["calls"] == 1
    used.reset()
    assert [used(2), used(3)] == [2, 23]


def serve_until_killed(address):
    with ferry.Server(address) as server:
        server.bind("f", Digits(lambda _: print("held") or input()), 8, state=0)
        server.start()
        print(server.address)
        server.wait()


def test_server_that_is_killed_in_a_step_is_found_out(local):
    first = local.spawn(serve_until_killed, "127.0.0.1:0")
    address = first.read_line()
    sequence = local.connect(address).f.open()
    assert sequence(1) == 1
    held, behind = sequence.submit(HOLD), sequence.submit(2)
    assert first.read_line() == "held"
    first.kill()
    assert isinstance(held.exception(), ferry.Unavailable)
    assert isinstance(behind.exception(), ferry.FailedPrecondition)
    assert_refused(sequence, r"reset\(\)")  # At once, though no server is there to say so.
    local.spawn(serve_until_killed, address).read_line()
    assert_refused(sequence, r"reset\(\)")
    sequence.reset()
    assert [sequence(3), sequence(4)] == [3, 34]


def test_whatever_fails_a_result_follows_from_the_steps_that_succeeded(rig):
    def remember(step, state):
        if step < 0:
            raise ValueError
        return state, [*state[-3:], int(step)]

    signature = (ferry.Spec((), "int64"),)
    _, client = rig.serve(remember, state=list, signature=signature, max_pending=6, num_threads=2)

    def play(seed):
        dice, sequence, made = random.Random(seed), client.f.open(), []
        for step in range(1, 1500):
            if is_reset := dice.random() < 0.2:
                sequence.reset()
            sent = dice.choices([step, -1, "wrong"], [30, 1, 1])[0]
            future = sequence.submit(sent, timeout=dice.choices([None, 1e-4], [20, 1])[0])
            made.append((step, is_reset, future))
            if dice.random() < 0.03:
                dice.choice(made[-3:])[2].cancel()
            if dice.random() < 0.4:
                future.exception()
        past, has_reset, is_lost, count = [], False, False, 0
        for step, is_reset, future in made:
            has_reset |= is_reset
            if error := future.exception():
                is_lost |= error.may_have_run
                continue
            assert has_reset or not is_lost
            assert future.result() == ([] if has_reset else past)
            past, has_reset, is_lost = [*future.result()[-3:], step], False, False
            count += 1
        return count

    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        assert sum(pool.map(play, range(3))) > 100


@isolated
def test_forked_child_does_not_share_the_state(rig):
    server, client, digits = serve_digits(rig)
    sequence, closed = client.f.open(), client.f.open()
    assert [sequence(1), closed(5)] == [1, 5]
    held = closed.submit(HOLD)
    digits.gate.wait_for_entry()
    closed.close()
    child = os.fork()
    if child == 0:
        status = 1
        try:
            assert_refused(sequence, "forked")
            sequence.reset()
            status = [sequence(2), sequence(3)] != [2, 23]
            sequence.close()
        finally:
            os._exit(status)
    digits.gate.open()
    assert os.waitpid(child, 0)[1] == 0
    assert [held.result(), sequence(4)] == [58, 14]
    wait_for_open(server, 1)


@isolated
def test_forked_child_does_not_wait_for_a_thread_of_its_parent(rig):
    stopped, _, _ = serve_digits(rig)
    address = stopped.address
    stopped.stop()
    log = io.StringIO()
    logging.getLogger("tensorferry").addHandler(logging.StreamHandler(log))
    sequence = rig.client(address).f.open()
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        unsent = pool.submit(sequence, 1)
        eventually(lambda: "waiting for a server" in log.getvalue())
        child = os.fork()
        if child == 0:
            status = 1
            try:
                assert "forked" in str(sequence.submit(5, timeout=0).exception())
                sequence.reset()
                status = [sequence(digit, timeout=PATIENCE) for digit in (2, 3)] != [2, 23]
            finally:
                os._exit(status)
        server = rig.server(address)
        server.bind("f", Digits(), 8, state=0)
        server.start()
        assert (os.waitpid(child, 0)[1], unsent.result(), sequence(4)) == (0, 1, 14)


def test_killed_client_leaves_no_sequence(local):
    server, _, _ = serve_digits(local)
    source = (
        f"import tensorferry\nclient = tensorferry.Client({server.address!r})\n"
        "held = [client.f.open() for _ in range(5)]\nprint([one(1) for one in held])\ninput()"
    )
    with Child.python(source) as child:
        child.read_line()
        assert method_stats(server, "f")["sequences"] == 5
        child.kill()
    wait_for_open(server, 0)


def test_past_max_sequences_the_first_step_is_refused(local):
    _, client, _ = serve_digits(local, max_sequences=2)
    first, second, third = (client.f.open() for _ in range(3))
    assert [first(1), second(2)] == [1, 2]
    with pytest.raises(ferry.ResourceExhausted, match=r"limit of 2.*max_sequences"):
        third(3)
    del first
    assert [third(3), second(4)] == [3, 24]


def test_sequences_and_states_go_together(local):
    _, client, _ = serve_digits(local)
    assert_refused(client.f, r"open\(\)")
    assert_refused(client.echo.open(), "no state")
    described = client.methods()
    assert (described["f"]["has_state"], described["echo"]["has_state"]) == (True, False)
    assert described["f"]["parameters"] == ("digit",)


@isolated
def test_abandoned_sequences_leave_nothing(rig):
    def add(x, state):
        if x.any():
            raise ValueError
        return x, state

    server, client = rig.serve(add, 64, state=np.zeros(256, np.float32), retry_alone=True)

    def abandon(count):
        for _ in range(count // 500):
            with rig.client(server.address) as leaver:
                left = [leaver.f.open() for _ in range(100)]
                results([one.submit(0) for one in left])
            some = [client.f.open() for _ in range(400)]
            results([one.submit(0) for one in some[:300]])
            for one in some[:100]:
                one.close()
            for one in some[200:300]:
                one.submit(0).cancel()
            for one in some[300:]:
                one.submit(0)
            assert some[100].submit(1).exception()
            del some, one
            wait_for_open(server, 0)
        gc.collect()
        return psutil.Process().memory_info().rss

    before = abandon(5_000)
    assert abandon(100_000 if rig.link == "shm" else 2_000) - before < 8 << 20


def test_python_objects_live_as_long_as_their_sequences(local):
    alive = weakref.WeakSet()
    gate = local.gate()

    class History:
        def __init__(self):
            self.lines = []
            self.lock = threading.Lock()  # It can neither be sent nor copied.
            alive.add(self)

    def chat(lines, state):
        if "hold" in lines:
            gate(None)
        for line, history in zip(lines, state, strict=True):
            history.lines.append(line)
        said = [" ".join(history.lines) for history in state]
        return [KeyError(text) if "bad" in text else text for text in said], state

    _, client = local.serve(chat, 2, collate="list", state=History, max_wait=BRIEF)
    one, other = client.f.open(), client.f.open()
    assert results([one.submit("a"), other.submit("x")]) == ["a", "x"]
    good, bad = one.submit("b"), other.submit("bad")
    assert (good.result(), bad.exception().type_name) == ("a b", "KeyError")
    assert_refused(other, "may have run")
    one.reset(rows=True)
    assert one("c") == "c"
    eventually(lambda: len(alive) == 1)
    held = one.submit("hold")
    gate.wait_for_entry()
    held.cancel()
    one.close()
    client.echo(0, timeout=PATIENCE)
    gate.open()
    eventually(lambda: not alive)
