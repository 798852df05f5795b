"""Floats of 8 bits, which are carried bit for bit and never computed with."""

import math

import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import torch
from support import assert_same, results

import tensorferry as ferry
from tensorferry import Spec

NAMES = [name for name in dir(ml_dtypes) if name.startswith("float8_")]
BITS = np.arange(256, dtype=np.uint8).reshape(16, 16)
E4M3 = ml_dtypes.float8_e4m3fn


@pytest.mark.parametrize("name", NAMES)
def test_every_bit_pattern_survives_a_batch(local, name):
    _, client = local.serve(batch_size=2, max_wait=math.inf, signature=(Spec((16, 16), name),))
    sent = [BITS.view(name), BITS.view(name).T]
    assert_same(results([client.f.submit(each) for each in sent]), sent)


@pytest.mark.parametrize("name", [name for name in NAMES if hasattr(torch, name)])
def test_torch_weights_travel_in_calls_the_store_and_files(local, tmp_path, name):
    weights = torch.from_numpy(BITS).view(getattr(torch, name)).T
    _, client = local.serve(lambda x: (x, x.dtype.name))
    store = ferry.ModelStore()
    store.publish(weights)
    ferry.save(tmp_path / "weights", weights)
    echoed, seen = client.f(weights)
    assert seen == name
    for got in (
        echoed,
        store.latest(tensors="torch")[1],
        ferry.load(tmp_path / "weights", tensors="torch"),
    ):
        assert got.dtype == weights.dtype
        assert_same(got.view(torch.uint8).numpy(), BITS.T)


def test_jax_arrays_come_back_as_they_were(local):
    got = local.serve()[1].f(jnp.array([1.5, -2], jnp.float8_e5m2))
    assert (got.dtype, got.tolist()) == (jnp.float8_e5m2, [1.5, -2])


def test_a_dtype_that_torch_lacks_is_named(local):
    client = local.connect(local.serve()[0].address, tensors="torch")
    with pytest.raises(ferry.InvalidArgument, match="torch has no dtype float8_e3m4"):
        client.f(np.ones(1, ml_dtypes.float8_e3m4))


@pytest.mark.parametrize("name", [name for name in NAMES if name != "float8_e8m0fnu"])
def test_a_number_is_rounded_as_ml_dtypes_does_and_refused_beyond_the_range(local, name):
    with np.errstate(invalid="ignore"):
        exact = np.unique(BITS.view(name).astype(np.float64))
    exact = exact[np.isfinite(exact)]
    steps = np.diff(exact)
    numbers = np.concatenate([exact, *(exact[:-1] + steps * part for part in (0.25, 0.5, 0.75))])
    scalar = Spec((), name)
    _, client = local.serve(signature=([scalar] * len(numbers),))
    got = np.array(client.f(numbers.tolist()), name)
    assert got.astype(float).tolist() == numbers.astype(name).astype(float).tolist()
    _, client = local.serve(signature=(scalar,))
    assert math.isnan(client.f(math.nan))
    for outside in exact[-1] * 1.3, min(exact[0] * 1.3, -1):
        with pytest.raises(ferry.InvalidArgument, match=f"must be {name}"):
            client.f(float(outside))


def test_a_scale_is_a_positive_power_of_two(local):
    _, client = local.serve(signature=(Spec((), "float8_e8m0fnu"),))
    assert [float(client.f(x)) for x in (1, 2.0**-127, 2.0**127, 5)] == [1, 2.0**-127, 2.0**127, 4]
    for outside in 0, -1, math.inf:
        with pytest.raises(ferry.InvalidArgument, match="must be float8_e8m0fnu"):
            client.f(outside)


def test_replay_holds_them_and_rounds_no_int():
    replay = ferry.Replay(4)
    replay.add({"obs": BITS.view(E4M3), "reward": E4M3(1)})
    replay.add({"obs": BITS.view(E4M3), "reward": 16})
    with pytest.raises(ferry.InvalidArgument, match="17, which the buffer's float8_e4m3fn"):
        replay.add({"obs": BITS.view(E4M3), "reward": 17})
    assert_same(
        replay.take_new(2)[0],
        {"obs": np.stack([BITS, BITS]).view(E4M3), "reward": np.array([1, 16], E4M3)},
    )


def test_a_variable_holds_them_and_arithmetic_is_refused_by_name(session):
    weights = np.array([1, 2], E4M3)
    variable = ferry.Variable(weights)
    variable.assign(3)
    for attempt in (
        lambda: (variable.assign_add(weights), session.flush()),
        lambda: (variable.apply_gradient(weights, ferry.Sgd(1)), session.flush()),
        lambda: (session.put(weights) + 1).get(),
        lambda: session.put(np.ones(2)).astype(E4M3).get(),
        lambda: ferry.meters.Mean().update(weights),
    ):
        with pytest.raises(ferry.Error, match="float8_e4m3fn"):
            attempt()
    assert_same(variable.numpy(), np.array([3, 3], E4M3))
