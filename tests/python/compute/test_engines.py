"""What every engine does, through the same C entry points that the executor uses."""

import threading
from concurrent.futures import ThreadPoolExecutor

import graphs
import numpy as np
import onnx
import pytest
from support import BRIEF, PATIENCE, assert_same

import tensorferry as ferry
from tensorferry import engines, ops
from tensorferry.engines import CancelToken
from tensorferry.engines._onnxruntime import native_engine


class Delegating(engines.OnnxRuntime):
    """A subclass is called through Python, as any engine that is written in it."""


ENGINES = {"onnxruntime": engines.OnnxRuntime, "python": Delegating, "iree": engines.Iree}


@pytest.fixture(scope="module", params=ENGINES)
def engine(request):
    return native_engine(ENGINES[request.param]())


@pytest.fixture(scope="module")
def add(engine):
    return engine.compile(graphs.ADD)


def run(model, *inputs):
    return model.run(inputs, CancelToken())


@pytest.mark.parametrize("length", [0, 1, 7, 100_000])
def test_one_program_runs_on_any_length(add, length):
    x = np.arange(length, dtype=np.float32)
    assert_same(run(add, x, x), (x + x,))


def test_several_outputs_of_several_dtypes_come_in_order(engine):
    model = engine.compile(
        graphs.build("""
        g (int32 k, double[2] x) => (bool[2] positive, int32 twice, double[2] same) {
            zero = Constant <value = double {0}> ()
            positive = Greater(x, zero)
            twice = Add(k, k)
            same = Identity(x)
        }""")
    )
    x = np.array([-1.5, 1 + 2.0**-40])
    assert_same(run(model, 21, x), (x > 0, np.int32(42), x))


def test_output_shares_no_memory_with_an_input_and_outlives_its_model(engine):
    model = engine.compile(graphs.build("g (float[n] x) => (float[n] x) {}"))
    x = np.ones(100_000, np.float32)
    (y,) = run(model, x)
    del model
    x[:] = 2
    assert_same(y, np.ones_like(x))


def test_threads_run_one_program_at_once(add):
    def work(number):
        x = np.full(1000, number, np.float32)
        return all(np.array_equal(run(add, x, x)[0], 2 * x) for _ in range(50))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(8)))


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ((np.ones(2, "f4"),), "takes a tuple of 2"),
        ((np.ones(2, "f4"), np.ones(2)), r'"y" must be float32\[n\], not float64\[2\]'),
        ((np.ones((1, 2), "f4"), np.ones(2, "f4")), r'"x" must be float32\[n\]'),
        ((np.ones(2, "f4"), "text"), '"y" must be float32'),
        ((np.ones(2, "f4"), np.ones(3, "f4")), "broadcast|Incompatible dimensions"),
    ],
)
def test_wrong_inputs_are_refused(add, inputs, message):
    with pytest.raises(ferry.InvalidArgument, match=message):
        run(add, *inputs)


@pytest.mark.parametrize(
    "data",
    [
        b"",
        b"not a model",
        graphs.ADD[:-9],
        graphs.ADD + graphs.ADD,
        graphs.build("g (float x) => (float y) { y = NoSuchOp(x) }"),
        graphs.build("g (float x) => (float y) { y = Neg(nowhere) }"),
        graphs.build("g (float x, int32 k) => (float y) { y = Add(x, k) }"),
    ],
    ids=["empty", "text", "cut", "two graphs", "unknown op", "unknown name", "mixed dtypes"],
)
def test_corrupt_graph_is_refused(engine, data):
    with pytest.raises(ferry.InvalidArgument):
        engine.compile(data)


@pytest.mark.parametrize("place", graphs.models_that_name(""))
def test_bytes_that_name_a_file_are_refused(engine, place, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "private").write_bytes(b"abcd")
    with pytest.raises(ferry.InvalidArgument, match="names external files"):
        engine.compile(graphs.models_that_name("private")[place])


@pytest.mark.parametrize("op", ["Add", "Div"])
def test_file_may_keep_its_weights_beside_it(engine, op, tmp_path):
    model = graphs.parse(f"g (int32[500] x) => (int32[500] y) {{ y = {op}(w, x) }}")
    weights = np.arange(500, dtype=np.int32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=True, location="weights")
    assert (tmp_path / "weights").stat().st_size == weights.nbytes
    outputs = run(engine.compile(str(tmp_path / "model.onnx")), np.full(500, 2, np.int32))
    assert_same(outputs, (weights + 2 if op == "Add" else weights // 2,))


@pytest.mark.parametrize("op", ["Add", "Div"])
@pytest.mark.parametrize("shared", [(), ("weights",), ("model.onnx", "weights")])
def test_file_may_be_in_hugging_faces_cache(engine, op, shared, tmp_path, monkeypatch):
    monkeypatch.chdir(graphs.cache_model(tmp_path, op, shared).parent)
    model = engine.compile("model.onnx")
    if shared == ("weights",):  # Each first run on IREE takes seconds.
        weights = np.arange(500, dtype=np.int32)
        outputs = run(model, np.full(500, 2, np.int32))
        assert_same(outputs, (weights + 2 if op == "Add" else weights // 2,))


@pytest.mark.parametrize("op", ["Add", "Div"])
def test_link_may_not_lead_a_model_to_any_other_file(engine, op, tmp_path):
    path = graphs.cache_model(tmp_path, op)
    link = path.with_name("weights")
    private = link.resolve().rename(tmp_path / "private")
    link.unlink()
    link.symlink_to(private)
    with pytest.raises(ferry.InvalidArgument, match="escapes"):
        engine.compile(str(path))


@pytest.mark.parametrize("op", ["Div", "Mod"])
@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_integer_division_that_would_trap_fails_its_run_alone(engine, op, dtype):
    model = engine.compile(graphs.binary(op, dtype))
    lowest = np.iinfo(dtype).min
    for x, y in [([1, 7], [1, 0]), ([1, lowest], [1, -1])]:
        with pytest.raises(ferry.InvalidArgument, match="integer division by zero"):
            run(model, np.array(x, dtype), np.array(y, dtype))
    x, y = np.array([lowest, 7, 8], dtype), np.array([1, -1, 3], dtype)
    assert_same(run(model, x, y), (x // y if op == "Div" else x % y,))


INDEXING = {
    "Gather": "y = Gather(x, i)",
    "GatherElements": "y = GatherElements(x, i)",
    "GatherND": "j = Unsqueeze(i, one) y = GatherND(x, j)",
    "ScatterElements": "all = ScatterElements(x, i, pair) y = Slice(all, one, three)",
    "ScatterND": "j = Unsqueeze(i, one) all = ScatterND(x, j, pair) y = Slice(all, one, three)",
    "branch": """y = If(c) <then_branch = a () => (float[2] p) { p = Gather(x, i) },
        else_branch = b () => (float[2] q) { q = Neg(pair) }>""",
    "loop": """y = Loop(once, c, pair) <body = b (int64 n, bool go, float[2] p)
        => (bool more, float[2] q) { more = Identity(go) q = Gather(x, i) }>""",
}


@pytest.mark.parametrize("place", INDEXING)
def test_index_out_of_bounds_fails_its_run_alone(engine, place):
    model = engine.compile(
        graphs.build(f"""g (float[3] x, int64[2] i, bool c) => (float[2] y)
        <int64 once = {{1}}, int64[1] one = {{1}}, int64[1] three = {{3}}, float[2] pair = {{6, 7}}>
        {{ {INDEXING[place]} }}""")
    )
    x = np.array([5, 6, 7], "f4")
    for index in 3, -4, 2**40:
        with pytest.raises(ferry.InvalidArgument, match=r"out of|invalid ind|Out of"):
            run(model, x, np.array([1, index]), np.array(True))
    assert_same(run(model, x, np.array([1, -1]), np.array(True)), (x[1:],))


def test_float_division_by_zero_is_infinite(engine):
    outputs = run(
        engine.compile(graphs.binary("Div", "float")), np.ones(1, "f4"), np.zeros(1, "f4")
    )
    assert_same(outputs, (np.array([np.inf], "f4"),))


def test_ops_see_nans(engine):
    @ferry.computation(ferry.Spec((3,), "float32"))
    def inspect(x):
        return ops.maximum(x, 2), ops.minimum(2, x), ops.isnan(x), ops.isfinite(x), x == x, x != x

    (step,) = inspect._value["steps"]
    x = np.array([1, np.nan, np.inf], "f4")
    expected = np.maximum(x, 2), np.minimum(2, x), np.isnan(x), np.isfinite(x), x == x, x != x
    for got, right in zip(run(engine.compile(step[1]), x), expected, strict=True):
        np.testing.assert_array_equal(got, right, strict=True)


def test_iree_refuses_an_unsigned_division_that_it_would_get_wrong():
    text = "g (uint64[1] x, uint64[1] y) => (int64[1] z) { q = Div(x, y) z = Cast <to = 7> (q) }"
    model = native_engine(engines.Iree()).compile(graphs.build(text))
    seven = np.array([7], "u8")
    assert_same(run(model, 3 * seven, seven), (np.array([3]),))
    with pytest.raises(ferry.InvalidArgument, match=r"uint64 of 2\*\*63 or more"):
        run(model, np.array([2**64 - 1], "u8"), seven)


def test_cancelled_run_does_not_start(add):
    cancel = CancelToken()
    cancel.request()
    with pytest.raises(ferry.Cancelled):
        add.run((np.ones(1, "f4"), np.ones(1, "f4")), cancel)


def test_endless_loop_stops_when_cancelled(engine, add):
    model = engine.compile(graphs.ENDLESS)
    cancel = CancelToken()
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(model.run, (np.ones(1, "f4"),), cancel)
        threading.Timer(BRIEF, cancel.request).start()
        assert_same(run(add, np.ones(1, "f4"), np.ones(1, "f4")), (np.full(1, 2, "f4"),))
        assert isinstance(running.exception(PATIENCE), ferry.Cancelled)


def test_huge_allocation_fails_its_run_alone(engine):
    model = engine.compile(graphs.ZEROS)
    with pytest.raises(ferry.ResourceExhausted):
        run(model, np.array([2**45]))
    assert_same(run(model, np.array([3])), (np.zeros(3, "f4"),))
