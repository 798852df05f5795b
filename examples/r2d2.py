"""R2D2: a recurrent Q-network learns from windows of steps, on a task that needs memory.

An episode shows one of four cues, then noise for 3 to 9 steps, and then asks for the cue. Without
memory a policy is right 25% of the time. The learner serves the actors' policy and their replay.
Halfway through it is killed, a new one resumes from the checkpoint, and the actors carry on.
"""

import argparse
import copy
import logging
import multiprocessing
import signal
import statistics
import sys
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure
from rich.progress import MofNCompleteColumn, Progress, TimeElapsedColumn

import tensorferry as ferry

ENVS = 8  # Of each actor.
CUES, SHORTEST, LONGEST = 4, 5, 11
REPORT_PERIOD, CHECKPOINTS = 10, 5
EVALUATED_STEPS = 27_000  # At most, of an episode: half an hour of Atari.

Steps = dict[str, torch.Tensor]


@dataclass(frozen=True)
class Task:
    """A window has `burn_in` steps that only refresh the stored state, `trained` steps that are
    learned from, and `horizon` more for their n-step returns."""

    game: str | None = None
    actions: int = CUES
    hidden: int = 48
    burn_in: int = 4
    trained: int = 8
    horizon: int = 3
    discount: float = 0.95
    capacity: int = 50_000  # Steps.
    warm_up: int = 200  # Windows.
    samples_per_insert: float = 4
    batch_size: int = 32
    learning_rate: float = 5e-3
    target_period: int = 50
    updates: int = 600


def atari_task(game: str) -> Task:
    return Task(
        game,
        actions=18,
        hidden=512,
        burn_in=40,
        trained=80,
        horizon=5,
        discount=0.997,
        capacity=1_000_000,
        warm_up=600,
        samples_per_insert=1,
        batch_size=64,
        learning_rate=1e-4,
        target_period=2500,
        updates=1_000_000,
    )


class Corridor:
    """The default task, with the interface of a Gymnasium environment."""

    def reset(self, seed: int | None = None) -> tuple[np.ndarray, dict[str, Any]]:
        if seed is not None:
            self.random = np.random.default_rng(seed)
        length = self.random.integers(SHORTEST, LONGEST + 1)
        self.cue, self.time = self.random.integers(CUES), 0
        self.views = np.zeros((length + 1, CUES + 2), np.float32)
        self.views[0, self.cue] = 1
        self.views[:, CUES] = self.random.normal(size=length + 1)
        self.views[length - 1, CUES + 1] = 1
        return self.views[0], {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        self.time += 1
        done = self.time == len(self.views) - 1
        return self.views[self.time], float(done and action == self.cue), done, False, {}


def make_env(task: Task) -> Any:
    if task.game is None:
        return Corridor()
    import ale_py
    import gymnasium

    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    env = gymnasium.make(
        f"ALE/{task.game}-v5",
        obs_type="grayscale",
        full_action_space=True,
        max_num_frames_per_episode=0,
    )
    pixels = np.ix_(np.linspace(0, 209, 84).astype(int), np.linspace(0, 159, 84).astype(int))
    return gymnasium.wrappers.TransformObservation(env, lambda screen: screen[pixels], None)


class Network(torch.nn.Module):
    """A dueling network around a GRU."""

    def __init__(self, task: Task) -> None:
        super().__init__()
        self.torso = torch.nn.Sequential()
        features = CUES + 2
        if task.game:
            for inputs, outputs, size, stride in (4, 32, 8, 4), (32, 64, 4, 2), (64, 64, 3, 1):
                self.torso.extend([torch.nn.Conv2d(inputs, outputs, size, stride), torch.nn.ReLU()])
            features = 64 * 7 * 7
        self.memory = torch.nn.GRU(features, task.hidden, batch_first=True)
        self.memory.bias_hh_l0.data[task.hidden : 2 * task.hidden] = (
            2  # At first it forgets slowly.
        )
        self.head = torch.nn.Sequential(
            torch.nn.Linear(task.hidden, task.hidden),
            torch.nn.ReLU(),
            torch.nn.Linear(task.hidden, 1 + task.actions),
        )

    def forward(self, obs: torch.Tensor, state: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Takes (batch, time, ...) and (batch, hidden), and gives values and the last state."""
        obs = obs / 255 if obs.dtype == torch.uint8 else obs
        features = self.torso(obs.flatten(0, 1)).reshape(*obs.shape[:2], -1)
        outputs, state = self.memory(features, state[None].contiguous())
        scores = self.head(outputs)
        advantages = scores[..., 1:]
        return scores[..., :1] + advantages - advantages.mean(-1, keepdim=True), state[0]


def squash(value: torch.Tensor) -> torch.Tensor:
    """The network predicts returns on this scale, so that rewards need no clipping."""
    return value.sign() * ((value.abs() + 1).sqrt() - 1)


def unsquash(value: torch.Tensor) -> torch.Tensor:
    return value.sign() * ((value.abs() + 1) ** 2 - 1)


def td_errors(
    task: Task, network: Network, target: Network, steps: Steps, mask: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """The n-step errors of double Q-learning, and which of them count."""
    obs, stored = steps["obs"], steps["state"][:, 0].float()
    early, state = network(obs[:, : task.burn_in], stored)
    # A window at the start of its episode has the true state, so it needs no burn-in. No other
    # window would learn from its first steps.
    is_first = steps["first"][:, :1]
    late, _ = network(obs[:, task.burn_in :], torch.where(is_first, state, state.detach()))
    values = torch.cat([early, late], 1)
    count = task.burn_in + task.trained
    with torch.no_grad():
        best = values.argmax(2, keepdim=True)
        later = unsquash(target(obs, stored)[0].gather(2, best)[..., 0]) * mask
        returns = later[:, task.horizon :]
        for offset in reversed(range(task.horizon)):  # Rewards are zeros past an episode's end.
            returns = steps["reward"][:, offset : offset + count] + task.discount * returns
    taken = values.gather(2, steps["action"][..., None])[:, :count, 0]
    counts = mask[:, :count] & (
        is_first | (torch.arange(count, device=mask.device) >= task.burn_in)
    )
    return (squash(returns) - taken) * counts, counts


def learn(task: Task, folder: Path, monitor: ferry.Client, options: argparse.Namespace) -> None:
    """The learner. It owns the replay and the policy, and serves both."""
    torch.manual_seed(options.seed)
    network = Network(task).to(options.device)
    optimizer = torch.optim.Adam(network.parameters(), fused=True)
    target = copy.deepcopy(network)
    parts: dict[str, Any] = {"network": network, "target": target, "optimizer": optimizer}
    if (folder / "learner").exists():
        saved = ferry.load(folder / "learner", tensors="torch")
        for name, part in parts.items():
            part.load_state_dict(saved[name])
        done = saved["step"]
        replay = ferry.TrajectoryReplay.load(folder / "replay")
        monitor.report("resumed", (done, replay.stats()["steps"]))
    else:
        done = 0
        replay = ferry.TrajectoryReplay(
            task.capacity,
            length=task.burn_in + task.trained + task.horizon,
            stride=task.trained // 2,
            frame_stack={"obs": 4} if task.game else None,
            min_size=task.warm_up,
            samples_per_insert=task.samples_per_insert,  # So neither side outruns the other.
            seed=options.seed,
        )
    lock = threading.Lock()  # The policy runs on a thread of the server.

    def choose(obs: torch.Tensor, state: torch.Tensor) -> tuple[Any, torch.Tensor]:
        """Also returns the state that the step began with, for the replay."""
        with lock, torch.no_grad():
            values, after = network(obs[:, None], state)
        return (values[:, 0].argmax(1), state.half()), after

    server = ferry.Server(f"unix:{folder}/socket", tensors="torch", device=options.device)
    server.mount("replay", replay)
    server.bind(
        "choose", choose, options.actors * ENVS, collate="concat", state=torch.zeros(task.hidden)
    )
    server.start()

    for step in range(done + 1, options.steps + 1):
        steps, mask, ids, weights = replay.sample(
            task.batch_size, tensors="torch", device=options.device
        )
        errors, counts = td_errors(task, network, target, steps, mask)
        optimizer.zero_grad()
        ((weights[:, None] * errors**2).sum() / counts.sum().clamp(min=1)).backward()
        optimizer.param_groups[0]["lr"] = task.learning_rate * (1 - step / options.steps)
        with lock:
            optimizer.step()
        sizes = errors.detach().abs()
        means = sizes.sum(1) / counts.sum(1).clamp(min=1)
        replay.update_priorities(ids, 0.9 * sizes.amax(1) + 0.1 * means + 1e-4)

        if step % task.target_period == 0:
            target.load_state_dict(network.state_dict())
        if step % (options.steps // CHECKPOINTS) == 0 or step == options.steps:
            replay.save(folder / "replay")  # First, so that it exists whenever the other does.
            states = {name: part.state_dict() for name, part in parts.items()}
            ferry.save(folder / "learner", {"step": step, **states})
        if step % REPORT_PERIOD == 0:
            monitor.report("step", step)
    server.stop(grace=0)


class Players:
    """`ENVS` environments, each of which starts its next episode as soon as one ends."""

    def __init__(self, task: Task, seed: int) -> None:
        self.envs = [make_env(task) for _ in range(ENVS)]
        self.obs = np.stack([env.reset(seed=seed + n)[0] for n, env in enumerate(self.envs)])
        self.first = np.ones(ENVS, bool)
        self.returns = np.zeros(ENVS)
        self.frames = np.zeros((ENVS, 4, 84, 84), np.uint8) if task.game else None

    def observe(self) -> np.ndarray:
        """What the policy sees, once a step. The replay stacks frames in the same way."""
        if self.frames is None:
            return self.obs
        self.frames = np.concatenate([self.frames[:, 1:], self.obs[:, None]], axis=1)
        self.frames[self.first] = self.obs[self.first, None]
        return self.frames

    def step(self, actions: np.ndarray, finished: list[float]) -> np.ndarray:
        """Returns the rewards, and adds the returns of episodes that end to `finished`."""
        obs, rewards, ended, _, _ = zip(
            *(e.step(a) for e, a in zip(self.envs, actions, strict=True)), strict=True
        )
        self.obs, self.first = np.stack(obs), np.array(ended)
        self.returns += rewards
        for row in np.flatnonzero(ended):
            finished.append(float(self.returns[row]))
            self.obs[row], self.returns[row] = self.envs[row].reset()[0], 0
        return np.array(rewards, np.float32)


def act(task: Task, folder: Path, monitor: ferry.Client, epsilons: np.ndarray, seed: int) -> None:
    """An actor. Its client finds a restarted learner by itself."""
    logging.getLogger("tensorferry").setLevel(logging.ERROR)  # Or it would log each such wait.
    client = ferry.Client(f"unix:{folder}/socket")
    replay = ferry.TrajectoryReplay.connect(client, "replay")
    random = np.random.default_rng(seed)
    finished: list[float] = []
    while True:
        players = Players(task, int(random.integers(1 << 30)))
        # A restart loses the states and the open episodes, so all environments start over.
        lost = suppress(ferry.Unavailable, ferry.FailedPrecondition, ferry.DataLoss)
        with lost, client.choose.open() as choose, replay.writer(num_envs=ENVS) as writer:
            while True:
                action, state = choose(players.observe())
                explores = random.random(ENVS) < epsilons
                action = np.where(explores, random.integers(task.actions, size=ENVS), action)
                step = {
                    "obs": players.obs,
                    "first": players.first,
                    "state": state,
                    "action": action,
                }
                step["reward"] = players.step(action, finished)
                writer.append(step, last=players.first)
                choose.reset(rows=players.first)
                if len(finished) >= (1 if task.game else 50):
                    monitor.report("episodes", finished)
                    finished.clear()
        monitor.report("lost", None)  # Raises, and so ends us, if the monitor is gone too.


@dataclass
class History:
    returns: list[float] = field(default_factory=list)  # Of every episode.
    killed_after: int | None = None  # Episodes.


def start(function: Callable[..., None], *args: object) -> multiprocessing.Process:
    def run() -> None:
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent, which ends us.
        function(*args)

    process = multiprocessing.get_context("fork").Process(target=run, name=function.__name__)
    process.start()
    return process


def train(task: Task, options: argparse.Namespace, folder: Path, progress: Progress) -> History:
    """Starts the processes, follows their reports, and kills the learner once."""
    reports = ferry.BatchQueue(1)
    server = ferry.Server("127.0.0.1:0")
    server.bind_queue("report", reports, collate="list")
    server.start()
    monitor = ferry.Client(server.address)

    learner = start(learn, task, folder, monitor, options)
    epsilons = np.geomspace(0.4, 0.001, options.actors * ENVS).reshape(-1, ENVS)
    actors = [
        start(act, task, folder, monitor, own, options.seed + index)
        for index, own in enumerate(epsilons)
    ]
    history = History()
    bar = progress.add_task("warming up", total=options.steps)
    while learner.exitcode != 0:
        for process in (learner, *actors):
            if process.exitcode:
                sys.exit(f"the process that runs {process.name}() failed")
        with suppress(ferry.DeadlineExceeded), reports.get(timeout=0.2) as report:
            match report.inputs:
                case ["episodes"], [returns]:
                    history.returns += returns
                case ["step"], [step] if history.killed_after is None and step >= options.steps / 2:
                    learner.kill()
                    learner.join()
                    history.killed_after = len(history.returns)
                    progress.print(f"Killed the learner at step {step} (status {learner.exitcode})")
                    learner = start(learn, task, folder, monitor, options)
                case ["step"], [step]:
                    text = f"return {statistics.mean(history.returns[-200:] or [0]):.2f}"
                    progress.update(bar, completed=step, description=text, refresh=True)
                case ["resumed"], [(step, size)]:
                    progress.print(
                        f"A new one resumed from step {step} with {size} steps to replay"
                    )
            report.reply([None])
    end_children()  # Before the server goes, which they would complain of.
    return history


def end_children() -> None:
    for process in multiprocessing.active_children():
        process.kill()
        process.join()


@torch.no_grad()
def evaluate(task: Task, checkpoint: Path) -> float:
    """The mean return of the saved network with no exploration, over first episodes."""
    network = Network(task)
    network.load_state_dict(ferry.load(checkpoint, tensors="torch")["network"])
    returns = []
    for seed in range(0, ENVS if task.game else 400, ENVS):
        players, state = Players(task, seed), torch.zeros(ENVS, task.hidden)
        totals, playing = np.zeros(ENVS), np.ones(ENVS, bool)
        for _ in range(EVALUATED_STEPS):
            values, state = network(torch.from_numpy(players.observe())[:, None], state)
            totals += playing * players.step(values[:, 0].argmax(1).numpy(), [])
            playing &= ~players.first
            if not playing.any():
                break
        returns += totals.tolist()
    return statistics.mean(returns)


def plot(task: Task, history: History, path: Path) -> None:
    span = max(len(history.returns) // 100, 1)  # Episodes for each point.
    ends = range(span, len(history.returns) + 1, span)
    figure = Figure(figsize=(8, 4.5), layout="constrained")
    axes = figure.subplots()
    means = [statistics.mean(history.returns[end - span : end]) for end in ends]
    axes.plot(ends, means, label=f"mean of {span} episodes, with exploration")
    axes.axvline(history.killed_after, color="firebrick", ls="--", label="learner killed")
    if task.game is None:
        axes.axhline(1 / CUES, color="gray", ls=":", label="without memory")
    title = f"R2D2 on {task.game or 'remembering a cue'}"
    axes.set(title=title, xlabel="episodes of all actors", ylabel="return")
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--atari", metavar="GAME", help="such as MsPacman; needs ale-py, and is slow on a CPU"
    )
    parser.add_argument("--device", default="cpu", help="of the learner, such as cuda")
    parser.add_argument("--actors", type=int, default=2, help="actor processes (default: 2)")
    parser.add_argument(
        "--steps", type=int, help="learner updates (default: 600; Atari: a million)"
    )
    parser.add_argument("--seed", type=int, default=0, help="for the network and the games")
    parser.add_argument("--plot", type=Path, default="r2d2.png", help="default: r2d2.png")
    options = parser.parse_args()
    task = atari_task(options.atari) if options.atari else Task()
    options.steps = task.updates if options.steps is None else options.steps
    if options.actors < 1:
        parser.error("--actors must be at least 1")
    if options.steps < 2 * REPORT_PERIOD:
        parser.error(f"--steps must be at least {2 * REPORT_PERIOD}, for a checkpoint halfway")
    if not options.plot.parent.is_dir():
        parser.error(f"--plot: there is no folder {options.plot.parent}")
    try:
        make_env(task)
    except Exception as error:
        parser.error(
            f"--atari needs the packages ale-py and gymnasium, and a game of theirs: {error}"
        )

    torch.set_num_threads(1)  # The cores belong to the processes.
    columns = *Progress.get_default_columns()[:2], MofNCompleteColumn(), TimeElapsedColumn()
    with tempfile.TemporaryDirectory() as folder:
        try:
            # With no thread of its own, the display cannot hold a lock while we fork.
            with Progress(*columns, auto_refresh=False, redirect_stderr=False) as progress:
                history = train(task, options, Path(folder), progress)
        except KeyboardInterrupt:
            sys.exit(130)
        finally:
            end_children()
        print(f"Mean return without exploration: {evaluate(task, Path(folder, 'learner')):.2f}")
    plot(task, history, options.plot)
    print(f"Saved {options.plot}")


if __name__ == "__main__":
    main()
