"""Which calls share a padded batch."""

import math

import numpy as np
import pytest
from support import PATIENCE, assert_same, method_stats, results, wait_for_pending

import tensorferry as ferry

TOKENS = ferry.Spec(("tokens",), "int64")


class Padded:
    """A method that echoes, and keeps the lengths of each batch's rows."""

    def __init__(self, rig, batch_size, **options):
        self.batches = []
        self.shapes = []
        options = {"pad": 0, "returns": TOKENS} | options
        self.server, self.client = rig.serve(self.handle, batch_size, **options)

    def handle(self, x):
        self.batches.append(x.sum(axis=1).tolist())
        self.shapes.append(x.shape)
        return x

    def submit(self, *shapes):
        with self.server.paused("f"):
            waiting = method_stats(self.server, "f")["pending"]
            futures = [self.client.f.submit(np.ones(shape, np.int64)) for shape in shapes]
            wait_for_pending(self.server, "f", waiting + len(shapes))
        return futures

    def run(self, *shapes):
        assert_same(results(self.submit(*shapes)), [np.ones(shape, np.int64) for shape in shapes])
        return self.batches


@pytest.mark.parametrize("max_wait", [0, PATIENCE * 2, math.inf])
def test_like_lengths_share_batches_and_the_oldest_goes_first(local, max_wait):
    batches = Padded(local, 4, max_wait=max_wait).run(300, 5, 6, 301, 7, 302, 299, 4)
    assert batches == [[300, 301, 302, 299], [5, 6, 7, 4]]


@pytest.mark.parametrize("max_wait", [0, PATIENCE * 2, math.inf])
@pytest.mark.parametrize("place", [0, 3, 7])
def test_huge_call_runs_apart_and_leaves_nobody_waiting(local, max_wait, place):
    lengths = [3, 4, 5, 3, 4, 5, 3]
    batches = Padded(local, 8, max_wait=max_wait).run(*lengths[:place], 100_000, *lengths[place:])
    assert sorted(batches) == [lengths, [100_000]]


def test_waiting_for_full_batches_accepts_more_padding(local):
    assert Padded(local, 4).run(1, 20, 40, 60) == [[1], [20], [40], [60]]
    assert Padded(local, 4, max_wait=math.inf).run(1, 20, 40, 60) == [[1, 20, 40, 60]]


def test_full_batches_leave_the_same_calls_waiting_as_without_padding(local):
    method = Padded(local, 4, max_wait=math.inf)
    first = method.submit(1, 1000, 5000, 20000, 1, 1)
    results(first[:4])
    assert method_stats(method.server, "f")["pending"] == 2
    results(first[4:] + method.submit(1000, 1))
    assert method.batches == [[1], [1000], [5000], [20000], [1, 1, 1], [1000]]


def test_rounding_to_a_bucket_is_not_held_against_a_batch(local):
    method = Padded(local, 8, buckets=(100, 1000))
    assert method.run(1, 500, 99, 101, 50) == [[1, 99, 50], [500, 101]]


def test_calls_take_the_place_of_repeated_rows(local):
    assert Padded(local, 4, allowed_batch_sizes=(4,)).run(500, 1, 900, 2)[0][:3] == [500, 1, 2]


@pytest.mark.parametrize("max_wait", [0, math.inf])
def test_budget_bounds_a_batch_and_makes_it_full(local, max_wait):
    method = Padded(local, 64, max_batch_elements=30, max_wait=max_wait)
    assert method.run(10, 10, 10, 10, 10, 10) == [[10, 10, 10]] * 2
    assert method.run(31)[-1] == [31]


def test_budget_counts_padding_and_repeated_rows(local):
    assert Padded(local, 8, max_batch_elements=20).run(10, 1, 1) == [[10, 1], [1]]
    method = Padded(local, 8, max_batch_elements=70, allowed_batch_sizes=(1, 4, 8))
    method.run(*[10] * 5)
    assert method.shapes == [(4, 10), (1, 10)]


def test_rows_of_a_call_are_split_to_fit_the_budget(local):
    rows = ferry.Spec((None, "tokens"), "int64")
    method = Padded(local, 64, collate="concat", max_batch_elements=40, returns=rows)
    method.run((10, 10), (2, 9), (3, 9))
    assert method.shapes == [(4, 10), (4, 10), (4, 10), (3, 9)]


def test_prompts_beside_images_are_padded_freely(local):
    sizes = []

    def policy(image, prompt):
        sizes.append(len(image))
        return prompt

    server, client = local.serve(policy, 8, pad={"prompt": 0}, returns=TOKENS)
    with server.paused("f"):
        image = np.zeros((224, 224, 3), np.uint8)
        futures = [client.f.submit(image, np.arange(length)) for length in range(1, 400, 50)]
        wait_for_pending(server, "f", 8)
    assert [len(reply) for reply in results(futures)] == list(range(1, 400, 50))
    assert sizes == [8]


def test_every_padded_axis_counts(local):
    shapes = []

    def pair(source, target):
        shapes.append((source.shape, target.shape))
        return np.zeros(len(source))

    server, client = local.serve(pair, 8, pad=0, returns=ferry.Spec((), "float64"))
    with server.paused("f"):
        lengths = [(200, 5), (5, 200), (199, 6), (6, 199)]
        futures = [client.f.submit(np.ones(left), np.ones(right)) for left, right in lengths]
        wait_for_pending(server, "f", 4)
    results(futures)
    assert shapes == [((2, 200), (2, 6)), ((2, 6), (2, 200))]


@pytest.mark.parametrize("max_wait", [0, math.inf])
@pytest.mark.parametrize("seed", range(4))
def test_whole_batches_of_any_calls_are_all_answered_within_the_limits(local, max_wait, seed):
    dice = np.random.default_rng(seed)
    rows = ferry.Spec((None, "tokens"), "int64")
    budget = {} if max_wait else {"max_batch_elements": 600}
    method = Padded(local, 6, collate="concat", max_wait=max_wait, returns=rows, **budget)
    counts = dice.integers(1, 10, 100).tolist()
    counts.append(6 - sum(counts) % 6)
    inputs = [dice.integers(9, size=(count, int(2 ** dice.uniform(0, 10)))) for count in counts]
    assert_same(results([method.client.f.submit(each) for each in inputs]), inputs)
    assert max(count for count, _ in method.shapes) <= 6
    assert not budget or all(count == 1 or count * length <= 600 for count, length in method.shapes)
