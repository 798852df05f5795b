"""NumPy's scalars, ints beyond 64 bits, and the metadata of a state_dict."""

import collections
import math

import gymnasium
import jax
import ml_dtypes
import numpy as np
import pytest
import torch
from support import assert_same, results
from torch.ao.quantization import MinMaxObserver

import tensorferry as ferry
from tensorferry import Spec

TYPES = [
    *(np.dtype(code).type for code in "?bhilBHILefdFD"),
    ml_dtypes.bfloat16,
    ml_dtypes.float8_e5m2,
]
WIDE = [2**63, -(2**63) - 1, 2**64 - 1, 2**128 + 5, 2**256 - 1, 1 - 2**256]


@pytest.fixture(params=["call", "store", "remote store", "file", "executor"])
def carry(request, local, tmp_path):
    """Takes a value there and back, with tensors in the library that is named."""

    def call(value, tensors):
        return local.connect(local.serve()[0].address, tensors=tensors).echo(value)

    def store(value, tensors):
        store = ferry.ModelStore()
        store.publish(value)
        if request.param == "remote store":
            server = local.server()
            server.mount("weights", store)
            store = ferry.ModelStore.connect(local.start(server), "weights")
        return store.latest(tensors=tensors)[1]

    def file(value, tensors):
        ferry.save(tmp_path / "value", value)
        return ferry.load(tmp_path / "value", tensors=tensors)

    def executor(value, tensors):
        with ferry.Session(tensors=tensors) as session:
            return session.put(value).get()

    ways = {"call": call, "file": file, "executor": executor}
    return ways.get(request.param, store)


def test_a_scalar_stays_one_and_so_does_an_array_of_no_axes(carry):
    sent = [each for kind in TYPES for each in (kind(1), np.ones((), kind))]
    got = carry(sent, "numpy")
    assert_same(got, sent)
    assert list(map(type, got)) == list(map(type, sent))


def test_torch_and_jax_get_tensors_for_scalars(local):
    server, _ = local.serve(lambda: np.float32(2))
    assert torch.equal(local.connect(server.address, tensors="torch").f(), torch.tensor(2.0))
    assert isinstance(local.connect(server.address, tensors="jax").f(), jax.Array)
    assert local.serve(lambda x: type(x).__name__, tensors="torch")[1].f(np.int8(1)) == "Tensor"


def test_only_a_row_of_one_axis_is_a_scalar(local):
    _, client = local.serve(lambda x: (x.sum(1), x), 2, max_wait=math.inf)
    rows = results([client.f.submit(np.float32([number])) for number in range(2)])
    assert [tuple(map(type, row)) for row in rows] == [(np.float32, np.ndarray)] * 2
    _, client = local.serve(lambda x: x.sum(1), 2, collate="concat")
    assert_same(client.f(np.ones((1, 2))), np.array([2.0]))


@pytest.mark.parametrize("tensors", ["numpy", "torch"])
def test_a_served_policy_plays_frozen_lake(local, tensors):
    table = np.eye(4)[[2, 2, 1, 0, 1, 0, 1, 0, 2, 1, 1, 0, 0, 2, 2, 0]]
    table = torch.from_numpy(table) if tensors == "torch" else table
    _, client = local.serve(lambda obs: table[obs].argmax(1), 8, tensors=tensors)
    env = gymnasium.make("FrozenLake-v1", is_slippery=False)
    obs, _ = env.reset(seed=0)
    for _ in range(6):
        obs, reward, *_ = env.step(client.f(obs))
    assert (obs, reward) == (15, 1)


def test_a_variable_reads_as_an_array_whatever_it_was_given(session):
    variable = ferry.Variable(session.put(np.float32(1)))
    assert type(variable.numpy()) is np.ndarray
    variable.assign(np.float32(2))
    assert type(variable.numpy()) is np.ndarray
    assert variable.numpy() == 2


def test_wide_ints_survive(carry):
    assert_same(carry(WIDE, "numpy"), WIDE)


@pytest.mark.parametrize("kind", [np.random.PCG64, np.random.Philox, np.random.MT19937])
def test_a_random_generator_goes_on_from_its_state(carry, kind):
    first, second = np.random.Generator(kind(7)), np.random.Generator(kind())
    second.bit_generator.state = carry(first.bit_generator.state, "numpy")
    assert_same(second.random(4), first.random(4))


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ([2**256], r"\[0\]: .*256 bits"),
        ([-(2**256)], r"\[0\]: .*256 bits"),
        ({2**63: 0}, ": a key .*64 bits"),
    ],
)
def test_an_int_that_is_too_wide_is_a_type_error(local, value, message):
    with pytest.raises(TypeError, match=rf"args\[0\]{message}"):
        local.serve()[1].f(value)


def test_a_wide_int_fits_the_specs_that_hold_it(local):
    _, client = local.serve(lambda *args: args, signature=(Spec((), "uint64"), Spec((), "float64")))
    # The last is just above half way between two floats.
    for number in (*WIDE, 2**200 + 2**147 + 1):
        assert_same(client.f(2**64 - 1, number), (np.uint64(2**64 - 1), np.float64(number)))
    for number in (2**64, -(2**63) - 1):
        with pytest.raises(ferry.InvalidArgument, match=r"uint64\[\], not an int of over 64 bits"):
            client.f(number, 0)


def test_what_stacks_numbers_refuses_a_wide_int(local):
    for attempt in (
        ferry.Replay(2).add,
        local.serve(batch_size=2)[1].f,
        ferry.meters.Mean().update,
    ):
        with pytest.raises(ferry.InvalidArgument, match=r"an int of .* 64 bits"):
            attempt(2**70)


def test_an_observer_keeps_its_eps(carry):
    source = torch.nn.Sequential(MinMaxObserver(eps=2**-12))
    target = torch.nn.Sequential(MinMaxObserver())
    arrived = carry(source.state_dict(), "torch")
    assert list(arrived) == list(source.state_dict())
    assert arrived._metadata == source.state_dict()._metadata
    target.load_state_dict(arrived)
    assert target[0].eps.item() == 2**-12


def with_metadata(metadata, **items):
    state_dict = collections.OrderedDict(items)
    state_dict._metadata = metadata
    return state_dict


def test_metadata_is_no_item_and_is_copied_when_it_is_sent(local):
    signature = ({"scale": Spec((), "float32")},)
    _, client = local.serve(signature=signature)
    metadata = {"table": np.arange(100_000)}
    future = client.f.submit(with_metadata(metadata, scale=2))
    metadata["table"][:] = 0
    assert future.result() == {"scale": 2}
    assert_same(future.result()._metadata, {"table": np.arange(100_000)})


def test_metadata_that_cannot_be_sent_is_named(local):
    _, client = local.serve()
    with pytest.raises(TypeError, match=r'args\[0\]\._metadata\["hook"\]: cannot send'):
        client.f(with_metadata({"hook": object()}))
    looped = with_metadata({})
    looped._metadata["self"] = looped
    with pytest.raises(ferry.InvalidArgument, match="contains itself"):
        client.f(looped)


def test_an_argument_that_is_not_batched_keeps_its_metadata_and_its_kind(local):
    def describe(x, weights):
        return [(getattr(weights, "_metadata", None), type(weights["w"]).__name__)] * len(x)

    _, client = local.serve(describe, batch_size=8, max_wait=0.05, in_axes={"weights": None})
    sent = [with_metadata({"version": number}, w=np.float32(1)) for number in (1, 2, 2)]
    sent += [{"w": np.float32(1)}, {"w": np.ones((), np.float32)}]
    assert results([client.f.submit(0, each) for each in sent]) == [
        *(({"version": number}, "float32") for number in (1, 2, 2)),
        (None, "float32"),
        (None, "ndarray"),
    ]


def test_nobody_gets_the_metadata_of_a_batch_mate(local):
    _, client = local.serve(batch_size=2, max_wait=math.inf)
    sent = [with_metadata({"owner": number}, x=np.ones(2)) for number in range(2)]
    for number, got in enumerate(results([client.f.submit(each) for each in sent])):
        assert getattr(got, "_metadata", {"owner": number}) == {"owner": number}
    replay = ferry.Replay(2)
    for each in sent:
        replay.add(each)
    assert type(replay.sample(2)[0]) is dict
