"""`serve_workers`."""

from collections.abc import Callable
from typing import Any

from tensorferry._base.closing import GRACE
from tensorferry._base.log import logger
from tensorferry._base.options import Count
from tensorferry._base.reloading import on_sighup
from tensorferry._base.sigterm import Terminated, raising_on_sigterm
from tensorferry._server.server import Server

WORKER_TIMEOUT = 30.0


def serve_workers(
    setup: Callable[[Server], object],
    address: str,
    workers: Count,
    *,
    grace: float = GRACE,
    worker_timeout: float | None = WORKER_TIMEOUT,
    **options: Any,
) -> None:
    """Serves one address from several processes, until Ctrl-C or SIGTERM.

    This process listens once all workers are up, and passes each call to the one that has the least
    outstanding. A worker that dies or hangs is logged with its trace, and started again. SIGHUP
    replaces them one at a time. Raises `FailedPrecondition` if one of the first fails to start.

    Args:
        setup: Gets each worker's `Server`, in a new interpreter, and binds its methods. Like a
            target of `multiprocessing` it must pickle, and the script must call this function
            under `if __name__ == "__main__"`.
        address: As for `Server`.
        workers: How many processes serve.
        grace: How long accepted calls get when the server stops, or their worker is replaced.
        worker_timeout: How long a worker may be frozen, or a handler keep its GIL, before it is
            replaced. None is for ever.
        options: Those of `Server`, such as `token` and `advertise`.
    """
    # Not at the top, because loading multiprocessing would slow every program's start.
    from tensorferry._workers.supervisor import Supervisor

    with (
        Server(address, **options) as server,
        Supervisor(server, setup, workers, grace, worker_timeout, options) as supervisor,
        on_sighup(supervisor.reload),
    ):
        try:
            with raising_on_sigterm():
                supervisor.start()
                logger.info("serving on %s with %d workers", server.address, workers)
                supervisor.run()
        except KeyboardInterrupt:
            logger.warning("interrupted by Ctrl-C (SIGINT); stopping %s", server.address)
        except Terminated:
            logger.warning("received SIGTERM; stopping %s", server.address)
        server.stop(grace)
