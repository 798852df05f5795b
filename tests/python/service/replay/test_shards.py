"""Either replay buffer in shards, behind a client of several addresses."""

import contextlib
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import BRIEF, PATIENCE, assert_same, eventually

import tensorferry as ferry
from service.replay.kinds import Items, Windows, fill


def serve(rig, replay, address=None, **options):
    server = rig.server(address, **options)
    server.mount("replay", replay)
    server.start()
    return server


def connect(rig, kind, servers, **options):
    return kind.type.connect(rig.client([each.address for each in servers], **options), "replay")


def wait_for_shards(sharded, count):
    eventually(lambda: sum(map(bool, sharded.stats()["shards"].values())) == count)


def shard(rig, kind, replays):
    servers = [serve(rig, replay) for replay in replays]
    sharded = connect(rig, kind, servers)
    wait_for_shards(sharded, len(servers))
    return servers, sharded


UNEQUAL = ({0: 40.0}, dict.fromkeys(range(1, 13), 0.5), {13: 1.0, 14: 9.0, 15: 0.0, 16: 20.0})


@pytest.mark.parametrize(("batch_size", "samples"), [(1, 1500), (5, 400), (200, 20)])
def test_frequencies_and_weights_are_those_of_one_buffer(local, kind, batch_size, samples):
    replays = [fill(kind, kind.create(50, alpha=0.7, beta=0.5), part) for part in UNEQUAL]
    _, sharded = shard(local, kind, replays)
    mass = np.array([priority for part in UNEQUAL for priority in part.values()]) ** 0.7
    counts = np.zeros(len(mass))
    for index in range(samples):
        beta = [None, 1.0][index % 2]
        sample = sharded.sample(batch_size, beta=beta)
        numbers = kind.numbers(sample)
        assert len(numbers) == len(sample[-2]) == batch_size
        expected = mass[numbers] ** -(beta or 0.5)
        assert np.abs(sample[-1] / (expected / expected.max()) - 1).max() < 1e-5
        np.add.at(counts, numbers, 1)
    expected = counts.sum() * mass / mass.sum()
    assert counts[15] == 0
    # Bernstein's bound, at 1e-10 for all items together. Strata only narrow the spread.
    assert (np.abs(counts - expected) <= np.sqrt(54 * expected) + 18).all()


def test_ids_find_their_shard_through_any_client(local, kind):
    replays = [fill(kind, kind.create(50), {2 * at: 1, 2 * at + 1: 1}) for at in range(3)]
    servers, sharded = shard(local, kind, replays)
    sample = sharded.sample(60)
    ids = dict(zip(kind.numbers(sample).tolist(), sample[-2].tolist(), strict=True))
    assert len(set(ids.values())) == 6
    other = connect(local, kind, servers[::-1])
    wait_for_shards(other, 3)
    with pytest.raises(ferry.InvalidArgument, match=r"priorities\[1\] must be finite"):
        other.update_priorities([ids[0], ids[5]], [0, -1])
    assert other.update_priorities([ids[1], ids[2], ids[3], ids[4], 77], [0] * 5) == 4
    assert set(kind.numbers(pickle.loads(pickle.dumps(sharded)).sample(60))) <= {0, 5}
    assert set(kind.numbers(sharded.sample(60))) == {0, 5}


def test_min_size_and_stats_count_all_shards(local, kind):
    replays = [kind.create(50, min_size=4) for _ in range(3)]
    servers, sharded = shard(local, kind, replays)
    fill(kind, replays[0], {0: 1, 1: 1})
    fill(kind, replays[1], {2: 5})
    with pytest.raises(ferry.DeadlineExceeded):
        sharded.sample(1, timeout=BRIEF)
    with ThreadPoolExecutor() as pool:
        sampling = pool.submit(sharded.sample, 100)
        fill(kind, replays[2], {3: 1})
        assert set(kind.numbers(sampling.result())) == {0, 1, 2, 3}
    stats = sharded.stats()
    assert len(sharded) == stats["size"] == stats["added"] == 4
    assert (stats["sampled"], stats["highest_priority"], stats["min_size"]) == (100, 5, 4)
    assert stats["capacity"] == 3 * replays[0].stats()["capacity"]
    assert stats["shards"] == {
        server.address: replay.stats() for server, replay in zip(servers, replays, strict=True)
    }


def test_adds_take_turns_and_takes_drain_every_shard(local):
    replays = [ferry.Replay(50) for _ in range(3)]
    _, sharded = shard(local, Items, replays)
    for number in range(0, 18, 3):
        sharded.add(number)
    for number in range(0, 18, 3):
        sharded.add_batch(np.array([number + 1, number + 2]))
    assert [len(replay) for replay in replays] == [6, 6, 6]
    taken = []
    while items := sharded.take_new(4)[0].tolist():
        taken += items
    assert sorted(taken) == list(range(18))


def test_each_writer_stays_with_one_shard(local):
    replays = [ferry.TrajectoryReplay(1000, 1) for _ in range(3)]
    sharded = ferry.TrajectoryReplay.connect(
        local.client([serve(local, replay).address for replay in replays]), "replay"
    )
    wait_for_shards(sharded, 3)
    for number in range(3):
        with sharded.writer() as writer:
            for time in range(100):
                writer.append(number, last=time % 7 == 0)
    assert sorted(sorted(set(each.sample(200)[0].flat)) for each in replays) == [[0], [1], [2]]


def test_writers_of_separate_clients_and_objects_spread_evenly(local):
    replays = [Windows.create(50) for _ in range(3)]
    servers = [serve(local, replay) for replay in replays]
    actors = [connect(local, Windows, servers) for _ in range(3)]
    for actor in actors:
        wait_for_shards(actor, 3)
    for index, actor in enumerate(actors[at] for at in (0, 1, 0, 2, 2, 1)):
        fill(Windows, actor, {index: 1})
    assert [sorted(Windows.numbers(each.sample(2))) for each in replays] == [[0, 3], [1, 4], [2, 5]]


def test_writer_stays_with_a_shard_that_restarts(local):
    replays = [Windows.create(50) for _ in range(2)]
    servers, sharded = shard(local, Windows, replays)
    with sharded.writer() as writer:
        writer.append(0)
        writer.flush()
        fill(Windows, sharded, {1: 1})
        servers[0].stop(grace=0)
        for number in (2, 3):
            replays[0] = Windows.create(50)
            server = serve(local, replays[0], servers[0].address)
            writer.append(0)
            with pytest.raises(ferry.DataLoss, match="restarted"):
                writer.flush()
            writer.append(number, last=True)
            writer.flush()
            assert [len(replay) for replay in replays] == [1, 1]
            assert replays[0].sample(1)[0].tolist() == [[number, 0]]
            server.stop(grace=0)


def test_writer_leaves_an_absent_shard_although_its_timeout_is_shorter(local):
    replays = [Windows.create(50) for _ in range(2)]
    servers = [serve(local, replay) for replay in replays]
    sharded = connect(local, Windows, servers, connect_timeout=4 * BRIEF)

    def has_both():
        with contextlib.suppress(ferry.Unavailable):
            return all(sharded.stats()["shards"].values())

    def gives_up():
        with contextlib.suppress(ferry.DeadlineExceeded):
            writer.flush(timeout=BRIEF)

    eventually(has_both)
    with sharded.writer() as writer:
        writer.append(0)
        servers[0].stop(grace=0)
        with pytest.raises(ferry.DataLoss, match="shard is away"):
            eventually(gives_up)
        writer.append(7)
    assert replays[1].sample(1)[0].tolist() == [[7, 0]]


def test_others_serve_while_a_shard_is_away_and_it_returns(local, kind):
    replays = [fill(kind, kind.create(50), {number: 1}) for number in range(3)]
    servers, sharded = shard(local, kind, replays)
    ids = sharded.sample(3)[-2]
    servers[0].stop(grace=0)
    assert set(kind.numbers(sharded.sample(10))) == {1, 2}
    assert (len(sharded), sharded.update_priorities(ids, [1, 1, 1])) == (2, 2)
    assert sharded.stats()["shards"][servers[0].address] is None
    for _ in range(3):
        fill(kind, sharded, {1: 1})
    assert (len(replays[0]), len(sharded)) == (1, 5)
    serve(local, replays[0], servers[0].address)
    eventually(lambda: 0 in kind.numbers(sharded.sample(12)))
    assert sharded.update_priorities(ids, [1, 1, 1]) == 3


def test_writer_waits_for_its_shard_while_new_ones_go_elsewhere(local):
    replays = [Windows.create(50) for _ in range(2)]
    servers, sharded = shard(local, Windows, replays)
    with sharded.writer() as writer:
        writer.append(0, last=True)
        writer.flush()
        gone = len(replays[1])
        servers[gone].stop(grace=0)
        writer.append(1)
        with pytest.raises(ferry.DeadlineExceeded):
            writer.flush(timeout=BRIEF)
        for _ in range(2):
            fill(Windows, sharded, {2: 1})
        serve(local, replays[gone], servers[gone].address)
    assert set(replays[gone].sample(8)[0][:, 0]) == {0, 1}
    assert set(replays[1 - gone].sample(8)[0][:, 0]) == {2}


def test_samples_go_on_while_shards_stop_and_start(local, kind):
    replays = [fill(kind, kind.create(50), {number: 1}) for number in range(2)]
    servers, sharded = shard(local, kind, replays)

    def restart():
        server = servers[0]
        for _ in range(5):
            server.stop(grace=0)
            server = serve(local, replays[0], server.address)
            wait_for_shards(sharded, 2)

    with ThreadPoolExecutor() as pool:
        restarting = pool.submit(restart)
        while not restarting.done():
            assert sorted(kind.numbers(sharded.sample(2))) in ([0, 1], [1, 1])
        restarting.result()


def test_shards_that_advertise_in_a_folder_join(local):
    folder = local.directory / "shards"
    folder.mkdir()
    sharded = ferry.Replay.connect(local.client(f"file://{folder}/"), "replay")
    for number in range(2):
        serve(local, fill(Items, ferry.Replay(5), {number: 1}), advertise=folder / str(number))
        wait_for_shards(sharded, number + 1)
    assert sorted(sharded.sample(2)[0]) == [0, 1]


def test_call_fails_when_no_shard_is_there(local):
    addresses = [f"unix:{local.directory}/{name}" for name in "ab"]
    sharded = ferry.Replay.connect(local.client(addresses, connect_timeout=BRIEF), "replay")
    for use in (len, lambda replay: replay.add(1), lambda replay: replay.sample(1)):
        with pytest.raises(ferry.Unavailable, match=r"no shard .* within connect_timeout"):
            use(sharded)


def test_shard_that_refuses_the_token_is_not_passed_over(local):
    servers = [serve(local, ferry.Replay(5), token=token) for token in ("right", "other")]
    sharded = connect(local, Items, servers, token="right")
    with pytest.raises(ferry.Unauthenticated):
        eventually(lambda: len(sharded))


@pytest.mark.parametrize(
    ("options", "words"),
    [({"samples_per_insert": 1}, "could block each other"), ({"alpha": 1}, "same alpha")],
)
def test_shards_that_cannot_be_one_buffer_are_refused(local, kind, options, words):
    replays = [kind.create(5), kind.create(5, **options)]
    sharded = connect(local, kind, [serve(local, replay) for replay in replays])
    with pytest.raises(ferry.FailedPrecondition, match=words):
        eventually(lambda: len(sharded))
    with pytest.raises(ferry.FailedPrecondition, match=words):
        sharded.sample(1)
    with pytest.raises(ferry.FailedPrecondition, match=words):
        fill(kind, sharded, {0: 1})
    assert [len(replay) for replay in replays] == [0, 0]


def test_ints_of_one_shard_join_the_floats_of_another(local):
    replays = [ferry.Replay(5) for _ in range(3)]
    replays[0].add({"reward": 1, "count": 7, "name": "a"})
    replays[1].add({"name": "a", "count": 8, "reward": 0.5})
    replays[2].add({"reward": 2, "count": 9, "name": "a"})
    _, sharded = shard(local, Items, replays)
    expected = {"reward": np.array([1, 0.5, 2]), "count": np.array([7, 8, 9]), "name": "a"}
    assert_same(sharded.sample(3)[0], expected)
    assert str(sharded.sample(3, tensors="torch")[0]["reward"].dtype) == "torch.float32"


@pytest.mark.parametrize(("first", "second"), [(np.zeros(2), np.zeros(3)), (2**60 + 1, 0.5)])
def test_unlike_items_are_refused_with_their_shards(local, first, second):
    replays = [ferry.Replay(5), ferry.Replay(5)]
    replays[0].add({"x": first})
    replays[1].add({"x": second})
    servers, sharded = shard(local, Items, replays)
    with pytest.raises(ferry.FailedPrecondition, match=r'unlike items: .*\["x"\]') as refusal:
        sharded.sample(2, timeout=PATIENCE)
    assert servers[1].address in str(refusal.value)


def test_other_services_are_not_sharded(local):
    client = local.client([f"unix:{local.directory}/{name}" for name in "ab"])
    for service in (ferry.ModelStore, ferry.RolloutQueue):
        with pytest.raises(ferry.Error, match="one address"):
            service.connect(client, "name")
