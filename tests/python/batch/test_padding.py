"""`pad` and `buckets`: calls of different lengths share a batch, and each gets its own back."""

import math

import numpy as np
import pytest
from support import PATIENCE, assert_same, echo, method_stats, results

import tensorferry as ferry
from tensorferry import Spec

TOKENS = Spec(("tokens",), "int64")


class Recorder:
    """Keeps the arguments of each batch, and returns the first."""

    def __init__(self):
        self.batches = []

    def __call__(self, x, y=None, *, z=None):
        self.batches.append((x, y, z))
        return x


def serve_full(rig, handler, batch_size, **options):
    return rig.serve(handler, batch_size, max_wait=math.inf, **options)


@pytest.mark.parametrize("width", [1, 5000])
def test_calls_are_filled_at_their_ends_and_get_their_own_lengths_back(rig, width):
    handler = Recorder()
    _, client = serve_full(rig, handler, 3, pad=-1, returns=Spec(("n", width), "int64"))
    sent = [np.full((length, width), length) for length in (9, 10, 8)]
    assert_same(results([client.f.submit(call) for call in sent]), sent)
    ((batch, _, _),) = handler.batches
    assert batch[:, :, -1].tolist() == [[9] * 9 + [-1], [10] * 10, [8] * 8 + [-1] * 2]


def test_each_parameter_has_its_own_fill_also_by_keyword_or_nested(local):
    handler = Recorder()
    pad = {"x": 7, "y": {"mask": 0, "words": "<pad>"}, "z": math.nan}
    _, client = serve_full(local, handler, 1, pad=pad, buckets=[3], returns=TOKENS)
    extra = {"mask": np.ones(2, bool), "words": np.array(["a", "bé"]), "fixed": np.ones(2)}
    assert client.f(np.array([1, 2]), z=np.ones(2, np.float16), y=extra).tolist() == [1, 2]
    assert client.f(np.array([1]), z=np.ones(1)).tolist() == [1]
    (x, y, z), (_, default, _) = handler.batches
    assert x.tolist() == [[1, 2, 7]]
    assert y["mask"].tolist() == [[True, True, False]]
    assert y["words"].tolist() == [["a", "bé", "<pad>"]]
    assert y["fixed"].shape == (1, 2)
    assert np.isnan(z).tolist() == [[False, False, True]]
    assert default is None


def test_signature_says_which_axes_are_padded(local):
    def handler(spectrum, image, mask):
        assert (spectrum.shape, image.shape, mask.shape) == ((2, 2, 16), (2, 3, 2), (2, 16, 16))
        return {"spectrum": spectrum, "mask": mask, "sum": spectrum.sum(axis=(1, 2))}

    spectrum, mask = Spec((2, "time"), "float32"), Spec(("time", "time"), "bool")
    _, client = serve_full(
        local,
        handler,
        2,
        pad=0,
        buckets=(2**n for n in range(3, 7)),
        signature=(spectrum, Spec((3, None), "uint8"), mask),
        returns={"sum": Spec((), "float32"), "mask": mask, "spectrum": spectrum},
    )
    sent = [
        (np.arange(2 * n, dtype=np.float32).reshape(2, n), np.ones((3, 2), np.uint8), np.tri(n) > 0)
        for n in (9, 14)
    ]
    for call, got in zip(sent, results([client.f.submit(*call) for call in sent]), strict=True):
        assert_same(got, {"spectrum": call[0], "mask": call[2], "sum": call[0].sum()})


@pytest.mark.parametrize(("length", "padded"), [(0, 4), (4, 4), (5, 8), (9, 9)])
def test_buckets_round_up_and_a_longer_call_keeps_its_length(local, length, padded):
    handler = Recorder()
    _, client = local.serve(handler, 4, pad=0, buckets=np.array([8, 4]), returns=TOKENS)
    assert_same(client.f(np.arange(length)), np.arange(length))
    assert handler.batches[0][0].shape == (1, padded)


@pytest.mark.parametrize("axis", [0, 1])
def test_split_calls_are_padded_in_each_batch_and_joined_at_their_own_length(local, axis):
    handler = Recorder()
    spec = Spec(("tokens", None) if axis else (None, "tokens"), "int64")
    options = {"in_axes": axis, "out_axes": axis, "signature": (spec,), "returns": spec}
    _, client = serve_full(local, handler, 4, collate="concat", pad=-1, **options)
    sent = [np.arange(rows * n).reshape(rows, n) for rows, n in [(6, 10), (5, 11), (1, 10)]]
    sent = [rows.T.copy() if axis else rows for rows in sent]
    assert_same(results([client.f.submit(call) for call in sent]), sent)
    assert [x.shape[axis] for x, _, _ in handler.batches] == [4, 4, 4]
    assert any((x == -1).any() for x, _, _ in handler.batches)


@pytest.mark.parametrize(
    "handler",
    [lambda x: list(x), lambda x: [row[row != 0] for row in x]],
    ids=["padded", "cut by the handler"],
)
def test_list_of_rows_loses_its_padding_too(local, handler):
    _, client = serve_full(local, handler, 2, pad=0, returns=TOKENS)
    sent = [np.arange(1, 9), np.arange(1, 10)]
    assert_same(results([client.f.submit(call) for call in sent]), sent)


@pytest.mark.parametrize("handler", [echo, lambda x: x.tolist()], ids=["array", "lists"])
def test_words_are_padded_and_cut_back(local, handler):
    _, client = serve_full(local, handler, 2, pad=0, buckets=4, returns=Spec(("words",), "str"))
    sent = [["a", "b", "ü"], ["long word"]]
    assert [got.tolist() for got in results([client.f.submit(np.array(s)) for s in sent])] == sent


def test_result_that_goes_to_every_caller_is_cut_to_each_ones_length(local):
    options = {"returns": {"place": TOKENS}, "out_axes": {"place": None}}
    _, client = serve_full(local, lambda x: {"place": np.arange(x.shape[1])}, 2, pad=0, **options)
    got = results([client.f.submit(np.ones(n)) for n in (8, 9)])
    assert_same(got, [{"place": np.arange(8)}, {"place": np.arange(9)}])


def test_result_axis_may_follow_an_argument_that_is_not_padded(local):
    signature = TOKENS, Spec(("k",), "int64")
    options = {"pad": {"x": 0}, "signature": signature, "returns": signature[1]}
    _, client = local.serve(lambda x, y: y, 2, **options)
    assert_same(client.f(np.arange(2), np.arange(5)), np.arange(5))


def test_named_result_axis_that_does_not_follow_the_padding_is_refused(local):
    _, client = serve_full(local, lambda x: x[:, ::2], 2, pad=0, returns=TOKENS)
    for future in [client.f.submit(np.arange(n)) for n in (5, 10)]:
        with pytest.raises(ferry.InvalidArgument, match=r'length 5 on its axis "tokens".*to 10'):
            future.result(PATIENCE)


def test_only_the_bad_call_of_a_padded_batch_fails_when_it_retries(local):
    options = {"pad": 0, "returns": TOKENS, "retry_alone": True, "allowed_batch_sizes": [3]}
    server, client = serve_full(local, lambda ids: np.arange(20)[ids], 3, **options)
    sent = [np.arange(10), np.full(11, 99), np.arange(12)]
    first, bad, last = (client.f.submit(call) for call in sent)
    assert_same(results([first, last]), sent[::2])
    assert bad.exception(PATIENCE).type_name == "IndexError"
    assert method_stats(server, "f")["batch_size"]["max"] == 3


def test_queue_pads_by_position(local):
    _, client, queue = local.serve_queue(2, pad={1: 5}, buckets=[3], returns=TOKENS)
    future = client.f.submit(np.arange(1), np.arange(2))
    with queue.get(timeout=PATIENCE) as batch:
        assert_same(batch.inputs, (np.array([[0]]), np.array([[0, 1, 5]])))
        batch.reply(batch.inputs[1])
    assert future.result(PATIENCE).tolist() == [0, 1]


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        ((np.ones(2, np.uint8),), r"args\[0\] is of dtype uint8, which cannot hold the int -1"),
        ((np.ones(2), np.ones(3)), r'args\[1\] has the length 3.*"tokens" could be either'),
    ],
)
def test_call_that_cannot_be_padded_is_refused_before_it_runs(local, call, cause):
    handler = Recorder()
    _, client = local.serve(handler, 2, pad=-1, returns=TOKENS)
    with pytest.raises(ferry.InvalidArgument, match=cause):
        client.f(*call)
    assert handler.batches == []


PAIR = {"signature": (TOKENS, TOKENS), "returns": TOKENS}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"pad": 0}, "pad needs returns="),
        ({"pad": 0, "returns": Spec((None,), "int64")}, "could keep a batch mate's length"),
        ({**PAIR, "pad": 0, "returns": Spec(("token",), "int64")}, "batch mate's length"),
        ({**PAIR, "pad": {"w": 0}}, 'pad names "w", which is no parameter; the method has "x"'),
        ({"pad": {"w": 0}, "returns": TOKENS}, 'pad names "w", which is no parameter'),
        ({**PAIR, "pad": {"x": {"ids": 0}}}, r"args\[0\] is int64.*but pad has a map"),
        ({**PAIR, "pad": 0.5}, "int64, which cannot hold the float 0.5"),
        ({**PAIR, "pad": "0"}, "int64, which cannot hold a string"),
        ({**PAIR, "pad": 2**70}, "pad must be a number"),
        (
            {**PAIR, "pad": {"x": 0}, "buckets": [8]},
            r'args\[1\] is not padded on its axis "tokens"',
        ),
        ({**PAIR, "pad": 0, "buckets": {"time": [8]}}, r'buckets\["time"\] names no padded axis'),
        ({**PAIR, "pad": 0, "buckets": []}, "buckets must be a list of one or more ints"),
        ({**PAIR, "pad": 0, "buckets": [8, 2.5]}, "must hold ints from 1 to .*2.5"),
        ({**PAIR, "pad": {"x": 0}, "signature": (Spec((3, None), "int8"),)}, "nothing to fill"),
        ({**PAIR, "pad": 0, "collate": "list"}, "pad is for calls that are stacked or joined"),
        ({**PAIR, "pad": 0, "batch_size": None}, "pad is for batches, so it needs batch_size"),
        ({**PAIR, "pad": 0, "max_batch_elements": 0}, "max_batch_elements must be at least 1"),
        ({"buckets": [8]}, "buckets is for padded axes, so it needs pad"),
    ],
)
def test_bind_refuses_padding_that_cannot_work(local, options, cause):
    server = local.server()
    with pytest.raises(ferry.InvalidArgument, match=cause):
        server.bind("f", Recorder(), **{"batch_size": 4, **options})
    server.bind("f", Recorder())


def test_methods_show_the_options_in_force(local):
    options = {
        "pad": {"x": -1},
        "buckets": [8, 16],
        "max_batch_elements": 64,
        "in_axes": {"y": None},
        "out_axes": 0,
        "allowed_batch_sizes": [2, 4],
    }
    _, client = local.serve(Recorder(), 4, returns=TOKENS, **options)
    assert client.methods()["f"]["collating"] == options
    assert "(stack), pad={'x': -1}, buckets=[8, 16], " in client.__doc__


def test_list_of_numbers_under_pad_is_refused_instead_of_arriving_transposed(local):
    handler = Recorder()
    _, client = local.serve(handler, 4, pad={"x": 0, "z": 0}, returns=TOKENS)
    with pytest.raises(ferry.InvalidArgument, match=r"args\[0\] is a list of numbers.*an array"):
        client.f([101, 7, 102])
    assert client.f(np.arange(3), [1, 2], z=(3, 4)).tolist() == [0, 1, 2]
    ((_, y, z),) = handler.batches
    assert_same((y, z), ([np.array([1]), np.array([2])], (np.array([3]), np.array([4]))))
