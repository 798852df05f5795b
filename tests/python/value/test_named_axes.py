"""Axes of a Spec that have names."""

import numpy as np
import pytest
from support import assert_same

import tensorferry as ferry
from tensorferry import Spec
from tensorferry._cli.signatures import format_signature, parse_signature

TOKENS = Spec(("tokens",), "int64")
SIGNATURE = (
    TOKENS,
    {"mask": Spec(("tokens", "tokens"), "bool"), "other": Spec(("steps", None), "int8")},
)


def extras(rows, columns):
    return {"other": np.zeros((7, 1), np.int8), "mask": np.ones((rows, columns), bool)}


def test_a_name_is_part_of_the_spec():
    spec = Spec(("tokens", None, 384, "past + 1"), "float32")
    assert repr(spec) == "Spec(('tokens', None, 384, 'past + 1'), 'float32')"
    assert str(spec) == "float32[tokens, ?, 384, 'past + 1']"
    assert Spec(["tokens"], "int64") == TOKENS != Spec((None,), "int64") == Spec(("?",), "int64")


@pytest.mark.parametrize("name", ["", "a\0", "\ud800"], ids=ascii)
def test_an_impossible_name_is_refused(name):
    with pytest.raises(ferry.InvalidArgument, match="cannot have the name"):
        Spec((name,), "int8")


def test_clients_learn_the_names(rig):
    returns = Spec(("tokens", 3, "größe"), "str")
    listed = rig.serve(lambda ids, extra: None, signature=SIGNATURE, returns=returns)[1].methods()[
        "f"
    ]
    assert (listed["signature"], listed["returns"]) == (SIGNATURE, returns)


@pytest.mark.parametrize("options", [{}, {"batch_size": 2}], ids=["alone", "batched"])
def test_axes_of_one_name_have_one_length_in_a_call(local, options):
    _, client = local.serve(lambda ids, extra: ids, signature=SIGNATURE, **options)
    for length in 3, 0, 5:
        assert_same(client.f(np.arange(length), extras(length, length)), np.arange(length))
    for shape in (2, 2), (3, 2):
        with pytest.raises(ferry.InvalidArgument) as caught:
            client.f(np.arange(3), extras(*shape))
        assert str(caught.value) == (
            'args[1]["mask"] has the length 2 on its axis "tokens", but an earlier axis of that '
            "name has 3"
        )
    with pytest.raises(ferry.InvalidArgument, match=r"must be int64\[tokens\], not int64\[\]"):
        client.f(np.int64(1), extras(1, 1))


def test_any_number_of_names_is_checked(local):
    _, client = local.serve(signature=([Spec((f"n{index % 20}",), "str") for index in range(40)],))
    lists = [["a"] * (index % 20) for index in range(40)]
    assert [each.tolist() for each in client.f(lists)] == lists
    with pytest.raises(ferry.InvalidArgument, match=r'args\[0\]\[39\] .* "n19"'):
        client.f([*lists[:-1], []])


def test_a_traced_function_sees_a_named_axis_as_one_of_any_length(session):
    @ferry.computation(Spec(("rows", 2), "float32"))
    def double(x):
        assert x.shape == (None, 2)
        return x * 2

    @ferry.computation(Spec(("batch", 2), "float32"))
    def quadruple(x):
        return double(double(x))

    assert_same(quadruple(np.ones((3, 2), np.float32)).get(), np.full((3, 2), 4, np.float32))


def test_the_command_reads_and_writes_names():
    text = "int64[tokens], {a: str[n, ?, 'past + 1'], b: bytes[], c: bytes}, float8_e4m3fn[2]"
    signature = parse_signature(text)
    assert signature == (
        TOKENS,
        {"a": Spec(("n", None, "past + 1"), "str"), "b": Spec((), "bytes"), "c": bytes},
        Spec((2,), "float8_e4m3fn"),
    )
    assert format_signature(signature) == text
