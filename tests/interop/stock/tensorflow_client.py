"""What programs do with TensorFlow's RPC client. test_tensorflow.py has the server."""

import collections
import itertools
import site
import unittest

import numpy as np
import tensorflow as tf
from tensorflow.python.distribute.experimental.rpc import rpc_ops

DTYPES = (
    *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("float16", "bfloat16", "float32", "float64", "complex64", "complex128"),
)
TIMEOUT_MS = 30_000
Span = collections.namedtuple("Span", "stop start")

expect = unittest.TestCase()
_numbers = itertools.count()


def connect(address):
    # Clients of one name and address replace each other.
    name = f"client{next(_numbers)}"
    return tf.distribute.experimental.rpc.Client.create("grpc", address, name, TIMEOUT_MS)


def assert_same(got, expected):
    tf.nest.assert_same_structure(got, expected)
    for left, right in zip(tf.nest.flatten(got), tf.nest.flatten(expected), strict=True):
        right = tf.convert_to_tensor(right)
        assert (left.dtype, left.shape) == (right.dtype, right.shape), (left, right)
        assert np.array_equal(left.numpy(), right.numpy()), (left, right)


def call(client, name, args, like):
    """Calls with the `output_specs` of the nest `like`, and expects that nest."""
    specs = tf.nest.map_structure(tf.type_spec_from_value, like)
    assert_same(client.call(name, args, output_specs=specs).get_value(), like)


def assert_fails(pending, code, text):
    got, message = pending.get_error()
    assert not pending.is_ok()
    assert got == code and text in message.numpy().decode(), (got, message)


def check_listed_methods_block_or_return_futures(address):
    client = connect(address)
    assert_same(client.add_blocking(tf.constant(2), tf.constant(3)), 5)
    futures = [client.add(number, 1) for number in range(50)]
    assert_same([future.get_value() for future in futures], list(range(1, 51)))


def check_a_client_need_not_list(address):
    client = rpc_ops.GrpcClient(address, "unlisted", list_registered_methods=False)
    call(client, "add", [2, 3], tf.constant(5))


def check_every_dtype_and_shape_comes_back(address):
    client = connect(address)
    random = np.random.default_rng(0)
    for name, shape in itertools.product(DTYPES, [(), (1,), (2, 0), (3, 700)]):
        dtype = tf.as_dtype(name).as_numpy_dtype
        bits = random.integers(0, 2 if name == "bool" else 256, (*shape, 16), np.uint8)
        array = bits[..., : np.dtype(dtype).itemsize].copy().view(dtype).reshape(shape)
        with np.errstate(invalid="ignore"):
            tensor = tf.constant(np.where(array == array, array, np.zeros((), dtype)))
        call(client, "echo", [tensor], tensor)
        call(client, "describe", [tensor], tf.constant(f"{name}{list(shape)}"))


def check_large_tensors_pass_flow_control(address):
    tensor = tf.range(900_000, dtype=tf.float32)
    client = connect(address)
    call(client, "echo", [tensor], tensor)
    # Over the limit on implied elements, which does not apply, since the client sends them all.
    call(client, "describe", [tf.zeros([40, 1 << 18])], tf.constant("float32[40, 262144]"))


def check_nests_keep_their_form(address):
    step = {"reward": tf.constant(0.5), "obs": (tf.ones([3, 2]), [tf.constant([1, 2], tf.uint8)])}
    expected = {"total": tf.constant(9.5), "parts": [tf.ones([3, 2]) * 2, (tf.constant("seen"),)]}
    client = connect(address)
    assert_same(client.step_blocking(step, 2.0), expected)
    call(client, "step", [step, 2.0], expected)


def check_strings_travel_as_scalars_and_as_tensors(address):
    client = connect(address)
    assert_same(client.greet_blocking("wörld", b"\xff\0"), ("hello WÖRLD", b"\0\xff"))
    assert_fails(client.greet(b"\xff", b""), tf.errors.INVALID_ARGUMENT, "not UTF-8")
    for strings in ("", ["a"], [["a", ""], [b"\xff", "d"]], tf.zeros([0], tf.string)):
        call(client, "echo", [tf.constant(strings)], tf.constant(strings))


def check_a_spec_of_strings_takes_a_string_tensor(address):
    client = connect(address)
    for words, expected in [(["é", "", "bc\0"], ["É", "", "BC\0"]), ([], [])]:
        got = client.upper_blocking(tf.constant(words, tf.string))
        assert_same(got, tf.constant(expected, tf.string))


def check_8_bit_floats_travel(address):
    client = connect(address)
    for name in "float8_e4m3fn", "float8_e5m2":
        tensor = tf.constant([1.5, -2], getattr(tf.dtypes.experimental, name))
        call(client, "describe", [tensor], tf.constant(f"{name}[2]"))
        call(client, "echo", [tensor], tensor)


def check_a_method_may_take_and_return_nothing(address):
    client = connect(address)
    assert client.reset_blocking() is None
    assert client.call("reset").is_ok()
    assert client.call("reset").get_value() is None


def check_methods_without_a_signature_take_flat_arguments(address):
    client = connect(address)
    assert not hasattr(client, "count")
    expected = [tf.constant(3, tf.int64), tf.constant(1.5, tf.float64), tf.constant(True)]
    call(client, "count", [{"b": 1, "a": [2, 3]}], expected)
    assert_same(client.length_blocking([1, 2], 3), 3)  # It has `returns`.


def check_specs_that_cannot_be_listed_cost_only_their_method(address):
    client = connect(address)
    assert not hasattr(client, "by_number") and not hasattr(client, "deep")
    call(client, "by_number", [{10: 1, 9: 5}], tf.constant(4))
    call(client, "deep", [7], tf.constant(0, tf.int64))
    assert_same(client.sparse_blocking({"absent": (), "x": 1}), {"absent": (), "x": 1})


def check_batched_methods_take_one_row_or_several(address):
    client = connect(address)
    assert_same(client.norm_blocking(tf.constant([3.0, 4.0])), 5.0)
    assert_same(client.scale_blocking(tf.ones([10, 2]), 0.5), tf.fill([10, 2], 0.5))


def check_calls_work_inside_a_tf_function(address):
    client = connect(address)

    @tf.function
    def total(count):
        result = tf.constant(0)
        for number in tf.range(count):
            result = tf.ensure_shape(client.add(result, number).get_value(), [])
        return result

    assert_same(total(tf.constant(5)), 10)


def check_errors_have_tensorflows_codes(address):
    client = connect(address)
    invalid = tf.errors.INVALID_ARGUMENT
    assert_fails(client.call("missing"), invalid, "missing is not registered.")
    assert_fails(client.call("add", [1]), invalid, "takes 2 tensors, not 1")
    assert_fails(client.add(1, 2.0), invalid, "args[1] must be int32[], not float32[]")
    assert_fails(client.call("echo", [tf.constant([1], tf.qint8)]), invalid, "dtype 11")
    with expect.assertRaisesRegex(tf.errors.UnknownError, "KeyError: 'é 100%'"):
        client.call("fail").get_value()
    with expect.assertRaises(tf.errors.InvalidArgumentError):
        client.add_blocking(tf.constant([1]), 2)
    assert_same(client.add_blocking(1, 2), 3)


def time_out(address):
    client = connect(address)
    assert_fails(client.call("f", [1], timeout_in_ms=300), tf.errors.DEADLINE_EXCEEDED, "")


def call_with_row(address, name, row):
    client = connect(address)  # Its methods do not keep it alive.
    return getattr(client, f"{name}_blocking")(tf.constant(row)).numpy().tolist()


def make_functions():
    """What a program registers with its server."""
    number, rows = tf.TensorSpec([], tf.int32), tf.TensorSpec([None, 2], tf.float32)
    total = tf.Variable(0)

    @tf.function(input_signature=[number])
    def add(amount):
        total.assign_add(amount)

    @tf.function(input_signature=[{"rows": rows, "tag": tf.TensorSpec([], tf.string)}, number])
    def nested(step, times):
        sums = tf.reduce_sum(step["rows"], axis=1)
        return {"tag": step["tag"] + "!", "parts": [tf.cast(sums, tf.bfloat16), (times > 1,)]}

    @tf.function(input_signature=[tf.TensorSpec([None], tf.string)])
    def join(words):
        return tf.strings.reduce_join(words)

    return {
        "add": add,
        "read": tf.function(lambda: total.read_value()),
        "nested": nested,
        "join": join,
        "span": tf.function(lambda x: x.stop - x.start, input_signature=[Span(number, number)]),
        "size": tf.function(lambda x: tf.size(x), input_signature=[tf.TensorSpec(None)]),
        "split": tf.function(lambda: tf.strings.split("a b")),
        "square": tf.function(lambda x: x * x).get_concrete_function(number),
    }


def use_functions(address):
    client = connect(address)
    assert client.add_blocking(2) is None and client.add(3).is_ok()
    assert_same(client.read_blocking(), 5)
    assert_same(
        client.nested({"rows": tf.ones([3, 2]), "tag": "a"}, 2).get_value(),
        {"tag": "a!", "parts": [tf.constant([2, 2, 2], tf.bfloat16), (True,)]},
    )
    assert_same(client.join_blocking(tf.constant(["a", "b"])), "ab")
    assert_same(client.span_blocking(Span(stop=7, start=2)), 5)
    assert_same(client.size_blocking(tf.zeros([2, 3])), 6)
    assert_same(client.square_blocking(4), 16)
    call(client, "split", [], tf.constant(["a", "b"]))


def move_a_server(site_packages, directory):
    """The same functions and client lines, on TensorFlow's server and then on ours."""
    stock = tf.distribute.experimental.rpc.Server.create("grpc", f"unix:{directory}/stock")
    for name, function in make_functions().items():
        stock.register(name, function)
    stock.start()
    use_functions(f"unix:{directory}/stock")

    site.addsitedir(site_packages)  # After this environment's own packages.
    import tensorferry as ferry

    with ferry.Server("127.0.0.1:0") as server:
        for name, function in make_functions().items():
            server.bind(name, function)
        norm = tf.function(lambda x: tf.norm(x, axis=1), input_signature=[tf.TensorSpec([None, 2])])
        server.bind("stacked", norm, batch_size=4)
        server.bind("joined", norm, batch_size=4, collate="concat")
        swap = tf.function(lambda x: x[::-1], input_signature=[tf.TensorSpec([2, None])])
        server.bind("swap", swap, batch_size=4, in_axes=1, out_axes=1)
        server.start()
        use_functions(server.address)
        client = connect(server.address)
        assert_same(client.stacked_blocking(tf.constant([3.0, 4.0])), 5.0)
        assert_same(client.joined_blocking(tf.constant([[3.0, 4.0]])), tf.constant([5.0]))
        with ferry.Client(server.address) as native:
            assert native.add(amount=1) is None and native.read() == 6
            assert native.swap(np.float32([1, 2])).tolist() == [2, 1]
            assert native.join(["a", "b"]) == native.join(np.array([b"a", b"b"])) == b"ab"
            assert native.split().tolist() == [b"a", b"b"]


def send_tensors(site_packages):
    """As values of our own client."""
    site.addsitedir(site_packages)
    import tensorferry as ferry

    with ferry.Server("127.0.0.1:0") as server:
        server.bind("echo", lambda value: value)
        server.bind("double", lambda rows: tf.constant(rows) * 2, batch_size=4)
        server.start()
        with ferry.Client(server.address, timeout=TIMEOUT_MS / 1000) as client:
            for dtype in DTYPES:
                for shape in [(), (0, 2), (300, 3)]:
                    sent = tf.ones(shape, dtype)
                    arrived = client.echo(sent)
                    assert (type(arrived), arrived.dtype.name) == (np.ndarray, dtype)
                    assert_same(ferry.like(sent, arrived), sent)
            assert client.double(tf.Variable([1.0, 2.0])).tolist() == [2, 4]
            texts = Span(tf.constant(b"\xff\0"), tf.constant([[b"a\0"], [b""]]))
            one, several = client.echo(texts)
            assert (one, several.tolist()) == (b"\xff\0", [[b"a\0"], [b""]])
            assert_same(ferry.like(texts, (one, several)), texts)
            for value, advice in [
                (tf.ragged.constant([[1], []]), "to_tensor"),
                (tf.sparse.from_dense([1, 0]), "to_dense"),
                (tf.Variable(1).handle, "dtype resource"),
            ]:
                with expect.assertRaisesRegex(TypeError, rf"args\[0\]: cannot send .*{advice}"):
                    client.echo(value)
            with expect.assertRaisesRegex(TypeError, "inside a tf.function"):
                tf.function(lambda x: client.echo(x), autograph=False)(tf.ones(1))


def miss_a_result(address):
    client = connect(address)
    for _ in range(2):
        assert client.reset_blocking() is None
        with expect.assertRaisesRegex(tf.errors.InvalidArgumentError, "Incorrect number of output"):
            client.negate_blocking(1)
    call(client, "negate", [1], tf.constant(-1))
    assert client.last().is_ok()
