"""ONNX's own backend suite: each case that ONNX Runtime runs is served, with the same result."""

import ctypes
import re
import warnings

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, numpy_helper
from support import Rig

import tensorferry as ferry

NARROW_INTS = re.compile(r"\(u?int[24]\)")


@pytest.fixture
def local():
    with Rig("shm") as rig:
        yield rig


def collect_cases():
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")  # Its cases overflow on purpose.
        from onnx.backend.test.case import node

        return node.collect_testcases(None)


def as_argument(given):
    if isinstance(given, TensorProto):
        return numpy_helper.to_array(given)
    if isinstance(given, list):
        return list(map(as_argument, given))
    return None if given is None else np.asarray(given)


def as_text(given):
    """An empty array of objects does not say that it is one of strings."""
    is_object = isinstance(given, np.ndarray) and given.dtype == object
    return given.astype(np.dtypes.StringDType()) if is_object else given


def is_foreign(array):
    """Whether its dtype is one of ml_dtypes', which ONNX Runtime's binding takes only as bits."""
    return isinstance(array, np.ndarray) and array.dtype.type.__module__ == "ml_dtypes"


def as_ort_value(array):
    if not is_foreign(array):
        return onnxruntime.OrtValue.ortvalue_from_numpy(array)
    bits = array.view(f"u{array.itemsize}")
    element = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
    return onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type(bits, element)


def as_array(value):
    dtype = onnx.helper.tensor_dtype_to_np_dtype(value.element_type())
    bits = ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes())
    return np.frombuffer(bits, dtype).reshape(value.shape())


def run_directly(session, feeds):
    types = [port.type for port in (*session.get_inputs(), *session.get_outputs())]
    if not any(re.search("float8|bfloat16", each) for each in types):
        return session.run(None, feeds)
    values = {name: as_ort_value(array) for name, array in feeds.items()}
    return list(map(as_array, session.run_with_ort_values(None, values)))


def assert_alike(got, expected):
    if isinstance(expected, list):
        assert type(got) is list
        for pair in zip(got, expected, strict=True):
            assert_alike(*pair)
    elif expected is None:
        assert got is None
    elif expected.dtype.kind == "O":
        assert (got.shape, got.tolist()) == (expected.shape, expected.tolist())
    else:
        assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
        assert got.tobytes() == expected.tobytes(), f"{got} != {expected}"


def draws_numbers(case):
    """Each session starts from another seed."""
    return case.name.startswith("test_bernoulli")


def test_what_onnx_runtime_runs_is_served_with_the_same_result(local, tmp_path):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    server = local.server()
    runs = []
    for case in collect_cases():
        (path := tmp_path / f"{case.name}.onnx").write_bytes(case.model.SerializeToString())
        names = [each.name for each in case.model.graph.input]
        feeds = dict(zip(names, map(as_argument, case.data_sets[0][0]), strict=True))
        try:
            session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
            ports = (*session.get_inputs(), *session.get_outputs())
            is_narrow = any(NARROW_INTS.search(port.type) for port in ports)
            expected = None if is_narrow else run_directly(session, feeds)
        except Exception as error:
            assert "[ONNXRuntimeError]" in str(error), case.name
            continue
        if is_narrow:
            with pytest.raises(ferry.InvalidArgument, match="under 8 bits"):
                ferry.Computation.load(path)
        else:
            server.bind(case.name, ferry.Computation.load(path))
            runs.append((case, feeds, expected))
    assert len(runs) > 1700

    client = local.start(server)
    failures = {}
    for case, feeds, expected in runs:
        try:
            result = getattr(client, case.name)(**{key: as_text(feeds[key]) for key in feeds})
            got = [result] if len(expected) == 1 else list(result.values())
            if draws_numbers(case):
                got, expected = (list(map(np.zeros_like, each)) for each in (got, expected))
            assert_alike(got, expected)
        except (ferry.Error, AssertionError) as error:
            failures[case.name] = str(error)[:300]
    assert failures == {}
