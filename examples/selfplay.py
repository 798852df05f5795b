"""Self-play at tic-tac-toe: workers search many games at once, and one network judges for them all.

A worker sends as many positions as its searches need just then. One queue joins and splits those
calls into batches, whose size follows the demand while it runs.
"""

import argparse
import functools
import math
import multiprocessing
import signal
import statistics
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter
from rich.progress import MofNCompleteColumn, Progress, TimeElapsedColumn

import tensorferry as ferry

GAMES = 32  # That a worker plays side by side in each round.
SIMULATIONS = 32  # For each move.
CURIOSITY = 2.0
UPDATES = 100  # After each round.
LINES = ((0, 1, 2), (3, 4, 5), (6, 7, 8), (0, 3, 6), (1, 4, 7), (2, 5, 8), (0, 4, 8), (2, 4, 6))

# Nine cells: 1 for the player whose turn it is, -1 for the other, 0 if free.
Board = tuple[int, ...]
EMPTY: Board = (0,) * 9


@functools.cache
def moves(board: Board) -> dict[int, Board]:
    """Maps each free cell to the board that the other player then sees."""
    flipped = tuple(-mark for mark in board)
    return {
        cell: (*flipped[:cell], -1, *flipped[cell + 1 :]) for cell in range(9) if not board[cell]
    }


@functools.cache
def outcome(board: Board) -> int | None:
    """-1 if the player whose turn it is has lost, 0 for a draw, None if the game goes on."""
    if any(board[a] == board[b] == board[c] == -1 for a, b, c in LINES):
        return -1
    return None if 0 in board else 0


class Network(torch.nn.Module):
    """Gives the log-probability of each move, and the outcome to expect."""

    def __init__(self) -> None:
        super().__init__()
        self.layers = torch.nn.Sequential(
            torch.nn.Linear(27, 128),
            torch.nn.ReLU(),
            torch.nn.Linear(128, 128),
            torch.nn.ReLU(),
            torch.nn.Linear(128, 10),
        )

    def forward(self, boards: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        output = self.layers(torch.cat([boards == mark for mark in (1, 0, -1)], 1).float())
        return output[:, :9].masked_fill(boards != 0, -1e9).log_softmax(1), output[:, 9].tanh()


class Node:
    """A position in a search tree. Its `total` is for the player who moved into it."""

    def __init__(self, board: Board, prior: float = 1.0) -> None:
        self.board, self.prior = board, prior
        self.visits, self.total = 0, 0.0
        self.children: dict[int, Node] = {}

    def descend(self) -> list["Node"]:
        """The most promising path from here to a leaf."""
        if not self.children:
            return [self]
        bonus = CURIOSITY * math.sqrt(self.visits)
        best = max(
            self.children.values(), key=lambda c: (c.total + bonus * c.prior) / (1 + c.visits)
        )
        return [self, *best.descend()]


def search(boards: list[Board], judge: Callable[..., tuple[np.ndarray, np.ndarray]]) -> np.ndarray:
    """Runs a tree search for each board, in step, and returns each move's share of the visits."""
    roots = [Node(board) for board in boards]
    for _ in range(SIMULATIONS):
        paths = [root.descend() for root in roots]
        values = {path[-1]: outcome(path[-1].board) for path in paths}
        # Finished games need no judge, so the number of rows differs from call to call.
        if leaves := [leaf for leaf, value in values.items() if value is None]:
            priors, guesses = judge(np.array([leaf.board for leaf in leaves], np.int8))
            for leaf, prior, guess in zip(leaves, priors.tolist(), guesses.tolist(), strict=True):
                # The floor lets the search find a move that the network has written off.
                leaf.children = {
                    cell: Node(board, prior[cell] + 0.05)
                    for cell, board in moves(leaf.board).items()
                }
                values[leaf] = guess
        for path in paths:
            value = values[path[-1]]
            for node in reversed(path):
                value = -value
                node.visits += 1
                node.total += value
    visits = np.zeros((len(roots), 9))
    for row, root in zip(visits, roots, strict=True):
        row[list(root.children)] = [child.visits for child in root.children.values()]
    return visits / visits.sum(1, keepdims=True)


def play(address: str, seed: tuple[int, ...]) -> None:
    """A worker's round: plays GAMES games, and adds every position to the replay."""
    random = np.random.default_rng(seed)
    games: list[list[tuple[Board, np.ndarray]]] = [[] for _ in range(GAMES)]
    boards = dict.fromkeys(range(GAMES), EMPTY)
    for game in boards:
        for _ in range(game % 5):  # Random openings, too short to win, vary the games.
            boards[game] = moves(boards[game])[random.choice(list(moves(boards[game])))]

    with ferry.Client(address) as client:
        replay = ferry.Replay.connect(client, "replay")
        while boards:
            policies = search(list(boards.values()), client.judge)
            for (game, board), policy in zip(list(boards.items()), policies, strict=True):
                games[game].append((board, policy))
                boards[game] = moves(board)[random.choice(9, p=policy)]
                if (value := outcome(boards[game])) is not None:
                    del boards[game]
                    for board, policy in reversed(games[game]):
                        value = -value
                        replay.add((np.int8(board), np.float32(policy), np.float32(value)))


class Judge:
    """Answers the queue's batches with the network, and fits their size to the demand."""

    def __init__(self, network: Network) -> None:
        self.network = network
        self.queue = ferry.BatchQueue(batch_size=4, tensors="torch")
        self.sizes: list[int] = []
        self.limits: list[int] = []

    @torch.no_grad()
    def answer_one(self) -> None:
        with (
            suppress(ferry.DeadlineExceeded),
            self.queue.get(max_wait=0.002, timeout=0.05) as batch,
        ):
            log_priors, values = self.network(*batch.inputs)
            batch.reply((log_priors.exp(), values))
            self.sizes.append(batch.size)
            self.limits.append(self.queue.batch_size)
            if len(self.sizes) % 50 == 0:
                # Too small a size splits calls, and too large a one makes each wait for max_wait.
                fill = statistics.mean(self.sizes[-50:]) / self.queue.batch_size
                factor = 1.5 if fill > 0.75 else 0.75 if fill < 0.5 else 1
                self.queue.set_batch_size(round(self.queue.batch_size * factor))


def improve(network: Network, optimizer: torch.optim.Optimizer, replay: ferry.Replay) -> None:
    """Trains the network to predict what the search chose, and how the games ended."""
    for _ in range(UPDATES):
        (boards, policies, outcomes), _, _ = replay.sample(256, tensors="torch")
        log_priors, values = network(boards)
        loss = ((values - outcomes) ** 2 - (policies * log_priors).sum(1)).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


class Exam:
    """Every position in which a move can be wrong, with answers that training never sees."""

    def __init__(self) -> None:
        answers: dict[Board, list[bool]] = {}

        @functools.cache
        def solve(board: Board) -> int:
            if (value := outcome(board)) is not None:
                return value
            values = {cell: -solve(after) for cell, after in moves(board).items()}
            best = max(values.values())
            if min(values.values()) < best:
                answers[board] = [values.get(cell) == best for cell in range(9)]
            return best

        solve(EMPTY)
        self.boards, self.is_best = torch.tensor(list(answers)), torch.tensor([*answers.values()])

    @torch.no_grad()
    def score(self, network: Network) -> float:
        """The share of them in which the network, with no search, picks a best move."""
        choices = network(self.boards)[0].argmax(1, keepdim=True)
        return self.is_best.gather(1, choices).float().mean().item()


@dataclass
class History:
    scores: list[float]  # At the start, and after each round.
    sizes: list[int]  # Of every batch.
    limits: list[int]  # The queue's batch size for each.


def train(options: argparse.Namespace, progress: Progress) -> History:
    network, exam = Network(), Exam()
    optimizer = torch.optim.Adam(network.parameters(), lr=3e-3, fused=True)
    judge = Judge(network)
    replay = ferry.Replay(8000, alpha=0, seed=options.seed)  # With alpha 0, draws are uniform.
    scores = [exam.score(network)]
    task = progress.add_task("starting", total=options.rounds)

    fork = multiprocessing.get_context("fork")
    ignore_ctrl_c = functools.partial(signal.signal, signal.SIGINT, signal.SIG_IGN)
    with (
        ProcessPoolExecutor(options.workers, fork, ignore_ctrl_c) as workers,
        ferry.Server("127.0.0.1:0") as server,
    ):
        server.bind_queue("judge", judge.queue, collate="concat")
        server.mount("replay", replay)
        server.start()
        try:
            for number in range(options.rounds):
                seeds = [(options.seed, number, worker) for worker in range(options.workers)]
                jobs = [workers.submit(play, server.address, seed) for seed in seeds]
                # Not `job.done()`: Ctrl-C inside it can leave the job's lock held.
                ended: list[object] = []
                for job in jobs:
                    job.add_done_callback(ended.append)
                while len(ended) < len(jobs):
                    judge.answer_one()
                for job in jobs:
                    job.result()  # Raises what the worker raised.
                improve(network, optimizer, replay)
                scores.append(exam.score(network))
                text = f"best moves {scores[-1]:.0%}, batch size {judge.queue.batch_size:3}"
                progress.update(task, advance=1, description=text, refresh=True)
        finally:
            for worker in fork.active_children():
                worker.kill()
            judge.queue.close()
    return History(scores, judge.sizes, judge.limits)


def plot(history: History, path: Path) -> None:
    figure = Figure(figsize=(10, 4), layout="constrained")
    figure.suptitle("Self-play at tic-tac-toe")
    learning, batching = figure.subplots(1, 2)
    learning.plot(history.scores, "o-")
    learning.set(xlabel="round", ylabel="best moves, with no search", ylim=(0, 1))
    learning.xaxis.set_major_locator(MaxNLocator(integer=True))
    learning.yaxis.set_major_formatter(PercentFormatter(1))
    batching.plot(history.sizes, ".", markersize=2, color="lightsteelblue", label="a batch")
    batching.plot(history.limits, color="firebrick", label="the queue's batch size")
    batching.set(xlabel="batch", ylabel="rows")
    batching.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2, frameon=False)
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=4, help="search processes (default: 4)")
    parser.add_argument("--rounds", type=int, default=12, help="of play and training (default: 12)")
    parser.add_argument("--seed", type=int, default=0, help="for the network and the games")
    parser.add_argument("--plot", type=Path, default="selfplay.png", help="default: selfplay.png")
    options = parser.parse_args()
    if options.workers < 1 or options.rounds < 1:
        parser.error("--workers and --rounds must be at least 1")
    if not options.plot.parent.is_dir():
        parser.error(f"--plot: there is no folder {options.plot.parent}")

    torch.set_num_threads(1)  # The cores belong to the workers.
    torch.manual_seed(options.seed)
    columns = *Progress.get_default_columns()[:2], MofNCompleteColumn(), TimeElapsedColumn()
    try:
        # With no thread of its own, the display cannot hold a lock while we fork.
        with Progress(*columns, auto_refresh=False, redirect_stderr=False) as progress:
            history = train(options, progress)
    except KeyboardInterrupt:
        sys.exit(130)
    print(f"Best moves: {history.scores[0]:.0%} at first, {history.scores[-1]:.0%} now")
    print(f"Batch sizes: from {min(history.limits)} to {max(history.limits)}")
    plot(history, options.plot)
    print(f"Saved {options.plot}")


if __name__ == "__main__":
    main()
