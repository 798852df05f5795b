"""Computations as a server's methods."""

import copy
import math
import pickle
from concurrent.futures import ThreadPoolExecutor

import graphs
import numpy as np
import onnx
import pytest
from remote import FAIL, HOLD, INT, Site, add, add_one
from support import BRIEF, PATIENCE, assert_same, method_stats, results, wait_for_pending

import tensorferry as ferry
from tensorferry import ops

ROWS = ferry.Spec((None, 3), "float32")
WEIGHTS = np.arange(6, dtype=np.float32).reshape(3, 2)


@pytest.fixture(params=["local", "shm"])
def site(request):
    """Where the session is that a bound computation runs in."""
    with Site(request.param) as site:
        yield site


@pytest.fixture
def model(tmp_path):
    onnx.save(graphs.linear(WEIGHTS), tmp_path / "linear.onnx")
    return ferry.Computation.load(tmp_path / "linear.onnx")


def test_signature_and_docstring_come_from_the_computation(site, session):
    @ferry.computation(INT, INT)
    def subtract(a, b):
        """Takes b from a."""
        return a - b

    _, client = site.serve(subtract)
    assert_same(client.f(np.int32(5), 3), np.int32(2))
    assert_same(client.f(b=5, a=3), np.int32(-2))
    entry = client.methods()["f"]
    assert (entry["signature"], entry["returns"]) == ((INT, INT), INT)
    assert entry["doc"] == "Takes b from a."
    for args in [(1,), (1, np.int64(1)), (1, np.int32([1]))]:
        with pytest.raises(ferry.InvalidArgument):
            client.f(*args)


def test_arguments_and_results_may_be_nests(site, session):
    @ferry.computation({"pair": (INT, INT), "list": [INT]})
    def shuffle(nest):
        a, b = nest["pair"]
        return [{"sum": a + b, "same": a}, (nest["list"], b * 2)]

    _, client = site.serve(shuffle)
    one, two, three, four = np.int32([1, 2, 3, 4])
    result = client.f({"list": [three], "pair": (one, two)})
    assert_same(result, [{"sum": three, "same": one}, ([three], four)])


def test_result_may_be_none_or_a_boolean(site, session):
    _, client = site.serve(ferry.computation(INT)(lambda x: None))
    assert client.f(1) is None
    _, client = site.serve(ferry.computation(INT)(lambda x: x > 0))
    assert_same([client.f(1), client.f(0)], [np.True_, np.False_])


def test_ten_concurrent_calls_add_to_a_captured_variable(site, session):
    variable = ferry.Variable(np.int32(0))
    server = site.server()
    server.bind("add", ferry.computation(INT)(variable.assign_add), num_threads=4)
    server.bind("read", ferry.computation(variable.read))
    client = site.start(server)
    with ThreadPoolExecutor(10) as pool:
        assert list(pool.map(client.add, [2] * 10)) == [None] * 10
    assert client.read() == variable.numpy() == 20
    variable.assign(1)
    assert client.read() == 1


def test_call_fills_a_captured_queue(site, session):
    queue = ferry.FifoQueue(4)

    @ferry.computation(ferry.Spec((None,), "int32"))
    def fill(numbers):
        queue.enqueue_many(numbers)
        queue.enqueue(numbers.max() + 1)

    _, client = site.serve(fill)
    client.f(np.int32([200, 300]))
    waiting = client.f.submit(np.int32([1, 2, 3]))
    assert [queue.dequeue() for _ in range(7)] == [200, 300, 301, 1, 2, 3, 4]
    assert waiting.result(PATIENCE) is None


def test_computation_calls_a_remote_method(site, session):
    _, inner = site.serve(add)
    _, outer = site.serve(ferry.computation(INT)(lambda x: inner.f(x * 2, b=1) * 10))
    assert_same(outer.f(2), np.int32(50))


def test_executor_of_this_process_dials_as_the_traced_client_does(rig):
    server = rig.server(token="secret")
    server.bind("f", add_one)
    client = rig.start(server, token="secret")
    twice = ferry.computation(INT)(lambda x: client.f(client.f(x)))
    assert ferry.Session().call(twice, 1).get(PATIENCE) == 3


def test_remote_executor_dials_with_its_own_token():
    with Site("shm") as site:
        server = site.server(token="secret")
        server.bind("f", add_one)
        client = site.start(server, token="secret")
        relay = ferry.computation(INT)(client.f)
        assert site.session(token="secret").call(relay, 1).get() == 2
        with pytest.raises(ferry.Unauthenticated):
            site.session().call(relay, 1).get()


def test_pickled_computation_leaves_its_clients_token_behind(local):
    server = local.server(token="open sesame")
    server.bind("f", add_one)
    relay = ferry.computation(INT)(local.start(server, token="open sesame").f)
    pickled = pickle.dumps(relay)
    assert b"open sesame" not in pickled
    with ferry.Session(token="open sesame", timeout=PATIENCE):
        assert pickle.loads(pickled)(1).get() == 2
    with ferry.Session(timeout=PATIENCE):
        assert copy.deepcopy(relay)(1).get() == 2


def test_server_keeps_what_its_computation_captured(local):
    def make():
        variable = ferry.Variable(7, session=ferry.Session())
        return ferry.computation(variable.read)

    assert local.serve(make())[1].f() == 7


def test_model_is_batched_with_the_signature_of_one_row(site, session, model):
    server, client = site.serve(model, 4, max_wait=math.inf)
    rows = np.arange(12, dtype=np.float32).reshape(4, 3)
    assert_same(np.stack(results([client.f.submit(x=row) for row in rows])), rows @ WEIGHTS)
    stats, entry = method_stats(server, "f"), client.methods()["f"]
    assert (stats["calls"], stats["batches"], entry["batch_size"]) == (4, 1, 4)
    assert entry["signature"] == (ferry.Spec((3,), "float32"),)
    assert entry["returns"] == ferry.Spec((2,), "float32")


def test_concat_joins_and_splits_rows(site, session, model):
    server, client = site.serve(model, 4, collate="concat")
    rows = np.arange(30, dtype=np.float32).reshape(10, 3)
    assert_same(client.f(rows), rows @ WEIGHTS)
    assert method_stats(server, "f")["batches"] == 3


def test_given_signature_and_returns_replace_the_computations(local):
    narrow = ferry.Spec((1, 3), "float32")
    relu = ferry.computation(ROWS)(ops.relu)
    _, client = local.serve(relu, signature=(narrow,), returns=narrow)
    assert client.methods()["f"]["returns"] == narrow
    assert client.f(np.ones((1, 3), np.float32)).shape == (1, 3)
    with pytest.raises(ferry.InvalidArgument):
        client.f(np.ones((2, 3), np.float32))


def test_binding_says_what_is_wrong(local):
    server = local.server()
    with pytest.raises(ferry.AlreadyExists):
        server.bind("echo", add_one)
    with pytest.raises(ferry.InvalidArgument, match="axis"):
        server.bind("scalars", add_one, batch_size=4)
    with pytest.raises(ferry.InvalidArgument, match="list"):
        server.bind("lists", ferry.computation(ROWS)(ops.relu), batch_size=4, collate="list")
    with pytest.raises(ferry.InvalidArgument, match="num_threads"):
        server.bind("f", add_one, num_threads=0)
    with pytest.raises(ferry.InvalidArgument, match="only for a Computation"):
        server.bind("f", abs, session=ferry.Session())
    server.start()
    with pytest.raises(ferry.FailedPrecondition):
        server.bind("late", add_one)


def test_engines_error_fails_that_call_alone(site):
    _, client = site.serve(add_one, session=site.session(site.engine()))
    with pytest.raises(ferry.Error, match="the engine broke"):
        client.f(FAIL)
    assert client.f(1) == 2


def test_num_threads_and_max_pending_bound_what_runs_and_waits():
    with Site("local") as site:
        engine = site.engine()
        server, client = site.serve(
            add_one, num_threads=2, max_pending=1, session=site.session(engine)
        )
        accepted = []
        for _ in range(2):
            accepted.append(client.f.submit(HOLD))
            engine.wait_for_entry()
        accepted.append(client.f.submit(1))
        wait_for_pending(server, "f", 1)
        with pytest.raises(ferry.ResourceExhausted):
            client.f(1)
        engine.open()
        assert results(accepted) == [HOLD + 1, HOLD + 1, 2]


def test_paused_waits_for_a_running_computation_and_holds_new_calls(site):
    engine = site.engine()
    variable = ferry.Variable(np.int32(1), session=site.session(engine))
    server, client = site.serve(ferry.computation(INT)(lambda x: x + variable))
    running = client.f.submit(HOLD)
    engine.wait_for_entry()
    with pytest.raises(ferry.DeadlineExceeded), server.paused("f", BRIEF):
        pass
    engine.open()
    with server.paused("f", PATIENCE):
        held = client.f.submit(1)
        wait_for_pending(server, "f", 1)
        variable.assign(10)
    assert results([running, held]) == [HOLD + 1, 11]


@pytest.mark.parametrize("ending", ["deadline", "cancel", "close", "stop"])
def test_graph_is_told_to_stop_when_its_callers_are_gone(site, ending):
    engine = site.engine()
    server, client = site.serve(add_one, session=site.session(engine))
    assert client.f(1) == 2  # So that the deadline is not spent on compiling.
    future = client.f.submit(HOLD, timeout=0.3 if ending == "deadline" else None)
    engine.wait_for_entry()
    endings = {
        "cancel": future.cancel,
        "close": lambda: client.close(grace=0),
        "stop": lambda: server.stop(0),
    }
    endings.get(ending, future.exception)()
    assert isinstance(future.exception(PATIENCE), ferry.Error)
    assert engine.cancelled.wait(PATIENCE)


def test_stop_lets_a_running_computation_finish_within_its_grace(site):
    engine = site.engine()
    server, client = site.serve(add_one, session=site.session(engine))
    future = client.f.submit(HOLD)
    engine.wait_for_entry()
    with ThreadPoolExecutor(1) as pool:
        stopping = pool.submit(server.stop, PATIENCE)
        with pytest.raises(TimeoutError):
            stopping.result(BRIEF)
        engine.open()
    assert future.result(PATIENCE) == HOLD + 1


def test_bound_computation_outlives_a_clear(site, session):
    _, client = site.serve(add_one)
    session.clear()
    assert client.f(1) == 2
