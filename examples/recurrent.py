"""A recurrent policy learns to remember a cue, with each actor's memory kept on the server.

An episode shows one of four cues, then noise for 3 to 9 steps, and then asks for the cue. Without
memory a policy is right 25% of the time.
"""

import argparse
import multiprocessing
import signal
import statistics
import threading
import time
from collections import deque
from contextlib import suppress

import numpy as np
import torch

import tensorferry as ferry

CUES, HIDDEN, ENVS = 4, 48, 32
FEATURES = CUES + 2  # The cue, noise, and whether this step asks.
SHORTEST, LONGEST = 5, 11


class Corridors:
    """`ENVS` environments, each of which starts its next episode as soon as one ends."""

    def __init__(self, seed: int) -> None:
        self.rng = np.random.default_rng(seed)
        self.episode = np.zeros((ENVS, LONGEST, FEATURES), np.float32)
        self.cue, self.last, self.time = np.zeros((3, ENVS), np.int64)
        self.restart(np.ones(ENVS, bool))

    def restart(self, done: np.ndarray) -> None:
        rows = np.flatnonzero(done)
        self.cue[rows] = self.rng.integers(CUES, size=len(rows))
        self.last[rows] = self.rng.integers(SHORTEST - 1, LONGEST, size=len(rows))
        self.time[rows] = 0
        self.episode[rows] = 0
        self.episode[rows, :, CUES] = self.rng.normal(size=(len(rows), LONGEST))
        self.episode[rows, 0, self.cue[rows]] = 1
        self.episode[rows, self.last[rows], CUES + 1] = 1

    def observe(self) -> np.ndarray:
        return self.episode[np.arange(ENVS), self.time]

    def step(self, action: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns which episodes have ended, and each one's reward."""
        done = self.time == self.last
        self.time += 1
        return done, done & (action == self.cue)


class Policy:
    """A GRU, trained by REINFORCE."""

    def __init__(self) -> None:
        self.memory = torch.nn.GRU(FEATURES, HIDDEN, batch_first=True)
        self.memory.bias_hh_l0.data[HIDDEN : 2 * HIDDEN] = 2  # At first it forgets slowly.
        self.head = torch.nn.Linear(HIDDEN, CUES)
        weights = [*self.memory.parameters(), *self.head.parameters()]
        self.optimizer = torch.optim.Adam(weights, lr=0.02)
        self.lock = threading.Lock()  # `act` and `learn` run on threads of their own.
        self.rewards: deque[float] = deque([1 / CUES] * 10, maxlen=10)

    def act(self, obs: torch.Tensor, state: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The rows are environments of several actors, and each has its own state."""
        with self.lock, torch.no_grad():
            output, state = self.memory(obs[:, None], state)
            return torch.multinomial(self.head(output[:, 0]).softmax(1), 1)[:, 0], state

    def learn(
        self, obs: torch.Tensor, last: torch.Tensor, action: torch.Tensor, reward: torch.Tensor
    ) -> None:
        """Takes one step on whole episodes, of which only the last action counts."""
        output, _ = self.memory(obs)
        logits = self.head(output[torch.arange(len(obs)), last])
        choice = torch.distributions.Categorical(logits=logits)
        advantage = reward.float() - reward.float().mean()
        self.optimizer.zero_grad()
        (-choice.log_prob(action) * advantage - 0.22 * choice.entropy()).mean().backward()
        with self.lock:
            self.optimizer.step()
        self.rewards.append(reward.float().mean().item())


def play(address: str, seed: int) -> None:
    """One actor. It never sees its state, and only says which episodes have ended."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent, which ends us.
    envs = Corridors(seed)
    with ferry.Client(address) as client, client.act.open() as act, suppress(ferry.Unavailable):
        while True:
            ended = []
            for _ in range(32):
                action = act(envs.observe())
                done, reward = envs.step(action)
                ended.append([part[done] for part in (envs.episode, envs.last, action, reward)])
                envs.restart(done)
                act.reset(rows=done)
            client.learn(*map(np.concatenate, zip(*ended, strict=True)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--actors", type=int, default=4, help="actor processes (default: 4)")
    parser.add_argument("--seconds", type=float, default=120, help="at most (default: 120)")
    options = parser.parse_args()
    if options.actors < 1:
        parser.error("--actors must be at least 1")

    torch.set_num_threads(1)
    torch.manual_seed(0)
    policy = Policy()
    with ferry.Server("127.0.0.1:0", tensors="torch") as server, suppress(KeyboardInterrupt):
        server.bind(
            "act",
            policy.act,
            batch_size=options.actors * ENVS,
            collate="concat",
            state=torch.zeros(1, HIDDEN),  # One environment's: (layers, hidden).
            in_axes={"state": 1},  # A GRU wants (layers, batch, hidden).
        )
        server.bind("learn", policy.learn)
        server.start()
        fork = multiprocessing.get_context("fork")
        try:
            for seed in range(options.actors):
                fork.Process(target=play, args=(server.address, seed)).start()
            start, right = time.monotonic(), 0.0
            while right < 0.9 and time.monotonic() - start < options.seconds:
                time.sleep(0.5)
                right = statistics.mean(policy.rewards.copy())
                stats = server.stats()["methods"]["act"]
                print(
                    f"{stats['rows']:,} steps in {stats['sequences']} sequences: {right:.0%} right"
                )
        finally:
            for actor in fork.active_children():
                actor.terminate()
                actor.join()


if __name__ == "__main__":
    main()
