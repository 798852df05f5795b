"""`postman`'s servers, clients and queues, on tensorferry's wire.

    server = postman.Server("127.0.0.1:0")
    server.bind("act", policy, batch_size=64)
    server.run()

    client = postman.Client(f"127.0.0.1:{server.port()}")
    client.connect(deadline_sec=10)
    action = client.act(observation)

Handlers get torch tensors. A result comes in the library of the call's first tensor, so a call with
no tensor returns NumPy arrays unless its client was made with `tensors="torch"`.
"""

from tensorferry._base.public import publish as _publish
from tensorferry.compat._postman_client import AsyncClient, Client, Future, Streams
from tensorferry.compat._postman_server import Computation, ComputationQueue, Server

__all__ = [
    "AsyncClient",
    "Client",
    "Computation",
    "ComputationQueue",
    "Future",
    "Server",
    "Streams",
]

_publish(__name__)
