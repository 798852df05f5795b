"""Real sentences of many lengths, and the processes that encode them with all-MiniLM-L6-v2."""

import itertools
import os
import re
import time
from pathlib import Path
from typing import Any

import numpy as np

import tensorferry as ferry
from bench.child import answer, orders
from bench.links import LOOPBACK
from bench.links.ferryd import fetch_encoder
from bench.links.ours import connect
from bench.work import WrongResult

COUNT = 512
TOKENS = range(7, 129)
SORTED_BATCH_SIZES = (4, 8, 16, 32)


def tokenized() -> list[list[int]]:
    """A sample of the prose in Python's built-in help, in no order."""
    from pydoc_data.topics import topics

    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(fetch_encoder("tokenizer.json"))).compile()
    texts = {
        sentence
        for topic in topics.values()
        for paragraph in topic.split("\n\n")
        if re.fullmatch(r"[A-Z].*\.", paragraph, re.DOTALL)
        for sentence in re.split(r"(?<=\.) (?=[A-Z])", " ".join(paragraph.split()))
    }
    encoded = (tokenizer.encode(text, padding=None, truncation=None).ids for text in sorted(texts))
    fitting = [list(ids) for ids in encoded if len(ids) in TOKENS]
    return [fitting[index] for index in np.random.default_rng(0).permutation(len(fitting))[:COUNT]]


def _inputs(ids: Any) -> dict[str, Any]:
    ids = np.asarray(ids)
    return {"input_ids": ids, "attention_mask": np.sign(ids), "token_type_ids": 0 * ids}


def _session(model: Path) -> Any:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    return onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])


def _check(ids: list[int], reply: Any, expected: Any) -> None:
    if reply.shape != expected.shape or not np.allclose(reply, expected, atol=1e-4):
        raise WrongResult(f"a sentence of {len(ids)} tokens got other embeddings than it has alone")


def save_expected(model: Path, sentences: list[list[int]], path: Path) -> None:
    """ONNX Runtime's result for each sentence alone."""
    session = _session(model)
    np.savez(path, *(session.run(None, _inputs([ids]))[0][0] for ids in sentences))
    answer("ready")


def encode_sorted(model: Path, sentences: list[list[int]], expected: Path) -> None:
    """For each order, encodes all sentences in batches that were sorted and padded beforehand, and
    answers the time for one. It first finds the batch size that is fastest."""
    session = _session(model)
    order = sorted(range(len(sentences)), key=lambda index: len(sentences[index]))
    wanted = np.load(expected)

    def encode(size: int) -> float:
        chunks = [order[start : start + size] for start in range(0, len(order), size)]
        batches = [
            _inputs(list(zip(*itertools.zip_longest(*rows, fillvalue=0), strict=True)))
            for rows in ([sentences[index] for index in chunk] for chunk in chunks)
        ]
        start = time.perf_counter()
        results = [session.run(None, batch)[0] for batch in batches]
        seconds = time.perf_counter() - start
        for index, row in zip(order, itertools.chain(*results), strict=True):
            _check(sentences[index], row[: len(sentences[index])], wanted[f"arr_{index}"])
        return seconds / len(order)

    best = min(SORTED_BATCH_SIZES, key=encode)
    answer("ready")
    for _ in orders():
        answer(encode(best))


def serve_and_count(model: Path, batch_size: int) -> None:
    """Serves the model from a handler that sees the padding. "tokens" gives (padded, real)."""
    session = _session(model)
    tokens = [0, 0]

    def work(input_ids: Any, attention_mask: Any, token_type_ids: Any) -> Any:
        tokens[0] += attention_mask.size
        tokens[1] += int(attention_mask.sum())
        return session.run(None, _inputs(input_ids))[0]

    with ferry.Server(f"{LOOPBACK}:0") as server:
        server.bind(
            "work",
            work,
            batch_size=batch_size,
            pad=0,
            signature=(ferry.Spec(("tokens",), "int64"),) * 3,
            returns=ferry.Spec(("tokens", 384), "float32"),
        )
        server.bind("tokens", lambda: tokens)
        server.start()
        answer(server.address)
        server.wait()


def call_in_turn(
    address: str, sentences: dict[int, list[int]], expected: Path, is_batched: bool
) -> None:
    """For each order of a clock reading, sends its sentences in turn until then. It
    answers when each call began and ended and its tokens, and checks every reply off the clock."""
    call = connect(address)["work"]
    wanted = np.load(expected)
    # A model that is served without batches takes and gives its batch axis.
    turns = itertools.cycle(
        [(index, _inputs(ids if is_batched else [ids])) for index, ids in sentences.items()]
    )
    answer("ready")
    for end in orders():
        calls, replies = [], []
        while (start := time.monotonic()) < end:
            index, inputs = next(turns)
            replies.append((index, np.array(call(*inputs.values()))))
            calls.append((start, time.monotonic(), len(sentences[index])))
        for index, reply in replies:
            _check(sentences[index], reply if is_batched else reply[0], wanted[f"arr_{index}"])
        answer(calls)
