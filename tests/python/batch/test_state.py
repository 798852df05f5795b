"""A method's state as its handler sees it: its place, its rows and axes, and its checks."""

import concurrent.futures
import multiprocessing

import numpy as np
import onnx.helper
import pytest
import torch
from support import PATIENCE, assert_same, method_stats, results

import tensorferry as ferry


def add(x, state):
    return state + x, state + x


@pytest.mark.parametrize("batch_size", [None, 4])
@pytest.mark.parametrize(
    "handler",
    [
        lambda state, x: add(x, state),
        lambda x, memory: add(x, memory),
        lambda x, /, memory=None: add(x, memory),
        lambda x, memory, /: add(x, memory),
        lambda x, *, state: add(x, state),
        lambda x, gain=1, state=None: add(gain * x, state),
        lambda x, state, gain=1: add(gain * x, state),
        lambda *args: add(*args),
    ],
)
@pytest.mark.parametrize("signature", [None, (ferry.Spec((), "int64"),)])
def test_state_finds_its_parameter(local, handler, batch_size, signature):
    _, client = local.serve(handler, batch_size, state=10, signature=signature)
    sequence = client.f.open()
    assert [sequence(1), sequence(2)] == [11, 13]


@pytest.mark.parametrize("is_keyword", [False, True])
def test_context_has_the_arguments_as_they_were_sent(local, is_keyword):
    seen = []

    def note(x, state):
        seen.extend((call.specs, call.keyword_specs) for call in ferry.context().calls)
        return x, state

    handler = (lambda x, *, state: note(x, state)) if is_keyword else note
    _, client = local.serve(handler, 2, state=np.zeros(3))
    client.f.open()(np.ones(2))
    assert seen == [((ferry.Spec((2,), "float64"),), {})]


def test_caller_cannot_give_the_state(local):
    _, client = local.serve(lambda x, state, gain=1: add(x * gain, state), 4, state=0)
    sequence = client.f.open()
    with pytest.raises(ferry.InvalidArgument, match="sequence's state"):
        sequence(1, state=5)
    assert [sequence(1, gain=3), sequence(1, 2)] == [3, 5]


@pytest.mark.parametrize("axis", [0, 1, -1])
@pytest.mark.parametrize("batch_size", [2, 16])
def test_rows_are_reset_on_their_axis(local, axis, batch_size):
    initial = np.arange(6.0).reshape(2, 3)

    def step(x, state):
        rows = np.moveaxis(state["h"], axis, 0) + x[:, None, None]
        return (rows, state["n"]), {"n": state["n"] + 1, "h": np.moveaxis(rows, 0, axis)}

    state, in_axes = {"h": initial, "n": 0}, {"state": {"h": axis}}
    _, client = local.serve(step, batch_size, collate="concat", state=state, in_axes=in_axes)
    sequence = client.f.open()
    x = np.array([10.0, 20.0, 30.0])
    counts = np.zeros(3, np.int64)
    flags = np.array([True, False, True])
    for rows in (None, flags, [1], flags.astype(np.float32), flags[:, None], [], 2, [False] * 3):
        if rows is not None:
            sequence.reset(rows=rows)
            is_mask = np.size(rows) == 3
            counts[np.ravel(rows).astype(bool) if is_mask else np.array(rows, int)] = 0
        expected = initial + ((counts + 1) * x)[:, None, None], counts.copy()
        assert_same(sequence(x), expected)
        counts += 1


def test_indices_may_name_every_row_unless_they_could_be_flags(local):
    _, client = local.serve(add, 8, collate="concat", state=0.0)
    three, two = client.f.open(), client.f.open()
    for sequence, rows in ((three, 3), (two, 2)):
        sequence(np.ones(rows))
        sequence.reset(rows=np.flatnonzero([True] * rows))
    assert three(np.ones(3)).tolist() == [1, 1, 1]
    with pytest.raises(ferry.InvalidArgument, match="as bools"):
        two(np.ones(2))


@pytest.mark.parametrize("options", [{}, {"in_axes": {"state": -1}, "out_axes": (0, -1)}])
def test_list_in_a_state_is_not_taken_for_rows(local, options):
    def step(x, state):
        first, second = state["layers"]
        return second, {"layers": [first + x, second + first]}

    _, client = local.serve(step, 2, state={"layers": [1, 2]}, max_wait=np.inf, **options)
    one, other = client.f.open(), client.f.open()
    got = [results([one.submit(10), other.submit(20)]) for _ in range(3)]
    assert got == [[2, 2], [3, 3], [14, 24]]


def test_exception_in_place_of_a_new_state_fails_its_call(local):
    def step(xs, state):
        return xs, [KeyError() if x else old for x, old in zip(xs, state, strict=True)]

    _, client = local.serve(step, 2, collate="list", state=list, max_wait=np.inf)
    good, bad = client.f.open().submit(0), client.f.open().submit(1)
    assert (good.result(), bad.exception().type_name) == (0, "KeyError")


def test_rows_stay_those_of_the_first_call(local):
    _, client = local.serve(add, 8, collate="concat", state=0.0)
    sequence = client.f.open()
    sequence(np.ones(3))
    sequence.reset(rows=[0])
    with pytest.raises(ferry.InvalidArgument, match=r"has 2 rows.*the 3 of its first"):
        sequence(np.ones(2))
    sequence.reset(rows=[1])
    assert sequence(np.ones(3)).tolist() == [1, 1, 2]
    for rows, message in (([True], r"has 3 rows"), ([3], "row 3"), ([0, 1, 0], "as bools")):
        sequence.reset(rows=rows)
        with pytest.raises(ferry.InvalidArgument, match=message):
            sequence(np.ones(3))
        sequence.reset()
        assert sequence(np.ones(3)).tolist() == [1, 1, 1]
    for rows in ("all", [0.5], [-1], [True, 1], np.ones((3, 2), bool), {}):
        with pytest.raises(ferry.InvalidArgument, match="rows"):
            sequence.reset(rows=rows)
    with pytest.raises(ferry.InvalidArgument, match="needs a tensor"):
        sequence(1.0)
    sequence.reset()
    assert sequence(np.ones(5)).tolist() == [1] * 5


@pytest.mark.parametrize("collate", ["stack", "concat", None])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda h: {"h": (h, h[..., :2])}, r'new_state\["h"\]\[1\] is float32\[(1, )?2\]'),
        (lambda h: {"h": (h.astype("f8"), h)}, r'new_state\["h"\]\[0\] is float64'),
        (lambda h: {"c": (h, h)}, "new_state is a map"),
        (lambda h: {"h": h}, r'new_state\["h"\] is float32'),
    ],
)
def test_new_state_of_another_form_fails_with_its_path(local, collate, change, message):
    options = {"batch_size": 4, "collate": collate} if collate else {}
    initial = {"h": (np.zeros(3, np.float32),) * 2}
    _, client = local.serve(lambda x, state: (x, change(state["h"][0])), state=initial, **options)
    with pytest.raises(ferry.InvalidArgument, match=message) as caught:
        client.f.open()(np.ones(1))
    assert caught.value.may_have_run


@pytest.mark.parametrize("options", [{}, {"batch_size": 4}, {"batch_size": 4, "collate": "list"}])
def test_handler_must_return_its_state(local, options):
    _, client = local.serve(lambda x, state: x, state=np.zeros(2), **options)
    with pytest.raises(ferry.InvalidArgument, match=r"\(result, new_state\)"):
        client.f.open()(np.ones(2))


def test_state_survives_reused_buffers_and_retries(local):
    buffer = np.zeros((4, 4096))
    initial = np.zeros(4096)

    def step(x, state):
        state += x[:, None]
        if (x < 0).any():
            raise ValueError("negative")
        buffer[: len(x)] = state
        return state[:, 0].copy(), buffer[: len(x)]

    server, client = local.serve(step, 4, state=initial, retry_alone=True)
    initial[:] = 99
    sequences = [client.f.open() for _ in range(4)]
    assert [one(float(n)) for n, one in enumerate(sequences)] == [0, 1, 2, 3]
    with server.paused("f"):
        futures = [one.submit(x) for one, x in zip(sequences, (1.0, -1.0, 1.0, 1.0), strict=True)]
        client.echo(0)
    assert futures.pop(1).exception().type_name == "ValueError"
    assert results(futures) == [1, 3, 4]
    assert [sequences[3](1.0), client.f.open()(1.0)] == [5, 1]


def test_padding_and_repeated_rows_leave_the_state_alone(local):
    def step(tokens, state):
        assert state.shape[1:] == (3,)
        return tokens + state[:, :1], state + tokens.sum(1, keepdims=True)

    options = {"pad": 0, "buckets": [8], "allowed_batch_sizes": [4], "max_wait": 0.05}
    returns = ferry.Spec(("tokens",), "int64")
    _, client = local.serve(step, 4, state=np.zeros(3, np.int64), returns=returns, **options)
    short, long = client.f.open(), client.f.open()
    for before in (0, 1):
        got = results([short.submit(np.ones(2, np.int64)), long.submit(np.ones(5, np.int64))])
        assert [one.tolist() for one in got] == [[1 + 2 * before] * 2, [1 + 5 * before] * 5]


@pytest.mark.parametrize("options", [{}, {"batch_size": 2}])
def test_returns_describes_the_result_alone(local, options):
    returns = ferry.Spec((2,), "float64")
    _, client = local.serve(lambda x, state: (x, state), state=0, returns=returns, **options)
    assert client.methods()["f"]["returns"] == returns
    assert client.f.open()(np.ones(2)).tolist() == [1, 1]
    with pytest.raises(ferry.InvalidArgument, match=r"float64\[3\]"):
        client.f.open()(np.ones(3))


@pytest.mark.parametrize("signature", [None, (ferry.Spec((), "float64"),)])
def test_queue_gets_the_state_as_its_last_input(local, signature):
    options = {"state": np.zeros(3), "in_axes": {"state": 1}, "signature": signature}
    _, client, queue = local.serve_queue(2, **options)
    sequences = [client.f.open(), client.f.open()]
    for total in (1, 2):
        futures = [one.submit(x) for one, x in zip(sequences, (1.0, 10.0), strict=True)]
        with queue.get(timeout=PATIENCE, max_wait=PATIENCE) as batch:
            x, state = batch.inputs
            assert state.shape == (3, 2)
            batch.reply((state[0] + x, state + x))
        assert results(futures) == [total, 10 * total]


def test_list_state_that_is_no_function_is_copied_for_each_sequence(local):
    def remember(items, state):
        return [
            ([*seen, item], seen.append(item) or seen)
            for item, seen in zip(items, state, strict=True)
        ]

    _, client = local.serve(remember, 2, collate="list", state=[0])
    one, other = client.f.open(), client.f.open()
    assert [one(1), other(2), one(3)] == [[0, 1], [0, 2], [0, 1, 3]]


@pytest.mark.parametrize(
    ("handler", "options", "message"),
    [
        (add, {"state": list}, "function only"),
        (add, {"state": "text"}, "tensors and numbers"),
        (add, {"state": {"h_in": "h_out"}}, "only for a model"),
        (add, {"state": 0, "in_axes": {"state": None}}, "cannot be None"),
        (add, {"state": np.zeros(2), "in_axes": {"state": 2}}, "out of range"),
        (add, {"state": np.zeros(2), "out_axes": (0, 1)}, "result, new_state"),
        (add, {"state": 0, "max_sequences": 0}, "max_sequences"),
        (add, {"state": list, "collate": "list", "retry_alone": True}, "retry_alone"),
        (lambda: 0, {"state": 0}, "needs a parameter"),
    ],
)
def test_bind_names_what_cannot_work(local, handler, options, message):
    with pytest.raises(ferry.InvalidArgument, match=message):
        local.server().bind("f", handler, 4, **options)


# A torch LSTM, and its export.

FEATURES, UNITS, LAYERS, STEPS = 5, 16, 2, 25
FEEDBACK = {"h_in": "h_out", "c_in": "c_out"}


class Policy(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.lstm = torch.nn.LSTM(FEATURES, UNITS, LAYERS)
        self.head = torch.nn.Linear(UNITS, 3)

    def forward(self, obs, state):
        output, state = self.lstm(obs[None], state)
        return self.head(output[0]), state


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "policy.onnx"
    state = torch.zeros(LAYERS, 2, UNITS), torch.zeros(LAYERS, 2, UNITS)
    axes = {name: {1: "batch"} for name in (*FEEDBACK, *FEEDBACK.values())}
    with pytest.warns(Warning):  # The exporter has several of its own.
        torch.onnx.export(
            Policy().eval(),
            (torch.zeros(2, FEATURES), state),
            path,
            input_names=["obs", *FEEDBACK],
            output_names=["action", *FEEDBACK.values()],
            dynamic_axes={"obs": {0: "batch"}, "action": {0: "batch"}, **axes},
            dynamo=False,
        )
    return path


def episodes(seed):
    """Each step's observations, and which environments end with it."""
    random = np.random.default_rng(seed)
    envs = 1 + seed % 4
    return random.normal(size=(STEPS, envs, FEATURES)).astype("f4"), random.random(
        (STEPS, envs)
    ) < 0.2


def run_alone(seed):
    policy = Policy()
    observations, dones = episodes(seed)
    state = (torch.zeros(LAYERS, dones.shape[1], UNITS),) * 2
    actions = []
    with torch.no_grad():
        for obs, done in zip(observations, dones, strict=True):
            action, state = policy(torch.from_numpy(obs), state)
            state = tuple(part * torch.from_numpy(~done)[:, None] for part in state)
            actions.append(action.numpy())
    return actions


def play(address, name, seed):
    actions = []
    with ferry.Client(address, timeout=PATIENCE) as client, client[name].open() as act:
        for obs, done in zip(*episodes(seed), strict=True):
            actions.append(act(obs))
            act.reset(rows=done)
    return actions


def check_actors(address, name, count=16):
    context = multiprocessing.get_context("fork")
    with concurrent.futures.ProcessPoolExecutor(count, context) as pool:
        played = list(pool.map(play, [address] * count, [name] * count, range(count)))
    for seed, actions in enumerate(played):
        np.testing.assert_allclose(actions, run_alone(seed), atol=1e-5)


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("kind", ["torch", "onnx", "unbatched onnx"])
def test_actors_get_what_the_lstm_gives_alone(local, exported, kind):
    options = {"batch_size": 7, "collate": "concat", "max_wait": 0.002}
    if kind == "torch":
        initial = (torch.zeros(LAYERS, UNITS),) * 2
        server, _ = local.serve(Policy().eval(), state=initial, in_axes={"state": 1}, **options)
    else:
        options = options if kind == "onnx" else {}
        server, _ = local.serve(ferry.Computation.load(exported), state=FEEDBACK, **options)
    check_actors(server.address, "f")
    stats = method_stats(server, "f")
    assert kind == "unbatched onnx" or stats["batch_size"]["max"] > 4


def test_stacked_model_hides_its_state_from_callers(local, exported):
    _, client = local.serve(ferry.Computation.load(exported), 4, state=FEEDBACK)
    described = client.methods()["f"]
    assert described["parameters"] == ("obs",)
    assert described["signature"] == (ferry.Spec((FEATURES,), "float32"),)
    assert described["returns"] == ferry.Spec((3,), "float32")
    act = client.f.open()
    for obs, done, expected in zip(*episodes(0), run_alone(0), strict=True):
        np.testing.assert_allclose(act(obs=obs[0]), expected[0], atol=1e-5)
        act.reset(rows=done[0])


@pytest.mark.parametrize(
    ("state", "message"),
    [({"h": "h_out"}, '"h".*inputs'), ({"h_in": "h"}, 'output "h"'), ({"h_in": "action"}, None)],
)
def test_feedback_names_an_input_and_its_output(local, exported, state, message):
    model = ferry.Computation.load(exported)
    with pytest.raises(ferry.InvalidArgument, match=message):
        local.serve(model, 4, state={**state, "c_in": "c_out"})[1].f.open()(np.ones(FEATURES, "f4"))


def test_model_that_mixes_rows_keeps_each_state_its_own(local, tmp_path):
    def port(name):
        return onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["batch", 2])

    nodes = [
        onnx.helper.make_node("Softmax", ["x"], ["y"], axis=0),
        onnx.helper.make_node("Add", ["h", "y"], ["next"]),
        onnx.helper.make_node("Identity", ["next"], ["total"]),
    ]
    graph = onnx.helper.make_graph(
        nodes, "g", [port("x"), port("h")], [port("total"), port("next")]
    )
    opsets = [onnx.helper.make_opsetid("", 17)]
    onnx.save(
        onnx.helper.make_model(graph, opset_imports=opsets, ir_version=9), tmp_path / "m.onnx"
    )
    for collate, shape in (("stack", (2,)), ("concat", (1, 2))):
        model = ferry.Computation.load(tmp_path / "m.onnx")
        _, client = local.serve(model, 4, collate=collate, state={"h": "next"}, max_wait=0.01)
        sequences = [client.f.open() for _ in range(3)]
        for total in (1, 2):
            for got in results([one.submit(np.ones(shape, "f4")) for one in sequences]):
                assert_same(got, np.full(shape, total, "f4"))


def test_traced_computation_takes_an_initial_state(local):
    spec = ferry.Spec((None, 2), "float32")
    traced = ferry.computation(spec, spec)(lambda x, memory: (memory + x, memory + x))
    _, client = local.serve(traced, 4, state=np.ones(2, "f4"))
    sequence = client.f.open()
    assert [sequence(np.ones(2, "f4")).tolist() for _ in range(2)] == [[2, 2], [3, 3]]
    assert client.methods()["f"]["returns"] == ferry.Spec((2,), "float32")
