"""What the subcommands share, `ferry list`, and the examples of the manual."""

import os
import re
import shlex
import signal
import sys

import pytest
from command import HOSTILE, PATIENT, ask, assert_inert, run, spawn
from support import ROOT, Child, echo

import tensorferry as ferry
from tensorferry._cli import _make_parsers
from tensorferry._cli.signatures import format_signature, parse_signature
from tensorferry._cli.text import format_number, format_seconds

COMMANDS = ("serve", "list", "call", "top", "bench")


def test_version_lists_the_features():
    status, output, _ = run("--version")
    assert status == 0
    features = [f"{name}: {detail}" for name, detail in ferry.features().items()]
    assert output.splitlines() == [f"tensorferry {ferry.__version__}", *features]


@pytest.mark.parametrize("command", COMMANDS)
def test_help_has_examples_that_parse(command):
    status, output, _ = run(command, "--help")
    examples = re.findall(rf"ferry {command} ([^|>\n]+)", output.partition("examples:")[2])
    assert status == 0
    assert examples
    for example in examples:
        _make_parsers()[1][command].parse_intermixed_args(shlex.split(example))


def test_no_command_shows_the_commands():
    status, _, errors = run()
    assert status == 2
    assert all(command in errors for command in COMMANDS)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("lisst", "invalid choice"),
        ("list", "ADDRESS"),
        ("list localhost", "has no port"),
        ("list unix:x --frobnicate", "--frobnicate"),
        ("list unix:x --token a --token-file b", "not both"),
        ("list unix:x --tls-key a", "needs --tls-cert"),
        ("top unix:x --interval 0", "above 0"),
        ("top unix:x --interval nan", "expected seconds"),
        ("bench unix:x f --count -3", "whole number"),
    ],
)
def test_wrong_command_line_is_status_2(line, cause):
    assert cause in run(*line.split()).error(2)


@pytest.mark.parametrize("words", [["list"], ["top"], ["call", "f"], ["bench", "f"]])
def test_absent_server_is_one_line(local, words):
    address = f"unix:{local.directory}/absent"
    outcome = run(words[0], address, *words[1:], "--connect-timeout", "50 MS")
    assert f"could not reach {address} within the --connect-timeout of 0.05 s" in outcome.error()


def test_absent_server_is_reported_within_seconds(local):
    with spawn("list", f"unix:{local.directory}/absent") as child:
        child.finish(1)
        (line,) = child.errors.splitlines()
        assert "of 3 s" in line


def test_ctrl_c_is_quiet_and_status_130(local):
    server, _ = local.serve(gate := local.gate())
    with spawn("call", server.address, "f", "1", *PATIENT) as child:
        gate.wait_for_entry()
        child.process.send_signal(signal.SIGINT)
        child.finish(130)
        assert child.errors == ""


@pytest.mark.parametrize("words", [["list"], ["top", "--interval", "10ms"]])
def test_closed_pipe_is_quiet(local, words):
    server = local.server(f"unix:{local.directory}/late")
    with spawn(*words, server.address, *PATIENT) as child:
        child.process.stdout.close()
        server.start()
        assert child.process.wait() == 141
        assert child.errors == ""


def test_starting_loads_neither_rich_nor_a_framework():
    source = "from tensorferry._cli import main; main(['--help']); print(*sys.modules)"
    with Child.python(source) as child:
        loaded = set(child.finish().splitlines()[-1].split())
    assert "tensorferry._cli.top" in loaded
    assert not loaded & {"rich", "torch", "jax", "prometheus_client", "asyncio"}


@pytest.fixture
def guarded(local):
    server = local.server(token="sésame")
    server.start()
    return server


@pytest.mark.parametrize("text", ["sésame", "sésame\n", "\ufeff sésame \r\n\r\n"])
def test_token_file_as_editors_save_it(guarded, tmp_path, text):
    (tmp_path / "token").write_bytes(text.encode())
    assert "echo" in ask("list", guarded, "--token-file", tmp_path / "token", "--json").json()


@pytest.mark.parametrize(
    ("content", "cause"),
    [(b" \n", "is empty"), (b"a\nb\n", "one line"), ("a".encode("utf-16"), "not UTF-8")],
)
def test_unusable_token_file_is_named(guarded, tmp_path, content, cause):
    (tmp_path / "token").write_bytes(content)
    assert cause in ask("list", guarded, "--token-file", tmp_path / "token").error()


def test_token_flag_wins_over_the_environment(guarded, monkeypatch):
    assert "--token" in ask("list", guarded).error()
    monkeypatch.setenv("FERRY_TOKEN", "sésame")
    assert ask("list", guarded).status == 0
    assert "refused" in ask("list", guarded, "--token", "wrong").error()


def test_list_shows_signatures_batching_and_docs(local):
    def act(obs):
        """Picks an action.

        At length."""

    server = local.server()
    signature = ({"image": ferry.Spec((None, 3), "uint8"), "goal": str},)
    server.bind("act", act, 8, signature=signature, returns=ferry.Spec((), "int64"))
    server.start()
    assert ask("list", server).output.splitlines() == [
        "echo(...)",
        "act(obs: {image: uint8[?, 3], goal: str}) -> int64[]",
        "    Picks an action.",
        "    Batches of up to 8 (stack).",
    ]
    entry = ask("list", server, "--json").json()["act"]
    assert parse_signature(entry["signature"]) == signature
    assert (entry["batch_size"], entry["doc"]) == (8, "Picks an action.\n\nAt length.")


def test_list_keeps_a_peers_words_as_text(local):
    server = local.server()
    server.bind(f"{HOSTILE}\nforged", echo, signature=({HOSTILE: str},))
    server.start()
    output = ask("list", server).output
    assert_inert(output)
    assert len(output.splitlines()) == 2
    assert ask("list", server, "--json").output.replace("\n", "").isprintable()


@pytest.mark.parametrize(
    ("typed", "canonical"),
    [
        ("", ""),
        (" Float32 [ 3,4 ] ,INT64[]", "float32[3, 4], int64[]"),
        ("bfloat16[None, *, -1, ?]", "bfloat16[?, ?, ?, ?]"),
        ("{'a?': [None], 3: (Str,), 'b': bytes}", "{'a?': [None], 3: (str,), b: bytes}"),
    ],
)
def test_signatures_as_people_type_them(typed, canonical):
    assert format_signature(parse_signature(typed)) == canonical


def test_figures_round_into_the_next_unit():
    numbers = [0, 0.254, 999.4, 999.6, 12_345, 2.5e9]
    assert list(map(format_number, numbers)) == ["0", "0.25", "999", "1k", "12.3k", "2.5G"]
    times = [None, 2.54e-7, 9.996e-4, 0.0123, 75]
    assert list(map(format_seconds, times)) == ["-", "0.25µs", "1ms", "12.3ms", "75s"]


def test_shell_examples_of_the_manual_print_what_it_says(tmp_path):
    page = (ROOT / "docs/command.md").read_text()
    lines = "".join(re.findall(r"^```console\n(.*?)^```$", page, re.M | re.S)).splitlines()
    script = "\n".join(line[2:] for line in lines if line.startswith(("$ ", "> ")))
    expected = [line for line in lines if not line.startswith(("$ ", "> "))]
    (tmp_path / "ferry").write_text(f'#!/bin/sh\nexec "{sys.executable}" -Pm tensorferry "$@"\n')
    (tmp_path / "ferry").chmod(0o700)
    env = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    with Child("bash", "-ec", f"{script}\nwait $!", cwd=tmp_path, env=env) as child:
        address, *output = sorted(child.finish().splitlines(), key=lambda line: "unix:" not in line)
    assert address == "unix:demo.sock"
    assert output == expected


def test_list_marks_methods_that_stream_or_keep_a_state(local):
    server = local.server()
    server.bind("count", lambda n: (yield from range(n)))
    server.bind("total", lambda x, state: (x, state), state=0)
    server.start()
    assert ask("list", server).output.endswith(
        "count(...)\n    Streams its items.\ntotal(x)\n    Keeps a state for each sequence.\n"
    )


def test_list_shows_how_calls_are_joined(local):
    options = {"pad": {"x": float("-inf"), "y": b"-"}, "in_axes": {"z": None}}
    server, _ = local.serve(lambda x, y, z: x, 8, returns=ferry.Spec(("n",), "float32"), **options)
    lines = ask("list", server).output.splitlines()
    assert "    With pad={'x': -inf, 'y': b'-'}, in_axes={'z': None}." in lines
    assert ask("list", server, "--json").json()["f"]["collating"] == {
        "pad": {"x": "-Infinity", "y": {"base64": "LQ=="}},
        "in_axes": {"z": None},
    }
