"""Batches of calls that are not alike."""

import statistics
import time
from pathlib import Path
from typing import Any

from bench.links import ferryd
from bench.links.ours import connect
from bench.processes import Child, Team, ask_all
from bench.race import CALLS_A_SECOND, Peer, race
from bench.results import Comparison, Figure, Reading, Run, bounded
from bench.serving import robots, sentences
from bench.sides import Sample, Side, alone

CLIENTS = 32
RAMP_SECONDS = 0.5  # Until the clients no longer call in step.
STRETCH = 4  # A round has to span many batches.
PROMPTS = (
    "stop",
    "open the drawer",
    "put the spoon in the sink",
    "fold the towel twice and lay it on the chair",
    "wipe the table",
    "pick up the red block and stack it on the blue one",
    "close the lid",
    "take the mug from the top shelf, rinse it, and leave it upside down on the rack",
)


def real_sentences(run: Run) -> list[Figure]:
    """32 processes each keep a sentence in flight to all-MiniLM-L6-v2 in ferryd, with
    `--batch-size 32 --pad 0`. The 512 sentences are from Python's built-in help, and have 7 to 128
    tokens. A call counts by its tokens, as a share of the mean. One peer is ONNX Runtime's Python
    package on batches that were sorted and padded beforehand, at the fastest of four sizes. The
    other is ferryd without batches. Every reply is compared with ONNX Runtime's result for that
    sentence alone. Waits are whole calls as the clients see them, over all rounds. The padding is
    counted by a Python handler that runs the same model behind the same queue."""
    model = ferryd.fetch_encoder()
    tokenized = sentences.tokenized()
    mean_tokens = statistics.mean(map(len, tokenized))
    waits: list[float] = []

    with Team("the expected results") as reference:
        run.show("computing the expected results")
        expected = reference.directory / "expected.npz"
        reference.spawn(sentences.save_expected, model, tokenized, expected).receive()

        def served(waits: list[float], *flags: str) -> Side:
            def start(team: Team) -> Sample:
                address = team.spawn(ferryd.become_ferryd, model, *flags).receive()
                callers = _start_callers(team, address, tokenized, expected, is_batched=bool(flags))
                _keep_calling(callers, 0)  # The first batches also prepare and check the model.

                def sample(seconds: float) -> float:
                    calls = _keep_calling(callers, STRETCH * seconds)
                    waits.extend(wait for wait, _ in calls)
                    tokens = sum(tokens for _, tokens in calls)
                    return STRETCH * seconds * mean_tokens / tokens if tokens else float("inf")

                return sample

            return start

        presorted = alone(sentences.encode_sorted, model, tokenized, expected)
        figures = race(
            run,
            "32 clients, sentences of any length, MiniLM in ferryd",
            CALLS_A_SECOND,
            served(waits, "--batch-size", str(CLIENTS), "--pad", "0"),
            Peer("ONNX Runtime, sorted beforehand", presorted, target=0.85),
            Peer("ferryd, unbatched", served([]), target=1),
        )
        run.show("counting the padding")
        with Team("the count of tokens") as team:
            address = team.spawn(sentences.serve_and_count, model, CLIENTS).receive()
            callers = _start_callers(team, address, tokenized, expected, is_batched=True)
            _keep_calling(callers, 1 if run.quick else 5)
            with connect(address) as client:
                padded, real = client["tokens"]()
    return [
        *figures,
        bounded("Padded tokens over real ones", padded / real, "times", 1.3),
        bounded("Longest wait over the median", max(waits) / statistics.median(waits), "times", 5),
    ]


def _start_callers(
    team: Team, address: str, tokenized: list[list[int]], expected: Path, *, is_batched: bool
) -> list[Child]:
    numbered = list(enumerate(tokenized))
    callers = [
        team.spawn(
            sentences.call_in_turn, address, dict(numbered[first::CLIENTS]), expected, is_batched
        )
        for first in range(CLIENTS)
    ]
    for caller in callers:
        caller.receive()
    return callers


def _keep_calling(callers: list[Child], seconds: float) -> list[tuple[float, int]]:
    """The wait and the tokens of each call that ends within `seconds` after the ramp."""
    begin = time.monotonic() + RAMP_SECONDS
    return [
        (ended - began, tokens)
        for calls in ask_all(callers, begin + seconds)
        for began, ended, tokens in calls
        if begin <= ended < begin + seconds
    ]


def own_prompts(run: Run) -> list[Figure]:
    """8 processes each send two 224x224 images, a state and their own prompt to a handler that
    takes 10 ms, with `batch_size=8` and `max_wait=0.02`. Prompts are text with `in_axes`, or tokens
    with `pad`. The figure is the mean size of a batch. The peer has one prompt for all robots, and
    neither option. Every action is checked."""

    def batch_sizes(prompts: tuple[str, ...], as_tokens: bool, **options: Any) -> Reading:
        run.show(f"{len(set(prompts))} prompts as {'tokens' if as_tokens else 'text'}")
        sizes = []
        with Team("robots") as team:
            address = team.spawn(robots.serve, len(prompts), options).receive()
            callers = [
                team.spawn(robots.act, address, number, prompt, as_tokens)
                for number, prompt in enumerate(prompts)
            ]
            for caller in callers:
                caller.receive()
            with connect(address) as client:
                batches = 0
                for _ in range(3 if run.quick else 7):
                    ask_all(callers, 20)
                    earlier, batches = batches, client.stats()["methods"]["act"]["batches"]
                    sizes.append(20 * len(prompts) / (batches - earlier))
        return Reading(sizes)

    def figure(kind: str, as_tokens: bool, **options: Any) -> Figure:
        ours = batch_sizes(PROMPTS, as_tokens, **options)
        peers = [] if run.ours_only else [batch_sizes(PROMPTS[:1] * len(PROMPTS), as_tokens)]
        comparisons = [
            Comparison("one prompt", peer, ours.median / peer.median, target=1) for peer in peers
        ]
        return Figure(f"8 robots, own prompts as {kind}", "calls a batch", ours, comparisons)

    return [
        figure("text", False, in_axes={"obs": {"prompt": 0}}),
        figure("tokens", True, pad={"obs": {"prompt": 0}}),
    ]
