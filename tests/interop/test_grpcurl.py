"""grpcurl, which learns the services and their messages by reflection."""

import base64
import json
import re
import subprocess

import numpy as np
import pytest
from google.protobuf import descriptor_pb2
from support import PATIENCE, ROOT, Rig

import tensorferry as ferry

GRPCURL = ROOT / ".venv/peers/grpcurl/bin/grpcurl"
INFERENCE = "inference.GRPCInferenceService"
TOKEN = ("-H", "authorization: Bearer secret")


@pytest.fixture(scope="module")
def server():
    assert GRPCURL.exists(), f"{GRPCURL} is missing: run `make interop`"
    pair = ferry.Spec((2,), "float32")
    with Rig("tcp") as rig:
        server = rig.server(token="secret")
        server.bind("double", lambda x: 2 * x, 4, signature=(pair,), returns=pair)
        server.start()
        yield server


def grpcurl(server, *words, flags=TOKEN):
    command = [GRPCURL, "-plaintext", *flags, server.address, *words]
    return subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE, check=False)


def output(server, *words, flags=TOKEN):
    done = grpcurl(server, *words, flags=flags)
    assert done.returncode == 0, done.stderr
    return done.stdout


def call(server, method, /, **request):
    return json.loads(output(server, method, flags=(*TOKEN, "-d", json.dumps(request))))


def floats(text):
    return np.frombuffer(base64.b64decode(text), np.float32).tolist()


def test_every_route_is_listed_and_described(server):
    sources = "".join(path.read_text() for path in (ROOT / "src/frontend/grpc").glob("*.c"))
    routes = re.findall(r'\.path = (?:SERVICE )?"(?:/.*/)?(\w+)"', sources)
    assert sorted(re.findall(r"rpc (\w+)", output(server, "describe"))) == sorted(routes)
    assert output(server, "list").split() == [
        "grpc.health.v1.Health",
        "grpc.reflection.v1.ServerReflection",
        "grpc.reflection.v1alpha.ServerReflection",
        INFERENCE,
        "postman.RPC",
        "tensorflow.rpc.RpcService",
    ]
    watch = output(server, "describe", "grpc.health.v1.Health.Watch")
    assert "( .grpc.health.v1.HealthCheckRequest ) returns ( stream " in watch
    assert "not found" in grpcurl(server, "describe", "inference.Missing").stderr


def test_reflection_needs_the_token(server):
    assert "the server needs a token" in grpcurl(server, "list", flags=()).stderr


def test_health_follows_the_server(server):
    check = "grpc.health.v1.Health/Check"
    server.ready = False
    try:
        assert call(server, check) == {"status": "NOT_SERVING"}
        assert not call(server, f"{INFERENCE}/ServerReady").get("ready")
        assert not call(server, f"{INFERENCE}/ModelReady", name="double").get("ready")
    finally:
        server.ready = True
    assert call(server, check, service="double") == {"status": "SERVING"}
    assert call(server, f"{INFERENCE}/ModelReady", name="double") == {"ready": True}


def test_each_dialect_is_called_with_json(server):
    given = {
        "name": "x",
        "datatype": "FP32",
        "shape": [1, 2],
        "contents": {"fp32_contents": [1, 2]},
    }
    reply = call(server, f"{INFERENCE}/ModelInfer", model_name="double", inputs=[given])
    assert floats(reply["rawOutputContents"][0]) == [2, 4]
    config = call(server, f"{INFERENCE}/ModelConfig", name="double")["config"]
    assert config["input"] == [{"name": "x", "dataType": "TYPE_FP32", "dims": ["2"]}]

    given = {"dtype": "DT_FLOAT", "tensor_shape": {"dim": [{"size": 2}]}, "float_val": [3, 4]}
    reply = call(server, "tensorflow.rpc.RpcService/Call", method="double", input_tensors=[given])
    assert floats(reply["outputTensors"][0]["tensorContent"]) == [6, 8]
    (listed,) = call(server, "tensorflow.rpc.RpcService/List")["registeredMethods"]
    assert listed["outputSpecs"]["tensorSpecValue"]["dtype"] == "DT_FLOAT"

    data = base64.b64encode(np.float32([5, 6]).tobytes()).decode()
    given = {"vector": [{"array": {"scalar_type": 6, "shape": [2], "data": data}}]}
    reply = call(server, "postman.RPC/Call", function="double", inputs=given)
    assert floats(reply["outputs"]["array"]["data"]) == [10, 12]


def test_the_inference_schema_is_a_part_of_tritons(server, triton, tmp_path):
    output(server, "describe", INFERENCE, flags=(*TOKEN, "-protoset-out", tmp_path / "set"))
    (file,) = descriptor_pb2.FileDescriptorSet.FromString((tmp_path / "set").read_bytes()).file
    assert triton.run("compare_schema", file.SerializeToString().hex()) > 80
