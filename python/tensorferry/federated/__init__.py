"""Federated rounds: map a function over many clients' data, and reduce the results.

with ferry.federated.Runtime() as fed:
    data = fed.at_clients([d0, d1, d2])
    updates = fed.map(train, fed.broadcast(weights), data)
    weights = fed.mean(updates, weight=fed.at_clients([5, 3, 9])).get()
"""

from tensorferry._base.public import publish as _publish
from tensorferry.federated._placed import AtClients, AtServer
from tensorferry.federated._runtime import Runtime

__all__ = ["AtClients", "AtServer", "Runtime"]

_publish(__name__)
