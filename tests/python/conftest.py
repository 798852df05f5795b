import gc
import os
import socket

import pytest
from hypothesis import HealthCheck, settings
from hypothesis.internal.conjecture import providers

pytest.register_assert_rewrite(
    "remote", "support", "faults.processes", "faults.wire", "faults.workloads"
)

from remote import Site  # noqa: E402
from support import LINKS, Rig  # noqa: E402 (must follow the registration)

from tensorferry._base import callbacks  # noqa: E402

# Child processes inherit these.
os.environ.pop("FERRY_TOKEN", None)
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # Each of them would compile the package anew.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")
# It would also draw the literals of our modules, so its examples would depend on what was imported.
providers.is_local_module_file = lambda path: False


def pytest_collection_modifyitems(items):
    """The files that start whole programs go first, so that no worker is left alone with one."""
    slowest = ("test_docs.py", "test_examples.py", "test_kills.py", "test_groups.py")
    items.sort(key=lambda item: item.path.name not in slowest)


@pytest.fixture
def caplog(caplog):
    """The library's lines reach `logging` on another thread, so some may be an earlier test's."""
    gc.collect(1)  # A dropped future may log.
    callbacks.flush()
    caplog.clear()
    return caplog


@pytest.fixture(scope="session", params=LINKS)
def link(request):
    if request.param == "tcp6":
        try:
            socket.create_server(("::1", 0), family=socket.AF_INET6).close()
        except OSError:
            pytest.skip("this host has no IPv6 loopback")
    return request.param


@pytest.fixture
def rig(link):
    """Runs the test once for each link."""
    with Rig(link) as rig:
        yield rig


@pytest.fixture
def local():
    """A rig for behaviour that the link has no part in."""
    with Rig("shm") as rig:
        yield rig


@pytest.fixture(scope="module")
def echo_client(link):
    """A client for each link that a module's tests share. Its server has only "echo"."""
    with Rig(link) as rig:
        yield rig.start(rig.server())


@pytest.fixture(params=["local", "shm", "tcp"])
def site(request):
    """Runs the test with executors in this process, and then behind a server."""
    with Site(request.param) as site:
        yield site


@pytest.fixture
def session(site):
    """The default session during the test."""
    with site.session().as_default() as session:
        yield session
