"""Tracing a function into a computation, and loading one from an ONNX file."""

import collections
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import graphs
import numpy as np
import onnx
import pytest
from support import PATIENCE, assert_same

import tensorferry as ferry
from tensorferry import ops

INT = ferry.Spec((), "int32")
ROWS = ferry.Spec((None, 2), "float32")


def run(computation, *args, **kwargs):
    return computation(*args, **kwargs).get(timeout=PATIENCE)


def kinds(computation):
    return [step[0] for step in computation._value["steps"]]


@ferry.computation(INT)
def add_one(x):
    """Adds one."""
    return x + 1


def test_computation_describes_itself():
    assert (add_one.__name__, add_one.__doc__) == ("add_one", "Adds one.")
    assert (add_one.parameters, add_one.signature, add_one.returns) == (("x",), (INT,), INT)
    assert repr(add_one) == "<tensorferry.Computation add_one(int32[]) -> int32[]>"


def test_function_is_called_once_and_its_computation_many_times():
    seen = []

    @ferry.computation(ROWS)
    def doubled(x):
        seen.append((x.shape, x.dtype, x.ndim, repr(x)))
        return x * 2

    for rows in (0, 1, 5):
        assert_same(run(doubled, np.ones((rows, 2), "f")), np.full((rows, 2), 2, "f"))
    assert seen == [((None, 2), np.float32, 2, "<traced float32[?, 2]>")]


def test_function_of_no_arguments_takes_the_bare_decorator():
    assert_same(run(ferry.computation(lambda: ops.ones(2, "int8") + 1)), np.full(2, 2, "int8"))
    assert_same(run(ferry.computation()(lambda: 10)), np.int64(10))


@pytest.mark.parametrize("decorator", [ferry.computation, ferry.computation(INT)])
def test_argument_without_a_spec_is_a_value_error(decorator):
    with pytest.raises(ValueError, match=r"<lambda>\(x, y\) needs a spec for each argument"):
        decorator(lambda x, y: x + y)


def test_specs_are_checked():
    with pytest.raises(ValueError, match="got 2: too many"):
        ferry.computation(INT, INT)(lambda x: x)
    with pytest.raises(TypeError, match=r"specs\[0\]\['a'\] must be a Spec"):
        ferry.computation({"a": "int32"})


def test_arguments_come_by_position_or_keyword_and_defaults_stay():
    minus = ferry.computation(INT, INT)(lambda x, y, scale=10: (x - y) * scale)
    assert run(minus, 3, 1) == run(minus, 3, y=1) == run(minus, y=1, x=3) == 20
    for args, kwargs in [((1,), {}), ((1, 2, 3), {}), ((1,), {"x": 2}), ((1,), {"z": 2})]:
        with pytest.raises(ferry.InvalidArgument, match="takes 2 arguments: x, y"):
            minus(*args, **kwargs)


def test_nests_go_in_and_come_out():
    pair = collections.namedtuple("pair", "low high")

    @ferry.computation({"a": INT, 7: [INT, (INT, None)]}, str)
    def shuffled(nest, label):
        a = nest.pop("a")
        b, (c, _) = nest[7]
        return {"pair": pair(a, [a + b, a + b]), "is": c > a, "label": label, "rest": (None, b"x")}

    assert_same(
        run(shuffled, {7: [2, (3, None)], "a": 1}, "hello"),
        {
            "pair": (np.int32(1), [np.int32(3), np.int32(3)]),
            "is": np.True_,
            "label": "hello",
            "rest": (None, b"x"),
        },
    )
    assert shuffled.returns["label"] is shuffled.signature[1] is str


def test_function_without_a_result_gives_none_and_runs_no_op():
    @ferry.computation(INT)
    def nothing(x):
        x // 0

    assert nothing.returns is None
    assert run(nothing, 1) is None


def test_constants_are_copied_when_traced():
    torch = pytest.importorskip("torch")
    array, tensor = np.ones(2, "f"), torch.ones(2, requires_grad=True)
    computation = ferry.computation(ROWS)(lambda x: (tensor * x + array, array, tensor))
    array[:] = 5
    tensor.detach()[:] = 5
    ones = np.ones(2, "f")
    assert_same(run(computation, ones[None]), (2 * ones[None], ones, ones))


def test_result_that_is_no_value_is_a_type_error():
    with pytest.raises(TypeError, match="type set"):
        ferry.computation(INT)(lambda x: {x})


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda x: 1 if x.sum() > 0 else 2, TypeError, r"ops\.where"),
        (lambda x: float(x.sum()), TypeError, "no elements until"),
        (lambda x: np.asarray(x), TypeError, "ferry.ops"),
        (lambda x: np.exp(x), TypeError, "does not support ufuncs"),
        (lambda x: list(x), TypeError, r"float32\[\?, 2\] has no known length"),
        (lambda x: x + "1", TypeError, "unsupported operand"),
        (lambda x: ops.sum([x, x]), TypeError, r"ops\.stack"),
        (lambda x: ops.zeros(x.shape), TypeError, r"\*_like"),
        (lambda x: ops.sum(x, 0.5), TypeError, "axis must be made of ints"),
        (lambda x: ops.squeeze(x), ferry.InvalidArgument, "give an axis"),
        (lambda x: x[0, 0, 0], IndexError, "too many indices"),
        (lambda x: x[[0], [1]], IndexError, "take_along_axis"),
        (lambda x: x[:, 2], ferry.InvalidArgument, "index 2 is out of bounds"),
        (lambda x: x[x > 0], ferry.InvalidArgument, "indices must be ints, not bool"),
        (lambda x: add_one(x), ferry.InvalidArgument, r"args\[0\] must be int32\[\], not float32"),
        (lambda x: add_one(2**31), ferry.InvalidArgument, "does not fit in int32"),
        (lambda x: add_one([1]), ferry.InvalidArgument, r"not int32\[1\]"),
    ],
)
def test_mistake_is_raised_while_tracing_and_ends_the_trace(function, error, message):
    with pytest.raises(error, match=message):
        ferry.computation(ROWS)(function)
    assert ops.add(1, 2).get(timeout=PATIENCE) == 3


def test_traced_value_is_useless_outside_its_trace(local):
    escaped = []
    ferry.computation(INT)(lambda x: escaped.append(x))
    (x,) = escaped
    for use in (lambda: x + 1, lambda: add_one(x), lambda: ferry.computation(lambda: x)):
        with pytest.raises(ferry.FailedPrecondition, match="belongs to the trace of <lambda>"):
            use()
    with pytest.raises(TypeError, match=r"args\[0\]: a traced value"):
        local.start(local.server()).echo(x)


def test_computation_is_called_and_defined_inside_another():
    @ferry.computation(INT)
    def outer(x):
        twice = ferry.computation({"y": INT})(lambda nest: [nest["y"] * 2, 5])
        doubled, five = twice({"y": add_one(x=x)})
        return doubled + five + add_one(100)

    assert run(outer, 1) == 110


def test_threads_trace_apart_while_others_call_and_compute(local):
    client = local.start(local.server())
    inside = threading.Barrier(4, timeout=PATIENCE)

    def trace(step):
        @ferry.computation(INT)
        def stepped(x):
            for _ in range(2):
                inside.wait()
                x = x + ops.asarray(step, "int32")
            return x

        return stepped

    with ThreadPoolExecutor(3) as pool:
        traces = [pool.submit(trace, step) for step in (1, 10, 100)]
        inside.wait()
        assert client.echo(7) == 7
        assert ops.add(1, 2).get(timeout=PATIENCE) == 3
        inside.wait()
    assert [run(each.result(), 0) for each in traces] == [2, 20, 200]


@pytest.mark.parametrize("compare", [lambda x: x == "train", lambda x: x != b"train"])
def test_comparing_with_text_is_refused_rather_than_constant(compare):
    with pytest.raises(TypeError, match="only pass text on"):
        ferry.computation(str)(compare)
    with ferry.Session() as session, pytest.raises(TypeError, match=r"get\(\) first"):
        compare(session.put("train"))


def test_lists_of_numbers_are_tensors_inside_a_trace_as_outside():
    double = ferry.computation({"x": ROWS})(lambda given: given["x"] * 2)
    inside = ferry.computation(lambda: double({"x": [[1, 2]]}))
    assert_same(run(inside), run(double, {"x": [[1, 2]]}))


def test_pure_computation_pickles():
    copy = pickle.loads(pickle.dumps(add_one))
    assert (run(copy, 1), copy.__doc__, copy.signature) == (2, "Adds one.", (INT,))


@pytest.mark.parametrize("fetch", [ferry.Variable.numpy, float, np.asarray, lambda v: np.dot(v, 2)])
def test_variable_cannot_be_frozen_into_a_computation(fetch):
    with ferry.Session():
        rate = ferry.Variable(0.5)
        with pytest.raises(TypeError, match="would stay at its present value"):
            ferry.computation(lambda: fetch(rate))
        assert fetch(rate) > 0


def test_variable_is_indexed_as_what_it_reads():
    with ferry.Session():
        table = ferry.Variable([[1, 2], [3, 4]])
        look_up = ferry.computation(INT)(lambda row: table[row])
        table.assign_add(10)
        assert_same(run(look_up, 1), np.array([13, 14]))
        assert_same(table[-1].get(PATIENCE), np.array([13, 14]))
        with pytest.raises(TypeError, match="not iterable"):
            iter(table)


def test_variables_and_queues_are_used_in_program_order():
    with ferry.Session() as session:
        total, log = ferry.Variable(np.int32(1)), ferry.FifoQueue(8)
        offset = session.put(np.int32(100))

        @ferry.computation(INT)
        def step(x):
            before = total.read()
            total.assign_add(x * 2)
            log.enqueue({"after": total + offset})
            return before * total

        assert [run(step, 1), run(step, 2)] == [3, 21]
        assert [log.dequeue(timeout=PATIENCE)["after"] for _ in range(2)] == [103, 107]
        with pytest.raises(TypeError, match="cannot pickle step"):
            pickle.dumps(step)


def test_computation_runs_in_the_one_session_of_what_it_captured():
    with ferry.Session():
        here = ferry.Variable(np.int32(4))
        inner = ferry.computation(lambda: here + 1)
        with ferry.Session():
            there = ferry.Variable(np.int32(5))
            assert run(ferry.computation(lambda: inner() * 2)) == 10
            with pytest.raises(ferry.InvalidArgument, match="two sessions"):
                ferry.computation(lambda: inner() + there)


def test_clients_call_is_made_by_each_run(local):
    seen = []
    server = local.server()
    server.bind("minus", lambda a, b: {"c": a - b}, signature=(INT, INT), returns={"c": INT})
    server.bind("log", lambda text, x: seen.append((text, int(x))))
    client = local.start(server)

    @ferry.computation(INT)
    def remote(x):
        client.call("log", ("got", x))
        return client.minus(x * 2, b=1)["c"] + 100

    assert seen == []
    assert [run(remote, 5), run(remote, 6)] == [109, 111]
    assert seen == [("got", 5), ("got", 6)]


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda client, x: client.echo(x) + 1, ferry.InvalidArgument, "returns="),
        (lambda client, x: client.echo(x), ferry.InvalidArgument, "returns="),
        (lambda client, x: client.f.submit(x), ferry.InvalidArgument, "no submit"),
        (lambda client, x: client.f(x, timeout=1), ferry.InvalidArgument, "timeout"),
        (lambda client, x: client.f(other=x), ferry.InvalidArgument, "keywords"),
        (lambda client, x: client.f(x / 2), ferry.InvalidArgument, r"f: args\[0\] must be int32"),
        (lambda client, x: client.g(x), ferry.NotFound, "no method 'g'"),
    ],
)
def test_call_that_cannot_be_a_step_is_refused(local, function, error, message):
    _, client = local.serve(signature=(INT,), returns=INT)
    with pytest.raises(error, match=message):
        ferry.computation(INT)(lambda x: function(client, x))


def test_mlp_learns_with_a_written_out_gradient():
    random = np.random.default_rng(0)
    points = random.normal(size=(256, 2)).astype("f")
    labels = (points[:, 0] * points[:, 1] > 0).astype("int64")
    with ferry.Session():
        shapes = [(2, 16), (16,), (16, 2), (2,)]
        weights = [ferry.Variable(random.normal(0, 0.5, shape).astype("f")) for shape in shapes]

        def forward(x, w1, b1, w2, b2):
            hidden = ops.relu(x @ w1 + b1)
            return hidden, hidden @ w2 + b2

        @ferry.computation(ROWS, ferry.Spec((None,), "int64"))
        def train(x, y):
            w1, b1, w2, b2 = (weight.read() for weight in weights)
            hidden, logits = forward(x, w1, b1, w2, b2)
            loss = -ops.take_along_axis(ops.log_softmax(logits), y[:, None]).mean()
            d_logits = ops.add_along_axis(ops.softmax(logits), y[:, None], -1)
            d_logits = d_logits / ops.size(y).astype("float32")
            d_hidden = ops.where(hidden > 0, d_logits @ w2.T, 0)
            gradients = x.T @ d_hidden, d_hidden.sum(0), hidden.T @ d_logits, d_logits.sum(0)
            for weight, gradient in zip(weights, gradients, strict=True):
                weight.assign_add(-0.5 * gradient)
            return loss

        assert kinds(train) == [*["read"] * 4, "graph", *["assign_add"] * 4]
        losses = [train(points, labels) for _ in range(300)]
        assert losses[-1].get(timeout=PATIENCE) < losses[0].get(timeout=PATIENCE) / 5
        _, logits = forward(points, *weights)
        assert (logits.argmax(1) == labels).mean().get(timeout=PATIENCE) > 0.95


def save(path, text):
    path.write_bytes(graphs.build(text))
    return path


def test_loaded_model_takes_inputs_by_name_and_names_its_outputs(tmp_path):
    text = "g (float[n, 2] a, float[n, 2] b) => (float[n, 2] c, float[n, 2] d) {\n"
    path = save(tmp_path / "two.onnx", text + "c = Add(a, b)\nd = Sub(a, b) }")
    model = ferry.Computation.load(path)
    rows = ferry.Spec(("n", 2), "float32")
    assert (model.parameters, model.signature) == (("a", "b"), (rows, rows))
    assert model.returns == {"c": rows, "d": rows}
    x = np.ones((3, 2), "f")
    assert_same(run(model, b=x, a=3 * x), {"c": 4 * x, "d": 2 * x})
    assert_same(run(ferry.computation(ROWS)(lambda x: model(x, x * 2)["d"] + 5), x), 4 * x)


def test_loaded_model_outlives_its_file(tmp_path):
    path = save(tmp_path / "m.onnx", "g (float[n] x) => (float[n] y) { y = Neg(x) }")
    replaced, removed = ferry.Computation.load(path), ferry.Computation.load(str(path))
    x = np.full(2, 4, "f")
    save(path, "g (float[n] x) => (float[n] y) { y = Sqrt(x) }")
    assert_same(run(replaced, x), -x)
    path.unlink()
    assert_same(run(pickle.loads(pickle.dumps(removed)), x), -x)


def test_model_in_a_session_outlives_its_file(tmp_path):
    path = save(tmp_path / "m.onnx", "g (float[n] x) => (float[n] y) { y = Neg(x) }")
    x = np.full(2, 4, "f")
    with ferry.Session(timeout=PATIENCE) as session:
        model, queue = ferry.Computation.load(path), ferry.FifoQueue(1)
        put = session.put(model)
        waiting = model(ferry.computation(lambda: queue.dequeue(spec=model.signature[0]))())
        save(path, "g (float[n] x) => (float[n] y) { y = Sqrt(x) }")
        assert_same(session.call(put, x).get(), -x)
        path.unlink()
        queue.enqueue(x)
        assert_same(waiting.get(), -x)


def test_loaded_model_finds_its_external_data(tmp_path, monkeypatch):
    weights = np.arange(600, dtype="f").reshape(2, 300)
    monkeypatch.chdir(tmp_path)
    onnx.save(graphs.linear(weights), "m.onnx", save_as_external_data=True)
    assert (tmp_path / "m.onnx").stat().st_size < weights.nbytes
    model = ferry.Computation.load("m.onnx")
    monkeypatch.chdir("/")
    assert_same(run(model, np.eye(2, dtype="f")), weights)


def test_file_that_is_no_model_is_named(tmp_path):
    with pytest.raises(ferry.NotFound, match=r"none\.onnx"):
        ferry.Computation.load(tmp_path / "none.onnx")
    (tmp_path / "text.onnx").write_text("version https://git-lfs.github.com/spec/v1")
    with pytest.raises(ferry.InvalidArgument, match=r"text\.onnx"):
        ferry.Computation.load(tmp_path / "text.onnx")


@pytest.mark.parametrize("kind", [ferry.Computation, ferry.ops.Traced])
def test_constructor_points_to_the_decorator(kind):
    with pytest.raises(TypeError, match=r"ferry\.computation"):
        kind(lambda: 1)


@pytest.mark.parametrize("load", [ferry.load, ferry.Computation.load])
def test_unreadable_model_fails_as_any_file_does(load, tmp_path):
    with pytest.raises(FileNotFoundError, match="absent") as missing:
        load(tmp_path / "absent")
    assert isinstance(missing.value, ferry.NotFound)
    with pytest.raises(ferry.InvalidArgument, match=tmp_path.name):
        load(tmp_path)
