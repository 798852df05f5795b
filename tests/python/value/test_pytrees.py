"""Classes on their way out, and `like`, which gives them back."""

import asyncio
import collections
import dataclasses
import enum
import functools
import types
from typing import Any, NamedTuple

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import tensordict
import torch
import torch.utils._pytree
from support import PATIENCE, assert_same

import tensorferry as ferry


class Color(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Mode(enum.IntFlag):
    READ = 1
    WRITE = 2


class Point(NamedTuple):
    x: Any
    y: Any


@dataclasses.dataclass(frozen=True, slots=True)
class Step:
    obs: Any
    color: Color = Color.RED
    at: Point = Point(0, 0.0)  # noqa: RUF009 (it is immutable)


@dataclasses.dataclass
class Pair:
    x: Any
    y: Any


@jax.tree_util.register_pytree_node_class
class JaxPair:
    def __init__(self, left, right, label):
        self.left, self.right, self.label = left, right, label

    def tree_flatten(self):
        return (self.left, self.right), self.label

    @classmethod
    def tree_unflatten(cls, label, children):
        return cls(*children, label)


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class TrainState:
    params: Any
    name: str = dataclasses.field(metadata={"static": True})
    tx: Any = dataclasses.field(metadata={"static": True})


class TorchBox:
    def __init__(self, item):
        self.item = item


torch.utils._pytree.register_pytree_node(
    TorchBox,
    lambda box: ([box.item], None),
    lambda items, _: TorchBox(*items),
    flatten_with_keys_fn=lambda box: ([(torch.utils._pytree.GetAttrKey("item"), box.item)], None),
)


@pytest.fixture(params=["call", "file", "store"])
def travel(request, tmp_path):
    """Sends a value one way or another, and gives what arrives, in NumPy."""

    def through_a_file(value):
        ferry.save(tmp_path / "value.ferry", value)
        return ferry.load(tmp_path / "value.ferry")

    def through_a_store(value):
        store = ferry.ModelStore()
        store.publish({"value": value})
        return store.latest(tensors="numpy")[1]["value"]

    if request.param == "call":
        rig = request.getfixturevalue("local")
        return rig.start(rig.server(), tensors="numpy").echo
    return through_a_file if request.param == "file" else through_a_store


@pytest.fixture
def echo(local):
    return local.start(local.server(), tensors="numpy").echo


def test_a_dataclass_is_a_dict_and_an_enum_its_value(travel):
    step = Step(np.arange(3), Color.BLUE, Point(1, 2.5))
    arrived = travel([step, Mode.READ | Mode.WRITE])
    assert_same(arrived, [{"obs": np.arange(3), "color": "blue", "at": (1, 2.5)}, 3])
    again, mode = ferry.like([Step(np.zeros(1)), Mode.READ], arrived)
    assert (type(again), again.color, type(again.at), again.at) == (
        Step,
        step.color,
        Point,
        step.at,
    )
    assert_same(again.obs, step.obs)
    assert mode is Mode.READ | Mode.WRITE


def test_an_adam_state_that_was_saved_goes_on_as_if_it_had_not_been(travel):
    params = {"w": jnp.arange(4.0), "b": jnp.ones((), jnp.bfloat16)}
    optimizer = optax.chain(optax.clip(1.0), optax.adam(optax.linear_schedule(0.1, 0.0, 10)))
    _, state = optimizer.update(params, optimizer.init(params))
    expected = optimizer.update(params, state)
    for template in (optimizer.init(params), jax.eval_shape(optimizer.init, params)):
        restored = ferry.like(template, travel(state))
        assert all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(restored))
        got = optimizer.update(params, restored)
        assert jax.tree.structure(got) == jax.tree.structure(expected)
        assert jax.tree.all(
            jax.tree.map(lambda a, b: a.dtype == b.dtype and (a == b).all(), got, expected)
        )


def test_the_info_of_a_vector_environment_travels(travel):
    options = {"autoreset_mode": gymnasium.vector.AutoresetMode.SAME_STEP}
    envs = gymnasium.make_vec("CartPole-v1", 3, vectorization_mode="sync", vector_kwargs=options)
    info = envs.reset(seed=0)[1]
    while "final_obs" not in info:
        info = envs.step(np.array([0, 0, envs.envs[2].unwrapped.state[3] > 0], int))[-1]
    assert {type(obs) for obs in info["final_obs"]} == {np.ndarray, type(None)}
    arrived = travel(info)
    assert_same(arrived["final_obs"], list(info["final_obs"]))
    template = info | {"final_obs": info["final_obs"][::-1]}
    again = ferry.like(template, arrived)["final_obs"]
    assert (again.dtype, again.shape) == (object, (3,))
    assert_same(list(again), list(info["final_obs"]))


def test_an_object_array_keeps_its_axes_apart_from_its_entries(echo):
    array = np.empty((2, 2), object)
    array[:] = [[Color.RED, None], [1, None]]
    array[1, 1] = [1, 2]
    assert echo(array) == [["red", None], [1, [1, 2]]]
    assert ferry.like(array, echo(array)).tolist() == array.tolist()
    assert echo(np.array(None, object)) is None
    assert echo(np.empty(0, object)) == []
    texts = np.array(["a", "bc"], object)
    assert ferry.like(texts, echo(texts)).tolist() == ["a", "bc"]
    with pytest.raises(ferry.InvalidArgument, match="value does not have the 2 axes"):
        ferry.like(array, [[1], [2, 3]])


def test_an_object_array_restores_classes_where_its_template_has_none(echo):
    template = np.array([Color.RED, None], object)
    for entries in ([None, Color.RED], [Color.RED] * 3):
        assert ferry.like(template, echo(np.array(entries, object))).tolist() == entries
    for text in ("a", b"a"):
        lone = np.array(text, object)
        assert type(ferry.like(lone, echo(lone)).item()) is type(text)


def test_what_cannot_be_sent_is_named_by_its_path_through_classes(echo):
    with pytest.raises(
        TypeError, match=r'args\[0\]\["obs"\]\[1\]: cannot send a value of type set'
    ):
        echo(Step(np.array([None, {1}], object)))
    for value in (Step, Color, collections.deque([1])):
        with pytest.raises(TypeError, match="cannot send a value of type"):
            echo(value)


def test_a_class_that_contains_itself_is_refused(echo):
    step, pair, array = Step([]), JaxPair(1, 2, ""), np.empty((), object)
    step.obs.append(step)
    pair.left = pair
    array[()] = array
    for value in (step, pair, array):
        with pytest.raises(ferry.InvalidArgument, match="contains itself"):
            echo(value)
    with pytest.raises(ferry.InvalidArgument, match="nested deeper"):
        ferry.like(step, step)


def test_numpy_integers_and_enums_are_keys(travel):
    counts = {np.int64(3): "a", "k": "b", np.uint8(200): "c", Color.RED: "d"}
    assert_same(travel(counts), {3: "a", "k": "b", 200: "c", "red": "d"})
    assert list(map(type, ferry.like(counts, travel(counts)))) == list(map(type, counts))


def test_keys_that_would_collide_or_are_no_integers_are_refused(echo):
    with pytest.raises(TypeError, match=r"args\[0\]: the keys .* would both be sent as 'red'"):
        echo({"red": 1, Color.RED: 2})
    for key in (np.float32(1), np.True_, np.timedelta64(1, "s"), True):
        with pytest.raises(TypeError, match="keys must be str or int"):
            echo({key: 1})


@pytest.mark.parametrize("impl", ["threefry2x32", "rbg"])
def test_a_jax_key_travels_as_its_data(travel, impl):
    keys = jax.random.split(jax.random.key(7, impl=impl), 3)
    assert_same(travel(keys), np.asarray(jax.random.key_data(keys)))
    make = functools.partial(jax.random.key, 0, impl=impl)
    for template in (make(), jax.eval_shape(make)):
        again = ferry.like(template, travel(keys))
        assert again.dtype == keys.dtype
        assert jax.random.uniform(again[2]) == jax.random.uniform(keys[2])
    with pytest.raises(ferry.InvalidArgument, match=r"value\[0\] is not the data of a key"):
        ferry.like([keys], [np.ones(3, np.uint32)])


def test_registered_pytrees_send_their_children_and_take_the_rest_from_the_template(travel):
    arrived = travel([JaxPair(jnp.ones(2), None, "sent"), TorchBox(torch.ones(2))])
    ones = np.ones(2, np.float32)
    assert_same(arrived, [(ones, None), {"item": ones}])
    pair, box = ferry.like([JaxPair(jnp.zeros(1), None, "own"), TorchBox(torch.zeros(1))], arrived)
    assert (type(pair), pair.label, pair.right, pair.left.tolist()) == (
        JaxPair,
        "own",
        None,
        [1, 1],
    )
    assert (type(box), type(box.item), box.item.tolist()) == (TorchBox, torch.Tensor, [1, 1])


def test_static_fields_travel_unless_they_hold_code(travel):
    arrived = travel(TrainState({"w": jnp.ones(1)}, "run 2", optax.sgd(0.1)))
    assert list(arrived) == ["params", "name"]
    template = TrainState({"w": jnp.zeros(1)}, "fresh", optax.sgd(0.1))
    state = ferry.like(template, arrived)
    assert (state.name, state.tx, state.params["w"].tolist()) == ("run 2", template.tx, [1])


def test_a_dataclass_derives_its_attributes_anew_and_keeps_its_fields(echo):
    @dataclasses.dataclass
    class Scaled:
        size: int
        count: int = dataclasses.field(init=False, default=0)

        def __post_init__(self):
            self.is_large = self.size > 5

    sent = Scaled(10)
    sent.count = 4
    assert vars(ferry.like(Scaled(1), echo(sent))) == {"size": 10, "is_large": True, "count": 4}


@pytest.mark.parametrize("make", [np.array, torch.tensor])
def test_a_dataclass_is_not_normalized_twice(echo, make):
    @dataclasses.dataclass
    class Frame:
        pixels: object

        def __post_init__(self):
            self.pixels /= 2

    class Summed(Frame):
        def __post_init__(self):
            super().__post_init__()
            self.total = self.pixels.sum()

    plain = echo(Frame(make([8.0])))
    assert ferry.like(Frame(make([0.0])), plain).pixels.tolist() == [4]
    with pytest.raises(ferry.InvalidArgument, match=r"change 'pixels' a second time .* 'total'"):
        ferry.like(Summed(make([0.0])), plain)
    assert plain["pixels"].tolist() == [4]


def test_an_attribute_is_not_derived_from_the_default_of_an_init_var(echo):
    @dataclasses.dataclass
    class Scaled:
        size: int
        factor: dataclasses.InitVar[int] = 1

        def __post_init__(self, factor):
            self.total = self.size * factor

    with pytest.raises(ferry.InvalidArgument, match="needs more than its fields to derive 'total'"):
        ferry.like(Scaled(1), echo(Scaled(2, 10)))


def test_a_dataclass_may_convert_its_fields_before_it_derives(echo):
    @dataclasses.dataclass
    class Track:
        points: object
        names: object
        color: Color

        def __post_init__(self):
            self.points = np.array(self.points)
            self.first = self.points[:1]

    sent = Track([1.0, np.nan], np.array(["a"]), Color.RED)
    again = ferry.like(Track([0.0], np.array([""]), Color.RED), echo(sent))
    assert (again.first.tolist(), again.names.tolist(), again.color) == ([1], ["a"], Color.RED)
    assert again.first.base is again.points


def make_tensordict(rows, note):
    nested = {"b": torch.arange(rows), "note": note}
    return tensordict.TensorDict({"a": torch.ones(rows, 2), "n": nested}, [rows], names=["env"])


def test_a_tensordict_gets_the_values_batch_size(travel):
    again = ferry.like(make_tensordict(1, ""), travel(make_tensordict(3, "text")))
    assert (type(again), again.batch_size, again.names) == (tensordict.TensorDict, (3,), ["env"])
    assert (again["n"].batch_size, again["n", "note"]) == ((3,), "text")
    assert again[2]["n", "b"] == 2
    with pytest.raises(ferry.InvalidArgument, match="value does not make a TensorDict"):
        ferry.like(again, {"a": np.ones((2, 2)), "n": {"b": np.ones(3), "note": ""}})


def test_the_texts_of_stacked_tensordicts_are_not_lost(echo):
    stacked = torch.stack([tensordict.TensorDict({"x": torch.ones(()), "s": s}) for s in "ab"])
    assert echo(stacked)["s"] == ["a", "b"]
    assert ferry.like(stacked, echo(stacked))[1]["s"] == "b"


def test_a_tensorclass_comes_back(echo):
    @tensordict.tensorclass
    class Sample:
        x: torch.Tensor
        name: str

    template = Sample(torch.zeros(1), "", batch_size=[1])
    again = ferry.like(template, echo(Sample(torch.arange(3), "n", batch_size=[3])))
    assert (type(again), again.batch_size, again.name, again[2].x) == (Sample, (3,), "n", 2)


def test_containers_get_their_classes_and_the_templates_order(echo):
    class Stack(list):
        pass

    class Couple(tuple):
        def __new__(cls, left, right):
            return super().__new__(cls, (left, right))

    def build(n):
        return [
            collections.OrderedDict(b=n, a=n),
            collections.defaultdict(list, a=n),
            collections.UserDict(a=n),
            types.MappingProxyType({"a": n}),
            Stack([n]),
            Couple(n, n),
            torch.Size([n]),
            torch.tensor([0, n]).max(0),
        ]

    template, arrived = build(0), echo(build(1))
    arrived[0] = {"a": 1, "b": 1}
    again = ferry.like(template, arrived)
    assert list(map(type, again)) == list(map(type, template))
    assert (again, template) == (build(1), build(0))
    assert again[1].default_factory is list


def test_a_state_dict_keeps_the_metadata_that_it_came_with():
    sent = collections.OrderedDict(w=np.ones(1))
    sent._metadata = {"": {"version": 3}}
    for template in (torch.nn.Linear(1, 1).state_dict(), {}):
        template.clear()
        template["w"] = torch.zeros(1)
        assert ferry.like(template, sent)._metadata == sent._metadata


def test_tensors_move_to_the_templates_library_and_keep_their_dtype_and_shape():
    value = np.arange(3, dtype=np.float64)
    templates = [torch.zeros(1), torch.nn.Parameter(torch.zeros(1)), jnp.zeros(1), np.zeros(1)]
    for source in (value, torch.from_numpy(value)):
        for template in templates:
            got = ferry.like(template, source)
            assert type(got) is type(template)
            assert (str(got.dtype).removeprefix("torch."), got.tolist()) == ("float64", [0, 1, 2])
    assert ferry.like(torch.zeros(1, device="meta"), value).is_cpu
    placed = jax.device_put(jnp.zeros(1), jax.devices()[0])
    assert ferry.like(placed, value).committed
    assert not ferry.like(jnp.zeros(1), value).committed
    scalars = ferry.like([0, np.float32(0), np.zeros(())], [np.int8(1), np.ones(()), np.int8(1)])
    assert list(map(type, scalars)) == [int, np.float64, np.ndarray]


def test_a_handler_gets_its_batch_as_a_dataclass(local):
    def handler(step):
        batch = ferry.like(Step(np.zeros(2)), step)
        return Step(batch.obs.sum(axis=1), batch.color, Point(batch.at.x + 1, batch.at.y))

    _, client = local.serve(handler, batch_size=4)
    result = client.f(Step(np.ones(2), Color.BLUE, Point(1, 2.0)))
    assert ferry.like(Step(0.0), result) == Step(2.0, Color.BLUE, Point(2, 2.0))


def test_refs_inside_a_class_are_fetched_and_a_tape_sees_them(local):
    _, client = local.serve()
    with ferry.Session() as session, session.as_default():
        ref = session.put(np.ones(2))
        assert_same(client.f(Step(ref))["obs"], np.ones(2))
        assert_same(asyncio.run(client.f.aio(Step(ref)))["obs"], np.ones(2))
        weights = torch.nn.Linear(1, 1).state_dict()
        assert asyncio.run(client.f.aio([weights, ref]))[0]._metadata == weights._metadata
        with ferry.GradientTape() as tape:
            tape.watch(ref)
            scaled = ref * client.f(Step(ref))["obs"]
        with pytest.raises(ferry.InvalidArgument, match="through the call of 'f'"):
            tape.gradient(scaled, ref)


def test_a_computation_may_give_and_take_a_dataclass():
    @ferry.computation({"x": ferry.Spec((2,), "float64"), "y": None})
    def double(pair):
        return Pair(pair["x"] * 2, None)

    twice = ferry.computation(ferry.Spec((2,), "float64"))(lambda x: double(Pair(x + x, None)))
    assert_same(twice(np.ones(2)).get(PATIENCE), {"x": np.full(2, 4.0), "y": None})


def test_a_group_reduces_a_class_in_its_tensors_library():
    with ferry.Group("127.0.0.1:0", 0, 1) as group:
        total = group.all_reduce({Color.RED: Pair(torch.ones(2), np.ones(2))})["red"]
        assert (type(total["x"]), type(total["y"])) == (torch.Tensor, np.ndarray)
        assert type(group.broadcast(Pair(torch.ones(2), None))["x"]) is torch.Tensor


@pytest.mark.parametrize(
    ("template", "value", "message"),
    [
        (Point(1, 2), (1,), "value has 1 items, but the template's Point has 2"),
        ({"a": [Step(1)]}, {"a": [{"obs": 1}]}, """value["a"][0] lacks the keys 'color', 'at'"""),
        ({"a": 1}, {"a": 1, "\x1b": 2}, r"value has the key '\x1b', which the template's dict"),
        ([Color.RED], ["green"], "value[0] is 'green', which is no Color"),
        (Color.RED, np.ones(2), "which is no Color"),
        (
            [np.ones(1)],
            [{"a": 1}],
            "value[0] is of type dict, but the template's is of type ndarray",
        ),
        ([torch.ones(1)], [None], "value[0] is None, but"),
        (torch.ones(1), np.array(["a"]), "value is text"),
        ({1: None}, {1: 5}, "value[1] is of type int, but the template's is None"),
        ("text", b"data", "value is of type bytes"),
        ([1], {"a": 1}, "value is of type dict"),
        (TorchBox(1), {"other": 1}, "lacks the key 'item' of the template's TorchBox"),
        (Step, {}, "must be an instance"),
    ],
)
def test_a_mismatch_names_its_path(template, value, message):
    with pytest.raises(ferry.InvalidArgument) as caught:
        ferry.like(template, value)
    assert message in str(caught.value)
