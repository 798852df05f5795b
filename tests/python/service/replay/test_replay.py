"""Adding, taking and updating, which behave the same in this process and through a server."""

import math

import ml_dtypes
import numpy as np
import pytest
from support import assert_same

import tensorferry as ferry
from service.replay.buffers import ids_by_item, mounted, step, steps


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
        "sampled": 0,
        "samples_per_insert": None,
        "slack": None,
        "waiting": None,
        "insert_wait_seconds": 0.0,
        "sample_wait_seconds": 0.0,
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
