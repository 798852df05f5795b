"""The replay buffer, which behaves the same in this process and through a server."""

import contextlib
import inspect
import math
import os
import pickle
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import BRIEF, PATIENCE, Rig, assert_same, eventually, wait_for_pending

import tensorferry as ferry


@pytest.fixture(params=["local", "shm", "tcp"])
def make(request):
    """Makes a buffer, and returns it or what stands for it."""
    if request.param == "local":
        yield ferry.Replay
        return
    with Rig(request.param) as rig:
        yield lambda *args, **options: mounted(rig, ferry.Replay(*args, **options))[1]


def mounted(rig, replay, **options):
    server = rig.server()
    server.mount("replay", replay)
    return server, ferry.Replay.connect(rig.start(server, **options), "replay")


def step(number):
    return {
        "obs": np.full((2, 3), number, np.float32),
        "extra": (np.int16(number), number % 2 == 0),
    }


def steps(numbers):
    numbers = np.array(numbers)
    obs = np.repeat(numbers, 6).reshape(-1, 2, 3).astype(np.float32)
    return {"obs": obs, "extra": (numbers.astype(np.int16), numbers % 2 == 0)}


def ids_by_item(replay):
    """For a buffer of ints whose priorities are all alike."""
    items, ids, _ = replay.sample(4 * len(replay))
    return dict(zip(items.tolist(), ids.tolist(), strict=True))


def test_sample_stacks_items_with_their_ids_and_weights(make):
    replay = make(8, alpha=0.5, beta=0.3)
    for number in range(1, 5):
        assert replay.add(step(number), priority=number) is None
    for beta in (None, 0, 1.0):
        items, ids, weights = replay.sample(64, beta=beta)
        numbers = items["extra"][0]
        assert_same(items, steps(numbers))
        assert (ids.dtype, ids.shape, weights.dtype) == (np.int64, (64,), np.float32)
        assert len(set(zip(ids, numbers, strict=True))) == len(set(ids)) == 4
        chance = np.sqrt(numbers.astype(float)) / np.sqrt([1, 2, 3, 4]).sum()
        expected = (4 * chance) ** -(0.3 if beta is None else beta)
        np.testing.assert_allclose(weights, expected / expected.max(), rtol=1e-6)


def test_oldest_items_leave_and_priorities_come_back_as_given(make):
    replay = make(5)
    priorities = [0.1, 1e-300, 0.0, 3, 1e308, math.pi, 5e-324]
    for number, priority in enumerate(priorities):
        replay.add(step(number), priority)
    assert len(replay) == 5
    assert_same(replay.take_new(), (steps(range(2, 7)), np.array(priorities[2:])))


def test_batch_larger_than_the_buffer_keeps_its_end(make):
    replay = make(3)
    replay.add(step(0))
    replay.add_batch(steps(range(1, 9)), [50, 1, 1, 1, 1, 2, 3, 4])
    assert replay.stats() == {
        "size": 3,
        "capacity": 3,
        "added": 9,
        "item_bytes": 27,
        "highest_priority": 50.0,
        "alpha": 0.6,
        "beta": 0.4,
        "min_size": 1,
    }
    assert_same(replay.take_new(), (steps([6, 7, 8]), np.array([2.0, 3, 4])))


def test_default_priority_is_the_highest_so_far(make):
    replay = make(8)
    replay.add(0, 0.0)
    replay.add(1)
    replay.update_priorities(ids_by_item(replay)[1], 7.0)
    replay.update_priorities(ids_by_item(replay)[1], 0.5)
    replay.add_batch(np.array([2, 3]))
    assert replay.take_new()[1].tolist() == [0.0, 0.5, 7.0, 7.0]
    low = make(8)
    low.add(0, 0.25)
    low.add(1)
    assert low.take_new()[1].tolist() == [0.25, 0.25]


def test_take_new_removes_what_came_since_the_last_take(make):
    replay, other = make(4), ferry.Replay(10)
    assert_same(replay.take_new(), (None, np.zeros(0)))
    for numbers in ([], [0, 1, 2], [], [3, 4, 5]):
        for number in numbers:
            replay.add(step(number), number)
        other.add_batch(*replay.take_new(2))
        assert len(replay) == max(len(numbers) - 2, 0)
        other.add_batch(*replay.take_new())
    assert_same(other.take_new(), (steps(range(6)), np.arange(6.0)))
    assert_same(replay.take_new(), (steps([]), np.zeros(0)))
    replay.add(step(9))
    assert_same(replay.sample(8)[0], steps([9] * 8))


@pytest.mark.parametrize("field_count", [1, 30])
def test_remote_take_leaves_what_its_reply_cannot_hold(local, field_count):
    buffer = ferry.Replay(20_000)
    for number in range(20_000):
        buffer.add([number] * field_count)
    _, replay = mounted(local, buffer, max_message_bytes=150_000)
    taken = []
    while len(buffer):
        taken += replay.take_new()[0][0].tolist()
    assert taken == list(range(20_000))


def test_remote_take_keeps_an_item_that_no_reply_can_hold(local):
    buffer = ferry.Replay(1)
    buffer.add(np.zeros(20_000))
    _, replay = mounted(local, buffer, max_message_bytes=150_000)
    with pytest.raises(ferry.ResourceExhausted, match="max_message_bytes"):
        replay.take_new()
    assert len(buffer) == 1


def test_ids_that_are_not_in_the_buffer_are_skipped(make):
    replay = make(3)
    replay.add_batch(np.arange(3))
    old = ids_by_item(replay)
    replay.add(3)
    replay.take_new(1)
    ids = [old[0], old[1], old[2], old[2], 0, 1, 2, -1, 2**63 - 1, old[2] + 3]
    assert replay.update_priorities(ids, [9, 9, 4, 5, 9, 9, 9, 9, 9, 9]) == 2
    assert replay.stats()["highest_priority"] == 5
    assert replay.take_new()[1].tolist() == [5.0, 1.0]
    assert replay.update_priorities([], []) == replay.update_priorities(np.array([]), ()) == 0


@pytest.mark.parametrize(
    "form",
    [
        list,
        lambda numbers: [np.float32(number) for number in numbers],
        lambda numbers: np.array(numbers, ">f4")[:, None],
        lambda numbers: np.array(numbers[::-1])[::-1],
        lambda numbers: np.array(numbers, ml_dtypes.bfloat16),
        *(lambda numbers, code=code: np.array(numbers, code) for code in "ebhiBHIQ"),
    ],
)
def test_priorities_come_in_any_real_form(form):
    replay = ferry.Replay(3)
    replay.add_batch(np.arange(3), form([0, 3, 100]))
    assert replay.take_new()[1].tolist() == [0, 3, 100]


def test_every_finite_float16_priority_is_exact():
    priorities = np.arange(0x7C00, dtype=np.uint16).view(np.float16)
    replay = ferry.Replay(len(priorities))
    replay.add_batch(priorities, priorities)
    assert_same(replay.take_new(), (priorities, priorities.astype(float)))


BAD_PRIORITIES = [
    ([1, -1e-9], r"priorities\[1\] must be finite and not negative, not -1e-09"),
    (np.array([math.nan, 1], np.float16), r"priorities\[0\] must be finite"),
    (np.array([1, math.inf]), r"priorities\[1\] must be finite"),
    ([1, 2, 3], "must be 2 numbers, one for each item, not a list of 3"),
    (1.0, "must be 2 numbers"),
    ([1, "2"], r"priorities\[1\] must be a real number, not a string"),
    (np.ones(2, np.complex64), r"must be real numbers, one for each item, not complex64\[2\]"),
    (np.ones((1, 2)), r"not float64\[1, 2\]"),
]

UNLIKE_ITEMS = [
    (
        {**step(1), "obs": np.ones((2, 3))},
        r'item\["obs"\] must be float32\[2, 3\].*float64\[2, 3\]',
    ),
    ({**step(1), "obs": np.ones((3, 2), "f")}, r"not float32\[3, 2\]"),
    ({**step(1), "obs": 1.0}, "not the float 1"),
    ({**step(1), "extra": [np.int16(1), True]}, "must be a tuple of 2 .* not a list of 2"),
    ({**step(1), "extra": (np.int16(1), 1)}, r'item\["extra"\]\[1\] must be bool\[\]'),
    ({**step(1), "extra": (2**15, True)}, r"must be int16\[\] .* not the int 32768"),
    ({**step(1), "more": 1}, 'not a map with the keys "obs", "extra", "more"'),
    ({"obs": step(1)["obs"], "other": 1}, 'not a map with the keys "obs", "other"'),
    (None, "not None"),
]

UNLIKE_BATCHES = [
    (step(1), r'items\["obs"\] must be rows of float32\[2, 3\]'),
    ({**steps([1]), "obs": steps([1, 2])["obs"]}, "has 1 rows, but the tensors before it have 2"),
    (
        {**steps([1]), "extra": (1, True)},
        "must be a tensor with a row for each item, not the int 1",
    ),
]


def test_bad_input_is_refused_and_changes_nothing(make):
    replay, twin = make(4, seed=3), ferry.Replay(4, seed=3)
    for each in (replay, twin):
        each.add_batch(steps(range(4)), [1, 2, 3, 4])
    ids = replay.sample(2)[1]
    twin.sample(2)
    cases = [
        *((replay.add_batch, (steps([7, 8]), bad), text) for bad, text in BAD_PRIORITIES),
        *((replay.update_priorities, (ids, bad), text) for bad, text in BAD_PRIORITIES),
        *((replay.add, (step(7), bad), "priority must be") for bad in (-1, math.nan, "1", [1, 2])),
        *((replay.add, (bad, 99), text) for bad, text in UNLIKE_ITEMS),
        *((replay.add_batch, (bad,), text) for bad, text in UNLIKE_BATCHES),
        (replay.update_priorities, (ids.astype(float), [9, 9]), "ids must be integers"),
        (replay.update_priorities, (ids.astype(np.int32), [9, 9]), "64 bits.* not int32"),
        (replay.update_priorities, (list(ids.astype(np.uint32)), [9, 9]), "of 64 bits"),
        (replay.update_priorities, (ids, None), "must be 2 numbers"),
        (replay.sample, (0,), "batch_size must be at least 1"),
        (lambda: replay.sample(1, beta=-1), (), "beta must be finite and not negative"),
    ]
    for method, args, text in cases:
        with pytest.raises(ferry.InvalidArgument, match=text):
            method(*args)
    with pytest.raises(TypeError, match=r'item\["obs"\]: cannot send a value of type set'):
        replay.add({"obs": set()})
    with pytest.raises(TypeError, match="missing its argument 'priorities'"):
        replay.update_priorities(ids)
    with pytest.raises(ferry.ResourceExhausted, match="over the limit"):
        replay.sample(2**40)
    assert replay.stats() == twin.stats()
    assert_same(replay.sample(16)[::2], twin.sample(16)[::2])
    assert_same(replay.take_new(), twin.take_new())


def test_refused_first_item_decides_nothing(make):
    replay = make(4)
    for args in [
        (np.ones(3), -1),
        ("only text",),
        (np.ones(0),),
        (np.ones((1,) * 32),),
        ([1, ferry.Spec((), "int32")],),
    ]:
        with pytest.raises(ferry.InvalidArgument):
            replay.add(*args)
    with pytest.raises(ferry.InvalidArgument, match=r"items\[1\] must be a tensor with a row"):
        replay.add_batch([np.ones(2), 1.0])
    replay.add_batch(np.ones((0, 7)))
    replay.add(step(1))
    assert_same(replay.take_new()[0], steps([1]))


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"capacity": 0}, ferry.InvalidArgument),
        ({"capacity": 2**41}, ferry.InvalidArgument),
        ({"capacity": 2.5}, TypeError),
        ({"alpha": -0.1}, ferry.InvalidArgument),
        ({"alpha": "0.6"}, TypeError),
        ({"beta": math.nan}, ferry.InvalidArgument),
        ({"min_size": 11}, ferry.InvalidArgument),
        ({"seed": 1.5}, TypeError),
    ],
)
def test_bad_option_is_named(options, error):
    with pytest.raises(error, match=next(iter(options))):
        ferry.Replay(**{"capacity": 10, **options})


def test_ints_join_floats_and_stacked_numbers_join_plain_ones(make):
    replay = make(4)
    replay.add({"r": 2**60 + 1, "done": False})
    replay.add_batch({"done": np.array([True]), "r": np.array([1], np.int32)})
    assert_same(replay.take_new(1)[0], {"r": np.array([2**60 + 1]), "done": np.array([False])})
    replay.add({"r": 0.5, "done": np.True_})
    replay.add({"r": 3, "done": False})
    replay.add_batch({"r": np.array([0.25], np.float32), "done": np.array([False])})
    assert set(replay.sample(16)[0]["r"]) == {1, 0.5, 3, 0.25}
    assert_same(replay.take_new()[0]["r"], np.array([1, 0.5, 3, 0.25]))
    stacked_first = make(4)
    stacked_first.add_batch(np.array([1.5], np.float32))
    stacked_first.add(2)
    assert_same(stacked_first.take_new()[0], np.array([1.5, 2], np.float32))


NANOSECONDS = 1735689600123456789


@pytest.mark.parametrize("fraction", [0.5, np.float32(0.5)])
def test_float_is_refused_while_the_buffer_holds_an_int_that_it_would_round(make, fraction):
    replay = make(4)
    replay.add({"t": 1})
    replay.add({"t": NANOSECONDS})
    with pytest.raises(ferry.InvalidArgument, match=r'item\["t"\] is a float, but .* would round'):
        replay.add({"t": fraction})
    with pytest.raises(ferry.InvalidArgument, match="would round"):
        replay.add_batch({"t": np.full(2, fraction)})
    assert_same(replay.take_new()[0], {"t": np.array([1, NANOSECONDS])})
    replay.add({"t": fraction})


@pytest.mark.parametrize(
    ("first", "exact", "rounded"),
    [
        (0.5, -(2**63), NANOSECONDS),
        (0.5, 2**53, -(2**53) - 1),
        (np.float64(0.5), 2**60, NANOSECONDS),
        (np.float32(0.5), 2**24 + 2, 2**24 + 1),
        (np.complex64(0.5), 2**24, 2**24 + 1),
        (np.float16(0.5), 2047, 2049),
        (ml_dtypes.bfloat16(0.5), 255, 257),
    ],
)
def test_int_is_refused_where_floats_would_round_it(first, exact, rounded):
    replay = ferry.Replay(4)
    replay.add([first])
    replay.add([exact])
    with pytest.raises(ferry.InvalidArgument, match=rf"item\[0\] has the int {rounded}, which"):
        replay.add([rounded])
    with pytest.raises(ferry.InvalidArgument):
        replay.add_batch([np.array([1, rounded])])
    assert replay.take_new()[0][0].tolist() == [0.5, exact]


def test_loaded_buffer_still_refuses_to_round_its_ints(tmp_path):
    replay = ferry.Replay(2)
    replay.add([NANOSECONDS, 0.5])
    replay.add([0, 2**24 + 1])
    replay.save(tmp_path / "replay")
    loaded = ferry.Replay.load(tmp_path / "replay")
    with pytest.raises(ferry.InvalidArgument, match="would round"):
        loaded.add([0.5, 0.5])
    assert loaded.take_new(tensors="torch")[0][1].tolist() == [0.5, 2**24 + 1]


@pytest.mark.parametrize("library", ["torch", "jax"])
def test_int_among_floats_is_not_rounded_to_the_default_float_dtype(make, library):
    replay = make(4)
    replay.add(1735689601)
    replay.add(0.5)
    assert replay.take_new(tensors=library)[0].tolist() == [1735689601, 0.5]


def test_text_and_none_are_the_same_in_every_item(make):
    replay = make(4)
    replay.add([1, "pong", b"v4", None, {}])
    with pytest.raises(ferry.InvalidArgument, match=r"item\[1\] differs from the first item's"):
        replay.add([1, "ping", b"v4", None, {}])
    assert_same(replay.sample(2)[0], [np.array([1, 1]), "pong", b"v4", None, {}])


def test_fields_of_every_small_size_stay_apart():
    rng = np.random.default_rng(0)
    items = [rng.integers(256, size=(3, size), dtype=np.uint8) for size in range(40)]
    replay = ferry.Replay(3)
    replay.add_batch(items)
    assert_same(replay.take_new()[0], items)


def test_buffer_shares_no_memory_with_its_callers(make):
    replay = make(4)
    frame = np.ones((84, 84, 40), np.uint8)
    replay.add(frame)
    frame[:] = 2
    replay.sample(1)[0][:] = 3
    assert (replay.sample(3)[0] == 1).all()


def test_results_come_in_the_library_that_is_asked_for(make):
    import jax
    import torch

    replay = make(4)
    replay.add({"x": torch.ones(2, dtype=torch.bfloat16), "y": np.float64(1), "r": 0.5})
    items, ids, weights = replay.sample(3, tensors="torch", device="cpu")
    dtypes = [tensor.dtype for tensor in (*items.values(), ids, weights)]
    assert dtypes == [torch.bfloat16, torch.float64, torch.float32, torch.int64, torch.float32]
    assert replay.update_priorities(ids, torch.ones(3, 1, requires_grad=True) * 2) == 3
    _, ids, weights = replay.sample(3, tensors="jax")
    assert isinstance(ids, jax.Array)
    assert replay.update_priorities(ids, weights * 4) == 3
    items, priorities = replay.take_new(tensors="torch")
    assert (items["r"].dtype, priorities.tolist()) == (torch.float32, [4.0])


def test_sample_waits_for_min_size_and_for_a_priority(make):
    replay = make(4, min_size=2)
    with ThreadPoolExecutor(2) as pool:
        waiting = [pool.submit(replay.sample, rows, timeout=PATIENCE) for rows in (1, 5000)]
        replay.add(1, 1.0)
        with pytest.raises(ferry.DeadlineExceeded):
            replay.sample(1, timeout=BRIEF)
        assert not any(future.done() for future in waiting)
        replay.add(2, 0.0)
        assert [set(future.result()[0]) for future in waiting] == [{1}, {1}]
        ids = replay.sample(1)[1]
        replay.update_priorities(ids, [0])
        later = pool.submit(replay.sample, 1, timeout=PATIENCE)
        with pytest.raises(ferry.DeadlineExceeded):
            replay.sample(1, timeout=BRIEF)
        replay.update_priorities(ids, [1])
        assert later.result()[1] == ids


@pytest.mark.parametrize("alpha", [0, 0.6, 1, 2])
@pytest.mark.parametrize("batch_size", [1, 50])
def test_frequencies_follow_priority_to_the_alpha(alpha, batch_size):
    priorities = np.random.default_rng(0).uniform(0.5, 4, 130)
    priorities[::13] = 0
    replay = ferry.Replay(100, alpha=alpha, seed=1)
    replay.add_batch(np.arange(130), priorities)
    drawn = np.concatenate([replay.sample(batch_size)[0] for _ in range(40_000 // batch_size)])
    counts = np.bincount(drawn, minlength=130)
    is_live = (np.arange(130) >= 30) & (priorities > 0)
    assert not counts[~is_live].any()
    expected = len(drawn) * priorities[is_live] ** alpha / (priorities[is_live] ** alpha).sum()
    # With 91 degrees of freedom, chi-squared passes 150 once in ten thousand.
    assert ((counts[is_live] - expected) ** 2 / expected).sum() < 150


def test_sample_is_stratified():
    replay = ferry.Replay(1000, alpha=1)
    replay.add_batch(np.arange(600), np.full(600, 0.5))
    assert replay.sample(600)[0].tolist() == list(range(600))


def test_a_million_wild_updates_draw_no_empty_or_zero_slot_and_leave_no_drift():
    rng = np.random.default_rng(0)
    replay = ferry.Replay(5000, alpha=1, seed=0)
    replay.add_batch(np.arange(1, 3001))
    ids = replay.sample(3000)[1]
    priorities = np.ones(3000)
    for _ in range(1000):
        chosen = rng.choice(3000, 1000, replace=False)
        priorities[chosen] = 10 ** rng.uniform(-6, 6, 1000) * (rng.random(1000) < 0.7)
        replay.update_priorities(ids[chosen], priorities[chosen])
        drawn = replay.sample(256)[0]
        assert drawn.all()
        assert priorities[drawn - 1].all()
    replay.update_priorities(ids, np.arange(3000) % 1000 // 999 * 2.0**-60)
    assert np.bincount(replay.sample(3000)[0])[[1000, 2000, 3000]].tolist() == [1000] * 3


@pytest.mark.parametrize("alpha", [1, 3])
def test_extreme_priorities_neither_overflow_nor_vanish(alpha):
    replay = ferry.Replay(64, alpha=alpha)
    replay.add_batch(np.arange(64), np.full(64, 1.7e308))
    items, ids, weights = replay.sample(64)
    assert (items.tolist(), set(weights)) == (list(range(64)), {1})
    replay.update_priorities(ids, np.arange(64) // 63 * 5e-324)
    assert set(replay.sample(64)[0]) == {63}


def test_seed_repeats_samples_but_not_ids():
    def draw(seed):
        replay = ferry.Replay(1000, seed=seed)
        replay.add_batch(np.arange(1000))
        items, ids, _ = replay.sample(16)
        return items.tolist(), set(ids)

    assert draw(0)[0] == draw(0)[0] != draw(1)[0]
    assert draw(None)[0] != draw(None)[0]
    assert not draw(0)[1] & draw(0)[1]


@given(
    st.integers(1, 70),
    st.lists(st.tuples(st.sampled_from(["add", "take", "zero"]), st.integers(1, 90)), max_size=12),
)
def test_buffer_agrees_with_a_list(capacity, operations):
    replay, expected, added = ferry.Replay(capacity, alpha=0), [], 0
    for operation, count in operations:
        if operation == "add":
            replay.add_batch(np.arange(added, added + count), np.full(count, count))
            expected = (expected + [[added + row, count] for row in range(count)])[-capacity:]
            added += count
        elif operation == "take" and added:
            assert np.column_stack(replay.take_new(count)).tolist() == expected[:count]
            del expected[:count]
        live = {item for item, priority in expected if priority}
        if live:
            ids = ids_by_item(replay)
            assert set(ids) == live
            if operation == "zero":
                replay.update_priorities([ids[max(live)]], [0])
                next(row for row in expected if row[0] == max(live))[1] = 0
        assert len(replay) == len(expected)


def test_threads_never_see_a_torn_or_lost_item(make):
    replay = make(64)
    replay.add(np.zeros(20_000, np.int32))

    def work(number):
        for rows in (1, 2, 16) * 8:
            replay.add_batch(np.full((rows, 20_000), number, np.int32))
            items, ids, _ = replay.sample(rows)
            assert (items == items[:, :1]).all()
            replay.update_priorities(ids, np.ones(rows))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    assert replay.stats()["added"] == 1 + 4 * 8 * 19


def test_signal_handler_can_use_the_buffer_that_its_thread_waits_for(local):
    local.spawn(count_in_a_signal_handler).finish()


def count_in_a_signal_handler():
    replay, sizes = ferry.Replay(4), []
    replay.add(True)
    signal.signal(signal.SIGALRM, lambda *_: sizes.append(replay.stats(PATIENCE / 3)["size"]))
    with ThreadPoolExecutor(1) as pool:
        sampling = pool.submit(replay.sample, 2**23)
        while not sampling.done():
            with contextlib.suppress(ferry.DeadlineExceeded):
                replay.stats(timeout=0)
                continue
            signal.setitimer(signal.ITIMER_REAL, 0.01)
            assert len(replay) == 1
            eventually(lambda: sizes == [1])
            break


def test_calls_of_a_connection_keep_their_order_whatever_their_size(rig):
    _, replay = mounted(rig, ferry.Replay(1000))
    client, futures = replay._client, []
    for number, rows in enumerate((40, 1, 1, 40, 1) * 4):
        client["replay.add_batch"].submit(np.full((rows, 10_000), number, np.uint8))
        futures.append(client["replay.size"].submit())
    sizes = [future.result(PATIENCE) for future in futures]
    assert sizes == np.cumsum((40, 1, 1, 40, 1) * 4).tolist()
    assert (np.diff(replay.take_new()[0][:, 0].astype(int)) >= 0).all()


def test_waiting_samples_take_no_thread_and_leave_with_their_client(rig):
    local = ferry.Replay(4)
    server, replay = mounted(rig, local)
    threads = psutil.Process().num_threads()
    futures = [replay._client["replay.sample"].submit(2) for _ in range(200)]
    with rig.connect(server.address) as leaver:
        leaver["replay.sample"].submit(2)
        wait_for_pending(server, "replay.sample", 201)
        assert psutil.Process().num_threads() <= threads + 4  # Some may look up addresses.
        leaver.close(grace=0)
    assert futures.pop().cancel()
    wait_for_pending(server, "replay.sample", 199)
    local.add(7)
    assert [future.result(PATIENCE)[0][0].tolist() for future in futures] == [[7, 7]] * 199


def test_waiting_sample_fails_when_the_server_stops(local):
    server, replay = mounted(local, ferry.Replay(4))
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(replay.sample, 1)
        wait_for_pending(server, "replay.sample", 1)
        server.stop(grace=0)
        assert isinstance(waiting.exception(), ferry.Unavailable)


def test_malformed_calls_get_errors_and_the_buffer_goes_on(local):
    _, replay = mounted(local, ferry.Replay(4))
    replay.add(np.ones(1000))
    for name, args in [
        ("add", ()),
        ("add", (1, 2, 3)),
        ("size", (1,)),
        ("sample", (-1,)),
        ("sample", ("many",)),
        ("sample", (1, "half")),
        ("take_new", (0,)),
        ("take_new", (1, -2)),
        ("take_new", (1, 2, 3)),
        ("update_priorities", ({}, {})),
    ]:
        with pytest.raises(ferry.InvalidArgument):
            replay._client.call(f"replay.{name}", args)
    with pytest.raises(ferry.ResourceExhausted, match="4 GiB"):
        replay.sample(2**20)
    replay._client["replay.add"](priority=2.0, item=np.ones(1000))
    assert replay.take_new()[1].tolist() == [1, 2]


def test_connected_buffer_pickles_and_takes_its_clients_defaults(local):
    import torch

    buffer = ferry.Replay(4)
    server, replay = mounted(local, buffer, tensors="torch")
    with pytest.raises(ferry.DeadlineExceeded):
        ferry.Replay.connect(local.client(server.address, timeout=BRIEF), "replay").sample(1)
    copy = pickle.loads(pickle.dumps(replay))
    copy.add(1)
    assert isinstance(copy.sample(1)[0], torch.Tensor)
    assert isinstance(copy.sample(1, tensors="numpy")[0], np.ndarray)
    assert repr(copy) == f"<tensorferry.Replay 'replay' at {server.address}>"
    with pytest.raises(TypeError, match="cannot pickle a local Replay"):
        pickle.dumps(buffer)
    assert list(inspect.signature(copy.add).parameters) == ["item", "priority", "timeout"]


def test_tensors_and_device_each_default_to_the_clients(local):
    import torch

    server, replay = mounted(local, ferry.Replay(4), tensors="torch", device="meta")
    replay.add(1)
    assert replay.sample(1, device="cpu")[0].device == torch.device("cpu")
    assert replay.sample(1, tensors="torch")[0].is_meta
    assert isinstance(replay.sample(1, tensors="numpy")[0], np.ndarray)
    implied = ferry.Replay.connect(local.client(server.address, device="meta"), "replay")
    assert implied.sample(1, tensors="torch")[0].is_meta


def test_misuse_of_mount_and_connect_is_explained(local, tmp_path):
    server = local.server()
    server.mount("replay", ferry.Replay(4))
    server.bind("fake.sample", lambda *_: "a joke")
    with pytest.raises(ferry.AlreadyExists):
        server.mount("replay", ferry.ModelStore())
    client = local.start(server)
    replay = ferry.Replay.connect(client, "replay")
    with pytest.raises(ferry.FailedPrecondition, match="before the server starts"):
        server.mount("late", ferry.Replay(4))
    with pytest.raises(ferry.FailedPrecondition, match="cannot save a connected replay buffer"):
        replay.save(tmp_path / "replay")
    with pytest.raises(ferry.FailedPrecondition, match="cannot mount a connected"):
        local.server().mount("again", replay)
    with pytest.raises(ferry.NotFound, match=r'"replay\.add"'):
        ferry.Replay.connect(client, "reply").add(1)
    with pytest.raises(ferry.FailedPrecondition, match="no replay buffer's method"):
        ferry.Replay.connect(client, "fake").sample(1)
    with pytest.raises(TypeError, match="client must be a Client"):
        ferry.Replay.connect(server.address, "replay")
    with pytest.raises(ferry.FailedPrecondition, match="not initialized"):
        len(ferry.Replay.__new__(ferry.Replay))


def test_forked_child_has_a_whole_buffer_and_ids_of_its_own(local):
    local.spawn(fork_while_a_thread_adds).finish()


def fork_while_a_thread_adds():
    replay = ferry.Replay(64)
    replay.add(np.zeros(50_000))
    is_done = threading.Event()

    def keep_adding():
        while not is_done.is_set():
            replay.add_batch(np.full((16, 50_000), float(replay.stats()["added"])))

    with ThreadPoolExecutor(1) as pool:
        adding = pool.submit(keep_adding)
        try:
            for _ in range(3):
                old_id = replay.sample(1)[1][0]
                if (pid := os.fork()) == 0:
                    items = replay.take_new(timeout=PATIENCE)[0]
                    replay.add(items[0])
                    is_apart = abs(replay.sample(1)[1][0] - old_id) > 2**20
                    os._exit(0 if is_apart and (items == items[:, :1]).all() else 1)
                assert os.waitpid(pid, 0)[1] == 0
        finally:
            is_done.set()
        adding.result()


def test_forked_children_draw_their_own_samples_unless_there_is_a_seed(local, tmp_path):
    local.spawn(sample_in_children, tmp_path / "replay").finish()


def sample_in_children(path):
    def count_different_samples(replay):
        reader, writer = os.pipe()
        for _ in range(2):
            if (pid := os.fork()) == 0:
                os.write(writer, replay.sample(16)[0].tobytes())
                os._exit(0)
            os.waitpid(pid, 0)
        return len({os.read(reader, 128), os.read(reader, 128), replay.sample(16)[0].tobytes()})

    unseeded, seeded = ferry.Replay(1000), ferry.Replay(1000, seed=0)
    for replay in (unseeded, seeded):
        replay.add_batch(np.arange(1000))
    unseeded.save(path)
    counts = map(count_different_samples, (unseeded, ferry.Replay.load(path), seeded))
    assert list(counts) == [3, 3, 1]


def test_memory_is_the_payload_and_little_more(local):
    local.spawn(fill_and_measure).finish()


def fill_and_measure():
    def resident():
        return psutil.Process().memory_info().rss

    batch = {"obs": np.ones((1000, 8), np.float32), "r": np.ones(1000)}
    ferry.Replay(1000).add_batch(batch)
    before = resident()
    replay = ferry.Replay(2_000_000)
    replay.add_batch(batch)
    assert resident() - before < 16 << 20
    for _ in range(5000):
        replay.add_batch(batch)
    assert 2_000_000 * 40 < resident() - before < 2_000_000 * (40 + 32)
    del replay
    assert resident() - before < 4 << 20
