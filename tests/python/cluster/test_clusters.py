"""Placement on worker processes, and how values travel between them."""

import gc
import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import certificates
import numpy as np
import pytest
from faults.processes import Process
from support import BRIEF, PATIENCE, assert_same, eventually
from workers import Ferryd, PythonWorker, cluster_of, device_of, new_name

import tensorferry as ferry
from tensorferry import ops

MATRIX = ferry.Spec((None, None), "float32")
SCALAR = ferry.Spec((), "float64")


@ferry.computation(MATRIX, MATRIX)
def product(a, b):
    return a @ b


@pytest.fixture(scope="module")
def workers():
    with Ferryd() as first, PythonWorker() as second:
        yield first, second


@pytest.fixture
def addresses(workers):
    return [worker.address for worker in workers]


@pytest.fixture(params=["shm", "tcp"])
def cluster(request, addresses):
    """Task 0 is this process, task 1 is ferryd and task 2 is a Python server."""
    with cluster_of({"work": ["local", *addresses]}, shared_memory=request.param == "shm") as made:
        yield made


def on(task):
    return ferry.device(f"/job:work/task:{task}")


def runs(cluster, task):
    return cluster.session(f"/task:{task}").stats()["executor"]["runs"]


def assert_at(ref, task, expected):
    assert ref.device == device_of("work", task)
    np.testing.assert_array_equal(ref.numpy(), expected)


@pytest.mark.parametrize("multiply", [ops.matmul, product, lambda a, b: a @ b])
def test_operands_on_two_tasks_never_pass_through_the_client(addresses, multiply):
    with cluster_of({"work": addresses}, max_message_bytes=1 << 16):
        with on(0):
            a = ops.full((256, 256), 2, "float32")
        with on(1):
            b = ops.eye(256, dtype="float32") * 3
        for task in 0, 1:
            with on(task):
                result = multiply(a, b)
            assert_at(result.mean(), task, 6)
        with pytest.raises(ferry.Error, match="max_message_bytes"):
            a.numpy()  # So the client could not have carried it.


def test_remote_variable_gives_its_loss_and_gradient(cluster):
    with ferry.device("job:work/replica:0/task:1/device:CPU:0"):
        w = ferry.Variable([[3.0]])
        with ferry.GradientTape() as tape:
            loss = w * w
    assert_at(loss, 1, [[9.0]])
    assert_at(tape.gradient(loss, w), 1, [[6.0]])


def test_op_outside_any_scope_runs_with_its_first_remote_input(cluster):
    local = ops.ones(2)
    with on(1):
        first = ops.full(2, 10.0)
    with on(2):
        second = ferry.Variable([100.0, 200.0])
    assert_at(local + 1, 0, [2, 2])
    assert_at(local + first, 1, [11, 11])
    assert_at(first + second, 1, [110, 210])
    assert_at(second + first, 2, [110, 210])
    assert_at(ops.stack([np.zeros(2), local, second, first]).sum(axis=0), 2, [111, 211])
    assert_at(ops.clip(local, first, second), 1, [10, 10])
    with ferry.device("cpu:0"):
        assert_at(first + second, 0, [110, 210])


def test_inner_scopes_win_part_by_part(cluster):
    with ferry.device("/job:work/task:1/cpu:1"):
        with ferry.device("/task:2"):
            assert ops.ones(1).device == device_of("work", 2, 1)
            with ferry.device("cpu:0"):
                assert ferry.FifoQueue(1).device == device_of("work", 2)
        assert ferry.Variable(1.0).device == device_of("work", 1, 1)


def test_local_values_go_where_they_are_needed(cluster):
    outsider = ferry.Session().put(np.float64(4))
    own = ferry.Variable(1.0)
    with on(1):
        before = own + outsider
        own.assign_add(before)
        after = own * 1
    assert_at(before, 1, 5)
    assert_at(after, 1, 6)


def test_fetch_that_overtakes_its_value_waits_and_outlives_the_ref(cluster, workers):
    late = cluster.session("/task:2").call("held", np.float64(7))
    with on(1):
        doubled, other = late * 2, ops.ones(1)
    del late
    assert_at(other, 1, [1])  # The waiting fetch holds up nothing else.
    with pytest.raises(ferry.DeadlineExceeded):
        doubled.get(BRIEF)
    workers[1].release()
    assert_at(doubled, 1, 14)
    eventually(lambda: cluster.session("/task:2").stats()["executor"]["values"] == 0)


def test_failure_crosses_tasks_with_its_first_cause(cluster):
    with on(1):
        broken = ops.ones(2) + ops.ones(3)
    with on(2):
        further = broken * 2
    with on(0), pytest.raises(ferry.InvalidArgument, match=r"add: .*\[2\].*\[3\]"):
        (further + 1).get()


def test_queue_takes_items_from_another_task(cluster):
    with on(1):
        queue = ferry.FifoQueue(2)
    with on(2):
        queue.enqueue({"row": ops.arange(3)})
    assert queue.device == device_of("work", 1)
    assert_same(queue.dequeue(), {"row": np.arange(3)})


def test_computation_runs_beside_what_it_captured_unless_it_is_placed(cluster):
    with on(1):
        w = ferry.Variable(2.0)
    with on(2):
        offset = ops.asarray(10.0)
    scale = ferry.computation(SCALAR)(lambda x: x * w + offset)
    assert_at(scale(3.0), 1, 16)
    before = runs(cluster, 1), runs(cluster, 2)
    with on(2):
        assert_at(scale(4.0), 2, 18)
    assert (runs(cluster, 1), runs(cluster, 2)) == (before[0], before[1] + 1)


@pytest.mark.parametrize("task", [0, 1, 2])
def test_computation_uses_variables_and_queues_of_several_tasks(cluster, task):
    with ferry.parameter_servers("work"):
        a, b, c, d = (ferry.Variable(float(number)) for number in range(1, 5))
    with on(2):
        log = ferry.FifoQueue(4)

    @ferry.computation(SCALAR)
    def inner(x):
        b.assign_add(x)
        return b * c

    @ferry.computation(SCALAR)
    def step(x):
        total = a + b + c + d
        a.assign(inner(total))
        log.enqueue({"total": total, "text": "step"})
        c.apply_gradient(x, ferry.Sgd(lr=1))
        return {"x": x, "after": [a + c, d]}

    with on(task):
        first, second = step(1.0), step(0.5)
    assert first.device == device_of("work", task)
    assert first.get() == {"x": 1, "after": [38, 4]}
    assert second.get() == {"x": 0.5, "after": [133.5, 4]}
    assert [log.dequeue() for _ in "12"] == [{"total": n, "text": "step"} for n in (10, 54)]
    assert ferry.read_variables([a, b, c, d]) == [132, 66, 1.5, 4]


def test_computation_over_several_tasks_stops_at_its_first_failure(cluster):
    with ferry.parameter_servers("work"):
        _, a, b = (ferry.Variable(0.0) for _ in range(3))
    with on(1):
        closed = ferry.FifoQueue(1)
    closed.close()

    @ferry.computation(SCALAR)
    def step(x):
        a.assign_add(x)
        closed.enqueue(x)
        b.assign_add(1.0)

    with pytest.raises(ferry.InvalidArgument, match="float64"):
        step(np.int8([1, 2])).get()
    with pytest.raises(ferry.QueueClosed):
        step(5.0).get()
    assert ferry.read_variables([a, b]) == [5, 0]


def inverse_step(home):
    """It fails for 0, on the task `home` of the variable that it updates."""
    with on(1):
        numerator = ferry.Variable(np.int64(1))
    with on(home):
        total = ferry.Variable(np.int64(0))
    return ferry.computation(ferry.Spec((), "int64"))(lambda x: total.assign_add(numerator // x))


@pytest.mark.parametrize("keeps_ref", [False, True])
@pytest.mark.parametrize("home, task", [(0, 1), (2, 0), (2, 1)])
def test_flush_raises_for_an_update_over_several_tasks_that_nobody_got(
    cluster, home, task, keeps_ref
):
    step = inverse_step(home)
    with on(task):
        refs = [step(0)]
        for number in range(3):
            session = cluster.session(f"/task:{number}")
            eventually(lambda session=session: session.stats()["pending"] == 0)
        if not keeps_ref:
            refs.clear()
        with pytest.raises(ferry.Error, match="division by zero"):
            cluster.flush()
        with pytest.raises(ferry.Error, match="division by zero"):
            step(0).get()
        step(1)
    cluster.flush()


def test_failure_that_fans_out_over_several_tasks_is_raised_exactly_once(cluster):
    with ferry.parameter_servers("work"):
        totals = [ferry.Variable(np.int64(0)) for _ in range(3)]

    @ferry.computation(ferry.Spec((), "int64"))
    def step(x):
        inverse = 1 // x
        for total in totals:
            total.assign_add(inverse)
        return inverse

    for _ in range(20):
        with pytest.raises(ferry.Error, match="division by zero"):
            step(0).get()
        cluster.flush()
        step(0)
        with pytest.raises(ferry.Error, match="division by zero"):
            cluster.flush()


def test_failed_update_that_a_read_carries_to_another_task_is_logged(addresses, caplog):
    with cluster_of({"work": ["local", *addresses]}):
        count = ferry.Variable(1)
        count.assign(0.5)
        with on(1):
            _ = count + 1
        eventually(lambda: "its error went to another task" in caplog.text)


def test_same_workers_serve_under_another_job_name_and_the_first_again(addresses):
    first, name = cluster_of({"work": addresses}), new_name()
    for count, cluster in enumerate([first, cluster_of({"other": addresses}), first], 1):
        (job,) = cluster.jobs
        with cluster:
            with ferry.device(f"/job:{job}/task:0"):
                visits = ferry.Variable(0, name)
            visits += 1
            with ferry.device(f"/job:{job}/task:1"):
                seen = visits * 1
            assert (seen.device, seen.numpy()) == (device_of(job, 1), count)
    with pytest.raises(ferry.FailedPrecondition, match="closed"):
        seen.numpy()


def test_of_hosts_makes_the_caller_task_0(addresses):
    assert ferry.Cluster.of_hosts(addresses[0]).jobs == {"worker": {0: "local", 1: addresses[0]}}
    with ferry.Cluster.of_hosts(addresses, job="work", timeout=PATIENCE) as cluster:
        total = ops.ones(())
        assert total.session.transport == "local"
        for task in 1, 2:
            with on(task):
                total = total + 1
            assert total.session.address == addresses[task - 1]
        assert_at(total, 2, 3)
        assert (cluster.job, cluster.task) == ("work", 0)


def test_two_tasks_may_share_an_executor(addresses):
    with cluster_of({"work": addresses[:1] * 2}):
        with on(0):
            a = ops.ones(2)
        with on(1):
            assert_at(a + a, 1, [2, 2])


def test_other_threads_see_the_cluster(cluster):
    def add(task):
        with on(task):
            return shared + task

    shared = ops.ones(())
    with ThreadPoolExecutor(3) as pool:
        for task, ref in zip([0, 1, 2] * 4, pool.map(add, [0, 1, 2] * 4), strict=True):
            assert_at(ref, task, 1 + task)


def test_closing_waits_for_an_update_that_still_fetches(addresses):
    name = new_name()
    for count in range(1, 4):
        with cluster_of({"work": addresses}):
            with on(0):
                step = ops.ones((512, 512))
            with on(1):
                total = ferry.Variable(np.zeros((512, 512)), name)
            assert total.mean().numpy() == count - 1
            total.assign_add(step @ step / 512)


def test_closing_ends_an_update_that_waits_for_a_queue(addresses):
    name = new_name()
    with cluster_of({"work": addresses}), on(0):
        total, queue = ferry.Variable(0.0, name), ferry.FifoQueue(1)
        take = ferry.computation(lambda: total.assign_add(queue.dequeue(spec=SCALAR)))
        queue.enqueue(np.float64(3))
        take()
        take()
    with cluster_of({"work": addresses}):
        assert ferry.Variable.attach(name).numpy() == 3


@pytest.mark.parametrize("queue_task", [0, 1, 2])
def test_closing_ends_a_wait_on_a_queue_that_was_dropped(addresses, queue_task):
    def take_from_new_queue():
        queue = ferry.FifoQueue(1)
        return ferry.computation(lambda: queue.dequeue(spec=SCALAR))()

    with pytest.raises(ferry.QueueClosed), cluster_of({"work": ["local", *addresses]}):
        with on(1):
            total = ferry.Variable(0.0)
        with on(queue_task):
            total.assign(take_from_new_queue())
        gc.collect()


def test_stalled_task_alone_is_blamed_and_ctrl_c_does_not_wait_for_it(workers, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    healthy, stalled = workers
    with ferry.Cluster({"work": [stalled.address, healthy.address]}) as cluster:
        with on(0):
            ferry.Variable(0.0).assign(cluster.session("/task:0").call("held", 1.0))
        with on(1):
            ferry.Variable(0.0).assign(1.0)
        with pytest.raises(ferry.DeadlineExceeded, match=stalled.address) as caught:
            cluster.flush(BRIEF)
        assert not hasattr(caught.value, "__notes__")

        timeouts, close = [], ferry.Session.close
        monkeypatch.setattr(ferry.Session, "flush", interrupt)
        monkeypatch.setattr(
            ferry.Session, "close", lambda self, timeout: (timeouts.append(timeout), close(self, 0))
        )
        with pytest.raises(KeyboardInterrupt):
            cluster.close()
    stalled.release()
    assert timeouts == [0, 0]


def test_closing_raises_an_update_that_failed(addresses):
    with (
        pytest.raises(ferry.InvalidArgument, match="cannot be updated"),
        cluster_of({"work": addresses}),
        on(1),
    ):
        variable = ferry.Variable([1.0, 2.0])
        variable.assign(np.ones(3))


def test_advertised_workers_fetch_from_each_other_with_a_token_over_tls(tmp_path):
    identity = certificates.issue(tmp_path, "worker")
    secure = ("--tls-cert", identity.cert, "--tls-key", identity.key, "--tls-ca", identity.cert)
    env = os.environ | {"FERRY_TOKEN": "secret"}
    jobs = {"work": ["local", tmp_path / "one", (tmp_path / "two").as_uri()]}
    tls = ferry.Tls(*identity, ca=identity.cert)
    with (
        Ferryd("--advertise", tmp_path / "one", *secure, env=env),
        Ferryd("--advertise", tmp_path / "two", *secure, env=env),
    ):
        with cluster_of(jobs, token="secret", tls=tls, shared_memory=False):
            total = ops.ones(())
            for task in 1, 2, 0:
                with on(task):
                    total = total * 2
                assert total.session.transport == ("tls" if task else "local")
            assert_at(total, 0, 8)
        with (
            cluster_of(jobs, token="guess", tls=tls),
            on(1),
            pytest.raises(ferry.Unauthenticated, match="/job:work/replica:0/task:1: "),
        ):
            ops.ones(1)


def add_in_a_forked_child(pipe, addresses, name):
    with cluster_of({"work": ["local", *addresses]}) as cluster, on(1):
        total = ferry.Variable(1, name)
        if (child := os.fork()) == 0:
            try:
                ferry.Variable.attach(name).assign_add(ops.asarray(10))
                cluster.close()
            finally:
                os._exit(0)
        os.waitpid(child, 0)
        pipe.send(int(total))


def test_forked_child_dials_anew(addresses):
    with Process(add_in_a_forked_child, addresses, new_name()) as parent:
        assert parent.receive() == 11
        parent.finish()


def test_absent_task_is_named_and_holds_up_no_other(addresses, tmp_path):
    with cluster_of({"work": [addresses[0], tmp_path / "absent"]}, connect_timeout=0.5):
        with on(0):
            assert_at(ops.ones(1), 0, [1])
        with on(1), pytest.raises(ferry.Unavailable, match=r"/job:work/replica:0/task:1: .*absent"):
            ops.ones(1)


def test_fetch_from_a_killed_task_fails_with_its_address(addresses):
    with PythonWorker() as doomed, cluster_of({"work": [addresses[0], doomed.address]}) as cluster:
        never = cluster.session("/task:1").call("held", 1.0)
        with on(0):
            waiting = never + 1
        doomed.kill()
        with pytest.raises(ferry.Unavailable, match=doomed.address):
            waiting.get()


def serve_from_env(pipe, config):
    os.environ["TF_CONFIG"] = json.dumps(config)
    with ferry.Cluster.from_env() as cluster:
        cluster.serve()


def test_task_of_tf_config_serves_at_its_address_until_sigterm(tmp_path, monkeypatch):
    jobs = {"ps": [(tmp_path / "ps").as_uri()], "worker": [(tmp_path / "worker").as_uri()] * 2}
    monkeypatch.setenv(
        "TF_CONFIG", json.dumps({"cluster": jobs, "task": {"type": "worker", "index": 0}})
    )
    with Process(serve_from_env, {"cluster": jobs, "task": {"type": "ps", "index": 0}}) as server:
        with ferry.Cluster.from_env(timeout=PATIENCE):
            with ferry.parameter_servers():
                shared = ferry.Variable(2.0, "shared")
            private = ferry.Variable(3.0, "private")  # It asks no other trainer about the name.
            assert (shared.device, private.device) == (device_of("ps", 0), device_of("worker", 0))
            assert (private * shared).numpy() == 6
        os.kill(server.pid, signal.SIGTERM)
        server.finish()


def test_task_serves_on_a_server_with_methods_until_it_closes(tmp_path):
    jobs = {"ps": [tmp_path / "ps"]}
    server = ferry.Server("127.0.0.1:0", advertise=tmp_path / "ps")
    server.bind("double", lambda x: x * 2)
    with cluster_of(jobs, task="/job:ps") as own:
        with pytest.raises(ferry.InvalidArgument, match="make the Server with advertise='file:"):
            own.start(ferry.Server("127.0.0.1:0"))
        assert own.start(server) is server
        with pytest.raises(ferry.FailedPrecondition, match="already served"):
            own.start()
        ferry.Variable(21, "half")
        with cluster_of(jobs) as other:
            half = ferry.Variable.attach("half")
            assert other.session("/job:ps").call("double", half).get() == 42
    assert not (tmp_path / "ps").exists()


def run_rank(pipe, address, rank):
    with (
        ferry.Group(address, rank, 3, timeout=PATIENCE) as group,
        ferry.Cluster.from_group(group, {"ps": 1, "worker": None}, timeout=PATIENCE) as cluster,
    ):
        if cluster.job == "worker":
            with ferry.parameter_servers():
                total = ferry.Variable(0, "total")
            with ferry.device(f"/task:{1 - cluster.task}"):
                total += ops.asarray(10**rank)
            cluster.flush()
        group.barrier()
        total = int(ferry.Variable.attach("total"))
        group.barrier()
        pipe.send((cluster.job, cluster.task, cluster.is_chief, total))


def test_ranks_of_a_group_become_tasks(tmp_path):
    address = (tmp_path / "group").as_uri()
    with (
        Process(run_rank, address, 0) as server,
        Process(run_rank, address, 1) as chief,
        Process(run_rank, address, 2) as trainer,
    ):
        assert server.receive() == ("ps", 0, False, 110)
        assert chief.receive() == ("worker", 0, True, 110)
        assert trainer.receive() == ("worker", 1, False, 110)
        for rank in server, chief, trainer:
            rank.finish()


def test_group_of_the_wrong_size_is_refused():
    with ferry.Group("127.0.0.1:0", 0, 1) as group:
        with pytest.raises(ferry.InvalidArgument, match="at least 3 ranks; the group has 1"):
            ferry.Cluster.from_group(group, {"ps": 2, "worker": None})
        with pytest.raises(ferry.InvalidArgument, match="only one job"):
            ferry.Cluster.from_group(group, {"ps": None, "worker": None})
