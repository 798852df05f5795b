"""The ways in which a caller could get a batch mate's answer, dtype or failure."""

import math

import numpy as np
import pytest
from support import PATIENCE, assert_same, echo, method_stats, results, wait_for_pending

import tensorferry as ferry

PAIRS = (np.array([1, 2]), np.array([3, 4]))


def submit_together(server, client, calls):
    """The futures of calls that all wait before the handler sees any."""
    with server.paused("f"):
        futures = [client.f.submit(call) for call in calls]
        wait_for_pending(server, "f", len(futures))
    return futures


def assert_refused(futures, advice):
    for future in futures:
        with pytest.raises(ferry.InvalidArgument, match=advice):
            future.result(PATIENCE)


def classify(x):
    labels, scores = zip(*[(f"label {row[0]}", row[1] / 2) for row in x.tolist()], strict=True)
    return labels, scores


def state(x):
    return [x * 10, x * 100]


@pytest.mark.parametrize("max_wait", [0, math.inf])
@pytest.mark.parametrize("count", [1, 2, 3])
def test_tuples_with_an_entry_for_each_caller_are_refused(local, count, max_wait):
    server, client = local.serve(classify, count, max_wait=max_wait)
    futures = submit_together(server, client, [np.array([tag, 1]) for tag in range(2 * count)])
    assert_refused(futures, r"result\[0\] is a tuple as long as the batch.*return rows as one")


def test_returns_makes_rows_of_tuples_and_lists(local):
    def handler(x):
        return classify(x), {"tens": list(x * 10), "same": x}

    pair = ferry.Spec((2,), "int64")
    returns = (str, ferry.Spec((), "float64")), {"same": pair, "tens": pair}
    _, client = local.serve(handler, 2, max_wait=math.inf, returns=returns)
    for call, got in zip(PAIRS, results([client.f.submit(call) for call in PAIRS]), strict=True):
        own = f"label {call[0]}", call[1] / 2
        assert_same(got, (own, {"tens": call * 10, "same": call}))


def test_rows_that_returns_declares_need_an_entry_each(local):
    _, client = local.serve(lambda x: ["a", "b", "c"], 2, max_wait=math.inf, returns=str)
    assert_refused([client.f.submit(call) for call in PAIRS], "has 3 entries")


def test_list_of_pairs_is_not_cut_the_wrong_way_round(local):
    returns = [ferry.Spec((), "int64")] * 2
    _, client = local.serve(lambda x: x.tolist(), 2, max_wait=math.inf, returns=returns)
    assert results([client.f.submit(call) for call in PAIRS]) == [[1, 2], [3, 4]]


def test_list_as_long_as_the_batch_is_refused_when_nothing_tells_its_kind(local):
    _, client = local.serve(lambda x: list(x * 10), 2, max_wait=math.inf)
    assert_refused([client.f.submit(call) for call in PAIRS], "several tensors as a tuple")


@pytest.mark.parametrize("kind", [list, tuple])
def test_sequence_that_follows_the_batch_size_is_never_taken_for_structure(local, kind):
    server, client = local.serve(lambda x: kind(x * 10), 2)
    assert_refused(submit_together(server, client, PAIRS[:1] + PAIRS), "one tensor")


@pytest.mark.parametrize("num_threads", [1, 2])
def test_first_batch_of_one_call_shows_that_a_list_is_structure(local, num_threads):
    server, client = local.serve(state, 2, num_threads=num_threads)
    for _ in range(2):
        assert_same(results(submit_together(server, client, PAIRS)), [*map(state, PAIRS)])
    assert method_stats(server, "f")["batch_size"]["max"] == 2


def test_tuple_for_every_caller_passes_once_its_length_is_known_to_be_fixed(local):
    server, client = local.serve(lambda x: (x, ("net", 7)), 2)
    got = results(submit_together(server, client, PAIRS[:1] + PAIRS))
    assert [about for _, about in got] == [("net", 7)] * 3
    assert method_stats(server, "f")["batch_size"]["max"] == 2


def test_first_call_with_as_many_rows_as_the_list_does_not_fail_later_ones(local):
    server, client = local.serve(state, 4, collate="concat")
    for calls in [PAIRS[:1], [np.array([5]), np.array([6])], [np.array([7]), np.array([8])]]:
        assert_same(results(submit_together(server, client, calls)), [*map(state, calls)])
    assert method_stats(server, "f")["batches"] == 4


def test_returns_shows_that_a_list_is_structure(local):
    returns = [ferry.Spec((2,), "int64")] * 2
    _, client = local.serve(state, 2, max_wait=math.inf, returns=returns)
    assert_same(results([client.f.submit(call) for call in PAIRS]), [*map(state, PAIRS)])


def test_tuple_of_tensors_needs_no_telling(local):
    _, client = local.serve(lambda x: tuple(state(x)), 2, max_wait=math.inf)
    got = results([client.f.submit(call) for call in PAIRS])
    assert_same(got, [tuple(state(call)) for call in PAIRS])


def test_list_of_one_tensor_passes_in_a_batch_of_one(local):
    _, client = local.serve(lambda x: [x * 10], 8)
    assert_same(client.f(PAIRS[0]), [PAIRS[0] * 10])


def test_int_is_not_made_a_float_by_its_batch_mate(rig):
    table = np.arange(5) * 10
    _, client = rig.serve(lambda index: table[index], 2, max_wait=math.inf)
    good, bad = client.f.submit(3), client.f.submit(0.5)
    assert good.result(PATIENCE) == 30
    assert bad.exception(PATIENCE).type_name == "IndexError"


def test_ints_and_floats_fill_one_batch_and_run_as_two(local):
    server, client = local.serve(echo, 4, max_wait=math.inf)
    calls = [2**53 + 1, 0.5, 7, 1.5]
    assert_same(
        results([client.f.submit(call) for call in calls]), [np.array(call)[()] for call in calls]
    )
    assert method_stats(server, "f")["batches"] == 2


def test_signature_lets_ints_and_floats_share_a_batch(local):
    server, client = local.serve(echo, 2, max_wait=math.inf, signature=[ferry.Spec((), "float32")])
    assert results([client.f.submit(1), client.f.submit(2.5)]) == [1, 2.5]
    assert method_stats(server, "f")["batches"] == 1


def test_call_that_expires_behind_the_other_kind_never_runs(local):
    gate = local.gate()
    server, client = local.serve(gate, 2, max_wait=math.inf)
    first, second = client.f.submit(1), client.f.submit(0.5)
    gate.wait_for_entry()
    second.cancel()
    wait_for_pending(server, "f", 0)
    gate.open()
    assert results([first, client.f.submit(2), client.f.submit(3)]) == [1, 2, 3]
    assert [batch.tolist() for batch in gate.seen] == [[1], [2, 3]]


@pytest.mark.parametrize("collate", ["stack", "concat"])
def test_handler_sees_a_dict_in_its_callers_order(local, collate):
    def flatten(obs):
        return np.stack(list(obs.values()), axis=-1)

    _, client = local.serve(flatten, 2, collate=collate, max_wait=math.inf)
    first = client.f.submit({"a": np.array([1]), "b": np.array([2])})
    second = client.f.submit({"b": np.array([3]), "a": np.array([4])})
    assert [got.tolist() for got in results([first, second])] == [[[1, 2]], [[3, 4]]]


@pytest.mark.parametrize("collate", ["stack", "concat", "list"])
def test_retry_alone_fails_only_the_bad_call_and_shows_its_value_to_no_other(local, collate):
    def look_up(ids):
        for row in ids:  # A second run must not see this.
            row += 1
        return [np.arange(4)[row] for row in ids] if collate == "list" else np.arange(4)[ids]

    rows = 6 if collate == "concat" else 3
    _, client = local.serve(look_up, rows, collate=collate, max_wait=math.inf, retry_alone=True)
    first, bad, last = (client.f.submit(np.array([[tag], [tag]])) for tag in (0, 76, 2))
    assert [got.tolist() for got in results([first, last])] == [[[1], [1]], [[3], [3]]]
    assert "77" in bad.exception(PATIENCE).message


def test_handler_runs_a_call_once_unless_it_is_told_to_retry(local):
    server, client = local.serve(lambda ids: np.arange(3)[ids], 2, max_wait=math.inf)
    for future in [client.f.submit(0), client.f.submit(3)]:
        assert isinstance(future.exception(PATIENCE), ferry.RemoteError)
    assert method_stats(server, "f")["batches"] == 1


def test_queue_retries_only_the_calls_of_names_that_ask_for_it(local):
    queue = ferry.BatchQueue(2)
    server = local.server()
    server.bind_queue("again", queue, retry_alone=True)
    server.bind_queue("once", queue)
    client = local.start(server)
    again, once = client.again.submit(1), client.once.submit(2)
    queue.get(max_wait=math.inf, timeout=PATIENCE).fail("no")
    with queue.get(max_wait=math.inf, timeout=PATIENCE) as batch:
        batch.reply(batch.inputs[0])
    assert again.result(PATIENCE) == 1
    assert once.exception(PATIENCE).message == "no"
