"""What programs do with Triton's gRPC clients. test_triton.py has the server of the checks."""

import asyncio
import queue
import threading
import unittest

import ml_dtypes
import numpy as np
import tritonclient.grpc as triton
import tritonclient.grpc.aio
from google.protobuf import descriptor_pool
from load import Load
from tritonclient.grpc import service_pb2
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

PATIENCE = 30.0
CONTENTS = {
    "bool": "bool",
    **dict.fromkeys(("int8", "int16", "int32"), "int"),
    **dict.fromkeys(("uint8", "uint16", "uint32"), "uint"),
    "int64": "int64",
    "uint64": "uint64",
    "float32": "fp32",
    "float64": "fp64",
}
ROWS = np.arange(12, dtype=np.float32).reshape(6, 2)

connect = triton.InferenceServerClient


def inputs_of(**arrays):
    return [
        triton.InferInput(name, array.shape, np_to_triton_dtype(array.dtype)).set_data_from_numpy(
            array
        )
        for name, array in arrays.items()
    ]


def infer(client, model, wanted=(), **arrays):
    """The outputs by name, in the order of the reply."""
    outputs = [triton.InferRequestedOutput(name) for name in wanted]
    result = client.infer(model, inputs_of(**arrays), outputs=outputs, client_timeout=PATIENCE)
    return {output.name: result.as_numpy(output.name) for output in result.get_response().outputs}


def assert_same(got, **expected):
    assert list(got) == list(expected), got
    for name, array in expected.items():
        np.testing.assert_array_equal(got[name], array, strict=True)


def fails(code, text):
    return unittest.TestCase().assertRaisesRegex(
        InferenceServerException, rf"^\[StatusCode\.{code}\] .*{text}"
    )


def ports(tensors):
    return [(tensor.name, tensor.datatype, list(tensor.shape)) for tensor in tensors]


def texts(*rows):
    return np.array(rows, dtype=object)


def extremes(dtype):
    if dtype == "bool":
        return np.array([True, False])
    info = np.iinfo(dtype) if "int" in dtype else ml_dtypes.finfo(dtype)
    return np.array([info.min, info.max], dtype)


def check_the_server_and_its_models_are_ready(address):
    with connect(address) as client:
        assert client.is_server_live() and client.is_server_ready()
        assert client.get_server_metadata().name == "tensorferry"
        assert client.is_model_ready("stacked") and client.is_model_ready("stacked", "1")
        assert not client.is_model_ready("stacked", "2")
        assert not client.is_model_ready("missing") and not client.is_model_ready("echo")
        index = {model.name: model.state for model in client.get_model_repository_index().models}
        assert index["stacked"] == "READY" and "echo" not in index


def check_metadata_names_the_tensors_and_shows_the_batch_axis(address):
    with connect(address) as client:
        plain = client.get_model_metadata("plain")
        assert (plain.name, list(plain.versions)) == ("plain", ["1"])
        assert ports(plain.inputs) == [("a", "FP32", [-1, 2]), ("b", "FP32", [-1, 2])]
        assert ports(plain.outputs) == [("sum", "FP32", [-1, 2]), ("difference", "FP32", [-1, 2])]
        stacked = client.get_model_metadata("stacked")
        assert ports(stacked.inputs) == [("x", "FP32", [-1, 2])]
        assert ports(stacked.outputs) == [("OUTPUT0", "FP32", [-1]), ("OUTPUT1", "FP32", [-1, 2])]
        nested = client.get_model_metadata("nested", as_json=True)
        assert [each["name"] for each in nested["inputs"]] == ["obs.x", "obs.pair.0", "scale"]


def check_the_configuration_has_the_batch_size(address):
    with connect(address) as client:
        for name, batch_size, dims in [
            ("plain", 0, [-1, 2]),
            ("stacked", 4, [2]),
            ("joined", 4, [2]),
            ("time_major", 0, [-1, -1]),
        ]:
            config = client.get_model_config(name).config
            assert (config.name, config.max_batch_size) == (name, batch_size)
            assert config.HasField("dynamic_batching") == (batch_size > 0)
            assert list(config.input[0].dims) == list(config.output[-1].dims) == dims
        config = client.get_model_config("shout", as_json=True)["config"]
        assert config["input"][0]["data_type"] == "TYPE_STRING"


def check_batch_axes_and_padding_are_the_servers_business(address):
    with connect(address) as client:
        assert ports(client.get_model_metadata("columns").inputs) == [("x", "FP32", [-1, 2])]
        assert_same(infer(client, "columns", x=ROWS), OUTPUT0=ROWS[:, 0] - ROWS[:, 1])
        steps = ROWS.reshape(2, 6)
        assert_same(infer(client, "time_major", x=steps), OUTPUT0=steps.cumsum(0))
        assert_same(infer(client, "padded", x=ROWS), OUTPUT0=ROWS + 8)


def check_inputs_go_by_name_and_outputs_can_be_chosen(address):
    with connect(address) as client:
        one = np.ones_like(ROWS)
        assert_same(infer(client, "plain", b=one, a=ROWS), sum=ROWS + 1, difference=ROWS - 1)
        assert_same(infer(client, "plain", ["difference"], a=ROWS, b=one), difference=ROWS - 1)
        assert list(infer(client, "plain", ["difference", "sum"], a=ROWS, b=one))[1] == "sum"
        result = client.infer("plain", inputs_of(a=ROWS, b=one), "1", request_id="7", priority=1)
        response = result.get_response()
        assert (response.model_name, response.model_version, response.id) == ("plain", "1", "7")


def check_nests_and_scalars_have_names_too(address):
    with connect(address) as client:
        arrays = {"obs.pair.0": ROWS[1], "obs.x": ROWS[2]}
        for scale in (np.array(2, np.float32), np.array([2], np.float32)):
            got = infer(client, "nested", scale=scale, **arrays)
            assert_same(
                got, **{"y.0": ROWS[1] * 2 + ROWS[2], "y.1": np.array(7), "tag": texts(b"t")}
            )


def check_a_leading_axis_is_the_rows_of_a_batch(address):
    with connect(address) as client:
        for rows in (ROWS[:1], ROWS, np.tile(ROWS, (500, 1)), ROWS[1]):
            assert_same(infer(client, "stacked", x=rows), OUTPUT0=rows.sum(-1), OUTPUT1=-rows)
        assert_same(infer(client, "joined", x=ROWS), OUTPUT0=ROWS * 2)


def check_bytes_reach_handlers_as_their_signature_says(address):
    with connect(address) as client:
        words = texts("é".encode(), b"", b"abc")
        loud = texts("É".encode(), b"", b"ABC")
        assert_same(infer(client, "shout", text=words), OUTPUT0=loud)
        assert_same(infer(client, "shout", text=words[:, None]), OUTPUT0=loud)
        got = infer(client, "split", **{"text:0": texts(b"\xff \0")})
        assert_same(got, OUTPUT0=texts(b"\xff", b"\0"))
        assert_same(infer(client, "split", **{"text:0": texts(b"")}), OUTPUT0=texts())
        with fails("INVALID_ARGUMENT", "not UTF-8"):
            infer(client, "shout", text=texts(b"\xff"))


def check_every_datatype_travels_raw(address):
    with connect(address) as client:
        for dtype in (*CONTENTS, "float16", "bfloat16"):
            array = extremes(dtype)
            assert_same(infer(client, f"flip_{dtype}", x=array), OUTPUT0=array[::-1])
        large = np.arange(5 << 20, dtype=np.int32)
        assert_same(infer(client, "flip_int32", x=large), OUTPUT0=large[::-1])


def check_bytes_are_arrays_of_text(address):
    with connect(address) as client:
        array = texts(b"", "é".encode(), b"ends\0")
        for model in "flip_str", "flip_bytes":
            assert_same(infer(client, model, x=array), OUTPUT0=array[::-1])
        assert_same(infer(client, "flip_bytes", x=texts(b"\xff")), OUTPUT0=texts(b"\xff"))


def check_typed_contents_work_like_raw_ones(address):
    def infer_typed(model, name, array, field):
        request = service_pb2.ModelInferRequest(model_name=model)
        tensor = request.inputs.add(
            name=name, datatype=np_to_triton_dtype(array.dtype), shape=array.shape
        )
        getattr(tensor.contents, f"{field}_contents").extend(array.ravel().tolist())
        return {
            "y": triton.InferResult(client._client_stub.ModelInfer(request)).as_numpy("OUTPUT0")
        }

    with connect(address) as client:
        for dtype, field in CONTENTS.items():
            array = extremes(dtype)
            assert_same(infer_typed(f"flip_{dtype}", "x", array, field), y=array[::-1])
        assert_same(infer_typed("stacked", "x", ROWS, "fp32"), y=ROWS.sum(1))
        assert_same(infer_typed("shout", "text", texts(b"a", b"b"), "bytes"), y=texts(b"A", b"B"))


def check_async_infer_calls_back(address):
    done = queue.Queue()
    with connect(address) as client:
        for number in range(40):
            client.async_infer(
                "joined",
                inputs_of(x=ROWS + number),
                lambda result, error: done.put(error or result),
                request_id=str(number),
            )
        results = [done.get(timeout=PATIENCE) for _ in range(40)]
    assert sorted(int(result.get_response().id) for result in results) == list(range(40))
    for result in results:
        assert (result.as_numpy("OUTPUT0") == (ROWS + int(result.get_response().id)) * 2).all()


def check_the_asyncio_client_works(address):
    async def main():
        async with tritonclient.grpc.aio.InferenceServerClient(address) as client:
            assert await client.is_model_ready("stacked")
            calls = [client.infer("stacked", inputs_of(x=row[None])) for row in ROWS]
            return [result.as_numpy("OUTPUT1")[0] for result in await asyncio.gather(*calls)]

    assert (asyncio.run(main()) == -ROWS).all()


def check_a_stream_answers_in_order_and_outlives_errors(address):
    done = queue.Queue()
    with connect(address) as client:
        client.start_stream(lambda result, error: done.put(error or result))
        for model in ("stacked", "missing", "fail", "joined"):
            client.async_stream_infer(model, inputs_of(x=ROWS), request_id=model)
        first, missing, failed, last = (done.get(timeout=PATIENCE) for _ in range(4))
    assert first.get_response().id == "stacked" and (first.as_numpy("OUTPUT1") == -ROWS).all()
    assert 'no method "missing"' in missing.message() and "ZeroDivisionError" in failed.message()
    assert (last.as_numpy("OUTPUT0") == ROWS * 2).all()


def check_errors_name_their_cause(address):
    with connect(address) as client:
        with fails("NOT_FOUND", 'the nearest are "stacked"'):
            infer(client, "stackd", x=ROWS)
        with fails("NOT_FOUND", "only version 1"):
            client.get_model_metadata("stacked", "3")
        with fails("FAILED_PRECONDITION", "needs a signature"):
            infer(client, "echo", value=ROWS)
        with fails("INVALID_ARGUMENT", r'"x" must be FP32\[-1, 2\], not FP64\[6, 2\]'):
            infer(client, "stacked", x=ROWS.astype(np.float64))
        with fails("INVALID_ARGUMENT", 'the input "b" is missing'):
            infer(client, "plain", a=ROWS)
        with fails("INVALID_ARGUMENT", 'no output "product"; it has "sum", "difference"'):
            infer(client, "plain", ["product"], a=ROWS, b=ROWS)
        with fails("UNKNOWN", "ZeroDivisionError"):
            infer(client, "fail", x=ROWS)
        with fails("UNIMPLEMENTED", "classification"):
            top = triton.InferRequestedOutput("OUTPUT0", class_count=1)
            client.infer("joined", inputs_of(x=ROWS), outputs=[top])
        with fails("UNIMPLEMENTED", "shared_memory_region"):
            client.infer("joined", [inputs_of(x=ROWS)[0].set_shared_memory("region", ROWS.nbytes)])
        with fails("UNIMPLEMENTED", ""):
            client.load_model("stacked")
        assert_same(infer(client, "joined", x=ROWS), OUTPUT0=ROWS * 2)


def time_out(address):
    with connect(address) as client, fails("DEADLINE_EXCEEDED", ""):
        client.infer("f", inputs_of(value=ROWS), client_timeout=0.3)


def check_the_order_of_the_inputs_does_not_decide_whether_there_are_rows(address):
    k = np.float32([2])
    with connect(address) as client:
        for x in (np.float32([3, 4]), np.float32([[3, 4]])):
            for arrays in ({"x": x, "k": k}, {"k": k, "x": x}):
                assert infer(client, "weigh", [], **arrays)["OUTPUT0"].tolist() == (2 * x).tolist()
        with fails("INVALID_ARGUMENT", "must be FP32"):
            infer(client, "weigh", [], k=k, x=np.ones((3, 2), np.float32))


def infer_securely(address, ca, token):
    with connect(address, ssl=True, root_certificates=ca) as client:
        with fails("UNAUTHENTICATED", ""):
            client.infer("f", inputs_of(value=ROWS))
        headers = {"authorization": f"Bearer {token}"}
        return client.infer("f", inputs_of(value=ROWS), headers=headers).as_numpy("OUTPUT0").shape


def infer_floats(address, model, wanted, inputs):
    with connect(address) as client:
        arrays = {name: np.array(rows, np.float32) for name, rows in inputs.items()}
        return {name: y.tolist() for name, y in infer(client, model, wanted, **arrays).items()}


def describe(address, model):
    with connect(address) as client:
        metadata = client.get_model_metadata(model)
        return ports(metadata.inputs) + ports(metadata.outputs)


# Sequences and streams. test_triton_streams.py has their server.

held = []  # Clients that stay connected from one function to the next.
reading = threading.Event()
blocks = queue.Queue()


def connect_alone(address):
    """Clients of one process otherwise share a connection."""
    return connect(address, channel_args=[("grpc.use_local_subchannel_pool", 1)])


def disconnect():
    reading.set()
    while held:
        held[-1].stop_stream(cancel_requests=True)
        held.pop().close()


def step(client, x, sequence_id, model="total", **flags):
    options = {f"sequence_{name}": flag for name, flag in flags.items()}
    inputs = inputs_of(x=np.float32(x))
    result = client.infer(
        model, inputs, sequence_id=sequence_id, client_timeout=PATIENCE, **options
    )
    return result.as_numpy("OUTPUT0").tolist()


def open_stream(client):
    """Returns a function that gives the next result or error."""
    done = queue.Queue()
    client.start_stream(lambda result, error: done.put(error or result))
    return lambda: done.get(timeout=PATIENCE)


def summary_of(answer):
    if isinstance(answer, InferenceServerException):
        return answer.message()
    response, output = answer.get_response(), answer.as_numpy("OUTPUT0")
    assert "triton_final_response" in response.parameters
    is_final = response.parameters["triton_final_response"].bool_param
    return [response.id, None if output is None else output.tolist(), is_final]


def describe_scheduling(address, model):
    with connect(address) as client:
        config = client.get_model_config(model).config
        assert "sequence" in client.get_server_metadata().extensions
    return {
        "scheduler": config.WhichOneof("scheduling_choice"),
        "sequences": config.sequence_batching.oldest.max_candidate_sequences,
        "decoupled": config.model_transaction_policy.decoupled,
        "inputs": [each.name for each in config.input],
    }


def take_steps(address, model):
    """Leaves the sequence "7" open, with two rows."""
    held.append(client := connect_alone(address))
    assert step(client, [[1, 2]], 7, model, start=True) == [[1, 2]]
    assert step(client, [[1, 1], [5, 5]], "7", model, start=True) == [[1, 1], [5, 5]]
    assert step(client, [[1, 2]], 7, model) == [[2, 4]]
    assert step(client, [[1, 1], [1, 1]], "7", model) == [[2, 2], [6, 6]]
    assert step(client, [[3, 3]], 7, model, start=True) == [[3, 3]]
    assert step(client, [[1, 1]], 7, model, end=True) == [[4, 4]]
    assert step(client, [[1, 1]], 8, model, start=True, end=True) == [[1, 1]]
    with connect_alone(address) as other:
        for caller, sequence_id in ((client, 7), (client, 8), (client, 9), (other, "7")):
            with fails("FAILED_PRECONDITION", "start it with sequence_start"):
                step(caller, [[1, 1], [1, 1]], sequence_id, model)


def break_sequences(address, model):
    pair = [[1, 1], [1, 1]]
    with connect(address) as client:
        for code, text, x in (
            ("UNKNOWN", "negative", [[1, 1], [-1, 1]]),
            ("INVALID_ARGUMENT", "must be FP32", [[1, 1, 1], [1, 1, 1]]),
            ("INVALID_ARGUMENT", "rows", [[1, 1]]),
        ):
            assert step(client, pair, 1, model, start=True) == pair
            with fails(code, text):
                step(client, x, 1, model)
            with fails("FAILED_PRECONDITION", "had a step that failed"):
                step(client, pair, 1, model)
        with fails("FAILED_PRECONDITION", "give a sequence_id"):
            step(client, pair, 0, model)
        with fails("INVALID_ARGUMENT", "up to 1024 bytes"):
            step(client, pair, "x" * 1025, model, start=True)
        assert step(client, pair, 1, "stateless") == pair


def pipeline_steps(address, steps):
    """Sends all of the steps, each (x, options), before it reads."""
    with connect(address) as client:
        receive = open_stream(client)
        for x, options in steps:
            client.async_stream_infer("total", inputs_of(x=np.float32(x)), **options)
        return [summary_of(receive()) for _ in steps]


def pipeline_large_steps(address, sizes):
    with connect(address) as client:
        receive = open_stream(client)
        for index, size in enumerate(sizes):
            inputs = inputs_of(x=np.zeros(size, np.uint8))
            client.async_stream_infer("sizes", inputs, sequence_id=1, sequence_start=index == 0)
        return [receive().as_numpy("OUTPUT0").item() for _ in sizes]


def read_items(address, requests):
    """All that comes for the requests, each (model, n, options), until the stream ends."""
    answers = []
    with connect(address) as client:
        client.start_stream(lambda result, error: answers.append(error or result))
        for model, n, options in requests:
            client.async_stream_infer(model, inputs_of(n=np.int64([n])), **options)
        client.stop_stream()
    return [summary_of(answer) for answer in answers]


def read_items_with_asyncio(address, n):
    async def requests():
        yield {"model_name": "count", "inputs": inputs_of(n=np.int64([n]))}

    async def read():
        async with triton.aio.InferenceServerClient(address) as client:
            answers = client.stream_infer(requests(), stream_timeout=PATIENCE)
            return [summary_of(error or result) async for result, error in answers]

    return asyncio.run(read())


def infer_without_stream(address):
    with connect(address) as client, fails("UNIMPLEMENTED", "async_stream_infer"):
        infer(client, "count", n=np.int64([1]))


def stall(address):
    def take(result, error):
        reading.wait(PATIENCE)
        blocks.put(error or int(result.as_numpy("OUTPUT0")[0]))

    reading.clear()
    held.append(client := connect(address))
    client.start_stream(take)
    client.async_stream_infer("blocks", inputs_of(n=np.int64([0])))


def resume_and_cancel(count):
    reading.set()
    firsts = [blocks.get(timeout=PATIENCE) for _ in range(count)]
    held[-1].stop_stream(cancel_requests=True)
    return firsts


_loads = []


def start_load(addresses):
    """The channels have no policy for retries, and their calls do not wait for a connection."""
    options = [
        ("grpc.lb_policy_name", "round_robin"),
        ("grpc.use_local_subchannel_pool", 1),
        ("grpc.enable_http_proxy", 0),
        ("grpc.initial_reconnect_backoff_ms", 100),
        ("grpc.max_reconnect_backoff_ms", 100),
    ]

    def connect():
        client = triton.InferenceServerClient(f"ipv4:{','.join(addresses)}", channel_args=options)

        def call(number):
            given = triton.InferInput("numbers", [1, 1], "INT64")
            given.set_data_from_numpy(np.int64([[number]]))
            return client.infer("tag", [given]).as_numpy("OUTPUT0")[0].tolist()

        return call

    _loads.append(Load(connect))


def await_answers_from(pid):
    _loads[-1].await_answers_from(pid)


def finish_load():
    return _loads.pop().finish()


def compare_schema(serialized):
    """Holds a FileDescriptorProto, in hex, to Triton's own. Returns how many fields it has."""
    ours = descriptor_pool.DescriptorPool().AddSerializedFile(bytes.fromhex(serialized))
    pool = descriptor_pool.Default()

    def facts(field):
        kind = field.message_type or field.enum_type
        is_repeated = field.is_repeated if hasattr(field, "is_repeated") else field.label == 3
        return field.name, field.json_name, field.type, is_repeated, kind and kind.full_name

    def compare(message):
        theirs = pool.FindMessageTypeByName(message.full_name)
        for field in message.fields:
            assert facts(field) == facts(theirs.fields_by_number[field.number]), field.full_name
        return len(message.fields) + sum(map(compare, message.nested_types))

    for enum in ours.enum_types_by_name.values():
        theirs = pool.FindEnumTypeByName(enum.full_name).values_by_number
        assert all(value.name == theirs[value.number].name for value in enum.values)
    return sum(map(compare, ours.message_types_by_name.values()))
