"""An LSTM policy behind three servers, and the clients that step through it."""

import itertools
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import zmq

import tensorferry as ferry
from bench.child import answer, orders
from bench.links import LOOPBACK
from bench.links.ours import connect
from bench.links.pyzmq import Zmq, open_socket, serve_batches
from bench.work import Call, Floats, Mlp, Vector, WrongResult

INPUTS, UNITS, OUTPUTS, BATCH_SIZE = 128, 256, 8, 64
State = tuple[Floats, Floats]
Step = Callable[[Floats, State], tuple[Floats, State]]


def make_lstm() -> Step:
    random = np.random.default_rng(0)
    gates = random.standard_normal((INPUTS + UNITS, 4 * UNITS), np.float32) / np.float32(UNITS**0.5)
    head = random.standard_normal((UNITS, OUTPUTS), np.float32) / np.float32(UNITS**0.5)

    def step(obs: Floats, state: State) -> tuple[Floats, State]:
        hidden, cell = state
        # A sigmoid is half of 1 plus a tanh, so one call serves all four gates.
        squashed = np.tanh(np.concatenate((obs, hidden), axis=1) @ gates)
        opened = squashed[:, : 3 * UNITS] * np.float32(0.5) + np.float32(0.5)
        cell = opened[:, :UNITS] * cell + opened[:, UNITS : 2 * UNITS] * squashed[:, 3 * UNITS :]
        hidden = opened[:, 2 * UNITS :] * np.tanh(cell)
        return hidden @ head, (hidden, cell)

    return step


def zeros(*rows: int) -> State:
    return np.zeros((*rows, UNITS), np.float32), np.zeros((*rows, UNITS), np.float32)


def serve(is_recurrent: bool) -> None:
    step = make_lstm()
    hidden, cell = zeros(BATCH_SIZE)

    def step_from_zeros(obs: Floats) -> Floats:
        return step(obs, (hidden[: len(obs)], cell[: len(obs)]))[0]

    with ferry.Server(f"{LOOPBACK}:0") as server:
        if is_recurrent:
            server.bind("act", step, batch_size=BATCH_SIZE, state=zeros())
        else:
            server.bind("act", step_from_zeros, batch_size=BATCH_SIZE)
        server.start()
        answer(server.address)
        server.wait()


def serve_zmq(directory: Path, clients: int) -> None:
    """Batches what waits. The states are rows of two arrays, taken and put back in one go."""
    step = make_lstm()
    socket = open_socket(zmq.ROUTER)
    socket.bind(f"ipc://{directory}/zmq")
    answer(socket.getsockopt_string(zmq.LAST_ENDPOINT))
    hidden, cell = zeros(clients)
    places: dict[bytes, int] = {}

    def act(inputs: Any, callers: list[bytes]) -> Any:
        own = np.array([places.setdefault(caller, len(places)) for caller in callers])
        outputs, (hidden[own], cell[own]) = step(inputs, (hidden.take(own, 0), cell.take(own, 0)))
        return outputs

    serve_batches(socket, act, INPUTS, BATCH_SIZE)


def open_sequence(address: str) -> Call:
    return connect(address)["act"].open()


def open_method(address: str) -> Call:
    return connect(address)["act"]


def open_zmq(address: str) -> Call:
    return Zmq().connect(Mlp(), address)  # Any batched work gets a DEALER.


def count_steps(open_call: Callable[[str], Call], address: str, seed: int, remembers: bool) -> None:
    """As `loads.count_calls`. After each order it checks every reply against the network alone."""
    call, step, state = open_call(address), make_lstm(), zeros(1)
    requests = Vector(INPUTS).requests(32, seed)
    answer("ready")
    for start, end in orders():
        count = 0
        replies: list[Any] = []
        for request in itertools.cycle(requests):
            replies.append(call(request))
            now = time.monotonic()
            if now >= end:
                break
            count += now >= start
        time.sleep(0.02)  # The check must not take a core from the others' last calls.
        expected = []
        for request, _ in zip(itertools.cycle(requests), replies):
            output, new_state = step(request[None], state)
            state = new_state if remembers else state
            expected.append(output[0])
        if not np.allclose(replies, expected, rtol=0, atol=1e-4):
            raise WrongResult("the LSTM's replies differ from those of the network run alone")
        answer(count)
