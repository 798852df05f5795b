"""Robots that ask one policy for actions, each with two images, a state and a prompt."""

import time
from typing import Any

import numpy as np

import tensorferry as ferry
from bench.child import answer, orders
from bench.links import LOOPBACK
from bench.links.ours import connect
from bench.work import WrongResult

STEP_SECONDS = 0.01  # An accelerator's time for a batch of any size.
MAX_WAIT_SECONDS = 0.02
STATE = ferry.Spec((8,), "float32")


def _code(prompt: Any) -> int:
    return sum(prompt.encode()) if isinstance(prompt, str) else int(prompt.sum())


def _policy(obs: dict[str, Any]) -> Any:
    time.sleep(STEP_SECONDS)
    prompts = [obs["prompt"]] if isinstance(obs["prompt"], str) else obs["prompt"]
    pixels = obs["image"][:, 0, 0, :1] + obs["wrist_image"][:, 0, 0, :1]
    return obs["state"] + pixels + np.array([[_code(each)] for each in prompts], np.float32)


def serve(batch_size: int, options: dict[str, Any]) -> None:
    with ferry.Server(f"{LOOPBACK}:0") as server:
        server.bind("act", _policy, batch_size, max_wait=MAX_WAIT_SECONDS, returns=STATE, **options)
        server.start()
        answer(server.address)
        server.wait()


def act(address: str, number: int, prompt: str, as_tokens: bool) -> None:
    """For each order of a number, calls that often and checks each action."""
    call = connect(address)["act"]
    obs = {
        "image": np.full((224, 224, 3), number, np.uint8),
        "wrist_image": np.full((224, 224, 3), 2 * number, np.uint8),
        "state": np.arange(8, dtype=np.float32),
        "prompt": np.array(list(prompt.encode())) if as_tokens else prompt,
    }
    expected = np.arange(8) + 3 * number + _code(prompt)
    answer("ready")
    for calls in orders():
        for _ in range(calls):
            if not np.array_equal(call(obs), expected):
                raise WrongResult(f"robot {number} got an action that is not its own")
        answer("done")
