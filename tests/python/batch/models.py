"""Serving small models, and asking ONNX Runtime what they give."""

import math

import numpy as np
import onnxruntime
from support import results, wait_for_pending

import tensorferry as ferry


class CountingEngine(ferry.engines.OnnxRuntime):
    def __init__(self):
        super().__init__()
        self.runs = []

    def run(self, program, inputs, cancel):
        self.runs.append(len(inputs[0]))
        return super().run(program, inputs, cancel)


def serve(rig, path, batch_size=4, **options):
    options.setdefault("max_wait", math.inf)
    return rig.serve(ferry.Computation.load(path), batch_size, **options)


def random(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def all_waiting(server, client, calls):
    """The results of calls, each a tuple of arguments, that all waited before any ran."""
    with server.paused("f"):
        futures = [client.f.submit(*call) for call in calls]
        wait_for_pending(server, "f", len(calls))
    return results(futures)


def reference(path):
    """A function that gives the model's outputs, as a served computation arranges them."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    session = onnxruntime.InferenceSession(path, options)

    def run(*args):
        outputs = session.run(
            None, {i.name: a for i, a in zip(session.get_inputs(), args, strict=True)}
        )
        names = [output.name for output in session.get_outputs()]
        return outputs[0] if len(outputs) == 1 else dict(zip(names, outputs, strict=True))

    return run


def assert_close(got, expected):
    if isinstance(expected, dict):
        assert list(got) == list(expected)
        for key, item in expected.items():
            assert_close(got[key], item)
        return
    assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_allclose(got, expected, rtol=1e-4, atol=2e-5)
