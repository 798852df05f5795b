"""Values and replay buffers in files, and what damage, faults and other threads do to them."""

import collections
import hashlib
import os
import resource
import signal
import struct
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from support import HERE, Child, assert_same, eventually

import tensorferry as ferry

MIB = 1 << 20
MAGIC = b"\x89FERRY\r\n"
DTYPES = [*"?bhiqBHIQefdFD", ml_dtypes.bfloat16]

# What `data/value-v1.ferry` holds, where the scalar is an array. Neither may ever change.
VALUE = {
    "scalars": (None, True, False, -(2**63), -0.0, "é\ud800\0", b"\xff\0"),
    7: [np.arange(6).reshape(2, 3).astype(dtype) for dtype in DTYPES],
    "odd": [np.float32(1.5), np.zeros((2, 0)), [], (), {}],
}


FLOAT8 = [
    "e3m4",
    "e4m3",
    "e4m3b11fnuz",
    "e4m3fn",
    "e4m3fnuz",
    "e5m2",
    "e5m2fnuz",
    "e5m3fnu",
    "e8m0fnu",
]


def value_of_version_2():
    """What `data/value-v2.ferry` holds. Neither may ever change."""
    state_dict = collections.OrderedDict(eps=np.float32([2**-12]))
    state_dict._metadata = {"": {"version": 3}}
    return {
        **VALUE,
        "wide": [2**63, -(2**63) - 1, 2**256 - 1],
        "float8": [
            np.uint8([0, 56, 255]).view(getattr(ml_dtypes, f"float8_{name}")) for name in FLOAT8
        ],
        "str": np.array([["", "é\0"], ["two words", "\0"]], "T"),
        "bytes": np.array([b"\xff\0", b""], object),
        "rank 0": (np.int8(-3), np.array(-3, np.int8)),
        "state_dict": state_dict,
    }


def body_of(path):
    return path.read_bytes()[48:-32]


def step(number):
    reward = number if number < 4 else number + 0.5
    return {"obs": np.full(2, number, np.float32), "r": reward, "done": number % 2 == 1, "v": "a"}


def wrapped_replay():
    """What `data/replay-v1.ferry` was saved from. `-v2` is that file, loaded and saved."""
    replay = ferry.Replay(5, alpha=0.7, beta=0.5, min_size=2, seed=11)
    for number, priority in enumerate([9, 1, 1, 2, 0, 0.1, 3]):
        replay.add(step(number), priority)
    replay.take_new(1)
    replay.sample(3)
    return replay


def sealed(body, version=2, kind=1):
    """A file made by the words of docs/files.md."""
    blocks = [body[start : start + MIB] for start in range(0, len(body) + 1, MIB)]
    checksum, parts = bytes(32), []
    for block in [MAGIC + struct.pack("<II", version, kind), *blocks]:
        checksum = hashlib.sha256(checksum + block).digest()
        parts += [block, checksum]
    return b"".join(parts)


def counted(tag, count):
    return tag + struct.pack("<Q", count)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "saved.ferry"


@pytest.mark.parametrize("value", [VALUE, None, np.arange(MIB), b"x" * (MIB - 9)], ids=type)
def test_value_comes_back(path, value):
    assert ferry.save(path, value) is None
    assert_same(ferry.load(path), value)
    assert os.listdir(path.parent) == [path.name]


def test_tensors_come_back_in_the_library_that_is_asked_for(path):
    import torch

    source, target = torch.nn.Linear(3, 2), torch.nn.Linear(3, 2)
    ferry.save(path, source.state_dict())
    target.load_state_dict(ferry.load(path, tensors="torch", device="cpu"))
    assert torch.equal(target.weight, source.weight)


@pytest.mark.parametrize("size", [0, MIB - 36, 2 * MIB])
def test_file_is_as_the_manual_says(path, size):
    ferry.save(path, (np.array([1], np.int16), b"x" * size))
    tensor = b"x\5int16\1" + struct.pack("<qh", 1, 1)
    body = counted(b"(", 2) + tensor + counted(b"b", size) + b"x" * size
    assert hashlib.sha1(path.read_bytes()).digest() == hashlib.sha1(sealed(body)).digest()


def test_what_version_2_adds_is_as_the_manual_says(path):
    state_dict = collections.OrderedDict()
    state_dict._metadata = {}
    ferry.save(path, (-(2**64), np.int8(7), np.array(["ab", "", "é"]), state_dict))
    wide = b"w" + (2**64).to_bytes(32, "little") + b"\1"
    texts = b"x\3str\1" + struct.pack("<5Q", 3, 28, 2, 2, 4) + "abé".encode()
    metadata = counted(b"m", 0) + counted(b"{", 0)
    assert path.read_bytes() == sealed(counted(b"(", 4) + wide + b"e\4int8\0\7" + texts + metadata)


def test_version_1_value_file_opens():
    loaded = ferry.load(HERE / "data/value-v1.ferry")
    assert_same(loaded, VALUE)
    assert type(loaded["odd"][0]) is np.ndarray


def test_version_2_value_file_opens_and_is_still_what_is_written(path):
    loaded = ferry.load(HERE / "data/value-v2.ferry")
    assert_same(loaded, value_of_version_2())
    assert list(map(type, loaded["rank 0"])) == [np.int8, np.ndarray]
    assert loaded["state_dict"]._metadata == {"": {"version": 3}}
    ferry.save(path, value_of_version_2())
    assert path.read_bytes() == (HERE / "data/value-v2.ferry").read_bytes()


def snapshot(value, kind=None, steps=0, *moments):
    state = kind and {"kind": kind, "steps": steps, "moments": list(moments)}
    return {"value": value, "optimizer": state}


# What `data/checkpoint-v1.ferry` and `-v2` hold. None may ever change.
SNAPSHOTS = {
    "count": snapshot(np.array(7, np.int64)),
    "sgd": snapshot(np.float16([1, 2]), "sgd", 3, np.float32([4, -4])),
    "adam": snapshot(np.float64([1]), "adam", 1, np.float64([0.5]), np.float64([0.5])),
}


@pytest.mark.parametrize("version", [1, 2])
def test_checkpoint_of_each_version_resumes_and_is_still_what_is_written(path, version):
    kept = HERE / f"data/checkpoint-v{version}.ferry"
    assert_same(ferry.load(kept), {"ferry.checkpoint": 1, "variables": SNAPSHOTS})
    with ferry.Session():
        model = {name: ferry.Variable(0 * each["value"]) for name, each in SNAPSHOTS.items()}
        ferry.restore_variables(kept, model)
        ferry.save_variables(path, model)
        assert body_of(path) == body_of(kept)
        model["sgd"].apply_gradient(0, ferry.Sgd(1, momentum=0.5))
        model["adam"].apply_gradient(1, ferry.Adam(1, betas=(0.5, 0.5), eps=0))
        assert model["sgd"].numpy().tolist() == [-1, 4]
        assert model["adam"].numpy().tolist() == [0]


@pytest.mark.parametrize("version", [1, 2])
def test_replay_file_of_each_version_opens(version):
    replay = ferry.Replay.load(HERE / f"data/replay-v{version}.ferry")
    assert replay.stats() == {
        "size": 4,
        "capacity": 5,
        "added": 7,
        "item_bytes": 17,
        "highest_priority": 9.0,
        "alpha": 0.7,
        "beta": 0.5,
        "min_size": 2,
        "sampled": 0,
        "samples_per_insert": None,
        "slack": None,
        "waiting": None,
        "insert_wait_seconds": 0.0,
        "sample_wait_seconds": 0.0,
    }
    items, ids, _ = replay.sample(6)
    assert items["r"].tolist() == [6.5, 6.5, 6.5, 6.5, 3.0, 3.0]
    assert ids[-1] == 1721049849715942438
    expected = {
        "obs": np.array([[3, 3], [4, 4], [5, 5], [6, 6]], np.float32),
        "r": np.array([3, 4.5, 5.5, 6.5]),
        "done": np.array([True, False, True, False]),
        "v": "a",
    }
    assert_same(replay.take_new(), (expected, np.array([2, 0, 0.1, 3])))


def go_on(replay):
    """All that can be seen of a buffer, but for the ids of new items."""
    seen = [replay.stats(), replay.sample(50)]
    replay.add(step(2))
    return [*seen, replay.sample(50)[::2], replay.take_new()]


def compare_loaded(path, expected):
    assert_same(go_on(ferry.Replay.load(path)), expected)


def test_wrapped_buffer_goes_on_the_same_in_a_new_process(path):
    replay = wrapped_replay()
    replay.save(path)
    with Child.of(compare_loaded, path, go_on(replay)) as child:
        child.finish()


def test_empty_buffers_come_back(path):
    replay = ferry.Replay(3)
    replay.save(path)
    assert_same(ferry.Replay.load(path).take_new(), (None, np.zeros(0)))
    replay.add(np.ones(2))
    replay.take_new()
    replay.save(path)
    assert_same(ferry.Replay.load(path).take_new(), (np.ones((0, 2)), np.zeros(0)))


def test_id_never_comes_to_mean_another_item_after_loading(path):
    replay = ferry.Replay(2, seed=0)
    replay.add(0)
    replay.save(path)
    buffers = [replay, ferry.Replay.load(path), ferry.Replay.load(path)]
    for number, each in enumerate(buffers):
        each.add(number + 1)
    ids = np.concatenate([each.sample(2)[1] for each in buffers])
    for number, each in enumerate(buffers):
        assert each.update_priorities(ids, [5, 1, 5, 2, 5, 3]) == 4
        assert each.take_new()[1].tolist() == [5, number + 1]


@pytest.mark.parametrize(
    ("name", "load"),
    [("value", ferry.load), ("replay", ferry.Replay.load)],
    ids=["value", "replay"],
)
def test_every_cut_flip_and_extension_is_data_loss(path, name, load):
    whole = (HERE / f"data/{name}-v1.ferry").read_bytes()
    damaged = [whole[:size] for size in range(len(whole))] + [whole + b"\0", whole + whole]
    for place, byte in enumerate(whole):
        damaged.append(whole[:place] + bytes([byte ^ 1 << place % 8]) + whole[place + 1 :])
    with path.open("wb", buffering=0) as file:
        for content in damaged:
            os.pwrite(file.fileno(), content, 0)
            file.truncate(len(content))
            with pytest.raises(ferry.DataLoss, match=path.name):
                load(path)


def test_missing_or_swapped_blocks_are_data_loss(path):
    whole = sealed(counted(b"b", 3 * MIB - 9) + bytes(3 * MIB - 9))
    head, *blocks = [whole[:48]] + [
        whole[at : at + MIB + 32] for at in range(48, 4 * MIB, MIB + 32)
    ]
    for order in ([0, 1, 2], [0, 1, 3], [0, 2, 1, 3]):
        path.write_bytes(head + b"".join(blocks[index] for index in order))
        with pytest.raises(ferry.DataLoss):
            ferry.load(path)
    path.write_bytes(whole[:-1] + bytes([whole[-1] ^ 1]))
    with pytest.raises(ferry.DataLoss, match="checksum"):
        ferry.load(path)


@pytest.mark.parametrize(
    ("content", "error", "text"),
    [
        (b"PK\3\4" + bytes(100), ferry.DataLoss, "not a tensorferry file"),
        (b"{}", ferry.DataLoss, "not a tensorferry file"),
        (sealed(b"?", version=3), ferry.FailedPrecondition, "version 3 .* newer .* version 2"),
        (sealed(counted(b"e\4int8\1", 1) + b"\0"), ferry.DataLoss, "impossible dtype or shape"),
        (sealed(counted(b"x\3str\0", 2**60)), ferry.DataLoss, "cut short"),
        (sealed(counted(b"x\3str\1", 2**50) + bytes(8)), ferry.DataLoss, "impossible ends"),
        (
            sealed(b"x\5bytes\0" + struct.pack("<2Q", 9, 2) + b"a"),
            ferry.DataLoss,
            "impossible ends",
        ),
        (sealed(b"x\3str\0" + struct.pack("<2Q", 9, 1) + b"\xff"), ferry.DataLoss, "not UTF-8"),
        (sealed(counted(b"m", 0) * 10_000 + b"N"), ferry.DataLoss, "nesting"),
        (sealed(b"N", kind=9), ferry.DataLoss, "kind 9"),
        (sealed(b"N", kind=2), ferry.InvalidArgument, r"read it with Replay\.load"),
        (sealed(b"NN"), ferry.DataLoss, "past its end"),
        (sealed(counted(b"b", 2**60)), ferry.DataLoss, "cut short"),
        (sealed(counted(b"[", 2**31)), ferry.DataLoss, "more items than"),
        (sealed(counted(b"x\4int8\1", 2**50)), ferry.DataLoss, "cut short"),
        (sealed(b"x\4int4\0\0"), ferry.DataLoss, "impossible dtype"),
        (sealed(counted(b"s", 1) + b"\xff"), ferry.DataLoss, "not UTF-8"),
        (sealed(counted(b"{", 1) + b"NN"), ferry.DataLoss, "a key"),
        (sealed(counted(b"[", 1) * 10_000 + b"N"), ferry.DataLoss, "nesting"),
    ],
    ids=lambda given: given if isinstance(given, str) else "",
)
def test_unreadable_file_says_why(path, content, error, text):
    path.write_bytes(content)
    with pytest.raises(error, match=text):
        ferry.load(path)


def test_value_file_is_no_replay_buffer(path):
    with pytest.raises(ferry.InvalidArgument, match=r"read it with ferry\.load"):
        ferry.Replay.load(HERE / "data/value-v1.ferry")
    path.write_bytes(sealed(b"N", kind=2))
    with pytest.raises(ferry.DataLoss, match="possible replay buffer"):
        ferry.Replay.load(path)


def test_wrong_paths_get_the_errors_that_python_users_expect(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for action in (ferry.load, ferry.Replay.load, ferry.Replay(1).save, lambda p: ferry.save(p, 1)):
        for missing in (tmp_path / "no/file", ""):
            with pytest.raises(FileNotFoundError, match="No such file") as caught:
                action(missing)
            assert isinstance(caught.value, ferry.NotFound)
        with pytest.raises(ferry.InvalidArgument, match="is a folder"):
            action(tmp_path)
        with pytest.raises(ferry.InvalidArgument, match="no regular file"):
            action(tmp_path / "pipe")
        with pytest.raises(ferry.InvalidArgument, match="zero byte"):
            action("a\0b")
    with pytest.raises(TypeError, match="the path and then the value"):
        ferry.save({"as": "torch does"}, tmp_path / "file")
    assert os.listdir(tmp_path) == ["pipe"]


def save_without_permission(folder):
    os.chdir(folder)
    os.chmod(".", 0o555)
    if os.getuid() == 0:
        os.seteuid(65534)
    with pytest.raises(PermissionError, match='cannot write "file": Permission denied') as caught:
        ferry.save("file", 1)
    assert caught.value.code == ferry.Code.PERMISSION_DENIED


def test_forbidden_folder_is_a_permission_error(tmp_path):
    with Child.of(save_without_permission, tmp_path) as child:
        child.finish()


def test_saving_keeps_permissions_and_links_and_takes_any_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    name = b"\xff " + b"n" * 253
    ferry.save(name, 1)
    os.chmod(name, 0o660)
    os.symlink(name, "link")
    ferry.save("link", 2)
    assert (ferry.load(name), os.stat(name).st_mode & 0o777) == (2, 0o660)
    assert Path("link").is_symlink()


def test_first_save_through_links_makes_their_target(tmp_path):
    (tmp_path / "disk").mkdir()
    (tmp_path / "first").symlink_to(tmp_path / "disk/second")
    (tmp_path / "disk/second").symlink_to("file")
    ferry.save(tmp_path / "first", 1)
    assert ferry.load(tmp_path / "disk/file") == 1
    assert (tmp_path / "first").is_symlink()
    (tmp_path / "loop").symlink_to("loop")
    with pytest.raises(ferry.FailedPrecondition, match="symbolic links"):
        ferry.save(tmp_path / "loop", 1)


def assert_only_the_old_file_is_there(path):
    assert ferry.load(path) == "old"
    assert os.listdir(path.parent) == [path.name]


def test_refused_or_late_save_leaves_the_previous_file(path):
    ferry.save(path, "old")
    with pytest.raises(TypeError, match=r"value\[1\]: cannot send"):
        ferry.save(path, [1, print])
    with pytest.raises(ferry.InvalidArgument, match=r"value\[1\] is a spec, which cannot be saved"):
        ferry.save(path, [np.ones(MIB), ferry.Spec((), "int8")])
    with pytest.raises(ferry.DeadlineExceeded):
        ferry.save(path, 1, timeout=0)
    with pytest.raises(ferry.DeadlineExceeded):
        ferry.load(path, timeout=0)
    assert_only_the_old_file_is_there(path)


def big_replay(rows=32):
    replay = ferry.Replay(rows)
    replay.add_batch(np.ones((rows, MIB // 4), np.uint8))
    return replay


def save_past_a_limit(path, action):
    """The limit on a file's size stands for a full disk, or with its signal for a kill."""
    replay = big_replay()
    signal.signal(signal.SIGXFSZ, action)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (3 * MIB, 3 * MIB))
    for save in (replay.save, lambda path: ferry.save(path, np.ones(MIB))):
        with pytest.raises(ferry.ResourceExhausted, match="cannot write"):
            save(path)
    replay.add_batch(*replay.take_new())


def test_full_disk_leaves_the_previous_file(path):
    ferry.save(path, "old")
    with Child.of(save_past_a_limit, path, signal.SIG_IGN) as child:
        child.finish()
    assert_only_the_old_file_is_there(path)


def test_killed_save_leaves_the_previous_file_and_the_next_one_clears_up(path):
    ferry.save(path, "old")
    with Child.of(save_past_a_limit, path, signal.SIG_DFL) as child:
        child.finish(-signal.SIGXFSZ)
    assert ferry.load(path) == "old"
    assert (path.parent / f".{path.name}.draft0").stat().st_size == 3 * MIB
    ferry.save(path, "old")
    assert_only_the_old_file_is_there(path)


def save_among_abandoned_drafts(folder):
    os.chdir(folder)
    os.chmod(".", 0o777)
    if os.getuid() == 0:
        os.seteuid(65534)
    for number, mode in (1, 0o644), (2, 0o444), (7, 0o644):
        Path(f".file.draft{number}").touch(mode)
    ferry.save("file", 1)


def test_save_clears_up_after_several_killed_writers_and_read_only_drafts(tmp_path):
    with Child.of(save_among_abandoned_drafts, tmp_path) as child:
        child.finish()
    assert os.listdir(tmp_path) == ["file"]


def interrupt_a_save(path):
    def interrupt():
        eventually(lambda: len(os.listdir(path.parent)) == 2)
        signal.raise_signal(signal.SIGINT)

    threading.Thread(target=interrupt).start()
    with pytest.raises(KeyboardInterrupt):
        ferry.save(path, [np.zeros(MIB)] * 500)


def test_ctrl_c_ends_a_save(path):
    ferry.save(path, "old")
    with Child.of(interrupt_a_save, path) as child:
        child.finish()
    assert_only_the_old_file_is_there(path)


def fork_during_a_save(path):
    def drafts():
        links = (os.path.realpath(entry) for entry in os.scandir("/proc/self/fd"))
        return [link for link in links if link.startswith(os.path.realpath(path.parent))]

    threading.Thread(target=ferry.save, args=(path, [np.zeros(MIB)] * 500), daemon=True).start()
    eventually(lambda: any(entry.stat().st_size for entry in path.parent.glob(".*")))
    assert drafts()
    if (pid := os.fork()) == 0:
        os._exit(len(drafts()))
    os._exit(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))


def test_child_forked_during_a_save_keeps_no_hold_on_the_draft(path):
    with Child.of(fork_during_a_save, path) as child:
        child.finish()


SAVING_AT_EXIT = """
import ctypes, os, threading, time

# Exit handlers run last to first, so this one lets the saves go on after all the others.
libc = ctypes.CDLL(None)
libc["__cxa_atexit"](libc.usleep, ctypes.c_void_p(100_000), None)

import numpy as np
import tensorferry as ferry

value = [np.zeros(1 << 20)] * 1000
for _ in range(3):
    threading.Thread(target=ferry.save, args=("saved.ferry", value), daemon=True).start()
while sum(entry.stat().st_size > 1 << 20 for entry in os.scandir()) < 3:
    time.sleep(0.001)
"""


def test_interpreter_exits_cleanly_while_threads_save(path, monkeypatch):
    monkeypatch.chdir(path.parent)
    ferry.save(path, "old")
    with Child.python(SAVING_AT_EXIT) as child:
        child.finish()
        assert child.errors == ""
    assert ferry.load(path) == "old"
    ferry.save(path, "old")
    assert_only_the_old_file_is_there(path)


def test_saves_of_one_path_at_once_each_write_a_whole_file(path):
    def save_and_load(number):
        for _ in range(5):
            ferry.save(path, np.full(2 * MIB, number, np.uint8))
            assert np.ptp(ferry.load(path)) == 0

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(save_and_load, range(4)))
    assert os.listdir(path.parent) == [path.name]


def test_save_is_a_snapshot_while_adds_and_samples_go_on(path):
    replay = ferry.Replay(512, alpha=1)

    def add():
        first = replay.stats()["added"]
        numbers = np.arange(first, first + 24)
        replay.add_batch(np.repeat(numbers[:, None], 8192, axis=1), numbers + 1)

    def draft_bytes():
        with os.scandir(path.parent) as entries:
            return sum(size_of(entry) for entry in entries if entry.name != path.name)

    def size_of(entry):
        try:
            return entry.stat().st_size
        except FileNotFoundError:
            return 0

    def save_and_see_an_add_in_between():
        before = replay.stats()["added"]
        has_overlapped = False
        with ThreadPoolExecutor(1) as pool:
            saving = pool.submit(replay.save, path)
            while not saving.done():
                had_begun = draft_bytes() > 0
                add()
                replay.sample(1)
                has_overlapped |= had_begun and 0 < draft_bytes() < 30 * MIB
            saving.result()
        loaded = ferry.Replay.load(path)
        end = loaded.stats()["added"]
        items, priorities = loaded.take_new()
        assert end >= before
        assert (items == np.arange(end - 512, end)[:, None]).all()
        assert (priorities == items[:, 0] + 1).all()
        return has_overlapped

    for _ in range(30):
        add()
    eventually(save_and_see_an_add_in_between)
