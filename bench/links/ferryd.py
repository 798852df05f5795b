"""ONNX models served by ferryd, and ONNX Runtime called directly."""

import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from bench.child import answer, orders
from bench.links import Link
from bench.links.ours import connect
from bench.processes import BenchError
from bench.work import Call, Mlp, WrongResult

FERRYD = Path(sys.executable).with_name("ferryd")
ENCODER = "Xenova/all-MiniLM-L6-v2"
TOKENS = 32


def become_ferryd(model: Path | None, *flags: str) -> NoReturn:
    """Answers the parent with the address. The process stays the one that it stops and ends."""
    to_json = subprocess.Popen(["sed", 's/.*/"&"/; q'], stdin=subprocess.PIPE)
    os.dup2(to_json.stdin.fileno(), sys.__stdout__.fileno())
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())
    os.execv(FERRYD, [FERRYD, *([f"work={model}"] if model else []), *flags])


class FerrydMlp(Link[Mlp]):
    def serve(self, work: Mlp, directory: Path) -> None:
        import onnx

        model = onnx.parser.parse_model(f"""<ir_version: 9, opset_import: ["": 18]>
            mlp (float[n, {work.length}] x) => (float[n, {work.reply_length}] y) {{
                a = MatMul(x, w0)
                b = Relu(a)
                c = MatMul(b, w1)
                d = Relu(c)
                y = MatMul(d, w2)
            }}""")
        for index, weights in enumerate(work.weights()):
            model.graph.initializer.append(onnx.numpy_helper.from_array(weights, f"w{index}"))
        onnx.save(model, directory / "mlp.onnx")
        flags = ("--batch-size", str(work.batch_size), "--op-threads", "1")
        become_ferryd(directory / "mlp.onnx", *flags)

    def connect(self, work: Mlp, address: str) -> Call:
        return connect(address)["work"]


def fetch_encoder(file: str = "onnx/model.onnx") -> Path:
    import huggingface_hub

    try:
        return Path(huggingface_hub.hf_hub_download(ENCODER, file))
    except OSError as error:
        raise BenchError(f"cannot fetch {ENCODER}: {error}") from None


def sentences(count: int) -> dict[str, Any]:
    """Random tokens, a different row for each client."""
    ids = np.random.default_rng(0).integers(1000, 30000, (count, TOKENS))
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids}


def call_directly(model: Path, count: int, expected: Path) -> None:
    """Saves its results, and then for each order of some seconds answers the time for a row."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    inputs = sentences(count)
    np.save(expected, session.run(None, inputs)[0])
    answer("ready")
    for seconds in orders():
        start = time.perf_counter()
        batches = 0
        while time.perf_counter() < start + seconds:
            session.run(None, inputs)
            batches += 1
        answer((time.perf_counter() - start) / batches / count)


def call_encoder(address: str, count: int, row: int, expected: Path) -> None:
    """For each order of a number, calls that often, and answers when it began and ended."""
    call = connect(address)["work"]
    inputs = [tokens[row] for tokens in sentences(count).values()]
    wanted = np.load(expected)[row]
    answer("ready")
    for calls in orders():
        start = time.monotonic()
        for _ in range(calls):
            reply = call(*inputs)
        end = time.monotonic()
        if not np.allclose(reply, wanted, atol=1e-4):
            raise WrongResult(f"client {row} got other embeddings than ONNX Runtime's own")
        answer((start, end))
