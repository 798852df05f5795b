"""What a server says when its calls cannot share a batch."""

import logging
import math

import numpy as np
import pytest
from command import ask
from support import PATIENCE, eventually, method_stats, wait_for_pending

import tensorferry as ferry

X = np.zeros((1, 3), np.float32)


def act(actor, obs, *, mode="fast"):
    return X


def call_together(server, client, *calls):
    with server.paused("f"):
        futures = [client.f.submit(*args, **kwargs) for args, kwargs in calls]
        wait_for_pending(server, "f", len(calls))
    return [future.exception(PATIENCE) for future in futures]


def warnings_of(caplog):
    return [each.getMessage() for each in caplog.records if each.levelno == logging.WARNING]


@pytest.mark.parametrize(
    ("second", "leaf", "aspect", "remedy"),
    [
        (((2, {"x": X, "prompt": "a"}), {}), "actor", "value", "axis 0 for it in in_axes"),
        (((1, {"prompt": "b", "x": X}), {}), 'obs["prompt"]', "value", "axis 0 for it in in_axes"),
        (((1, {"x": X[:, :2], "prompt": "a"}), {}), 'obs["x"]', "length", "pad"),
        (((1, {"x": X.astype(int), "prompt": "a"}), {}), 'obs["x"]', "dtype", 'collate="list"'),
        (((1, {"x": X[None], "prompt": "a"}), {}), 'obs["x"]', "rank", 'collate="list"'),
        (((1, {"x": X, "prompt": None}), {}), 'obs["prompt"]', "type", 'collate="list"'),
        (((1, {"x": X, "task": "a"}), {}), "obs", "structure", 'collate="list"'),
        (
            ((1, {"x": X, "prompt": "a"}), {"mode": "a"}),
            "kwargs",
            "structure",
            "passing the same arguments",
        ),
    ],
)
def test_leaf_and_remedy_are_named_once(local, caplog, second, leaf, aspect, remedy):
    server, client = local.serve(act, 8, collate="concat")
    for _ in range(3):
        errors = call_together(server, client, ((1, {"x": X, "prompt": "a"}), {}), second)
        assert errors == [None, None]
    assert client.stats()["methods"]["f"]["split_by"] == leaf
    eventually(lambda: warnings_of(caplog))
    assert warnings_of(caplog) == [
        f'"f" runs smaller batches than it could: calls that differ in the {aspect} of {leaf} '
        f"cannot share a batch; {remedy} would join them"
    ]


def test_keyword_goes_by_its_name(local):
    server, client = local.serve(act, 8, collate="concat")
    call_together(server, client, *[((1, X), {"mode": mode}) for mode in "ab"])
    assert method_stats(server, "f")["split_by"] == "mode"


def test_lists_of_numbers_are_told_to_be_arrays(local, caplog):
    server, client = local.serve(lambda ids: ids[0], 8)
    call_together(server, client, (([1, 2],), {}), (([1, 2, 3],), {}))
    eventually(lambda: warnings_of(caplog))
    assert "length of ids cannot share a batch; sending it as an array" in warnings_of(caplog)[0]


def test_later_axis_needs_a_name(local, caplog):
    server, client = local.serve(lambda x: x, 8)
    call_together(server, client, ((X,), {}), ((X[:, :2],), {}))
    eventually(lambda: warnings_of(caplog))
    assert "pad, with a name for that axis in the signature," in warnings_of(caplog)[0]


def test_leaves_that_an_option_joins_are_passed_over(local):
    options = {"pad": {"x": 0}, "in_axes": {"word": 0}, "returns": ferry.Spec((), "int64")}
    server, client = local.serve(lambda x, word, task: np.arange(len(x)), 8, **options)
    call_together(server, client, ((np.ones(1), "a", "t"), {}), ((np.ones(2), "b", "t"), {}))
    assert method_stats(server, "f")["split_by"] is None
    call_together(server, client, ((np.ones(1), "a", "t"), {}), ((np.ones(2), "b", "u"), {}))
    assert method_stats(server, "f")["split_by"] == "task"


@pytest.mark.parametrize("batch_size", [None, 1])
def test_method_without_batches_has_no_split(local, batch_size):
    server, client = local.serve(lambda x: x, batch_size)
    call_together(server, client, (("a",), {}), (("b",), {}))
    assert method_stats(server, "f")["split_by"] is None


def test_unlike_calls_that_never_meet_are_no_split(local):
    server, client = local.serve(lambda x: x, 8)
    assert [client.f(word) for word in "ab"] == ["a", "b"]
    assert method_stats(server, "f")["split_by"] is None


def test_long_key_leaves_the_statistics_readable(local):
    server, client = local.serve(lambda x: 0, 8)
    call_together(server, client, *[(({"名" * 100: word},), {}) for word in "ab"])
    assert client.stats()["methods"]["f"]["split_by"] == f'x["{"名" * 21}"]'


def test_deadline_error_names_the_leaf_and_quotes_no_value(rig):
    server, _ = rig.serve(lambda prompt: prompt, 2, max_wait=math.inf)
    client = rig.connect(server.address, timeout=1)
    futures = [client.f.submit(prompt) for prompt in ("first secret", "second secret")]
    for future in futures:
        error = future.exception(PATIENCE)
        assert isinstance(error, ferry.DeadlineExceeded)
        assert "waited for a full batch, and calls that differ in the value of prompt" in str(error)
        assert "secret" not in str(error)


def test_top_shows_the_leaf(local):
    server, client = local.serve(lambda prompt: prompt, 8)
    call_together(server, client, (("a",), {}), (("b",), {}))
    assert "f: batches are split by prompt" in ask("top", server, "-n", "1", "-i", "10ms").output
    assert ask("top", server, "--json", "-i", "10ms").json()["methods"]["f"]["split_by"] == "prompt"
