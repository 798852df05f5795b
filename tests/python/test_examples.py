"""The C examples against Python, and the CartPole demo."""

import os
import re
import signal

import numpy as np
import pytest
from support import LINKS, ROOT, Child, assert_same, method_stats, results

import tensorferry as ferry

DEMO = ROOT / "examples" / "cartpole.py"

# The C examples take no certificates.
without_tls = pytest.mark.parametrize(
    "link", [link for link in LINKS if link != "tls"], indirect=True
)


def c_example(name, address):
    path = ROOT / "build" / "c" / "examples" / "c" / f"ferry_example_{name}"
    assert path.exists(), f"{path} is missing: run `make setup`"
    return Child(path, address)


@without_tls
def test_python_client_calls_the_c_server(rig):
    with c_example("server", rig.new_address()) as server:
        client = rig.connect(server.read_line())
        sent = [np.arange(4, dtype=np.float32) + tag for tag in range(50)]
        assert_same(results([client.scale.submit(x) for x in sent]), [x * 2 for x in sent])
        with pytest.raises(ferry.InvalidArgument):
            client.scale("no tensor")
        assert_same(client.scale(sent[0]), sent[0] * 2)


@without_tls
@pytest.mark.parametrize("batch_size", [None, 8])
def test_c_client_calls_a_python_server(rig, batch_size):
    server = rig.server()
    server.bind("scale", lambda x: x * 2, batch_size)
    server.start()
    with c_example("client", server.address) as client:
        client.finish()
    stats = method_stats(server, "scale")
    assert stats["calls"] > stats["errors"] == 0


def test_c_client_reports_a_python_exception(local):
    server = local.server()
    server.bind("scale", lambda _: 1 / 0)
    server.start()
    with c_example("client", server.address) as client:
        client.finish(status=1)
        assert "ZeroDivisionError" in client.errors


def demo(*options):
    source = f"import runpy; sys.argv[1:] = {options!r}\n"
    return Child.python(source + f"runpy.run_path({str(DEMO)!r}, run_name='__main__')")


def assert_ends_cleanly(child):
    child.finish()
    assert child.errors == ""
    with pytest.raises(ProcessLookupError):
        os.killpg(child.process.pid, 0)


def test_demo_learns_and_ends_on_ctrl_c():
    line = r"seconds \S+ +calls/s [\d,]+ +batch size (\S+) +latency [\d,]+ µs +return (\d+)"
    with demo("--seconds", "60") as child:
        # Random play scores about 22. If the demo ends before it gets there, reading fails.
        sizes, returns = [], [0]
        while returns[-1] < 200:
            size, episode_return = re.fullmatch(line, child.read_line()).groups()
            sizes.append(float(size))
            returns.append(int(episode_return))
        assert returns[1] < returns[-1]
        assert max(sizes) > 1
        os.killpg(child.process.pid, signal.SIGINT)  # As a terminal does.
        assert_ends_cleanly(child)


def test_demo_ends_by_itself():
    with demo("--seconds", "1", "--actors", "2") as child:
        assert_ends_cleanly(child)
