"""The recipes of docs/launching.md, and the example that they run."""

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys

import psutil
import pytest
from launchers import mpirun, torchrun
from project.test_docs import BLOCK
from support import ROOT, Child, eventually
from workers import FERRYD

import tensorferry as ferry

EXAMPLE = ROOT / "examples" / "parameter_server.py"


def as_task(jobs, job, task):
    config = json.dumps({"cluster": jobs, "task": {"type": job, "index": task}})
    return os.environ | {"TF_CONFIG": config, "FERRY_TOKEN": "secret"}


def assert_trained(output, trainers, first=0, last=20):
    for rank in range(trainers):
        assert f"Trainer {rank} of {trainers} went from epoch {first} to {last}\n" in output
    assert re.findall(r"is on /job:ps/replica:0/task:(\d)", output) == ["0", "1", "0", "1"]
    assert float(re.search(r"on 359 held-out images: (\S+)%", output)[1]) > 90


def assert_all_are_gone(child):
    with pytest.raises(ProcessLookupError):
        os.killpg(child.process.pid, 0)


@pytest.fixture(scope="module")
def own_launch(tmp_path_factory):
    """The example's output with no launcher, and its checkpoint."""
    checkpoint = tmp_path_factory.mktemp("example") / "model"
    with Child(sys.executable, EXAMPLE, "--checkpoint", checkpoint, "--trainers", "1") as child:
        output = child.finish(timeout=110)
        assert "Traceback" not in child.errors
        assert_all_are_gone(child)
    return output, checkpoint


def test_example_starts_its_own_roles(own_launch):
    output, checkpoint = own_launch
    assert_trained(output, trainers=1)
    assert ferry.load(checkpoint)["variables"]["epochs"]["value"] == [20]


def test_example_stops_its_roles_when_one_fails():
    with Child(sys.executable, EXAMPLE) as child:
        parent = psutil.Process(child.process.pid)
        eventually(lambda: len(parent.children()) == 4)
        parent.children()[-1].send_signal(signal.SIGKILL)
        child.finish(status=1)
        assert "A role failed" in child.errors
        assert_all_are_gone(child)


def test_example_runs_under_torchrun():
    # The ranks are forked, so that they need not each import torch again.
    with torchrun(4, "--run-path", "--start-method=fork", EXAMPLE) as child:
        assert_trained(child.finish(timeout=110), trainers=2)


def test_example_runs_under_mpirun():
    with mpirun(3, EXAMPLE) as child:
        assert_trained(child.finish(timeout=110), trainers=1)


def test_script_of_the_page_runs_on_several_ranks(tmp_path):
    script = tmp_path / "visits.py"
    script.write_text(BLOCK.search((ROOT / "docs" / "launching.md").read_text())[2])
    with mpirun(3, script) as child:
        child.finish()


@pytest.fixture
def hosts():
    """For each of two hosts that reach only each other, the words that run a command there."""
    names = [f"ferry-{os.getpid()}-{number}" for number in (1, 2)]

    def ip(command):
        subprocess.run(["ip", *command.split()], check=True, capture_output=True)

    with contextlib.ExitStack() as stack:
        try:
            for name in names:
                ip(f"netns add {name}")
                stack.callback(ip, f"netns delete {name}")
            ip(f"-n {names[0]} link add wire type veth peer name wire netns {names[1]}")
        except (OSError, subprocess.CalledProcessError) as error:
            pytest.skip(f"network namespaces cannot be made here: {error}")
        for number, name in enumerate(names, 1):
            ip(f"-n {name} address add 198.18.0.{number}/24 dev wire")
            ip(f"-n {name} link set wire up")
        yield [("ip", "netns", "exec", name) for name in names]


def test_roles_resume_across_hosts_with_a_token(hosts, own_launch, tmp_path):
    jobs = {"ps": ["198.18.0.1:7000", f"file://{tmp_path}/ps1"], "chief": ["198.18.0.2:7000"]}
    example = sys.executable, EXAMPLE
    ferryd = FERRYD, "--executor", "--address", "198.18.0.1:0", "--advertise", jobs["ps"][1]
    resume = "--epochs", "22", "--checkpoint", shutil.copy(own_launch[1], tmp_path)
    with (
        Child(*hosts[0], *example, env=as_task(jobs, "ps", 0)) as server,
        Child(*hosts[0], *ferryd, env=as_task(jobs, "ps", 1)),
        Child(*hosts[1], *example, *resume, env=as_task(jobs, "chief", 0)) as chief,
    ):
        assert_trained(chief.finish(timeout=110), trainers=1, first=20, last=22)
        server.process.terminate()
        server.finish()
