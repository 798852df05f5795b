"""What a loaded model takes and gives: defaults, hints, names, text, sequences, maps, optionals."""

import math

import graphs
import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper
from support import PATIENCE, assert_same, method_stats, results

import tensorferry as ferry
from tensorferry import Spec

ROWS = np.arange(6, dtype=np.float32).reshape(3, 2)
GAIN = "g (float[n, 2] x, float[1] gain = {2}) => (float[n, 2] y) { y = Mul(x, gain) }"
TWO = """g (float[n, 2] x, float[n, 2] mask) => (float[n, 2] sum, float[n, 2] product) {
    sum = Add(x, mask)
    product = Mul(x, mask) }"""


@pytest.fixture
def load(tmp_path):
    def load(model, outputs=None, **options):
        onnx.save(graphs.parse(model, **options) if isinstance(model, str) else model, path)
        return ferry.Computation.load(path, outputs)

    path = load.path = tmp_path / "model.onnx"
    return load


@pytest.fixture(params=["called", "served"])
def use(request, local):
    """Makes a function of a computation, which calls it here or through a server."""
    if request.param == "served":
        return lambda model: local.serve(model)[1].f
    return lambda model: lambda *args, **kwargs: model(*args, **kwargs).get(timeout=PATIENCE)


def in_one_burst(server, client, calls):
    """The results of calls, each (args, kwargs), that all wait before the first runs."""
    with server.paused("f"):
        futures = [client.f.submit(*args, **kwargs) for args, kwargs in calls]
        client.echo(0)
    return results(futures)


# Declarations.


def test_axes_have_the_graphs_names(load):
    model = load("""g (int64[batch, tokens] ids, int8[] any, float[?, 3] z)
        => (int64[batch, tokens] y) { y = Neg(ids) }""")
    named = Spec(("batch", "tokens"), "int64")
    assert model.parameters == ("ids", "any", "z")
    assert model.signature == (named, True, Spec((None, 3), "float32"))
    assert model.returns == named


def test_axes_of_one_name_may_differ_as_in_onnx_runtime(load, use):
    model = load("g (float[n] a, float[n] b) => (float[n] y) { y = Concat <axis = 0> (a, b) }")
    assert_same(use(model)(ROWS[0], ROWS[:, 0]), np.array([0, 1, 0, 2, 4], "f4"))


@pytest.mark.parametrize("declared", ["[1, 2]", "[n, k]", "[7, 2]"])
def test_declared_output_lengths_are_hints(load, use, declared):
    model = load(f"g (float[n, 2] x) => (float{declared} y) {{ y = Neg(x) }}")
    assert_same(use(model)(ROWS), -ROWS)


@pytest.mark.parametrize("collate", ["stack", "concat"])
def test_declared_output_lengths_are_hints_in_batches(load, local, collate):
    model = load("g (float[n, k] x) => (float[1, 1] y) { y = Neg(x) }")
    server, client = local.serve(model, batch_size=16, collate=collate)
    inputs = [(ROWS if collate == "concat" else ROWS[1]) + step for step in range(4)]
    assert_same(in_one_burst(server, client, [((x,), {}) for x in inputs]), [-x for x in inputs])
    assert method_stats(server, "f")["batches"] == 1


def test_output_without_a_declared_type_is_served(load, use):
    model = graphs.parse("g (float[n, 2] x) => (float[n, 2] y) { y = Neg(x) }")
    model.graph.output[0].ClearField("type")
    assert_same(use(load(model))(ROWS), -ROWS)


def test_input_of_unknown_rank_takes_numbers_and_lists(load, use):
    f = use(load("g (int32[] x) => (int32[] y) { y = Neg(x) }"))
    assert_same(f([[1, 2]]), np.array([[-1, -2]], "i4"))
    assert f(3) == -3
    with pytest.raises(ferry.InvalidArgument, match=r'input "x" must be int32\[\?\], not float32'):
        f(ROWS[0])


def test_call_that_lacks_an_input_is_told_the_names(load, use):
    f = use(load(TWO))
    for args, kwargs in [((ROWS,), {}), ((), {"mask": ROWS}), ((ROWS,), {"masks": ROWS})]:
        with pytest.raises(ferry.InvalidArgument, match=r'"?x"?, "?mask\b'):
            f(*args, **kwargs)


def test_call_that_lacks_an_input_of_unknown_rank_is_told_the_names(load, use):
    with pytest.raises(ferry.InvalidArgument, match=r'"?x"?, "?mask\b'):
        use(load(TWO.replace("[n, 2]", "[]")))(ROWS)


# Picking outputs.


def test_outputs_are_picked_by_name_in_the_order_given(load, use):
    assert_same(use(load(TWO, "product"))(ROWS, ROWS), ROWS * ROWS)
    assert_same(use(load(TWO, ["sum"]))(ROWS, ROWS), 2 * ROWS)
    both = load(TWO, iter(["product", "sum"]))
    assert list(both.returns) == ["product", "sum"]
    assert_same(use(both)(ROWS, ROWS), {"product": ROWS * ROWS, "sum": 2 * ROWS})


def test_output_that_is_not_picked_does_not_keep_calls_from_batching(load, local):
    text = """g (float[n, 2] x) => (float total, float[n, 2] y) {
        total = ReduceSum <keepdims = 0> (x)
        y = Neg(x) }"""
    server, client = local.serve(load(text, "y"), batch_size=8)
    assert_same(in_one_burst(server, client, [((x,), {}) for x in ROWS]), list(-ROWS))
    assert method_stats(server, "f")["batches"] == 1


@pytest.mark.parametrize(
    ("outputs", "cause"),
    [
        ("sums", 'no output "sums"; it has "sum", "product"'),
        (["sum", "sum"], '"sum" twice'),
        ([], "at least one"),
        ([0], "a name or a list of names, not the int 0"),
    ],
)
def test_wrong_outputs_are_refused(load, outputs, cause):
    with pytest.raises(ferry.InvalidArgument, match=cause):
        load(TWO, outputs)


# Defaults.


def test_input_with_a_default_may_be_given_or_left_out(load, use):
    model = load(GAIN)
    assert (model.parameters, model.defaults) == (("x",), {"gain": Spec((1,), "float32")})
    f = use(model)
    assert_same(f(ROWS, gain=[10]), 10 * ROWS)
    assert_same(f(ROWS), 2 * ROWS)
    assert_same(f(ROWS, np.array([3], "f4")), 3 * ROWS)
    assert_same(f(gain=None, x=ROWS), 2 * ROWS)
    with pytest.raises(ferry.InvalidArgument, match=r"gain.* must be float32\[1\]"):
        f(ROWS, gain=[1, 2])
    for args, kwargs in [((), {"gian": [1]}), (([1],), {"gain": [1]}), (([1], [1]), {})]:
        with pytest.raises(ferry.InvalidArgument, match=r'"?gain\b'):
            f(ROWS, *args, **kwargs)


def test_defaults_follow_the_other_inputs_wherever_the_graph_lists_them(load, use):
    f = use(
        load("""g (float a = {1}, float[n, 2] x, float b = {2}) => (float[n, 2] y) {
        scaled = Mul(x, a)
        y = Add(scaled, b) }""")
    )
    assert_same(f(ROWS), ROWS + 2)
    assert_same(f(ROWS, b=5), ROWS + 5)
    assert_same(f(ROWS, 3, 4), 3 * ROWS + 4)


def test_initializers_of_old_models_are_constants(load, use):
    model = load(GAIN, opset=8, ir_version=3)
    assert model.defaults == {}
    assert_same(use(model)(ROWS), 2 * ROWS)


def test_default_divisor_that_is_replaced_is_guarded(load, use):
    f = use(load("g (int32[1] x, int32[1] by = {2}) => (int32[1] y) { y = Div(x, by) }"))
    with pytest.raises(ferry.InvalidArgument, match="division by zero"):
        f(np.array([-(2**31)], "i4"), by=[-1])


def test_defaults_work_in_a_traced_function_and_in_any_session(load, session):
    model = load(GAIN)
    traced = ferry.computation(Spec((None, 2), "float32"))(lambda x: model(x) + model(x, gain=[10]))
    assert_same(traced(ROWS).get(), 12 * ROWS)
    assert_same(model(ROWS, gain=[10]).get(), 10 * ROWS)


@pytest.mark.parametrize("collate", ["stack", "concat"])
def test_batch_mates_keep_their_own_gains(load, local, collate):
    server, client = local.serve(load(GAIN), batch_size=32, collate=collate)
    x = ROWS if collate == "concat" else ROWS[1]
    gains = [10, None, 3, 10, None, 3, 10]
    calls = [((x + at,), {"gain": [gain]} if gain else {}) for at, gain in enumerate(gains)]
    expected = [(x + at) * (gain or 2) for at, gain in enumerate(gains)]
    for burst in range(1, 4):  # Also once no batch is compared any more.
        assert_same(in_one_burst(server, client, calls), expected)
        assert method_stats(server, "f")["batches"] == 3 * burst


def test_default_with_rows_takes_a_row_if_in_axes_names_it(load, local):
    model = graphs.parse("g (float[n, 2] x, float[1, 2] h = {0, 0}) => (float[n, 2] y) { }")
    model.graph.node.append(helper.make_node("Add", ["x", "h"], ["y"]))
    model.graph.input[1].type.tensor_type.shape.dim[0].dim_param = "n"
    server, client = local.serve(load(model), batch_size=8, in_axes={"h": 0})
    calls = [((x,), {"h": 10 * x}) for x in ROWS] + [((x,), {}) for x in ROWS]
    assert_same(in_one_burst(server, client, calls), [*(11 * ROWS), *ROWS])


@pytest.mark.parametrize(
    "options", [{"pad": 0}, {"pad": {"x": 0, "gain": None}, "in_axes": {"gain": None}}]
)
def test_default_is_not_padded_beside_inputs_that_are(load, local, options):
    model = load("g (float[n, t] x, float[1] gain = {2}) => (float[n, t] y) { y = Mul(x, gain) }")
    server, client = local.serve(model, batch_size=8, **options)
    rows = [np.arange(length, dtype="f4") for length in (2, 3)]
    calls = [((x,), keywords) for keywords in ({}, {"gain": [10]}) for x in rows]
    expected = [gain * x for gain in (2, 10) for x in rows]
    for burst in range(1, 4):
        assert_same(in_one_burst(server, client, calls), expected)
        assert method_stats(server, "f")["batches"] == 2 * burst


def test_options_that_miss_a_default_are_refused(load, local):
    server = local.server()
    with pytest.raises(ferry.InvalidArgument, match=r'"gian".* the method has "x", "gain"'):
        server.bind("f", load(GAIN), batch_size=8, in_axes={"gian": None})
    with pytest.raises(ferry.InvalidArgument, match="pad has nothing to fill"):
        server.bind("f", load(GAIN), batch_size=8, pad={"gain": 0})


@pytest.mark.parametrize("collate", ["stack", "concat"])
def test_default_that_makes_rows_mix_gives_each_caller_its_own_result(load, local, collate):
    text = "g (float[n, 2] x, int64 axis = {1}) => (float[n, 2] y) { y = CumSum(x, axis) }"
    server, client = local.serve(load(text), batch_size=4, collate=collate)
    x = ROWS if collate == "concat" else ROWS[1]
    for _ in range(4):
        got = in_one_burst(server, client, [((x,), {})] * 4)
        assert_same(got, [x.cumsum(-1)] * 4)
    expected = x.cumsum(0) if collate == "concat" else x
    assert_same(in_one_burst(server, client, [((x,), {"axis": 0})] * 4), [expected] * 4)


class Doubler(ferry.engines.Engine):
    def compile(self, graph):
        return graph.inputs

    def run(self, program, inputs, cancel):
        assert program == {"x": Spec((None, 2), "float32")}
        (x,) = inputs
        return [2 * x]


def test_engine_of_the_users_refuses_what_it_would_not_see(load):
    with ferry.Session(ferry.Executor(Doubler())) as session:
        assert_same(session.call(load(GAIN), ROWS).get(), 2 * ROWS)
        with pytest.raises(ferry.Error, match='cannot replace the default of the input "gain"'):
            session.call(load(GAIN), ROWS, gain=[10]).get()
        with pytest.raises(ferry.InvalidArgument, match='"s" is not declared as a tensor'):
            session.call(load(APPEND), [], ROWS[0]).get()


# Text, sequences, maps and optionals.

APPEND = """g (seq(float[k]) s, float[k] x) => (seq(float[k]) longer) {
    longer = SequenceInsert(s, x) }"""


def test_strings_keep_every_character(load, use):
    f = use(load("g (string[n] a) => (string[n] y) { y = StringConcat(a, a) }", opset=20))
    texts = ["", "naïve", "zero\0inside\0", "🚢" * 3000]
    for given in texts, np.array(texts, object), np.array(texts, np.dtypes.StringDType()):
        assert f(given).tolist() == [2 * text for text in texts]
    assert f([]).shape == (0,)


def test_string_output_that_is_not_utf8_fails_its_call(load, use):
    model = graphs.parse("g () => (string[1] y) { y = Identity(w) }")
    model.graph.initializer.add(
        name="w", data_type=TensorProto.STRING, dims=[1], string_data=[b"\xff"]
    )
    with pytest.raises(ferry.InvalidArgument, match="not UTF-8"):
        use(load(model))()


def test_sequences_are_lists(load, use):
    f = use(load(APPEND))
    large = np.arange(100_000, dtype="f4")
    assert_same(f([], ROWS[0]), [ROWS[0]])
    assert_same(f((large, [1, 2, 3]), ROWS[0]), [large, np.array([1, 2, 3], "f4"), ROWS[0]])
    with pytest.raises(ferry.InvalidArgument, match='"s" is a sequence, so it must be a list'):
        f(ROWS, ROWS[0])
    with pytest.raises(
        ferry.InvalidArgument, match=r'"s"\[1\] must be float32\[k\], not float32\[3'
    ):
        f([ROWS[0], ROWS], ROWS[0])


def test_sequence_as_long_as_the_batch_leaves_batching_on(load, local, caplog):
    model = load("g (float[n, 2] x) => (seq(float[n, 1]) y) { y = SplitToSequence <axis = 1> (x) }")
    server, client = local.serve(model, batch_size=2, max_wait=math.inf, retry_alone=False)
    for step in range(12):
        rows = ROWS[:2] + step
        got = in_one_burst(server, client, [((row,), {}) for row in rows])
        assert_same(got, [np.split(row, 2) for row in rows])
    assert method_stats(server, "f")["batch_size"]["mean"] == 2
    assert "one call at a time" not in caplog.text


def test_sequence_passes_through_a_traced_function(load):
    append = load(APPEND)
    twice = ferry.computation(Spec((2,), "float32"))(lambda x: append(append([x], -x), x + x))
    assert_same(twice(ROWS[1]).get(), [ROWS[1], -ROWS[1], 2 * ROWS[1]])


def test_optional_is_none_or_left_out(load, use):
    f = use(
        load("""g (optional(float[2]) x) => (bool has, optional(float[2]) same) {
        has = OptionalHasElement(x)
        same = Identity(x) }""")
    )
    assert_same(f(ROWS[1]), {"has": np.array(True), "same": ROWS[1]})
    for result in f(None), f():
        assert_same(result, {"has": np.array(False), "same": None})


@pytest.mark.parametrize(
    ("key", "vocabulary", "given"),
    [
        ("string", {"string_vocabulary": ["a", "é", "c"]}, {"c": 3, "é": 0.5, "other": 9}),
        ("int64", {"int64_vocabulary": [7, 1, -2]}, {-2: 3, 1: 0.5, 4: 9}),
    ],
)
def test_maps_are_dicts(load, use, key, vocabulary, given):
    model = graphs.parse(f"g (map({key}, float) x) => (float[1, 3] y) {{ }}")
    node = helper.make_node("DictVectorizer", ["x"], ["y"], domain="ai.onnx.ml", **vocabulary)
    model.graph.node.append(node)
    model.opset_import.add(domain="ai.onnx.ml", version=1)
    f = use(load(model))
    assert_same(f(given), np.array([[0, 0.5, 3]], "f4"))
    assert_same(f({}), np.zeros((1, 3), "f4"))
    with pytest.raises(ferry.InvalidArgument, match=r"must be a map with \w+ for keys"):
        f({"a": 1, 1: 1})
    with pytest.raises(ferry.InvalidArgument, match=r'"x"\[.*\] must be float32\[\]'):
        f(dict.fromkeys(given, "high"))


# scikit-learn's default export.


@pytest.fixture(scope="module", params=["str", "int"])
def classifier(request):
    import skl2onnx
    from sklearn.datasets import load_iris
    from sklearn.linear_model import LogisticRegression

    iris = load_iris()
    labels = iris.target_names[iris.target] if request.param == "str" else iris.target
    fitted = LogisticRegression(max_iter=500).fit(iris.data, labels)
    samples = iris.data[::7].astype(np.float32)
    exported = skl2onnx.to_onnx(fitted, samples[:1])
    direct = onnxruntime.InferenceSession(exported.SerializeToString())
    labels, probabilities = direct.run(None, {"X": samples})
    assert len(set(labels)) == 3
    return exported, samples, labels.tolist(), probabilities


def test_classifier_gives_labels_and_a_dict_of_probabilities(load, use, classifier):
    exported, samples, labels, probabilities = classifier
    result = use(load(exported))(samples)
    assert result["output_label"].tolist() == labels
    assert_same(result["output_probability"], probabilities)


@pytest.mark.parametrize("collate", ["stack", "concat"])
def test_classifier_is_batched(load, local, classifier, collate):
    exported, samples, labels, probabilities = classifier
    server, client = local.serve(load(exported), batch_size=len(samples), collate=collate)
    parts = list(samples) if collate == "stack" else np.array_split(samples, 5)
    for burst in range(1, 13):  # Also once no batch is compared any more.
        got = in_one_burst(server, client, [((part,), {}) for part in parts])
        assert method_stats(server, "f")["batches"] <= burst + 1  # The first call starts alone.
        assert np.hstack([each["output_label"] for each in got]).tolist() == labels
        rows = [each["output_probability"] for each in got]
        rows = rows if collate == "stack" else [row for part in rows for row in part]
        assert rows == [pytest.approx(row, rel=1e-4) for row in probabilities]
