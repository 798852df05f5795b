"""Every row, by the name that the command line knows. A row's docstring states its method."""

from collections.abc import Callable

from bench.results import Figure, Run
from bench.rows import (
    calls,
    clusters,
    dialects,
    executor,
    federated,
    groups,
    meters,
    models,
    replay,
    resources,
)

ROWS: dict[str, Callable[[Run], list[Figure]]] = {
    "small": calls.small,
    "small-c": calls.small_c,
    "small-tcp": calls.small_tcp,
    "signature": calls.signature,
    "large": calls.large,
    "large-tcp": calls.large_tcp,
    "large-tls": calls.large_tls,
    "nest": calls.nest,
    "mlp16": calls.mlp16,
    "mlp64": calls.mlp64,
    "busy": calls.busy,
    "aio": calls.aio,
    "grpc-tensorflow": dialects.tensorflow,
    "grpc-mlp": dialects.mlp,
    "ferryd-model": models.real_model,
    "ferryd-mlp": models.mlp,
    "replay-sample": replay.sample,
    "replay-add": replay.add,
    "replay-remote": replay.remote_add,
    "replay-frames": replay.frames,
    "replay-memory": replay.memory,
    "weights": replay.model_store,
    "chain": executor.chain,
    "remote-eager": clusters.remote_eager,
    "federated": federated.round_time,
    "federated-memory": federated.memory,
    "all-reduce": groups.all_reduce,
    "meter-update": meters.update,
    "meter-sync": meters.sync_embedded,
    "meter-sync-gloo": meters.sync_gloo,
    "idle": resources.idle,
    "soak": resources.soak,
}
