"""When a replay buffer draws, and how often it draws each item."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import BRIEF, PATIENCE

import tensorferry as ferry
from service.replay.buffers import ids_by_item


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
