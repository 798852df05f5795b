"""ONNX Runtime's own traps, its loading, and its providers."""

import importlib.metadata
import os
import subprocess
import sys
import sysconfig
import tomllib
from pathlib import Path

import graphs
import numpy as np
import psutil
import pytest
from onnx import helper, numpy_helper
from support import PATIENCE, Child, assert_same, isolated

import tensorferry as ferry
from tensorferry.engines import CancelToken, OnnxRuntime
from tensorferry.engines._onnxruntime import native_engine

HAS_CUDA = any(importlib.metadata.distributions(name="onnxruntime-gpu"))
once = pytest.mark.parametrize("link", ["shm"])
ONES = np.ones(2, np.float32)


def compile_graph(source, **options):
    return native_engine(OnnxRuntime(**options)).compile(source)


def run(model, *inputs):
    return model.run(inputs, CancelToken())


HEAD = "g (int32[1] x, int32[1] y) => (int32[1] z)"
BRANCH = "b () => (int32[1] q) { q = Div(x, y) }"
FUNCTION = '<domain: "local", opset_import: ["": 18]> f (a, b) => (c) { c = Div(a, b) }'
TRUE = "Constant <value = bool {1}> ()"
DIVISIONS = {
    "branch": f"{HEAD} {{ c = {TRUE} z = If(c) <then_branch={BRANCH}, else_branch={BRANCH}> }}",
    "function": f"{HEAD} {{ z = local.f(x, y) }} {FUNCTION}",
    # Inside the loop, "w" is no longer the float outside it.
    "shadowed name": f"""{HEAD} <float[1] w = {{1}}, float[1] v = {{1}}, int64 n = {{1}}> {{
        z, unused = Loop(n, "", x, y) <body = b (int64 i, bool go, v, w) => (more, q, same) {{
            more = Identity(go)
            same = Identity(w)
            q = Div(v, w)
        }}> }}""",
    "unknown type": f"""{HEAD} {{
        a = BitwiseOr(x, x)
        b = BitwiseOr(y, y)
        z = Div(a, b) }}""",
    "unsorted nodes": f"{HEAD} {{ z = Div(a, b) a = Identity(x) b = Identity(y) }}",
}


@pytest.mark.parametrize("place", DIVISIONS)
@pytest.mark.parametrize("is_file", [False, True])
def test_division_is_guarded_wherever_it_stands(place, is_file, tmp_path):
    (path := tmp_path / "model.onnx").write_bytes(graphs.build(DIVISIONS[place]))
    model = compile_graph(str(path) if is_file else path.read_bytes())
    for x, y in [(1, 0), (-(2**31), -1)]:
        with pytest.raises(ferry.InvalidArgument, match="integer division by zero"):
            run(model, np.array([x], "i4"), np.array([y], "i4"))
    assert_same(run(model, np.array([-7], "i4"), np.array([2], "i4")), (np.array([-3], "i4"),))


@pytest.mark.parametrize("opset", [7, 11, 14, 18, 21])
@pytest.mark.parametrize(
    ("x_shape", "y_shape"), [((), ()), ((2, 3), ()), ((), (3,)), ((0, 2), (1,))]
)
def test_guard_keeps_shapes_in_every_opset(opset, x_shape, y_shape):
    x, y = np.full(x_shape, 9), np.full(y_shape, 2)
    types = [f"int64{list(array.shape) or ''}" for array in (x, y, x // y)]
    text = "g ({} x, {} y) => ({} z) {{ z = Div(x, y) }}".format(*types)
    assert_same(run(compile_graph(graphs.build(text, opset=opset)), x, y), (x // y,))


@pytest.mark.parametrize("divisor", [0, -1])
def test_constant_divisor_is_guarded_too(divisor):
    text = f"g (int64[1] x) => (int64[1] z) <int64[2] y = {{3, {divisor}}}> {{ z = Mod(x, y) }}"
    model = compile_graph(graphs.build(text.replace("[1] z", "[2] z")))
    with pytest.raises(ferry.InvalidArgument, match="integer division by zero"):
        run(model, np.array([-(2**63)]))


def test_optimizer_makes_no_division_that_the_guard_has_not_seen():
    text = f"{HEAD} <int32 one = {{1}}> {{ inverse = Div(one, y) z = Mul(inverse, x) }}"
    lowest = np.array([-(2**31)], "i4")
    assert_same(run(compile_graph(graphs.build(text)), lowest, np.array([-1], "i4")), (lowest,))


def test_integers_that_are_declared_as_floats_do_not_escape_the_guard():
    text = DIVISIONS["unknown type"].replace(HEAD, f"{HEAD} <float[1] a, float[1] b>")
    with pytest.raises(ferry.InvalidArgument, match="Type"):
        compile_graph(graphs.build(text))


UNTYPED = {
    18: f"g (T[1] x, T[1] y) => (T[1] z) {{ z = local.f(x, y) }} {FUNCTION}",
    13: "g (T[1] x, T[1] y) => (T[1] z) { z = Div(a, b) a = Identity(x) b = Identity(y) }",
}


@pytest.mark.parametrize("opset", UNTYPED)
def test_only_floats_of_unknown_type_may_be_divided_by_zero(opset):
    floats, ints = (
        compile_graph(graphs.build(UNTYPED[opset].replace("T[", f"{element}["), opset=opset))
        for element in ("float", "int32")
    )
    assert_same(run(floats, ONES[:1], 0 * ONES[:1]), (np.inf * ONES[:1],))
    for x, y in [(1, 0), (-(2**31), -1)]:
        with pytest.raises(ferry.InvalidArgument, match="integer division by zero"):
            run(ints, np.array([x], "i4"), np.array([y], "i4"))


@pytest.mark.parametrize("op", ["Max", "Min"])
def test_model_orders_large_ints(op):
    x, y = np.array([3_000_000_000, 1, 5, 7]), np.array([7, 3_000_000_000, 2**31, 1])
    expected = np.maximum(x, y) if op == "Max" else np.minimum(x, y)
    assert_same(run(compile_graph(graphs.binary(op, "int64")), x, y), (expected,))


def test_earlier_runs_do_not_shrink_max_bytes():
    model = compile_graph(graphs.ZEROS, max_bytes=64 << 20)
    held = []
    for mebibytes in 18, 38, 5, 63, 18:
        length = mebibytes << 18
        assert run(model, np.array([length]))[0].shape == (length,)
        held.append(run(model, np.array([2000])))  # It must not keep a larger block for itself.


def test_held_outputs_count_against_max_bytes_whichever_engines_came_between():
    held = run(compile_graph(graphs.ZEROS, max_bytes=31 << 20), np.array([5 << 20]))
    compile_graph(graphs.ADD)
    model = compile_graph(graphs.ZEROS, max_bytes=31 << 20)
    with pytest.raises(ferry.ResourceExhausted, match="max_bytes"):
        run(model, np.array([5 << 20]))
    del held
    assert run(model, np.array([5 << 20]))[0].shape == (5 << 20,)


@once
@isolated
def test_idle_memory_does_not_take_the_process_past_max_bytes(rig):
    model = compile_graph(graphs.ZEROS, max_bytes=64 << 20)
    before = psutil.Process().memory_info().rss
    for mebibytes in range(20, 64, 6):
        run(model, np.array([mebibytes << 18]))
        assert psutil.Process().memory_info().rss - before < 80 << 20


def test_run_that_passes_max_bytes_fails_and_frees_what_it_took():
    model = compile_graph(graphs.ZEROS, max_bytes=32 << 20)
    for _ in range(20):
        with pytest.raises(ferry.ResourceExhausted, match=r"max_bytes \(33554432\)"):
            run(model, np.array([16 << 20]))
        assert run(model, np.array([2 << 20]))[0].shape == (2 << 20,)
    assert run(compile_graph(graphs.ZEROS), np.array([16 << 20]))[0].shape == (16 << 20,)


@once
@isolated
def test_constants_of_a_graph_given_as_bytes_are_not_folded_past_the_limit(rig):
    text = """g () => (float y) <int64[1] n = {100000000}> {
        a = ConstantOfShape(n)
        y = ReduceMax <keepdims = 0> (a) }"""
    model = compile_graph(graphs.build(text), max_bytes=32 << 20)
    with pytest.raises(ferry.ResourceExhausted):
        run(model)


@pytest.mark.parametrize("place", ["initializer", "constant"])
def test_sparse_tensor_counts_as_dense_against_the_limit(place):
    model = graphs.parse("g () => (float y) { y = ReduceSum <keepdims = 0> (w) }")
    tensor = helper.make_sparse_tensor(
        numpy_helper.from_array(ONES, "w"), numpy_helper.from_array(np.arange(2)), [1024, 1024]
    )
    if place == "initializer":
        model.graph.sparse_initializer.append(tensor)
    else:
        model.graph.node.insert(0, helper.make_node("Constant", [], ["w"], sparse_value=tensor))
    with pytest.raises(ferry.ResourceExhausted, match="made dense"):
        compile_graph(model.SerializeToString(), max_bytes=3 << 20)
    assert run(compile_graph(model.SerializeToString(), max_bytes=32 << 20))[0] == 2


def doubling_functions(depth, last):
    head = '<domain: "local", opset_import: ["": 18, "local": 1]>'
    text = "g (float[2] x) => (float[2] y) { y = local.f0(x) }"
    for level in range(depth):
        callee = f"local.f{level + 1}"
        text += f"{head} f{level} (x) => (y) {{ t = {callee}(x) y = {callee}(t) }}"
    return graphs.build(f"{text} {head} f{depth} (x) => (y) {{ y = {last} }}")


def test_functions_count_as_inlined_against_the_limit():
    assert_same(run(compile_graph(doubling_functions(3, "Add(x, x)")), ONES), (256 * ONES,))
    with pytest.raises(ferry.ResourceExhausted, match="inlined"):
        compile_graph(doubling_functions(9, "Neg(x)"), max_bytes=1 << 20)
    with pytest.raises(ferry.InvalidArgument, match="call themselves"):
        compile_graph(doubling_functions(3, "local.f0(x)"))


@once
@isolated
def test_memory_stays_flat_over_many_shapes(rig):
    text = "g (float[n] x) => (float[n] y) { a = Neg(x) b = Add(a, x) y = Mul(a, b) }"
    model = compile_graph(graphs.build(text))
    zeros = np.zeros(20_000, np.float32)
    run(model, zeros)
    before = psutil.Process().memory_info().rss
    for length in range(len(zeros)):
        run(model, zeros[:length])
    assert psutil.Process().memory_info().rss - before < 3 << 20


def test_op_without_a_kernel_for_its_dtype_says_so():
    with pytest.raises(ferry.Error, match=r"lacks this op for this dtype.*Add") as caught:
        compile_graph(graphs.binary("Add", "bfloat16"))
    assert caught.value.code == ferry.Code.UNIMPLEMENTED


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("g (int4[2] x) => (int4[2] y) { y = Identity(x) }", 'input "x" has elements'),
        ("g (sparse_tensor(float[1]) x) => (float[1] y) { y = Neg(x) }", 'input "x" is not'),
        ("g (float[1] x) => (float[1] y, float[1] y) { y = Neg(x) }", "listed twice"),
        ("g (float[1] x) => () { y = Neg(x) }", "no outputs"),
    ],
)
def test_interface_that_tensors_cannot_carry_is_refused(text, message):
    with pytest.raises(ferry.InvalidArgument, match=message):
        compile_graph(graphs.build(text))


def test_file_that_is_no_model_is_named(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "text").write_text("version 1\n")
    with pytest.raises(ferry.NotFound, match="missing: No such file"):
        compile_graph(str(tmp_path / "missing"))
    for name in ("pipe", "text", ""):
        with pytest.raises(ferry.InvalidArgument, match=f"{tmp_path / name}: "):
            compile_graph(str(tmp_path / name))


def test_ferryd_serves_a_cached_model_by_a_relative_path(tmp_path, monkeypatch):
    path = graphs.cache_model(tmp_path, "Div").relative_to(tmp_path)
    monkeypatch.chdir(tmp_path)
    with Child(Path(sysconfig.get_path("scripts"), "ferryd"), path) as server:
        with ferry.Client(server.read_line(), timeout=PATIENCE) as client:
            assert_same(client.model(np.full(500, 2, "i4")), np.arange(500, dtype="i4") // 2)
        server.process.terminate()
        server.finish()


@pytest.mark.parametrize("provider", ["CPU", " cpu\n", "CPUExecutionProvider"])
def test_provider_may_be_spelled_loosely(provider):
    assert_same(run(compile_graph(graphs.ADD, provider=provider), ONES, ONES), (2 * ONES,))


@pytest.mark.parametrize("provider", ["", "gpu", "cpu:0", "cuda:", "cuda:-1", "cudax"])
def test_unknown_provider_is_refused_at_once(provider):
    with pytest.raises(ferry.InvalidArgument, match='"cpu", "cuda" or "cuda:N"'):
        OnnxRuntime(provider)


@pytest.mark.skipif(HAS_CUDA, reason="onnxruntime-gpu is installed")
def test_cuda_without_the_gpu_build_says_what_to_install():
    with pytest.raises(ferry.FailedPrecondition, match="pip install onnxruntime-gpu"):
        compile_graph(graphs.ADD, provider="cuda")


@pytest.mark.skipif(
    not (HAS_CUDA and os.path.exists("/dev/nvidiactl")), reason="needs a GPU and onnxruntime-gpu"
)
def test_cuda_gives_the_results_of_the_cpu():
    weights = np.random.default_rng(0).standard_normal((64, 8), np.float32)
    x = np.ones((4, 64), np.float32)
    model = compile_graph(graphs.linear(weights).SerializeToString(), provider="cuda:0")
    np.testing.assert_allclose(run(model, x)[0], x @ weights, rtol=1e-2, atol=1e-2)
    with pytest.raises(ferry.InvalidArgument, match="integer division by zero"):
        run(compile_graph(graphs.binary("Div", "int64"), provider="cuda"), *np.zeros((2, 1), int))


def test_without_the_library_calls_work_and_a_compile_says_what_to_install():
    source = f"""if True:
        sys.modules["onnxruntime"] = None
        import os, support, tensorferry as ferry
        os.environ.pop("FERRY_ONNXRUNTIME", None)
        with support.Rig("shm") as rig:
            print(rig.start(rig.server()).echo("works"))
        try:
            ferry.engines._onnxruntime.native_engine(None).compile({graphs.ADD!r})
        except ferry.FailedPrecondition as error:
            print(error)
    """
    with Child.python(source) as child:
        assert child.read_line() == "works"
        assert "pip install onnxruntime" in child.finish()


@once
@isolated
def test_environment_chooses_the_library(rig):
    os.environ["FERRY_ONNXRUNTIME"] = "libm.so.6"
    with pytest.raises(ferry.FailedPrecondition, match=r"libm\.so\.6 is not ONNX Runtime"):
        compile_graph(graphs.ADD)


@once
@isolated
def test_library_that_is_something_else_is_refused_and_the_right_one_still_loads(rig):
    with pytest.raises(ferry.FailedPrecondition, match=r"libm\.so\.6 is not ONNX Runtime"):
        compile_graph(graphs.ADD, library="libm.so.6")
    assert_same(run(compile_graph(graphs.ADD), ONES, ONES), (2 * ONES,))


OLD_LIBRARY = """
    static const char *version(void) { return VERSION; }
    static const void *base[] = {0, version};
    const void *OrtGetApiBase(void) { return base; }
"""


def test_release_before_the_one_that_the_extra_asks_for_is_refused(tmp_path):
    project = tomllib.loads((Path(__file__).parents[3] / "pyproject.toml").read_text())["project"]
    (requirement,) = project["optional-dependencies"]["onnx"]
    version = f"1.{int(requirement.rpartition('.')[2]) - 1}.9"
    library = str(tmp_path / "old.so")
    command = ["cc", "-shared", "-fPIC", f'-DVERSION="{version}"', "-xc", "-", "-o", library]
    subprocess.run(command, input=OLD_LIBRARY, text=True, check=True)
    source = f"""if True:
        import tensorferry as ferry
        engine = ferry.engines.OnnxRuntime(library={library!r})
        try:
            ferry.engines._onnxruntime.native_engine(engine).compile({graphs.ADD!r})
        except ferry.FailedPrecondition as error:
            print(error)
    """
    with Child.python(source) as child:
        message = child.finish()
    assert f"{version} is too old" in message
    assert f"pip install '{requirement}'" in message


@pytest.mark.parametrize(("given", "expected"), [(None, "1"), ("yes", "yes")])
def test_telemetry_is_off_unless_the_user_has_chosen(given, expected):
    source = f"""if True:
        import ctypes, os, tensorferry as ferry
        del os.environ["ORT_DISABLE_TELEMETRY"]
        if {given!r}: os.environ["ORT_DISABLE_TELEMETRY"] = {given!r}
        ferry.engines.OnnxRuntime()
        getenv = ctypes.CDLL(None).getenv
        getenv.restype = ctypes.c_char_p
        print(getenv(b"ORT_DISABLE_TELEMETRY").decode())
    """
    with Child.python(source) as child:
        assert child.finish().strip() == expected


def exit_status_of_fork(action):
    """The child leaves through the interpreter's whole exit, as an unwary one would."""
    if (pid := os.fork()) == 0:
        action()
        sys.exit(0)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def fork_after_loading():
    held = {"model": compile_graph(graphs.ZEROS)}
    held["output"] = run(held["model"], np.array([1 << 20]))[0]

    def in_child():
        assert not held["output"].any()
        with pytest.raises(ferry.FailedPrecondition, match="before the fork"):
            run(held["model"], np.array([1]))
        with pytest.raises(ferry.FailedPrecondition, match="spawn"):
            compile_graph(graphs.ADD)
        held.clear()

    assert exit_status_of_fork(in_child) == 0
    assert_same(run(held["model"], np.array([1])), (np.zeros(1, "f4"),))


def fork_before_loading():
    engine = native_engine(None)
    assert exit_status_of_fork(lambda: run(engine.compile(graphs.ADD), ONES, ONES)) == 0


@pytest.mark.parametrize("scenario", ["fork_after_loading", "fork_before_loading"])
def test_forked_child_neither_hangs_nor_harms_its_parent(scenario):
    with Child.of(globals()[scenario]) as child:
        child.finish()
