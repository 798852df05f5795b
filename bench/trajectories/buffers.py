"""Buffers of windows behind one interface: ours, and each peer at its best settings.

Each imports its library only when it is used, since Reverb has an environment of its own.
"""

import itertools
import logging
import os
import signal
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import Any

from bench.child import answer
from bench.links import LOOPBACK
from bench.trajectories import namespaces
from bench.trajectories.steps import Tape, Windows

ALPHA, BETA = 0.6, 0.4
TABLE = "steps"

# Appends a step, and is told whether that ends its episode.
Append = Callable[[Any, bool], object]
# Returns the steps, and a mask or None.
Sample = Callable[[], tuple[Any, Any]]


class Buffer(ABC):
    """Is pickled to the processes that use it. `capacity` counts steps."""

    def __init__(self, windows: Windows, capacity: int) -> None:
        self.windows, self.capacity = windows, capacity

    @abstractmethod
    def prepare(self, tape: Tape) -> None:
        """Fills it in the way that makes samples fastest."""

    @abstractmethod
    def sampler(self, tape: Tape, count: int) -> Sample: ...


class Served(Buffer):
    @abstractmethod
    def writer(self) -> tuple[Append, Callable[[], object]]:
        """A way to append, and a way to wait until the buffer has it all."""

    def fill(self, tape: Tape, count: int) -> None:
        """Appends `count` steps, and the rest of the last one's episode."""
        append, flush = self.writer()
        for number, (step, last) in enumerate(tape.steps(), 1):
            append(step, last)
            if last and number >= count:
                break
        flush()

    def prepare(self, tape: Tape) -> None:
        self.fill(tape, self.capacity)

    @abstractmethod
    def serve(self, directory: Path) -> None:
        """Answers the parent with an address, and serves for ever."""

    @abstractmethod
    def connect(self, address: Any) -> None: ...


class Ours(Served):
    """Is local, unless it has connected."""

    _replay: Any = None

    def _open(self) -> Any:
        import tensorferry as ferry

        if self._replay is None:
            self._replay = ferry.TrajectoryReplay(
                self.capacity, self.windows.length, self.windows.stride, seed=0
            )
        return self._replay

    def serve(self, directory: Path) -> None:
        import tensorferry as ferry

        with ferry.Server(f"{LOOPBACK}:0") as server:
            server.mount(TABLE, self._open())
            server.start()
            answer(server.address)
            server.wait()

    def connect(self, address: Any) -> None:
        import tensorferry as ferry

        self._replay = ferry.TrajectoryReplay.connect(ferry.Client(address), TABLE)

    def writer(self) -> tuple[Append, Callable[[], object]]:
        writer = self._open().writer()
        return writer.append, writer.flush

    def sampler(self, tape: Tape, count: int) -> Sample:
        replay = self._open()
        return lambda: replay.sample(count)[:2]


class Reverb(Served):
    """A prioritized table, and batches from a TrajectoryDataset.

    Its plain Writer is faster than its two newer ones. Delta encoding makes that faster still and
    the table smaller. Samples are fastest from a TrajectoryWriter's chunks, which begin where
    windows do.
    """

    def _import(self) -> Any:
        os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"
        import reverb  # type: ignore[import-not-found]

        return reverb

    def serve(self, directory: Path) -> None:
        namespaces.isolate()  # It listens on every interface.
        reverb = self._import()
        table = reverb.Table(
            TABLE,
            sampler=reverb.selectors.Prioritized(ALPHA),
            remover=reverb.selectors.Fifo(),
            max_size=self.capacity // self.windows.stride,
            rate_limiter=reverb.rate_limiters.MinSize(1),
        )
        checkpointer = reverb.checkpointers.DefaultCheckpointer(str(directory))
        server = reverb.Server([table], checkpointer=checkpointer)
        answer((os.getpid(), f"{LOOPBACK}:{server.port}"))
        signal.pause()

    def connect(self, address: Any) -> None:
        pid, self._address = address
        namespaces.join(pid)
        self._writers: list[Any] = []  # One that is dropped complains.

    def writer(self) -> tuple[Append, Callable[[], object]]:
        length, stride = self.windows.length, self.windows.stride
        client = self._import().Client(self._address)
        writer = client.writer(length, delta_encoded=True, chunk_length=stride)
        self._writers.append(writer)
        count = 0

        def append(step: Any, last: bool) -> None:
            nonlocal count
            writer.append(step)
            count += 1
            if count >= length and (count - length) % stride == 0:
                writer.create_item(TABLE, length, 1.0)
            if last:
                count = 0

        return append, writer.flush

    def prepare(self, tape: Tape) -> None:
        length, stride = self.windows.length, self.windows.stride
        chunk_length = stride if stride > 1 else length
        with self._import().Client(self._address).trajectory_writer(length) as writer:
            for key in tape.columns:
                writer.configure((key,), num_keep_alive_refs=length, max_chunk_length=chunk_length)
            for step, last in itertools.islice(tape.steps(), self.capacity):
                writer.append(step)
                count = writer.episode_steps
                if count >= length and (count - length) % stride == 0:
                    window = {key: column[-length:] for key, column in writer.history.items()}
                    writer.create_item(TABLE, 1.0, window)
                if last:
                    writer.end_episode()

    def sampler(self, tape: Tape, count: int) -> Sample:
        dataset = self._import().TrajectoryDataset(
            self._address,
            TABLE,
            dtypes={key: column.dtype for key, column in tape.columns.items()},
            shapes=self._shapes(tape),
            max_in_flight_samples_per_worker=2 * count,
        )
        batches = iter(dataset.batch(count))
        return lambda: (next(batches).data, None)

    def _shapes(self, tape: Tape) -> dict[str, Any]:
        import tensorflow as tf  # type: ignore[import-untyped]

        return {
            key: tf.TensorShape((self.windows.length, *column.shape[1:]))
            for key, column in tape.columns.items()
        }


class TorchRl(Buffer):
    """Preallocated tensors and a SliceSampler that caches its episodes. It has no priorities."""

    def prepare(self, tape: Tape) -> None:
        os.environ["PYTHONWARNINGS"] = "ignore:resource_tracker"
        import torch
        from tensordict import TensorDict

        sys.setdlopenflags(os.RTLD_LAZY)
        from torchrl.data import LazyTensorStorage, ReplayBuffer, SliceSampler

        logging.getLogger("torchrl").setLevel(logging.WARNING)
        sampler = SliceSampler(
            slice_len=self.windows.length, end_key="last", truncated_key=None, cache_values=True
        )
        self._buffer = ReplayBuffer(storage=LazyTensorStorage(self.capacity), sampler=sampler)
        columns = tape.columns | {"last": tape.last}
        lap = TensorDict({key: torch.from_numpy(columns[key]) for key in columns}, len(tape.last))
        for _ in range(self.capacity // len(tape.last)):
            self._buffer.extend(lap)

    def sampler(self, tape: Tape, count: int) -> Sample:
        length = self.windows.length
        return lambda: (self._buffer.sample(count * length).view(count, length), None)
