"""What can be sent, how it arrives, and who owns it afterwards."""

import collections
import re
import types

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import PATIENCE, assert_same, results

import tensorferry as ferry

NAMES = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64"
DTYPES = [np.dtype(d) for d in [*NAMES.split(), "complex64", "complex128", ml_dtypes.bfloat16]]


def read_only(array):
    array.flags.writeable = False
    return array


def unaligned(array):
    return np.frombuffer(b"x" + array.tobytes(), array.dtype, offset=1).reshape(array.shape)


def swapped(array):
    if array.dtype == ml_dtypes.bfloat16:  # It has only one byte order.
        return array
    return array.byteswap().view(array.dtype.newbyteorder())


LAYOUTS = {
    "contiguous": lambda array: array,
    "transposed": np.transpose,
    "reversed": lambda array: array[::-1] if array.ndim else array,
    "stepped": lambda array: array[..., ::2] if array.ndim else array,
    "broadcast": lambda array: np.broadcast_to(array, (2, *array.shape)),
    "read-only": read_only,
    "unaligned": unaligned,
    "byte-swapped": swapped,
    "byte-swapped and transposed": lambda array: swapped(array).T,
}


def random_array(dtype, shape, seed=0):
    """Any bit pattern, NaNs with payloads among them."""
    size = int(np.prod(shape)) * dtype.itemsize
    bits = np.random.default_rng(seed).integers(0, 2 if dtype.kind == "b" else 256, size, np.uint8)
    return bits.view(dtype).reshape(shape)


@st.composite
def tensors(draw):
    small = st.lists(st.integers(0, 4), max_size=4)
    large = st.tuples(st.integers(1, 300), st.integers(1, 300))
    shape = tuple(draw(small | large))
    array = random_array(draw(st.sampled_from(DTYPES)), shape, draw(st.integers(0, 1000)))
    return LAYOUTS[draw(st.sampled_from(list(LAYOUTS)))](array)


integers = st.integers(-(2**63), 2**63 - 1)
scalars = st.none() | st.booleans() | integers | st.floats() | st.text() | st.binary()
values = st.recursive(
    scalars | tensors(),
    lambda inner: (
        st.lists(inner, max_size=5)
        | st.lists(inner, max_size=5).map(tuple)
        | st.dictionaries(st.text(max_size=4) | integers, inner, max_size=5)
    ),
    max_leaves=12,
)


@given(value=values)
def test_any_value_survives_unchanged(echo_client, value):
    assert_same(echo_client.echo(value), value)


@given(sent=st.lists(tensors(), max_size=6))
def test_any_tensors_survive_in_flight_together(echo_client, sent):
    assert_same(results([echo_client.echo.submit(tensor) for tensor in sent]), sent)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_dtype_survives_in_every_layout(echo_client, layout):
    shapes = [(), (0,), (3, 0, 2), (5,), (3, 4, 5), (130, 131)]
    for dtype in DTYPES:
        for shape in shapes:
            tensor = LAYOUTS[layout](random_array(dtype, shape))
            assert_same(echo_client.echo(tensor), tensor)


def test_sizes_around_every_power_of_two_survive(echo_client):
    data = random_array(np.dtype("uint8"), (2**24 + 1,))
    for power in range(7, 25):
        for size in (2**power - 65, 2**power - 1, 2**power, 2**power + 1):
            assert_same(echo_client.echo(data[:size]), data[:size])


@pytest.mark.parametrize(
    "value",
    [
        [2**63 - 1, -(2**63), True, 1, 1.0, -0.0, float("inf"), float("nan")],
        ["", "a\0b", "żółw 🐢", b"", b"\0\xff"],
        ["é" * 300_000, b"\xfe" * 300_000],
        [[], (), {}, [()], ([],)],
        {"z": 0, 3: 1, "3": 2, "": 3, -(2**63): 4, "a": 5},
        {f"layer{i}": np.full(4, i, np.float32) for i in range(1000)},
        [np.full(5000, i) for i in range(1100)],
        list(range(100_000)),
        np.ones((1,) * 32),
    ],
    ids=["numbers", "text", "long", "empty", "keys", "small", "large", "leaves", "rank"],
)
def test_edge_values_survive(echo_client, value):
    assert_same(echo_client.echo(value), value)


def test_namedtuples_arrive_as_tuples_and_mappings_as_dicts(echo_client):
    point = collections.namedtuple("Point", "x y")(1, 2)
    sent = [point, collections.OrderedDict(b=1, a=2), types.MappingProxyType({"k": point})]
    assert_same(echo_client.echo(sent), [(1, 2), {"b": 1, "a": 2}, {"k": (1, 2)}])


def test_a_reordered_ordered_dict_keeps_its_new_order(echo_client):
    sent = collections.OrderedDict(a=1, b=2)
    sent.move_to_end("a")
    assert_same(echo_client.echo(sent), {"b": 2, "a": 1})


class Exporter:
    """Speaks DLPack and nothing else."""

    def __init__(self, array):
        self._array = array

    def __dlpack__(self, **options):
        return self._array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self._array.__dlpack_device__()


class OldExporter(Exporter):
    def __dlpack__(self, stream=None):
        return self._array.__dlpack__()


@pytest.mark.parametrize("exporter", [Exporter, OldExporter])
def test_any_dlpack_exporter_is_a_tensor(echo_client, exporter):
    array = np.arange(24, dtype=np.int16).reshape(4, 6)[1:, ::-2]
    assert_same(echo_client.echo(exporter(array)), array)


@pytest.mark.parametrize("size", [4, 1 << 20])
def test_sender_may_change_its_tensor_once_submit_returns(rig, size):
    gate = rig.gate()
    _, client = rig.serve(gate)
    tensor = np.empty(size, np.int32)
    futures = []
    for tag in range(6):
        tensor[:] = tag
        futures.append(client.f.submit(tensor))
    tensor[:] = -1
    gate.open()
    assert_same(results(futures), [np.full(size, tag, np.int32) for tag in range(6)])


@pytest.mark.parametrize("size", [4, 1 << 20])
def test_sender_may_change_its_tensor_before_there_is_a_connection(rig, size):
    address = rig.vacant_address()
    tensor = np.ones(size)
    future = rig.client(address).echo.submit(tensor)
    tensor[:] = -1
    rig.server(address).start()
    assert_same(future.result(PATIENCE), np.ones(size))


@pytest.mark.parametrize("size", [4, 1 << 20])
def test_handler_may_reuse_the_buffer_that_it_returned(rig, size):
    buffer = np.empty(size, np.int32)

    def fill(tag):
        buffer[:] = tag
        return buffer

    _, client = rig.serve(fill)
    got = results([client.f.submit(tag) for tag in range(8)])
    assert_same(got, [np.full(size, tag, np.int32) for tag in range(8)])


@pytest.mark.parametrize("size", [4, 1 << 16])
def test_handler_may_keep_and_change_its_arguments(rig, size):
    kept = []

    def keep(tensor):
        tensor += 1
        kept.append(tensor)
        return tensor

    server, client = rig.serve(keep)
    sent = [np.full(size, tag) for tag in range(50)]
    for tensor in sent:
        client.f(tensor)[:] = -1
    client.close()
    server.stop()
    assert_same(sent, [np.full(size, tag) for tag in range(50)])
    assert_same(kept, [np.full(size, tag + 1) for tag in range(50)])


def test_a_tensor_sent_twice_arrives_as_two(echo_client):
    tensor = np.zeros(10_000)
    first, second = echo_client.echo([tensor, tensor])
    first += 1
    assert_same(second, tensor)


class Picklable:
    def __reduce__(self):
        raise AssertionError("nothing may be pickled")


@pytest.mark.parametrize(
    "bad",
    [
        object(),
        Picklable(),
        {1, 2},
        len,
        np.zeros(2, "V3"),
        np.zeros(2, "datetime64[s]"),
        np.zeros(2, "i4,f4"),
        np.zeros(2, np.longdouble),
        {1.5: 0},
        {(1, 2): 0},
    ],
    ids=lambda bad: str(getattr(bad, "dtype", type(bad).__name__)),
)
def test_unsupported_object_is_a_type_error_with_its_path(local, bad):
    _, client = local.serve()
    for send in (client.f, client.f.submit):
        with pytest.raises(TypeError, match=re.escape('args[0]["obs"][2]')):
            send({"obs": [np.zeros(3), 1, bad]})
    assert client.f(1) == 1


def test_unsupported_keyword_argument_is_named(echo_client):
    with pytest.raises(TypeError, match=r"value.*\[1\]"):
        echo_client.echo(value=[0, object()])


def test_unsupported_result_fails_only_its_call(rig):
    _, client = rig.serve(lambda bad: {"out": [object()]} if bad else "fine")
    with pytest.raises(ferry.Error, match=re.escape('["out"][0]')):
        client.f(True)
    assert client.f(False) == "fine"


def nested(depth):
    return [nested(depth - 1)] if depth else 0


def test_deep_nests_survive(echo_client):
    assert echo_client.echo(nested(60)) == nested(60)


def test_values_past_a_limit_are_refused_with_that_limit(echo_client):
    cycle = []
    cycle.append(cycle)
    cases = [
        (nested(65), "64"),
        (cycle, "64"),
        (np.ones((1,) * 33), "32"),
        ([None] * (2**20 + 1), "1,?048,?576"),
    ]
    for value, limit in cases:
        with pytest.raises((TypeError, ValueError, ferry.ResourceExhausted), match=limit):
            echo_client.echo(value)
        assert echo_client.echo(1) == 1
