"""Our protobuf reader and writer beside Google's. They are private, so they are built here."""

import ctypes
import subprocess

import graphs
import onnx
import pytest
from google.protobuf import empty_pb2, message, unknown_fields
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st
from support import ROOT

import tensorferry as ferry
from tensorferry import _native

VARINT, FIXED64, BYTES, GROUP, FIXED32 = 0, 1, 2, 3, 5


class Span(ctypes.Structure):
    _fields_ = (("data", ctypes.c_void_p), ("size", ctypes.c_size_t))


class Field(ctypes.Structure):
    _fields_ = (
        ("number", ctypes.c_uint32),
        ("type", ctypes.c_uint),
        ("integer", ctypes.c_uint64),
        ("bytes", Span),
        ("whole", Span),
    )


class Reader(ctypes.Structure):
    _fields_ = (("rest", Span), ("damage", ctypes.c_char_p))


class Writer(ctypes.Structure):
    _fields_ = (("written", Span), ("capacity", ctypes.c_size_t), ("has_failed", ctypes.c_bool))


@pytest.fixture(scope="module")
def wire(tmp_path_factory):
    path = tmp_path_factory.mktemp("proto") / "wire.so"
    sources = (ROOT / "src/proto").glob("*.c")
    includes = (f"-I{ROOT / folder}" for folder in ("include", "src"))
    subprocess.run(["cc", "-shared", "-fPIC", *includes, *sources, "-o", path], check=True)
    library = ctypes.CDLL(path)
    library.ferry_proto_next.restype = ctypes.c_bool
    library.ferry_proto_begin.restype = ctypes.c_size_t
    return library


def read_ours(wire, data):
    reader, field = Reader(Span(ctypes.cast(data, ctypes.c_void_p), len(data))), Field()
    fields = []
    while wire.ferry_proto_next(ctypes.byref(reader), ctypes.byref(field)):
        content = ctypes.string_at(field.bytes.data, field.bytes.size)
        fields.append((field.number, field.type, content if field.type == BYTES else field.integer))
    return None if reader.damage else fields


def read_googles(data):
    try:
        parsed = empty_pb2.Empty.FromString(data)
    except message.DecodeError:
        return None
    fields = unknown_fields.UnknownFieldSet(parsed)
    return [(field.field_number, field.wire_type, field.data) for field in fields]


def write_ours(wire, fields):
    writer = ctypes.pointer(Writer())
    for number, kind, content in fields:
        if kind == BYTES:
            mark = wire.ferry_proto_begin(writer, number)
            wire.ferry_proto_append(writer, content, ctypes.c_size_t(len(content)))
            wire.ferry_proto_end(writer, ctypes.c_size_t(mark))
        elif kind == VARINT:
            wire.ferry_proto_put_varint(writer, number, ctypes.c_uint64(content))
        else:  # We read fixed-width fields, but write none.
            raw = content.to_bytes(4 if kind == FIXED32 else 8, "little")
            wire.ferry_proto_append_varint(writer, ctypes.c_uint64(number << 3 | kind))
            wire.ferry_proto_append(writer, raw, ctypes.c_size_t(len(raw)))
    written = writer.contents.written
    data = ctypes.string_at(written.data, written.size)
    ctypes.CDLL(None).free(ctypes.c_void_p(written.data))
    return data


numbers = st.integers(1, 2**29 - 1)
contents = st.binary() | st.sampled_from([127, 128, 16383, 16384]).map(lambda size: b"x" * size)
messages = st.lists(
    st.tuples(numbers, st.sampled_from([VARINT, FIXED64]), st.integers(0, 2**64 - 1))
    | st.tuples(numbers, st.just(FIXED32), st.integers(0, 2**32 - 1))
    | st.tuples(numbers, st.just(BYTES), contents),
    max_size=6,
)
edits = st.lists(
    st.tuples(st.integers(0, 999), st.integers(0, 2), st.binary(max_size=2)), max_size=3
)


def edited(data, changes):
    for place, removed, inserted in changes:
        place %= len(data) + 1
        data = data[:place] + inserted + data[place + removed :]
    return data


@given(messages)
def test_both_read_what_we_write(wire, fields):
    data = write_ours(wire, fields)
    assert read_googles(data) == read_ours(wire, data) == fields


@settings(max_examples=1000)
@given(messages, edits)
def test_both_agree_on_damaged_messages(wire, fields, changes):
    data = edited(write_ours(wire, fields), changes)
    expected = read_googles(data)
    has_group = any(kind == GROUP for _, kind, _ in expected or ())
    assert read_ours(wire, data) == (None if has_group else expected)


def name_of(dim):
    name = dim.dim_param
    return name if isinstance(name, str) and name and "\0" not in name else None


def describe_googles(values):
    described = {}
    for value in values:
        tensor = value.type.tensor_type
        shape = [
            dim.dim_value if dim.HasField("dim_value") else name_of(dim) for dim in tensor.shape.dim
        ]
        if not tensor.HasField("shape"):
            described[value.name] = True
            continue
        dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
        described[value.name] = ferry.Spec(shape, "str" if dtype.kind == "O" else dtype)
    return described


def has_external_data(parsed):
    if isinstance(parsed, onnx.TensorProto) and (parsed.external_data or parsed.data_location):
        return True
    return any(
        has_external_data(child)
        for field, content in parsed.ListFields()
        if field.message_type
        for child in ([content] if isinstance(content, message.Message) else content)
    )


@settings(max_examples=200, suppress_health_check=list(HealthCheck))
@given(st.sampled_from([graphs.ADD, graphs.ENDLESS, *graphs.models_that_name("f").values()]), edits)
def test_model_that_both_accept_is_the_same_to_both(data, changes):
    data = edited(data, changes)
    try:
        loaded = _native.load_model(b"model", data, None)
        model = onnx.ModelProto.FromString(data)
    except (ferry.InvalidArgument, message.DecodeError, UnicodeError):
        assume(not changes)
        raise
    assert dict(zip(loaded["parameters"], loaded["signature"], strict=True)) == describe_googles(
        model.graph.input
    )
    outputs = describe_googles(model.graph.output)
    returns = {loaded["result_name"]: loaded["returns"]} if len(outputs) == 1 else loaded["returns"]
    assert loaded["returns"] is None if True in outputs.values() else returns == outputs
    assert loaded["has_external_data"] or not has_external_data(model)
