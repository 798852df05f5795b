"""The drop-in for TorchBeast's nest."""

import collections

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import assert_same

from tensorferry.compat import nest

Step = collections.namedtuple("Step", "obs reward")

NESTS = st.recursive(
    st.none() | st.integers() | st.text(max_size=2),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.tuples(inner, inner)
        | st.dictionaries(st.text(max_size=2) | st.integers(), inner, max_size=3)
    ),
)


def test_flatten_goes_depth_first_in_the_order_of_sorted_keys():
    value = {"z": [1, (2, None)], "a": {"y": "text", "b": ()}, "m": 3}
    assert nest.flatten(value) == ["text", 3, 1, 2, None]


def test_flatten_serves_as_an_iterator_too():
    leaves = nest.flatten((1, [2, 3]))
    assert (next(leaves), list(leaves)) == (1, [2, 3])
    assert next(nest.flatten(()), "none") == "none"


@pytest.mark.parametrize("leaf", [None, "text", b"bytes", {1, 2}, np.zeros(3), range(2)])
def test_whatever_is_no_tuple_list_or_dict_is_a_leaf(leaf):
    [flattened] = nest.flatten(leaf)
    assert flattened is leaf
    assert nest.front([leaf]) is leaf
    assert nest.map(id, leaf) == id(leaf)


def test_map_makes_plain_tuples_and_sorted_plain_dicts():
    value = collections.OrderedDict(b=[1, Step(2, 3)], a=4)
    assert_same(nest.map(lambda x: -x, value), {"a": -4, "b": (-1, (-2, -3))})


def test_map_leaves_the_results_of_its_function_as_they_are():
    assert_same(nest.map(lambda x: [x, {"b": 0, "a": 0}], (1,)), ([1, {"b": 0, "a": 0}],))


def test_map_does_not_mistake_stop_iteration_for_its_end():
    with pytest.raises(StopIteration):
        nest.map(next, (iter("a"), iter("")))


def test_map_many_passes_a_list_and_pairs_dicts_by_key():
    nests = {"a": 1, "b": [2]}, {"b": (4,), "a": 3}, {"a": 5, "b": [6]}
    assert_same(nest.map_many(lambda x: x, *nests), {"a": [1, 3, 5], "b": ([2, 4, 6],)})


def test_map_many_needs_a_nest():
    with pytest.raises(ValueError, match="at least one nest"):
        nest.map_many(sum)


def test_map_many2_passes_two_arguments():
    assert_same(nest.map_many2(divmod, [7, {"k": 9}], (2, {"k": 5})), ((3, 1), {"k": (1, 4)}))


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        ((1, 2), (1,), "at nest: got 2 vs 1"),
        ({"a": 1}, {}, "got 1 vs 0"),
        ((0, {"a": 1}), (0, {"b": 1}), r"same keys at nest\[1\]: got \['a'\] vs \['b'\]"),
        ({"a": {}}, {"a": ()}, r"nests don't match at nest\['a'\]: got dict vs tuple"),
        ((0, 1), (0, [1]), "got int vs list"),
        ((0, [1]), (0, 1), "got list vs int"),
    ],
)
def test_unlike_nests_are_refused_before_any_call(first, second, message):
    seen = []
    with pytest.raises(ValueError, match=message):
        nest.map_many(seen.append, first, first, second)
    for function in (nest.map_many2, nest.for_each2):
        with pytest.raises(ValueError, match=message):
            function(lambda *pair: seen.append(pair), first, second)
    assert seen == []


def test_for_each_visits_the_leaves_themselves():
    arrays = {"b": np.zeros(1), "a": [np.zeros(1)]}
    assert nest.for_each(lambda x: x.fill(2), arrays) is None
    assert nest.for_each2(np.ndarray.__iadd__, arrays, {"a": (1,), "b": 5}) is None
    assert np.concatenate(nest.flatten(arrays)).tolist() == [3, 7]


@given(NESTS)
def test_pack_as_undoes_flatten(value):
    numbers = range(len(nest.flatten(value)))
    assert nest.flatten(nest.pack_as(value, numbers)) == list(numbers)
    assert_same(nest.pack_as(value, nest.flatten(value)), nest.map(lambda x: x, value))


def test_pack_as_counts_the_leaves():
    with pytest.raises(ValueError, match="Too few elements: 1 for a nest of 2"):
        nest.pack_as((0, [0]), [1])
    with pytest.raises(ValueError, match="2 leaves didn't exhaust sequence of 3"):
        nest.pack_as((0, [0]), [1, 2, 3])


def test_front_skips_empty_containers():
    assert nest.front({"b": 1, "a": ((), [2])}) == 2
    with pytest.raises(ValueError, match="no leaves"):
        nest.front(((), {}))
