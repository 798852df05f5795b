"""What a replay buffer takes as an item, and what it refuses."""

import math

import ml_dtypes
import numpy as np
import pytest
from support import assert_same

import tensorferry as ferry
from service.replay.buffers import step, steps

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
