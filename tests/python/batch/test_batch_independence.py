"""A caller's result is its own: whoever shares its batch, it gets what it would get alone.

Each example draws a handler or a model, the options of `bind` and a mix of calls. A batching
feature joins by adding to one of those. The expected result is worked out here, without a server.
"""

import dataclasses
import functools
import itertools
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


def serve_together(rig, served, options, calls, *, spreads=False):
    """The futures of calls from two clients, which all waited before any ran."""
    server, first_client = rig.serve(served, **options)
    clients = [first_client, rig.connect(server.address)]
    with server.paused("f"):
        futures = []
        for index, call in enumerate(calls):
            futures.append(clients[index % 2].f.submit(*(call if spreads else [call])))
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


# Padding, axes and repeated rows. Calls are drawn as [rows, tokens, 2], and then rearranged.


@dataclasses.dataclass(frozen=True)
class Layout:
    """Where a batch has its rows, and whether a call has that axis."""

    axis: int
    collate: str

    def of_call(self, rows_first):
        return rows_first[0] if self.collate == "stack" else np.moveaxis(rows_first, 0, self.axis)

    def spec(self, *row):
        shape = list(row)
        if self.collate != "stack":
            shape.insert(self.axis % (len(row) + 1), None)
        return ferry.Spec(tuple(shape), "int64")


@st.composite
def padded_batching(draw):
    options = draw(batching("stack", "concat"))
    options["pad"] = draw(st.sampled_from([None, 0, 0, 5]))
    if options["pad"] is not None:
        options["buckets"] = draw(st.sampled_from([None, None, (3,), (2, 8)]))
        options["max_batch_elements"] = draw(st.sampled_from([None, None, 8, 30]))
    options["allowed_batch_sizes"] = draw(st.sampled_from([None, None, (5,), (2, 4, 8)]))
    return options


def token_rows(collate, least_rows):
    rows = st.just(1) if collate == "stack" else st.integers(least_rows, 6)
    return tensors(st.tuples(rows, st.integers(1, 6), st.just(2)), st.just("int64"))


@dataclasses.dataclass(frozen=True)
class TokenHandler:
    """Gives each token, each row and each caller something of its own, wherever its rows are."""

    given: Layout
    returned: Layout
    failure: str | None

    def __call__(self, x, gain, name, serial):
        x = np.moveaxis(x, self.given.axis, 0)
        is_bad = x[:, 0, 0] == BAD
        if self.failure == "raises" and is_bad.any():
            raise ValueError("a bad row")
        if self.failure == "fails the call":
            for call in ferry.context().calls:
                if is_bad[call.rows].any():
                    call.fail(ValueError("a bad row"))
        return {
            "tokens": np.moveaxis(x.cumsum(1) * gain, 0, self.returned.axis),
            "first": x[:, 0, 0] + serial,
            "names": np.array([f"{each}!" for each in name], str),
            "gain": gain,
        }

    def alone(self, rows_first, gain, name, serial):
        if self.failure and (rows_first[:, 0, 0] == BAD).any():
            raise ValueError("a bad row")
        own = Layout(0, self.given.collate).of_call
        return {
            "tokens": self.returned.of_call(rows_first.cumsum(1) * gain),
            "first": own(rows_first[:, 0, 0] + serial),
            "names": own(np.array([f"{name}!"] * len(rows_first), str)),
            "gain": gain,
        }


@st.composite
def padded_scenes(draw):
    options = draw(padded_batching())
    collate = options["collate"]
    given, returned = (Layout(draw(st.integers(-3, 2)), collate) for _ in range(2))
    failure = draw(st.sampled_from([None, "raises", "fails the call"]))
    each = Layout(0, collate).spec()
    options |= {
        "retry_alone": failure == "raises",
        "pad": None if options["pad"] is None else {"x": options["pad"]},
        "in_axes": {"x": given.axis, "gain": None, "name": 0, "serial": 0},
        "out_axes": {"tokens": returned.axis, "gain": None},
        "returns": {
            "tokens": returned.spec("tokens", 2),
            "first": each,
            "names": ferry.Spec(each.shape, "str"),
            "gain": ferry.Spec((2,), "int64"),
        },
    }
    gains = st.sampled_from([np.array([1, 2]), np.array([3, 1])][: draw(st.integers(1, 2))])
    call = st.tuples(
        token_rows(collate, 0), gains, st.sampled_from(["a", "bc"]), st.integers(0, 99)
    )
    return (
        TokenHandler(given, returned, failure),
        options,
        draw(st.lists(call, min_size=2, max_size=10)),
    )


@settings(max_examples=300)
@given(padded_scenes())
def test_each_caller_gets_its_own_under_padding_axes_and_repeats(scene):
    handler, options, calls = scene
    sent = [(handler.given.of_call(x), *rest) for x, *rest in calls]
    with Rig("shm") as rig:
        futures = serve_together(rig, handler, options, sent, spreads=True)
        for call, future in zip(calls, futures, strict=True):
            try:
                expected = handler.alone(*call)
            except ValueError:
                assert future.exception(PATIENCE).message == "a bad row"
                continue
            got = future.result(PATIENCE)
            assert np.asarray(got.pop("names")).tolist() == expected.pop("names").tolist()
            assert_same(got, expected)


# As STEPS, on int64[rows, tokens, 2].
TOKEN_STEPS = {
    "plus one": ("$y = Add($x, one)", lambda x: x + 1),
    "negated": ("$y = Neg($x)", lambda x: -x),
    "hidden": STEPS["hidden"],
    "along the tokens": STEPS["along a row"],
    "along the rows": STEPS["along the rows"],
    "plus the sum of the rows": STEPS["plus the sum of the rows"],
    "plus the size": STEPS["plus the size"],
    "backwards": ("$y = CumSum <reverse = 1> ($x, one)", lambda x: x[:, ::-1].cumsum(1)[:, ::-1]),
    "plus the sum of the tokens": (
        "$y_sum = ReduceSum($x, second)\n $y = Add($x, $y_sum)",
        lambda x: x + x.sum(1, keepdims=True),
    ),
    "the largest token": ("$y = ReduceMax($x, second)", lambda x: x.max(1, keepdims=True)),
    "the first token": ("$y = Gather <axis = 1> ($x, first)", lambda x: x[:, :1]),
    "the last token": ("$y = Gather <axis = 1> ($x, last)", lambda x: x[:, -1:]),
    "twice as long": ("$y = Concat <axis = 1> ($x, $x)", lambda x: np.concatenate([x, x], 1)),
    "every second token": ("$y = Slice($x, first, far, second, two)", lambda x: x[:, ::2]),
    "plus the length": (
        "$y_length = Shape <start = 1, end = 2> ($x)\n $y = Add($x, $y_length)",
        lambda x: x + x.shape[1],
    ),
}


def token_model_of(steps, given, returned, element, result_name):
    def declare(layout, tokens):
        shape = [tokens, "2"]
        shape.insert(layout.axis % 3, "n")
        return f"{element}[{', '.join(shape)}]"

    def order(source, target):
        return list(np.moveaxis(np.empty((0, 1, 2)), source, target).shape)

    nodes = "\n".join(
        TOKEN_STEPS[step][0].replace("$x", f"v{index}").replace("$y", f"v{index + 1}")
        for index, step in enumerate(steps)
    )
    constants = {"first": 0, "second": 1, "two": 2, "last": -1, "far": 99}
    lists = "\n".join(f"{name} = Constant <value_ints = [{n}]> ()" for name, n in constants.items())
    ports = f"({declare(given, 'tokens')} x) => ({declare(returned, result_name)} y)"
    return graphs.parse(f"""g {ports} {{
        zero = Constant <value = int64 {{0}}> ()
        one = Constant <value = int64 {{1}}> ()
        {lists}
        whole = Cast <to = 7> (x)
        v0 = Transpose <perm = {order(given.axis, 0)}> (whole)
        {nodes}
        moved = Transpose <perm = {order(0, returned.axis)}> (v{len(steps)})
        y = CastLike(moved, x)
    }}""")


@st.composite
def padded_model_scenes(draw):
    options = draw(padded_batching())
    collate = options["collate"]
    layouts = [Layout(draw(st.sampled_from([0, 0, 1, -1])), collate) for _ in range(2)]
    options |= {"in_axes": layouts[0].axis or None, "out_axes": layouts[1].axis or None}
    options = {key: option for key, option in options.items() if option is not None}
    steps = draw(st.lists(st.sampled_from(list(TOKEN_STEPS)), min_size=1, max_size=3))
    element = draw(st.sampled_from(["int64", "double"]))
    result_name = draw(st.sampled_from(["tokens", "steps", "?"]))
    calls = draw(st.lists(token_rows(collate, 1), min_size=2, max_size=12))
    return (steps, *layouts, element, result_name), options, calls


@settings(max_examples=300)
@given(padded_model_scenes())
def test_each_caller_of_a_model_gets_its_own_under_padding_axes_and_repeats(scene):
    model, options, calls = scene
    steps, given, returned, dtype, _ = model
    with Rig("shm") as rig:
        path = rig.directory / "model.onnx"
        onnx.save(token_model_of(*model), path)
        sent = [given.of_call(call).astype(dtype) for call in calls]
        futures = serve_together(rig, ferry.Computation.load(path), options, sent)
        for rows, future in zip(calls, futures, strict=True):
            expected = functools.reduce(lambda x, step: TOKEN_STEPS[step][1](x), steps, rows)
            assert_same(future.result(PATIENCE), returned.of_call(expected).astype(dtype))


# Sequences. Each is a list of steps: its rows of int64[2], and the rows to reset before it.

INITIAL = np.array([[1, 2], [3, 4]])


@dataclasses.dataclass(frozen=True)
class Recurrence:
    """Each row's result tells its whole past. It changes its state in place, and may then fail."""

    layout: Layout
    is_picky: bool

    def advance(self, x, rows):
        rows *= 3
        rows += x[..., None, :]
        if self.is_picky and (x == BAD).any():
            raise ValueError("a bad row")
        return rows.sum(-2)

    def __call__(self, x, state):
        if self.layout.collate == "list":
            return [self.advance(*pair) for pair in zip(x, state, strict=True)], state
        return self.advance(x, np.moveaxis(state, self.layout.axis, 0)), state


@st.composite
def sequence_scenes(draw):
    options = draw(batching("stack", "concat", "list"))
    collate = options["collate"]
    is_listed = collate == "list"
    handler = Recurrence(Layout(draw(st.integers(-3, 2)), collate), not is_listed)
    options |= {"state": INITIAL, "retry_alone": handler.is_picky}
    if not is_listed:
        options["in_axes"] = {"state": handler.layout.axis}
        options["allowed_batch_sizes"] = draw(st.sampled_from([None, (5,), (2, 4, 8)]))

    def steps_of(rows):
        x = tensors(st.just((rows, 2)), st.just("int64"))
        resets = st.none() | st.just("all") | st.lists(st.booleans(), min_size=rows, max_size=rows)
        return st.lists(st.tuples(x, resets), min_size=1, max_size=5)

    rows = st.integers(1, 6) if collate == "concat" else st.just(1)
    return handler, options, draw(st.lists(rows.flatmap(steps_of), min_size=2, max_size=6))


@settings(max_examples=200)
@given(sequence_scenes())
def test_each_sequence_gets_what_it_would_get_alone(scene):
    handler, options, sequences = scene
    own = (lambda rows: rows) if options["collate"] == "concat" else (lambda rows: rows[0])
    with Rig("shm") as rig:
        server, first_client = rig.serve(handler, **options)
        clients = [first_client, rig.connect(server.address)]
        futures = []
        with server.paused("f"):
            for index, steps in enumerate(sequences):
                with clients[index % 2].f.open() as sequence:
                    for x, reset in steps:
                        if reset is not None:
                            sequence.reset(None if reset == "all" else reset)
                        futures.append(sequence.submit(own(x)))
            wait_for_pending(server, "f", len(futures))
        server.stop(PATIENCE)
        outcomes = iter(futures)
        for steps in sequences:
            state, has_failed = np.stack([INITIAL] * len(steps[0][0])), False
            for (x, reset), future in zip(steps, outcomes, strict=False):
                if has_failed:
                    assert isinstance(future.exception(PATIENCE), ferry.FailedPrecondition)
                    continue
                if reset is not None:
                    state[slice(None) if reset == "all" else reset] = INITIAL
                try:
                    expected = handler.advance(x, state)
                except ValueError:
                    assert future.exception(PATIENCE).message == "a bad row"
                    has_failed = True
                else:
                    assert_same(future.result(PATIENCE), own(expected))


@st.composite
def stream_scenes(draw):
    """Each caller has its inputs, and how many items it reads before it leaves."""
    inputs = st.lists(st.integers(0, 20), max_size=40)
    callers = st.lists(st.tuples(inputs, st.none() | st.integers(0, 20)), min_size=2, max_size=8)
    return draw(st.integers(1, 5)), draw(callers)


def running_sums(inputs):
    total = 0
    for number in inputs:
        if number == BAD:
            yield ValueError("a bad row")
        total += number
        yield total


@settings(max_examples=100)
@given(stream_scenes())
def test_each_stream_gets_what_it_would_get_alone(scene):
    batch_size, callers = scene
    with Rig("shm") as rig:
        server = rig.server()
        server.bind_stream(
            "f", running_sums, lambda jobs: [next(job, ferry.END) for job in jobs], batch_size
        )
        clients = [rig.start(server), rig.connect(server.address)]
        with server.paused("f"):
            streams = [clients[n % 2].f.stream(inputs) for n, (inputs, _) in enumerate(callers)]
            wait_for_pending(server, "f", len(streams))
        for stream, (inputs, patience) in zip(streams, callers, strict=True):
            got = []
            with stream:
                try:
                    got.extend(itertools.islice(stream, patience))
                except ferry.RemoteError as error:
                    got.append(error.message)
            good = inputs[: inputs.index(BAD)] if BAD in inputs else inputs
            expected = [*itertools.accumulate(good), *["a bad row"] * (BAD in inputs)]
            assert got == expected[:patience]
