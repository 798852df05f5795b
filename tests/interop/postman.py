"""A stand-in for postman's client, on grpcio. postman itself is not on PyPI."""

import asyncio
import builtins
import queue

import grpc
import torch
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format

PATH = "/postman.RPC/Call"

SCHEMA = """
name: "postman.proto"
message_type {
  name: "Array"
  field { number: 1 name: "scalar_type" type: TYPE_INT32 }
  field { number: 2 name: "shape" type: TYPE_INT64 label: LABEL_REPEATED options { packed: true } }
  field { number: 3 name: "data" type: TYPE_BYTES }
}
message_type {
  name: "Nest"
  field { number: 1 name: "array" type_name: ".Array" }
  field { number: 2 name: "vector" type_name: ".Nest" label: LABEL_REPEATED }
  field { number: 3 name: "map" type_name: ".Nest.MapEntry" label: LABEL_REPEATED }
  nested_type {
    name: "MapEntry"
    field { number: 1 name: "key" type: TYPE_STRING }
    field { number: 2 name: "value" type_name: ".Nest" }
    options { map_entry: true }
  }
}
message_type {
  name: "Request"
  field { number: 1 name: "function" type: TYPE_STRING }
  field { number: 2 name: "inputs" type_name: ".Nest" }
}
message_type {
  name: "Response"
  field { number: 1 name: "outputs" type_name: ".Nest" }
  field { number: 2 name: "error" type_name: ".Response.Error" }
  nested_type { name: "Error" field { number: 1 name: "message" type: TYPE_STRING } }
}
"""

_file = descriptor_pool.DescriptorPool().AddSerializedFile(
    text_format.Parse(SCHEMA, descriptor_pb2.FileDescriptorProto()).SerializeToString()
)
Request = message_factory.GetMessageClass(_file.message_types_by_name["Request"])
Response = message_factory.GetMessageClass(_file.message_types_by_name["Response"])

DTYPES = {
    **dict(enumerate([torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64])),
    **dict(enumerate([torch.float16, torch.float32, torch.float64], 5)),
    **dict(enumerate([torch.complex64, torch.complex128, torch.bool], 9)),
    15: torch.bfloat16,
    **dict(enumerate([torch.uint16, torch.uint32, torch.uint64], 27)),
}


def _fill(nest, value):
    nest.SetInParent()
    if isinstance(value, torch.Tensor):
        nest.array.scalar_type = next(code for code in DTYPES if DTYPES[code] == value.dtype)
        nest.array.shape.extend(value.shape)
        nest.array.data = value.reshape(-1).view(torch.uint8).numpy().tobytes()
    elif isinstance(value, dict):
        for key, item in value.items():
            _fill(nest.map[key], item)
    else:
        for item in value or ():
            _fill(nest.vector.add(), item)


def _read(nest):
    if nest.HasField("array"):
        assert nest.array.HasField("data")  # postman would follow a null pointer.
        data = torch.UntypedStorage.from_buffer(nest.array.data, dtype=torch.uint8)
        flat = torch.empty(0, dtype=DTYPES[nest.array.scalar_type]).set_(data)
        return flat.reshape(tuple(nest.array.shape))
    if nest.map:
        return {key: _read(nest.map[key]) for key in sorted(nest.map)}
    return tuple(map(_read, nest.vector))


class Client:
    """Has one stream. `send` and `receive` are the halves of a call."""

    def __init__(self, address):
        self._channel = grpc.insecure_channel(address, [("grpc.max_receive_message_length", -1)])
        self._requests = queue.SimpleQueue()

    def connect(self, deadline_sec=60):
        stream = self._channel.stream_stream(PATH, Request.SerializeToString, Response.FromString)
        requests = iter(self._requests.get, None)
        self._responses = stream(requests, timeout=deadline_sec, wait_for_ready=True)

    def send(self, name, *args):
        request = Request(function=name)
        _fill(request.inputs, args)
        self._requests.put(request)

    def receive(self):
        response = next(self._responses)
        if not response.HasField("error"):
            return _read(response.outputs)
        name, colon, rest = response.error.message.partition(": ")
        kind = getattr(builtins, name, None) if colon else None
        if isinstance(kind, type) and issubclass(kind, BaseException):
            raise kind(rest)
        raise RuntimeError(response.error.message)

    def close(self):
        self._requests.put(None)
        self._channel.close()

    def __getattr__(self, name):
        def call(*args):
            self.send(name, *args)
            return self.receive()

        return call


def call_at_once(address, name, arguments, timeout):
    """As postman's AsyncClient: each call in flight has a stream, which stays open after it."""

    async def call(stream, argument):
        request = Request(function=name)
        _fill(request.inputs, (argument,))
        await stream.write(request)
        return _read((await stream.read()).outputs)

    async def call_all():
        async with grpc.aio.insecure_channel(address) as channel:
            opener = channel.stream_stream(PATH, Request.SerializeToString, Response.FromString)
            streams = [opener(timeout=timeout) for _ in arguments]
            return await asyncio.gather(*map(call, streams, arguments))

    return asyncio.run(call_all())
