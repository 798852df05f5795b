"""Variables, optimizers and queues on an executor."""

import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from remote import FAIL, HOLD, INT, add_one
from support import BRIEF, PATIENCE, assert_same, eventually

import tensorferry as ferry


@pytest.mark.parametrize("initial", [1, 1.5, True, [[3.0]], (1, 2), np.float16(2), np.ones((0, 2))])
def test_variable_starts_as_numpy_would(session, initial):
    variable = ferry.Variable(initial)
    expected = np.asarray(initial)
    assert_same(variable.numpy(), expected)
    assert (variable.shape, variable.dtype) == (expected.shape, expected.dtype)


def test_variable_starts_from_a_ref_in_that_refs_session(site):
    ref = site.session().call(add_one, 1)
    variable = ferry.Variable(ref, "count")
    assert (variable.session, variable.name, variable.dtype) == (ref.session, "count", np.int32)
    copied = ferry.Variable(variable, dtype="float32")
    variable.assign(5)
    assert_same(copied.numpy(), np.float32(2))
    assert ref.get() == 2


def test_variable_takes_and_gives_torch_tensors(session):
    torch = pytest.importorskip("torch")
    variable = ferry.Variable(torch.nn.Parameter(torch.ones(2)))
    variable.assign_add(torch.ones(2))
    variable.assign_add([1, 2])
    assert torch.equal(variable.read().get(), torch.tensor([3.0, 4.0]))
    assert_same(variable.numpy(), np.float32([3, 4]))


@pytest.mark.parametrize("initial", ["text", {"a": 1}, None, ["text"]])
def test_variable_is_one_tensor(initial):
    with pytest.raises(TypeError):
        ferry.Variable(initial)


def test_variable_says_where_it_lives(site, session):
    job = "localhost" if site.place == "local" else "worker"
    assert ferry.Variable(1).device == f"/job:{job}/replica:0/task:0/device:CPU:0"


def test_read_is_a_ref_that_later_updates_leave_alone(session):
    variable = ferry.Variable([1, 2], dtype="float32")
    reads = [variable.read()]
    for update, value in [
        (variable.assign_add, [1, 2]),
        (variable.assign, 7),
        (variable.assign, 0),
    ]:
        update(value)
        reads.append(variable.read())
    assert {type(read) for read in reads} == {ferry.Ref}
    assert_same(np.stack(reads), np.float32([[1, 2], [2, 4], [7, 7], [0, 0]]))


def test_variable_has_arithmetic(session):
    first, second = ferry.Variable([1.0]), ferry.Variable([2.0])
    first.assign(first * second)
    second.assign_add(second)
    alias = first
    first += 1
    assert first is alias
    assert_same((1 - first / second).numpy(), np.array([0.25]))
    with pytest.raises(TypeError, match="assign"):
        first *= 2


def test_operations_run_in_program_order_behind_a_slow_update(site):
    engine = site.engine()
    session = site.session(engine)
    variable, other = (ferry.Variable(np.int32(0), session=session) for _ in range(2))
    before = variable.read()
    variable.assign(session.call(add_one, HOLD))
    variable.assign_add(1)
    between = variable + 0
    variable.assign(5)
    other.assign(1)
    assert (before.get(), other.numpy()) == (0, 1)
    with pytest.raises(ferry.DeadlineExceeded):
        variable.numpy(BRIEF)
    engine.open()
    assert (between.get(), variable.numpy()) == (HOLD + 2, 5)


def test_assign_add_from_many_threads_loses_nothing(session):
    variable = ferry.Variable(np.zeros(1000, np.int64))
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda _: variable.assign_add(np.ones(1000, np.int64)), range(800)))
    assert_same(variable.numpy(), np.full(1000, 800))


@pytest.mark.parametrize("value", [np.int32([1, 2, 3]), np.float32([1, 2]), 0.5, [0.5, 1], "text"])
def test_failed_update_changes_nothing_and_is_raised_at_the_next_use(session, value):
    variable = ferry.Variable(np.int32([1, 2]), name="pair")
    variable.assign_add(value)
    with pytest.raises(ferry.InvalidArgument, match="pair"):
        variable.numpy()
    assert_same(variable.numpy(), np.int32([1, 2]))


def test_closing_waits_for_updates(site):
    engine = site.engine()
    events = []
    executor = ferry.Executor(engine, trace=events.append)
    session = site.opener(executor)()
    variable = ferry.Variable(np.int32(0), session=session)
    variable.assign(session.call(add_one, HOLD))
    with ThreadPoolExecutor(1) as pool:
        closing = pool.submit(session.close)
        with pytest.raises(TimeoutError):
            closing.result(BRIEF)
        engine.open()
        closing.result(PATIENCE)
    executor.stats()
    assert [event.code for event in events if event.operation == "assign"] == [ferry.Code.OK]


def test_closing_gives_up_on_updates_after_its_timeout(site):
    session = site.session(site.engine())
    variable = ferry.Variable(np.int32(0), session=session)
    variable.assign(session.call(add_one, HOLD))
    for wait in (session.flush, session.close):
        with pytest.raises(ferry.DeadlineExceeded):
            wait(BRIEF)
    with pytest.raises(ferry.FailedPrecondition):
        variable.numpy()


def test_closing_raises_an_updates_error_unless_the_block_has_its_own(site):
    def fail_an_update(then):
        with site.session(site.engine()):
            variable = ferry.Variable(np.int32(0))
            variable.assign(add_one(FAIL))
            then()

    with pytest.raises(ferry.Error, match="the engine broke"):
        fail_an_update(lambda: None)
    with pytest.raises(KeyError):
        fail_an_update(lambda: {}["own"])


def test_variable_and_queue_are_freed_once_no_computation_uses_them(session):
    def make():
        variable, queue = ferry.Variable(np.zeros(1000)), ferry.FifoQueue(1)

        @ferry.computation
        def count():
            variable.assign_add(1)
            queue.enqueue(variable)
            return queue.dequeue(spec=ferry.Spec((1000,), "float64")).max()

        return session.put(count)

    count = make()
    assert [float(session.call(count)) for _ in range(2)] == [1, 2]
    del count
    stats = session.stats()
    assert stats["values"] == stats["executor"]["values"] == stats["executor"]["bytes"] == 0


def test_computation_stays_in_the_session_of_its_variable(site):
    variable = ferry.Variable(1, session=site.session())
    read = ferry.computation(lambda: variable.read())
    assert (read().session, read().get()) == (variable.session, 1)
    with pytest.raises(ferry.InvalidArgument, match="cannot leave the session"):
        site.session().call(read)


OPTIMIZERS = [
    ("SGD", ferry.Sgd, {"lr": 0.1}),
    ("SGD", ferry.Sgd, {"lr": 0.1, "momentum": 0.9, "dampening": 0.5, "weight_decay": 0.1}),
    ("SGD", ferry.Sgd, {"lr": 0.1, "momentum": 0.9, "nesterov": True}),
    ("Adam", ferry.Adam, {}),
    ("Adam", ferry.Adam, {"lr": 0.1, "betas": (0.5, 0.9), "eps": 0.1, "weight_decay": 0.1}),
]


@pytest.mark.parametrize(("name", "kind", "settings"), OPTIMIZERS)
def test_optimizer_agrees_with_torch_eagerly_and_in_a_computation(session, name, kind, settings):
    torch = pytest.importorskip("torch")
    start, *gradients = np.random.default_rng(0).standard_normal((6, 3, 2), np.float32)
    eager, traced = ferry.Variable(start), ferry.Variable(start)
    step = ferry.computation(ferry.Spec((3, 2), "float32"))(
        lambda gradient: traced.apply_gradient(gradient, kind(**settings))
    )
    parameter = torch.tensor(start)
    reference = getattr(torch.optim, name)([parameter], **settings)
    for gradient in gradients:
        eager.apply_gradient(gradient, kind(**settings))
        step(gradient)
        parameter.grad = torch.tensor(gradient)
        reference.step()
    for variable in (eager, traced):
        np.testing.assert_allclose(variable.numpy(), parameter.numpy(), atol=1e-6)


def test_bad_optimizer_is_refused_at_once():
    for make in (
        lambda: ferry.Sgd(-1),
        lambda: ferry.Sgd(float("nan")),
        lambda: ferry.Sgd(1, nesterov=True),
        lambda: ferry.Adam(betas=(0.9, 1)),
    ):
        with pytest.raises(ferry.InvalidArgument):
            make()
    with pytest.raises(TypeError, match="Sgd"):
        ferry.Variable(1.0).apply_gradient(1.0, "adam")


def test_queue_keeps_any_values_in_order_and_drains_after_closing(session):
    queue = ferry.FifoQueue(10)
    queue.enqueue({"ref": add_one(1)})
    queue.enqueue_many(["text", None])
    queue.enqueue_many({"row": np.int32([[1], [2]])})
    queue.close()
    queue.close()
    with pytest.raises(ferry.QueueClosed):
        queue.enqueue(1)
    assert_same(queue.dequeue(), {"ref": np.int32(2)})
    assert_same(list(queue), ["text", None, {"row": np.int32([1])}, {"row": np.int32([2])}])
    with pytest.raises(ferry.QueueClosed):
        queue.dequeue()


def test_wait_that_runs_out_neither_adds_nor_takes_an_item(session):
    queue = ferry.FifoQueue(1)
    with pytest.raises(ferry.DeadlineExceeded):
        queue.dequeue(BRIEF)
    queue.enqueue("first", timeout=0)
    with pytest.raises(ferry.DeadlineExceeded):
        queue.enqueue("second", BRIEF)
    assert queue.dequeue(timeout=0) == "first"
    with pytest.raises(ferry.DeadlineExceeded):
        queue.dequeue(timeout=0)
    assert session.stats()["values"] == 1


def test_small_queue_passes_everything_between_threads(session):
    queue = ferry.FifoQueue(2)
    with ThreadPoolExecutor(1) as pool:
        taken = pool.submit(list, queue)
        queue.enqueue_many(list(range(200)))
        queue.close()
        assert taken.result(PATIENCE) == list(range(200))


def test_closing_a_queue_wakes_those_who_wait(session):
    empty, full = ferry.FifoQueue(1), ferry.FifoQueue(1)
    full.enqueue(1)
    with ThreadPoolExecutor(2) as pool:
        waiters = [pool.submit(empty.dequeue), pool.submit(full.enqueue, 2)]
        eventually(lambda: session.stats()["pending"] == 4)  # Each has a get as well.
        empty.close()
        full.close()
        assert [type(waiter.exception(PATIENCE)) for waiter in waiters] == [ferry.QueueClosed] * 2
    assert list(full) == [1]


def test_computation_waits_on_a_queue_without_holding_up_the_session(session):
    queue = ferry.FifoQueue(1)
    doubled = ferry.computation(lambda: queue.dequeue(spec=INT) * 2)()
    assert add_one(1).get() == 2
    queue.enqueue(np.int32(21))
    assert doubled.get() == 42
    with pytest.raises(ValueError, match="spec="):
        ferry.computation(lambda: queue.dequeue())


@pytest.mark.parametrize(("capacity", "kind"), [(0, ferry.InvalidArgument), (1.5, TypeError)])
def test_bad_capacity_is_refused(capacity, kind):
    with pytest.raises(kind, match="capacity"):
        ferry.FifoQueue(capacity)


def test_ctrl_c_at_any_point_of_a_dequeue_loses_no_item(session):
    queue = ferry.FifoQueue(1)
    queue.enqueue("item")
    left = 0

    def interrupt(frame, event, argument):
        nonlocal left
        if event in ("call", "c_return"):  # Where CPython runs signal handlers.
            left -= 1
            if left == 0:
                raise KeyboardInterrupt

    for point in range(1, 100):
        left = point
        sys.setprofile(interrupt)
        try:
            item = queue.dequeue(PATIENCE)
            left = -1
            break
        except KeyboardInterrupt:
            continue
        finally:
            sys.setprofile(None)
    assert (item, point > 3) == ("item", True)
