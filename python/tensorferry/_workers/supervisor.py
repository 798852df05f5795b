"""The parent of worker processes: it starts, watches and replaces them. C passes the calls on."""

import inspect
import math
import os
import pickle
import secrets
import time
from collections.abc import Callable
from multiprocessing import connection
from typing import Any, Self

from tensorferry import _native
from tensorferry._base.errors import FailedPrecondition, InvalidArgument
from tensorferry._base.log import logger
from tensorferry._base.options import Count
from tensorferry._server.server import Server
from tensorferry._workers.child import Assignment
from tensorferry._workers.process import Phase, Worker

# The options of the public server that a worker's has too.
_SHARED_OPTIONS = ("max_message_bytes", "max_buffered_bytes", "tensors", "device")

# Seconds between looks at the workers: while one comes or goes, and otherwise.
_BUSY_TICK, _TICK = 0.01, 0.1

# A longer gap between looks means that this process stood still, and its workers may have too.
_MAX_COUNTED_GAP = 1.0

_FIRST_DELAY = 0.1
_MAX_DELAY_AFTER_CRASH = 2.0
_MAX_DELAY_AFTER_FAILED_START = 30.0
_HEALTHY_LIFE = 10.0  # A worker that has served this long resets the back-off.

_TRACE_WAIT = 0.5
_EXIT_WAIT = 5.0


class Supervisor:
    """Keeps `count` workers behind `server`. One thread makes and runs it, but for `reload`."""

    def __init__(
        self,
        server: Server,
        setup: Callable[[Server], object],
        count: Count,
        grace: float,
        worker_timeout: float | None,
        options: dict[str, Any],
    ) -> None:
        self._server = server
        self._count = _native.check_count(count, "workers")
        self._grace = _native.check_seconds(grace, "grace")
        self._timeout = _check_worker_timeout(worker_timeout)
        token = secrets.token_hex(32)
        shared = {name: options[name] for name in _SHARED_OPTIONS if name in options}
        self._assignment = Assignment(_pickle(setup), shared | {"token": token}, os.getpid())
        self._forwarder = _native.Forwarder(server._listener, token)
        self._workers: list[Worker] = []
        self._has_started = False
        self._generation = 0  # Workers of an earlier one get replaced.
        self._reloaded_generation = 0
        self._failure_count = 0
        self._next_start = 0.0
        self._looked = time.monotonic()

    def start(self) -> None:
        """Waits until all workers listen, and then starts the server. Raises if one ends."""
        while not self._have_all_joined():
            self._step()
        self._server.start()
        self._has_started = True

    def run(self) -> None:
        """Until the server is stopped, or a signal's handler raises."""
        while self._server._lifecycle.is_running():
            self._step()

    def reload(self) -> None:
        """Has all workers replaced. Safe in a signal's handler."""
        self._generation += 1
        self._next_start = 0.0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        """Ends the workers, after the server if that still runs."""
        try:
            self._server.stop(0)
            for worker in self._workers:
                if worker.phase is Phase.STARTING:
                    worker.kill()
                worker.enter(Phase.STOPPING)
            for worker in self._workers:
                while not worker.has_ended() and worker.time_in_phase() < _EXIT_WAIT:
                    time.sleep(_BUSY_TICK)
        finally:
            while self._workers:
                self._workers.pop().close()

    def _have_all_joined(self) -> bool:
        states = [each["state"] for each in self._forwarder.workers().values()]
        return states.count("serving") + states.count("not_ready") >= self._count

    def _in(self, *phases: Phase) -> list[Worker]:
        return [worker for worker in self._workers if worker.phase in phases]

    def _step(self) -> None:
        is_busy = not len(self._in(Phase.SERVING)) == len(self._workers) == self._count
        sources = [source for worker in self._workers for source in worker.sources()]
        connection.wait(sources, _BUSY_TICK if is_busy else _TICK)
        gap = min(time.monotonic() - self._looked, _MAX_COUNTED_GAP)
        self._looked = time.monotonic()
        states = self._forwarder.workers()
        for worker in list(self._workers):
            has_ended = worker.has_ended()  # First, so that its last words are read.
            worker.silence += gap
            worker.read()
            if has_ended:
                self._bury(worker)
            else:
                self._advance(worker, states.get(worker.name, {}).get("state"))
        self._start_what_is_missing()

    def _advance(self, worker: Worker, state: str | None) -> None:
        if worker.got_sigterm:
            worker.got_sigterm = False
            worker.generation = -1
        if worker.failure is not None or (state == "lost" and worker.phase <= Phase.SERVING):
            worker.kill_after(_EXIT_WAIT)  # Usually it ends by itself, and its status says how.
        elif worker.phase is Phase.STARTING:
            if worker.generation < self._generation:  # The way out of a start that hangs.
                worker.enter(Phase.STOPPING)
                worker.kill()
            elif worker.address is not None:
                self._forwarder.add(worker.name, worker.address)
                worker.enter(Phase.JOINING)
        elif worker.phase is Phase.DRAINING:
            has_trace = not worker.is_stuck or worker.time_in_phase() > _TRACE_WAIT
            if has_trace and (state != "draining" or worker.time_in_phase() >= self._grace):
                self._stop(worker)
        elif worker.phase is Phase.STOPPING:
            worker.kill_after(_EXIT_WAIT)
        elif worker.silence > self._timeout:
            self._give_up_on(worker, f"has not run Python for {self._timeout:g} s")
        elif state == "not_ready" and (name := worker.find_overdue()):
            self._give_up_on(worker, f"is past the handler_timeout of {name!r}")
        elif worker.phase is Phase.JOINING and state == "serving":
            self._admit(worker)
        elif worker.phase is Phase.JOINING and worker.generation < self._generation:
            self._drain(worker)

    def _admit(self, worker: Worker) -> None:
        worker.enter(Phase.SERVING)
        old, worker.replaces = worker.replaces, None
        logger.info("worker %s serves%s", worker.name, f" in place of {old.name}" if old else "")
        if old is not None and old in self._in(Phase.SERVING):
            self._drain(old)

    def _drain(self, worker: Worker) -> None:
        self._forwarder.drain(worker.name)
        worker.enter(Phase.DRAINING)

    def _give_up_on(self, worker: Worker, reason: str) -> None:
        logger.error("worker %s %s; replacing it", worker.name, reason)
        worker.is_stuck = True
        worker.ask_for_trace()
        self._drain(worker)

    def _stop(self, worker: Worker) -> None:
        left = self._forwarder.workers()[worker.name]
        if left["calls"] or left["sequences"]:
            logger.warning(
                "the grace of worker %s is over, so its %d open calls and %d sequences end",
                worker.name,
                left["calls"],
                left["sequences"],
            )
        self._forwarder.remove(worker.name)
        worker.enter(Phase.STOPPING)
        if worker.is_stuck:
            logger.error("killing worker %s%s", worker.name, worker.trace())
            worker.kill()

    def _bury(self, worker: Worker) -> None:
        ending = f"worker {worker.name} {worker.ending()}"
        self._workers.remove(worker)
        worker.close()
        if worker.phase is Phase.STOPPING:
            return
        if worker.phase is not Phase.STARTING:
            self._forwarder.remove(worker.name)
        if not self._has_started:
            raise FailedPrecondition(ending)
        if worker.phase < Phase.SERVING and worker.replaces in self._in(Phase.SERVING):
            serving = self._in(Phase.SERVING)
            count = sum(each.generation > self._reloaded_generation for each in serving)
            logger.error(
                "the reload has failed, and the old workers go on serving%s: %s",
                f" beside {count} new" if count else "",
                ending,
            )
            self._reloaded_generation = worker.generation
            for each in self._workers:
                each.generation = max(each.generation, worker.generation)
            return
        logger.error("%s", ending)
        if worker.phase is not Phase.DRAINING:
            self._back_off(worker)

    def _back_off(self, worker: Worker) -> None:
        has_served = worker.phase is Phase.SERVING
        if has_served and worker.time_in_phase() > _HEALTHY_LIFE:
            self._failure_count = 0
        self._failure_count += 1
        self._next_start = time.monotonic() + restart_delay(self._failure_count, has_served)

    def _start_what_is_missing(self) -> None:
        serving = self._in(Phase.SERVING)
        coming = self._in(Phase.STARTING, Phase.JOINING)
        missing = self._count - len(serving) - sum(each.replaces not in serving for each in coming)
        if missing > 0 and time.monotonic() >= self._next_start:
            self._start_worker(None)
        outdated = [each for each in serving if each.generation < self._generation]
        is_calm = len(serving) + len(coming) == len(self._workers) and not any(
            each.phase is Phase.STARTING or each.replaces for each in coming
        )
        if outdated and is_calm and time.monotonic() >= self._next_start:
            self._start_worker(outdated[0])
        elif is_calm and not coming and self._reloaded_generation != self._generation:
            self._reloaded_generation = self._generation
            logger.info("reloaded all workers")

    def _start_worker(self, replaces: Worker | None) -> None:
        try:
            worker = Worker(self._assignment, self._generation)
        except OSError as error:
            if not self._has_started:
                raise
            logger.error("cannot start a worker: %s", error)
            self._failure_count += 1
            self._next_start = time.monotonic() + restart_delay(self._failure_count, False)
            return
        worker.replaces = replaces
        self._workers.append(worker)


def restart_delay(failure_count: int, has_served: bool) -> float:
    """None after a first failure. A bad call must not keep all callers waiting for long."""
    if failure_count <= 1:
        return 0.0
    longest = _MAX_DELAY_AFTER_CRASH if has_served else _MAX_DELAY_AFTER_FAILED_START
    return min(_FIRST_DELAY * 2.0 ** min(failure_count - 2, 16), longest)


def _check_worker_timeout(seconds: float | None) -> float:
    if seconds is not None and _native.check_seconds(seconds, "worker_timeout") < 1:
        raise InvalidArgument(f"worker_timeout must be at least 1 s, not {seconds}")
    return math.inf if seconds is None else seconds


def _pickle(setup: Callable[[Server], object]) -> bytes:
    if not callable(setup):
        raise TypeError(f"setup must be callable, not {type(setup).__name__}")
    if inspect.iscoroutinefunction(setup):
        raise TypeError("setup must be a plain function, since nothing awaits an async def")
    try:
        return pickle.dumps(setup)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise InvalidArgument(
            "each worker imports setup, so it must be a function at the top level of a module, "
            f"or a functools.partial of one: {error}"
        ) from None
