"""Worker processes behind one address, while they are replaced, crash and hang."""

import asyncio
import concurrent.futures
import os
import re
import signal
import sys
import threading
import time
from pathlib import Path

import grpc
import numpy as np
import psutil
import pytest
from command import run, spawn
from frontend.test_grpc import OPTIONS, SERVING, assert_echoed, check, submit
from support import PATIENCE, ROOT, Child, eventually, results

import tensorferry as ferry
from tensorferry._workers.supervisor import restart_delay

APP = """
import ctypes, os, resource, threading

resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
VERSION = 0

def who():
    return os.getpid(), VERSION

def echo(x):
    return x

def crash():
    with open("crashes", "a") as file:
        file.write("x")
    ctypes.string_at(0)

def hang():
    threading.Event().wait()

def keep_gil():
    open("stuck", "w").close()
    while True:
        ctypes.PyDLL(None).sleep(1000)

def setup(server):
    for function in (who, keep_gil):
        server.bind(function.__name__, function)
    server.bind("echo", echo, idempotent=True)
    server.bind("add", lambda x, state: (state + x, state + x), state=0)
    server.bind("crash", crash, idempotent=True)
    server.bind("hang", hang, handler_timeout=0.2)

def queue(server):
    import tensorferry
    queue = tensorferry.BatchQueue(1)
    server.bind_queue("hang", queue, handler_timeout=0.2)
    threading.Thread(target=lambda: (queue.get(), hang()), daemon=True).start()

def serve(server):
    server.serve()

def mount(server):
    import tensorferry
    server.mount("replay", tensorferry.Replay(8))
"""


@pytest.fixture(autouse=True)
def app(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    Path("app.py").write_text(APP)


def start(local, workers, setup="setup", **options):
    source = (
        "import logging, app, tensorferry as ferry; logging.basicConfig(level='INFO')\n"
        f"ferry.serve_workers(app.{setup}, '127.0.0.1:0', workers={workers}, **{options!r})"
    )
    return local.enter_context(Child.python(source))


def connect(local, server):
    return local.connect(await_log(server, r"serving on (\S+)"))


def await_log(server, pattern, count=1):
    eventually(lambda: len(re.findall(pattern, server.errors)) >= count or time.sleep(0.02))
    return re.findall(pattern, server.errors)[count - 1]


def await_workers(server, count):
    """The pids of the first `count` that have served."""
    return [int(await_log(server, r"worker (\d+) serves", index + 1)) for index in range(count)]


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def call_until(is_over, call):
    count = 0
    while count == 0 or not is_over.wait(0.05):
        call()
        count += 1


def roll_under_load(local, workers, rolls):
    """From 16 clients, of which half are gRPC's. Any call that fails, fails the test."""
    server = local.enter_context(spawn("serve", "app:who", "app:echo", "--workers", workers))
    address = server.read_line()
    clients = [local.connect(address) for _ in range(8)]
    channels = [local.enter_context(grpc.insecure_channel(address, OPTIONS)) for _ in range(8)]
    calls = [lambda client=client: client.echo(np.ones(3)) for client in clients]
    calls += [
        lambda channel=channel: assert_echoed(submit(channel, "echo")) for channel in channels
    ]
    is_over = threading.Event()
    with concurrent.futures.ThreadPoolExecutor(len(calls)) as pool:
        loads = [pool.submit(call_until, is_over, call) for call in calls]
        try:
            for version in range(1, rolls + 1):
                Path("app.py").write_text(APP.replace("VERSION = 0", f"VERSION = {version}"))
                server.process.send_signal(signal.SIGHUP)
                await_workers(server, workers * (version + 1))
                await_log(server, "reloaded all workers", version)
                assert {client.who()[1] for client in clients} == {version}
        finally:
            is_over.set()
        results(loads)
    pids = await_workers(server, workers * (rolls + 1))
    assert [has_ended(pid) for pid in pids] == [True] * (workers * rolls) + [False] * workers
    return server, clients[0], pids[-workers:]


def test_a_roll_fails_no_call_and_a_bad_one_leaves_the_old_workers(local):
    server, client, pids = roll_under_load(local, workers=2, rolls=1)
    Path("app.py").write_text("raise ValueError('no weights')")
    server.process.send_signal(signal.SIGHUP)
    await_log(server, r"the old workers go on serving: worker \d+ failed to start: importing app")
    assert "ValueError: no weights" in server.errors
    seen = set()
    eventually(
        lambda: seen.update(results([client.who.submit() for _ in range(8)])) or len(seen) > 1
    )
    assert seen == {(pid, 1) for pid in pids}
    os.killpg(server.process.pid, signal.SIGINT)  # As a terminal does.
    server.finish(128 + signal.SIGINT)
    assert all(map(has_ended, pids))
    assert "KeyboardInterrupt" not in server.errors


def test_a_call_that_crashes_its_workers_fails_and_they_come_back(local):
    server = start(local, 3)
    client = connect(local, server)
    pids = await_workers(server, 3)
    with pytest.raises(ferry.Unavailable) as caught:
        client.crash()
    assert caught.value.may_have_run
    crashes = len(Path("crashes").read_text())
    assert crashes <= 2
    assert client.echo(1) == 1
    await_log(server, r"worker \d+ was killed by SIGSEGV:\nFatal Python error", crashes)
    assert re.search(r'app.py", line \d+ in crash', server.errors)
    await_workers(server, 3 + crashes)
    assert 1 <= sum(map(has_ended, pids)) <= crashes
    server.process.terminate()
    server.finish()


def test_a_worker_is_replaced_past_handler_timeout_and_after_sigterm(local):
    server = start(local, 1, grace=0.1)
    client = connect(local, server)
    with pytest.raises(ferry.DeadlineExceeded):
        client.hang()
    first, second = await_workers(server, 2)
    await_log(server, f"worker {first} is past the handler_timeout of 'hang'")
    eventually(lambda: has_ended(first))
    assert client.who()[0] == second
    add = local.enter_context(client.add.open())
    assert (add(1), add(2)) == (1, 3)
    os.kill(second, signal.SIGTERM)
    third = await_workers(server, 3)[-1]
    await_log(server, f"worker {third} serves in place of {second}")
    eventually(lambda: has_ended(second))
    assert client.who()[0] == third
    await_log(server, f"the grace of worker {second} is over, so its 0 open calls and 1 sequences")
    with pytest.raises(ferry.FailedPrecondition):
        add(1)


def test_a_worker_is_replaced_past_the_handler_timeout_of_a_queue(local):
    server = start(local, 1, "queue", grace=0.1)
    with pytest.raises(ferry.DeadlineExceeded):
        connect(local, server).hang(1)
    first, _ = await_workers(server, 2)
    eventually(lambda: has_ended(first))


def test_a_worker_whose_gil_is_stuck_is_replaced(local):
    server = start(local, 1, grace=0.1, worker_timeout=1)
    client = connect(local, server)
    stuck = client.keep_gil.submit()
    eventually(Path("stuck").exists)
    with pytest.raises(ferry.Unavailable):
        stuck.result(PATIENCE)
    await_log(server, "has not run Python for 1 s; replacing it")
    assert client.echo(1) == 1


def test_the_kubernetes_manifests_command_is_probed_called_and_stopped(local, monkeypatch):
    page = (ROOT / "docs" / "deploying.md").read_text()
    command, args = (
        re.search(rf"{key}: \[(ferry.*|--.*)\]", page)[1] for key in ("command", "args")
    )
    words = f"{command}, {args}".replace('"', "").replace("0.0.0.0:7000", "127.0.0.1:0").split(", ")
    Path("model.py").write_text("def predict(rows): return -rows")
    monkeypatch.setenv("FERRY_TOKEN", "secret")
    server = local.enter_context(spawn(*words[1:]))
    address = server.read_line()
    with grpc.insecure_channel(address, OPTIONS) as channel:
        assert check(channel).result() == SERVING
    assert local.connect(address).predict(np.int64(1)) == -1
    os.killpg(server.process.pid, signal.SIGTERM)  # As Slurm and systemd do.
    server.finish()


def test_killing_the_parent_leaves_no_worker_even_with_a_stuck_gil(local):
    server = start(local, 1)
    stuck = connect(local, server).keep_gil.submit()
    eventually(Path("stuck").exists)
    family = psutil.Process(server.process.pid).children(recursive=True)
    assert await_workers(server, 1)[0] in [each.pid for each in family]
    server.process.kill()
    eventually(lambda: all(has_ended(each.pid) for each in family))
    assert isinstance(stuck.exception(PATIENCE), ferry.Unavailable)


@pytest.mark.parametrize(
    ("setup", "reason"),
    [("mount", "a worker cannot mount 'replay'"), ("serve", "setup must return")],
)
def test_a_setup_that_mounts_or_serves_fails_the_start(local, setup, reason):
    server = start(local, 1, setup)
    server.finish(1)
    assert re.search(r"FailedPrecondition: worker \d+ failed to start", server.errors)
    assert reason in server.errors


def test_bad_arguments_are_refused_before_any_process_starts():
    with pytest.raises(ferry.InvalidArgument, match="top level of a module"):
        ferry.serve_workers(lambda server: None, "127.0.0.1:0", workers=1)
    with pytest.raises(TypeError, match="async def"):
        ferry.serve_workers(asyncio.sleep, "127.0.0.1:0", workers=1)
    with pytest.raises(ferry.InvalidArgument, match="workers"):
        ferry.serve_workers(print, "127.0.0.1:0", workers=0)
    assert "at least 1 s" in run("serve", "app:who", "-w", 1, "--worker-timeout", 0).error(2)
    assert "needs --workers" in run("serve", "app:who", "--worker-timeout", 5).error(2)
    assert "app" not in sys.modules


def test_restarts_back_off_to_a_limit():
    assert [restart_delay(count, True) for count in (1, 2, 3, 4, 10**6)] == [0, 0.1, 0.2, 0.4, 2]
    assert restart_delay(10**6, False) == 30
