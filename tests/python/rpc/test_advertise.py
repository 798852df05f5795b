import os

import pytest
from support import BRIEF, PATIENCE, eventually, isolated

import tensorferry as ferry


def answers(client):
    """A call that was sent before the old connection's end was noticed fails."""
    try:
        return client.echo(1) == 1
    except ferry.Unavailable:
        return False


def test_client_follows_the_file_from_before_the_start_to_after_a_restart(rig):
    path = rig.directory / "address"
    client = rig.client(f"file://{path}")
    future = client.echo.submit(7)
    first = rig.server(advertise=f"file://{path}")
    second = rig.server(advertise=f"file://{path}")
    first.start()
    assert future.result(PATIENCE) == 7
    assert path.read_text() == first.address + "\n"

    second.start()
    first.stop()
    assert path.read_text() == second.address + "\n"
    eventually(lambda: answers(client))
    second.stop()
    assert not list(rig.directory.glob("address*"))


@pytest.mark.parametrize("spell", [lambda path: path, str, lambda path: f" FILE://{path}\n"])
def test_path_may_be_spelled_in_several_ways(local, spell):
    path = local.directory / "my address é"
    local.server(advertise=spell(path)).start()
    assert local.client(path.as_uri()).echo(1) == 1


def test_path_full_of_escapes_is_not_cut(local):
    path = local.directory / ("é" * ((254 - len(bytes(local.directory))) // 2))
    server = local.server(advertise=path)
    server.start()
    assert path.read_text().strip() == server.address
    assert local.client(path.as_uri()).echo(1) == 1
    with pytest.raises(ferry.InvalidArgument, match="longer than 255 bytes"):
        ferry.Client("file:///" + "%20" * 300)


@pytest.mark.parametrize("form", ["{}", "\ufeff{}\r\n", "  tcp://{}  \n\n"])
def test_file_written_by_hand_works(local, form):
    server, _ = local.serve()
    path = local.directory / "address"
    path.write_text(form.format(server.address))
    assert local.client(f"file://{path}").f(1) == 1


@pytest.mark.parametrize(
    ("content", "error", "message"),
    [
        (None, ferry.DeadlineExceeded, "cannot read .*No such file"),
        ("\n", ferry.DeadlineExceeded, "the file is empty"),
        ("somewhere", ferry.InvalidArgument, 'in the file, the address "somewhere" has no port'),
        ("file:///x", ferry.InvalidArgument, "only names another file"),
    ],
)
def test_useless_file_is_named_as_the_cause(local, content, error, message):
    path = local.directory / "address"
    if content is not None:
        path.write_text(content)
    client = local.client(f"file://{path}")

    def names_the_cause():
        with pytest.raises(ferry.Error) as caught:
            client.connect(timeout=BRIEF)
        return (
            "still connecting" not in str(caught.value)
            and caught.errisinstance(error)
            and caught.match(message)
        )

    eventually(names_the_cause)


def test_unwritable_file_fails_the_start_which_can_be_repeated(local):
    path = local.directory / "later" / "address"
    server = local.server(advertise=path)
    with pytest.raises(ferry.Error, match=f'advertise=, cannot write "{path}": No such file'):
        server.start()
    path.parent.mkdir()
    server.start()
    assert local.client(path.as_uri()).echo(1) == 1


def test_mixed_up_addresses_get_a_message():
    with pytest.raises(ferry.InvalidArgument, match="advertise must be file:///path"):
        ferry.Server("127.0.0.1:0", advertise="myhost:80")
    with pytest.raises(ferry.InvalidArgument, match="cannot listen on a file"):
        ferry.Server("file:///tmp/x")
    with pytest.raises(ferry.InvalidArgument, match="bare path; write unix:/path"):
        ferry.Client("/tmp/x")
    with pytest.raises(ferry.InvalidArgument, match="no usable path"):
        ferry.Client("file://")


@isolated
def test_forked_child_leaves_the_file_alone(rig):
    path = rig.directory / "address"
    server = rig.server(advertise=path)
    server.start()
    if (pid := os.fork()) == 0:
        server.stop()
        os._exit(0)
    assert os.waitpid(pid, 0)[1] == 0
    assert path.read_text().strip() == server.address


def test_relative_socket_is_advertised_by_its_full_path(local, monkeypatch):
    monkeypatch.chdir(local.directory)
    with local.server("unix:here.sock", advertise=local.directory / "address") as server:
        server.start()
        assert (local.directory / "address").read_text() == f"unix:{os.getcwd()}/here.sock\n"
