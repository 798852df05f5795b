"""A caller's result is its own: whoever shares its batch, it gets what it would get alone.

Each example draws a handler or a model, the options of `bind` and a mix of calls. A batching
feature joins by adding to one of those. The expected result is worked out here, without a server.
"""

import dataclasses
import math

import graphs
import numpy as np
import onnx
from hypothesis import given, settings
from hypothesis import strategies as st
from support import PATIENCE, Rig, assert_same, wait_for_pending

import tensorferry as ferry

BAD = 13  # A handler that is picky raises on this.


def map_leaves(function, value):
    if isinstance(value, dict):
        return {key: map_leaves(function, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map_leaves(function, item) for item in value)
    return function(value)


# Ways to return rows. The first four always work. The others are plain only for some sizes of
# batch, so a refusal is allowed, and the last three may never pass for structure.
STRUCTURES = {
    "tensor": lambda y: y,
    "tuple": lambda y: (y, -y),
    "dict": lambda y: {"y": y, "version": 7, "nested": {"twice": 2 * y}},
    "tuple in a dict": lambda y: {"state": (y, y + 1, y + 2)},
    "list": lambda y: [y, -y],
    "lists in a list": lambda y: [[y, y + 1], [y + 2, y + 3], [y + 4, y + 5]],
    "constant tuple": lambda y: (y, ("net", 7)),
}
MAY_BE_REFUSED = ("list", "lists in a list", "constant tuple")
ROWS = {
    "list of rows": list,
    "tuple of texts": lambda y: tuple(str(row) for row in y),
    "list of texts": lambda y: [str(row) for row in y],
}


@dataclasses.dataclass(frozen=True)
class Handler:
    """Computes each row from that row alone, in a way that shows its dtype and its keys' order."""

    returns: str
    is_picky: bool

    def rows(self, value):
        if isinstance(value, dict):
            first, second = value.values()
            value = first - 2 * second
        if self.is_picky and (value == BAD).any():
            raise ValueError("a bad row")
        return value + 1

    def __call__(self, value):
        return (STRUCTURES | ROWS)[self.returns](self.rows(value))

    def alone(self, call, collate):
        if collate != "stack":
            return self(call)
        rows = self.rows(map_leaves(lambda leaf: np.asarray(leaf)[None], call))
        if self.returns in ROWS:
            return ROWS[self.returns](rows)[0]
        return map_leaves(
            lambda leaf: leaf[0] if isinstance(leaf, np.ndarray) else leaf,
            STRUCTURES[self.returns](rows),
        )


def tensors(shapes, dtypes):
    @st.composite
    def draw_tensor(draw):
        shape = draw(shapes)
        size = math.prod(shape)
        numbers = draw(st.lists(st.integers(0, 20), min_size=size, max_size=size))
        return np.array(numbers, draw(dtypes)).reshape(shape)

    return draw_tensor()


def batching(*collates):
    return st.fixed_dictionaries(
        {
            "batch_size": st.integers(1, 5),
            "collate": st.sampled_from(collates),
            "max_wait": st.sampled_from([0, 0.001, math.inf]),
            "num_threads": st.integers(1, 3),
        }
    )


def serve_together(rig, served, options, calls):
    """The futures of calls from two clients, which all waited before any ran."""
    server, first_client = rig.serve(served, **options)
    clients = [first_client, rig.connect(server.address)]
    with server.paused("f"):
        futures = []
        for index, call in enumerate(calls):
            futures.append(clients[index % 2].f.submit(call))
            wait_for_pending(server, "f", index + 1)
    server.stop(PATIENCE)  # Runs the batches that never fill.
    return futures


@st.composite
def scenes(draw):
    options = draw(batching("stack", "concat", "list")) | {"retry_alone": draw(st.booleans())}
    collate = options["collate"]
    handler = Handler(
        draw(st.sampled_from([*STRUCTURES, *ROWS])), options["retry_alone"] and draw(st.booleans())
    )
    # Few widths and dtypes, so that calls do share batches, and as wide as batches are long.
    widths = st.sampled_from(draw(st.lists(st.integers(2, 3), min_size=1, max_size=2)))
    dtypes = st.sampled_from(draw(st.sampled_from([["int64"], ["int64", "float32"]])))
    lengths = st.integers(1, 7) if collate == "concat" else st.nothing()
    arrays = tensors(st.tuples(lengths, widths) | st.tuples(widths), dtypes)
    dicts = st.builds(
        lambda array, keys: dict(zip(keys, (array, array + 1), strict=True)),
        arrays,
        st.sampled_from(["ab", "ba"]),
    )
    kinds = [arrays, dicts, arrays | dicts]
    if collate == "stack":
        kinds.append(st.sampled_from([3, BAD, 2**53 + 1, 0.5, 4.0]))
    return handler, options, draw(st.lists(draw(st.sampled_from(kinds)), min_size=2, max_size=10))


@settings(max_examples=300)
@given(scenes())
def test_each_caller_gets_what_it_would_get_alone(scene):
    handler, options, calls = scene
    collate = options["collate"]
    with Rig("shm") as rig:
        served = (lambda values: [*map(handler, values)]) if collate == "list" else handler
        futures = serve_together(rig, served, options, calls)
        for call, future in zip(calls, futures, strict=True):
            error = future.exception(PATIENCE)
            if isinstance(error, ferry.InvalidArgument):
                assert collate != "list"
                assert handler.returns in (*MAY_BE_REFUSED, *ROWS), error
                continue
            try:
                expected = handler.alone(call, collate)
            except ValueError:
                assert error.message == "a bad row"
            else:
                assert_same(future.result(), expected)


@settings(max_examples=100)
@given(batching("stack", "concat", "list"), st.booleans(), st.data())
def test_failing_one_call_leaves_the_others_what_they_would_get_alone(options, is_in_result, data):
    calls = data.draw(
        st.lists(tensors(st.tuples(st.integers(1, 7)), st.just("int64")), min_size=2, max_size=10)
    )

    def handler(rows):
        if is_in_result:
            return [KeyError("bad") if np.any(row == BAD) else str(row) for row in rows]
        for call in ferry.context().calls:
            if any(np.any(row == BAD) for row in rows[call.rows]):
                call.fail(KeyError("bad"))
        return [*map(str, rows)]

    with Rig("shm") as rig:
        for call, future in zip(calls, serve_together(rig, handler, options, calls), strict=True):
            if BAD in call:
                assert future.exception(PATIENCE).type_name == "KeyError"
            elif options["collate"] == "concat":
                assert future.result(PATIENCE) == [*map(str, call)]
            else:
                assert future.result(PATIENCE) == str(call)


# The steps of a model from int64[rows, 2] to the same: nodes from $x to $y, and what they compute.
# A sequence hides from `bind` what follows it, so that only comparing batches finds those that mix.
TABLE = np.arange(BAD) ** 2
STEPS = {
    "along a row": ("$y = CumSum($x, one)", lambda x: x.cumsum(1)),
    "hidden": ("$y_all = SequenceConstruct($x)\n $y = SequenceAt($y_all, zero)", lambda x: x),
    "look-up that may fail": ("$y = Gather(table, $x)", lambda x: TABLE[x]),
    "along the rows": ("$y = CumSum($x, zero)", lambda x: x.cumsum(0)),
    "plus the sum of the rows": (
        "$y_sum = ReduceSum($x, first)\n $y = Add($x, $y_sum)",
        lambda x: x + x.sum(0),
    ),
    "plus the size": ("$y_size = Size($x)\n $y = Add($x, $y_size)", lambda x: x + x.size),
    "transposed and back": (
        "$y_t = Transpose($x)\n $y_sum = CumSum($y_t, zero)\n $y = Transpose($y_sum)",
        lambda x: x.cumsum(1),
    ),
}


def model_of(steps):
    nodes = "\n".join(
        STEPS[step][0].replace("$x", f"v{index}").replace("$y", f"v{index + 1}")
        for index, step in enumerate(steps)
    )
    return graphs.parse(f"""g (int64[n, 2] v0) => (int64[n, 2] v{len(steps)}) {{
        zero = Constant <value = int64 {{0}}> ()
        one = Constant <value = int64 {{1}}> ()
        first = Constant <value = int64[1] {{0}}> ()
        table = Constant <value = int64[{BAD}] {{{", ".join(map(str, TABLE))}}}> ()
        {nodes}
    }}""")


@st.composite
def model_scenes(draw):
    options = draw(batching("stack", "concat"))
    is_stacked = options["collate"] == "stack"
    shapes = st.just((2,)) if is_stacked else st.tuples(st.integers(1, 7), st.just(2))
    steps = draw(st.lists(st.sampled_from(list(STEPS)), min_size=1, max_size=2))
    return (
        ["hidden", *steps] if draw(st.booleans()) else steps,
        options,
        draw(st.lists(tensors(shapes, st.just("int64")), min_size=2, max_size=10)),
    )


@settings(max_examples=200)
@given(model_scenes())
def test_each_caller_of_a_model_gets_what_it_would_get_alone(scene):
    steps, options, calls = scene
    with Rig("shm") as rig:
        path = rig.directory / "model.onnx"
        onnx.save(model_of(steps), path)
        futures = serve_together(rig, ferry.Computation.load(path), options, calls)
        for call, future in zip(calls, futures, strict=True):
            rows = call.reshape(-1, 2)
            try:
                for step in steps:
                    rows = STEPS[step][1](rows)
            except IndexError:
                assert "out of data bounds" in str(future.exception(PATIENCE))
            else:
                assert_same(future.result(PATIENCE), rows.reshape(call.shape))
