"""Messages that no stock client would write, sent to ferryd beside clients that behave."""

import functools
import re
import struct
from pathlib import Path

import graphs
import grpc
import numpy as np
import onnx
import postman
import pytest
from grpc import StatusCode
from servers import FERRYD, WEIGHTS, serving
from support import PATIENCE

import tensorferry as ferry

TENSORFLOW = "/tensorflow.rpc.RpcService/Call"
INFERENCE = "/inference.GRPCInferenceService/ModelInfer"
ROW = np.arange(4, dtype=np.float32)
DATA = ROW.tobytes()


def varint(number):
    number %= 1 << 64
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def field(number, *content):
    if content and isinstance(content[0], int):
        return varint(number << 3) + varint(*content)
    return varint(number << 3 | 2) + varint(sum(map(len, content))) + b"".join(content)


def for_tensorflow(shape=(4,), data=DATA, dtype=1):
    axes = field(2, *(field(2, field(1, length)) for length in shape))
    return field(1, b"linear") + field(2, field(1, dtype), axes, field(4, data))


def for_inference(shape=(1, 4), data=DATA, dtype=b"FP32"):
    tensor = field(5, field(1, b"x"), field(2, dtype), field(3, *map(varint, shape)))
    return field(1, b"linear") + tensor + field(7, data)


def for_postman(shape=(4,), data=DATA, dtype=6, depth=1):
    array = field(1, field(1, dtype), field(2, *map(varint, shape)), field(3, data))
    return field(1, b"linear") + functools.reduce(lambda x, _: field(2, x), range(depth + 1), array)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    model = tmp_path_factory.mktemp("models") / "linear.onnx"
    onnx.save(graphs.linear(WEIGHTS), model)
    with serving(FERRYD, model, "--batch-size", "8") as server:
        yield server


@pytest.fixture
def channel(server):
    """Afterwards the channel and a native client still work, and the server has not grown."""

    def peak_bytes():
        status = Path(f"/proc/{server.process.pid}/status").read_text()
        return int(re.search(r"VmHWM:\s*(\d+) kB", status)[1]) << 10

    with grpc.insecure_channel(server.address) as channel, ferry.Client(server.address) as client:
        client.connect(timeout=PATIENCE)
        before = peak_bytes()
        yield channel
        assert peak_bytes() - before < 64 << 20
        assert (client.linear(ROW, timeout=PATIENCE) == ROW @ WEIGHTS).all()
        for path, request in [(TENSORFLOW, for_tensorflow()), (INFERENCE, for_inference())]:
            assert (ROW @ WEIGHTS).tobytes() in channel.unary_unary(path)(request, timeout=PATIENCE)


INVALID, EXHAUSTED = StatusCode.INVALID_ARGUMENT, StatusCode.RESOURCE_EXHAUSTED
GROUPS = b"\x7b" * 100_000  # Each byte opens one more level.
UNARY = {
    "tensorflow truncated": (for_tensorflow()[:-1], INVALID, "malformed CallRequest"),
    "tensorflow nested": (GROUPS, INVALID, "malformed CallRequest"),
    "tensorflow size": (for_tensorflow(data=DATA[4:]), INVALID, "needs 16 bytes, but has 12"),
    "tensorflow huge": (for_tensorflow((10**9,), b""), EXHAUSTED, "send the elements"),
    "tensorflow strings": (for_tensorflow((999,) * 3, b"", 7), EXHAUSTED, "send the elements"),
    "tensorflow overflow": (for_tensorflow((1 << 62, 8), b""), INVALID, "no tensor can have"),
    "tensorflow dtype": (for_tensorflow(dtype=21), INVALID, "dtype 21 is not supported"),
    "inference truncated": (for_inference()[:-1], INVALID, "malformed ModelInferRequest"),
    "inference nested": (GROUPS, INVALID, "malformed ModelInferRequest"),
    "inference size": (for_inference((2, 4)), INVALID, "needs 32 bytes, but has 16"),
    "inference huge": (for_inference((10**12, 4)), INVALID, "but has 16"),
    "inference rows": (for_inference((70_000, 4), DATA * 70_000), EXHAUSTED, "--max-pending"),
    "inference dtype": (for_inference(dtype=b"FP8"), INVALID, "not FP8[1, 4]"),
}
STREAMED = {
    "cut array": (field(1, b"linear") + field(2, field(2, b"\x0a\x7f")), "malformed ArrayNest"),
    "nested": (for_postman(depth=3000), "deeper than the limit"),
    "size": (for_postman(data=struct.pack("f", 1)), "needs 16 bytes, but has 4"),
    "huge": (for_postman((10**12,)), "but has 16"),
    "wide": (field(1, b"linear") + field(2, field(2) * 2_000_000), "limit of 1048576 leaves"),
    "dtype": (for_postman(dtype=13), "scalar type 13 is not supported"),
}


@pytest.mark.parametrize("case", UNARY)
def test_a_bad_request_gets_its_status(channel, case):
    request, code, text = UNARY[case]
    path = TENSORFLOW if case.startswith("tensorflow") else INFERENCE
    with pytest.raises(grpc.RpcError) as caught:
        channel.unary_unary(path)(request, timeout=PATIENCE)
    assert caught.value.code() == code
    assert text in caught.value.details()


def stream(channel, *requests):
    call = channel.stream_stream(postman.PATH, response_deserializer=postman.Response.FromString)
    return call(iter(requests), timeout=PATIENCE)


@pytest.mark.parametrize("case", STREAMED)
def test_bad_inputs_get_an_error_and_postmans_stream_goes_on(channel, case):
    request, text = STREAMED[case]
    refused, answered = stream(channel, request, for_postman())
    assert refused.error.message.startswith("ValueError: ")
    assert text in refused.error.message
    assert answered.outputs.array.data == (ROW @ WEIGHTS).tobytes()


def test_what_is_no_request_ends_postmans_stream(channel):
    with pytest.raises(grpc.RpcError) as caught:
        list(stream(channel, for_postman()[:-1]))
    assert caught.value.code() == INVALID
    assert "malformed CallRequest" in caught.value.details()
