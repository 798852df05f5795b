"""Actor processes play CartPole against one batched policy, which learns from their episodes."""

import os

os.environ["OPENBLAS_NUM_THREADS"] = "1"  # The cores belong to the actors. Set before NumPy loads.

import argparse
import multiprocessing
import signal
import statistics
import time
from collections import deque
from contextlib import suppress

import gymnasium
import numpy as np
from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table

import tensorferry as ferry

HIDDEN = 64
DISCOUNT = 0.99
STEP_SIZE = 0.03
BEST_RETURN = 500
SPREAD = np.array([1.0, 1.0, 0.1, 1.0])  # Typical sizes of the four observations.


class Policy:
    """A two-layer network that gives the chance of pushing right, trained by REINFORCE."""

    def __init__(self, seed: int) -> None:
        self.rng = np.random.default_rng(seed)
        self.weights = (self.rng.normal(0, 0.3, (4, HIDDEN)), np.zeros(HIDDEN))

    def forward(self, obs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        first, second = self.weights
        hidden = np.tanh(obs / SPREAD @ first)
        return hidden, 1 / (1 + np.exp(-hidden @ second))

    def act(self, obs: np.ndarray) -> np.ndarray:
        """Each actor sends float32[4] and gets one action. Here they are rows of one batch."""
        _, chance = self.forward(obs)
        return (self.rng.random(len(obs)) < chance).astype(np.int64)

    def learn(self, observations: list[np.ndarray], actions: list[np.ndarray]) -> list[None]:
        """Takes one step on a batch of episodes. Their lengths differ, so they come as lists."""
        obs, action = np.concatenate(observations), np.concatenate(actions)
        # Every step pays 1, so the reward still to come follows from the number of steps left.
        to_come = np.concatenate([1 - DISCOUNT ** np.arange(len(a), 0, -1) for a in actions])
        to_come[np.repeat([len(a) == BEST_RETURN for a in actions], [len(a) for a in actions])] = 1
        hidden, chance = self.forward(obs)
        push = (action - chance) * (to_come - to_come.mean())
        first, second = self.weights
        d_first = (obs / SPREAD).T @ (np.outer(push, second) * (1 - hidden**2))
        d_second = hidden.T @ push
        step = STEP_SIZE / (np.sqrt((d_first**2).sum() + (d_second**2).sum()) + 1e-8)
        # One assignment, because `act` reads the weights on another thread.
        self.weights = (first + step * d_first, second + step * d_second)
        return [None] * len(actions)


def play(address: str, seed: int) -> None:
    """One actor: a call for every step, and two for every episode."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent, which ends us.
    env = gymnasium.make("CartPole-v1")
    obs, _ = env.reset(seed=seed)
    with ferry.Client(address, connect_timeout=5) as client, suppress(ferry.Unavailable):
        while True:
            observations, actions, latencies, done = [], [], [], False
            while not done:
                start = time.perf_counter()
                action = client.act(obs)
                latencies.append(time.perf_counter() - start)
                observations.append(obs)
                actions.append(int(action))
                obs, _, fell, timed_out, _ = env.step(actions[-1])
                done = fell or timed_out
            client.learn.submit(np.array(observations), np.array(actions))  # Does not wait.
            client.report(len(actions), statistics.median(latencies))
            obs, _ = env.reset()


def watch(server: ferry.Server, episodes: deque[tuple[int, float]], seconds: float) -> None:
    """Shows the figures twice a second: in place on a terminal, and as lines elsewhere."""
    console = Console()
    start = then = time.monotonic()
    before = server.stats()["methods"]["act"]
    with Live(console=console, auto_refresh=False) as live:
        while then - start < seconds:
            time.sleep(0.5)
            now, after = time.monotonic(), server.stats()["methods"]["act"]
            calls, batches = after["rows"] - before["rows"], after["batches"] - before["batches"]
            rate, then, before = calls / (now - then), now, after
            if not (batches and episodes):
                continue
            episode_return, latency = np.mean(episodes.copy(), axis=0)
            figures = {
                "seconds": f"{now - start:.1f}",
                "calls/s": f"{rate:,.0f}",
                "batch size": f"{calls / batches:.1f}",
                "latency": f"{latency * 1e6:,.0f} µs",
                "return": f"{episode_return:.0f}",
            }
            if console.is_terminal:
                table = Table(*figures, f"of {BEST_RETURN}", title="CartPole over tensorferry")
                table.add_row(*figures.values(), ProgressBar(BEST_RETURN, episode_return, width=20))
                live.update(table, refresh=True)
            else:
                print("   ".join(f"{name} {text}" for name, text in figures.items()), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--actors", type=int, default=16, help="actor processes (default: 16)")
    parser.add_argument("--seconds", type=float, default=30, help="time to play (default: 30)")
    parser.add_argument("--seed", type=int, default=0, help="for the policy and the games")
    options = parser.parse_args()
    if options.actors < 1:
        parser.error("--actors must be at least 1")

    policy = Policy(options.seed)
    episodes: deque[tuple[int, float]] = deque(maxlen=32)
    with ferry.Server("127.0.0.1:0") as server, suppress(KeyboardInterrupt):
        server.bind("act", policy.act, batch_size=options.actors)
        server.bind("learn", policy.learn, batch_size=16, collate="list", max_wait=1.0)
        server.bind("report", lambda steps, latency: episodes.append((steps, latency)))
        server.start()
        fork = multiprocessing.get_context("fork")
        try:
            for index in range(options.actors):
                fork.Process(target=play, args=(server.address, options.seed + index)).start()
            watch(server, episodes, options.seconds)
        finally:
            for actor in fork.active_children():
                actor.terminate()
                actor.join()


if __name__ == "__main__":
    main()
