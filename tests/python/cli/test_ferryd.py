"""ferryd and `ferry serve model.onnx`, as real processes."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import sysconfig
from pathlib import Path

import certificates
import graphs
import numpy as np
import onnx
import psutil
import pytest
from support import PATIENCE, ROOT, Child, assert_same, eventually, results

import tensorferry as ferry

FERRYD = Path(sysconfig.get_path("scripts"), "ferryd")
PROGRAMS = {"ferryd": (FERRYD,), "ferry serve": (sys.executable, "-m", "tensorferry", "serve")}
WEIGHTS = np.arange(12, dtype=np.float32).reshape(4, 3)
ROWS = np.arange(32, dtype=np.float32).reshape(8, 4)

both = pytest.mark.parametrize("program", PROGRAMS.values(), ids=PROGRAMS)


@pytest.fixture(autouse=True)
def models(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("FERRY_ONNXRUNTIME", raising=False)
    onnx.save(graphs.linear(WEIGHTS), "linear.onnx")
    Path("divide.onnx").write_bytes(graphs.binary("Div", "int32"))
    Path("endless.onnx").write_bytes(graphs.ENDLESS)
    Path("zeros.onnx").write_bytes(graphs.ZEROS)


@contextlib.contextmanager
def serving(*arguments, program=(FERRYD,), status=0, **options):
    """Gives the process and a client, and checks how it ends after SIGTERM."""
    with Child(*program, *arguments) as server:
        server.address = server.read_line()
        with ferry.Client(server.address, timeout=PATIENCE, **options) as client:
            yield server, client
        server.process.terminate()
        server.finish(status)


def run_to_end(*arguments, program=(FERRYD,)):
    return subprocess.run([*program, *arguments], capture_output=True, text=True, timeout=PATIENCE)


def count(client, method, name):
    return client.stats()["methods"][method][name]


@both
def test_calls_are_batched_and_checked_against_the_graph(program):
    with serving("linear.onnx", "-b", "8", "--max-wait", "inf", program=program) as (
        server,
        client,
    ):
        assert_same(results([client.linear.submit(row) for row in ROWS]), list(ROWS @ WEIGHTS))
        assert count(client, "linear", "batches") == 1
        assert client.methods()["linear"]["signature"] == (ferry.Spec((4,), "float32"),)
        with pytest.raises(ferry.InvalidArgument, match=r"float32\[4\]"):
            client.linear(np.ones(5, np.float32))
        assert f"serving linear on {server.address}" in server.errors


@both
@pytest.mark.parametrize("is_careful", [True, False])
def test_rows_are_checked_and_bad_calls_fail_alone_unless_flags_say_no(program, is_careful):
    sums = """g (float[n, 4] x) => (float[n, 4] y) {
        axis = Constant <value = int64 {0}> ()
        y = CumSum(x, axis) }"""
    Path("sums.onnx").write_bytes(graphs.build(sums))
    flags = () if is_careful else ("--no-check-rows", "--no-retry-alone")
    arguments = ("sums.onnx", "divide.onnx", "-b", "2", "--max-wait", "inf", *flags)
    with serving(*arguments, program=program) as (server, client):
        second = results([client.sums.submit(row) for row in ROWS[:2]])[1]
        assert_same(second, ROWS[1] if is_careful else ROWS[0] + ROWS[1])
        good, bad = client.divide.submit(6, 3), client.divide.submit(6, 0)
        assert isinstance(bad.exception(PATIENCE), ferry.InvalidArgument)
        assert (good.exception(PATIENCE) is None) == is_careful
        if is_careful:
            eventually(lambda: '"sums" runs one call at a time' in server.errors)


@both
def test_model_with_a_fixed_batch_starts_beside_one_that_is_batched(program):
    Path("one.onnx").write_bytes(
        graphs.build("g (float[1, 4] x) => (float[1, 4] y) { y = Neg(x) }")
    )
    arguments = ("linear.onnx", "one.onnx", "--batch-size", "8", "--max-wait", "inf")
    with serving(*arguments, program=program) as (server, client):
        assert_same(results([client.linear.submit(row) for row in ROWS]), list(ROWS @ WEIGHTS))
        assert_same(client.one(ROWS[1]), -ROWS[1])
        eventually(lambda: '"one" runs unbatched' in server.errors)


@both
def test_models_take_their_names_from_files_or_from_the_user(program):
    os.mkdir("lr=0.1")
    shutil.copy("linear.onnx", "lr=0.1/Best.ONNX")
    targets = ("lr=0.1/Best.ONNX", "net = linear.onnx", "--collate", "Concat", "-b", "3")
    with serving(*targets, "--provider", "CPU", program=program) as (_, client):
        assert sorted(client.methods()) == ["Best", "net"]
        assert_same(client.net(x=ROWS), ROWS @ WEIGHTS)


@both
def test_call_over_the_message_limit_is_refused(program):
    with serving("linear.onnx", "--max-message-bytes", "1.5 kib", program=program) as (_, client):
        with pytest.raises(ferry.ResourceExhausted, match="limit of 1536;"):
            client.linear(np.ones((100, 4), np.float32))
        assert_same(client.linear(ROWS), ROWS @ WEIGHTS)
    refused = run_to_end("linear.onnx", "--max-message-bytes", "4XB", program=program)
    assert refused.returncode == 2
    assert "a size, such as 512MiB" in refused.stderr


def test_no_python_is_in_the_process():
    with serving("linear.onnx") as (server, client):
        assert_same(client.linear(ROWS), ROWS @ WEIGHTS)
        mapped = [Path(each.path).name for each in psutil.Process(server.process.pid).memory_maps()]
        assert any(name.startswith("libonnxruntime.so") for name in mapped)
        assert not any("python" in name for name in mapped)


def test_each_trap_fails_its_call_alone():
    one = np.ones(1, np.int32)
    with serving(
        "divide.onnx", "endless.onnx", "zeros.onnx", "--max-bytes", "64 MiB", "--no-warm-up"
    ) as (
        _,
        client,
    ):
        with pytest.raises(ferry.InvalidArgument, match="division by zero"):
            client.divide(one, 0 * one)
        with pytest.raises(ferry.ResourceExhausted, match=str(64 << 20)):
            client.zeros(np.array([1 << 30]))
        with pytest.raises(ferry.DeadlineExceeded):
            client.endless(np.ones(1, np.float32), timeout=0.5)
        assert_same(client.divide(6 * one, 3 * one), 2 * one)
        assert_same(client.zeros(np.array([2])), np.zeros(2, np.float32))


def test_executor_is_hosted_only_on_request():
    with serving("linear.onnx") as (_, client):
        assert list(client.methods()) == ["linear"]
    with serving("--executor", "linear.onnx") as (server, _), ferry.Session(server.address) as far:
        y = far.call("linear", far.put(ROWS)) + 1
        assert_same(y.get(), ROWS @ WEIGHTS + 1)


def test_advertised_path_is_no_url():
    with serving("linear.onnx", "--advertise", "top%10"):
        assert Path("top%10").exists()
    os.mkdir("localhost")
    for path in "localhost/at", Path("whole%10").absolute():
        with serving("linear.onnx", "--advertise", path) as (server, _):
            assert Path(path).read_text().strip() == server.address
    assert "up to 255 bytes" in run_to_end("linear.onnx", "--advertise", "%" * 9000).stderr


def test_token_tls_and_advertised_address():
    identity = certificates.issue(Path.cwd(), "server")
    Path("secret").write_bytes(b"\xef\xbb\xbf open sesame\r\n")
    flags = ["--token-file", "secret", "--advertise", "where"]
    flags += ["--tls-cert", identity.cert, "--tls-key", identity.key]
    options = {"tls": ferry.Tls(ca=identity.cert), "shared_memory": False}
    with serving("linear.onnx", *flags, token="wrong", **options) as (_, stranger):
        with pytest.raises(ferry.Unauthenticated):
            stranger.linear(ROWS)
        with ferry.Client(f"file://{Path.cwd()}/where", token="open sesame", **options) as client:
            assert_same(client.linear(ROWS), ROWS @ WEIGHTS)
            assert client.transport == "tls"
    assert not Path("where").exists()


@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, 0), (signal.SIGINT, 130)])
def test_signal_drains_accepted_calls(number, status):
    flags = ("-b", "8", "--max-wait", "inf", "--grace", "60s")
    with serving("linear.onnx", *flags, status=status) as (server, client):
        waiting = client.linear.submit(ROWS[1])
        eventually(lambda: count(client, "linear", "pending") == 1)
        server.process.send_signal(number)
        assert_same(waiting.result(PATIENCE), ROWS[1] @ WEIGHTS)
        server.process.wait(PATIENCE)


def test_second_signal_ends_the_grace_and_the_running_graph():
    with serving("endless.onnx", "--no-warm-up", "--grace", "inf") as (server, client):
        running = client.endless.submit(np.ones(1, np.float32))
        eventually(lambda: count(client, "endless", "batches") == 1)
        server.process.terminate()
        eventually(lambda: "stopping" in server.errors)
        assert not running.done()
        server.process.terminate()
        assert isinstance(running.exception(PATIENCE), ferry.Unavailable)
        server.process.wait(PATIENCE)


@both
def test_message_names_the_flag_and_keeps_the_users_text(program):
    address = "unix:/missing/token=/max_pending"
    assert address in run_to_end("linear.onnx", "-a", address, program=program).stderr
    refusal = run_to_end("linear.onnx", "-a", "file:///place", program=program).stderr
    assert "the file as --advertise" in refusal


@both
def test_client_is_told_the_flag_of_the_servers_limit(program):
    flags = "-b", "8", "--max-wait", "inf", "--max-pending", "1", "--grace", "0"
    with serving("linear.onnx", *flags, program=program) as (_, client):
        waiting = client.linear.submit(ROWS[0])
        with pytest.raises(ferry.ResourceExhausted, match="raise --max-pending"):
            client.linear(ROWS[1])
        waiting.cancel()


def test_help_and_version():
    assert "--provider NAME" in run_to_end("--help").stdout
    assert run_to_end("-V").stdout.startswith(f"ferryd {ferry.__version__}\n")


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("", 2, "give a model to serve, or --executor"),
        ("linear.onnx --tokn=hidden", 2, "--tokn is unknown"),
        ("linear.onnx -x", 2, "no flag -x"),
        ("linear.onnx -b", 2, "--batch-size needs a value"),
        ("linear.onnx --insecure=no", 2, "--insecure takes no value"),
        ("linear.onnx -b 0", 2, "whole number above 0"),
        ("linear.onnx --grace nan", 2, "takes seconds"),
        ("linear.onnx --max-bytes 4XB", 2, "takes a size"),
        ("linear.onnx -b 2 --collate list", 2, "stack or concat"),
        ("linear.onnx --max-wait 5ms", 2, "need --batch-size"),
        ("linear.onnx --tls-key key", 2, "needs --tls-cert"),
        ("linear.onnx --token a --token-file b", 2, "not both"),
        ("linear.onnx linear=divide.onnx", 2, "two models are named linear"),
        ("linear.onnx --provider tpu", 2, 'must be "cpu"'),
        ("linear.onnx --address nonsense", 2, "nonsense"),
        ("linear.onnx --token-file /dev/null", 1, "is empty"),
        ("linear.onnx --token-file linear.onnx", 1, "one line of UTF-8"),
        ("linear.onnx --onnxruntime ./none.so", 1, "pip install onnxruntime"),
        ("missing\x1b[2J.onnx", 1, "No such file"),
        ("linear.onnx -b 4 --in-axes 5", 1, "cannot serve linear"),
    ],
)
def test_mistake_gets_one_line_and_its_status(arguments, status, message):
    ended = run_to_end(*arguments.split())
    assert (ended.returncode, ended.stdout) == (status, "")
    (line,) = ended.stderr.splitlines()
    assert line.startswith("ferryd: ") and line.isprintable()
    assert message in line


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("missing.onnx", 1, "missing.onnx"),
        ("linear.onnx --provider tpu", 2, 'must be "cpu"'),
        ("linear.onnx --device cuda", 2, "take --provider"),
        ("math:sqrt --provider cuda", 2, "take --device"),
    ],
)
def test_ferry_serve_explains_mistakes_with_models(arguments, status, message):
    ended = run_to_end(*arguments.split(), program=PROGRAMS["ferry serve"])
    assert ended.returncode == status
    assert message in ended.stderr and "Traceback" not in ended.stderr


def test_exported_torch_module_is_served():
    import torch

    torch.manual_seed(0)
    layers = torch.nn.Conv2d(3, 4, 3), torch.nn.BatchNorm2d(4), torch.nn.GELU(), torch.nn.Flatten()
    module = torch.nn.Sequential(*layers, torch.nn.LayerNorm(144), torch.nn.Linear(144, 5)).eval()
    images = torch.randn(8, 3, 8, 8)
    torch.onnx.export(
        module, (images,), "net.onnx", input_names=["image"], dynamic_shapes=({0: "batch"},)
    )
    with serving("net.onnx", "--batch-size", "4") as (_, client), torch.no_grad():
        replies = results([client.net.submit(image=image) for image in images])
        torch.testing.assert_close(torch.stack(replies), module(images), atol=1e-4, rtol=1e-4)


def test_embeddings_example_serves_a_pretrained_model():
    with Child(sys.executable, ROOT / "examples/embeddings.py", "--clients", "3") as example:
        example.process.wait(3 * PATIENCE)
        if "cannot fetch" in example.errors:
            pytest.skip(f"Hugging Face cannot be reached: {example.errors.splitlines()[-1]}")
        output = example.finish()
    assert "151 calls in" in output
    assert "The cat sleeps" in output.partition("Nearest to")[2].splitlines()[1]
