"""A client of several addresses, from Python. tests/c/rpc/test_replicas.c has the rules."""

import asyncio
import pickle

import numpy as np
import pytest
from support import PATIENCE, Rig, eventually

import tensorferry as ferry


@pytest.fixture
def rig():
    with Rig("shm") as rig:
        yield rig


def start(rig, number, **options):
    server = rig.server(**options)
    server.bind("who", lambda: number)
    server.bind("count", lambda n: (yield from range(n)))
    server.start()
    return server


def await_serving(client, *servers):
    expected = {server.address: "serving" for server in servers}
    eventually(lambda: client.replica_states() == expected)


def test_lists_as_people_type_them_reach_each_replica(rig):
    servers = start(rig, 0), start(rig, 1)
    a, b = (server.address for server in servers)
    for given in ([a, b], (a, b, a), {a, b}, f" {a} , {b}, ", f"grpc://{a} {b}", [f"{a},", b]):
        client = rig.client(given)
        await_serving(client, *servers)
        assert sorted(client.who() for _ in range(4)) == [0, 0, 1, 1]


@pytest.mark.parametrize(
    ("given", "kind", "message"),
    [
        ([], ValueError, "empty"),
        (("localhost", 7000), TypeError, '"host:port", not int'),
        (7000, TypeError, "str or a list"),
        ("127.0.0.1:1, nowhere", ferry.InvalidArgument, '"nowhere" has no port'),
        ("file:///a/, file:///b/", ferry.InvalidArgument, "one folder"),
    ],
)
def test_bad_list_is_refused_with_its_cause(given, kind, message):
    with pytest.raises(kind, match=message):
        ferry.Client(given)


def test_every_kind_of_call_works_and_the_client_pickles(rig):
    servers = start(rig, 0), start(rig, 1)
    client = rig.client([server.address for server in servers])
    large = np.arange(1 << 18)
    futures = [client.echo.submit(large + number) for number in range(4)]
    assert all(np.array_equal(f.result(PATIENCE), large + n) for n, f in enumerate(futures))
    assert list(client.count.stream(100)) == list(range(100))
    assert asyncio.run(client.echo.aio(3)) == 3
    assert client.transport == "shm"
    with pickle.loads(pickle.dumps(client)) as copy:
        await_serving(copy, *servers)


def test_folder_is_made_by_the_first_server_and_other_files_are_passed_over(rig):
    folder = rig.directory / "servers"
    place = f"file://{folder}/"
    client = rig.client(place)
    early = client.who.submit()
    first = start(rig, 0, advertise=place)
    assert early.result(PATIENCE) == 0
    (folder / "README").write_text("Servers advertise here.\n")
    (folder / "old").mkdir()
    second = start(rig, 1, advertise=place)
    await_serving(client, first, second)
    first.stop()
    assert client.who() == 1
    await_serving(client, second)


def test_empty_folder_is_named_as_the_cause(rig):
    client = rig.client(f"file://{rig.directory}/", connect_timeout=0.01)
    eventually(lambda: "no server advertises" in str(client.who.submit().exception(PATIENCE)))


def test_model_store_and_session_refuse_replicas(rig):
    addresses = [start(rig, number).address for number in range(2)]
    with pytest.raises(ferry.InvalidArgument, match="one address"):
        ferry.ModelStore.connect(rig.client(addresses), "weights")
    with pytest.raises(ferry.InvalidArgument, match="one server"):
        ferry.Session(",".join(addresses))


def test_folder_that_outgrows_the_limit_is_logged_and_its_replicas_stay(tmp_path, caplog):
    place = f"file://{tmp_path}/"
    with ferry.Server("127.0.0.1:0", advertise=place) as server, ferry.Client(place) as client:
        server.bind("one", lambda: 1)
        server.start()
        assert client.one() == 1
        for number in range(1024):
            (tmp_path / f"killed-{number}").write_text(f"unix:{tmp_path}/{number}.sock")
        eventually(lambda: client.one() == 1 and "cannot follow a folder" in caplog.text)
        assert client.one() == 1
