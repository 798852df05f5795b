"""torch RPC, for an echo with one client. Only the processes that use it import torch."""

import importlib
import os
import threading
import warnings
from pathlib import Path
from typing import Any

from bench.child import answer
from bench.links import Link
from bench.work import Call, Floats, Vector, echo


class TorchRpc(Link[Vector]):
    """Of the transports shm and uv and the channels basic and cma, uses the fastest pair."""

    def _join(self, name: str, rank: int, address: str) -> Any:
        os.environ.update(TP_SOCKET_IFNAME="lo", GLOO_SOCKET_IFNAME="lo")
        warnings.simplefilter("ignore")
        rpc = importlib.import_module("torch.distributed.rpc")
        options = rpc.TensorPipeRpcBackendOptions(
            init_method=address,
            num_worker_threads=1,
            _transports=["shm"],
            _channels=["basic"],
        )
        rpc.init_rpc(name, rank=rank, world_size=2, rpc_backend_options=options)
        return rpc

    def serve(self, work: Vector, directory: Path) -> None:
        # A file, because the TCP rendezvous listens on every interface.
        address = f"file://{directory}/rendezvous"
        answer(address)
        self._join("server", 0, address)
        threading.Event().wait()

    def connect(self, work: Vector, address: str) -> Call:
        rpc = self._join("client", 1, address)
        server = rpc.get_worker_info("server")
        return lambda request: rpc.rpc_sync(server, echo, (request,))

    def convert(self, request: Floats) -> Any:
        import torch

        return torch.from_numpy(request)
