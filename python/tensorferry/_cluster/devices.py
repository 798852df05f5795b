"""Device scopes."""

import contextlib
from collections.abc import Iterator

from tensorferry._base.errors import NotFound
from tensorferry._cluster.cluster import current_cluster
from tensorferry._cluster.device_names import LOCAL_JOB, DeviceName, parse_device_name
from tensorferry._executor.defaults import default_session, local_session
from tensorferry._executor.session import Place, Session
from tensorferry._graph import dispatch


class Scope:
    """The merged names of the `device` blocks that a thread or task is in.

    `own` is the innermost block's name, and `outer` the scope around that block.
    """

    def __init__(self, own: DeviceName, outer: "Scope | None") -> None:
        self.own = own
        self.outer = outer
        self.name: DeviceName = own if outer is None else own.within(outer.name)

    def __call__(self) -> Place:
        """The session for new work. It is looked up each time, as its task may have restarted."""
        cluster = current_cluster()
        if cluster is None:
            session = _find_without_cluster(self.name)
        elif task := cluster._find_task(self.name):
            session = cluster._session_with(task)
        else:
            session = local_session() if self.name.job else default_session()
        return session._on_cpu(self.name.number) if self.name.number else session


@contextlib.contextmanager
def device(name: str | None) -> Iterator[None]:
    """Places the ops, calls of computations, variables and queues that a block makes.

        with ferry.device("/job:worker/task:1"):
            product = a @ b                      # That task fetches what it lacks.

    Names are TensorFlow's, and an inner block wins part by part. What stays open is this process's
    job and task, or else the only job and its first task, and CPU:0. A name with neither job nor
    task means the default session. None ignores the blocks outside. Each thread and asyncio task
    has its own blocks, and inside a traced function they have no effect.
    """
    scope = None if name is None else Scope(parse_device_name(name), current_scope())
    if scope is not None:
        _check(scope)
    with dispatch.placed_by(scope if scope is None or scope.name != DeviceName() else None):
        yield


def current_scope() -> Scope | None:
    placer = dispatch.placer.get()
    return placer if isinstance(placer, Scope) else None


def _check(scope: Scope) -> None:
    """Refuses a name that is wrong whatever an inner block adds to it."""
    own, name = scope.own, scope.name
    if own.kind not in (None, "CPU"):
        raise NotFound(
            f"there is no device {str(name)!r}: a task has only CPU devices, and its executor's "
            "engine decides what hardware runs its graphs"
        )
    if own.replica:
        raise NotFound(f"there is no device {str(name)!r}: a job has only replica 0")
    cluster = current_cluster()
    if name.job is None or (own.job is None and own.task is None):
        return
    if cluster is None:
        _find_without_cluster(DeviceName(name.job, task=own.task))
    else:
        cluster._find_task(DeviceName(name.job, task=own.task))


def _find_without_cluster(name: DeviceName) -> Session:
    session = local_session() if name.job == LOCAL_JOB else default_session()
    known = parse_device_name(session._device)
    if name.job not in (None, known.job) or name.task not in (None, known.task):
        raise NotFound(
            f"there is no device {str(name)!r} outside a cluster; enter one first, as in "
            "`with ferry.Cluster(...):`"
        )
    return session
