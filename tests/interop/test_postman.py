"""postman's stream, against ordinary servers and those of `tensorferry.compat.postman`."""

import math
import threading

import numpy as np
import postman
import pytest
import torch
from support import PATIENCE, Rig

import tensorferry as ferry
from tensorferry.compat import postman as compat


@pytest.fixture
def rig():
    with Rig("tcp") as rig:
        yield rig


def connect(rig, address):
    client = postman.Client(address)
    rig.callback(client.close)
    client.connect(PATIENCE)
    return client


def serve(rig, *args, **options):
    return connect(rig, rig.serve(*args, **options)[0].address)


def assert_same(got, expected):
    torch.testing.assert_close(got, expected, rtol=0, atol=0)


def test_every_dtype_and_shape_comes_back(rig):
    client = serve(rig, lambda x: (x, torch.tensor([*str(x.dtype).encode()])), tensors="torch")
    for dtype in postman.DTYPES.values():
        for shape in [(), (2, 0), (3, 1500)]:
            tensor = (torch.arange(math.prod(shape)) % 100).reshape(shape).to(dtype)
            echoed, name = client.f(tensor)
            assert_same(echoed, tensor)
            assert bytes(name.tolist()).decode() == str(dtype)
    large = torch.arange(3 << 20)
    assert_same(client.f(large)[0], large)


def test_thousands_of_calls_in_flight_each_keep_a_stream(rig):
    lengths = [100_000 if number % 500 == 499 else 1 + number % 400 for number in range(2500)]
    arguments = [torch.full((length,), number) for number, length in enumerate(lengths)]
    server, _ = rig.serve(lambda x: x.sum())
    sums = postman.call_at_once(server.address, "f", arguments, 2 * PATIENCE)
    assert sums == [number * length for number, length in enumerate(lengths)]


def test_nests_arrive_as_tuples_and_sorted_dicts(rig):
    seen = []
    client = serve(rig, lambda *args: seen.append(args) or [args[0], None, 3, 0.5, True])
    one = torch.ones(1)
    result = client.f({key: [one] for key in "zéaZ"}, None)
    numbers = torch.tensor(3), torch.tensor(0.5, dtype=torch.float64), torch.tensor(True)
    assert_same(result, (dict.fromkeys("zéaZ", (one,)), (), *numbers))
    assert repr(seen) == repr([({key: (np.ones(1, "f"),) for key in "Zazé"}, ())])


def test_a_signature_restores_lists_and_none(rig):
    specs = {"items": [ferry.Spec((1,), "float32")], "absent": None, "empty": {}}
    client = serve(rig, lambda x: x["absent"] is None, signature=(specs,))
    assert client.f({"items": [torch.ones(1)], "absent": None, "empty": {}})
    with pytest.raises(ValueError, match=r'args\[0\]\["items"\]\[0\] must be float32\[1\]'):
        client.f({"items": [torch.ones(2)], "absent": None, "empty": {}})


class OwnError(Exception):
    pass


@pytest.mark.parametrize(
    ("error", "kind", "message"),
    [
        (IndexError("two\nlines " + "é" * 999), IndexError, "two\nlines " + "é" * 999),
        (NotImplementedError(), NotImplementedError, ""),
        (OwnError("mine"), RuntimeError, "OwnError: mine"),
        (SystemExit(3), RuntimeError, "SystemExit: 3"),
        (ferry.InvalidArgument("too long"), ValueError, "too long"),
    ],
    ids=["builtin", "empty", "own", "exit", "ours"],
)
def test_an_exception_keeps_its_type_and_the_stream_goes_on(rig, error, kind, message):
    server, _, queue = rig.serve_queue(1)
    client = connect(rig, server.address)
    client.send("f", torch.ones(1))
    queue.get(timeout=PATIENCE).fail(error)
    with pytest.raises(kind) as caught:
        client.receive()
    assert (type(caught.value), str(caught.value)) == (kind, message)
    assert client.echo(torch.tensor(7)) == 7


def test_the_librarys_failures_are_builtin_exceptions(rig):
    client = serve(rig, lambda: {"name": "text"})
    with pytest.raises(AttributeError, match='no method "ecko"'):
        client.ecko()
    with pytest.raises(ValueError, match=r'result\["name"\] is a string'):
        client.f()
    assert client.echo(torch.tensor(7)) == 7


def test_replies_come_in_the_order_of_their_requests(rig):
    gate = rig.gate()
    server = rig.server()
    server.bind("slow", gate)
    server.bind("open", gate.open)
    server.start()
    client = connect(rig, server.address)
    client.send("slow", torch.tensor(1))
    client.send("missing")
    client.send("open")
    assert client.receive() == 1
    with pytest.raises(AttributeError):
        client.receive()
    assert client.receive() == ()


def test_a_server_of_the_drop_in_module_serves_the_old_clients(rig):
    queue = compat.ComputationQueue(4)

    def work():
        for batch in queue:
            with batch:
                batch.set_outputs(batch.get_inputs()[0] * 2)

    server = compat.Server("127.0.0.1:0")
    server.bind("norm", lambda x: x.norm(dim=1), batch_size=2, wait_till_full=True)
    server.bind("fail", lambda: {}["key"])
    server.bind_queue_batched("double", queue)
    server.run()
    rig.callback(server.stop)
    worker = threading.Thread(target=work)
    worker.start()
    rig.callback(worker.join)
    rig.callback(queue.close)

    old = connect(rig, f"127.0.0.1:{server.port()}")
    new = compat.Client(f"127.0.0.1:{server.port()}")
    old.send("norm", torch.tensor([3.0, 4.0]))
    assert new.norm(torch.tensor([6.0, 8.0]), timeout=PATIENCE) == 10
    assert old.receive() == 5
    assert_same(old.double(torch.arange(10)), torch.arange(10) * 2)
    with pytest.raises(KeyError, match="key"):
        old.fail()
    queue.close()
    with pytest.raises(ConnectionError):
        old.double(torch.arange(10))
