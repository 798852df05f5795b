"""Every op agrees with NumPy: eager, traced with known lengths, and traced with unknown ones."""

import functools
import itertools
import warnings

import ml_dtypes
import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from support import PATIENCE

import tensorferry as ferry
from tensorferry import _native, ops

EXAMPLES = settings(max_examples=25)
INTS = [np.dtype(f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)]
FLOATS = [np.dtype(f"float{bits}") for bits in (16, 32, 64)]
DTYPES = [np.dtype(bool), *INTS, *FLOATS]
REFUSALS = (TypeError, ValueError, IndexError, OverflowError, ZeroDivisionError)


def as_float(x):
    return np.asarray(x, np.exp(np.zeros((), np.asarray(x).dtype)).dtype)


def in_float64(function):
    """A reference for an op that NumPy lacks, with the dtype that NumPy gives `exp`."""

    def reference(x, **options):
        x = as_float(x)
        return function(x.astype(np.float64), **options).astype(x.dtype)

    return reference


def log_softmax(x, axis):
    shifted = x - np.max(
        x, np.lib.array_utils.normalize_axis_index(axis, x.ndim), None, True, -np.inf
    )
    return shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))


def refusing_zero(function):
    def reference(x, y):
        result = function(x, y)
        if result.dtype.kind != "f" and result.size and not np.all(y):
            raise ZeroDivisionError
        return result

    return reference


def add_at(a, indices, values, axis):
    picked = np.take(np.arange(a.size).reshape(a.shape), indices, axis)
    return add_to_picked(a, picked, values)


def add_along_axis(a, indices, values, axis):
    picked = np.take_along_axis(np.arange(a.size).reshape(a.shape), indices, axis)
    return add_to_picked(a, picked, values)


def add_to_picked(a, picked, values):
    sums = a.astype(np.result_type(a, values)).ravel()
    np.add.at(sums, picked, values)
    return sums.reshape(a.shape)


def sum_like(a, like):
    picked = np.broadcast_to(np.arange(like.size).reshape(like.shape), a.shape)
    return add_to_picked(np.zeros_like(like, a.dtype), picked, a).astype(like.dtype)


REFERENCES = {
    "add_along_axis": add_along_axis,
    "add_at": add_at,
    "arange_like": lambda like, axis: np.arange(like.shape[axis]),
    "astype": lambda x, dtype: x.astype(dtype),
    "broadcast_like": lambda a, like: np.broadcast_to(a, like.shape),
    "floor_divide": refusing_zero(np.floor_divide),
    "log_softmax": in_float64(log_softmax),
    "relu": lambda x: np.maximum(x, np.zeros_like(x)),
    "remainder": refusing_zero(np.remainder),
    "reshape_like": lambda a, like: a.reshape(like.shape),
    "sigmoid": in_float64(lambda x: 1 / (1 + np.exp(-x))),
    "size": lambda a, axis: np.int64(np.ones(a.shape, int).sum(axis).max(initial=0)),
    "slice": lambda a, start, stop, step, axis: np.moveaxis(
        np.moveaxis(a, axis, 0)[start:stop:step], 0, axis
    ),
    "softmax": in_float64(lambda x, axis: np.exp(log_softmax(x, axis))),
    "sum_like": sum_like,
}

# These round otherwise than NumPy. All others must give its very numbers.
ROUNDED = {
    *("add_along_axis", "add_at", "cos", "exp", "log", "log_softmax", "matmul", "mean", "power"),
    *("sigmoid", "sin", "softmax", "sqrt", "sum", "sum_like", "tanh"),
}


def eager(function, operands):
    return function(*operands).get(timeout=PATIENCE)


def traced(function, operands, knows_lengths):
    """Arrays become arguments, and numbers stay constants."""
    places = [index for index, each in enumerate(operands) if isinstance(each, np.ndarray)]
    arrays = [operands[index] for index in places]

    @ferry.computation(
        *(ferry.Spec(x.shape if knows_lengths else [None] * x.ndim, x.dtype) for x in arrays)
    )
    def computation(*args):
        given = dict(zip(places, args, strict=True))
        return function(*(given.get(index, each) for index, each in enumerate(operands)))

    result = computation(*arrays).get(timeout=PATIENCE)
    promised = computation.returns
    assert promised.dtype == result.dtype
    for length, actual in zip(promised.shape, result.shape, strict=True):
        assert length == actual or (length is None and not knows_lengths)
    for kind, model, _, _ in computation._value["steps"]:
        if kind == "graph":
            onnx.checker.check_model(model, full_check=True)
    return result


WAYS = (
    eager,
    functools.partial(traced, knows_lengths=True),
    functools.partial(traced, knows_lengths=False),
)


def agree(function, reference, operands, is_rounded=False, ways=WAYS):
    try:
        with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
            expected = np.asarray(reference(*operands))
    except REFUSALS:
        for way in ways:
            with pytest.raises(ferry.InvalidArgument):
                way(function, operands)
        return
    for way in ways:
        got = way(function, operands)
        if is_rounded and expected.dtype.kind == "f":
            limit = 16 * float(np.finfo(expected.dtype).eps)
            np.testing.assert_allclose(got, expected, rtol=limit, atol=limit, strict=True)
        else:
            np.testing.assert_array_equal(got, expected, strict=True)


def check(name, *operands, ways=WAYS, **options):
    reference = REFERENCES.get(name) or getattr(np, name)
    function = functools.partial(getattr(ops, name), **options)
    agree(function, functools.partial(reference, **options), operands, name in ROUNDED, ways)


def edges(dtype):
    if dtype.kind == "b":
        return np.array([False, True])
    if dtype.kind == "f":
        limits = np.finfo(dtype)
        numbers = [0, -0.0, 0.1, 1, -1, 2.5, -7, np.inf, -np.inf, np.nan, limits.max, limits.tiny]
        return np.array(numbers, dtype)
    limits = np.iinfo(dtype)
    numbers = [0, 1, 2, 7, -1, -7, limits.min, limits.max, limits.max - 1, limits.max // 2 + 1]
    return np.array([number for number in numbers if number >= limits.min], dtype)


dtypes = st.sampled_from(DTYPES)
shapes = hnp.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=4)
numbers = st.booleans() | st.integers(-300, 300) | st.floats(-300, 300) | st.just(2**40)


@st.composite
def arrays(draw, shape=shapes, dtype=dtypes, is_summed=False):
    """The order of additions changes nothing about the small halves that `is_summed` gives."""
    dtype = draw(dtype)
    shape = shape if isinstance(shape, tuple) else draw(shape)
    random = np.random.default_rng(draw(st.integers(0, 2**32)))
    if dtype.kind == "f":
        array = random.integers(-8, 8, shape) / 2 if is_summed else random.normal(0, 4, shape)
    else:
        array = random.integers(-9, 9, shape) if dtype.kind != "b" else random.integers(0, 2, shape)
    array = np.array(array).astype(dtype)
    if draw(st.booleans()) and not (is_summed and dtype.kind == "f"):
        np.copyto(array, random.choice(edges(dtype), shape), where=random.random(shape) < 0.3)
    return array


@st.composite
def broadcasting(draw, count):
    together = hnp.mutually_broadcastable_shapes(num_shapes=count, min_side=0, max_side=4)
    return [draw(arrays(shape) | numbers) for shape in draw(together).input_shapes]


def axes_of(array):
    return st.integers(-array.ndim, array.ndim - 1)


def indices_for(length, shape):
    dtype = st.sampled_from(["int8", "int32", "int64"])
    return hnp.arrays(dtype, shape, elements=st.integers(-length, length - 1))


def words(text):
    return text.split()


UNARY = words("""
    abs ceil cos exp floor invert isfinite isnan log logical_not negative positive relu sigmoid sign
    sin sqrt square tanh zeros_like ones_like asarray
""")
BINARY = words("""
    add bitwise_and bitwise_or bitwise_xor divide equal floor_divide greater greater_equal less
    less_equal logical_and logical_or logical_xor maximum minimum multiply not_equal power remainder
    subtract
""")
REDUCTIONS = ["all", "any", "argmax", "argmin", "max", "mean", "min", "sum"]


def test_each_op_of_the_library_is_public_and_documented():
    assert set(_native.list_ops()) <= set(ops.__all__)
    assert all(getattr(ops, name).__doc__ for name in ops.__all__)


@pytest.mark.parametrize("name", UNARY)
def test_unary_op_agrees_at_the_edges_of_each_dtype(name):
    for dtype in DTYPES:
        check(name, edges(dtype), ways=WAYS[:2])


@pytest.mark.parametrize("name", BINARY)
def test_binary_op_agrees_at_the_edges_of_each_dtype(name):
    for dtype in DTYPES:
        x = y = edges(dtype)
        if dtype.kind != "f" and name in ("floor_divide", "remainder", "power"):
            y = y[y >= 0] if name == "power" else y[y != 0]
        check(name, x[:, None], y, ways=WAYS[:2])


@pytest.mark.parametrize("name", ["add", "divide", "less", "power", "bitwise_or"])
def test_each_pair_of_dtypes_and_numbers_promotes_as_in_numpy(name):
    samples = [*(np.ones((), dtype) for dtype in DTYPES), True, 1, 1.0]
    for pair in itertools.product(samples, repeat=2):
        trace = functools.partial(ferry.computation, functools.partial(getattr(ops, name), *pair))
        try:
            expected = getattr(np, name)(*pair).dtype
        except TypeError:
            with pytest.raises(ferry.InvalidArgument, match=name):
                trace()
        else:
            assert trace().returns.dtype == expected, pair


@pytest.mark.parametrize("name", ["equal", "not_equal", "less", "greater_equal"])
def test_ints_compare_by_value_across_dtypes(name):
    signed, unsigned = edges(np.dtype("int64")), edges(np.dtype("uint64"))
    check(name, signed[:, None], unsigned)
    check(name, unsigned[:, None], signed)
    check(name, unsigned, -1)
    check(name, 300, edges(np.dtype("uint8")))


@pytest.mark.parametrize("name", UNARY)
@settings(max_examples=8)
@given(x=arrays() | numbers)
def test_unary_op(name, x):
    check(name, x)


@pytest.mark.parametrize("name", BINARY)
@EXAMPLES
@given(operands=broadcasting(2))
def test_binary_op(name, operands):
    if name in ("floor_divide", "remainder", "power") and not np.broadcast(*operands).size:
        operands[1] = np.ones_like(operands[1])  # A bad one is refused even if it meets nothing.
    check(name, *operands)


@EXAMPLES
@given(operands=broadcasting(3))
def test_where(operands):
    def where(condition, x, y):  # NumPy wraps an int that does not fit here, and nowhere else.
        dtype = np.result_type(x, y)
        return np.where(condition, np.array(x, dtype), np.array(y, dtype))

    agree(ops.where, where, operands)


@EXAMPLES
@given(x=arrays(dtype=st.sampled_from(FLOATS)), low=st.none() | numbers, high=st.none() | numbers)
def test_clip(x, low, high):
    check("clip", x, low, high)


def test_astype_agrees_for_each_pair_of_dtypes():
    for source, target in itertools.product(DTYPES, repeat=2):
        x = edges(source)
        if source.kind == "f" and target.kind in "iu":  # C leaves the rest undefined.
            x = x[(x >= 0 if target.kind == "u" else x > -100) & (x < 100)]
        check("astype", x, dtype=target, ways=WAYS[:1])


@pytest.mark.parametrize("narrow", ["bool", "int8", "uint16", "int32", "float16", "float32"])
def test_a_narrow_result_stays_narrow_inside_a_graph(narrow):
    def chain(x):
        x = x.astype(narrow)
        return (x * x * x + x).astype("float64").astype(narrow).astype("float64")

    agree(lambda x: chain(ops.asarray(x)), chain, [np.array([0, 1, 3, 37, 1001, 20_001])])


# The engine fuses nodes, and drops some, by what their neighbours are.
LINKS = [
    lambda lib, x, y: x + y,
    lambda lib, x, y: 0 + x,
    lambda lib, x, y: x * 3,
    lambda lib, x, y: x * np.ones((1, 1), x.dtype),
    lambda lib, x, y: x / 2,
    lambda lib, x, y: x // 3,
    lambda lib, x, y: x.T,
    lambda lib, x, y: (x % 8) @ (y % 8),
    lambda lib, x, y: (x.astype("int32") * 2).T @ y.astype("int32") // 4,
    lambda lib, x, y: lib.maximum(x, 0),
    lambda lib, x, y: lib.where(lib.logical_not(x > 1), x, y),
    lambda lib, x, y: x.max(0, keepdims=True) + y,
    lambda lib, x, y: (x > y).sum(1) + y,
    lambda lib, x, y: x.argmax(0) * y,
    lambda lib, x, y: lib.take(x, [2, 0, 1], 1).reshape(-1).reshape(3, 3),
    *(lambda lib, x, y, dtype=dtype: (x % 100).astype(dtype) for dtype in DTYPES),
]


@settings(max_examples=100)
@given(data=st.data(), links=st.lists(st.sampled_from(LINKS), min_size=2, max_size=6))
def test_chain_of_ops_in_one_graph(data, links):
    def chain(lib, x, y):
        for link in links:
            x = link(lib, x, y)
        return x

    numbers = hnp.arrays(dtypes, (3, 3), elements=st.integers(0, 1), fill=st.nothing())
    operands = [x * x.dtype.type(5) for x in (data.draw(numbers), data.draw(numbers))]
    agree(functools.partial(chain, ops), functools.partial(chain, np), operands, ways=WAYS[1:])


@pytest.mark.parametrize("name", REDUCTIONS)
@settings(max_examples=50)
@given(data=st.data(), keepdims=st.booleans())
def test_reduction(name, data, keepdims):
    x = data.draw(arrays(is_summed=name in ("sum", "mean")))
    if name == "mean" and x.dtype.kind in "iu":
        x = x % 100  # Large ones would cancel each other, and leave only their rounding.
    axis = st.none() | (axes_of(x) if x.ndim else st.nothing())
    if not name.startswith("arg"):
        axis |= hnp.valid_tuple_axes(x.ndim)
    check(name, x, axis=data.draw(axis), keepdims=keepdims)


@pytest.mark.parametrize("name", REDUCTIONS)
def test_reduction_agrees_at_the_edges_of_each_dtype(name):
    for dtype in DTYPES:
        x = edges(dtype)
        x = x[abs(x / 4) != np.finfo(dtype).max / 4] if dtype.kind == "f" else x
        check(name, np.stack(np.broadcast_arrays(x, x[:, None])), axis=0, ways=WAYS[:1])
    check(name, np.zeros((2, 0), np.int32), axis=1)
    check(name, np.zeros((2, 0), np.float32), axis=0)
    check(name, np.array([[1, np.nan, 5, np.nan] * 9, [1, 7, 7, 1] * 9]), axis=-1)


@pytest.mark.parametrize("dtype", INTS)
def test_large_ints_are_exact_in_tensors_long_enough_for_vector_instructions(dtype):
    limits = np.iinfo(dtype)
    numbers = [1, 5, 7, -7, 2**24 + 1, 3_000_000_000, -3_000_000_000, 2**53 + 1, 2**53]
    numbers += [limits.min, limits.min + 2**31, limits.max, limits.max - 2**31]
    numbers = np.array([each for each in numbers if limits.min <= each <= limits.max], dtype)
    x, y = np.broadcast_arrays(numbers, numbers[:, None])
    pairs = np.stack([x, y] * 4).reshape(8, -1)
    for name in "max", "min", "argmax", "argmin", "sum":
        check(name, pairs, axis=0, ways=WAYS[:1])
        check(name, pairs.T.copy(), axis=1, ways=WAYS[:1])
    for name in "abs", "relu", "sign":
        check(name, pairs, ways=WAYS[:1])
    for name in "maximum", "minimum", "less", "remainder", "floor_divide", "matmul":
        check(name, x.copy(), y.copy(), ways=WAYS[:1])
    check("clip", pairs, 2, 6, ways=WAYS[:1])


def test_max_of_ints_beyond_32_bits():
    assert ops.max(np.array([3_000_000_000, 1, 5, 7])).get() == 3_000_000_000


@pytest.mark.parametrize("dtype", ["float32", "int64"])
def test_product_over_no_elements_is_zero(dtype):
    ops.full(3, 7, dtype).get()  # What it leaves in memory must not show.
    check("matmul", np.ones((3, 0), dtype), np.ones(0, dtype))


@pytest.mark.parametrize("name", ["sum", "mean"])
def test_long_sum_of_floats_is_as_accurate_as_numpys(name):
    for length in (3, 1_000_000):
        check(name, np.full(length, 0.1, np.float32))


@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
@EXAMPLES
@given(data=st.data())
def test_softmax(name, data):
    x = data.draw(arrays(hnp.array_shapes(max_dims=3, min_side=0, max_side=4)))
    check(name, x, axis=data.draw(axes_of(x)))


@settings(max_examples=100)
@given(data=st.data())
def test_matmul(data):
    together = hnp.mutually_broadcastable_shapes(
        signature=np.matmul.signature, min_side=0, max_side=3, max_dims=2
    )
    left, right = data.draw(together).input_shapes
    left, right = (data.draw(arrays(shape, is_summed=True)) for shape in (left, right))
    if np.result_type(left, right).kind == "f":
        left, right = (x % 100 if x.dtype.kind in "iu" else x for x in (left, right))
    check("matmul", left, right)


@EXAMPLES
@given(data=st.data(), x=arrays())
def test_layout_ops(data, x):
    order = data.draw(st.permutations(range(x.ndim)))
    shape = [x.shape[axis] for axis in order]
    check("transpose", x)
    check("transpose", x, axes=[axis - x.ndim for axis in order])
    check("matrix_transpose", x)
    check("reshape", x, shape=shape)
    check("reshape", x, shape=[-1, *shape[1:]])
    check("reshape", x, shape=(2, -1))
    check("reshape_like", x, np.zeros(shape))
    check("expand_dims", x, axis=data.draw(hnp.valid_tuple_axes(x.ndim + 1, max_size=1)))
    check("squeeze", x, ways=WAYS[:2])
    check("squeeze", x, axis=data.draw(hnp.valid_tuple_axes(x.ndim)))


@EXAMPLES
@given(data=st.data(), x=arrays(hnp.array_shapes(min_dims=0)))
def test_size(data, x):
    check("size", x, axis=data.draw(st.none() | hnp.valid_tuple_axes(x.ndim)))


@EXAMPLES
@given(data=st.data(), x=arrays())
def test_broadcasting_and_its_reverse(data, x):
    other = data.draw(hnp.broadcastable_shapes(x.shape, min_side=0, max_side=4))
    whole = np.broadcast_shapes(x.shape, other)
    check("broadcast_to", x, shape=whole if 0 in whole else other)
    check("broadcast_like", x, np.zeros(whole))
    floats = st.sampled_from(FLOATS)
    like = np.zeros(x.shape, data.draw(floats))
    check("sum_like", data.draw(arrays(whole, floats, is_summed=True)), like)
    check("arange_like", x, axis=data.draw(st.integers(-3, 3)))


@settings(max_examples=50)
@given(data=st.data(), first=arrays(), count=st.integers(0, 2))
def test_joining(data, first, count):
    def check_join(name, parts, axis):
        agree(
            lambda *parts: getattr(ops, name)(parts, axis),
            lambda *parts: getattr(np, name)(parts, axis),
            [first, *parts],
        )

    axis = data.draw(st.integers(-first.ndim - 1, first.ndim))
    check_join("stack", [data.draw(arrays(first.shape)) for _ in range(count)], axis)
    check_join("concatenate", [data.draw(arrays()) for _ in range(count)], None)
    if -first.ndim <= axis < first.ndim:
        parts = [np.repeat(data.draw(arrays(first.shape)), more, axis) for more in range(count)]
        check_join("concatenate", parts, axis)


@settings(max_examples=50)
@given(data=st.data(), x=arrays(hnp.array_shapes(max_side=4), is_summed=True))
def test_take_and_add_at(data, x):
    axis = data.draw(st.none() | axes_of(x))
    indices = data.draw(indices_for(x.size if axis is None else x.shape[axis], shapes))
    check("take", x, indices, axis=axis)
    shape = np.take(x, indices, axis).shape
    addends = arrays(st.sampled_from([shape, shape[1:], ()]), st.just(x.dtype), is_summed=True)
    check("add_at", x, indices, data.draw(addends), axis=axis)


@settings(max_examples=50)
@given(data=st.data(), x=arrays(hnp.array_shapes(max_side=4), is_summed=True))
def test_take_and_add_along_axis(data, x):
    axis = data.draw(axes_of(x))
    shape = [data.draw(st.sampled_from([1, length])) for length in x.shape]
    shape[axis] = data.draw(st.integers(0, 5))
    indices = data.draw(indices_for(x.shape[axis], shape))
    check("take_along_axis", x, indices, axis=axis)
    check("take_along_axis", x, indices.ravel(), axis=None)
    check("take_along_axis", x[:1], indices % 1, axis=axis)
    addends = data.draw(arrays(indices.shape, st.just(x.dtype), is_summed=True))
    check("add_along_axis", x, indices, addends, axis=axis)


@settings(max_examples=100)
@given(data=st.data(), x=arrays(hnp.array_shapes(min_side=0, max_side=5)))
def test_slice(data, x):
    bounds = st.none() | st.integers(-7, 7) | st.sampled_from([-(2**63), 2**31 - 1, 2**63 - 1])
    start, stop, step = (data.draw(bounds) for _ in range(3))
    check("slice", x, start=start, stop=stop, step=step, axis=data.draw(axes_of(x)))


@settings(max_examples=100)
@given(data=st.data(), x=arrays(hnp.array_shapes(min_dims=0, max_side=4)))
def test_indexing_a_traced_value(data, x):
    key = data.draw(hnp.basic_indices(x.shape, allow_newaxis=True))
    agree(lambda x: x[key], lambda x: x[key], [x], ways=WAYS[1:])


def test_indexing_a_traced_value_with_a_tensor():
    x, picks = np.arange(24).reshape(2, 3, 4), np.array([[1, 0], [-1, 1]])
    for index in (lambda x, i: x[i], lambda x, i: x[:, i, ::2], lambda x, i: x[None, ..., [1, 0]]):
        agree(index, index, [x, picks], ways=WAYS[1:])


@EXAMPLES
@given(x=arrays(), dtype=st.none() | dtypes, fill=st.booleans() | st.integers(0, 99) | st.just(2.5))
def test_filled_tensors(x, dtype, fill):
    check("zeros", shape=x.shape, dtype=dtype)
    check("ones", shape=x.shape, dtype=dtype)
    check("full", shape=x.shape, fill_value=fill, dtype=dtype)
    check("ones_like", x, dtype=dtype)
    check("full_like", x, fill, dtype=dtype)


@EXAMPLES
@given(bounds=st.lists(st.integers(-9, 9) | st.sampled_from([0.1, -2.5]), min_size=1, max_size=3))
def test_arange(bounds):
    check("arange", *bounds)


@EXAMPLES
@given(n=st.integers(0, 4), m=st.none() | st.integers(0, 4), k=st.integers(-5, 5), dtype=dtypes)
def test_eye(n, m, k, dtype):
    check("eye", n, m, k, dtype=dtype)


def test_bfloat16_is_computed_in_float32_and_rounded():
    x = np.array([[0.1, -2.5, 300], [7, np.nan, 1e-3]], ml_dtypes.bfloat16)
    for function in (
        lambda x: x * 0.3,
        lambda x: ops.where(x > 0, x, 1),
        lambda x: ops.matmul(x, ops.transpose(x)),
        lambda x: ops.broadcast_to(ops.max(x, 1), (2, 2)),
        lambda x: ops.take_along_axis(ops.ones_like(x), [[0]]),
    ):
        wide = eager(function, [ops.asarray(x.astype(np.float32))])
        for got in (eager(function, [ops.asarray(x)]), traced(function, [x], False)):
            assert got.dtype == x.dtype
            np.testing.assert_allclose(got.astype(np.float32), wide, rtol=2**-7)


@pytest.mark.parametrize(
    "expression",
    words("""
        x+y x-y x*y x/y x//y x%y x**y x**2 x@y x&y x|y x^y x<y x<=y x>y x>=y x==y x!=y -x +x ~x
        abs(x) 7-x 7//x 7%x 2**x 1/x 3<x x+[1,2] x.T x.mT x.sum(0) x.mean() x.max(1,keepdims=True)
        x.argmin() x.astype('f') x.reshape(4,1) x.reshape((-1,)) x.transpose(1,0) x.transpose()
    """),
)
def test_operators_work_with_an_array_on_either_side(expression):
    evaluate = eval(f"lambda x, y: {expression}")
    x, y = np.array([[1, 2], [3, 5]], np.int32), np.array([3, 2], np.int8)
    agree(lambda x: evaluate(ops.asarray(x), y), lambda x: evaluate(x, y), [x])
    if expression.endswith("y"):
        agree(lambda y: evaluate(x, ops.asarray(y)), lambda y: evaluate(x, y), [y])


@pytest.mark.parametrize("way", WAYS)
def test_dtype_that_the_engine_lacks_is_named_with_the_op(way):
    with pytest.raises(ferry.Error, match="tanh: the engine has no kernel for complex64") as caught:
        way(ops.tanh, [np.ones(2, np.complex64)])
    assert caught.value.code == ferry.Code.UNIMPLEMENTED


@pytest.mark.parametrize("way", WAYS[:2])
@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: ops.add(x, [1, 2]), r"add: cannot broadcast int8\[2, 3\] with int64\[2\]"),
        (lambda x: ops.matmul(x, x), r"matmul: cannot multiply int8\[2, 3\] by int8\[2, 3\]"),
        (lambda x: ops.add(x, 300), "add: the int 300 is out of bounds for int8"),
        (lambda x: ops.sum(x, 2), "sum: axis 2 is out of bounds for rank 2"),
        (lambda x: ops.sum(x, (1, -1)), "sum: axis 1 is repeated"),
        (lambda x: ops.reshape(x, (4, -1)), r"cannot give int8\[2, 3\] the shape \(4, -1\)"),
        (lambda x: ops.take(x, 1.0), "take: indices must be ints, not float64"),
        (lambda x: ops.take(x, [6]), "take"),
        (lambda x: ops.power(x, -x), "negative power"),
        (lambda x: ops.floor_divide(x, x - 1), "by zero"),
        (lambda x: ops.astype(x, "float33"), "astype: dtype must be one of"),
        (lambda x: ops.zeros((2**40, 2**40)), "too large"),
        (lambda x: ops.concatenate([]), "concatenate: expected 1 operand or more"),
    ],
)
def test_mistake_is_named(way, function, message):
    with pytest.raises(ferry.InvalidArgument, match=message):
        way(lambda x: function(ops.asarray(x)), [np.ones((2, 3), np.int8)])


@pytest.mark.parametrize("way", WAYS[:2])
@pytest.mark.parametrize("reduce", [np.sum, np.mean, np.max, np.min, np.argmax, np.any, np.all])
def test_reductions_of_numpy_become_ops(way, reduce):
    def function(x):
        result = reduce(ops.asarray(x), axis=1, keepdims=True)
        assert not isinstance(result, np.ndarray)
        return result

    x = np.arange(6.0).reshape(2, 3)
    np.testing.assert_array_equal(way(function, [x]), reduce(x, axis=1, keepdims=True))


def test_reduction_names_the_keyword_that_it_lacks():
    with pytest.raises(TypeError, match="mean takes only axis= and keepdims= here, not dtype="):
        np.mean(ops.ones(2), dtype="float32")


def test_format_waits_for_the_value():
    third = ops.ones(()) / 3
    assert (f"{third:.2f}", f"{third}") == ("0.33", repr(third))


def test_tiny_float64_constant_is_not_taken_for_zero():
    check("remainder", 2**40, -4.404538163739235e-52)
