"""The context of a handler's calls, failing one of them, and errors that keep their class."""

import copy
import pickle
import threading
import time

import numpy as np
import pytest
from support import BRIEF, PATIENCE, eventually, method_stats, results, wait_for_pending

import tensorferry as ferry
from tensorferry import Spec

CLASSES = [
    kind
    for kind in ferry.Error.__subclasses__()
    if kind.__name__ in ferry.__all__ and kind is not ferry.RemoteError
]


def submit_each(server, client, arguments):
    """Sends the calls so that they all wait before the first batch is taken."""
    with server.paused("f"):
        futures = [client.f.submit(argument) for argument in arguments]
        wait_for_pending(server, "f", len(futures))
    return futures


def raiser(error):
    def handler(*args):
        raise error

    return handler


def test_calls_come_in_row_order_with_their_specs_and_callers(rig):
    server, first, queue = rig.serve_queue(4, collate="concat")
    second = rig.connect(server.address, timeout=None)
    before = time.monotonic()
    futures = []
    for client, rows in [(first, 1), (second, 2), (first, 5)]:
        futures.append(client.f.submit({"x": np.ones((rows, 3), np.float32), "tag": "a"}, 7))
        wait_for_pending(server, "f", len(futures))
    with queue.get(timeout=PATIENCE) as batch:
        assert batch.context is batch.context
        one, two, three = calls = batch.context.calls
        assert [call.rows for call in calls] == [slice(0, 1), slice(1, 3), slice(3, 4)]
        assert one.caller == three.caller != two.caller
        assert before + PATIENCE - 1 < one.deadline <= time.monotonic() + PATIENCE
        assert two.deadline is None
        assert three.specs == ({"x": Spec((5, 3), "float32"), "tag": str}, Spec((), "int64"))
        assert three.keyword_specs == {}
        assert not any(call.cancelled for call in calls)
        batch.reply(batch.inputs[0]["x"])
    with queue.get(timeout=PATIENCE) as batch:
        (rest,) = batch.context.calls
        assert (rest.rows, rest.caller) == (slice(0, 4), one.caller)
        batch.reply(batch.inputs[0]["x"])
    assert [len(result) for result in results(futures)] == [1, 2, 5]


def test_an_unbatched_handler_has_one_call(local):
    def handler(x, *, unit):
        (call,) = ferry.context().calls
        return call.rows == slice(0, 1), repr(call.specs), repr(call.keyword_specs)

    _, client = local.serve(handler)
    expected = (True, "(Spec((2,), 'bool'),)", "{'unit': <class 'bytes'>}")
    assert client.f(np.ones(2, bool), unit=b"m") == expected


def test_a_caller_is_never_mistaken_for_one_that_has_gone(local):
    server, _ = local.serve(lambda: ferry.context().calls[0].caller)
    callers = set()
    for _ in range(5):
        with local.connect(server.address) as client:
            callers |= {client.f(), client.f()}
    assert len(callers) == 5


def test_each_handler_thread_has_its_own(local):
    both = threading.Barrier(2)

    def handler(x):
        both.wait(PATIENCE)
        shape = ferry.context().calls[0].specs[0].shape
        both.wait(PATIENCE)
        return shape

    _, client = local.serve(handler, num_threads=2)
    assert results([client.f.submit(np.ones(size)) for size in (1, 2)]) == [(1,), (2,)]


def test_outside_a_handler_there_is_none():
    with pytest.raises(ferry.FailedPrecondition, match="only in a handler"):
        ferry.context()
    for kind in (ferry.Context, ferry.Call):
        with pytest.raises(TypeError):
            kind()


@pytest.mark.parametrize("way", ["cancel", "deadline", "disconnect"])
def test_a_handler_sees_its_caller_go(rig, way):
    entered, noticed = threading.Event(), threading.Event()

    def handler():
        context = ferry.context()
        assert way == "deadline" or not context.cancelled
        entered.set()
        eventually(lambda: context.cancelled and context.calls[0].cancelled)
        noticed.set()

    _, client = rig.serve(handler)
    future = client.f.submit(timeout=10 * BRIEF if way == "deadline" else PATIENCE)
    assert entered.wait(PATIENCE)
    if way == "cancel":
        future.cancel()
    elif way == "disconnect":
        client.close(grace=0)
    assert noticed.wait(PATIENCE)
    assert isinstance(future.exception(PATIENCE), ferry.Cancelled | ferry.DeadlineExceeded)


def test_a_context_that_is_kept_stays_as_it_was_and_cannot_reach_later_calls(local):
    kept = []

    def handler(x):
        if kept:
            with pytest.raises(ferry.FailedPrecondition, match="answered already"):
                kept[0].calls[0].fail("too late")
        kept.append(ferry.context())
        return x

    server, client = local.serve(handler)
    assert client.f(np.ones(3)).sum() == 3
    assert client.f(5) == 5
    client.close()
    server.stop()
    call = kept[0].calls[0]
    kept.clear()
    assert not call.cancelled
    assert call.specs == (Spec((3,), "float64"),)


def test_kept_contexts_do_not_hold_the_servers_budget(rig):
    kept = []
    server = rig.server(max_message_bytes="2MiB", max_buffered_bytes="4MiB")
    server.bind("f", lambda x: kept.append(ferry.context()))
    client = rig.start(server)
    for _ in range(40):
        client.f(np.ones(2**20, np.uint8))
    assert len(kept) == 40


def test_an_answered_batch_has_no_context(local):
    _, client, queue = local.serve_queue(1)
    future = client.f.submit(1)
    batch = queue.get(timeout=PATIENCE)
    batch.reply(np.array([2]))
    with pytest.raises(ferry.FailedPrecondition, match="answered already"):
        _ = batch.context
    assert future.result(PATIENCE) == 2


def test_fail_ends_one_call_before_the_batch_does(rig):
    server, client, queue = rig.serve_queue(3)
    futures = [client.f.submit(number) for number in range(3)]
    wait_for_pending(server, "f", 3)
    with queue.get(timeout=PATIENCE) as batch:
        call = batch.context.calls[1]
        with pytest.raises(TypeError, match="an exception or a str"):
            call.fail(3)
        call.fail(ferry.NotFound("no item 1"))
        call.fail("the first error stands")
        error = futures[1].exception(PATIENCE)
        assert call.cancelled
        assert not batch.context.cancelled
        batch.reply(batch.inputs[0] * 10)
    assert isinstance(error, ferry.NotFound)
    assert (str(error), error.may_have_run) == ("no item 1", True)
    assert results(futures[::2]) == [0, 20]
    assert method_stats(server, "f")["errors"] == 1


def label(number):
    return KeyError(int(number)) if number % 2 else f"item {number}"


@pytest.mark.parametrize(
    ("options", "handler", "wrap"),
    [
        ({"collate": "list"}, lambda xs: list(map(label, xs)), lambda text: text),
        ({"collate": "list"}, lambda xs: [{"a": label(x)} for x in xs], lambda text: {"a": text}),
        ({"returns": str}, lambda xs: list(map(label, xs)), lambda text: text),
        ({}, lambda xs: list(map(label, xs)), lambda text: text),
        ({}, lambda xs: {"x": xs * 0, "a": list(map(label, xs))}, lambda text: {"x": 0, "a": text}),
    ],
)
def test_an_exception_among_the_rows_fails_its_call_alone(local, options, handler, wrap):
    server, client = local.serve(handler, batch_size=4, max_wait=PATIENCE, **options)
    futures = submit_each(server, client, range(4))
    assert results(futures[::2]) == [wrap("item 0"), wrap("item 2")]
    errors = [future.exception(PATIENCE) for future in futures[1::2]]
    assert [(error.type_name, error.message) for error in errors] == [
        ("KeyError", "1"),
        ("KeyError", "3"),
    ]
    assert method_stats(server, "f")["batches"] == 1


def test_an_exception_in_any_row_fails_a_call_of_several_even_if_it_is_split(local):
    server, client = local.serve(lambda xs: list(map(label, xs)), batch_size=4, collate="concat")
    sent = [[0, 2], [4, 5], [0, 2, 4, 6, 8, 9, 10], [0, 2, 4, 6, 8]]
    futures = submit_each(server, client, map(np.array, sent))
    assert results(futures[::3]) == [list(map(label, rows)) for rows in sent[::3]]
    assert [future.exception(PATIENCE).message for future in futures[1:3]] == ["5", "9"]


def test_an_exception_that_is_no_row_fails_every_call_that_would_get_it(local):
    server, client = local.serve(lambda x: (x, KeyError("all")), batch_size=3, max_wait=PATIENCE)
    futures = submit_each(server, client, range(3))
    assert {future.exception(PATIENCE).type_name for future in futures} == {"KeyError"}
    _, client = local.serve(lambda: ferry.NotFound("returned"))
    with pytest.raises(ferry.NotFound, match="returned"):
        client.f()


def test_an_exception_is_no_argument(local):
    _, client = local.serve()
    with pytest.raises(TypeError, match=r"args\[0\]\[0\]: cannot send a value of type KeyError"):
        client.f([KeyError()])


@pytest.mark.parametrize("kind", CLASSES)
def test_a_raised_error_keeps_its_class_and_is_remote_too(local, kind):
    _, client = local.serve(raiser(kind("the cause")))
    with pytest.raises(kind) as caught:
        client.f()
    error = caught.value
    for each in (error, pickle.loads(pickle.dumps(error)), copy.copy(error)):
        assert isinstance(each, kind)
        assert isinstance(each, ferry.RemoteError)
        assert (each.code, each.may_have_run) == (kind.code, True)
        assert (each.type_name, each.message) == (kind.__name__, "the cause")
        assert "raise error" in each.traceback
        assert str(each).startswith("the cause\n\nOn the server:")
    assert client.echo(1) == 1


def test_a_subclass_arrives_as_our_class_with_its_name(local):
    class TooLong(ferry.InvalidArgument):
        pass

    class Denied(ferry.Error):
        code = ferry.Code.PERMISSION_DENIED

    class Harmless(ferry.Error):
        code = ferry.Code.OK

    for kind, arrives_as, code in [
        (TooLong, ValueError, ferry.Code.INVALID_ARGUMENT),
        (Denied, ferry.RemoteError, ferry.Code.PERMISSION_DENIED),
        (Harmless, ferry.RemoteError, ferry.Code.UNKNOWN),
    ]:
        _, client = local.serve(raiser(kind("no")))
        with pytest.raises(arrives_as, match=f"^{kind.__name__}: no") as caught:
            client.f()
        assert caught.value.code == code


def test_the_librarys_own_errors_and_other_exceptions_have_one_class(local):
    _, client = local.serve(raiser(ValueError("plain")))
    assert type(client.f.submit().exception(PATIENCE)) is ferry.RemoteError
    assert type(client.absent.submit().exception(PATIENCE)) is ferry.NotFound


def test_an_error_keeps_its_class_through_two_servers(local):
    _, inner = local.serve(raiser(ferry.ResourceExhausted("full")))
    _, outer = local.serve(lambda: inner.f())
    with pytest.raises(ferry.ResourceExhausted, match=r"(?s)^full.*raise error.*inner\.f\(\)"):
        outer.f()


def test_padding_and_repeated_rows_belong_to_no_call(local):
    seen = []

    def handler(tokens):
        calls = ferry.context().calls
        seen.append((tokens.shape, [(call.rows, call.specs[0].shape) for call in calls]))
        return ["mine", KeyError("second"), "last", *[KeyError("a repeat")] * 5]

    options = {"pad": 0, "returns": str, "allowed_batch_sizes": (8,)}
    server, client = local.serve(handler, batch_size=8, **options)
    futures = submit_each(server, client, [np.ones(length) for length in (40, 41, 42)])
    assert results(futures[::2]) == ["mine", "last"]
    assert futures[1].exception(PATIENCE).message == "'second'"
    assert seen == [((8, 42), [(slice(row, row + 1), (40 + row,)) for row in range(3)])]


def test_a_handlers_cancelled_costs_a_round_only_that_client(local):
    def train(client):
        if client == 1:
            raise ferry.Cancelled("opted out")
        return 1.0

    server = local.server()
    server.bind("train", train)
    server.mount("executor", local.enter_context(ferry.Executor()))
    server.start()
    with ferry.federated.Runtime([server.address], default_num_clients=3, timeout=PATIENCE) as fed:
        total = fed.sum(fed.map("train", fed.client_ids()), min_clients=2)
        assert (total.get(), total.missing) == (2, [1])
        assert isinstance(total.errors[1], ferry.Cancelled)


@pytest.mark.parametrize("kind", [ferry.Cancelled, ferry.QueueClosed])
def test_a_handlers_error_that_no_ref_reads_is_logged_whatever_its_class(local, caplog, kind):
    server = local.server()
    server.bind("f", raiser(kind(f"an unread {kind.__name__}")))
    server.mount("executor", local.enter_context(ferry.Executor()))
    server.start()
    with ferry.Session(server.address) as session:
        session.call("f")
        eventually(lambda: method_stats(server, "f")["errors"] == 1)
    eventually(lambda: f"an unread {kind.__name__}" in caplog.text)
