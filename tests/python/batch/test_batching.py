"""How calls become batches under each way to collate, and how results find their callers."""

import math
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import (
    BRIEF,
    PATIENCE,
    assert_same,
    echo,
    eventually,
    method_stats,
    results,
    wait_for_pending,
)

import tensorferry as ferry


class Recorder:
    """An echo that keeps a copy of each batch."""

    def __init__(self):
        self.batches = []

    def __call__(self, value):
        self.batches.append(value.tolist() if isinstance(value, np.ndarray) else value)
        return value


def test_stack_adds_an_axis_even_for_a_batch_size_of_one(rig):
    _, client = rig.serve(lambda x: (x.shape, x), 1)
    assert_same(client.f(np.ones(3)), ((1, 3), np.ones(3)))


@pytest.mark.parametrize("width", [0, 3, 20_000])
def test_stack_keeps_nests_and_gives_each_caller_its_row(rig, width):
    def call(tag):
        return {"obs": (np.full((2, width), tag, np.int16), [np.int64(tag)]), "mode": "train"}

    handler = Recorder()
    _, client = rig.serve(handler, 4, max_wait=math.inf)
    assert_same(results([client.f.submit(call(tag)) for tag in range(4)]), [*map(call, range(4))])
    (batch,) = handler.batches
    assert batch["mode"] == "train"
    assert batch["obs"][0].shape == (4, 2, width)
    assert_same(batch["obs"][1], [np.arange(4)])


def test_rows_of_a_strided_result_reach_their_callers(rig):
    _, client = rig.serve(lambda x: np.asfortranarray(x)[:, ::-1], 3, max_wait=math.inf)
    sent = np.arange(12).reshape(3, 4)
    assert_same(results([client.f.submit(row) for row in sent]), list(sent[:, ::-1]))


def test_eighty_calls_of_one_client_form_one_batch(rig):
    server, client = rig.serve(lambda x: x * 2, 80, max_wait=PATIENCE)
    got = results([client.f.submit(np.array([tag])) for tag in range(80)])
    assert_same(got, [np.array([2 * tag]) for tag in range(80)])
    stats = method_stats(server, "f")
    assert (stats["calls"], stats["batches"], stats["rows"]) == (80, 1, 80)
    assert stats["batch_size"]["max"] == 80


def test_free_handler_takes_what_is_waiting_in_order_without_padding(rig):
    gate = rig.gate()
    server, client = rig.serve(gate, 4)
    futures = [client.f.submit(0)]
    gate.wait_for_entry()
    futures += [client.f.submit(tag) for tag in range(1, 7)]
    wait_for_pending(server, "f", 6)
    gate.open()
    assert results(futures) == list(range(7))
    assert [batch.tolist() for batch in gate.seen] == [[0], [1, 2, 3, 4], [5, 6]]


def test_max_wait_holds_a_partial_batch_and_then_releases_it(rig):
    _, client = rig.serve(echo, 8, max_wait=BRIEF)
    start = time.monotonic()
    assert client.f(1) == 1
    assert time.monotonic() - start >= BRIEF


def test_max_wait_counts_from_the_first_call(local):
    _, client = local.serve(echo, 1_000_000, max_wait=0.1)
    first = client.f.submit(0)

    def done_despite_new_calls():
        client.f.submit(1)
        return first.done()

    eventually(done_despite_new_calls)
    assert first.result() == 0


@pytest.mark.parametrize("how", ["expires", "cancels", "disconnects"])
def test_a_caller_that_left_does_not_count(rig, how):
    handler = Recorder()
    server, client = rig.serve(handler, 2, max_wait=math.inf)
    leaver = rig.connect(server.address)
    future = leaver.f.submit(-1, timeout=BRIEF if how == "expires" else PATIENCE)
    eventually(lambda: future.done() or method_stats(server, "f")["pending"] == 1)
    if how == "cancels":
        future.cancel()
    elif how == "disconnects":
        leaver.close(grace=0)
    eventually(future.done)
    wait_for_pending(server, "f", 0)
    assert results([client.f.submit(1), client.f.submit(2)]) == [1, 2]
    assert handler.batches == [[1, 2]]


def test_one_wrong_shaped_call_fails_alone(rig):
    _, client = rig.serve(lambda x: x @ np.ones(4), 8, max_wait=BRIEF)
    futures = [client.f.submit(np.full(5 if tag == 3 else 4, tag, float)) for tag in range(7)]
    assert isinstance(futures.pop(3).exception(PATIENCE), ferry.RemoteError)
    assert results(futures) == [0, 4, 8, 16, 20, 24]
    assert client.f(np.ones(4)) == 4


ROW = np.zeros((1, 2), np.float32)


@pytest.mark.parametrize("collate", ["stack", "concat"])
@pytest.mark.parametrize(
    "odd",
    [
        {"x": [ROW.astype(np.float64)], "mode": "a"},
        {"x": [ROW[:, :1]], "mode": "a"},
        {"x": [ROW[None]], "mode": "a"},
        {"x": (ROW,), "mode": "a"},
        {"x": [ROW, ROW], "mode": "a"},
        {"y": [ROW], "mode": "a"},
        {"x": [ROW], "mode": "b"},
        {"x": [ROW], "mode": b"a"},
        {"x": [ROW], "mode": None},
    ],
    ids=["dtype", "shape", "rank", "tuple", "length", "key", "text", "bytes", "none"],
)
def test_odd_call_fills_its_own_batch_and_holds_nobody_up(local, collate, odd):
    usual = {"x": [ROW], "mode": "a"}
    _, client = local.serve(echo, 2, collate=collate, max_wait=math.inf)
    first = client.f.submit(odd)
    assert_same(results([client.f.submit(usual), client.f.submit(usual)]), [usual, usual])
    assert not first.done()
    assert_same(results([first, client.f.submit(odd)]), [odd, odd])


def test_oldest_group_goes_first(rig):
    server, client, queue = rig.serve_queue(8)
    for tag, width in enumerate([2, 1, 3, 1, 1, 2]):
        client.f.submit(np.full(width, tag))
    wait_for_pending(server, "f", 6)
    tags = [queue.get(timeout=PATIENCE).inputs[0][:, 0].tolist() for _ in range(3)]
    assert tags == [[0, 5], [1, 3, 4], [2]]


@pytest.mark.parametrize("collate", ["stack", "concat"])
def test_dict_order_does_not_part_calls(rig, collate):
    _, client = rig.serve(lambda d: d["a"] - d["b"], 2, collate=collate, max_wait=math.inf)
    first = client.f.submit({"a": np.array([5]), "b": np.array([1])})
    second = client.f.submit({"b": np.array([2]), "a": np.array([9])})
    assert_same(results([first, second]), [np.array([4]), np.array([7])])


def test_keywords_and_positions_share_a_batch(rig):
    _, client = rig.serve(lambda a, b: a - b, 3, max_wait=math.inf)
    futures = [client.f.submit(5, 1), client.f.submit(7, b=2), client.f.submit(b=3, a=9)]
    assert results(futures) == [4, 5, 6]


def test_other_leaves_of_a_result_go_to_every_caller(rig):
    extras = {"version": 7, "name": "net", "none": None, "shape": (1, 2, 3)}
    _, client = rig.serve(lambda x: (x, extras), 2, max_wait=math.inf)
    got = results([client.f.submit(0), client.f.submit(1)])
    assert_same(got, [(np.int64(0), extras), (np.int64(1), extras)])


@pytest.mark.parametrize("collate", ["stack", "concat"])
@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        (np.zeros(3), r"3.*2|2.*3"),
        (np.zeros((1, 2)), r"1.*2|2.*1"),
        (np.array(0.0), "row"),
        ({"ok": np.zeros(2), "short": np.zeros(1)}, "short"),
        ([1, 2, 3], "3 entries.*None in out_axes"),
        ({"labels": []}, "0 entries"),
    ],
    ids=["more", "fewer", "scalar", "nested", "list", "empty list"],
)
def test_result_with_wrong_rows_fails_its_batch(rig, collate, wrong, message):
    _, client = rig.serve(lambda x: x if x.all() else wrong, 2, collate=collate, max_wait=math.inf)
    for future in [client.f.submit(np.zeros(1)) for _ in range(2)]:
        with pytest.raises(ferry.InvalidArgument, match=message) as caught:
            future.result(PATIENCE)
        assert caught.value.may_have_run
    assert results([client.f.submit(np.ones(1)) for _ in range(2)]) == [1, 1]


def test_exception_reaches_every_caller_of_the_batch(rig):
    _, client = rig.serve(lambda x: 1 // int(x.min()) * x, 2, max_wait=math.inf)
    for future in [client.f.submit(0), client.f.submit(1)]:
        with pytest.raises(ferry.RemoteError, match="ZeroDivisionError"):
            future.result(PATIENCE)
    assert results([client.f.submit(1), client.f.submit(2)]) == [1, 2]


def test_concat_joins_rows_and_splits_to_fill_a_batch(rig):
    handler = Recorder()
    _, client = rig.serve(handler, 4, collate="concat", max_wait=math.inf)
    sent = np.split(np.arange(8), [3, 6])
    assert_same(results([client.f.submit(rows) for rows in sent]), sent)
    assert handler.batches == [[0, 1, 2, 3], [4, 5, 6, 7]]


def test_concat_splits_a_call_above_the_batch_size(rig):
    sizes = []

    def handler(x):
        sizes.append(len(x))
        return {"twice": x * 2, "version": 3}

    _, client = rig.serve(handler, 4, collate="concat")
    sent = np.arange(30).reshape(10, 3)
    assert_same(client.f(sent), {"twice": sent * 2, "version": 3})
    assert sizes == [4, 4, 2]


def test_concat_passes_numbers_as_they_are_when_they_agree(rig):
    _, client = rig.serve(lambda x, k: (x * k, repr(k)), 2, collate="concat", max_wait=math.inf)
    got = results([client.f.submit(np.ones(1), k) for k in (2, 3, 2.0, 2, 3, 2.0)])
    assert [(x.item(), k) for x, k in got] == [(2, "2"), (3, "3"), (2, "2.0")] * 2


@pytest.mark.parametrize(
    "bad",
    [(np.ones(2), np.ones(3)), (np.ones(0), np.ones(1)), np.array(1.0), "no tensor"],
    ids=["unequal", "empty", "scalar", "text"],
)
def test_concat_refuses_a_call_without_a_row_count(rig, bad):
    handler = Recorder()
    _, client = rig.serve(handler, 4, collate="concat")
    with pytest.raises(ferry.InvalidArgument) as caught:
        client.f(bad)
    assert not caught.value.may_have_run
    assert client.f(np.ones(1)) == 1
    assert handler.batches == [[1]]


def test_concat_refuses_an_empty_tensor_of_countless_rows(rig):
    _, client = rig.serve(lambda rows: rows, 4, collate="concat")
    with pytest.raises(ferry.InvalidArgument, match="1048576 rows"):
        client.f(np.empty((2**31 - 1, 0)))
    assert client.f(np.empty((9, 0))).shape == (9, 0)


def test_split_call_fails_with_its_first_failing_part_and_drops_the_rest(rig):
    starts = []

    def handler(x):
        starts.append(int(x[0]))
        if x[0] in (2, 4):
            raise KeyError(f"part at {x[0]}")
        return x

    _, client = rig.serve(handler, 2, collate="concat")
    with pytest.raises(ferry.RemoteError, match="part at 2"):
        client.f(np.arange(8))
    assert client.f(np.array([100])) == 100
    assert starts == [0, 2, 100]


@pytest.mark.parametrize(
    "change",
    [lambda x: x.astype(np.float32), lambda x: x[:, None], lambda x: (x,)],
    ids=["dtype", "shape", "structure"],
)
def test_split_call_fails_if_its_results_cannot_be_joined(rig, change):
    _, client = rig.serve(lambda x: change(x) if x[0] else x, 2, collate="concat")
    with pytest.raises(ferry.InvalidArgument):
        client.f(np.arange(4))
    assert_same(client.f(np.arange(2)), np.arange(2))


@pytest.mark.parametrize("num_threads", [1, 3])
def test_many_clients_each_get_back_exactly_their_own_rows(rig, num_threads):
    sizes = []

    def handler(rows):
        sizes.append(len(rows["tags"]))
        return -rows["tags"], rows["payload"]

    server, _ = rig.serve(handler, 16, collate="concat", num_threads=num_threads)

    def run(index):
        client = rig.connect(server.address)
        counts = np.random.default_rng(index).integers(1, 50, 40)
        calls = []
        for call, count in enumerate(counts):
            tags = np.array([(index, call, row) for row in range(count)])
            payload = np.repeat(tags, 40, axis=1)
            calls.append((client.f.submit({"tags": tags, "payload": payload}), (-tags, payload)))
            if call % 3 == 0:
                calls[-1][0].result(PATIENCE)
        for future, expected in calls:
            assert_same(future.result(PATIENCE), expected)
        return counts.sum()

    with ThreadPoolExecutor(12) as pool:
        total = sum(pool.map(run, range(12)))
    assert (max(sizes), sum(sizes)) == (16, total)


def test_list_gives_a_list_for_each_argument(rig):
    seen = []

    def handler(texts, tensors):
        seen.append((texts, tensors))
        return [(text.upper(), len(tensor)) for text, tensor in zip(texts, tensors, strict=True)]

    _, client = rig.serve(handler, 3, collate="list", max_wait=math.inf)
    texts, tensors = ["a", "bc", ""], [np.ones(1), np.ones(5, np.int8), np.ones((2, 2))]
    got = results([client.f.submit(*call) for call in zip(texts, tensors, strict=True)])
    assert got == [("A", 1), ("BC", 5), ("", 2)]
    assert_same(seen, [(texts, tensors)])


def test_list_batches_calls_of_any_structure(rig):
    _, client = rig.serve(echo, 4, collate="list", max_wait=math.inf)
    sent = [None, {"a": np.ones(2)}, [1, 2], "text"]
    assert_same(results([client.f.submit(value) for value in sent]), sent)


@pytest.mark.parametrize("wrong", [[], [1, 2], None, "x"], ids=repr)
def test_list_refuses_a_result_that_is_no_list_of_that_length(rig, wrong):
    _, client = rig.serve(lambda items: items if items[0] else wrong, 4, collate="list")
    with pytest.raises(ferry.InvalidArgument):
        client.f(0)
    assert client.f(1) == 1


def test_batches_run_side_by_side_on_num_threads(rig):
    barrier = threading.Barrier(3, timeout=PATIENCE)
    _, client = rig.serve(lambda x: x * 0 + barrier.wait(), 2, max_wait=math.inf, num_threads=3)
    assert sorted(results([client.f.submit(0) for _ in range(6)])) == [0, 0, 1, 1, 2, 2]
