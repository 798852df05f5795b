"""Device names, the jobs of a cluster, and TF_CONFIG. Nothing here dials."""

import asyncio
import json
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
from remote import add_one
from workers import device_of

import tensorferry as ferry
from tensorferry import ops

JOBS = {"ps": ["a:1", "b:1"], "worker": ["c:1", "d:1", "e:1"]}
NUMBERED = {job: dict(enumerate(addresses)) for job, addresses in JOBS.items()}
CONFIG = {"cluster": JOBS, "task": {"type": "worker", "index": 1}}


def here():
    return ops.ones(1).device


def from_env(monkeypatch, config):
    monkeypatch.setenv("TF_CONFIG", config if isinstance(config, str) else json.dumps(config))
    return ferry.Cluster.from_env()


@pytest.mark.parametrize(
    ("name", "cpu"),
    [
        *[(name, 0) for name in ("", "/", "cpu:0", "CPU", "/device:CPU:*", "/job:*/task:*")],
        *[(name, 1) for name in ("CPU:1", "/cpu:1", "/device:cpu:1", "device:CPU:1/")],
        ("job:work/replica:0/task:3/device:CPU:2", 2),
        ("/cpu:2//task:3/job:work", 2),
        (" /JOB:Work / Task: 3 /Device:cpu:2\n", 2),
        ("/job:work", 0),
        ("/task:3", 0),
        ("/job:localhost/replica:0/task:0/device:CPU:4", 4),
    ],
)
def test_every_spelling_of_a_device_prints_in_full(name, cpu):
    with ferry.Cluster({"work": {0: "a:1", 3: "local"}}), ferry.device(name):
        assert here() == device_of("work", 3, cpu)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("/worker:0", "'worker' is none of job, replica, task, device and cpu"),
        ("/job:work/task:one", "a task has a number from 0, not 'one'"),
        ("/task:-1", "a task has a number from 0, not '-1'"),
        ("/job:", "'' cannot be the name of a job"),
        ("/job:work:task:1", "'job:work:task:1' should be job: and one value"),
        ("/job:a/job:b", "it has two jobs"),
        ("/cpu:0/cpu:1", "it has two devices"),
        ("/device:0", "'device:0' should be like device:CPU:0"),
    ],
)
def test_malformed_device_name_says_what_is_wrong(name, cause):
    with pytest.raises(ferry.InvalidArgument) as raised, ferry.device(name):
        pass
    assert f"{name!r} is not a device name: {cause}" in str(raised.value)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("/job:workers", "no job 'workers'; it has 'ps', 'worker'"),
        ("/job:worker/task:3", "the job 'worker' has no task 3, only 0 to 2"),
        ("/job:ps/task:2", "the job 'ps' has no task 2, only 0, 1"),
        ("/job:ps/replica:1", "only replica 0"),
        ("/job:ps/gpu:0", "no device '/job:ps/device:GPU:0': a task has only CPU devices"),
        ("/job:localhost/task:1", "has only task 0"),
    ],
)
def test_unknown_device_is_refused_on_entry(name, cause):
    with ferry.Cluster(JOBS), pytest.raises(ferry.NotFound, match=cause), ferry.device(name):
        pass


def test_task_without_a_job_is_refused_where_there_are_several():
    with (
        ferry.Cluster(JOBS),
        ferry.device("/task:1"),
        pytest.raises(ferry.InvalidArgument, match="needs a job, as the cluster has 'ps', 'wor"),
    ):
        here()


def test_logical_devices_need_no_cluster():
    with ferry.device("CPU:1"):
        variable, queue = ferry.Variable([1.0]), ferry.FifoQueue(1)
    doubled = variable * 2
    assert variable.device == queue.device == doubled.device == device_of("localhost", 0, 1)
    assert variable.session is ferry.default_session()
    with ferry.device(here()):
        total = doubled + variable
    assert (total.device, total.numpy()) == (device_of("localhost", 0), [3.0])


def test_logical_device_runs_computations_and_ends_with_its_session():
    with ferry.Session() as session:
        for _ in range(2):  # The second time, the computation has to be sent again.
            session.clear()
            with ferry.device("CPU:1"):
                two = add_one(1)
            three = add_one(two)
            assert (three.device, three.get()) == (device_of("localhost", 0, 1), 3)
    with pytest.raises(ferry.FailedPrecondition):
        two.get()


def test_jobs_and_parameter_servers_need_a_cluster():
    with pytest.raises(ferry.NotFound, match="outside a cluster"), ferry.device("/job:ps"):
        pass
    with pytest.raises(ferry.FailedPrecondition, match="a cluster"), ferry.parameter_servers():
        pass


def test_scope_ends_with_its_block_and_none_ignores_the_outer_ones():
    with ferry.device("cpu:1"):
        with pytest.raises(KeyError), ferry.device("cpu:2"):
            raise KeyError
        with ferry.device(None):
            assert here() == device_of("localhost", 0)
        with ferry.device(""):
            assert here() == device_of("localhost", 0, 1)
    assert here() == device_of("localhost", 0)


def test_threads_and_tasks_have_their_own_scopes():
    async def placed(cpu):
        with ferry.device(f"cpu:{cpu}"):
            await asyncio.sleep(0)
            return here()

    async def both():
        return await asyncio.gather(placed(1), placed(2))

    assert asyncio.run(both()) == [device_of("localhost", 0, cpu) for cpu in (1, 2)]
    with ferry.device("cpu:1"), ThreadPoolExecutor(1) as pool:
        assert pool.submit(here).result() == device_of("localhost", 0)


@pytest.mark.parametrize(
    "config",
    [
        CONFIG,
        json.dumps(CONFIG, indent=2).replace("\n", "\r\n"),
        f"\ufeff {json.dumps(CONFIG)}\n",
        str(CONFIG),
        f"'{json.dumps(CONFIG)}'",
        json.dumps(json.dumps(CONFIG)),
        {"Cluster": JOBS, "Task": {"Type": "Worker", "Index": "1"}},
        CONFIG | {"environment": "cloud", "rpc_layer": "grpc", "job": {"args": []}},
        CONFIG | {"cluster": JOBS | {"chief": []}},
        CONFIG | {"cluster": {"ps": "a:1, b:1", "worker": ["grpc://c:1", " d:1", "e:1"]}},
        CONFIG | {"cluster": JOBS | {"ps": {"1": "b:1", "0": "a:1"}}},
    ],
)
def test_tf_config_is_read_as_people_write_it(monkeypatch, config):
    cluster = from_env(monkeypatch, config)
    assert (cluster.jobs, cluster.job, cluster.task) == (NUMBERED, "worker", 1)
    with cluster:
        assert here() == device_of("worker", 1)


@pytest.mark.parametrize(
    ("extra", "task", "is_chief"),
    [
        ({}, {"type": "worker", "index": 0}, True),
        ({}, {"type": "worker", "index": 1}, False),
        ({}, {"type": "ps", "index": 0}, False),
        ({}, {"type": "evaluator", "index": 0}, False),
        ({}, {}, True),
        ({"chief": ["f:1"]}, {"type": "worker", "index": 0}, False),
        ({"chief": ["f:1"]}, {"type": "chief"}, True),
        ({"master": ["f:1"]}, {"type": "master", "index": 0}, True),
    ],
)
def test_one_task_is_the_chief(monkeypatch, extra, task, is_chief):
    assert from_env(monkeypatch, {"cluster": JOBS | extra, "task": task}).is_chief is is_chief


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ('{"cluster": {"ps": ["a:1"]}', "it is not JSON .*line 1 column 28"),
        ("[]", "it must be an object, not a list"),
        (JOBS, "it has no \"cluster\", only 'ps', 'worker'"),
        ({"cluster": ["a:1"]}, "a cluster maps job names to addresses"),
        ({"cluster": {}}, "at least one task"),
        ({"cluster": {"ps": 2}}, "the job 'ps' needs a list of addresses"),
        ({"cluster": {"ps": ["a:1", "b"]}}, "/job:ps/replica:0/task:1: .*has no port"),
        ({"cluster": {"ps": [2222]}}, "must be a str, not int"),
        ({"cluster": {"p/s": ["a:1"]}}, "unlike 'p/s'"),
        ('{"cluster": {"ps": ["a:1"], "ps": ["b:1"]}}', "it has 'ps' twice"),
        ({"cluster": JOBS, "tasks": CONFIG["task"]}, "no \"task\", but the unknown key 'tasks'"),
        ({"cluster": JOBS, "task": {}, "type": "ps", "index": 1}, "unknown key 'type', 'index'"),
        (CONFIG | {"task": 0}, 'its "task" must be an object'),
        (CONFIG | {"Task": {}}, "it has 'task' twice"),
        (CONFIG | {"task": {"typ": "ps", "index": 0}}, "unknown key 'typ'"),
        (CONFIG | {"task": {"type": "evaluator", "idx": 1}}, "unknown key 'idx'"),
        (CONFIG | {"task": {"index": 0}}, 'has no "type"'),
        (CONFIG | {"task": {"type": "chief", "index": 0}}, "no job 'chief'"),
        (CONFIG | {"task": {"type": "ps", "index": 2}}, "no task 2"),
        (CONFIG | {"task": {"type": "ps", "index": "$RANK"}}, r"a number from 0, not '\$RANK'"),
        (CONFIG | {"task": {"type": "ps"}}, "has 2 tasks; say which"),
    ],
)
def test_malformed_tf_config_says_what_is_wrong(monkeypatch, config, cause):
    with pytest.raises(ferry.InvalidArgument, match=f"TF_CONFIG is malformed: .*{cause}"):
        from_env(monkeypatch, config)


def test_tf_config_without_a_task_makes_a_client(monkeypatch):
    assert from_env(monkeypatch, {"cluster": JOBS, "rpc_layer": "grpc"}).job is None


def test_missing_tf_config_is_named(monkeypatch):
    monkeypatch.delenv("TF_CONFIG", raising=False)
    with pytest.raises(ferry.FailedPrecondition, match="TF_CONFIG is not set"):
        ferry.Cluster.from_env()


def test_mistakes_show_when_the_cluster_is_made():
    with pytest.raises(ferry.InvalidArgument, match="this process can be one task"):
        ferry.Cluster({"work": ["local", "LOCAL"]})
    with pytest.raises(TypeError, match="no option 'timeuot'"):
        ferry.Cluster(JOBS, timeuot=1)
    with pytest.raises(ferry.InvalidArgument, match="timeout"):
        ferry.Cluster(JOBS, timeout=-1)
    with pytest.raises(ferry.FailedPrecondition, match="no address in the cluster"):
        ferry.Cluster(JOBS).start()


def test_pickled_cluster_is_a_client_of_the_same_jobs():
    copy = pickle.loads(pickle.dumps(ferry.Cluster(JOBS, task="/job:ps/task:1")))
    assert (copy.jobs, copy.job) == (NUMBERED, None)
    with pytest.raises(TypeError, match='"local"'):
        pickle.dumps(ferry.Cluster.of_hosts("a:1"))
