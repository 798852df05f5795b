"""What a gradient tape follows, keeps and refuses."""

import math
import threading

import ml_dtypes
import numpy as np
import pytest
from remote import HOLD, add_one
from support import PATIENCE, assert_same, eventually
from workers import Ferryd, cluster_of, device_of

import tensorferry as ferry
from tensorferry import ops

NUMBER = ferry.Spec((), "float64")


@ferry.computation(NUMBER)
def double(x):
    return 2 * x


def values(nest):
    """Fetches a flat list of gradients."""
    return [None if each is None else each.numpy(PATIENCE).tolist() for each in nest]


def test_variable_is_watched_by_itself(session):
    w = ferry.Variable([[3.0]])
    with ferry.GradientTape() as tape:
        loss = w * w
    assert values([loss, tape.gradient(loss, w)]) == [[[9.0]], [[6.0]]]
    assert [each is w for each in tape.watched_variables()] == [True]


def test_only_what_is_watched_has_a_gradient():
    a, b, c, d = ferry.Variable(2.0), ferry.Variable(3.0), ops.asarray(4.0), ops.asarray(5.0)
    with ferry.GradientTape(watch_accessed_variables=False) as tape:
        tape.watch({"a": a, "rest": [c]})
        product = a * b * c * d
    assert values(tape.gradient(product, [a, b, c, d])) == [60.0, None, 30.0, None]


def test_gradients_come_in_the_structure_of_the_sources():
    a, unused = ferry.Variable(2.0), ferry.Variable([1.0, 1.0], dtype="float32")
    with ferry.GradientTape(persistent=True) as tape:
        middle = a * a
        target = middle * 5
    got = tape.gradient(target, {"a": [a, a], "rest": (middle, unused, target)})
    assert (list(got), type(got["a"]), type(got["rest"])) == (["a", "rest"], list, tuple)
    assert values([*got["a"], *got["rest"]]) == [20.0, 20.0, 5.0, None, 1.0]
    zeros = tape.gradient(target, unused, unconnected_gradients="zero")
    assert_same(zeros.numpy(), np.zeros(2, "float32"))


def test_sources_may_be_the_values_of_a_dict_or_an_iterator():
    model = {"a": ops.asarray(2.0), "b": ops.asarray(3.0)}
    with ferry.GradientTape(persistent=True) as tape:
        tape.watch(model.values())
        target = model["a"] * model["b"]
    assert values(tape.gradient(target, model.values())) == [3.0, 2.0]
    assert values(tape.gradient(target, reversed(model.values()))) == [2.0, 3.0]


def test_targets_are_summed_with_their_output_gradients():
    x = ferry.Variable([1.0, 2.0], dtype="float32")
    with ferry.GradientTape(persistent=True) as tape:
        y, z = x * x, x.sum()
    assert values([tape.gradient([y, z], x)]) == [[3.0, 5.0]]
    assert values([tape.gradient({"y": y, "z": z}, x, {"z": None, "y": [10, 0]})]) == [[21.0, 1.0]]
    for weights in [3, 4], np.array([3.0, 4.0]), [ops.asarray([3, 4])]:
        assert_same(tape.gradient(y, x, weights).numpy(), np.array([6, 16], "float32"))
    with pytest.raises(ferry.InvalidArgument, match="target's structure"):
        tape.gradient([y, z], x, [1.0])
    with pytest.raises(ferry.InvalidArgument, match="does not broadcast"):
        tape.gradient(y, x, [1, 2, 3]).get()


@pytest.mark.parametrize("dtype", ["float16", ml_dtypes.bfloat16, "float32"])
def test_gradient_has_the_dtype_of_its_source(dtype):
    w = ferry.Variable([1.0, 2.0], dtype=dtype)
    with ferry.GradientTape() as tape:
        loss = (w * 0.5).mean() + (np.ones((3, 2)) @ w).sum() + w.max()
    assert_same(tape.gradient(loss, w).numpy(), np.array([3.25, 4.25], dtype))


def test_ints_have_no_gradient():
    steps, w, unknown = ferry.Variable(3), ferry.Variable(2.5), ops.asarray(3)
    with ferry.GradientTape(persistent=True) as tape:
        tape.watch(unknown)
        loss = w * steps + w.astype("int32") * 1.0 + unknown * 2.0
        hidden = ops.full_like(unknown, w) * 2.0
    assert values(tape.gradient(loss, [w, steps])) == [3.0, None]
    for gradient in tape.gradient(loss, unknown), tape.gradient(hidden, w):
        with pytest.raises(ferry.Error, match="only floats have gradients, not int64"):
            gradient.get()


def test_gradient_uses_the_values_that_were_read(session):
    w, factor = ferry.Variable(3.0), np.array(2.0)
    with ferry.GradientTape() as tape:
        loss = w * w * factor
        w.assign(10.0)
        loss = loss + w * w
    w.assign(-1.0)
    factor[...] = 0
    assert values([tape.gradient(loss, w)]) == [12.0 + 20.0]


def test_tape_gives_gradients_once_and_then_frees_its_values(session):
    w = ferry.Variable(3.0)
    with ferry.GradientTape() as tape:
        loss = ops.exp(w * w - 9)
    gradient = tape.gradient(loss, w)
    assert values([gradient]) == [6.0]
    eventually(lambda: session.stats()["values"] == 3)
    with pytest.raises(ferry.FailedPrecondition, match="persistent=True"):
        tape.gradient(loss, w)
    tape.reset()
    with tape:
        loss = w * 2
    assert values([tape.gradient(loss, w)]) == [2.0]


def test_nothing_waits_for_a_value(site):
    engine = site.engine()
    with site.session(engine).as_default():
        w = ferry.Variable(np.ones((3, 2)))
        x = ops.full((4, 3), add_one(HOLD) / 778)
        engine.wait_for_entry()
        with ferry.GradientTape() as tape:
            tape.watch(x)
            loss = ops.slice(ops.concatenate([x @ w, x], 1), 1, None, axis=1).max(0).mean()
        gradients = tape.gradient(loss, [w, x])
        engine.open()
        assert values(gradients) == [[[0.0, 0.25]] * 3, [[0.125] * 3] * 4]


def test_nested_tapes_give_higher_derivatives():
    x = ferry.Variable(2.0)
    with ferry.GradientTape() as third:
        with ferry.GradientTape() as second:
            with ferry.GradientTape() as first:
                y = x**4
            dy = first.gradient(y, x)
        ddy = second.gradient(dy, x)
    assert values([dy, ddy, third.gradient(ddy, x)]) == [32.0, 48.0, 48.0]


def test_persistent_tape_records_its_own_gradient():
    x = ferry.Variable(2.0)
    with ferry.GradientTape(persistent=True) as tape:
        dy = tape.gradient(x**3, x)
    assert values([tape.gradient(dy, x)]) == [12.0]


def test_stop_recording_hides_a_block_from_that_tape_alone():
    x = ferry.Variable(3.0)
    with ferry.GradientTape() as outer, ferry.GradientTape() as inner:
        with inner.stop_recording():
            square = x * x
        y = square * x * ops.stop_gradient(x)
    assert values([inner.gradient(y, x), outer.gradient(y, x)]) == [27.0, 81.0]


def test_tape_records_only_its_thread_and_its_block():
    x, made = ferry.Variable(3.0), []
    tape = ferry.GradientTape(persistent=True)
    with pytest.raises(ZeroDivisionError), tape:
        thread = threading.Thread(target=lambda: made.append(x * 2))
        thread.start()
        thread.join()
        raise ZeroDivisionError
    assert tape.gradient([*made, x * 2], x) is None


def test_rows_and_copies_are_differentiated(site):
    w = ferry.Variable([[1.0, 2.0], [3.0, 4.0]])
    with ferry.GradientTape() as tape:
        loss = w[-1][0] * site.session().put(w * 2)[0]
    assert values([tape.gradient(loss, w)]) == [[[6.0, 6.0], [6.0, 0.0]]]


def test_gradient_ops_run_where_their_ops_ran():
    with (
        Ferryd() as first,
        Ferryd() as second,
        Ferryd() as idle,
        cluster_of({"work": ["local", first.address, second.address, idle.address]}) as cluster,
    ):
        a, b = ferry.Variable([[1.0, 2.0]]), ferry.Variable([[3.0], [4.0]])
        with ferry.GradientTape() as tape:
            with ferry.device("/task:1"):
                hidden = a * a
            with ferry.device("/task:2"):
                loss = hidden @ b
        with ferry.device("/task:3"):
            gradients = tape.gradient(loss, [a, b, hidden])
        assert values(gradients) == [[[6.0, 16.0]], [[1.0], [4.0]], [[3.0, 4.0]]]
        assert [each.device for each in gradients] == [device_of("work", n) for n in (1, 2, 2)]
        assert cluster.session("/task:3").stats()["executor"]["compiles"] == 0


def test_computation_takes_a_training_step(session):
    w = ferry.Variable(np.zeros((2, 1), "float32"))
    offset = ops.asarray(np.float32(1))

    @ferry.computation(ferry.Spec((None, 2), "float32"), ferry.Spec((None,), "float32"))
    def step(x, y):
        with ferry.GradientTape() as tape:
            tape.watch(offset)
            loss = (((x @ w)[:, 0] + offset - y) ** 2).mean()
        for_w, for_offset = tape.gradient(loss, [w, offset])
        w.apply_gradient(for_w, ferry.Sgd(lr=0.5))
        return for_offset

    x, y = np.eye(2, dtype="float32"), np.array([3, -1], "float32")
    assert step(x[:1], y[:1]).get() == -4
    for _ in range(30):
        step(x, y)
    np.testing.assert_allclose(w.numpy(), [[2], [-2]], atol=1e-5)


def test_what_has_no_derivative_is_refused(site):
    session = site.opener(ferry.Executor(), negate=lambda x: -x)()
    w, other = ferry.Variable(3.0, session=session), ferry.Variable(1.0, session=session)
    captures = ferry.computation(lambda: w * w)
    sent = session.put(captures)
    ways = [
        ("the call of 'double'", lambda: double(w)),
        ("the call of 'negate'", lambda: session.call("negate", x=w * 1)),
        ("the call of '<lambda>'", captures),
        ("the call of <tensorferry.Ref", lambda: session.call(sent)),
        ("the selection of 'w'", lambda: session.put({"w": w})["w"]),
        ("a container", lambda: next(iter(session.put([w, 1])))),
    ]
    for cause, way in ways:
        with ferry.GradientTape(persistent=True) as tape:
            opaque = way()
            loss, stopped = opaque * w * other, ops.stop_gradient(opaque) * w
        with pytest.raises(ferry.InvalidArgument, match=f"cannot differentiate through {cause}"):
            tape.gradient(loss, w)
        got = [
            tape.gradient(loss, other) / 3,
            tape.gradient(loss, opaque),
            tape.gradient(stopped, w),
        ]
        assert values(got) == [float(opaque), 3.0, float(opaque)]


def test_plain_call_is_refused_if_the_target_may_depend_on_it(local):
    _, client = local.serve()
    w = ferry.Variable(3.0)
    with ferry.GradientTape(persistent=True) as tape:
        before = w * client.f(ops.stop_gradient(w))
        after = w * (client.f.submit(before).result() + 1)
    assert values([tape.gradient(before, w)]) == [3.0]
    with pytest.raises(ferry.InvalidArgument, match="through the call of 'f'"):
        tape.gradient(after, w)


FETCHING = {
    "dot": lambda w: np.dot(w, w),
    "norm": np.linalg.norm,
    "concatenate": lambda w: np.concatenate([w, w]),
    "where": lambda w: np.where([True, False], w, 0),
    "einsum": lambda w: np.einsum("i,i", w, w),
    "clip": lambda w: np.clip(w, 0, 1),
    "var": np.var,
    "array method": lambda w: np.ones(2).dot(w),
    "list": lambda w: np.sum([w[0], w[1]]),
    "ufunc of a list": lambda w: np.exp([w]),
    "scalar type": lambda w: np.float32(w[0]),
    "math": lambda w: math.exp(w[0]),
}


@pytest.mark.parametrize("name", FETCHING)
def test_term_that_numpy_or_math_computed_is_refused(name):
    w, other = ferry.Variable([1.0, 2.0]), ferry.Variable(3.0)
    with ferry.GradientTape(persistent=True) as tape:
        loss = w.sum() * other
        term = np.sum(FETCHING[name](w))
        total = loss + term
    for target in total, ops.asarray(term):
        with pytest.raises(ferry.InvalidArgument, match=r"through (np\.asarray|float)\(<tensor"):
            tape.gradient(target, w)
    assert values([tape.gradient(loss, w), tape.gradient(total, other)]) == [[3.0, 3.0], 3.0]


def test_numpy_function_on_a_captured_ref_is_refused_in_a_computation():
    offset = ops.asarray([1.0, 2.0])

    def differentiate():
        with ferry.GradientTape() as tape:
            tape.watch(offset)
            loss = offset.sum() + np.dot(offset, offset)
        return tape.gradient(loss, offset)

    with pytest.raises(ferry.InvalidArgument, match=r"np\.dot"):
        ferry.computation(differentiate)


def test_every_ufunc_refuses_a_watched_value():
    w = ferry.Variable([1.0, 2.0])
    with ferry.GradientTape():
        for ufunc in {each for each in vars(np).values() if isinstance(each, np.ufunc)}:
            with pytest.raises(TypeError, match="does not support ufuncs"):
                ufunc(*[w] * ufunc.nin)


def test_value_that_was_fetched_on_purpose_or_has_no_slope_is_a_constant():
    w = ferry.Variable([1.0, 2.0])
    with ferry.GradientTape() as tape:
        with tape.stop_recording():
            hidden = np.dot(w, w)
        stopped = np.linalg.norm(ops.stop_gradient(w), 1)
        count = np.count_nonzero(w > 0) + int(w[0]) + bool(w[0]) + len(f"{w[0]:.0f}")
        loss = w.sum() * (hidden + stopped + count + w.numpy()[1])
    assert values([tape.gradient(loss, w)]) == [[15.0, 15.0]]


def test_calls_are_refused_in_a_computation_too(local):
    _, client = local.serve(signature=(NUMBER,), returns=NUMBER)
    w = ferry.Variable(3.0)
    captures = ferry.computation(NUMBER)(lambda x: x * w)

    def differentiate(x, call):
        with ferry.GradientTape() as tape:
            loss = call(x) * w
        return tape.gradient(loss, w)

    for call in lambda x: double(w), lambda x: client.f(w), captures:
        with pytest.raises(ferry.InvalidArgument, match="cannot differentiate through the call"):
            ferry.computation(NUMBER)(lambda x, call=call: differentiate(x, call))
    assert ferry.computation(NUMBER)(lambda x: differentiate(x, double))(4.0).get() == 8


def test_misuse_is_named():
    w = ferry.Variable(3.0)
    with ferry.GradientTape() as tape:
        loss = w * w
        with pytest.raises(ferry.FailedPrecondition, match="recording already"), tape:
            pass
        with pytest.raises(TypeError, match=r"watch: .* not ndarray; ops\.asarray"):
            tape.watch(np.ones(2))
    with pytest.raises(ferry.FailedPrecondition, match="not recording"), tape.stop_recording():
        pass
    with pytest.raises(TypeError, match=r"the target: .* not ndarray"):
        tape.gradient(loss.numpy(), w)
    with pytest.raises(TypeError, match=r"a source: .* not float"):
        tape.gradient(loss, [w, 3.0])
    with pytest.raises(ferry.InvalidArgument, match="nothing to differentiate"):
        tape.gradient(None, w)
    with pytest.raises(ferry.InvalidArgument, match='"none" or "zero"'):
        tape.gradient(loss, w, unconnected_gradients="ones")
    assert values([tape.gradient(loss, w)]) == [6.0]
