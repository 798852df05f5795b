"""Meters over several ranks: threads where that shows it, and processes where they must be."""

import json
import os
import pickle
import random
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import pytest
from launchers import mpirun, torchrun
from meter_cases import KINDS, batch, fed, feed, fractions, meter_for, vectors
from support import BRIEF, PATIENCE, ROOT, Child

import tensorferry as ferry
from tensorferry import meters
from tensorferry.compat import classy_meters


@pytest.fixture
def world(tmp_path):
    """Makes the embedded groups of some ranks, all in this process."""
    with ExitStack() as stack:

        def make(size):
            address = f"file://{tmp_path}/group{size}"
            groups = [ferry.Group(address, rank, size, timeout=PATIENCE) for rank in range(size)]
            return [stack.enter_context(group) for group in groups]

        yield make


def try_sync(ranks, groups):
    """Syncs all at once, and returns each one's exception or None."""
    with ThreadPoolExecutor(len(ranks)) as pool:
        syncs = [pool.submit(m.sync_state, g) for m, g in zip(ranks, groups, strict=True)]
        return [each.exception() for each in syncs]


def sync(ranks, groups):
    assert try_sync(ranks, groups) == [None] * len(ranks)


def synced_alone(meter):
    with ferry.Group("127.0.0.1:0", 0, 1) as group:
        meter.sync_state(group)
    return meter.state_dict()


def states(ranks):
    return [meter.state_dict() for meter in ranks]


def accuracy(*batches):
    return fed(meters.Accuracy((1, 3)), *batches)


@pytest.mark.parametrize("case", vectors("distributed"))
def test_vector_holds_on_both_ranks(case, world):
    ranks, groups = [meter_for(case), meter_for(case)], world(2)
    for each in case["rounds"]:
        for rank, meter in enumerate(ranks):
            feed(meter, case, each[f"rank{rank}"])
        for _ in range(each["syncs"]):
            sync(ranks, groups)
            assert ranks[0].value == ranks[1].value == fractions(each["expected_on_both_ranks"])


@pytest.mark.parametrize("kind", KINDS.values())
def test_ranks_with_5_3_and_0_rows_equal_one_process_with_8(kind, world):
    scores, labels = batch(8)
    ranks = [kind((1, 3)) for _ in range(3)]
    ranks[0].update(scores[:5], labels[:5])
    ranks[1].update(scores[5:], labels[5:])
    sync(ranks, world(3))
    assert states(ranks) == [synced_alone(fed(kind((1, 3)), (scores, labels)))] * 3


def test_mean_is_weighted_across_ranks(world):
    ranks = [fed(meters.Mean(), (2, 3)), fed(meters.Mean(), (-10,)), meters.Mean()]
    sync(ranks, world(3))
    assert [meter.value for meter in ranks] == [-1] * 3


@pytest.mark.parametrize("loaders", [(0, 1, 2), (0,), (2,)])
def test_state_saved_on_two_ranks_resumes_on_three(world, loaders):
    batches = [batch(3 + seed, seed) for seed in range(5)]
    before = [accuracy(each) for each in batches[:2]]
    sync(before, world(2))
    after = [accuracy() for _ in range(3)]
    for rank in loaders:
        after[rank].load_state_dict(json.loads(json.dumps(before[0].state_dict())))
    for meter, each in zip(after, batches[2:], strict=True):
        meter.update(*each)
    sync(after, world(3))
    assert states(after) == [synced_alone(accuracy(*batches))] * 3


def reloaded(meter):
    twin = type(meter)((1, 3))
    twin.load_state_dict(json.loads(json.dumps(meter.state_dict())))
    return twin


@pytest.mark.parametrize("kind", [meters.Accuracy, classy_meters.AccuracyMeter])
def test_unsynced_state_loaded_on_both_ranks_counts_once(world, kind):
    saved = fed(kind((1, 3)), batch(4))
    ranks = [fed(reloaded(saved), batch(5)), reloaded(saved)]
    sync(ranks, world(2))
    assert states(ranks) == [synced_alone(accuracy(batch(4), batch(5)))] * 2


def test_equal_states_of_different_ranks_add_up(world):
    ranks = [reloaded(accuracy(batch(4))), reloaded(accuracy(batch(4)))]
    sync(ranks, world(2))
    assert states(ranks) == [synced_alone(accuracy(batch(4), batch(4)))] * 2


def from_version_1(*batches):
    meter = accuracy(*batches)
    state = meter.state_dict() | {"version": 1}
    del state["sources"]
    meter.load_state_dict(state)
    return meter


def test_version_1_counts_add_up_if_they_differ_and_count_once_if_loaded_once(world):
    first = from_version_1(batch(4))
    ranks = [first, from_version_1(batch(5)), reloaded(first)]
    sync(ranks, world(3))
    assert states(ranks) == [synced_alone(accuracy(batch(4), batch(5)))] * 3


def test_equal_version_1_counts_are_refused_until_they_have_sources(world):
    ranks, groups = [from_version_1(batch(4)), reloaded(from_version_1(batch(4)))], world(2)
    for error in try_sync(ranks, groups):
        assert isinstance(error, ferry.FailedPrecondition)
        assert "equal states of version 1" in str(error)
    for rank, meter in enumerate(ranks):
        state = meter.state_dict()
        sources = [{"id": rank + 1, "digest": 0, "counts": state["unsynced"]}]
        meter.load_state_dict(state | {"version": 2, "sources": sources})
    sync(ranks, groups)
    assert states(ranks) == [synced_alone(accuracy(batch(4), batch(4)))] * 2


def test_state_from_before_a_sync_is_not_counted_again(world):
    ranks, groups = [accuracy(batch(4)), accuracy()], world(2)
    stale = reloaded(ranks[0])
    sync(ranks, groups)
    ranks[1] = reloaded(stale)
    sync(ranks, groups)
    assert states(ranks) == [synced_alone(accuracy(batch(4)))] * 2
    sync(ranks, groups)
    errors = try_sync([ranks[0], stale], groups)
    assert [type(error) for error in errors] == [ferry.FailedPrecondition] * 2


@pytest.mark.parametrize("seed", range(4))
def test_each_batch_counts_once_whoever_loads_whose_state(world, seed):
    draw, groups = random.Random(seed), world(3)
    ranks, seen = [accuracy() for _ in groups], [set() for _ in groups]
    for step in range(200):
        rank, other = draw.randrange(3), draw.randrange(3)
        if draw.random() < 0.5:
            ranks[rank].update(*batch(2, step))
            seen[rank] = seen[rank] | {step}
        else:
            ranks[rank], seen[rank] = reloaded(ranks[other]), seen[other]
        if step % 15 == 14:
            sync(ranks, groups)
            seen = [set.union(*seen)] * 3
            expected = synced_alone(accuracy(*(batch(2, each) for each in seen[0])))
            assert states(ranks) == [expected] * 3


@pytest.mark.parametrize("shares", ["always", "never", "once"])
def test_state_stays_small_over_many_restarts_without_a_sync(world, shares):
    ranks = [accuracy(), accuracy()]
    for restart in range(20):
        for meter in ranks:
            meter.update(*batch(1))
        is_shared = shares == "always" or (shares == "once" and restart == 0)
        ranks = [reloaded(ranks[0] if is_shared else meter) for meter in ranks]
    assert len(ranks[0].state_dict()["sources"]) == 8
    errors = try_sync([fed(ranks[0], batch(1)), ranks[1]], world(2))
    if shares == "once":
        assert all("share counts from more than 8 loads" in str(error) for error in errors)
    else:
        assert ranks[1].state_dict()["synced"]["rows"] == (21 if shares == "always" else 41)


def sync_with_a_forked_child(address):
    meter = accuracy(batch(4))
    child = os.fork()
    rank = int(child == 0)
    with ferry.Group(address, rank, 2, timeout=PATIENCE) as group:
        fed(meter, batch(5 + rank)).sync_state(group)
    assert meter.value == accuracy(batch(4), batch(5), batch(6)).value
    assert meter.state_dict()["synced"]["rows"] == 15
    assert child == 0 or os.waitpid(child, 0)[1] == 0


def test_counts_that_a_fork_copied_count_once(tmp_path):
    with Child.of(sync_with_a_forked_child, f"file://{tmp_path}/group") as child:
        child.finish()


@pytest.mark.parametrize("cause", [ferry.DeadlineExceeded, ferry.InvalidArgument])
def test_new_meter_takes_a_state_over_after_a_sync_that_failed_for_all(world, cause):
    ranks, groups = [accuracy(), accuracy(batch(5))], world(2)
    ranks[0].load_state_dict(synced_alone(accuracy(batch(4))))
    if cause is ferry.InvalidArgument:
        errors = try_sync([meters.Mean(), ranks[1]], groups)
        assert [type(error) for error in errors] == [cause] * 2
    else:
        for rank in (0, 1):
            with pytest.raises(cause):
                ranks[rank].sync_state(groups[rank], timeout=PATIENCE if rank else BRIEF)
    sync(ranks, groups)
    assert states(ranks) == [synced_alone(accuracy(batch(4), batch(5)))] * 2


def test_one_rank_may_reload_its_own_state_between_syncs(world):
    ranks, groups = [accuracy(batch(4)), accuracy(batch(5))], world(2)
    sync(ranks, groups)
    ranks[0] = pickle.loads(pickle.dumps(fed(ranks[0], batch(6))))
    sync(ranks, groups)
    assert states(ranks) == [synced_alone(accuracy(batch(4), batch(5), batch(6)))] * 2


def test_equal_totals_of_ranks_that_synced_apart_are_not_taken_for_one(world):
    ranks, groups = [accuracy(batch(4)), accuracy(batch(4))], world(2)
    for meter in ranks:
        synced_alone(meter)
    sync(ranks, groups)
    assert states(ranks) == [synced_alone(accuracy(batch(4), batch(4)))] * 2
    for meter in ranks * 2:
        synced_alone(fed(meter, batch(3)))
    assert [type(error) for error in try_sync(ranks, groups)] == [ferry.FailedPrecondition] * 2


def test_ranks_that_go_on_from_different_states_get_an_error(world):
    ranks = [accuracy(), accuracy()]
    for rows, meter in enumerate(ranks, 4):
        meter.load_state_dict(synced_alone(accuracy(batch(rows))))
    for error in try_sync(ranks, world(2)):
        assert isinstance(error, ferry.FailedPrecondition)
        assert "4 and 5 rows" in str(error)


@pytest.mark.parametrize(
    ("other", "named"),
    [
        (meters.Accuracy((1, 2)), "accuracy with topk (1, 2)"),
        (meters.Accuracy(range(1, 101)), "accuracy with topk (1, 2, 3, 4"),
        (meters.RecallAtK((1, 3)), "recall_at_k"),
        (meters.Mean(), "mean"),
    ],
)
def test_ranks_whose_meters_differ_get_an_error_and_keep_their_counts(world, other, named):
    meter, groups = accuracy(batch(5)), world(2)
    for error in try_sync([meter, other], groups):
        assert isinstance(error, ferry.InvalidArgument)
        assert named in str(error)
    sync([meter, accuracy(batch(3))], groups)
    assert meter.state_dict() == synced_alone(accuracy(batch(5), batch(3)))


@pytest.mark.parametrize("place", range(-12, -8))  # The rows, weight and sums on offer.
def test_impossible_counts_of_a_peer_are_refused(place):
    class Damaged:
        def all_gather(self, value, timeout):
            other = value.copy()
            other[place] = -1
            return [value, other]

    meter = accuracy(batch(20))
    with pytest.raises(ferry.InvalidArgument, match="rank 1 sent impossible counts"):
        meter.sync_state(Damaged())
    assert meter.value == accuracy(batch(20)).value


class Lossy:
    """A group whose link breaks after the others have got this rank's part."""

    def __init__(self, group):
        self.group = group

    def all_gather(self, value, timeout):
        self.group.all_gather(value, timeout=timeout)
        raise ferry.Unavailable("the result was lost")


@pytest.mark.parametrize("seed", range(4))
def test_retry_never_counts_twice_whichever_ranks_missed_a_result(world, seed):
    draw, groups = random.Random(seed), world(3)
    ranks, single = [accuracy() for _ in groups], accuracy()
    for _ in range(40):
        for meter in draw.sample(ranks, draw.randrange(4)):
            given = batch(draw.randrange(1, 5), draw.randrange(1000))
            meter.update(*given)
            single.update(*given)
        losses = [draw.random() < 0.5 for _ in groups]
        before = [meter.value for meter in ranks]
        links = [
            Lossy(group) if lost else group for group, lost in zip(groups, losses, strict=True)
        ]
        for rank, error in enumerate(try_sync(ranks, links)):
            if losses[rank]:
                assert isinstance(error, ferry.Unavailable)
                assert ranks[rank].value == before[rank]
            else:
                assert error is None
                assert ranks[rank].state_dict() == synced_alone(single)


def test_state_saved_in_doubt_is_never_counted_twice(world):
    ranks, groups = [accuracy(batch(4)), accuracy(batch(5))], world(2)
    try_sync(ranks, [groups[0], Lossy(groups[1])])
    ranks[1] = pickle.loads(pickle.dumps(ranks[1]))
    sync(ranks, groups)
    assert states(ranks) == [synced_alone(accuracy(batch(4), batch(5)))] * 2


class Held:
    """A group of one, whose all-gather waits to be let go."""

    def __init__(self):
        self.entered, self.released = threading.Event(), threading.Event()

    def all_gather(self, value, timeout):
        self.entered.set()
        assert self.released.wait(PATIENCE)
        return [value]


@pytest.mark.parametrize("resets", [False, True])
def test_what_happens_during_a_sync_comes_after_it(resets):
    meter, group = accuracy(batch(4)), Held()
    with ThreadPoolExecutor() as pool:
        syncing = pool.submit(meter.sync_state, group)
        assert group.entered.wait(PATIENCE)
        with pytest.raises(ferry.DeadlineExceeded, match="another sync"):
            meter.sync_state(group, timeout=BRIEF)
        if resets:
            meter.reset()
        meter.update(*batch(3))
        group.released.set()
        syncing.result()
    state = meter.state_dict()
    assert (state["synced"]["rows"], state["unsynced"]["rows"]) == (0 if resets else 4, 3)


def test_rank_that_never_arrives_is_named_and_costs_no_counts(world):
    meter = accuracy(batch(5))
    with pytest.raises(ferry.DeadlineExceeded, match="rank 1"):
        meter.sync_state(world(2)[0], timeout=BRIEF)
    assert meter.value == accuracy(batch(5)).value
    sync([meter, accuracy(batch(3)), accuracy()], world(3))
    assert meter.state_dict() == synced_alone(accuracy(batch(5), batch(3)))


def sync_and_wait(address):
    group = ferry.Group(address, 1, 2)
    accuracy(batch(3)).sync_state(group)
    print("synced")
    sys.stdin.read()


def test_rank_that_dies_is_named_and_costs_no_counts(tmp_path):
    address, meter = f"file://{tmp_path}/group", accuracy(batch(5))
    with ferry.Group(address, 0, 2) as group, Child.of(sync_and_wait, address) as child:
        meter.sync_state(group, timeout=PATIENCE)
        child.read_line()
        child.kill()
        with pytest.raises(ferry.Unavailable, match="rank 1"):
            fed(meter, batch(4)).sync_state(group, timeout=PATIENCE)
    assert meter.value == accuracy(batch(5), batch(3), batch(4)).value


def run_rank(meter, engine, address, rank):
    """Prints the meter's value after each sync. Over Gloo, rank 1 then dies."""
    group = None
    if engine == "gloo":
        import torch.distributed as dist

        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        dist.init_process_group("gloo", init_method=address, rank=rank, world_size=2)
    else:
        group = ferry.Group(address, rank, 2)
    values = []
    for seed, syncs in enumerate((2, 1)):
        meter.update(*batch(4 + rank, seed))
        for _ in range(syncs):
            meter.sync_state(group)
            values.append(meter.value)
    print(json.dumps(values))
    if engine == "gloo":
        assert dist.group.WORLD._get_sequence_number_for_group() == len(values)  # Collectives.
        with pytest.raises(ferry.InvalidArgument, match="recall_at_k"):
            (meters.RecallAtK(range(1, 101)) if rank else meter).sync_state()
        dist.barrier()
        if rank == 0:
            kept = fed(meter, batch(9)).value
            with pytest.raises(ferry.Error):
                meter.sync_state(timeout=PATIENCE)
            assert meter.value == kept
        os._exit(0)


@pytest.mark.parametrize("engine", ["embedded", "gloo"])
def test_pickled_meters_hold_the_single_process_value_after_every_sync(engine, tmp_path):
    first = [batch(4, 0), batch(5, 0)]
    expected = [accuracy(*first).value] * 2 + [accuracy(*first, batch(4, 1), batch(5, 1)).value]
    arguments = accuracy(), engine, f"file://{tmp_path}/group"
    with Child.of(run_rank, *arguments, 0) as zero, Child.of(run_rank, *arguments, 1) as one:
        assert json.loads(zero.finish(timeout=100)) == json.loads(one.finish()) == expected


def time_out_on_the_default_group(address, rank):
    import torch.distributed as dist

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", init_method=address, rank=rank, world_size=2)
    meter = accuracy(batch(4))
    meter.sync_state()
    if rank == 1:
        sys.stdin.read()
    else:
        with pytest.raises(ferry.DeadlineExceeded):
            meter.sync_state(timeout=BRIEF)
        with pytest.raises(ferry.Unavailable, match="out of step"):
            meter.sync_state(timeout=BRIEF)
    os._exit(0)


def test_default_group_stays_failed_so_that_a_retry_meets_no_other_meters_sync(tmp_path):
    arguments = time_out_on_the_default_group, f"file://{tmp_path}/group"
    with Child.of(*arguments, 0) as zero, Child.of(*arguments, 1) as one:
        zero.finish(timeout=100)
        one.finish()


def test_digits_example_prints_the_same_alone_under_torchrun_and_under_mpirun():
    script = ROOT / "examples" / "digits.py"
    with (
        Child(sys.executable, script) as alone,
        torchrun(2, script) as two,
        mpirun(3, script) as three,
    ):
        runs = alone, two, three
        outputs = [run.finish(timeout=110) for run in runs]
        for ranks, run in enumerate(runs, 1):
            assert f"rank {ranks - 1} of {ranks}:" in run.errors
    assert outputs == [outputs[0]] * 3
    figures = dict(line.rsplit(maxsplit=1) for line in outputs[0].splitlines())
    assert figures["images"] == "797"
    assert 0.85 < float(figures["accuracy top_1"]) < float(figures["accuracy top_3"]) <= 1
    assert np.isclose(float(figures["precision top_3"]) * 3, float(figures["recall top_3"]))
