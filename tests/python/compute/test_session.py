"""Values in a session: making, selecting, fetching and freeing them."""

import asyncio
import copy
import pickle
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from remote import FAIL, HOLD, INT, Site, add, add_one
from support import BRIEF, PATIENCE, assert_same, eventually

import tensorferry as ferry
from tensorferry import ops


def test_tensor_is_put_and_fetched(session):
    ref = session.put(np.int32(10))
    assert type(ref) is ferry.Ref
    assert_same(ref.get(), np.int32(10))


def test_any_value_comes_back_as_it_was_put(session):
    value = {"a": [None, True, 1, 2.5], 3: ("text", b"bytes", np.arange(100_000.0).reshape(4, -1))}
    assert_same(session.put(value).get(), value)


def test_function_of_no_arguments_is_put_called_and_fetched(session):
    @ferry.computation
    def thousand():
        return np.int32(1000)

    assert_same(session.call(session.put(thousand)).get(), np.int32(1000))


def test_function_of_one_argument_is_put_called_and_fetched(session):
    result = session.call(session.put(add_one), session.put(np.int32(10)))
    assert_same(result.get(), np.int32(11))


def test_call_takes_keywords_numbers_and_nested_lists(session):
    @ferry.computation({"rows": ferry.Spec((None, 2), "float32")}, INT)
    def shift(batch, by):
        return batch["rows"] + by.astype("float32")

    expected = np.float32([[2, 3]])
    assert_same(session.call(shift, {"rows": [[1, 2]]}, by=1).get(), expected)
    put = session.put(shift)
    assert_same(session.call(put, by=1, batch={"rows": np.float32([[1, 2]])}).get(), expected)


@pytest.mark.parametrize("rows", [[np.float64([1, 2])], [(np.int64(1), np.float32(2))]])
def test_call_takes_lists_of_arrays_and_of_numpys_scalars(session, rows):
    identity = ferry.computation(ferry.Spec((None, 2), "float32"))(lambda x: x)
    assert_same(session.call(identity, rows).get(), np.float32([[1, 2]]))


@pytest.mark.parametrize("argument", [np.int64(1), np.int32([1]), 0.5, "1", [1], 2**40])
def test_argument_that_does_not_fit_the_signature_fails_the_result(session, argument):
    result = session.call(add_one, argument)
    with pytest.raises(ferry.InvalidArgument, match="int32"):
        result.get()


def test_only_a_computation_or_a_name_can_be_called(session):
    with pytest.raises(TypeError, match="cannot call a function"):
        session.call(lambda x: x, 1)
    with pytest.raises(ferry.InvalidArgument):
        session.call(session.put(1)).get()


def test_what_cannot_be_sent_is_refused_at_once_with_its_path(session):
    with pytest.raises(TypeError, match=r'value\["a"\]\[1\]: cannot send'):
        session.put({"a": [1, object()]})
    with pytest.raises(TypeError, match=r"args\[0\]: cannot send"):
        session.call(add_one, object())


def test_session_calls_the_methods_that_its_server_has_bound(site):
    def fail():
        raise KeyError("absent")

    session = site.opener(ferry.Executor(), scale=lambda x, by=2: x * by, fail=fail)()
    x = session.call(add_one, 1)
    assert session.call("scale", session.call("scale", x), by=10).get() == 40
    assert session.call(session.put("scale"), x).get() == 4
    with pytest.raises(ferry.RemoteError, match="KeyError") as caught:
        (session.call("fail") + 1).get()
    assert "in fail" in caught.value.traceback
    with pytest.raises(ferry.NotFound, match="scael"):
        session.call("scael", x).get()


def test_refs_nest_and_are_selected_by_name_and_by_index(session):
    x = session.put(np.int32(10))
    y = session.call(add_one, x)
    pair = session.put({"a": x, "b": y})
    assert (pair["a"].get(), pair["b"].get()) == (10, 11)
    assert (pair[0].get(), pair[np.int64(1)].get(), pair[-1].get()) == (10, 11, 11)
    deep = session.put([0, (pair, "text")])
    assert deep[1][0]["b"].get() == 11
    assert_same(deep.get(), [0, ({"a": np.int32(10), "b": np.int32(11)}, "text")])


def test_selecting_what_is_not_there_fails_that_ref_alone(session):
    pair = session.put({"a": 1, "b": 2})
    for key in ("c", 2, -3):
        with pytest.raises(ferry.NotFound, match=str(key)):
            pair[key].get()
    with pytest.raises(TypeError, match="str or an int"):
        pair[0:1]
    assert pair["a"].get() == 1


def test_ref_to_a_container_unpacks(session):
    first, second = session.put((1, [2]))
    assert (first.get(), second.get()) == (1, [2])
    assert list(session.put({"a": 1, "b": 2})) == ["a", "b"]
    with pytest.raises(TypeError, match="cannot iterate"):
        list(session.put(np.arange(3)))


def test_neither_side_sees_the_others_later_writes(session):
    array = np.zeros(100_000)
    ref = session.put(array)
    array += 1
    ref.get()[:] = 2
    assert not ref.get().any()


def test_ref_behaves_like_its_array(session):
    array = np.arange(6, dtype=np.float32).reshape(2, 3)
    ref = session.put(array)
    assert (ref.shape, ref.dtype, ref.ndim) == ((2, 3), np.float32, 2)
    assert_same(np.asarray(ref), array)
    assert_same(np.array(ref, np.int8), array.astype(np.int8))
    assert_same((1 + array * -ref @ ref.T / [1, 2]).numpy(), 1 + array * -array @ array.T / [1, 2])
    assert (float(ref.sum()), int(ref.max()), bool(ref.min() > 0)) == (15.0, 5, False)
    assert_same(((ref + 1) * ref / 2.0 - array)[-1].get(), ((array + 1) * array / 2 - array)[-1])
    assert ref in {ref}
    assert ref.session is session


def test_ref_describes_a_value_without_fetching_it(session):
    nest = session.put({"x": np.zeros((2, 3), np.uint8), "name": "text"})
    assert nest.describe()["x"] == ferry.Spec((2, 3), "uint8")
    with pytest.raises(TypeError, match="not a dict"):
        _ = nest.shape
    number = session.put(1.5)
    assert (number.shape, number.dtype) == ((), np.float64)
    assert_same(number.numpy(), np.float64(1.5))


def test_ref_cannot_be_made_or_copied_by_hand(session):
    ref = session.put(1)
    for attempt in (ferry.Ref, lambda: pickle.dumps(ref), lambda: copy.copy(ref)):
        with pytest.raises(TypeError):
            attempt()


def test_value_comes_back_in_the_library_of_its_first_tensor(site):
    torch = pytest.importorskip("torch")
    open_session = site.opener(ferry.Executor())
    session = open_session()
    ref = session.put({"x": torch.ones(2, requires_grad=True)})["x"] + np.ones(2, np.float32)
    assert torch.equal(ref.get(), torch.full((2,), 2.0))
    assert_same(ref.numpy(), np.float32([2, 2]))
    assert torch.equal((torch.ones(2) - ref).get(), -torch.ones(2))
    assert type(session.call(add_one, torch.tensor(1, dtype=torch.int32)).get()) is torch.Tensor
    assert type(open_session(tensors="torch").put(np.ones(2)).get()) is torch.Tensor
    assert type(open_session(tensors="numpy").put(torch.ones(2)).get()) is np.ndarray


def test_call_returns_at_once_and_a_slow_value_holds_up_only_its_dependents(site):
    engine = site.engine()
    session = site.session(engine)
    slow = session.call(add_one, HOLD)
    dependent = session.put({"later": session.call(add_one, slow)})["later"]
    engine.wait_for_entry()
    assert session.call(add_one, 1).get() == 2
    assert session.stats()["pending"] == 4
    with pytest.raises(ferry.DeadlineExceeded):
        dependent.get(BRIEF)
    engine.open()
    assert dependent.get() == HOLD + 2


def test_failure_reaches_its_dependents_alone_with_its_first_cause(site):
    session = site.session(site.engine())
    earlier = session.call(add_one, 1)
    failed = session.call(add_one, FAIL)
    dependents = [failed, failed + 1, session.put([failed])[0], session.call(add, earlier, failed)]
    for ref in dependents * 2:
        with pytest.raises(ferry.Error, match="the engine broke"):
            ref.get()
    assert session.call(add, earlier, earlier).get() == 4


def test_value_is_freed_when_its_ref_is_dropped_or_disposed(session):
    kept, dropped, disposed = (session.put(number) for number in range(3))
    assert session.stats()["values"] == 3
    del dropped
    assert session.stats()["values"] == 2
    disposed.dispose()
    disposed.dispose()
    assert session.stats()["values"] == 1
    for ref in (disposed, disposed + 1, session.put([disposed])):
        with pytest.raises(ferry.NotFound):
            ref.get()
    assert kept.get() == 0


def test_work_chained_on_a_disposed_value_still_finishes(site):
    engine = site.engine()
    session = site.session(engine)
    function, other = session.put(add), session.put(np.int32(1))
    slow = session.call(add_one, HOLD)
    total = session.call(function, slow, other)
    for ref in (function, other, slow):
        ref.dispose()
    assert session.stats()["values"] == 1
    engine.open()
    assert total.get() == HOLD + 2


def test_clear_frees_the_sessions_values_and_empties_the_caches(site):
    open_session = site.opener(ferry.Executor(cache_bytes=1 << 20))
    session, other = open_session(), open_session()
    foreign = other.put(5)
    result = session.call(add_one, 1)
    assert result.get() == 2
    before = session.stats()["executor"]
    assert before["graphs"] == 1
    assert before["cache_bytes"] > 0
    session.clear()
    stats = session.stats()
    assert stats["values"] == stats["executor"]["graphs"] == stats["executor"]["cache_bytes"] == 0
    with pytest.raises(ferry.NotFound):
        result.get()
    assert session.call(add_one, 1).get() == 2
    assert foreign.get() == 5


def test_closed_session_refuses_everything_and_frees_its_values(site):
    executor = ferry.Executor()
    session = site.opener(executor)()
    ref = session.put(1)
    assert ref.get() == 1
    session.close()
    session.close()
    uses = (ref.get, lambda: ref + 1, lambda: ref[0], session.stats, session.clear)
    for use in (*uses, lambda: session.put(1), lambda: session.call(add_one, 1)):
        with pytest.raises(ferry.FailedPrecondition):
            use()
    ref.dispose()
    eventually(lambda: executor.stats()["values"] == executor.stats()["sessions"] == 0)


def test_session_lives_as_long_as_its_refs():
    executor = ferry.Executor()
    ref = ferry.Session(executor).call(add_one, 1)
    assert ref.get() == 2
    del ref
    assert executor.stats()["sessions"] == executor.stats()["values"] == 0


def test_lost_session_is_unavailable_and_never_reconnects(rig):
    first = rig.server()
    first.mount("executor", ferry.Executor())
    first.start()
    session = ferry.Session(first.address, timeout=PATIENCE, **rig.client_options)
    assert (session.transport, session.address) == (rig.transport, first.address)
    ref = session.put(1)
    assert ref.get() == 1
    first.stop(grace=0)
    second = rig.server(first.address)
    second.mount("executor", ferry.Executor())
    second.start()
    for use in (ref.get, lambda: session.put(1).get(), session.stats):
        with pytest.raises(ferry.Unavailable):
            use()
    session.close()
    assert second.stats()["connections"] == 0


def test_connecting_says_what_is_wrong(local):
    server = local.server(token="secret")
    server.mount("worker", ferry.Executor())
    server.start()
    with pytest.raises(ferry.Unauthenticated):
        ferry.Session(server.address, name="worker", token="guess")
    with pytest.raises(ferry.NotFound, match="executor"):
        ferry.Session(server.address, token="secret")
    assert ferry.Session(server.address, name="worker", token="secret").put(1).get() == 1
    with pytest.raises(ferry.DeadlineExceeded):
        ferry.Session(local.vacant_address(), timeout=BRIEF)
    with pytest.raises(ferry.Unavailable):
        ferry.Session(local.vacant_address(), connect_timeout=BRIEF)
    with pytest.raises(TypeError, match="an address, an Executor or None"):
        ferry.Session(server)


def test_stats_bears_new_computations_at_any_moment():
    with ferry.Session() as session:
        called = []

        def call_another(*event):  # As another thread might, whenever a function starts or ends.
            called.append(ferry.computation(lambda: None))
            session.call(called[-1])

        call_another()
        sys.setprofile(lambda *event: len(called) < 100 and call_another())
        try:
            stats = session.stats()
        finally:
            sys.setprofile(None)
        assert stats["executor"]["sessions"] == 1
        assert len(called) > 2


def test_ref_of_another_session_is_copied(site):
    here, there = ferry.Session(), site.session()
    assert (there.put(np.int32(1)) + here.call(add_one, 1)).get() == 3
    copied = there.put({"x": here.put(4)})
    here.close()
    assert copied.get() == {"x": 4}


def test_sessions_timeout_covers_the_wait_for_a_ref_that_changes_places(site, tmp_path):
    engine = site.engine()
    held = site.session(engine).call(add_one, HOLD)
    with ferry.Session(timeout=BRIEF) as hasty:
        for attempt in (hasty.put, ferry.Variable(0).assign, lambda ref: hasty.call(add_one, ref)):
            with pytest.raises(ferry.DeadlineExceeded):
                attempt(held)
        queue = ferry.FifoQueue(1)
        never = ferry.computation(lambda: queue.dequeue(spec=INT))()
        with pytest.raises(ferry.DeadlineExceeded):
            ferry.save(tmp_path / "never", never)
        engine.open()


def test_plain_call_sends_a_ref_or_a_variable_as_its_value(site, session):
    _, client = site.serve(lambda x: add_one(x))
    variable = ferry.Variable(np.int32(1))
    variable.assign_add(1)
    sent = {"ref": add_one(1) + 1, "variable": [variable]}
    expected = {"ref": np.int32(3), "variable": [np.int32(2)]}
    assert_same(client.echo(sent), expected)
    assert_same(client.echo.submit(value=sent).result(), expected)
    assert_same(asyncio.run(client.echo.aio(value=sent)), expected)
    assert_same(client.f(variable), np.int32(3))  # The handler's own Ref leaves as a value too.


def test_file_is_given_the_values_of_refs_and_variables(session, tmp_path):
    ferry.save(tmp_path / "state", {"ref": add_one(1), "variable": ferry.Variable([1.5])})
    assert_same(ferry.load(tmp_path / "state"), {"ref": np.int32(2), "variable": np.array([1.5])})


def test_plain_call_waits_for_a_ref_within_its_timeout_and_off_the_event_loop(site):
    engine = site.engine()
    session = site.session(engine)
    _, client = site.serve()
    slow = session.call(add_one, HOLD)
    with pytest.raises(ferry.DeadlineExceeded):
        client.echo(slow, timeout=BRIEF)
    with pytest.raises(ferry.Error, match="the engine broke"):
        client.echo(session.call(add_one, FAIL))

    async def main():
        with pytest.raises(ferry.DeadlineExceeded):
            await client.echo.aio(slow, timeout=BRIEF)
        task = asyncio.create_task(client.echo.aio(slow))
        await asyncio.sleep(0)
        engine.open()
        return await task

    assert asyncio.run(main()) == HOLD + 1


def test_computations_and_ops_run_in_one_default_session_of_this_process():
    assert_same(add_one(10).numpy(), np.int32(11))
    default = ferry.default_session()
    assert default.transport == "local"
    assert add_one(1).session is ops.ones(2).session is default
    default.close()
    assert add_one(1).get() == 2


def test_with_makes_a_session_the_default_and_its_last_block_closes_it(site):
    outer, inner, default = site.session(), site.session(), ferry.default_session()
    with outer:
        kept = add_one(1)
        with inner:
            assert add_one(1).session is ferry.Variable(1).session is inner
            assert add_one(kept).session is (kept + 1).session is outer
            with outer:
                assert ferry.default_session() is outer
        assert ferry.default_session() is outer
        assert kept.get() == 2
    assert ferry.default_session() is default
    for session in (outer, inner):
        with pytest.raises(ferry.FailedPrecondition):
            session.put(1)


def test_each_thread_and_each_task_has_its_own_default():
    barrier = threading.Barrier(3, timeout=PATIENCE)

    def in_thread(_):
        with ferry.Session() as session:
            barrier.wait()
            is_own = add_one(1).session is session
            barrier.wait()
        return is_own

    async def in_task():
        with ferry.Session() as session:
            await asyncio.sleep(0)
            return await asyncio.to_thread(ferry.default_session) is session

    async def main():
        return await asyncio.gather(in_task(), in_task(), in_task())

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(in_thread, range(3))) == [True] * 3
    assert asyncio.run(main()) == [True] * 3


def test_threads_share_a_session(session):
    def chain(start):
        ref = session.put(np.int32(start))
        for _ in range(100):
            ref = add_one(ref) + 1
        return int(ref)

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(chain, range(16))) == list(range(200, 216))
    assert session.stats()["values"] == 0


def test_long_chain_behind_a_slow_value_finishes():
    with Site("local") as site:
        engine = site.engine()
        ref = site.session(engine).call(add_one, HOLD)
        for _ in range(50_000):
            ref = ref.session.put([ref])[0]
        engine.open()
        assert ref.get() == HOLD + 1
