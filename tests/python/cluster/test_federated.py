"""The federated operators, in each of the four ways to run them."""

import collections
import concurrent.futures
import math
import multiprocessing
import shutil
import threading

import federation
import launchers
import ml_dtypes
import numpy as np
import pytest
from federation import draw, fail_at, identity, larger, negate, rows_of, train
from support import BRIEF, PATIENCE, Rig, assert_same, eventually

import tensorferry as ferry
from tensorferry.federated import Runtime

IDS = [0, 1, 2, 3, 4]
DATA = [rows_of(client) for client in IDS]
WEIGHTS = np.array([1, 2, 3], np.float32)
TRAINED = np.stack([WEIGHTS + rows.mean(axis=0) for rows in DATA])
COUNTS = [len(rows) for rows in DATA]


@pytest.fixture(scope="module")
def addresses():
    with Rig("shm") as rig:
        yield [federation.spawn_worker(rig).address for _ in range(2)]


@pytest.fixture(scope="module")
def pool():
    context = multiprocessing.get_context("forkserver")
    with concurrent.futures.ProcessPoolExecutor(2, context) as pool:
        yield pool


class Way:
    def __init__(self, name, workers):
        self.has_addresses = name in ("addresses", "data on workers")
        self.workers = workers

    def runtime(self, **options):
        return Runtime(self.workers, default_num_clients=5, timeout=PATIENCE, **options)

    def __call__(self, function):
        """The function as this way takes it."""
        return function.__name__ if self.has_addresses else function


@pytest.fixture(params=["threads", "pool", "addresses", "data on workers"])
def way(request):
    if request.param in ("threads", "pool"):
        workers = request.getfixturevalue("pool") if request.param == "pool" else None
        return Way(request.param, workers)
    first, second = workers = request.getfixturevalue("addresses")
    if request.param == "data on workers":
        workers = {first: IDS[:3], second: IDS[3:]}
    return Way(request.param, workers)


@pytest.fixture
def fed(way):
    with way.runtime() as runtime:
        yield runtime


def assert_close(got, expected):
    assert got.dtype == np.float32
    np.testing.assert_allclose(got, expected, rtol=1e-6)


@pytest.mark.parametrize("clients_per_thread", [1, 2, 100])
def test_mean_and_sum_of_a_map_agree_with_numpy(way, clients_per_thread):
    with way.runtime(clients_per_thread=clients_per_thread) as fed:
        updates = fed.map(way(train), fed.broadcast(WEIGHTS), fed.at_clients(DATA))
        weighted = fed.mean(updates["weights"], weight=updates["count"])
        plain, total = fed.mean(updates), fed.sum(updates)
        assert_close(weighted.get(), np.average(TRAINED, axis=0, weights=COUNTS))
        assert_close(plain["weights"].get(), TRAINED.mean(axis=0))
        assert_close(total.get()["weights"], TRAINED.sum(axis=0))
        assert_same([plain.get()["count"], total["count"].get()], [sum(COUNTS) / 5, sum(COUNTS)])
        assert weighted.missing == []


def test_a_mean_of_state_dicts_keeps_their_metadata(fed):
    state_dict = collections.OrderedDict(eps=np.float32([2**-12]))
    state_dict._metadata = {"": {"version": 3}}
    mean = fed.mean(fed.at_clients([state_dict] * len(IDS))).get()
    assert_same(mean, state_dict)
    assert mean._metadata == state_dict._metadata


def test_computations_map_and_aggregate(fed):
    updates = fed.map(federation.traced_train, fed.broadcast(WEIGHTS), fed.at_clients(DATA))
    weight = fed.at_clients(np.array(COUNTS))
    assert_close(fed.mean(updates, weight).get(), np.average(TRAINED, axis=0, weights=COUNTS))
    add = federation.traced_add
    total = fed.aggregate(updates, np.zeros(3, np.float32), add, add, lambda total: total / 5)
    assert_close(total.get(), TRAINED.mean(axis=0))


def test_computation_takes_lists_of_numbers_for_tensors(way, fed):
    weights = fed.broadcast([1, 2, 3])
    rows = fed.map(way(federation.as_rows), fed.client_ids())
    assert_close(fed.mean(fed.map(federation.traced_train, weights, rows)).get(), [3, 4, 5.5])
    for unfit in ([1, 2], [[1], [2], [3]]):
        with pytest.raises(ferry.InvalidArgument, match=r"args\[0\] must be float32\[3\]"):
            fed.map(federation.traced_train, fed.broadcast(unfit), rows).get()


def test_client_that_fails_halfway_through_accumulate_adds_nothing(way):
    with way.runtime(max_threads=1) as fed:
        values = fed.at_clients(np.float32([[1] * 3, [2] * 3, [4] * 3, [8] * 3, [16] * 3]))
        accumulate, zero = way(federation.add_then_fail_at_two), np.zeros(3, np.float32)
        total = fed.aggregate(values, zero, accumulate, np.add, min_clients=4)
        assert_close(total.get(), [29] * 3)
        assert total.missing == [1]


@pytest.mark.parametrize("merges_here", [False, True])
def test_aggregate_runs_its_three_functions(way, fed, merges_here):
    merge = larger if merges_here else way(larger)
    zero = np.full(3, -np.inf, np.float32)
    result = fed.aggregate(fed.at_clients(TRAINED), zero, way(larger), merge, way(negate))
    assert_same(result.get(), -TRAINED.max(axis=0))


def test_collect_zip_and_items_keep_the_clients_order(way, fed):
    names = fed.at_clients(["a", "b", "c", "d", "e"])
    zipped = fed.zip({"id": fed.client_ids(), "rest": [names, fed.broadcast(None)]})
    assert fed.collect(zipped).get()[3] == {"id": 3, "rest": ["d", None]}
    assert zipped["rest"][-2].get() == list("abcde")
    assert fed.map(way(identity), (names, fed.client_ids()))[1].get() == IDS
    assert fed.zip(names, names).get()[0] == ("a", "a")
    with pytest.raises(ferry.NotFound, match="rests"):
        zipped["rests"].get()


def test_values_at_the_server_are_mapped_zipped_and_broadcast(way, fed):
    total = fed.sum(fed.client_ids())
    both = fed.zip({"total": fed.map(way(negate), total), "given": fed.at_server(2)})
    assert both.get() == {"total": -10, "given": 2}
    assert fed.sum(fed.broadcast(both["total"])).get() == -50
    assert fed.map(max, total, fed.at_server(11)).get() == 11


def test_selection_narrows_what_it_meets(way, fed):
    data, chosen = fed.at_clients(DATA), fed.select(np.array([4, 1, 2]))
    assert chosen.get() == chosen.clients == [4, 1, 2]
    assert_same(fed.zip(chosen, data)[1].get(), [DATA[4], DATA[1], DATA[2]])
    updates = fed.map(way(train), fed.broadcast(WEIGHTS), fed.select([3, 0], data))["weights"]
    expected = np.average(TRAINED[[3, 0]], axis=0, weights=[1, 7])
    assert_close(fed.mean(updates, fed.at_clients({0: 7, 3: 1})).get(), expected)
    assert_close(fed.mean(updates, fed.at_clients([7, 9, 9, 1, 9])).get(), expected)


def test_placing_copies_and_each_call_gets_its_own_copy(way, fed):
    weights, data = WEIGHTS.copy(), [rows.copy() for rows in DATA]
    shared, own = fed.broadcast(weights), fed.at_clients(data)
    weights[:] = data[0][:] = 0
    updates = fed.map(way(train), shared, own)["weights"]
    again = fed.map(way(train), updates, own)
    for _ in range(2):
        assert_same(fed.zip(updates, again)[0].get(), list(TRAINED))


def test_reductions_of_one_map_see_one_run_of_its_function(way, fed):
    updates = fed.map(way(federation.draw_update), fed.client_ids())
    weights, loss = fed.mean(updates["w"], updates["count"]), fed.mean(updates["loss"])
    assert weights.get()[0] == pytest.approx(loss.get())
    losses = updates["loss"].get()
    assert np.mean(losses) == pytest.approx(loss.get())
    assert fed.select([3, 1], updates["pair"][-1]).get() == [losses[3], losses[1]]
    assert fed.map(way(negate), updates["loss"]).get() == [-each for each in losses]
    for large in (updates, updates["w"], fed.map(way(identity), updates)["loss"]):
        with pytest.raises(ferry.FailedPrecondition, match=r"draw_update has already run.*keep"):
            fed.mean(large)


def test_small_item_of_a_large_tuple_serves_a_later_reduction(way, fed):
    pairs = fed.map(way(identity), (fed.broadcast(np.zeros(1000)), fed.client_ids()))
    assert fed.sum(pairs[0]).get().shape == (1000,)
    assert pairs[-1].get() == pairs[1].get() == IDS


def test_map_runs_at_each_client_once_whatever_is_selected(way, fed):
    drawn = fed.map(way(draw), fed.client_ids())
    first, second = fed.select([0, 1], drawn).get(), fed.select([2], drawn).get()
    assert fed.select([2, 1], drawn).get() == [*second, first[1]]
    with pytest.raises(ferry.FailedPrecondition, match=r"not at clients 3, 4.*keep"):
        drawn.get()


def test_map_does_not_run_again_after_a_reduction_that_failed(way, fed):
    values = fed.map(way(fail_at), fed.client_ids(), fed.broadcast(3))
    fed.sum(values)
    with pytest.raises(ferry.FailedPrecondition, match=r"reduction that failed.*map again"):
        fed.sum(values, min_clients=1)


def test_kept_value_and_computation_can_be_reduced_any_number_of_times(way, fed):
    kept = fed.keep(fed.map(way(federation.draw_update), fed.client_ids()))
    values = kept["loss"].get()
    assert fed.select([3, 1], kept["loss"]).get() == [values[3], values[1]]
    assert fed.sum(kept["w"]).get()[0] == pytest.approx(sum(values))
    double = ferry.computation(ferry.Spec((2000,), "float64"))(lambda x: x * 2)
    doubled = fed.map(double, kept["w"])
    assert fed.sum(doubled).get()[0] == pytest.approx(5 * fed.mean(doubled).get()[0])


def test_changing_what_was_got_changes_no_placed_value(way, fed):
    mean = fed.mean(fed.zip({"w": fed.at_clients(np.ones((5, 2)))}))
    for placed in (mean["w"], fed.at_server(np.ones(2)), fed.map(way(identity), mean["w"])):
        got = placed.get()
        got *= 100
        assert_same(fed.broadcast(placed).get()[0], np.ones(2))
    mean.get().clear()
    assert_same(mean.get(), {"w": np.ones(2)})


@pytest.mark.parametrize("bad", [math.nan, -math.inf])
def test_client_that_would_spoil_a_total_is_missing(way, fed, bad):
    rows = np.ones((5, 600), np.float32)
    rows[3, -1] = bad
    values = fed.zip({"w": fed.at_clients(rows)})
    ones, weight = fed.broadcast(np.ones(600, np.float32)), fed.at_clients([1, 1, 1, bad, 1])
    results = [
        (fed.mean(values, min_clients=4)["w"], 1, 'value["w"]'),
        (fed.sum(values, min_clients=4, timeout=math.inf)["w"], 4, 'value["w"]'),
        (fed.mean(ones, weight, min_clients=4), 1, "weight"),
        (fed.aggregate(values["w"], rows[0], way(larger), larger, min_clients=4), 1, "value"),
    ]
    for result, expected, path in results:
        assert_same(result.get(), np.full(600, expected, np.float32))
        assert result.missing == [3]
        kind = "NaN" if math.isnan(bad) else "an infinity"
        assert f"client 3: {path} holds {kind}" in str(result.errors[3])
    with pytest.raises(ferry.Unavailable, match="client 3 did not report"):
        fed.mean(values, min_clients=5).get()
    weightless = fed.mean(values, fed.at_clients([1, 1, 1, 0, 1]), min_clients=5)
    assert_same(weightless.get(), {"w": rows[0]})
    np.testing.assert_equal(fed.mean(values).get()["w"][-1], bad)
    np.testing.assert_equal(fed.collect(values["w"], min_clients=5).get(), rows)


def test_aggregate_finds_nan_beside_other_objects():
    with Runtime() as fed:
        values = fed.at_clients([({"a"}, 1.0), ({"b"}, math.nan)])
        names = fed.aggregate(values, set(), lambda s, v: s | v[0], set.union, min_clients=1)
        assert (names.get(), names.missing) == ({"a"}, [1])


def test_mean_accumulates_in_float64_and_keeps_dtypes(fed):
    dtypes = [np.float16, ml_dtypes.bfloat16, np.float32, np.float64, np.complex64, np.complex128]
    dtypes += [np.int8, np.uint8, np.int16, np.uint16, np.int32, np.uint32, np.int64, np.uint64]
    numbers = np.random.default_rng(0).integers(0, 128, (5, 2, 700))
    values = [{np.dtype(each).name: row.astype(each) for each in dtypes} for row in numbers]
    for name, got in fed.mean(fed.at_clients(values)).get().items():
        exact = numbers.mean(axis=0)
        assert_same(got, (exact.round() if "int" in name else exact).astype(name))
    cancelling = np.array([2.0**30, 1, 1, 3, -(2.0**30)], np.float32)
    assert_same(fed.mean(fed.at_clients(cancelling)).get(), np.float32(1))
    assert_same(fed.sum(fed.at_clients(np.ones((5, 1), bool))).get(), np.array([5]))
    with pytest.raises(ferry.InvalidArgument, match="does not fit in int8"):
        fed.sum(fed.at_clients(np.full(5, 100, np.int8))).get()
    with pytest.raises(ferry.InvalidArgument, match="does not fit in float16"):
        fed.sum(fed.at_clients(np.full(5, 20000, np.float16))).get()


def test_clients_exception_names_it(way, fed):
    values = fed.map(way(fail_at), fed.client_ids(), fed.broadcast(3))
    result = fed.mean(values)
    for _ in range(2):
        with pytest.raises(ferry.RemoteError if way.has_addresses else KeyError, match="client 3"):
            result.get()
    assert fed.sum(fed.client_ids()).get() == 10


def test_min_clients_does_without_a_failing_client(way, fed):
    values = fed.map(way(fail_at), fed.client_ids(), fed.broadcast(3))
    mean = fed.mean(values, fed.at_clients([1, 1, 1, 50, 1]), min_clients=4)
    assert (mean.get(), mean.missing) == (7 / 4, [3])
    assert mean.errors[3].type_name == "KeyError"
    assert fed.collect(values, min_clients=1).get() == [0, 1, 2, 4]
    kept = fed.keep(values, min_clients=4)
    total = fed.sum(fed.zip(kept, fed.at_clients(IDS)))
    assert (total.get(), total[0].missing, kept.missing) == ((7, 7), [3], [3])
    with pytest.raises(ferry.Unavailable, match=r"client 3 did not report.*min_clients=5"):
        fed.sum(values, min_clients=5).get()


@pytest.mark.parametrize("odd", [1, 4])
def test_values_that_cannot_be_averaged_are_never_tolerated(fed, odd):
    values = [{"w": np.zeros(2 + (client == odd))} for client in IDS]
    with pytest.raises(ferry.InvalidArgument, match=r'client \d: value\["w"\] is float64\[\d\]'):
        fed.mean(fed.at_clients(values), min_clients=1).get()
    weight = fed.at_clients([-1 if client == odd else 1 for client in IDS])
    with pytest.raises(ferry.InvalidArgument, match=f"client {odd}: a weight must be"):
        fed.mean(fed.client_ids(), weight, min_clients=1).get()
    with pytest.raises(ferry.InvalidArgument, match="weights add up to 0"):
        fed.mean(fed.client_ids(), fed.broadcast(0)).get()


def test_conflicting_client_counts_are_named(fed):
    with pytest.raises(ferry.InvalidArgument, match=r"counts conflict.* 5 clients.* 3"):
        fed.mean(fed.at_clients(IDS), weight=fed.at_clients([1, 2, 3]))
    with pytest.raises(ferry.InvalidArgument, match="at client 2, but another is only at client"):
        fed.zip(fed.select([1, 2]), fed.at_clients({0: 0, 1: 1}))


def test_closed_runtime_refuses_everything(fed):
    values = fed.client_ids()
    fetched, unfetched = fed.sum(values), fed.sum(values)
    fetched.get()
    fed.close()
    assert fetched.get() == 10
    for use in (unfetched.get, values.get, lambda: fed.broadcast(1)):
        with pytest.raises(ferry.FailedPrecondition, match="closed"):
            use()


@pytest.mark.parametrize("on_workers", [False, True])
def test_results_come_in_the_library_of_the_clients_values(addresses, on_workers):
    torch = pytest.importorskip("torch")
    with Runtime(addresses if on_workers else None) as fed:
        states = [collections.OrderedDict(w=torch.tensor([x], dtype=torch.bfloat16)) for x in IDS]
        placed = fed.keep(fed.at_clients(states))
        mean = fed.mean(placed, fed.at_clients(np.ones(5))).get()["w"]
        assert (mean.dtype, mean.item()) == (torch.bfloat16, 2)
        assert torch.equal(placed.get()[4]["w"], states[4]["w"])


def test_count_is_inferred_or_else_the_default():
    with Runtime() as fed:
        assert fed.sum(fed.zip(fed.broadcast(1), fed.at_clients([0] * 7))[0]).get() == 7
        assert fed.collect(fed.broadcast(1)).get() == []
        assert fed.aggregate(fed.at_clients([]), 3, max, max, negate).get() == -3
        with pytest.raises(ferry.InvalidArgument, match="default_num_clients"):
            fed.sum(fed.broadcast(1))
    with Runtime(default_num_clients=2) as fed:
        assert fed.sum(fed.broadcast(1)).get() == 2
        assert fed.sum(fed.at_clients([1, 1, 1])).get() == 3


@pytest.mark.parametrize("clients_per_thread", [1, 2, 3])
def test_clients_per_thread_says_how_many_run_at_once(clients_per_thread):
    together = threading.Barrier(6 // clients_per_thread, timeout=PATIENCE)

    def meet(_):
        together.wait()
        return threading.get_ident()

    with Runtime(clients_per_thread=clients_per_thread, max_threads=8) as fed:
        threads = fed.map(meet, fed.at_clients(range(6))).get()
    assert set(collections.Counter(threads).values()) == {clients_per_thread}


@pytest.mark.parametrize("on_pool", [False, True])
def test_each_call_gets_its_own_copy_of_any_object(pool, on_pool):
    shared = set()
    boxed = np.array([shared])
    with Runtime(pool if on_pool else None, default_num_clients=3) as fed:
        places = [fed.at_clients([shared] * 3), fed.broadcast(shared)]
        places += [fed.keep(places[0]), fed.map(np.ndarray.item, fed.at_clients([boxed] * 3))]
        for placed in places[:3]:
            placed.get()[0].add("got")
            assert fed.map(federation.grow, placed).get() == [1] * 3
        shared.add("later")
        for placed in places:
            assert fed.map(federation.grow, placed).get() == [1] * 3
    assert shared == {"later"}


def test_each_client_trains_its_own_module_with_its_own_optimizer():
    torch = pytest.importorskip("torch")
    model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.zeros_(model.weight)
    optimizer = torch.optim.SGD(model.parameters(), lr=1)

    def step(model, optimizer, x):
        model(torch.tensor([x])).backward()
        optimizer.step()
        return model.weight.item()

    with Runtime() as fed:
        data = fed.at_clients([1.0, 2.0, 3.0])
        for pair in (fed.at_clients([(model, optimizer)] * 3), fed.broadcast((model, optimizer))):
            assert fed.map(step, pair[0], pair[1], data).get() == [-1, -2, -3]
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
        for alone in (optimizer, (optimizer, scheduler), {"opt": optimizer, "x": torch.ones(1)}):
            with pytest.raises(TypeError, match="in one value with its model"):
                fed.at_clients([alone] * 3)
        with pytest.raises(TypeError, match="in one value with its model"):
            fed.keep(fed.select([0], pair[1]))
        kept = fed.keep(fed.select([0], pair))
        assert fed.map(step, kept[0], kept[1], data).get() == [-1]
    assert (model.weight.item(), model.weight.grad) == (0, None)


def test_object_that_cannot_be_copied_is_never_shared():
    locks = [threading.Lock() for _ in range(2)]
    with Runtime() as fed:
        assert fed.map(identity, fed.at_clients(locks)).get() == locks
        with pytest.raises(TypeError, match=r"client 1: .* copy of a lock.*client_ids"):
            fed.at_clients([locks[0]] * 2)
        with pytest.raises(TypeError, match=r"client 0: .* copy of a Event"):
            fed.at_clients([threading.Event()])
        with pytest.raises(TypeError, match=r"client 4: .* copy of a Event"):
            fed.keep(fed.map(lambda _: threading.Event(), fed.select([4])))


def test_plain_result_of_a_strategy_says_who_is_missing():
    def median(values, **options):
        return np.median(fed.collect(values, **options).get())

    with Runtime(strategy={"mean": median}, default_num_clients=4) as fed:
        mean = fed.mean(fed.map(fail_at, fed.client_ids(), fed.broadcast(3)), min_clients=1)
        assert (mean.get(), mean.missing) == (1, [3])


def test_strategy_replaces_an_operator_and_can_build_on_it():
    def median(values):
        return np.median(fed.collect(values).get())

    def noisy_broadcast(value):
        return fed.broadcast(value + 1)

    with Runtime(strategy={"mean": median, "broadcast": noisy_broadcast}) as fed:
        assert fed.mean(fed.at_clients([1, 2, 100])).get() == 2
        assert fed.zip(fed.broadcast(1), fed.select(["a"])).get() == [(2, "a")]


def test_get_that_runs_out_leaves_the_round_running(local):
    gate, server = local.gate(), local.server()
    server.bind("gate", gate)
    server.mount("executor", ferry.Executor())
    server.start()
    for workers, function in [(None, gate), ([server.address], "gate")]:
        fed = local.enter_context(Runtime(workers))
        result = fed.sum(fed.map(function, fed.at_clients([1, 2])))
        with pytest.raises(ferry.DeadlineExceeded):
            result.get(BRIEF)
    gate.open()
    assert result.get(PATIENCE) == 3


def test_client_that_hangs_takes_no_thread_from_later_rounds():
    release = threading.Event()
    with Runtime(default_num_clients=1, max_threads=1) as fed:
        hanging = fed.map(lambda _: release.wait(PATIENCE), fed.client_ids())
        try:
            with pytest.raises(ferry.DeadlineExceeded):
                fed.sum(hanging, timeout=BRIEF).get()
            assert fed.sum(fed.broadcast(3)).get(PATIENCE / 2) == 3
        finally:
            release.set()


def test_get_of_a_value_at_the_clients_keeps_to_its_timeout():
    release = threading.Event()
    with Runtime(default_num_clients=1) as fed:
        with pytest.raises(ferry.DeadlineExceeded):
            fed.map(lambda _: release.wait(0.9), fed.client_ids()).get(0.01)
        release.set()


def test_threads_run_rounds_in_a_forked_child():
    with Runtime(max_threads=1) as fed:
        values = fed.at_clients([1, 2])
        assert fed.sum(values).get() == 3
        child = multiprocessing.get_context("fork").Process(
            target=lambda: assert_same(fed.sum(values).get(PATIENCE), 3)
        )
        child.start()
        child.join()
        assert child.exitcode == 0


def test_placed_value_does_not_pass_for_a_plain_one():
    with Runtime() as fed:
        for placed in (fed.at_server(0), fed.at_clients([0])):
            for use in (bool, np.asarray, lambda value: fed.at_clients([value])):
                with pytest.raises((TypeError, ferry.InvalidArgument), match=r"get\(\) it first"):
                    use(placed)


def test_closing_stops_threads_after_their_current_client(local):
    gate, before = local.gate(), threading.active_count()
    fed = Runtime(default_num_clients=100, max_threads=1)
    fed.sum(fed.map(gate, fed.client_ids()))
    gate.wait_for_entry()
    fed.close(0)
    gate.open()
    eventually(lambda: threading.active_count() <= before)
    assert gate.seen == [0]


def test_worker_gets_a_broadcast_once_and_data_once(local):
    events, server = [], local.server()
    executor = ferry.Executor(trace=events.append)
    server.mount("executor", executor)
    server.start()
    with Runtime([server.address], max_threads=1) as fed:
        data = fed.at_clients([DATA[0]] * 1000)
        updates = fed.map(federation.traced_train, fed.broadcast(WEIGHTS), data)
        counts = []
        for _ in range(2):
            assert_close(fed.mean(updates).get(), TRAINED[0])
            assert executor.stats()["runs"] == 1000 * (len(counts) + 1)
            counts.append(sum(event.operation == "put" for event in events))
        assert counts == [5, 7]  # Broadcast, data and computation, and each time plan and report.
        del data, updates
        eventually(lambda: executor.stats()["values"] == 1)  # The computation.


def test_batched_method_takes_several_clients_at_once(local):
    server = local.server()
    server.bind("double", lambda x: x * 2, batch_size=8, max_wait=float("inf"))
    server.mount("executor", ferry.Executor())
    server.start()
    with Runtime([server.address], max_threads=8, timeout=PATIENCE) as fed:
        assert fed.sum(fed.map("double", fed.at_clients(np.arange(32)))).get() == 992
    assert server.stats()["methods"]["double"]["batches"] == 4


@pytest.mark.parametrize(
    ("use", "kind", "text"),
    [
        (lambda fed: Runtime([]), ValueError, "empty"),
        (lambda fed: Runtime(2), TypeError, "list of addresses"),
        (lambda fed: Runtime({"a:1": [1], "b:1": [1]}), ValueError, "1 is on both a:1 and b:1"),
        (lambda fed: Runtime({"a:1": "alice"}), TypeError, "list of client ids"),
        (lambda fed: Runtime({"a:1": [1]}, default_num_clients=2), ValueError, "conflict"),
        (lambda fed: Runtime({"a:1": ["a"]}).select(["b"]), ferry.NotFound, "client 'b'"),
        (lambda fed: Runtime(strategy={"Mean": len}), ValueError, "no operator: mean"),
        (lambda fed: Runtime(clients_per_thread=0), ValueError, "clients_per_thread"),
        (lambda fed: Runtime(["a:1"]).at_clients([0, {"x": len}]), TypeError, r'1: value\["x"\]'),
        (lambda fed: (far := Runtime(["a:1"])).map(len, far.select([0])), TypeError, "bind it"),
        (lambda fed: fed.map("train", fed.client_ids()), ValueError, "pass the function"),
        (lambda fed: fed.map(max, fed.client_ids(), 1), TypeError, "broadcast"),
        (lambda fed: fed.map(max, fed.client_ids(), fed.at_server(1)), ValueError, "broadcast it"),
        (lambda fed: fed.broadcast(fed.client_ids()), ValueError, "reduce it first"),
        (lambda fed: fed.sum(Runtime().client_ids()), ValueError, "another runtime"),
        (lambda fed: fed.at_clients(3), TypeError, "a value for each client"),
        (lambda fed: fed.select([1, 1]), ValueError, "twice"),
        (lambda fed: fed.select([2], fed.at_clients([0])), ferry.NotFound, "not at client 2"),
        (lambda fed: fed.sum(fed.select([0]), min_clients=2), ValueError, "min_clients is 2"),
        (lambda fed: fed.sum(fed.select(["a"])).get(), ValueError, "cannot be added"),
        (
            lambda fed: fed.sum(fed.at_clients([np.array(["a"])])).get(),
            ValueError,
            "is str.*be added",
        ),
        (
            lambda fed: fed.mean(fed.at_clients([np.ones(1, ml_dtypes.float8_e5m2)])).get(),
            ValueError,
            "is float8_e5m2.*wider float",
        ),
    ],
)
def test_misuse_is_named(use, kind, text):
    with Runtime() as fed, pytest.raises(kind, match=text):
        use(fed)


ON_MPI = """
import sys
sys.path.insert(0, {tests!r})
import numpy as np
from mpi4py import MPI
from mpi4py.futures import MPIPoolExecutor
import tensorferry as ferry
from federation import fail_at, rows_of, train

def rank(_):
    return MPI.COMM_WORLD.rank

if __name__ == "__main__":
    data = [rows_of(client) for client in range(50)]
    with MPIPoolExecutor() as pool, ferry.federated.Runtime(pool) as fed:
        placed = fed.at_clients(data)
        updates = fed.map(train, fed.broadcast(np.zeros(3, np.float32)), placed)
        mean = fed.mean(updates["weights"], updates["count"]).get()
        np.testing.assert_allclose(mean, np.concatenate(data).mean(axis=0), atol=1e-6)
        assert 0 not in fed.map(rank, placed).get()
        some = fed.sum(fed.map(fail_at, fed.select(range(5)), fed.broadcast(1)), min_clients=4)
        print(some.get(), some.missing)
"""


@pytest.mark.skipif(not shutil.which("mpirun"), reason="needs Open MPI")
def test_rounds_run_on_mpi4py_futures(tmp_path):
    pytest.importorskip("mpi4py")
    script = tmp_path / "rounds.py"
    script.write_text(ON_MPI.format(tests=federation.__file__.rpartition("/")[0]))
    with launchers.mpirun(3, "-m", "mpi4py.futures", script) as job:
        assert job.finish() == "9.0 [1]\n"


def test_infinite_timeout_is_no_limit(fed):
    total = fed.sum(fed.at_clients(IDS), timeout=math.inf)
    assert total.get(math.inf) == sum(IDS)
