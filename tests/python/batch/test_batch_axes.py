"""`in_axes`, `out_axes` and `allowed_batch_sizes`, lists as rows, and calls without rows."""

import math

import numpy as np
import pytest
from support import PATIENCE, assert_same, echo, method_stats, results, wait_for_pending

import tensorferry as ferry
from tensorferry import Spec


def serve_full(rig, handler, batch_size, **options):
    return rig.serve(handler, batch_size, max_wait=math.inf, **options)


def submit_together(server, client, calls):
    with server.paused("f"):
        futures = [client.f.submit(call) for call in calls]
        wait_for_pending(server, "f", len(futures))
    return futures


def test_robots_with_their_own_prompts_share_a_batch(rig):
    def policy(obs, h):
        assert (obs["image"].shape, h.shape) == ((8, 24, 24, 3), (2, 8, 5))
        return [prompt.upper() for prompt in obs["prompt"]], h + obs["image"][:, 0, 0, :1]

    options = {"in_axes": {"obs": {"prompt": 0}, "h": 1}, "out_axes": (0, 1)}
    server, client = serve_full(rig, policy, 8, **options)
    state = np.arange(10).reshape(2, 5)
    futures = [
        client.f.submit({"image": np.full((24, 24, 3), n), "prompt": f"fetch {n}"}, h=state * n)
        for n in range(8)
    ]
    assert_same(results(futures), [(f"FETCH {n}", state * n + n) for n in range(8)])
    assert method_stats(server, "f")["batches"] == 1


@pytest.mark.parametrize("kind", [int, np.int64])
def test_actors_with_their_own_ids_share_a_batch_under_concat(local, kind):
    seen = []

    def act(actor_id, obs):
        seen.append(actor_id.tolist())
        return obs + 100 * actor_id

    _, client = serve_full(local, act, 4, collate="concat", in_axes={"actor_id": 0})
    sent = [np.arange(3), np.arange(2), np.arange(3)]
    got = results([client.f.submit(kind(n + 1), obs) for n, obs in enumerate(sent)])
    assert_same(got, [obs + 100 * (n + 1) for n, obs in enumerate(sent)])
    assert seen == [[1, 1, 1, 2], [2, 3, 3, 3]]


def test_signature_gives_repeated_numbers_one_dtype(local):
    options = {
        "collate": "concat",
        "in_axes": 0,
        "signature": (Spec((), "float32"), Spec((None,), "int64")),
    }
    server, client = serve_full(local, lambda gain, x: gain, 3, **options)
    got = results([client.f.submit(1, np.arange(1)), client.f.submit(2.5, np.arange(2))])
    assert_same(got, [np.float32([1]), np.float32([2.5, 2.5])])
    assert method_stats(server, "f")["batches"] == 1


@pytest.mark.parametrize("dtype", [np.int16, str])
@pytest.mark.parametrize("out_axis", [0, 1, -1])
@pytest.mark.parametrize("in_axis", [0, 1, 2, -2])
@pytest.mark.parametrize("collate", ["stack", "concat"])
def test_batch_axis_is_where_numpy_would_put_it(local, collate, in_axis, out_axis, dtype):
    seen = []

    def handler(x):
        seen.append(x.tolist())
        return np.moveaxis(x, in_axis, out_axis)

    rows = np.arange(30).reshape(5, 2, 3).astype(dtype)
    _, client = serve_full(local, handler, 5, collate=collate, in_axes=in_axis, out_axes=out_axis)
    if collate == "stack":
        sent = expected = list(rows)
    else:
        sent = [np.moveaxis(part, 0, in_axis) for part in np.split(rows, [1, 3])]
        expected = [np.moveaxis(part, 0, out_axis) for part in np.split(rows, [1, 3])]
    got = results([client.f.submit(call) for call in sent])
    assert [own.tolist() for own in got] == [own.tolist() for own in expected]
    assert seen == [np.moveaxis(rows, 0, in_axis).tolist()]


@pytest.mark.parametrize("size", [3, 50_000])
def test_argument_that_is_not_batched_parts_the_calls_that_differ_in_it(rig, size):
    def handler(x, scales, steps):
        assert (scales.shape, type(steps)) == ((size,), int)
        return x * scales[-1] * steps

    server, client = serve_full(rig, handler, 2, in_axes=(0, None, None))
    scales = [np.append(np.ones(size - 1), last) for last in (2, 3)]
    futures = [client.f.submit(x, scales[x % 2], 10) for x in range(4)]
    assert results(futures) == [0, 30, 40, 90]
    assert method_stats(server, "f")["batches"] == 2


def test_handler_that_changes_such_an_argument_does_not_change_it_for_the_next_part(local):
    def handler(x, offset):
        offset += 1
        return x + offset[0]

    _, client = local.serve(handler, 2, collate="concat", in_axes={"offset": None})
    assert client.f(np.zeros(5), np.zeros(10_000)).tolist() == [1] * 5


def test_axes_apply_by_keyword_and_skip_what_is_left_to_its_default(local):
    def handler(x, h=None, gain=2, *, mode="plain"):
        return x * gain, repr((None if h is None else h.shape, mode))

    _, client = local.serve(handler, 4, in_axes={"h": 1, "gain": None, "mode": 0})
    assert client.f(1) == client.f(1, None) == (2, "(None, 'plain')")
    assert client.f(1, gain=5, mode="a") == (5, "(None, ['a'])")
    assert client.f(h=np.ones(3), x=1) == (2, "((3, 1), 'plain')")


def test_options_may_come_as_json_has_them(local):
    options = {"in_axes": {"0": {"1": 1}}, "out_axes": [0, 1], "allowed_batch_sizes": [2.0]}
    _, client = local.serve(echo, 2, **options)
    sent = np.arange(3), np.arange(4)
    assert_same(client.f(sent), sent)


def test_wide_int_passes_only_where_it_is_not_batched(local):
    _, client = local.serve(lambda x, seed: repr(seed), 2, in_axes={"seed": None})
    assert client.f(1, 2**100) == repr(2**100)
    with pytest.raises(ferry.InvalidArgument, match=r"args\[0\] is an int of more than 64 bits"):
        client.f(2**100, 1)


# Results.


@pytest.mark.parametrize("count", [1, 2, 3])
def test_list_without_tensors_is_rows_and_a_constant_one_is_declared(local, count):
    def handler(x):
        found = [{"tags": ["a"] * int(n), "score": n * np.float32(2)} for n in x.astype("float32")]
        return {"found": found, "both": (x.tolist(), x), "classes": ["cat", "dog"], "version": 3}

    _, client = serve_full(local, handler, count, out_axes={"classes": None})
    for n, got in enumerate(results([client.f.submit(n) for n in range(count)])):
        assert got == {
            "found": {"tags": ["a"] * n, "score": 2 * n},
            "both": (n, n),
            "classes": ["cat", "dog"],
            "version": 3,
        }


def test_split_call_gets_its_entries_joined_and_a_constant_once(local):
    def handler(x):
        return [f"row {n}" for n in x], ["cat", "dog"], np.ones(2)

    _, client = serve_full(local, handler, 2, collate="concat", out_axes=(0, None, None))
    got = results([client.f.submit(np.arange(3)), client.f.submit(np.array([7]))])
    rest = ["cat", "dog"], np.ones(2)
    assert_same(got, [(["row 0", "row 1", "row 2"], *rest), (["row 7"], *rest)])


@pytest.mark.parametrize(
    ("out_axes", "cause"),
    [
        ((0, 1), r"result\[1\] has 3 rows on axis 1, but the batch has 1"),
        ((0, 2), r"result\[1\] has 2 axes in a batch, so the axis 2 of out_axes is out of range"),
        ((0, 0, 0), "result is a tuple of 2, but out_axes has a list of 3 there"),
        ({"h": 1}, 'result is a tuple of 2, but out_axes names its item "h"'),
    ],
)
def test_result_that_does_not_fit_out_axes_fails(local, out_axes, cause):
    _, client = local.serve(lambda x: (x, x), 4, out_axes=out_axes)
    with pytest.raises(ferry.InvalidArgument, match=cause):
        client.f(np.ones(3))


@pytest.mark.parametrize("options", [{}, {"in_axes": {"n": 0}, "allowed_batch_sizes": [4]}])
def test_call_of_no_rows_gets_no_rows(local, options):
    server = local.server()
    server.bind("f", lambda x, n=1: (x[:, 1:], x.tolist()), 4, collate="concat", **options)
    client = local.start(server)
    nothing = np.empty((0, 2)), []
    assert_same(client.f(np.empty((0, 3)), 5), nothing)
    first, full, last = submit_together(server, client, [np.ones((n, 3)) for n in (0, 1, 0)])
    assert_same(results([first, full, last]), [nothing, (np.ones((1, 2)), [[1.0] * 3]), nothing])
    assert method_stats(server, "f")["batches"] == 3


def test_call_of_no_rows_waits_for_no_full_batch(local):
    _, client = local.serve(lambda x: x, 4, collate="concat", max_wait=math.inf)
    assert_same(results([client.f.submit(np.empty((0, 3)))]), [np.empty((0, 3))])


# Allowed sizes.


def test_last_row_is_repeated_up_to_an_allowed_size(local):
    server, client, queue = local.serve_queue(8, allowed_batch_sizes={8, 4}, in_axes=0)
    futures = [client.f.submit(n, str(n), np.full(2, n)) for n in range(3)]
    wait_for_pending(server, "f", 3)
    with queue.get(timeout=PATIENCE) as batch:
        numbers, texts, rows = batch.inputs
        assert batch.size == 4
        assert numbers.tolist() == rows[:, 1].tolist() == [*map(int, texts)] == [0, 1, 2, 2]
        batch.reply((rows, texts))
    assert_same(results(futures), [(np.full(2, n), str(n)) for n in range(3)])
    assert method_stats(server, "f")["rows"] == 3


def test_jitted_handler_compiles_once_for_each_allowed_size(local):
    jax = pytest.importorskip("jax")
    traced = []

    @jax.jit
    def double(x):
        traced.append(len(x))
        return 2 * x

    server, client = local.serve(double, 16, tensors="jax", allowed_batch_sizes=(4, 8, 16))
    for count in range(1, 17):
        futures = submit_together(server, client, [np.float32([n]) for n in range(count)])
        assert [got.item() for got in results(futures)] == [2 * n for n in range(count)]
    assert traced == [4, 8, 16]
    assert method_stats(server, "f")["batches"] == 16


# Mistakes.


@pytest.mark.parametrize(
    ("in_axes", "call", "cause"),
    [
        (2, np.ones(3), r"args\[0\] has 2 axes in a batch, so the axis 2 of in_axes is out of"),
        (1, "text", r"args\[0\] has 1 axis in a batch"),
        ({"x": {"promt": 0}}, {"prompt": "a"}, 'key "prompt", but in_axes names its item "promt"'),
        ({"x": (0, 1)}, np.ones(3), r"is float64\[3\], but in_axes has a list of 2 there"),
    ],
)
def test_call_that_does_not_fit_in_axes_is_refused_before_it_runs(local, in_axes, call, cause):
    _, client = local.serve(lambda x: x, 4, in_axes=in_axes)
    with pytest.raises(ferry.InvalidArgument, match=cause) as caught:
        client.f(call)
    assert not caught.value.may_have_run


ROW = Spec((3,), "float32")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"in_axes": {"state": 1}}, 'in_axes names "state", which is no parameter.*"x", "h"'),
        ({"in_axes": (0, 0, 0)}, "in_axes names the position 2"),
        ({"in_axes": {-1: 0}}, "in_axes names the position -1"),
        ({"in_axes": (0,), "signature": (ROW, ROW)}, "has 1 entries, but the method takes 2"),
        ({"in_axes": {"h": 2}, "signature": (ROW, ROW)}, r"args\[1\] has 2 axes in a batch"),
        ({"in_axes": -2, "signature": (ROW,), "collate": "concat"}, "axis -2 of in_axes is out"),
        ({"in_axes": {"x": {"b": 0}}, "signature": ({"a": ROW},)}, 'names its item "b"'),
        ({"in_axes": {"h": 99}}, r'in_axes\["h"\] is the axis 99, which is out of range'),
        ({"in_axes": {"h": "1"}}, r'in_axes\["h"\] must be an int or None, not a string'),
        ({"in_axes": True}, "in_axes must be an int or None, not a bool"),
        ({"out_axes": 2, "returns": ROW}, "returns has 2 axes in a batch"),
        ({"out_axes": (0, 1), "returns": ROW}, "but out_axes has a list of 2 there"),
        ({"allowed_batch_sizes": (1, 2)}, "ends at 2, but a batch may have 4 rows"),
        ({"allowed_batch_sizes": "4"}, "must be a list of one or more ints, not a string"),
    ],
)
def test_bind_refuses_axes_and_sizes_that_cannot_work(local, options, cause):
    with pytest.raises(ferry.InvalidArgument, match=cause):
        local.server().bind("f", lambda x, h=None: x, 4, **options)


def test_queue_has_no_names_for_its_parameters(local):
    with pytest.raises(ferry.InvalidArgument, match="give positions"):
        local.serve_queue(4, in_axes={"h": 1})
