"""The end of a `multiprocessing` child closes what the interpreter's exit does."""

import sys

import pytest
from support import Child

# The child leaves a server running, and a thread that calls it once the child's target has
# returned. A server that is stopped removes the file that it advertised in.
PROGRAM = """
import multiprocessing, os, sys, threading

method, import_at, path = sys.argv[1:]
if import_at == "top":
    import tensorferry

def call_late(ferry, server):
    threading.main_thread().join()
    with ferry.Client(server.address, connect_timeout=30) as client:
        print(client.echo("served"), os.path.exists(path), flush=True)

def work():
    global server
    import tensorferry as ferry

    server = ferry.Server("127.0.0.1:0", advertise=path)
    server.bind("echo", lambda value: value)
    server.start()
    threading.Thread(target=call_late, args=(ferry, server)).start()

if __name__ == "__main__":
    child = multiprocessing.get_context(method).Process(target=work)
    child.start()
    child.join()
    print(child.exitcode, os.path.exists(path))
"""


@pytest.mark.parametrize("import_at", ["top", "target"])
@pytest.mark.parametrize("method", ["fork", "forkserver", "spawn"])
def test_child_stops_its_servers_once_its_threads_have_ended(method, import_at, tmp_path):
    program = tmp_path / "program.py"
    program.write_text(PROGRAM)
    with Child(sys.executable, program, method, import_at, tmp_path / "address") as child:
        assert child.finish().splitlines() == ["served True", "0 False"]
        assert child.errors == ""
