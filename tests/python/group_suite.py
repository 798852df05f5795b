"""What every kind of group must do. Each rank runs this script, and leaves a report in a folder.

Starting a world is slow, so all checks run in one. `test_groups.py` starts it and reads them.
"""

import collections
import contextlib
import functools
import json
import os
import signal
import sys
import threading
import traceback
from pathlib import Path
from unittest import mock

import ml_dtypes
import numpy as np
import pytest
from support import BRIEF, PATIENCE, assert_same, eventually

import tensorferry as ferry

OPS = {"sum": np.add, "mean": np.add, "min": np.minimum, "max": np.maximum, "prod": np.multiply}
REAL = ["bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"]
REAL += ["float16", ml_dtypes.bfloat16, "float32", "float64"]
# In the first collective, in a second gather, packed by dtype, and each by itself.
LENGTHS = (1, 100, 3000, 132_000)

CHECKS = {}


def check(function):
    CHECKS[function.__name__] = function
    return function


def sample(rank, dtype, length):
    """Small whole numbers, whose results are exact in any order."""
    numbers = np.random.default_rng(rank).integers(-3, 4, length)
    if np.dtype(dtype).kind == "c":
        return (numbers + 1j * numbers[::-1]).astype(dtype)
    return (numbers * (50 if np.dtype(dtype).kind in "iu" else 1)).astype(dtype)


def reference(arrays, op):
    dtype = arrays[0].dtype
    if op == "mean" and dtype.kind in "biu":
        dtype = np.dtype("float64")
    elif op == "sum" and dtype.kind == "b":
        dtype = np.dtype("int64")
    total = functools.reduce(OPS[op], [array.astype(dtype) for array in arrays])
    if op == "mean":
        total = total.astype("complex128" if dtype.kind == "c" else "float64") / len(arrays)
    return total.astype(dtype)


@check
def every_op_on_every_dtype_and_size_agrees_with_numpy(group):
    for length in LENGTHS:
        nests = [
            [sample(rank, dtype, length) for dtype in [*REAL, "complex64", "complex128"]]
            for rank in range(group.world_size)
        ]
        for op in OPS:
            count = len(REAL) if op in ("min", "max") else None
            value = [array.copy() for array in nests[group.rank][:count]]
            result = group.all_reduce(value, op)
            assert_same(value, nests[group.rank][:count])
            assert len(result) == len(value)
            for got, *arrays in zip(result, *nests, strict=False):
                expected = reference(arrays, op)
                assert got.dtype == expected.dtype
                if op == "mean":
                    atol = 1e4 if arrays[0].dtype == np.uint64 else 0
                    got, expected = got.astype("complex128"), expected.astype("complex128")
                    assert np.allclose(got, expected, rtol=1e-6, atol=atol), (length, got.dtype)
                else:
                    assert np.array_equal(got, expected), (length, op, got.dtype)


@check
def tensor_that_travels_in_uneven_pieces_is_whole(group):
    places = np.arange((2 << 20) + 1, dtype=np.int32)
    given = places + group.rank
    size = group.world_size
    assert_same(group.all_reduce(given), places * size + size * (size - 1) // 2)
    assert_same(given, places + group.rank)


@check
def numbers_stay_numbers(group):
    rank, size = group.rank, group.world_size
    value = {"n": rank + 1, "x": rank / 2, "flag": rank == 0, "mixed": 0.5 if rank else 0, 7: None}
    total = size * (size + 1) // 2
    assert_same(
        group.all_reduce(value),
        {"n": total, "x": (total - size) / 2, "flag": 1, "mixed": (size - 1) / 2, 7: None},
    )
    assert_same(group.all_reduce((rank + 1, rank == 0), "MAX"), (size, True))
    assert_same(group.all_reduce((rank + 1, rank == 0), "min"), (1, False))
    assert_same(group.all_reduce(rank + 1, "mean"), total / size)
    assert_same(group.all_reduce(2**53 + 1), size * (2**53 + 1))
    with pytest.raises(ferry.InvalidArgument, match="does not fit in 64 bits"):
        group.all_reduce(2**62)


@check
def small_values_are_reduced_in_rank_order(group):
    arrays = [np.random.default_rng(rank).normal(size=200) for rank in range(group.world_size)]
    for dtype in ("float32", "float64"):
        typed = [array.astype(dtype) for array in arrays]
        assert_same(group.all_reduce(typed[group.rank]), functools.reduce(np.add, typed))
    for op in ("min", "max"):
        assert np.isnan(group.all_reduce(np.where(np.arange(2) == group.rank, np.nan, 1), op)).all()


@check
def odd_tensors_and_the_order_of_keys_do_not_matter(group):
    for length in LENGTHS:
        strided = np.arange(2.0 * length).reshape(2, -1).T
        value = {
            "a": strided,
            "b": np.ones(length),
            "scalar": np.int16(2),
            "empty": np.ones((0, 3)),
        }
        expected = {key: np.asarray(item * group.world_size) for key, item in value.items()}
        shuffled = dict(reversed(value.items())) if group.rank else value
        assert_same(group.all_reduce(shuffled), expected)


@check
def broadcast_copies_any_value_from_any_root(group):
    for root, length in enumerate(LENGTHS):
        root %= group.world_size
        value = {"from": root, "text": "é", "data": (b"x", sample(root, "float16", length))}
        result = group.broadcast(value if group.rank == root else object(), root)
        assert_same(result, value)
        assert not np.shares_memory(result["data"][1], value["data"][1])


@check
def all_gather_takes_unlike_values(group):
    for length in LENGTHS:
        values = [
            (f"rank {rank}", sample(rank, REAL[rank], rank * length))
            for rank in range(group.world_size)
        ]
        assert_same(group.all_gather(values[group.rank]), values)


@check
def barrier_waits_for_every_rank(group):
    folder = Path(sys.argv[2])
    (folder / f"here{group.rank}").touch()
    group.barrier()
    assert len(list(folder.glob("here*"))) == group.world_size


@check
def ranks_that_disagree_all_get_an_error_and_go_on(group):
    last = group.world_size - 1
    is_odd = group.rank == last
    pairs = [
        (np.ones(3), np.ones(4), rf"float64\[3\] on rank 0, but float64\[4\] on rank {last}"),
        (np.ones(3), np.ones(300_000), r'value\["x"\] is float64\[3\] on rank 0'),
        (np.ones(300_000), np.ones(300_000, "int64"), r"but int64\[300000\]"),
        ({"a": 1}, {"b": 1}, 'the key "a" on rank 0, but a map with the key "b"'),
        ([1], [1, 2], "a list of 1 on rank 0"),
    ]
    for usual, odd, message in pairs:
        with pytest.raises(ferry.InvalidArgument, match=message):
            group.all_reduce({"x": odd if is_odd else usual})
    with pytest.raises(ferry.InvalidArgument, match=f"all_gather, but rank {last} called barrier"):
        group.barrier() if is_odd else group.all_gather(np.ones(300_000))
    with pytest.raises(ferry.InvalidArgument, match=r'called all_reduce\(op="max"\)'):
        group.all_reduce(1, "max" if is_odd else "sum")
    with pytest.raises(ferry.InvalidArgument, match=r"called broadcast\(root=1\)"):
        group.broadcast(1, int(is_odd))
    assert group.all_reduce(1) == group.world_size


@check
def a_nan_of_any_rank_wins_a_min_or_max_of_any_size(group):
    for length in (10, LENGTHS[-1]):
        for dtype in REAL[-4:]:
            arrays = [np.full(length, -rank - 0.5, dtype) for rank in range(group.world_size)]
            for rank, array in enumerate(arrays):
                array[[rank, -1 - rank]] = np.nan, -np.nan
            arrays[0][[4, 5]] = np.inf, -np.inf
            for op in ("min", "max"):
                expected = reference([array.astype("float64") for array in arrays], op)
                result = group.all_reduce(arrays[group.rank], op)
                assert result.dtype == dtype
                np.testing.assert_array_equal(result.astype("float64"), expected)


@check
def a_call_with_bad_arguments_does_not_count(group):
    if group.rank == 1:
        with pytest.raises(ferry.InvalidArgument, match="op must be one of"):
            group.all_reduce(1, "median")
        with pytest.raises(ferry.InvalidArgument, match=r"value\[0\] is a str.*has no sum"):
            group.all_reduce(["text"])
        with pytest.raises(ferry.InvalidArgument, match=r"complex128\[1\], which has no max"):
            group.all_reduce(np.array([1j]), "max")
        for leaf, phrase in [
            (np.array(["a"]), r"str\[1\], which has no sum"),
            (np.ones(10**6, ml_dtypes.float8_e5m2), "has no sum; convert it to a wider float"),
            (2**70, "an int of over 64 bits, which has no sum"),
        ]:
            with pytest.raises(ferry.InvalidArgument, match=phrase):
                group.all_reduce(leaf)
        with pytest.raises(ferry.InvalidArgument, match="root must be below"):
            group.broadcast(1, group.world_size)
        with pytest.raises(TypeError, match=r"value\[0\]"):
            group.all_gather([object()])
    assert group.all_gather(group.rank) == list(range(group.world_size))


@check
def text_wide_ints_scalars_and_metadata_come_through(group):
    def value_of(rank):
        words = np.array(["a" * 3000 * rank, "é"], "T")
        return [words, 2**100 + rank, np.full(2, rank, ml_dtypes.float8_e5m2), np.int8(rank)]

    gathered = group.all_gather(value_of(group.rank))
    assert_same(gathered, [value_of(rank) for rank in range(group.world_size)])
    assert type(gathered[0][-1]) is np.int8
    for length in LENGTHS[0], LENGTHS[-1]:
        state_dict = collections.OrderedDict(w=np.ones(length), s=np.float32(1), a=np.ones(()))
        state_dict._metadata = {"": {"version": 3}}
        for result in group.all_reduce(state_dict, "mean"), group.broadcast(state_dict):
            assert_same(result, state_dict)
            assert list(map(type, result.values())) == [np.ndarray, np.float32, np.ndarray]
            assert result._metadata == {"": {"version": 3}}


@check
def results_are_in_the_library_and_on_the_device_of_the_input(group):
    import torch

    device = os.environ.get("SUITE_DEVICE", "cpu")
    for length in LENGTHS:
        half = torch.ones(length, dtype=torch.bfloat16, device=device)
        learnt = torch.ones(length, requires_grad=True, device=device)
        result = group.all_reduce([half, np.ones(2), learnt])
        torch.testing.assert_close(result[0], half * group.world_size)
        assert_same(result[1], np.full(2, float(group.world_size)))
        torch.testing.assert_close(result[2], learnt.detach() * group.world_size)
        assert (half == 1).all()
        torch.testing.assert_close(group.all_gather(half), [half] * group.world_size)
        torch.testing.assert_close(group.broadcast(half + group.rank, 1), half + 1)
    given = np.ones(2, "float32") if group.rank == 0 else None
    torch.testing.assert_close(group.broadcast(given, tensors="torch"), torch.ones(2))


def torch_makes_few_collectives(group):
    import torch
    import torch.distributed as dist

    def count(value):
        engine = group._engine
        with mock.patch.object(engine, "_run", wraps=engine._run) as run:
            group.all_reduce(value)
        return run.call_count

    assert count([np.ones(8, dtype) for dtype in REAL] + [1, 2.0]) == 1
    assert count([np.ones(20_000, dtype) for dtype in ["float32", "int64"] * 5]) == 3

    # The path of large tensors on a GPU, here on whatever device there is.
    device = os.environ.get("SUITE_DEVICE", "cpu")
    large = torch.full((200, 200), float(group.rank), device=device).T
    with mock.patch.object(group._engine, "direct_device", device):
        result = group.all_reduce({"large": large, "n": 1}, "mean")
    torch.testing.assert_close(result["large"], torch.full_like(large, (group.world_size - 1) / 2))
    assert (large == group.rank).all()

    last = group.world_size - 1
    part = dist.new_group([last])
    if group.rank == last:
        assert_same(ferry.Group.from_torch(part).broadcast(np.ones(9000)), np.ones(9000))
    else:
        with pytest.raises(ferry.InvalidArgument, match="not in that process group"):
            ferry.Group.from_torch(part)


def waits_end(group, make_group, folder):
    """Rank 0 comes only after the others have given up, by a timeout and then by Ctrl-C."""
    second = make_group()
    if group.rank == 0:
        eventually(lambda: len(list(folder.glob("gave-up*"))) == group.world_size - 1)
        # Ends what the others left behind, where the engine does that.
        for each in (group, second):
            with contextlib.suppress(ferry.DeadlineExceeded, ferry.Cancelled):
                each.barrier(timeout=BRIEF)
        return
    try:
        with pytest.raises(ferry.DeadlineExceeded):
            group.barrier(timeout=BRIEF)
        threading.Timer(BRIEF, os.kill, (os.getpid(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            second.barrier()
        if group._engine is not None:
            with pytest.raises(ferry.Unavailable, match="out of step"):
                group.barrier()
            with pytest.raises(ferry.Unavailable, match="out of step"):
                make_group()
    finally:
        (folder / f"gave-up{group.rank}").touch()


def main(kind, folder, *place):
    folder = Path(folder)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if kind == "embedded":
        rank, size = map(int, place)
        group = ferry.Group(f"file://{folder}/address", rank, size, timeout=2 * PATIENCE)
    else:
        if kind != "launched":
            import torch
            import torch.distributed as dist

            rank, size = map(int, place)
            if kind == "nccl":
                torch.cuda.set_device(rank)
            dist.init_process_group(kind, f"file://{folder}/store", rank=rank, world_size=size)
        group = ferry.Group.from_env(timeout=2 * PATIENCE)
    checks = dict(CHECKS)
    if "torch.distributed" in sys.modules:
        checks["engine"] = torch_makes_few_collectives
    make_group = (lambda: group) if kind == "embedded" else ferry.Group.from_env
    checks["waits_end"] = lambda group: waits_end(group, make_group, folder)
    report = {"group": repr(group)}
    for name, function in checks.items():
        try:
            function(group)
            report[name] = ""
        except BaseException:
            report[name] = traceback.format_exc()
    (folder / f"report{group.rank}").write_text(json.dumps(report))
    eventually(lambda: len(list(folder.glob("report*"))) == group.world_size)
    if kind in ("gloo", "nccl"):
        # As torch asks. Or else a thread of Gloo's may take the GIL during the exit, and abort.
        dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
