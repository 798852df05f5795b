"""Models whose batch is on other axes than the first, or on none."""

import logging
import warnings

import numpy as np
import pytest
from support import assert_same, method_stats

import tensorferry as ferry

from .models import CountingEngine, all_waiting, assert_close, random, reference, serve


def download(repository, name):
    hub = pytest.importorskip("huggingface_hub")
    try:
        return hub.hf_hub_download(repository, name)
    except OSError as error:
        pytest.skip(f"{repository} cannot be fetched: {error}")


@pytest.fixture(scope="module")
def lstm(tmp_path_factory):
    """As torch exports it: x is [batch, steps, 4], and the two states are [1, batch, 3]."""
    torch = pytest.importorskip("torch")
    path = tmp_path_factory.mktemp("lstm") / "lstm.onnx"
    axes = {name: {0: "batch", 1: "steps"} for name in ("x", "y")}
    axes |= {name: {1: "batch"} for name in ("h0", "c0", "h", "c")}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            torch.nn.LSTM(4, 3, batch_first=True).eval(),
            (torch.ones(2, 5, 4), (torch.ones(1, 2, 3), torch.ones(1, 2, 3))),
            path,
            input_names=["x", "h0", "c0"],
            output_names=["y", "h", "c"],
            dynamic_axes=axes,
            dynamo=False,
        )
    return path


LSTM_AXES = {"in_axes": {"h0": 1, "c0": 1}, "out_axes": {"h": 1, "c": 1}, "max_wait": 0}


def lstm_call(rows, steps, seed):
    return random(rows, steps, 4, seed=seed), *random(2, 1, rows, 3, seed=seed)


def test_lstm_with_its_state_on_the_second_axis_is_stacked(local, lstm, lines):
    served = serve(local, lstm, **LSTM_AXES)
    alone = reference(lstm)
    for seed in range(0, 16, 4):
        calls = [lstm_call(1, 5, seed + row) for row in range(4)]
        got = all_waiting(*served, [(x[0], h[:, 0], c[:, 0]) for x, h, c in calls])
        for call, result in zip(calls, got, strict=True):
            y, h, c = alone(*call).values()
            assert_close(result, {"y": y[0], "h": h[:, 0], "c": c[:, 0]})
    assert method_stats(served[0], "f")["batches"] == 4
    assert lines() == lines(logging.INFO) == []


def test_lstm_calls_are_joined_split_and_repeated_on_its_axes(local, lstm, lines):
    served = serve(local, lstm, collate="concat", allowed_batch_sizes=(4,), **LSTM_AXES)
    calls = [lstm_call(rows, 5, rows) for rows in (1, 2, 11)]
    for call, got in zip(calls, all_waiting(*served, calls), strict=True):
        assert_close(got, reference(lstm)(*call))
    assert (method_stats(served[0], "f")["batches"], lines()) == (4, [])


def test_lstm_whose_last_state_would_see_padding_is_not_padded(local, lstm, lines):
    served = serve(local, lstm, collate="concat", pad={"x": 0}, **LSTM_AXES)
    calls = [lstm_call(1, steps, seed) for seed, steps in enumerate((9, 10, 9))]
    for call, got in zip(calls, all_waiting(*served, calls), strict=True):
        assert_close(got, reference(lstm)(*call))
    assert method_stats(served[0], "f")["batches"] == 2
    (line,) = lines()
    assert "padding would reach its LSTM" in line


SCALED = ("y = Mul(x, scales)\n z = Neg(scales)", "float[n, 4] x, float[4] scales")


def test_input_and_output_without_a_batch_axis(local, save):
    path = save(*SCALED, "float[n, 4] y, float[4] z")
    with pytest.raises(ValueError, match=r"args\[1\] is .*4.*in_axes can name another axis"):
        serve(local, path)
    served = serve(local, path, in_axes={"scales": None}, out_axes={"z": None}, max_wait=0)
    calls = [(random(4, seed=row), np.full(4, 2 + row % 2, np.float32)) for row in range(6)]
    for (x, scales), got in zip(calls, all_waiting(*served, calls), strict=True):
        assert_same(got, {"y": x * scales, "z": -scales})
    stats = method_stats(served[0], "f")
    assert (stats["batches"], stats["split_by"]) == (2, "scales")


def test_specs_of_a_call_follow_the_axes_and_keep_their_names(local, save):
    path = save("y = Transpose <perm = [2, 0, 1]> (x)", "float[t, n, 4] x", "float[4, t, n] y")
    _, client = serve(local, path, in_axes=1, out_axes=-1)
    method = client.methods()["f"]
    assert list(method["signature"]) == [ferry.Spec(("t", 4), "float32")]
    assert method["returns"] == ferry.Spec((4, "t"), "float32")


@pytest.mark.parametrize("hidden", [False, True])
@pytest.mark.parametrize(
    ("body", "output", "axes"),
    [
        ("y = CumSum(h, one)", "float[4, n] y", {"in_axes": 1, "out_axes": 1}),
        ("y = Neg(h)", "float[4, n] y", {"in_axes": 1}),
        (
            "y = Neg(h)\n z = ReduceSum(h, second)",
            "float[4, n] y, float[4, 1] z",
            {"in_axes": 1, "out_axes": {"y": 1, "z": None}},
        ),
    ],
)
def test_wrong_axes_give_nobody_another_callers_rows(
    local, save, lines, body, output, axes, hidden
):
    start = "s = SequenceConstruct(x)\n h = SequenceAt(s, zero)\n" if hidden else "h = Abs(x)\n"
    path = save(start + body, "float[4, n] x", output)
    calls = [(random(4, 2, seed=seed),) for seed in range(2)]
    got = all_waiting(*serve(local, path, collate="concat", **axes), calls)
    for call, result in zip(calls, got, strict=True):
        assert_close(result, reference(path)(*call))
    (line,) = lines()
    assert "one call at a time" in line


@pytest.mark.parametrize(
    "start", ["h = Abs(x)\n", "s = SequenceConstruct(x)\n h = SequenceAt(s, zero)\n"]
)
@pytest.mark.parametrize("batch_size", [1, 4])
def test_repeated_rows_do_not_reach_a_lone_call(local, save, lines, start, batch_size):
    path = save(start + "t = ReduceSum(h, first)\n y = Add(h, t)", outputs="float[n, 4] y")
    _, client = serve(local, path, batch_size, allowed_batch_sizes=(4,), max_wait=0)
    for _ in range(2):
        assert_same(client.f(np.ones(4, np.float32)), np.full(4, 2, np.float32))
    assert len(lines()) == 1


def test_minilm_is_padded_and_gives_each_caller_its_own(local, lines):
    path = download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    alone, engine, rng = reference(path), CountingEngine(), np.random.default_rng(0)
    with ferry.Session(ferry.Executor(engine)) as session:
        served = serve(local, path, pad=0, max_wait=0, session=session, warm_up=False)
        for _ in range(5):
            sentences = [rng.integers(1000, 9000, length) for length in (9, 10, 11)]
            calls = [(ids, np.ones_like(ids), np.zeros_like(ids)) for ids in sentences]
            for call, got in zip(calls, all_waiting(*served, calls), strict=True):
                assert_close(got, alone(*(argument[None] for argument in call))[0])
    assert (engine.runs.count(3), engine.runs.count(1)) == (5, 2 * 3)
    assert lines() == lines(logging.INFO) == []


def test_piper_voice_gives_each_caller_audio_of_its_own_length(local, lines):
    path = download("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx")
    served = serve(local, path, in_axes={"scales": None}, pad={"input": 0}, max_wait=0)
    without_noise = np.float32([0, 1, 0])
    calls = [(np.arange(20, 20 + length), length, without_noise) for length in (9, 10)]
    for (ids, length, scales), got in zip(calls, all_waiting(*served, calls), strict=True):
        assert_close(got, reference(path)(ids[None], np.int64([length]), scales)[0])
    (line,) = lines()
    assert "one call at a time" in line


def test_result_as_long_as_the_longest_mates_is_not_batched(local, save, lines):
    """What a voice does: each row says how many samples it needs, and all get the most of them."""
    body = """s = SequenceConstruct(x)\n h = SequenceAt(s, zero)
        most = ReduceMax <keepdims = 0> (h, first)\n r = Range(zero, most, one)
        u = Unsqueeze(x, second)\n k = Less(r, u)\n f = Cast <to = 1> (k)
        noise = RandomUniformLike(f)\n y = Mul(f, noise)"""
    served = serve(local, save(body, "int64[n] x", "float[n, samples] y"), max_wait=0)
    for _ in range(10):
        assert [len(y) for y in all_waiting(*served, [(3,), (7,), (5,)])] == [3, 7, 5]
    assert len(lines()) == 1
