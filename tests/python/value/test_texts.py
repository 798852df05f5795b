"""Arrays of strings and of bytes: in calls, batches, signatures and services."""

import math
import tracemalloc

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import assert_same, method_stats, results

import tensorferry as ferry
from tensorferry import Spec

WORDS = np.array([["", "naïve ☃ 🚢", "a\0b"], ["two words", "ends\0", "x" * 5000]], "T")
BLOBS = np.array([[b"", b"\xff\0", b"\0"], [b"a", bytes(70_000), b"b"]], object)


def strings(entries):
    return np.array(entries, "T")


def blobs(entries):
    return np.array(entries, object)


@pytest.mark.parametrize(
    ("sent", "expected"),
    [
        (WORDS, WORDS),
        (BLOBS, BLOBS),
        (WORDS.astype(object), WORDS),
        (WORDS.T[::-1], WORDS.T[::-1]),
        (BLOBS.T[::-1], BLOBS.T[::-1]),
        (np.array(["a", "é\0c"]), strings(["a", "é\0c"])),
        (np.array(["a", "bé"], ">U3"), strings(["a", "bé"])),
        (np.array([b"a", b"\xff\0c"]), blobs([b"a", b"\xff\0c"])),
        (np.broadcast_to(blobs([b"a"]), (2, 2)), blobs([[b"a", b"a"]] * 2)),
        (np.array("one"), strings("one")),
        (np.array(b"one"), blobs(b"one")),
        (np.zeros((0, 2), str), np.zeros((0, 2), "T")),
        (np.zeros((2, 0), "S4"), np.zeros((2, 0), "S1")),
    ],
    ids=lambda array: f"{array.dtype.kind}{array.shape}",
)
def test_each_kind_of_array_arrives_with_its_entries(echo_client, sent, expected):
    assert_same(echo_client.echo(sent), expected)


@given(st.lists(st.text(), min_size=1), st.lists(st.binary(), min_size=1))
def test_any_entries_survive(echo_client, texts, binaries):
    got = echo_client.echo((blobs(texts), blobs(binaries)))
    assert [each.tolist() for each in got] == [texts, binaries]


def test_one_long_entry_does_not_make_the_others_long(local):
    _, client = local.serve()
    sent = strings(["x" * 100_000, *["a"] * 10_000])
    tracemalloc.start()
    try:
        got = client.f(sent)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert got.tolist() == sent.tolist()
    assert peak_bytes < 4 << 20


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (np.array(["a", "\ud800"]), "entry 1 has a lone surrogate"),
        (np.array(["a", None], np.dtypes.StringDType(na_object=None)), "entry 1 is missing"),
    ],
)
def test_an_entry_that_is_no_text_is_named(local, array, message):
    with pytest.raises(TypeError, match=rf"args\[0\]\[0\]: .*{message}"):
        local.serve()[1].f([array])


@pytest.mark.parametrize(
    ("entry", "count"), [("a", 2**40), ("a" * 2**20, 2**12)], ids=["many", "long"]
)
def test_a_view_of_more_than_a_message_holds_is_refused_before_it_is_copied(local, entry, count):
    server, _ = local.serve()
    client = local.connect(server.address, max_message_bytes=4 << 20)
    with pytest.raises(ferry.ResourceExhausted, match="max_message_bytes"):
        client.f(np.broadcast_to(blobs([entry]), count))


def test_text_does_not_choose_the_library_and_stays_in_numpy(local):
    _, client = local.serve(tensors="torch")
    words, numbers = client.f((WORDS, torch.ones(2)))
    assert_same(words, WORDS)
    assert isinstance(numbers, torch.Tensor)


def test_entries_of_different_lengths_share_a_stacked_batch(local):
    server, client = local.serve(batch_size=2, max_wait=math.inf)
    sent = [{"words": WORDS[row], "blobs": BLOBS[row]} for row in range(2)]
    assert_same(results([client.f.submit(each) for each in sent]), sent)
    assert method_stats(server, "f")["batches"] == 1


def test_rows_of_text_are_joined_split_and_cut(local):
    server, client = local.serve(np.strings.upper, 3, collate="concat", max_wait=math.inf)
    sent = [np.array(["a"]), strings(["bb", "", "cccc", "é", "f"])]
    got = results([client.f.submit(each) for each in sent])
    assert [each.tolist() for each in got] == [["A"], ["BB", "", "CCCC", "É", "F"]]
    assert method_stats(server, "f")["batches"] == 2


@pytest.mark.parametrize(("dtype", "sent"), [("str", ["a", "bc\0"]), ("bytes", [b"a", b"bc\0"])])
@pytest.mark.parametrize("declares", ["nothing", "spec", "type"])
def test_a_scalar_spec_stacks_single_strings_and_each_gets_its_own_back(
    local, dtype, sent, declares
):
    seen = []
    returns = {"nothing": None, "spec": Spec((), dtype), "type": type(sent[0])}[declares]
    _, client = local.serve(
        lambda batch: seen.append(batch) or batch,
        2,
        max_wait=math.inf,
        signature=(Spec((), dtype),),
        returns=returns,
    )
    assert_same(results([client.f.submit(each) for each in sent]), sent)
    assert [batch.tolist() for batch in seen] == [sent]


@pytest.mark.parametrize("options", [{}, {"batch_size": 4, "collate": "concat"}])
def test_lists_of_text_fit_a_spec(local, options):
    signature = (Spec((None, 2), "str"), Spec((None,), "bytes"), Spec((), "int8"))
    _, client = local.serve(lambda x, y, _: (x, y), signature=signature, **options)
    assert_same(client.f([["a", "bc"]], ["é"], 1), (strings([["a", "bc"]]), blobs(["é".encode()])))
    for bad in ([["a"]], [["a", b"b"]], [["a", 1]], [["a", "\ud800"]], "ab", blobs([[b"a", b"b"]])):
        with pytest.raises(ferry.InvalidArgument, match=r"args\[0\] must be str\[\?, 2\], not"):
            client.f(bad, [b""], 1)


@pytest.mark.parametrize("dtype", ["str", str, np.str_, "U7", np.dtypes.StringDType()])
def test_every_dtype_of_strings_is_the_same_spec(dtype):
    assert repr(Spec((None,), dtype)) == "Spec((None,), 'str')"
    assert Spec(2, "S3") == Spec(2, bytes) != Spec(2, dtype)


def test_the_store_holds_text():
    store = ferry.ModelStore()
    store.publish({"vocabulary": WORDS, "merges": BLOBS})
    assert_same(store.latest()[1], {"vocabulary": WORDS, "merges": BLOBS})


def test_an_executor_holds_selects_and_queues_text(session):
    words = session.put(WORDS)
    assert words.describe() == Spec((2, 3), "str")
    assert_same(words[1].get(), WORDS[1])
    assert words[0][1].get() == WORDS[0, 1]
    queue = ferry.FifoQueue(2)
    queue.enqueue_many(BLOBS)
    assert_same([queue.dequeue() for _ in BLOBS], list(BLOBS))


def test_what_needs_numbers_refuses_text_by_name():
    words = strings(["a", "b"])
    replay, numbers = ferry.Replay(4), ferry.Replay(4)
    numbers.add(np.zeros(2))
    with ferry.Session() as session:
        variable = ferry.Variable(np.zeros(2))
        for attempt in (
            lambda: replay.add({"prompt": words}),
            lambda: replay.add_batch({"prompt": words}),
            lambda: numbers.add(words),
            lambda: numbers.add_batch(np.zeros((2, 2)), words),
            lambda: ferry.meters.Mean().update(words),
            lambda: ferry.Variable(session.put(words)).numpy(),
            lambda: (variable.assign(words), session.flush()),
        ):
            with pytest.raises(ferry.InvalidArgument, match=r"str\[2\]"):
                attempt()
        with pytest.raises(ferry.Error, match="no kernel for str"):
            ferry.ops.reshape(session.put(words), (2, 1)).get()
    assert len(replay) == 0
