"""Batched calls on nested tensors between processes and machines.

    import tensorferry as ferry

    with ferry.Server("127.0.0.1:0") as server:
        server.bind("act", policy, batch_size=64)
        server.start()
        with ferry.Client(server.address) as client:
            action = client.act(observation)

Times are seconds. Every call that can block takes `timeout=` and yields to Ctrl-C.
"""

from tensorferry import _hooks, _native, _public, engines, federated, meters, ops
from tensorferry._client import Client
from tensorferry._cluster import Cluster
from tensorferry._computation import Computation, computation
from tensorferry._devices import device
from tensorferry._errors import (
    AlreadyExists,
    Cancelled,
    Code,
    DataLoss,
    DeadlineExceeded,
    Error,
    FailedPrecondition,
    InvalidArgument,
    NotFound,
    QueueClosed,
    RemoteError,
    ResourceExhausted,
    Unauthenticated,
    Unavailable,
)
from tensorferry._events import TraceEvent
from tensorferry._executor import Executor
from tensorferry._fifo import FifoQueue
from tensorferry._files import load, save
from tensorferry._future import Future
from tensorferry._group import Group
from tensorferry._model_store import ModelStore
from tensorferry._native import Batch, features
from tensorferry._optimizers import Adam, Sgd
from tensorferry._parameter_servers import parameter_servers
from tensorferry._queue import BatchQueue
from tensorferry._ref import Ref
from tensorferry._replay import Replay
from tensorferry._server import Server
from tensorferry._session import Session, default_session
from tensorferry._spec import Spec
from tensorferry._tape import GradientTape
from tensorferry._tls import Tls
from tensorferry._variable import Variable
from tensorferry._variable_sets import (
    apply_gradients,
    read_variables,
    restore_variables,
    save_variables,
)

__version__: str = _native.VERSION

__all__ = [
    "Adam",
    "AlreadyExists",
    "Batch",
    "BatchQueue",
    "Cancelled",
    "Client",
    "Cluster",
    "Code",
    "Computation",
    "DataLoss",
    "DeadlineExceeded",
    "Error",
    "Executor",
    "FailedPrecondition",
    "FifoQueue",
    "Future",
    "GradientTape",
    "Group",
    "InvalidArgument",
    "ModelStore",
    "NotFound",
    "QueueClosed",
    "Ref",
    "RemoteError",
    "Replay",
    "ResourceExhausted",
    "Server",
    "Session",
    "Sgd",
    "Spec",
    "Tls",
    "TraceEvent",
    "Unauthenticated",
    "Unavailable",
    "Variable",
    "apply_gradients",
    "computation",
    "default_session",
    "device",
    "engines",
    "features",
    "federated",
    "load",
    "meters",
    "ops",
    "parameter_servers",
    "read_variables",
    "restore_variables",
    "save",
    "save_variables",
]

_hooks.install()
_public.publish(__name__)
