"""Named variables on worker processes, and their checkpoints."""

import contextlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest
from faults.processes import Process
from support import BRIEF, PATIENCE, assert_same, eventually
from workers import Ferryd, PythonWorker, cluster_of, device_of

import tensorferry as ferry

ADAM = ferry.Adam(lr=0.1)
START = {"a": np.float32([1, -2, 3]), "b": np.float32([[4, 5], [6, 7]]), "c": np.float32(8)}


@pytest.fixture(scope="module")
def workers():
    with Ferryd() as first, PythonWorker() as second:
        yield first, second


@pytest.fixture
def jobs(workers):
    """Two parameter servers with no variables."""
    jobs = {"ps": [worker.address for worker in workers]}
    delete_all(jobs)
    return jobs


@pytest.fixture
def cluster(jobs):
    with cluster_of(jobs) as cluster:
        yield cluster


def delete_all(jobs):
    for address in jobs["ps"]:
        with ferry.Session(address, timeout=PATIENCE) as session:
            for name in session.variables():
                ferry.Variable.attach(name).delete()


def make_model(start=START, **options):
    with ferry.parameter_servers(**options):
        return {name: ferry.Variable(value, name) for name, value in start.items()}


def train(model, steps):
    for _ in range(steps):
        weights = ferry.read_variables(model)
        ferry.apply_gradients(model, {name: np.sin(each) for name, each in weights.items()}, ADAM)
    return ferry.read_variables(model)


def trained_alone(steps):
    return train({name: ferry.Variable(value) for name, value in START.items()}, steps)


@pytest.mark.parametrize("is_chief", [True, False])
def test_two_variables_of_one_name_in_a_block_are_refused(cluster, is_chief):
    make_model({"0.weight": 1.0})
    with ferry.parameter_servers(is_chief=is_chief):
        ferry.Variable(2.0, "0.weight")
        for inner in contextlib.nullcontext(), ferry.parameter_servers():
            with inner, pytest.raises(ferry.InvalidArgument, match=r"two variables .*'0\.weight'"):
                ferry.Variable(3.0, "0.weight", if_exists="overwrite")
        assert ferry.Variable.attach("0.weight").numpy() == 1


def test_name_is_free_in_its_block_after_a_failure_or_a_delete(cluster):
    make_model({"w": 1.0})
    with ferry.parameter_servers():
        with pytest.raises(ferry.InvalidArgument, match="its initial value"):
            ferry.Variable([1.0, 2.0], "w")
        ferry.Variable(2.0, "w").delete()
        assert ferry.Variable(3.0, "w").numpy() == 3


def test_variables_go_round_robin_from_the_caller_as_task_0(jobs):
    with cluster_of({"work": ["local", *jobs["ps"]]}):
        with ferry.parameter_servers("work", is_chief=True):
            v0, v1, *rest = (ferry.Variable([number + 1.0], f"v{number}") for number in range(4))
        assert [each.device for each in (v0, v1, *rest)] == [
            device_of("work", task) for task in (0, 1, 2, 0)
        ]
        v0.assign(v0 * v1)
        assert v0.numpy() == [2]
        v1.assign_add(v1)
        other = ferry.Variable.attach("v1")
        assert (other.numpy(), other.device, other.name) == ([4], v1.device, "v1")


def test_device_scope_inside_overrides_the_round_robin_and_one_outside_places_only_ops(jobs):
    with cluster_of(jobs | {"worker": ["local"]}), ferry.device("/job:worker/task:0"):
        with ferry.parameter_servers():
            with ferry.device("/job:ps/task:1/cpu:2"):
                pinned = ferry.Variable(1.0, "pinned")
            with ferry.device("/job:worker"):
                own = ferry.Variable(1.0)
            first, second = ferry.Variable(1.0), ferry.Variable(1.0)
            assert (first + second).device == own.device == device_of("worker", 0)
        assert pinned.device == device_of("ps", 1, 2)
        assert (first.device, second.device) == (device_of("ps", 0), device_of("ps", 1))


@pytest.mark.parametrize("task", [0, 1])
def test_name_is_unique_in_its_job(cluster, task):
    with ferry.device("/job:ps/task:0"):
        first = ferry.Variable([1.0], "w")
    with ferry.device(f"/job:ps/task:{task}"):
        again = ferry.Variable([2.0], "w")
        assert (again.device, again.numpy()) == (first.device, [1])
        ferry.Variable([3.0], "w", if_exists="Overwrite")
        assert first.numpy() == [3]
        with pytest.raises(ferry.AlreadyExists, match=r"'w' exists already, on /job:ps/.*task:0"):
            ferry.Variable([4.0], "w", if_exists="error")
        for if_exists in "attach", "overwrite":
            for unlike in [5.0, 5.0], np.float32([5]), ferry.ops.ones(2):
                with pytest.raises(ferry.InvalidArgument, match=r"'w' on .* is float64\[1\], but"):
                    ferry.Variable(unlike, "w", if_exists=if_exists)
    assert first.numpy() == [3]
    assert cluster.session("/task:0").variables() == {"w": ferry.Spec((1,), "float64")}
    assert cluster.session("/task:1").variables() == {}


def test_one_clients_handles_to_a_name_keep_program_order(cluster, workers):
    first = make_model({"w": 1.0})["w"]
    second, third = ferry.Variable.attach("w"), ferry.Variable(0.0, "w", session=first.session)
    square = ferry.computation(lambda: second.assign(second * third))
    first.assign(cluster.session("/task:1").call("held", np.float64(3)))
    del first
    square()
    with pytest.raises(ferry.DeadlineExceeded):
        third.numpy(BRIEF)
    workers[1].release()
    assert ferry.Variable.attach("w").numpy() == third.numpy() == 9


def test_names_work_in_a_plain_session(site):
    open_session = site.opener(ferry.Executor())
    with open_session():
        ferry.Variable([1, 2], "w").assign_add(1)
    with open_session() as session:
        assert ferry.Variable([0, 0], "w").numpy().tolist() == [2, 3]
        assert ferry.Variable.attach("w", session=session).shape == (2,)


def test_deleted_variable_frees_its_name(cluster):
    model = make_model()
    other = ferry.Variable.attach("b")
    model["b"].assign_add(1)
    model["b"].delete()
    with pytest.raises(ferry.NotFound):
        other.numpy()
    successor = make_model({"b": [1, 2]})["b"]
    with pytest.raises(ferry.NotFound):
        other.delete()
    assert successor.numpy().tolist() == [1, 2]


def test_others_wait_for_the_chief_and_never_overwrite(jobs):
    def follow():
        with cluster_of(jobs), ferry.parameter_servers(is_chief=False):
            return ferry.Variable(np.zeros((2, 2), np.float32), "b", if_exists="overwrite").numpy()

    def attach():
        with cluster_of(jobs):
            return ferry.Variable.attach("b").numpy()

    with ThreadPoolExecutor(2) as pool, cluster_of(jobs):
        waiting = [pool.submit(follow), pool.submit(attach)]
        with pytest.raises(ferry.DeadlineExceeded, match=r"\bb\b"):
            ferry.Variable.attach("b", timeout=4 * BRIEF)
        with pytest.raises(ferry.DeadlineExceeded, match=r"\ba\b"):
            make_model(is_chief=False, timeout=BRIEF)
        assert not any(future.done() for future in waiting)
        make_model()
        for future in waiting:
            assert_same(future.result(PATIENCE), START["b"])


def test_variable_without_a_name_is_refused_to_all_but_the_chief(cluster):
    with ferry.parameter_servers(is_chief=False), pytest.raises(ValueError, match="need name="):
        ferry.Variable(1.0)


@pytest.mark.parametrize(
    ("optimizer", "kind"),
    [
        (ferry.Sgd(lr=0.1), "SGD"),
        (ferry.Sgd(lr=0.1, momentum=0.9), "SGD"),
        (ferry.Sgd(lr=0.1, momentum=0.9, nesterov=True, weight_decay=0.01), "SGD"),
        (ferry.Adam(lr=0.1, betas=(0.8, 0.99), weight_decay=0.01), "Adam"),
    ],
)
def test_optimizers_agree_with_torch_when_two_trainers_take_turns(jobs, optimizer, kind):
    import torch

    expected = {name: torch.tensor(value, requires_grad=True) for name, value in START.items()}
    reference = getattr(torch.optim, kind)(expected.values(), **vars(optimizer))
    with contextlib.ExitStack() as stack:
        models = []
        for is_chief in True, False:
            stack.enter_context(cluster_of(jobs))
            models.append(make_model(is_chief=is_chief))
        for model in models * 5:
            weights = ferry.read_variables(model, tensors="torch")
            ferry.apply_gradients(model, {key: w.sin() for key, w in weights.items()}, optimizer)
            for weight in expected.values():
                weight.grad = weight.detach().sin()
            reference.step()
            torch.testing.assert_close(ferry.read_variables(model, tensors="torch"), expected)


def test_values_come_in_the_library_of_the_initial_one_however_it_is_used(cluster, tmp_path):
    import torch

    start = {"w": torch.ones(2, requires_grad=True)}
    made, attached = make_model(start), make_model(start, is_chief=False)
    ferry.save_variables(tmp_path / "model", made)
    for model in made, attached:
        torch.testing.assert_close(ferry.read_variables(model), start)
    made["w"].delete()
    restored = make_model({"w": torch.zeros(2)}, restore=tmp_path / "model")
    torch.testing.assert_close(ferry.read_variables(restored), start)


def add_ones(pipe, jobs, count):
    with cluster_of(jobs):
        model = make_model({"small": np.int64(0), "large": np.zeros(1 << 16)}, is_chief=False)
        pipe.send("ready")
        pipe.recv()
        for _ in range(count):
            for variable in model.values():
                variable.assign_add(1)


def test_assign_add_from_8_processes_loses_nothing(jobs, cluster):
    with contextlib.ExitStack() as stack:
        adders = [stack.enter_context(Process(add_ones, jobs, 250)) for _ in range(8)]
        model = make_model({"small": np.int64(0), "large": np.zeros(1 << 16)})
        assert [adder.receive() for adder in adders] == ["ready"] * 8
        for adder in adders:
            adder.send("go")
        for _ in range(20):
            assert np.ptp(model["large"].numpy()) == 0  # No read sees half of an update.
        for adder in adders:
            adder.finish()
    expected = {"small": np.int64(2000), "large": np.full(1 << 16, 2000.0)}
    assert_same(ferry.read_variables(model), expected)


def test_nests_of_variables_are_read_and_updated_together(cluster):
    a, b, c = make_model().values()
    nest = {"layer": (a, [b]), "scale": c}
    ferry.apply_gradients(nest, {"scale": 1, "layer": ([1, 1, 1], [None])}, ferry.Sgd(lr=1))
    ferry.apply_gradients([a, c], (a * 0.5, b.min() / 4), ferry.Sgd(lr=1))
    expected = {"layer": (np.float32([0, -1.5, 1]), [START["b"]]), "scale": np.float32(6)}
    for unlike, cause in [
        ({"scale": 1}, r"gradients needs the keys \['layer', 'scale'\], not \['scale'\]"),
        ({"scale": 1, "layer": [1]}, r"gradients\['layer'\] needs 2 items, and has 1"),
    ]:
        with pytest.raises(ferry.InvalidArgument, match=cause):
            ferry.apply_gradients(nest, unlike, ADAM)
    assert_same(ferry.read_variables(nest), expected)
    assert_same(ferry.read_variables((c, c + 1)), (np.float32(6), np.float32(7)))
    ferry.apply_gradients({"c": c}.values(), iter([2.0]), ferry.Sgd(lr=1))
    assert ferry.read_variables({"c": c}.values()) == [4]
    assert ferry.read_variables([]) == []
    with pytest.raises(TypeError, match="not str"):
        ferry.read_variables(["a"])


def be_chief(pipe, jobs, steps):
    with cluster_of(jobs):
        train(make_model(), steps)
        pipe.send("trained")
        pipe.recv()


def test_restarted_chief_keeps_the_model_whatever_its_order_and_checkpoint(jobs, cluster, tmp_path):
    ferry.save_variables(tmp_path / "old", {name: ferry.Variable(START[name]) for name in START})
    with Process(be_chief, jobs, 3) as chief:
        chief.receive()
        chief.kill()
    model = make_model({name: START[name] for name in "bac"}, restore=tmp_path / "old")
    assert [model[name].device for name in "abc"] == [device_of("ps", task) for task in (0, 1, 0)]
    assert_same(train({name: model[name] for name in START}, 2), trained_alone(5))


def test_restarted_worker_gives_one_error_and_training_resumes(jobs, tmp_path, caplog):
    path = tmp_path / "model"
    with (
        Ferryd("--advertise", tmp_path / "ps") as worker,
        cluster_of({"ps": [tmp_path / "ps", jobs["ps"][1]]}),
    ):
        model = make_model(restore=path)
        assert caplog.text.count("there is no checkpoint") == 1
        train(model, 3)
        ferry.save_variables(path, model.values())
        train(model, 1)
        worker.restart()
        with pytest.raises(ferry.Unavailable, match="restarted"):
            train(model, 1)
        old, model = model, make_model(restore=path)
        assert_same(model["a"].numpy(), trained_alone(3)["a"])
        assert_same(model["b"].numpy(), trained_alone(4)["b"])  # Its task has lived on.
        ferry.restore_variables(path, model)
        assert_same(train(model, 2), trained_alone(5))
        with pytest.raises(ferry.Unavailable, match="restarted"):
            old["a"].numpy()

        worker.restart()  # Nobody has noticed this one.
        assert_same(make_model(restore=path)["a"].numpy(), trained_alone(3)["a"])


def test_restore_comes_before_anybody_can_attach(jobs, tmp_path):
    def follow():
        with cluster_of(jobs):
            return train(make_model(is_chief=False), 2)

    with cluster_of(jobs):
        model = make_model()
        train(model, 3)
        ferry.save_variables(tmp_path / "model", model)
    delete_all(jobs)
    with ThreadPoolExecutor(1) as pool, cluster_of(jobs):
        follower = pool.submit(follow)
        make_model(restore=tmp_path / "model")
        assert_same(follower.result(PATIENCE), trained_alone(5))


def save_for_ever(pipe, jobs, path):
    with cluster_of(jobs):
        model = make_model({name: np.zeros(1 << 20) for name in "ab"})
        while True:
            for variable in model.values():
                variable.assign_add(1)
            ferry.save_variables(path, model)
            pipe.send("saved")


def is_writing(process, folder):
    """Whether it has a file open there that has yet to become "model"."""
    files = [Path(file.path) for file in psutil.Process(process.pid).open_files()]
    return any(file.parent == folder and file.name != "model" for file in files)


def test_process_killed_during_a_checkpoint_leaves_the_previous_one_whole(jobs, cluster, tmp_path):
    with Process(save_for_ever, jobs, tmp_path / "model") as saver:
        saver.receive()
        while True:
            eventually(lambda: is_writing(saver, tmp_path))
            saver.freeze()
            if is_writing(saver, tmp_path):
                break
            saver.thaw()
        saver.kill()
    model = make_model({name: np.zeros(1 << 20) for name in "ab"})
    latest = model["a"].max().numpy()
    ferry.restore_variables(tmp_path / "model", model)
    for weights in ferry.read_variables(model).values():
        assert_same(weights, np.full(1 << 20, latest - 1))


def test_checkpoint_that_does_not_fit_changes_nothing(cluster, tmp_path):
    path, model = tmp_path / "model", make_model()
    ferry.save_variables(path, [model["a"], model["b"]])
    expected = train(model, 1)
    with pytest.raises(ferry.NotFound, match=r"\bc\b"):
        ferry.restore_variables(path, model)
    with pytest.raises(ferry.InvalidArgument, match=r"float32\[2, 2\]"):
        ferry.restore_variables(path, {"a": model["a"], "b": model["c"]})
    with pytest.raises(FileNotFoundError):
        ferry.restore_variables(tmp_path / "missing", model)
    (tmp_path / "cut").write_bytes(path.read_bytes()[:-1])
    with pytest.raises(ferry.DataLoss):
        ferry.restore_variables(tmp_path / "cut", [model["a"]])
    assert_same(ferry.read_variables(model), expected)

    model["a"].delete()
    for start, restore, error, cause in [
        ({"a": [1.0]}, path, ferry.InvalidArgument, r"'a' in the checkpoint is float32\[3\], but"),
        ({"new": [1.0]}, path, ferry.NotFound, "has no variable 'new'"),
        ({"new": [1.0]}, tmp_path / "cut", ferry.DataLoss, "cut"),
        ({"new": [1.0]}, tmp_path / "typo" / "model", FileNotFoundError, "typo"),
    ]:
        with pytest.raises(error, match=cause):
            make_model(start, restore=restore)
    assert list(cluster.session("/task:0").variables()) == ["c"]


def test_missing_variable_is_no_missing_file(tmp_path):
    path, variable = tmp_path / "model", ferry.Variable(1.0)
    ferry.save_variables(path, {"old": variable})
    with pytest.raises(ferry.NotFound, match='no variable "new"') as renamed:
        ferry.restore_variables(path, {"new": variable})
    with pytest.raises(FileNotFoundError):
        ferry.save_variables(tmp_path / "typo" / "model", {"old": variable})
    variable.delete()
    with pytest.raises(ferry.NotFound) as deleted:
        ferry.save_variables(tmp_path / "other", {"old": variable})
    assert renamed.type is deleted.type is ferry.NotFound


def test_variables_of_a_checkpoint_need_distinct_names(jobs, tmp_path):
    with cluster_of({"one": jobs["ps"][0], "two": jobs["ps"][1]}):
        twins = [make_model({"w": 1.0}, job=job)["w"] for job in ("one", "two")]
        with pytest.raises(ferry.InvalidArgument, match="two variables are named 'w'"):
            ferry.save_variables(tmp_path / "model", twins)
    with pytest.raises(ferry.InvalidArgument, match="needs a name"):
        ferry.save_variables(tmp_path / "model", [ferry.Variable(1.0)])
    assert not list(tmp_path.iterdir())
