"""`ferry bench`."""

import itertools
import signal
import threading

import numpy as np
import pytest
from command import HOSTILE, PATIENT, Terminal, ask, assert_inert, spawn
from support import PATIENCE, eventually, method_stats

from tensorferry import Spec
from tensorferry._cli.quantiles import summarize


def test_load_comes_from_the_signature(local):
    seen = []
    signature = ({"x": Spec((None, 2), "bfloat16"), "y": [Spec((), "float32")]}, str, bytes, None)
    server, _ = local.serve(lambda *args: seen.append(args), signature=signature)
    report = ask("bench", server, "f", "-n", "50", "-c", "3", "--length", "5", "--json").json()
    assert (report["calls"], report["errors"], len(seen)) == (50, 0, 50)
    assert (report["transport"], report["concurrency"]) == ("shm", 3)
    assert report["calls_per_second"] == pytest.approx(50 / report["seconds"])
    assert 0 < report["latency"]["p50"] <= report["latency"]["max"] <= report["seconds"]
    assert seen[0][0]["x"].shape == (5, 2)


def test_load_has_text_where_the_signature_does(local):
    seen = []
    signature = (Spec(("n",), "str"), Spec(("n", 1), "bytes"))
    server, _ = local.serve(lambda *args: seen.append(args), signature=signature)
    assert ask("bench", server, "f", "-n", "1", "--length", "2", "--json").json()["errors"] == 0
    assert [each.tolist() for each in seen[0]] == [["aa", "aa"], [[b"aa"], [b"aa"]]]


def test_concurrency_is_the_calls_in_flight(local):
    server, _ = local.serve(batch_size=8, max_wait=np.inf)
    outcome = ask("bench", server, "f", "[1.5]", "-n", "8", "-c", "8")
    assert outcome.status == 0
    assert "calls       8 in" in outcome.output
    assert method_stats(server, "f")["batches"] == 1


def test_duration_ends_the_run_with_calls_in_flight(local):
    server, _ = local.serve(local.gate())
    assert "no call ended" in ask("bench", server, "f", "1", "-d", "50ms").error()


def test_errors_are_counted_and_fail_the_run(local):
    numbers = itertools.count()

    def flaky():
        if next(numbers) % 4 == 0:
            raise ValueError(HOSTILE)

    outcome = ask("bench", local.serve(flaky)[0], "f", "-n", "20", "--json")
    report = outcome.json(status=1)
    assert (report["calls"], report["errors_by_kind"]) == (15, {"RemoteError": 5})
    assert_inert(outcome.error())


@pytest.mark.parametrize(("words", "cause"), [(["eco"], "echo"), (["f", "[1]"], "args[0]")])
def test_call_that_can_never_work_ends_the_run(local, words, cause):
    server, _ = local.serve(signature=(Spec((2,), "int8"),))
    outcome = ask("bench", server, *words, "-d", "1000")
    assert cause in outcome.error()
    assert outcome.output == ""


def test_missing_signature_gets_a_hint(local):
    assert "no signature" in ask("bench", local.serve()[0], "f", "-n", "1").error()


def test_lost_server_ends_the_run_with_a_report(local):
    gate, numbers = local.gate(), itertools.count()
    server, _ = local.serve(lambda: gate(0) if next(numbers) == 3 else 0)
    stopper = threading.Thread(target=lambda: (gate.wait_for_entry(), server.stop(0)))
    stopper.start()
    report = ask("bench", server, "f", "-d", "1000", "--json").json(status=1)
    stopper.join(PATIENCE)
    assert (report["calls"], report["errors_by_kind"]) == (3, {"Unavailable": 1})


def test_ctrl_c_reports_what_was_measured(local):
    server, _ = local.serve()
    with spawn("bench", server.address, "f", "1", "-d", "1000", *PATIENT) as child:
        eventually(lambda: method_stats(server, "f")["calls"] > 2)
        child.process.send_signal(signal.SIGINT)
        assert "throughput" in child.finish(130)
        assert child.errors == ""


def test_terminal_shows_progress(local):
    gate, numbers = local.gate(), itertools.count()
    server, _ = local.serve(lambda: gate(0) if next(numbers) == 1 else 0)
    with Terminal("bench", server.address, "f", "-n", "4", *PATIENT) as terminal:
        terminal.expect(r"25% .* 0 errors")
        gate.open()
        assert terminal.finish() == 0
        terminal.expect("calls +4 in")


def test_quantiles_are_nearest_ranks():
    summary = summarize({4: 1, 1: 50, 2: 40, 3: 9, 9: 0}, total=161)
    assert summary == {"mean": 1.61, "p50": 1, "p90": 2, "p99": 3, "max": 4}
