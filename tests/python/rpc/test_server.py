"""A server's life: addresses, binding, starting and stopping."""

import ctypes
import gc
import math
import os
import socket
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import BRIEF, PATIENCE, echo, eventually, results, wait_for_pending

import tensorferry as ferry


def test_address_and_port_tell_where_it_listens(rig):
    server, _ = rig.serve()
    if rig.link == "unix":
        assert (server.address, server.port) == (f"unix:{rig.directory}/1.sock", 0)
    else:
        assert server.port > 0
        assert server.address == rig.new_address().removesuffix("0") + str(server.port)


def test_shared_memory_is_chosen_whatever_address_was_dialled(rig):
    server, _ = rig.serve()
    with ferry.Client(server.address, tls=rig.client_options.get("tls")) as client:
        assert client.echo(1, timeout=PATIENCE) == 1
        assert client.transport == "shm"


def test_host_name_is_resolved(local):
    server = local.server("localhost:0")
    server.start()
    assert local.connect(f"localhost:{server.port}").echo(1) == 1


@pytest.mark.parametrize(
    "address",
    ["", "127.0.0.1", "127.0.0.1:x", "127.0.0.1:65536", "127.0.0.1:-1", "[::1", "unix:"],
)
@pytest.mark.parametrize("kind", [ferry.Server, ferry.Client])
def test_malformed_address_is_refused(kind, address):
    with pytest.raises(ferry.InvalidArgument, match="address"):
        kind(address)


def test_overlong_socket_path_is_refused(local):
    with pytest.raises(ferry.InvalidArgument):
        local.server(f"unix:{local.directory}/{'x' * 200}").start()


def test_address_in_use_is_refused_until_its_server_stops(rig):
    first, client = rig.serve()
    second = rig.server(first.address)
    with pytest.raises(ferry.Error, match="in use"):
        second.start()
    assert client.echo(1) == rig.connect(first.address).echo(1) == 1
    first.stop()
    assert rig.start(second).echo(2) == 2


def test_stale_socket_file_is_replaced_and_removed_on_stop(local):
    path = local.directory / "stale.sock"
    with socket.socket(socket.AF_UNIX) as stale:
        stale.bind(str(path))
    server = local.server(f"unix:{path}")
    assert local.start(server).echo(1) == 1
    server.stop()
    assert not path.exists()


def test_ordinary_file_is_not_replaced_by_a_socket(local):
    path = local.directory / "notes"
    path.write_text("keep me")
    with pytest.raises(ferry.Error):
        local.server(f"unix:{path}").start()
    assert path.read_text() == "keep me"


def test_a_name_is_bound_once_and_before_start(local):
    server = local.server()
    binders = [
        lambda name: server.bind(name, echo),
        lambda name: server.bind_queue(name, ferry.BatchQueue(1)),
    ]
    for bind in binders:
        with pytest.raises(ferry.AlreadyExists, match="echo"):
            bind("echo")
    client = local.start(server)
    for bind in binders:
        with pytest.raises(ferry.FailedPrecondition):
            bind("late")
    assert list(client.methods()) == ["echo"]


def test_bind_refuses_what_it_cannot_call(local):
    server = local.server()
    with pytest.raises(TypeError, match="callable"):
        server.bind("f", 3)


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("batch_size", 0),
        ("batch_size", -1),
        ("collate", "pad"),
        ("max_wait", -1),
        ("max_wait", math.nan),
        ("num_threads", 0),
        ("max_pending", 0),
    ],
)
def test_bind_refuses_a_bad_option_and_leaves_the_name_free(local, option, value):
    server = local.server()
    with pytest.raises(ValueError, match=option):
        server.bind("f", echo, **{"batch_size": 2, option: value})
    server.bind("f", echo)


@pytest.mark.parametrize("name", ["", "ferry.stats"])
def test_bind_refuses_empty_and_reserved_names(local, name):
    with pytest.raises(ferry.InvalidArgument):
        local.server().bind(name, echo)


@pytest.mark.parametrize("name", ["close", "stats", "call"])
def test_bind_warns_of_a_name_that_the_client_shadows(local, name):
    server = local.server()
    with pytest.warns(UserWarning, match=name):
        server.bind(name, echo)
    assert local.start(server)[name](1) == 1


def test_stop_may_come_before_start_and_be_repeated(local):
    unstarted = local.server()
    unstarted.stop()
    unstarted.stop()
    server, _ = local.serve()
    server.stop()
    server.stop()
    with pytest.raises(ferry.FailedPrecondition):
        server.start()


def test_wait_returns_once_the_server_has_stopped(local):
    server, _ = local.serve()
    with ThreadPoolExecutor(1) as pool:
        waiter = pool.submit(server.wait, timeout=PATIENCE)
        with pytest.raises(TimeoutError):
            server.wait(timeout=BRIEF)
        assert not waiter.done()
        server.stop()
        waiter.result()


def test_serve_works_on_any_thread_until_stop(rig):
    server = rig.server(rig.vacant_address())
    with ThreadPoolExecutor(1) as pool:
        serving = pool.submit(server.serve)
        try:
            assert rig.connect(server.address).echo(1) == 1
        finally:
            server.stop()
        serving.result(PATIENCE)


def test_stop_releases_partial_batches(rig):
    server, client = rig.serve(echo, 8, max_wait=math.inf)
    futures = [client.f.submit(tag) for tag in range(3)]
    wait_for_pending(server, "f", 3)
    server.stop(grace=PATIENCE)
    assert results(futures) == [0, 1, 2]


def test_stop_releases_the_partial_batch_of_a_users_queue(rig):
    server, client, queue = rig.serve_queue(8)
    future = client.f.submit(1)
    wait_for_pending(server, "f", 1)
    with ThreadPoolExecutor(1) as pool:
        stopping = pool.submit(server.stop, grace=PATIENCE)
        with queue.get(max_wait=math.inf, timeout=PATIENCE) as batch:
            batch.reply(batch.inputs[0])
        stopping.result()
    assert future.result(PATIENCE) == 1


def test_accepted_calls_finish_within_the_grace_and_new_ones_are_refused(rig):
    gate = rig.gate()
    server = rig.server()
    server.bind("f", gate)
    client = rig.start(server, connect_timeout=1)
    accepted = [client.f.submit(bytes([tag]) * 2_000_000) for tag in range(3)]
    gate.wait_for_entry()
    wait_for_pending(server, "f", 2)
    with ThreadPoolExecutor(1) as pool:
        stopping = pool.submit(server.stop, grace=PATIENCE)
        eventually(lambda: isinstance(client.echo.submit(0).exception(), ferry.Unavailable))
        assert not stopping.done()
        gate.open()
        stopping.result()
    assert [set(result) for result in results(accepted)] == [{0}, {1}, {2}]


def test_calls_that_outlast_the_grace_are_unavailable(rig):
    gate = rig.gate()
    server, client = rig.serve(gate)
    running, queued = client.f.submit(0), client.f.submit(1)
    gate.wait_for_entry()
    wait_for_pending(server, "f", 1)
    server.stop(grace=BRIEF)
    assert isinstance(running.exception(PATIENCE), ferry.Unavailable)
    assert isinstance(queued.exception(PATIENCE), ferry.Unavailable)
    assert running.exception().may_have_run
    assert gate.seen == [0]


def test_handler_may_stop_its_own_server(rig):
    server, client = rig.serve(lambda: server.stop(grace=BRIEF))
    client.f.submit()
    server.wait(timeout=PATIENCE)
    assert rig.start(rig.server(server.address)).echo(1) == 1


def test_leaving_with_stops_the_server(rig):
    with rig.server() as server:
        server.start()
    with pytest.raises(ferry.Unavailable):
        rig.client(server.address, connect_timeout=BRIEF).echo(1)


def test_dropping_the_last_reference_stops_the_server_and_frees_its_handlers(rig):
    def handler():
        return 1

    server = ferry.Server(rig.new_address(), **rig.server_options)
    server.bind("f", handler)
    assert rig.start(server).f() == 1
    address, alive = server.address, weakref.ref(handler)
    del server, handler
    rig.server(address).start()
    eventually(lambda: alive() is None)


def test_stopped_server_in_a_cycle_with_its_handler_is_collected(local):
    class Service:
        def __init__(self):
            self.server = ferry.Server("127.0.0.1:0")
            self.server.bind("port", self.port)

        def port(self):
            return self.server.port

    service = Service()
    assert local.start(service.server).port() == service.server.port
    service.server.stop()
    alive = weakref.ref(service)
    del service

    def collected():
        gc.collect()
        return alive() is None

    eventually(collected)


def serve_with_a_handler_that_holds_the_gil(address, options):
    def hold():
        print("holding")
        ctypes.PyDLL(None).read(0, ctypes.create_string_buffer(1), 1)  # PyDLL keeps the GIL.
        os._exit(0)

    server = ferry.Server(address, **options)
    server.bind("hold", hold)
    server.bind("echo", echo)
    server.start()
    print(server.address)
    server.wait()


def test_held_gil_delays_neither_connections_nor_errors_nor_statistics(rig):
    child = rig.spawn(
        serve_with_a_handler_that_holds_the_gil, rig.new_address(), rig.server_options
    )
    address = child.read_line()
    rig.connect(address).hold.submit()
    assert child.read_line() == "holding"
    client = rig.connect(address)
    with pytest.raises(ferry.NotFound):
        client.missing()
    assert client.stats()["connections"] == 2
    child.finish()


def test_bind_warns_of_options_and_parameters_that_would_be_ignored(rig):
    server = rig.server()
    with pytest.warns(UserWarning, match="without batch_size"):
        server.bind("unbatched", lambda x: x, collate="concat")
    with pytest.warns(UserWarning, match="client.call"):
        server.bind("slow", lambda x, timeout=None: timeout)
    assert rig.start(server).call("slow", (1,), {"timeout": 2}) == 2
