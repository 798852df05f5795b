"""torch RPC. Only the processes that use it import torch."""

import importlib
import os
import threading
import warnings
from pathlib import Path
from typing import Any

from bench.child import answer
from bench.links import Link
from bench.work import Call, Floats, Vector, echo


def join(address: str, rank: int, world_size: int = 2, channel: str = "basic") -> Any:
    """Returns `torch.distributed.rpc`, in which rank 0 is the "server"."""
    os.environ.update(TP_SOCKET_IFNAME="lo", GLOO_SOCKET_IFNAME="lo")
    warnings.simplefilter("ignore")
    rpc = importlib.import_module("torch.distributed.rpc")
    options = rpc.TensorPipeRpcBackendOptions(
        init_method=address, num_worker_threads=1, _transports=["shm"], _channels=[channel]
    )
    name = f"client{rank}" if rank else "server"
    rpc.init_rpc(name, rank=rank, world_size=world_size, rpc_backend_options=options)
    return rpc


def serve(directory: Path, world_size: int = 2, channel: str = "basic") -> None:
    # A file, because the TCP rendezvous listens on every interface.
    address = f"file://{directory}/rendezvous"
    answer(address)
    join(address, 0, world_size, channel)
    threading.Event().wait()


class TorchRpc(Link[Vector]):
    """Of the transports shm and uv and the channels basic and cma, uses the fastest pair."""

    def serve(self, work: Vector, directory: Path) -> None:
        serve(directory)

    def connect(self, work: Vector, address: str) -> Call:
        rpc = join(address, 1)
        server = rpc.get_worker_info("server")
        return lambda request: rpc.rpc_sync(server, echo, (request,))

    def convert(self, request: Floats) -> Any:
        import torch

        return torch.from_numpy(request)
