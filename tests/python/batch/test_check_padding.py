"""A padded call of a served computation gets what it would get alone, or is not padded."""

import logging

import numpy as np
import pytest
from support import PATIENCE, method_stats

import tensorferry as ferry

from .models import CountingEngine, all_waiting, assert_close, random, reference, serve

TOKENS = "float[n, tokens, 4] x"
MASKED = TOKENS + ", int64[n, tokens] mask"
HIDE = "held = SequenceConstruct(x)\n h = SequenceAt(held, zero)\n"
# The usual attention, on scores of shape [n, tokens, tokens].
SCORES = "t = Transpose <perm = [0, 2, 1]> (x)\n scores = MatMul(x, t)\n"
ATTEND = "p = Softmax(s)\n a = MatMul(p, x)\n"
ADDED_MASK = """m = Cast <to = 1> (mask)
    u = Unsqueeze(m, second)
    whole = Constant <value = float {1}> ()
    least = Constant <value = float {-3.4e38}> ()
    off = Sub(whole, u)
    bias = Mul(off, least)
    s = Add(scores, bias)
"""
ATTENTION = SCORES + ADDED_MASK + ATTEND
KEEP = "b = Cast <to = 9> (mask)\n keep = Unsqueeze(b, open)\n"


def pad(rig, path, **options):
    return serve(rig, path, **({"pad": 0, "max_wait": 0} | options))


def sentences(lengths, seed=0, *, masked=False):
    calls = [(random(length, 4, seed=100 * seed + length),) for length in lengths]
    return [(x, np.ones(len(x), np.int64)) for (x,) in calls] if masked else calls


def assert_each_gets_its_own(served, path, calls):
    alone = reference(path)
    for call, got in zip(calls, all_waiting(*served, calls), strict=True):
        assert_close(got, alone(*(argument[None] for argument in call))[0])


IGNORING = {
    "each token's own": ("y = Softmax(x)", TOKENS, "float[n, tokens, 4] y"),
    "another name": ("y = Exp(x)", TOKENS, "float[n, steps, 4] y"),
    "no name": ("y = Exp(x)", TOKENS, "float[?, ?, ?] y"),
    "no names at all": ("y = Exp(x)", "float[?, ?, 4] x", "float[?, ?, ?] y"),
    "another place": ("y = Transpose <perm = [0, 2, 1]> (x)", TOKENS, "float[n, a, b] y"),
    "pairs": (SCORES + "y = Exp(scores)", TOKENS, "float[n, ?, ?] y"),
    "sum of zeros": ("y = ReduceSum <keepdims = 0> (x, second)", TOKENS, "float[n, 4] y"),
    "running sum": ("e = Exp(x)\n y = CumSum(e, one)", TOKENS, "float[n, ?, 4] y"),
    "first token": ("e = Exp(x)\n y = Gather <axis = 1> (e, zero)", TOKENS, "float[n, 4] y"),
    "masked attention": (ATTENTION + "y = Neg(a)", MASKED, "float[n, tokens, 4] y"),
    "label of that": (ATTENTION + "y = ArgMax <axis = 2> (a)", MASKED, "int64[n, ?, 1] y"),
    "masked maximum": (
        KEEP + "least = Constant <value = float {-1e9}> ()\n k = Where(keep, x, least)\n"
        "y = ReduceMax <keepdims = 0> (k, second)",
        MASKED,
        "float[n, 4] y",
    ),
    "masked mean": (
        KEEP + "m = Cast <to = 1> (keep)\n e = Exp(x)\n k = Mul(e, m)\n s = ReduceSum(k, second)\n"
        "c = ReduceSum(m, second)\n y = Div(s, c)",
        MASKED,
        "float[n, 1, 4] y",
    ),
}


@pytest.mark.parametrize("case", IGNORING)
def test_graph_that_ignores_padding_is_padded(local, save, lines, case):
    path = save(*IGNORING[case])
    served = pad(local, path)
    for seed in range(4):  # The last two are not compared.
        calls = sentences((9, 10, 11), seed, masked=IGNORING[case][1] == MASKED)
        assert_each_gets_its_own(served, path, calls)
    assert method_stats(served[0], "f")["batches"] == 4
    assert lines() == lines(logging.INFO) == []


SEEING = {
    "ReduceMean": ("y = ReduceMean(x, second)", "float[n, 1, 4] y"),
    "ReduceMax": ("y = ReduceMax(x, second)", "float[n, 1, 4] y"),
    "ReduceMin where it is hidden": (HIDE + "y = ReduceMin(h, second)", "float[n, 1, 4] y"),
    "ReduceSum": ("e = Exp(x)\n y = ReduceSum(e, second)", "float[n, 1, 4] y"),
    "ArgMax": ("y = ArgMax <axis = 1> (x)", "int64[n, 1, 4] y"),
    "Softmax": ("y = Softmax <axis = 1> (x)", "float[n, tokens, 4] y"),
    "Gather": ("y = Gather <axis = 1> (x, open)", "float[n, 1, 4] y"),
    "result of bool": (SCORES + "s = Sin(scores)\n" + ATTEND + "y = Less(a, w)", "bool[n, ?, 4] y"),
    "cannot be cut back": ("y = Concat <axis = 1> (x, x)", "float[n, twice, 4] y"),
    "cannot be cut back where it is hidden": (HIDE + "y = Neg(h)", "float[n, ?, 4] y"),
}


@pytest.mark.parametrize("cause", SEEING)
def test_graph_that_sees_padding_batches_equal_lengths(local, save, lines, cause):
    body, output = SEEING[cause]
    path = save(body, TOKENS, output)
    served = pad(local, path, buckets=(16,))
    assert_each_gets_its_own(served, path, sentences((9, 10, 9, 10)))
    assert method_stats(served[0], "f")["batches"] == 2
    (line,) = lines()
    assert "is not padded" in line
    assert cause.split(" where ")[0] in line


UNREADABLE = {
    "attention without a mask": (SCORES + "s = Sin(scores)\n" + ATTEND + "y = Neg(a)", "tokens"),
    "hidden mean": (HIDE + "y = ReduceMean(h, second)", "1"),
    "by the length": (
        "s = Shape <start = 1, end = 2> (x)\n c = Cast <to = 1> (s)\n y = Div(x, c)",
        "tokens",
    ),
    "lowered without a mask": (
        "c = Constant <value = float {-1e4}> ()\n s = Cos(x)\n l = Add(s, c)\n"
        "y = Softmax <axis = 1> (l)",
        "tokens",
    ),
    "reversed": ("y = Slice(x, open, low, second, open)", "tokens"),
    "misnamed": ("y = Concat <axis = 1> (x, x)", "tokens"),
}


@pytest.mark.parametrize("lengths", [(9, 10, 11), (9,)])
@pytest.mark.parametrize("case", UNREADABLE)
def test_first_padded_batch_that_differs_is_answered_rightly(local, save, lines, case, lengths):
    body, length = UNREADABLE[case]
    path = save(body, TOKENS, f"float[n, {length}, 4] y")
    served = pad(local, path, buckets=(12,))
    assert lines() == []
    assert_each_gets_its_own(served, path, sentences(lengths))
    before = method_stats(served[0], "f")["batches"]
    assert_each_gets_its_own(served, path, sentences((9, 10, 9, 10), 1))
    stats = method_stats(served[0], "f")
    assert (stats["batches"] - before, stats["errors"]) == (2, 0)
    (line,) = lines()
    assert "is not padded" in line


def test_batches_without_padding_prove_nothing_about_it(local, save, lines):
    path = save(HIDE + "y = ReduceMean(h, second)", TOKENS, "float[n, 1, 4] y")
    served = pad(local, path)
    for seed in range(20):
        all_waiting(*served, [(random(9, 4, seed=seed + row),) for row in range(3)])
    assert lines() == []
    assert_each_gets_its_own(served, path, sentences((9, 10)))
    assert len(lines()) == 1


def test_more_padding_than_ever_before_is_compared(local, save, lines):
    # One token more changes this by less than rounding could.
    body = HIDE + "p = Add(h, limit)\n m = ReduceMean(p, second)\n y = Add(m, limit)"
    path = save(body, TOKENS, "float[n, 1, 4] y")
    served = pad(local, path, buckets=(4000,))
    for seed in range(9):
        all_waiting(*served, [(random(3999, 4, seed=seed + row) + 5,) for row in range(2)])
    assert lines() == []
    assert_each_gets_its_own(served, path, [(random(3000, 4) + 5,)])


def test_call_whose_mask_is_all_zeros_gets_its_own_and_does_not_end_the_padding(local, save, lines):
    path = save(ATTENTION + "y = Neg(a)", MASKED, "float[n, tokens, 4] y")
    served = pad(local, path)
    for seed in range(6):
        calls = sentences((9, 10, 11), seed, masked=True)
        calls[0][1][:] = seed < 4
        assert_each_gets_its_own(served, path, calls)
    assert (method_stats(served[0], "f")["batches"], lines()) == (6, [])


def test_lengths_that_agree_only_once_padded_fail_as_they_do_alone(local, save):
    path = save("y = Add(x, z)", "float[n, a] x, float[n, b] z", "float[n, a] y")
    _, client = pad(local, path, buckets=(8,))
    for length in (3, 4, 5):
        assert_close(client.f(*np.ones((2, length), np.float32)), np.full(length, 2, np.float32))
    with pytest.raises(ferry.Error, match="broadcast"):
        client.f(random(5), random(7))
    assert_close(client.f(np.float32([1]), np.float32([1, 2, 3])), np.float32([2, 3, 4]))


def test_fill_value_decides_whether_a_maximum_is_padded(local, save, lines):
    path = save("y = ReduceMax(x, second)", TOKENS, "float[n, 1, 4] y")
    served = pad(local, path, pad=-np.inf)
    assert_each_gets_its_own(served, path, [(-np.abs(x),) for (x,) in sentences((9, 10, 11))])
    assert (method_stats(served[0], "f")["batches"], lines()) == (1, [])


def test_fill_value_that_fails_the_model_fails_no_call(local, save, lines):
    path = save("y = Gather(w, x)", "int64[n, tokens] x", "float[n, tokens] y")
    served = pad(local, path, pad=9, buckets=(4,))
    assert_each_gets_its_own(served, path, [(np.arange(3),)])
    (line,) = lines()
    assert "a padded batch failed" in line


def test_bad_call_in_a_padded_batch_fails_alone(local, save, lines):
    path = save("y = Gather(w, x)", "int64[n, tokens] x", "float[n, tokens] y")
    server, client = pad(local, path)
    with server.paused("f"):
        good, bad = client.f.submit(np.zeros(9, int)), client.f.submit(np.arange(10))
    assert "out of data bounds" in str(bad.exception(PATIENCE))
    assert (good.result(PATIENCE).tolist(), lines()) == ([1] * 9, [])


@pytest.mark.parametrize(
    ("body", "compared"), [("y = Exp(x)", 2), (HIDE + "y = Exp(h)", 9)], ids=["shown", "hidden"]
)
def test_comparisons_of_padded_batches_die_away(local, save, lines, body, compared):
    engine = CountingEngine()
    path = save(body, TOKENS, "float[n, tokens, 4] y")
    with ferry.Session(ferry.Executor(engine)) as session:
        served = pad(local, path, session=session, warm_up=False)
        for seed in range(20):
            assert_each_gets_its_own(served, path, sentences((9, 10, 11), seed))
    assert (engine.runs.count(3), engine.runs.count(1), lines()) == (20, 3 * compared, [])


def test_unchecked_model_is_padded_as_it_is(local, save, lines):
    path = save("y = ReduceMean(x, second)", TOKENS, "float[n, ?, 4] y")
    calls = [(np.ones((length, 4), np.float32),) for length in (9, 10)]
    short, _ = all_waiting(*pad(local, path, check_rows=False), calls)
    assert_close(short, np.full((1, 4), 0.9, np.float32))
    assert lines() == []


def test_mistake_in_pad_is_refused_even_if_the_model_would_not_be_padded(local, save):
    path = save("y = ReduceMean(x, second)", TOKENS, "float[n, 1, 4] y")
    with pytest.raises(ValueError, match='"ids", which is no parameter'):
        pad(local, path, pad={"ids": 0})


@pytest.mark.parametrize(
    ("function", "is_padded"),
    [(lambda x: x * 2 + 1, True), (lambda x: x - x.mean(1, keepdims=True), False)],
)
def test_traced_computation_is_padded_if_it_may_be(local, session, lines, function, is_padded):
    computation = ferry.computation(ferry.Spec((None, None), "float32"))(function)
    served = local.serve(computation, 4, pad=0, max_wait=0)
    calls = [(random(length, seed=length),) for length in (9, 10)]
    for (call,), got in zip(calls, all_waiting(*served, calls), strict=True):
        assert_close(got, function(call[None])[0])
    assert (method_stats(served[0], "f")["batches"] == 1, lines() == []) == (is_padded, is_padded)
