"""`--config` and the flags of batching, which `ferryd` and `ferry serve` read alike."""

import json
import re
from pathlib import Path

import numpy as np
import onnx.parser
import pytest
from support import ROOT, assert_same, results

import tensorferry as ferry
from cli.test_ferryd import PROGRAMS, both, count, run_to_end, serving

MODELS = {
    "double": '(float[n, t] x) => (float[n, t] y, float[n] "473") { y = Add(x, x)\n'
    ' a = Constant <value_ints = [1]> ()\n "473" = ReduceSum <keepdims = 0> (x, a) }',
    "best": "(float[n, t] x) => (float[n] y) { a = Constant <value_ints = [1]> ()\n"
    " y = ReduceMax <keepdims = 0> (x, a) }",
    "scale": "(float[1, n, 2] h, float[1] gain) => (float[1, n, 2] y) { y = Mul(h, gain) }",
    "total": "(float[n] x, float[n] h) => (float[n] y, float[n] next) { y = Add(x, h)\n"
    " next = Identity(y) }",
}
ROWS = [np.arange(1, length + 1, dtype=np.float32) for length in (7, 8, 7, 8)]


@pytest.fixture(autouse=True)
def models(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("FERRY_ONNXRUNTIME", raising=False)
    Path("lr=0.1").mkdir()
    for name, text in MODELS.items():
        model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 18]> g {text}')
        onnx.save(model, f"{name}.onnx")
        onnx.save(model, f"lr=0.1/other-{name}.onnx")


def write(entries, path="config.json"):
    Path(path).write_text(entries if isinstance(entries, str) else json.dumps(entries))
    return path


@both
@pytest.mark.parametrize("pad", ["-inf", " x = -inf, ", '{"x": -1e30}'])
def test_pad_flag_joins_calls_of_different_lengths(program, pad):
    flags = ("-b", "4", "--max-wait", "inf", f"--pad={pad}", "--buckets", "8, 16,")
    with serving("best.onnx", *flags, program=program) as (_, client):
        assert results([client.best.submit(-row) for row in ROWS]) == [-1] * 4
        assert count(client, "best", "batches") == 1


@both
@pytest.mark.parametrize(
    "flags",
    [
        ("total.onnx", "-b", "4", "--state", " h = next,", "--max-sequences", "1"),
        ("--config", "config.json"),
    ],
)
def test_state_flag_feeds_an_output_back(program, flags):
    options = {"batch_size": 4, "state": {"h": "next"}, "max_sequences": 1}
    write({"total": {"target": "total.onnx", **options}})
    with serving(*flags, program=program) as (_, client), client.total.open() as total:
        assert [total(2.0), total(3.0)] == [2, 5]
        with pytest.raises(ferry.ResourceExhausted, match="--max-sequences"):
            client.total.open()(1.0)


@both
@pytest.mark.parametrize(
    ("state", "message"), [("h", "INPUT=OUTPUT"), ("c=next", '"c"'), ("h=last", '"last"')]
)
def test_state_flag_names_its_mistake(program, state, message):
    outcome = run_to_end("total.onnx", "--state", state, program=program)
    assert outcome.returncode != 0
    assert message in outcome.stderr
    assert "--state" in outcome.stderr


@both
@pytest.mark.parametrize(
    ("flag", "first", "second"),
    [("--in-axes", "h=1", "gain=none"), ("--buckets", "8", "16"), ("--outputs", "y", "y")],
)
def test_second_use_of_a_flag_does_not_drop_the_entries_of_the_first(program, flag, first, second):
    outcome = run_to_end("scale.onnx", "-b", "2", flag, first, flag, second, program=program)
    assert outcome.returncode == 2
    assert f"{flag} stands twice" in outcome.stderr


@both
@pytest.mark.parametrize("out_axes", ["1", "y=1"])
def test_axes_flags_batch_on_other_axes(program, out_axes):
    flags = ("-b", "2", "--max-wait", "inf", "--in-axes", "h=1,gain=None", "--out-axes", out_axes)
    states = [np.float32([[1, 2]]), np.float32([[3, 4]])]
    with serving("scale.onnx", *flags, program=program) as (_, client):
        futures = [client.scale.submit(h, np.float32([10])) for h in states]
        assert_same(results(futures), [10 * h for h in states])
        assert count(client, "scale", "batches") == 1


@both
def test_idempotent_is_a_flag_and_a_key(program):
    flags = ("--idempotent", "--config", write({"best": {"idempotent": False}}))
    with serving("best.onnx", "double.onnx", *flags, program=program) as (_, client):
        methods = client.methods()
        assert (methods["best"]["idempotent"], methods["double"]["idempotent"]) == (False, True)


@both
def test_each_method_has_its_own_options_and_the_flags_as_defaults(program):
    config = {
        "double": {"outputs": "473", "pad": {"x": 0}, "max_batch_elements": 1e3},
        "pairs": {
            "target": "other-double.onnx",
            "batch_size": "2",
            "buckets": ["8"],
            "collate": " stack ",
            "outputs": ["y"],
            "pad": 0,
        },
        "alone": {"target": "other-best.onnx", "batch-size": None, "threads": 2},
    }
    flags = ("--config", write(config, "lr=0.1/config.json"), "-b", "4", "--max-wait", "inf")
    with serving("double.onnx", *flags, program=program) as (_, client):
        assert results([client.double.submit(row) for row in ROWS]) == [28, 36, 28, 36]
        assert_same(results([client.pairs.submit(row) for row in ROWS]), [2 * r for r in ROWS])
        assert client.alone(ROWS[0][None]).tolist() == [7]
        assert [count(client, name, "batches") for name in config] == [1, 2, 1]


@both
def test_file_as_notepad_saves_it_is_read(program):
    text = '{\r\n  "größe": {"target": "best.onnx", "batch_size": 4}\r\n}\r\n'
    Path("config.json").write_text(text, encoding="utf-8-sig", newline="")
    with serving("--config", "config.json", program=program) as (_, client):
        assert client["größe"](ROWS[0]) == 7


def test_file_of_the_manual_serves_its_two_methods():
    Path("model.py").write_text("def scale(rows):\n    return 2 * rows\n")
    (text,) = re.findall(r"```json\n(.*?)```", (ROOT / "docs/command.md").read_text(), re.S)
    flags = ("model:scale", "--config", write(text))
    with serving(*flags, program=PROGRAMS["ferry serve"]) as (_, client):
        for method in (client.scale, client.ragged):
            assert_same(results([method.submit(row) for row in ROWS]), [2 * row for row in ROWS])


def test_python_targets_take_their_options_from_the_file():
    Path("lr=0.1/net.py").write_text("def grow(x):\n    return x + 1\n")
    entry = {"target": "net.py:grow", "batch_size": 4, "max_wait": "inf", "pad": 0}
    entry |= {"signature": "float32[t]", "returns": "float32[t]", "retry_alone": True}
    config = write({"more": entry}, "lr=0.1/config.json")
    with serving("--config", config, program=PROGRAMS["ferry serve"]) as (_, client):
        assert_same(results([client.more.submit(row) for row in ROWS]), [r + 1 for r in ROWS])
        with pytest.raises(ferry.InvalidArgument, match="float32"):
            client.more(np.arange(3))


@both
@pytest.mark.parametrize(
    ("config", "words"),
    [
        ("", ["config.json, line 1"]),
        ('{\n"best": {"batch_size": 4,}\n}', ["config.json, line 2"]),
        ('{"best": {"batch_size": 4, "batch_size": 8}}', ["config.json", "batch_size"]),
        ([], ["must map each method's name"]),
        ({"batch_size": 4}, ['write batch_size as "batch_size": {"target"']),
        ({"bets": {"batch_size": 4}}, ["bets has no target"]),
        ({"best": {"target": "best.onnx"}}, ["best has a target here and on the command line"]),
        ({"best": {"batchsize": 4}}, ["best.batchsize", "no option", "batch_size"]),
        ({"best": {"batch_size": 0.5}}, ["best.batch_size", "whole number"]),
        ({"best": {"batch_size": True}}, ["best.batch_size", "whole number"]),
        ({"best": {"check_rows": "no"}}, ["best.check_rows", "true or false"]),
        ({"best": {"batch_size": 4, "collate": "join"}}, ["best.collate", "concat"]),
        ({"best": {"batch_size": 4, "pad": "zero"}}, ["best.pad", "'zero'", "no number"]),
        ({"best": {"batch_size": 4, "pad": "x=0,x=1"}}, ["best.pad", "one value for 'x'"]),
        ({"best": {"pad": 0}}, ["--pad need --batch-size, which best lacks"]),
    ],
)
def test_bad_file_is_refused_with_its_place(program, config, words):
    ended = run_to_end("best.onnx", "--config", write(config), program=program)
    assert ended.returncode == 2
    assert [word for word in words if word not in ended.stderr] == [], ended.stderr


@both
def test_missing_file_and_unknown_parameter_are_named(program):
    ended = run_to_end("--config", "none.json", program=program)
    assert ended.returncode == 1
    assert "cannot read none.json: No such file" in ended.stderr
    ended = run_to_end("best.onnx", "-b", "4", "--pad", "y=0", program=program)
    assert ended.returncode != 0
    assert "best" in ended.stderr
    assert "--pad" in ended.stderr
