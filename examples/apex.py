"""Ape-X on CartPole: actors fill a remote prioritized replay, and pull weights from its learner.

Halfway through, the learner is killed. A new one resumes from the checkpoint, and the actors carry
on with it.
"""

import argparse
import copy
import logging
import multiprocessing
import signal
import statistics
import sys
import tempfile
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

import gymnasium
import numpy as np
import torch
from matplotlib.figure import Figure
from rich.progress import MofNCompleteColumn, Progress, TimeElapsedColumn

import tensorferry as ferry

DISCOUNT = 0.99
HORIZON = 12  # The rewards that a transition sums up.
ROLLOUT = 64  # Transitions in an actor's turn.
UPDATES_A_TURN = 10
WARM_UP = 1000  # Transitions before the first update.
BATCH_SIZE = 64
LEARNING_RATE = 2e-3
TARGET_PERIOD = 50
CHECKPOINT_PERIOD = 400
SPREAD = torch.tensor([0.2, 0.3, 0.05, 0.5])  # Typical sizes of the four observations.

Transitions = dict[str, torch.Tensor]


class Network(torch.nn.Module):
    """A dueling network for the values of the two actions."""

    def __init__(self) -> None:
        super().__init__()
        self.layers = torch.nn.Sequential(
            torch.nn.Linear(4, 128),
            torch.nn.ReLU(),
            torch.nn.Linear(128, 128),
            torch.nn.ReLU(),
            torch.nn.Linear(128, 2),
        )

    def forward(self, obs: torch.Tensor) -> torch.Tensor:
        value, advantage = self.layers(obs / SPREAD).unbind(-1)
        return torch.stack([value - advantage, value + advantage], -1)

    @torch.no_grad()
    def choose(self, obs: np.ndarray) -> int:
        return int(self(torch.from_numpy(obs)).argmax())


def td_errors(network: Network, target: Network, batch: Transitions) -> torch.Tensor:
    """Double Q-learning: `network` picks the next action, and `target` says what it is worth."""
    with torch.no_grad():
        best = network(batch["next_obs"]).argmax(1, keepdim=True)
        later = target(batch["next_obs"]).gather(1, best).squeeze(1)
    values = network(batch["obs"]).gather(1, batch["action"][:, None]).squeeze(1)
    return batch["reward"] + batch["discount"] * later - values


def priorities_of(errors: torch.Tensor) -> torch.Tensor:
    return errors.abs() + 1e-3  # An item with priority 0 would never be drawn again.


def learn(folder: Path, monitor: ferry.Client, steps: int, seed: int) -> None:
    """The learner. It owns the replay and the weights, and serves both."""
    torch.manual_seed(seed)
    network = Network()
    optimizer = torch.optim.Adam(network.parameters(), fused=True)
    if (folder / "learner").exists():
        saved = ferry.load(folder / "learner", tensors="torch")
        network.load_state_dict(saved["network"])
        optimizer.load_state_dict(saved["optimizer"])
        step = saved["step"]
        replay = ferry.Replay.load(folder / "replay")
        monitor.report("resumed", (step, len(replay)))
    else:
        step = 0
        replay = ferry.Replay(100_000, alpha=0.6, beta=0.4, seed=seed)
    target = copy.deepcopy(network)

    store = ferry.ModelStore()
    turns = ferry.BatchQueue(1)
    server = ferry.Server(f"unix:{folder}/socket")
    server.mount("replay", replay)
    server.mount("model", store)
    server.bind_queue("take_turn", turns)
    server.start()

    while step < steps:
        # An actor plays once for every few updates, so neither side outruns the other.
        store.publish(network.state_dict())
        turns.get().reply(None)
        if len(replay) < WARM_UP:
            continue

        optimizer.param_groups[0]["lr"] = LEARNING_RATE * (1 - step / steps)
        for _ in range(UPDATES_A_TURN):
            batch, ids, weights = replay.sample(BATCH_SIZE, tensors="torch")
            errors = td_errors(network, target, batch)
            optimizer.zero_grad()
            (weights * errors**2).mean().backward()
            optimizer.step()
            replay.update_priorities(ids, priorities_of(errors))
        step += UPDATES_A_TURN

        if step % TARGET_PERIOD == 0:
            target.load_state_dict(network.state_dict())
        if step % CHECKPOINT_PERIOD == 0 or step >= steps:
            replay.save(folder / "replay")  # First, so that it exists whenever the other does.
            state = {"network": network.state_dict(), "optimizer": optimizer.state_dict()}
            ferry.save(folder / "learner", {"step": step, **state})
        monitor.report("step", step)
    server.stop(grace=0)


def explore(
    network: Network, epsilon: float, seed: int, on_episode: Callable[[int], object]
) -> Iterator[dict[str, np.ndarray]]:
    """Plays for ever, and yields transitions over up to HORIZON steps."""
    env, random = gymnasium.make("CartPole-v1"), np.random.default_rng(seed)
    obs, _ = env.reset(seed=seed)
    recent: deque[tuple[np.ndarray, int]] = deque()
    length = 0
    while True:
        action = int(random.integers(2)) if random.random() < epsilon else network.choose(obs)
        recent.append((obs, action))
        obs, _, fell, timed_out, _ = env.step(action)
        length += 1
        while len(recent) == HORIZON or (recent and (fell or timed_out)):
            discount = DISCOUNT ** len(recent)
            first_obs, first_action = recent.popleft()
            yield {
                "obs": first_obs,
                "action": np.int64(first_action),
                "reward": np.float32(10 * (1 - discount)),  # Every step pays 0.1.
                "discount": np.float32(0 if fell else discount),
                "next_obs": obs,
            }
        if fell or timed_out:
            on_episode(length)
            (obs, _), length = env.reset(), 0


def act(folder: Path, monitor: ferry.Client, epsilon: float, seed: int) -> None:
    """An actor. Its client finds a restarted learner by itself."""
    logging.getLogger("tensorferry").setLevel(logging.ERROR)  # Or it would log each such wait.
    client = ferry.Client(f"unix:{folder}/socket", tensors="torch")
    replay = ferry.Replay.connect(client, "replay")
    store = ferry.ModelStore.connect(client, "model")
    network, version = Network(), 0
    transitions = explore(network, epsilon, seed, lambda n: monitor.report("episode", n))
    while True:
        try:
            client.take_turn()
            if newer := store.poll(newer_than=version):
                version, weights = newer
                network.load_state_dict(weights)
            batch = torch.utils.data.default_collate(list(islice(transitions, ROLLOUT)))
            replay.add_batch(batch, priorities_of(td_errors(network, network, batch)))
        except ferry.Unavailable:
            monitor.report("lost", None)  # Raises, and so ends us, if the monitor is gone too.


@dataclass
class History:
    returns: list[int] = field(default_factory=list)  # Of every episode. A step scores 1.
    killed_after: int | None = None  # Episodes.


def start(function: Callable[..., None], *args: object) -> multiprocessing.Process:
    def run() -> None:
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent, which ends us.
        function(*args)

    process = multiprocessing.get_context("fork").Process(target=run, name=function.__name__)
    process.start()
    return process


def train(options: argparse.Namespace, folder: Path, progress: Progress) -> History:
    """Starts the processes, follows their reports, and kills the learner once."""
    reports = ferry.BatchQueue(1)
    server = ferry.Server("127.0.0.1:0")
    server.bind_queue("report", reports, collate="list")
    server.start()
    monitor = ferry.Client(server.address)

    learner = start(learn, folder, monitor, options.steps, options.seed)
    actors = [
        start(act, folder, monitor, epsilon, options.seed + index)
        for index, epsilon in enumerate(np.geomspace(0.4, 0.01, options.actors))
    ]
    history = History()
    task = progress.add_task("warming up", total=options.steps)
    while learner.exitcode != 0:
        for process in (learner, *actors):
            if process.exitcode:
                sys.exit(f"the process that runs {process.name}() failed")
        with suppress(ferry.DeadlineExceeded), reports.get(timeout=0.2) as report:
            match report.inputs:
                case ["episode"], [length]:
                    history.returns.append(length)
                case ["step"], [step] if history.killed_after is None and step > options.steps / 2:
                    learner.kill()
                    learner.join()
                    history.killed_after = len(history.returns)
                    progress.print(f"Killed the learner at step {step} (status {learner.exitcode})")
                    learner = start(learn, folder, monitor, options.steps, options.seed)
                case ["step"], [step]:
                    text = f"return {statistics.mean(history.returns[-20:] or [0]):3.0f}"
                    progress.update(task, completed=step, description=text, refresh=True)
                case ["resumed"], [(step, size)]:
                    progress.print(f"A new one resumed from step {step} with {size} transitions")
            report.reply([None])
    end_children()  # Before the server goes, which they would complain of.
    return history


def end_children() -> None:
    for process in multiprocessing.active_children():
        process.kill()
        process.join()


def evaluate(checkpoint: Path, episodes: int = 10) -> float:
    """The mean return of the saved network, with no exploration."""
    network = Network()
    network.load_state_dict(ferry.load(checkpoint, tensors="torch")["network"])
    returns: list[int] = []
    transitions = explore(network, epsilon=0, seed=1000, on_episode=returns.append)
    while len(returns) < episodes:
        next(transitions)
    return statistics.mean(returns)


def plot(history: History, path: Path) -> None:
    steps = np.cumsum([0, *history.returns])
    means = [statistics.mean(history.returns[max(n - 20, 0) : n]) for n in range(1, len(steps))]
    figure = Figure(figsize=(8, 4.5), layout="constrained")
    axes = figure.subplots()
    axes.plot(steps[1:], history.returns, ".", color="lightsteelblue", label="an actor's episode")
    axes.plot(steps[1:], means, label="mean of the last 20")
    axes.axvline(steps[history.killed_after], color="firebrick", ls="--", label="learner killed")
    axes.set(title="Ape-X on CartPole", xlabel="steps of all actors", ylabel="return")
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--actors", type=int, default=4, help="actor processes (default: 4)")
    parser.add_argument("--steps", type=int, default=6000, help="learner updates (default: 6000)")
    parser.add_argument("--seed", type=int, default=0, help="for the network and the games")
    parser.add_argument("--plot", type=Path, default="apex.png", help="default: apex.png")
    options = parser.parse_args()
    if options.actors < 1:
        parser.error("--actors must be at least 1")
    if options.steps < 2 * CHECKPOINT_PERIOD:
        parser.error(f"--steps must be at least {2 * CHECKPOINT_PERIOD}, for a checkpoint halfway")
    if not options.plot.parent.is_dir():
        parser.error(f"--plot: there is no folder {options.plot.parent}")

    torch.set_num_threads(1)  # The cores belong to the processes.
    columns = *Progress.get_default_columns()[:2], MofNCompleteColumn(), TimeElapsedColumn()
    with tempfile.TemporaryDirectory() as folder:
        try:
            # With no thread of its own, the display cannot hold a lock while we fork.
            with Progress(*columns, auto_refresh=False, redirect_stderr=False) as progress:
                history = train(options, Path(folder), progress)
        except KeyboardInterrupt:
            sys.exit(130)
        finally:
            end_children()
        print(f"Mean return without exploration: {evaluate(Path(folder, 'learner')):.0f} of 500")
    plot(history, options.plot)
    print(f"Saved {options.plot}")


if __name__ == "__main__":
    main()
