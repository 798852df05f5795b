"""The drop-in for postman, used as programs written for postman use it."""

import os
import pickle
import subprocess
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from support import BRIEF, HERE, PATIENCE, Child, assert_same, echo, wait_for_pending

import tensorferry as ferry
from tensorferry.compat import postman


@pytest.fixture
def server():
    server = postman.Server("127.0.0.1:0")
    yield server
    server.stop()


def address_of(server):
    return f"127.0.0.1:{server.port()}"


def start(server, **options):
    server.run()
    client = postman.Client(address_of(server), timeout=PATIENCE, **options)
    client.connect(deadline_sec=PATIENCE)
    return client


def start_streams(server):
    server.run()
    return postman.AsyncClient(address_of(server), timeout=PATIENCE).connect(PATIENCE)


def raising(error):
    def handler():
        raise error

    return handler


@pytest.mark.parametrize(("batch_size", "shape"), [(None, (3,)), (1, (1, 3))])
def test_handler_gets_torch_tensors_with_a_batch_axis_if_batched(server, batch_size, shape):
    seen = []

    def double(x):
        seen.append((type(x), x.shape))
        return x * 2

    server.bind("double", double, batch_size=batch_size)
    client = start(server)
    assert torch.equal(client.double(torch.arange(3)), torch.tensor([0, 2, 4]))
    assert_same(client.double(np.arange(3)), np.array([0, 2, 4]))
    assert seen == [(torch.Tensor, shape)] * 2


def test_call_with_no_tensor_returns_numpy_unless_the_client_asks_for_torch(server):
    server.bind("weights", lambda: {"w": torch.ones(1, 2)}, batch_size=1)
    assert_same(start(server).weights(), {"w": np.ones(2, np.float32)})
    client = postman.Client(address_of(server), tensors="torch")
    client.connect()
    assert torch.equal(client.weights()["w"], torch.ones(2))


@pytest.mark.parametrize("batch_size", [None, 1])
def test_none_arrives_as_an_empty_tuple_and_a_list_as_a_tuple(server, batch_size):
    seen = []
    server.bind("keep", lambda *args: seen.append(args), batch_size)
    server.bind("wrap", lambda x: {"b": [x, None], "a": []}, batch_size)
    client = start(server)
    assert client.keep() == ()
    assert client.keep(None, {"b": ["text"], "a": None}) == ()
    assert_same(seen, [(), ((), {"a": (), "b": ("text",)})])
    assert_same(client.wrap(np.ones(2)), {"a": (), "b": (np.ones(2), ())})


@pytest.mark.parametrize("is_queued", [False, True])
def test_lists_are_structure_however_long_the_batch_is(server, is_queued):
    def step(x):
        return {"state": [x, -x], "extra": [], "labels": [str(row.tolist()) for row in x]}

    queue = postman.ComputationQueue(2)
    if is_queued:
        server.bind_queue("step", queue)
    else:
        server.bind("step", step, batch_size=2, wait_till_full=True)
    streams = start_streams(server)
    rows = [torch.tensor([1, 2]), torch.tensor([3, 4])]
    futures = [streams.step(row) for row in rows]
    if is_queued:
        with queue.get(wait_till_full=True, timeout=PATIENCE) as batch:
            batch.set_outputs(step(*batch.get_inputs()))
    for row, future in zip(rows, futures, strict=True):
        assert_same(future.get(), {"extra": (), "labels": str(row.tolist()), "state": (row, -row)})
    streams.close()


def test_batched_module_runs_without_autograd(server):
    class Probe(torch.nn.Module):
        def forward(self, x):
            return x + torch.is_grad_enabled()

    server.bind("probe", Probe(), batch_size=4)
    assert start(server).probe(torch.zeros(1)).tolist() == [0]


def test_wait_till_full_gathers_lists_and_tuples_into_one_batch(server):
    sizes = []

    def add(pair):
        sizes.append(len(pair[0]))
        return pair[0] + pair[1]

    server.bind("add", add, 2, 1, True)
    streams = start_streams(server)
    first = streams.add([torch.tensor(1), torch.tensor(2)])
    with pytest.raises(TimeoutError):
        first.wait(BRIEF)
    second = streams.add((torch.tensor(3), torch.tensor(4)))
    assert (first.get().item(), second.get().item(), sizes) == (3, 7, [2])


def test_num_threads_run_at_once(server):
    barrier = threading.Barrier(2, timeout=PATIENCE)
    server.bind("meet", barrier.wait, batch_size=1, num_threads=2)
    streams = start_streams(server)
    assert sorted(future.get() for future in [streams.meet(), streams.meet()]) == [0, 1]


def test_module_is_served(server):
    model = torch.nn.Linear(2, 3)
    server.bind("model", model, batch_size=4)
    torch.testing.assert_close(start(server).model(torch.ones(2)), model(torch.ones(2)))


@pytest.mark.parametrize(
    "error",
    [
        ValueError("the cause"),
        KeyError("the cause"),
        FileNotFoundError(2, "the cause"),
        StopIteration("the cause"),
        UnicodeDecodeError("utf-8", b"\xff", 0, 1, "the cause"),
        UnicodeEncodeError("ascii", "é", 0, 1, "the cause"),
        UnicodeTranslateError("é", 0, 1, "the cause"),
        ExceptionGroup("the cause", [ValueError()]),
    ],
    ids=lambda error: type(error).__name__,
)
def test_builtin_exception_is_raised_again_as_its_own_type(server, error):
    server.bind("fail", raising(error), batch_size=1)
    server.bind("echo", echo)
    client = start(server)
    future = postman.AsyncClient(address_of(server)).connect().fail()
    assert future.wait(PATIENCE) is None
    for call in (client.fail, future.get):
        with pytest.raises(type(error), match="the cause") as caught:
            call()
        assert caught.type is type(error)
    assert client.echo(1) == 1


def test_builtin_exception_has_the_servers_traceback_and_no_escape_sequence(server):
    server.bind("fail", raising(ValueError("\x1b[2J")))
    with pytest.raises(ValueError, match=r"^\\x1b\[2J$") as caught:
        start(server).fail()
    assert "in handler" in caught.value.__cause__.traceback


@pytest.mark.parametrize("name", ["Custom", "SystemExit", "KeyboardInterrupt", "print", "dict"])
def test_any_other_exception_is_a_runtime_error(server, name):
    server.bind("fail", raising(type(name, (Exception,), {})("the cause")))
    with pytest.raises(RuntimeError, match=f"{name}: the cause"):
        start(server).fail()


def test_unknown_name_is_an_attribute_error(server):
    server.bind("evaluate", echo)
    client = start(server)
    with pytest.raises(AttributeError, match="evaluate"):
        client.evalute(1)
    with pytest.raises(AttributeError, match="missing"):
        postman.AsyncClient(address_of(server)).connect().missing().get()


def test_names_of_tensorferrys_client_are_free(server):
    with warnings.catch_warnings(action="error"):
        for name in ("stats", "close", "connect", "_private"):
            server.bind(name, lambda timeout: timeout + 1)
    client = start(server)
    assert (client.stats(1), client.close(2)) == (2, 3)
    assert (client.call("connect", (3,)), client.call("_private", [4])) == (4, 5)
    assert not hasattr(client, "_private")


def test_client_pickles(server):
    server.bind("echo", echo)
    assert pickle.loads(pickle.dumps(start(server))).echo(1) == 1


@pytest.mark.parametrize("kind", [postman.Client, postman.AsyncClient])
def test_connect_gives_up_with_a_connection_error(local, kind):
    with pytest.raises(ConnectionError):
        kind(f"unix:{local.directory}/nobody").connect(deadline_sec=BRIEF)
    with pytest.raises(ValueError, match="no port"):
        kind("127.0.0.1")


def test_closing_streams_waits_for_their_calls(local, server):
    gate = local.gate()
    server.bind("slow", gate)
    streams = start_streams(server)
    kept = streams.slow(1)
    streams.slow(2)
    gate.wait_for_entry()
    with ThreadPoolExecutor(1) as pool:
        closing = pool.submit(streams.close)
        with pytest.raises(TimeoutError):
            closing.result(BRIEF)
        gate.open()
        closing.result(PATIENCE)
    assert (gate.seen, kept.get()) == ([1, 2], 1)
    with pytest.raises(ConnectionError, match="closed"):
        streams.slow(3)
    streams.close()


def test_closing_streams_cancels_after_a_timeout(server):
    server.bind("never", echo, batch_size=2, wait_till_full=True)
    streams = start_streams(server)
    future = streams.never(1)
    with pytest.raises(TimeoutError):
        streams.close(BRIEF)
    with pytest.raises(ferry.Cancelled):
        future.get()


def test_bind_queue_stacks(server):
    queue = postman.ComputationQueue(batch_size=2)
    server.bind_queue("f", queue)
    streams = start_streams(server)
    futures = [streams.f(torch.full((3,), tag)) for tag in (1, 2)]
    with queue.get(wait_till_full=True) as batch:
        (rows,) = batch.get_inputs()
        batch.set_outputs([rows.sum(dim=1)])
    assert [future.get() for future in futures] == [(3,), (6,)]


def test_bind_queue_batched_joins_and_splits_rows_while_the_batch_size_changes(server):
    queue = postman.ComputationQueue(3)
    server.bind_queue_batched("f", queue)
    streams = start_streams(server)
    futures = [streams.f(torch.arange(2)), streams.f(torch.arange(2, 5))]
    seen = []
    for _ in range(2):
        with queue.get(True, timeout=PATIENCE) as batch:
            seen.append(batch.get_inputs()[0].tolist())
            batch.set_outputs(-batch.get_inputs()[0])
        queue.set_batch_size(batch_size=2)
    assert seen == [[0, 1, 2], [3, 4]]
    assert [future.get().tolist() for future in futures] == [[0, -1], [-2, -3, -4]]


def test_exception_in_with_goes_to_the_callers_and_the_log_and_the_loop_goes_on(server, caplog):
    queue = postman.ComputationQueue(1)
    server.bind_queue("parse", queue)
    client = start(server)

    def work():
        for batch in queue:
            with batch:
                (text,) = batch.get_inputs()
                if not text.isdigit():
                    raise LookupError(text)
                batch.set_outputs(torch.tensor([int(text)]))

    with ThreadPoolExecutor(1) as pool:
        worker = pool.submit(work)
        try:
            with pytest.raises(LookupError, match="odd"):
                client.parse("odd\x1b[2J")
            assert client.parse("7") == 7
        finally:
            queue.close()
        worker.result(PATIENCE)
    [record] = [record for record in caplog.records if record.levelname == "ERROR"]
    assert "LookupError: odd\\x1b[2J" in record.getMessage()


def test_ctrl_c_leaves_with(server):
    queue = postman.ComputationQueue(1)
    server.bind_queue("f", queue)
    future = start_streams(server).f(1)
    with pytest.raises(KeyboardInterrupt), queue.get():
        raise KeyboardInterrupt
    with pytest.raises(RuntimeError, match="KeyboardInterrupt"):
        future.get()


def test_closed_queue_stops_iteration_and_disconnects_its_callers(server):
    queue = postman.ComputationQueue(2)
    server.bind_queue("f", queue)
    streams = start_streams(server)
    waiting = streams.f(1)
    wait_for_pending(ferry.Client(address_of(server)), "f", 1)
    queue.close()
    with pytest.raises(StopIteration):
        queue.get()
    assert list(queue) == []
    for future in (waiting, streams.f(2)):
        with pytest.raises(ConnectionError):
            future.get()


def test_bind_queue_refuses_another_kind_of_queue(server):
    with pytest.raises(TypeError, match="ComputationQueue, not BatchQueue"):
        server.bind_queue("f", ferry.BatchQueue(1))


def test_server_runs_until_it_is_stopped(server):
    assert (server.running(), server.port()) == (False, 0)
    with warnings.catch_warnings(action="error"):
        server.run()
    assert server.running()
    with pytest.raises(TimeoutError):
        server.wait(BRIEF)
    server.stop()
    server.wait()
    assert not server.running()


def test_unix_socket_has_a_port(local):
    address = f"unix:{local.directory}/postman"
    server = postman.Server(address)
    local.callback(server.stop)
    server.bind("echo", echo)
    server.run()
    client = postman.Client(address)
    client.connect(PATIENCE)
    assert (server.port(), client.echo(2)) == (1, 2)


def test_queue_outlives_a_server_whose_port_was_taken(local, server):
    queue = postman.ComputationQueue(1)
    holder = local.server()
    holder.start()
    loser = postman.Server(holder.address)
    loser.bind_queue_batched("f", queue)
    with pytest.raises(RuntimeError):
        loser.run()
    assert not loser.running()
    del loser
    server.bind_queue_batched("f", queue)
    future = start_streams(server).f(torch.ones(1))
    queue.get(timeout=PATIENCE).set_outputs(None)
    assert future.get() == ()


def serve_on_all_interfaces():
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    exposed = postman.Server("0.0.0.0:0")
    exposed.bind("double", lambda x: x.mul(2), batch_size=1)
    with pytest.warns(UserWarning, match="FERRY_TOKEN") as caught:
        assert start(exposed).double(torch.tensor(2)) == 4
    assert caught[0].filename == __file__

    os.environ["FERRY_TOKEN"] = "secret"
    guarded = postman.Server("0.0.0.0:0")
    guarded.bind("echo", echo)
    with warnings.catch_warnings(action="error"):
        assert start(guarded).echo(1) == 1
    with pytest.raises(ferry.Unauthenticated):
        postman.Client(address_of(guarded), token="wrong").connect()


def test_server_beyond_loopback_serves_and_warns_unless_it_has_a_token():
    alone = ["unshare", "--net", "--map-root-user"]
    try:
        subprocess.run([*alone, "ip", "link"], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError) as error:
        pytest.skip(f"a network namespace needs unshare, iproute2 and permission: {error}")
    source = f"import {__name__}; {__name__}.serve_on_all_interfaces()"
    with Child(*alone, sys.executable, "-c", source, cwd=HERE) as child:
        child.finish()


def test_explicit_refusal_to_be_insecure_holds():
    with pytest.raises(ValueError, match="needs a token"):
        postman.Server("0.0.0.0:0", insecure=False).run()
