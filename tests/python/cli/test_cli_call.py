"""`ferry call`."""

import io
import json
import math
import signal
import threading

import ml_dtypes
import numpy as np
import pytest
from command import HOSTILE, ask, assert_inert, spawn
from support import PATIENCE, assert_same, method_stats

from tensorferry import Spec


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def received(rig, *words, signature=None, **options):
    """What a handler of one argument gets."""
    seen = []
    server, _ = rig.serve(lambda value: seen.append(value), signature=signature)
    assert ask("call", server, "f", *words, **options).json() is None
    return seen[0]


def returning(rig, result, *words):
    return ask("call", rig.serve(lambda: result)[0], "f", *words)


def saved(save, *args, **kwargs):
    save(file := io.BytesIO(), *args, **kwargs)
    return file.getvalue()


@pytest.mark.parametrize(
    ("spec", "word", "expected"),
    [
        (Spec(("n",), "str"), '["a", "é"]', np.array(["a", "é"], "T")),
        (
            Spec((2,), "bytes"),
            '["é", {"base64": "AAA="}]',
            np.array([b"\xc3\xa9", b"\0\0"], object),
        ),
        (Spec((2,), "bytes"), "words.npy", np.array([b"a", b"bc"], object)),
        (Spec((), "str"), "12", "12"),
        (Spec((), "bytes"), "[1]", b"[1]"),
        (Spec((2,), "float8_e4m3fn"), "[1.5, 2]", np.array([1.5, 2], ml_dtypes.float8_e4m3fn)),
    ],
)
def test_text_and_8_bit_floats_follow_the_signature(local, spec, word, expected):
    np.save("words.npy", np.array(["a", "bc"]))
    assert_same(received(local, word, signature=(spec,)), expected)


def test_text_8_bit_floats_and_wide_ints_are_printed_and_saved(local):
    arrays = [
        np.array([["a", "bé"]], "T"),
        np.array([b"\0a"], object),
        np.array([1.5], ml_dtypes.float8_e5m2),
    ]
    printed = returning(local, [*arrays, np.float32(0.1), 2**100]).json()
    assert printed == [[["a", "bé"]], [{"base64": "AGE="}], [1.5], 0.1, 2**100]
    assert returning(local, arrays, "-o", "out.npz").status == 0
    with np.load("out.npz") as archive:
        assert [each.tolist() for each in archive.values()] == [[["a", "bé"]], [b"\0a"], [1.5]]
    for lossy in np.array([b"a\0"], object), 2**100:
        outcome = returning(local, lossy, "-o", "out.npy")
        assert outcome.status == 1
        assert "needs .json" in outcome.errors


def test_call_takes_positions_keywords_and_flags_in_any_order(rig):
    server, _ = rig.serve(lambda a, b, *, c: [a, b, c])
    flags = [] if rig.shared_memory else ["--no-shared-memory"]
    if rig.link == "tls":
        flags += ["--tls-ca", rig.client_options["tls"].ca]
    outcome = ask("call", server, "f", "c=x", "--timeout", "30", "1", *flags, "b=-2")
    assert outcome.json() == [1, -2, "x"]


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (["2"], 2),
        (["-.5"], -0.5),
        (["--", "-1e3"], -1000.0),
        (["True"], True),
        (["null"], None),
        (["hello world"], "hello world"),
        (['"a=b.npy"'], "a=b.npy"),
        (["[1, 2]"], np.array([1, 2])),
        ([" [[1], [2.5]] "], np.float32([[1], [2.5]])),
        (['["NaN", 1]'], np.float32([math.nan, 1])),
        (["[true, false]"], np.array([True, False])),
        (["{'x': [1., .5], 'n': None}"], {"x": np.float32([1, 0.5]), "n": None}),
        (["[[1], [2, 3]]"], [np.array([1]), np.array([2, 3])]),
        (['[1, "a"]'], [1, "a"]),
        (["[]"], []),
        (['{"base64": "AAE="}'], b"\0\1"),
        (["[1, 2]", "--dtype", "Float64"], np.array([1.0, 2.0])),
        (["[1, 2]", "--lists"], [1, 2]),
    ],
)
def test_arguments_without_a_signature(local, words, expected):
    assert_same(received(local, *words), expected)


@pytest.mark.parametrize(
    ("spec", "word", "expected"),
    [
        (Spec((2,), "float16"), '[1, "-Infinity"]', np.float16([1, -math.inf])),
        (Spec((1,), "bfloat16"), "[1.5]", np.array([1.5], ml_dtypes.bfloat16)),
        (Spec((2,), "uint64"), f"[{2**64 - 1}, 1]", np.array([2**64 - 1, 1], np.uint64)),
        (Spec((2,), "int64"), f'["{2**53 + 1}", 2]', np.array([2**53 + 1, 2])),
        (Spec((), "int8"), "3.0", np.int8(3)),
        (Spec((2,), "bool"), "[0, 1]", np.array([False, True])),
        (Spec((None,), "int32"), "[]", np.int32([])),
        (Spec((2,), "complex64"), '[{"real": 1, "imag": 2}, 3]', np.complex64([1 + 2j, 3])),
        ({1: (Spec((), "uint8"), str)}, '{"1": [7, "a"]}', {1: (np.uint8(7), "a")}),
        (str, "123", "123"),
        (bytes, "[é", "[é".encode()),
    ],
)
def test_arguments_follow_the_signature(local, spec, word, expected):
    assert_same(received(local, word, signature=(spec,)), expected)


def test_keywords_find_their_specs(local):
    signature = (Spec((1,), "int8"), Spec((1,), "float64"))
    server, _ = local.serve(lambda x, y: f"{x.dtype} {y.dtype}", signature=signature)
    assert ask("call", server, "f", "y=[1]", "x=[2]").json() == "int8 float64"


@pytest.mark.parametrize(
    ("dtype", "word", "cause"),
    [
        ("uint8", "[256]", "256"),
        ("int32", "[1.5]", "1.5 does not fit"),
        ("int32", "[NaN]", "nan does not fit"),
        ("bool", "[2]", "2.0 does not fit"),
        ("float16", "[1e6]", "does not fit"),
        ("float32", '[{"real": 1, "imag": 2}]', "complex"),
        ("float32", "[[1], [2, 3]]", "differ in length"),
        ("float32", "[null]", "None is not a number"),
    ],
)
def test_number_that_would_change_is_refused(local, dtype, word, cause):
    server, _ = local.serve(signature=(Spec((None,), dtype),))
    error = ask("call", server, "f", word).error()
    assert f"args[0] cannot be {dtype}" in error
    assert cause in error


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("x.NPY", saved(np.save, np.int16([1, 2])), np.int16([1, 2])),
        ("x.npz", saved(np.savez, **{"a/b": [1], "c": "d"}), {"a": {"b": np.array([1])}, "c": "d"}),
        ("x.json", '\ufeff{"é":\r\n 1}\r\n'.encode(), {"é": 1}),
        ("x.json", '"é"'.encode("utf-16"), "é"),
    ],
    ids=["npy", "npz", "bom", "utf-16"],
)
def test_files_and_standard_input_agree(local, tmp_path, name, content, expected):
    (tmp_path / name).write_bytes(content)
    assert_same(received(local, name), expected)
    assert_same(received(local, "value=-", stdin=content), expected)


def test_files_follow_the_signature(local, tmp_path):
    np.save("x.npy", [0.1])
    assert_same(received(local, "x.npy", signature=(Spec((1,), "float32"),)), np.float32([0.1]))
    assert received(local, "@x.npy", signature=(bytes,)) == (tmp_path / "x.npy").read_bytes()


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("x.npy", saved(np.save, np.array([{}])), "allow_pickle=False"),
        ("x.npz", saved(np.savez, a=np.array([{}])), "allow_pickle=False"),
        ("x.npy", saved(np.save, np.ones(9))[:-1], "cannot read x.npy"),
        ("x.npz", saved(np.savez, a=[1])[:-9], "cannot read x.npz"),
        ("x.npz", saved(np.savez, **{"a": 1, "a/b": 2}), "collides"),
        ("x.npy", saved(np.save, np.array([1], "M8[s]")), "dtype datetime64"),
        ("x.npy", b"1 2 3", "not in NumPy's format"),
        ("x.json", b"[1,\n2", "line 2"),
        ("x.json", b"", "it is empty"),
        ("x.json", b"[" * 100_000, "too deeply"),
        ("x.json", b"1" * 80, "256 bits"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_file_is_named_and_nothing_is_called(local, tmp_path, name, content, cause):
    server, _ = local.serve()
    (tmp_path / name).write_bytes(content)
    assert cause in ask("call", server, "f", name).error()
    assert method_stats(server, "f")["calls"] == 0


@pytest.mark.parametrize(
    ("words", "status", "cause"),
    [
        (["f"], 2, "f takes 1 ARG (float32[2]), but got 0"),
        (["f", "[1, 2"], 2, "is not JSON"),
        (["f", "a=1", "a=2"], 2, "twice"),
        (["f", "-", "-"], 2, "only one"),
        (["f", "absent.npy"], 1, "absent.npy: No such file"),
        (["f", "[1, 2, 3]"], 1, "args[0]"),
        (["eco", "1"], 1, "echo"),
    ],
)
def test_mistakes_are_named(local, words, status, cause):
    server, _ = local.serve(signature=(Spec((2,), "float32"),))
    assert cause in ask("call", server, *words).error(status)


def test_timeout_ends_the_call(local):
    server, _ = local.serve(local.gate())
    assert "deadline" in ask("call", server, "f", "1", "--timeout", "10ms").error()


def test_handlers_error_is_one_line_of_text(local):
    def refuse():
        raise ValueError(f"{HOSTILE}\nmore")

    server, _ = local.serve(refuse)
    assert_inert(error := ask("call", server, "f").error())
    assert error.startswith("ferry: the handler raised ValueError: ")
    assert_inert(errors := ask("call", server, "f", "--traceback").errors)
    assert "in refuse" in errors


def test_every_result_is_strict_json(local):
    result = {
        "floats": (np.float32([0.1, math.nan]), -math.inf, np.float16(65504)),
        "bfloat16": np.array([[1.5, math.inf]], ml_dtypes.bfloat16),
        "complex": np.complex64([0.1 + 2j, complex(0, math.nan)]),
        7: [b"\0\1", None, np.uint64(2**64 - 1), np.zeros((2, 0)), np.True_, HOSTILE],
    }
    outcome = returning(local, result)
    assert outcome.output.strip().isprintable()
    assert outcome.json() == {
        "floats": [[0.1, "NaN"], "-Infinity", 65504],
        "bfloat16": [[1.5, "Infinity"]],
        "complex": [{"real": 0.1, "imag": 2}, {"real": 0, "imag": "NaN"}],
        "7": [{"base64": "AAE="}, None, 2**64 - 1, [[], []], True, HOSTILE],
    }


def test_spec_in_a_result_is_printed_as_a_signature(local):
    assert returning(local, {"x": Spec((None, 2), "int8")}).json() == {"x": "int8[?, 2]"}


def test_results_are_saved_by_suffix(local, tmp_path):
    tensor = np.array([1.5], ml_dtypes.bfloat16)
    assert returning(local, tensor, "-o", "y.npy") == (0, "", "")
    assert_same(np.load("y.npy"), np.float32([1.5]))
    assert returning(local, tensor, "-o", "y.JSON").status == 0
    assert (tmp_path / "y.JSON").read_text() == "[1.5]\n"
    assert returning(local, {"file": [np.int8(1), b"a"]}, "-o", "y.npz").status == 0
    with np.load("y.npz") as archive:
        assert_same(dict(archive), {"file/0": np.int8(1), "file/1": np.uint8([97])})


@pytest.mark.parametrize(
    ("name", "status", "cause"),
    [("absent/y.npy", 1, "No such file"), ("d.npy", 1, "directory"), ("y.txt", 2, ".npz")],
)
def test_bad_output_path_is_found_before_the_call(local, tmp_path, name, status, cause):
    (tmp_path / "d.npy").mkdir()
    server, _ = local.serve()
    assert cause in ask("call", server, "f", "1", "-o", name).error(status)
    assert method_stats(server, "f")["calls"] == 0


@pytest.mark.parametrize(
    ("name", "result"),
    [("y.npy", {"a": 1}), ("y.npz", [None]), ("y.npz", {"../a": 1}), ("y.npz", {"0": 1, "": 2})],
)
def test_result_that_cannot_be_saved_is_printed(local, tmp_path, name, result):
    outcome = returning(local, result, "-o", name)
    assert outcome.json(status=1) == result
    assert f"cannot go to {name}" in outcome.error()
    assert not (tmp_path / name).exists()


def test_failed_call_leaves_the_output_as_it_was(local, tmp_path):
    (tmp_path / "old.json").write_text("1")
    server, _ = local.serve()
    for name in ("old.json", "new.json"):
        assert "TypeError" in ask("call", server, "f", "-o", name).error()
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"old.json": "1"}


def test_negative_number_with_an_exponent_is_no_flag(local):
    gate = local.gate()
    gate.open()
    server, _ = local.serve(gate)
    ask("call", server, "f", "-2.5e-3")
    assert gate.seen == [-2.5e-3]


def count(n, fails=False):
    yield from ({"index": index} for index in range(n))
    if fails:
        raise ValueError("halfway")


def test_stream_is_printed_as_it_comes_and_ctrl_c_ends_it(local):
    was_read, was_closed = threading.Event(), threading.Event()

    def produce():
        try:
            yield HOSTILE
            assert was_read.wait(PATIENCE)
            while not was_closed.wait(0.01):
                yield 2
        finally:
            was_closed.set()

    server, _ = local.serve(produce)
    with spawn("call", server.address, "f") as child:
        line = child.read_line()
        assert line.isascii() and line.isprintable()
        assert json.loads(line) == HOSTILE
        was_read.set()
        assert child.read_line() == "2"
        child.process.send_signal(signal.SIGINT)
        assert child.process.wait(PATIENCE) == 130
        assert was_closed.wait(PATIENCE)


def test_stream_is_saved_as_a_list(local, tmp_path):
    server, _ = local.serve(count)
    assert tuple(ask("call", server, "f", "2", "-o", "items.json")) == (0, "", "")
    assert json.loads((tmp_path / "items.json").read_text()) == [{"index": 0}, {"index": 1}]
    assert tuple(ask("call", server, "f", "0")) == (0, "", "")


@pytest.mark.parametrize("words", [(), ("-o", "items.json")])
def test_cut_stream_prints_its_items_and_fails(local, tmp_path, words):
    status, output, errors = ask("call", local.serve(count)[0], "f", "2", "fails=true", *words)
    assert (status, output) == (1, '{"index": 0}\n{"index": 1}\n')
    assert "halfway" in errors
    assert not (tmp_path / "items.json").exists()


def test_method_with_state_says_how_to_call_it(local):
    server, _ = local.serve(lambda x, state: (x, state), state=0)
    status, _, errors = ask("call", server, "f", "1")
    assert status == 1
    assert 'client["f"].open()' in errors
