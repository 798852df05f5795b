"""ferryd serves a pretrained sentence encoder to many client processes, in batches.

Sentences have any length. The server pads them, and each caller gets a vector for each of its own
tokens.

It needs the "examples" extra, and fetches 90 MB from Hugging Face the first time.
"""

import os

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # Before ONNX Runtime loads.

import argparse
import itertools
import multiprocessing
import random
import shutil
import signal
import subprocess
import sys
import sysconfig
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager

import numpy as np
from rich.progress import track

import tensorferry as ferry

MODEL = "Xenova/all-MiniLM-L6-v2"
MAX_TOKENS = 512  # The model has no more positions.
QUERY = "A kitten is napping."
SUBJECTS = ["The cat", "A pilot", "My neighbour", "The chef", "An old dog", "The violinist"]
ACTIONS = ["sleeps", "cooks dinner", "repairs a bicycle", "reads the news", "sings loudly"]
PLACES = ["on the sofa", "at the airport", "in the rain", "before dawn", "near the river"]
ASIDES = [
    "as usual",
    "while the kettle boils",
    "although nobody in the whole street can remember having asked for it",
    "and the postman, who has seen stranger things on his rounds, walks past without a word",
]

Tokens = dict[str, np.ndarray]

client: ferry.Client  # One in each client process.


def join(address: str) -> None:
    global client
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's.
    client = ferry.Client(address, timeout=60)


def encode(tokens: Tokens) -> np.ndarray:
    """One sentence in, a vector for each of its tokens out. ferryd does the batching."""
    return client.encode(**tokens)


def fetch() -> tuple[str, str]:
    import huggingface_hub

    try:
        model = huggingface_hub.hf_hub_download(MODEL, "onnx/model.onnx")
        return model, huggingface_hub.hf_hub_download(MODEL, "tokenizer.json")
    except OSError as error:
        sys.exit(f"cannot fetch {MODEL}: {error}")


def write_sentences() -> list[str]:
    """From a few words to a few lines."""
    dice = random.Random(0)
    return [
        ", ".join([" ".join(parts), *dice.sample(ASIDES, dice.choice([0, 0, 1, 1, 2, 4]))]) + "."
        for parts in itertools.product(SUBJECTS, ACTIONS, PLACES)
    ]


def tokenize(tokenizer_file: str, sentences: list[str]) -> list[Tokens]:
    import tokenizers

    tokenizer = tokenizers.Tokenizer.from_file(tokenizer_file).compile()
    limit = tokenizers.Truncation(max_length=MAX_TOKENS)
    return [
        {
            "input_ids": np.array(each.ids),
            "attention_mask": np.array(each.attention_mask),
            "token_type_ids": np.array(each.type_ids),
        }
        for each in tokenizer.encode_batch(sentences, padding=None, truncation=limit)
    ]


@contextmanager
def ferryd(*arguments: str) -> Iterator[str]:
    """Runs the server, and gives its address."""
    program = shutil.which("ferryd", path=sysconfig.get_path("scripts")) or "ferryd"
    with subprocess.Popen([program, *arguments], stdout=subprocess.PIPE, text=True) as server:
        try:
            yield server.stdout.readline().strip() or sys.exit("ferryd did not start")
        finally:
            server.terminate()


def encode_remotely(address: str, tokens: list[Tokens], clients: int) -> list[np.ndarray]:
    context = multiprocessing.get_context("spawn")
    pool = ProcessPoolExecutor(clients, context, initializer=join, initargs=(address,))
    try:
        return list(track(pool.map(encode, tokens), f"{clients} clients", total=len(tokens)))
    finally:
        pool.shutdown(cancel_futures=True)


def encode_here(model: str, tokens: list[Tokens]) -> list[np.ndarray]:
    """Each sentence alone."""
    import onnxruntime

    session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    return [
        session.run(None, {name: row[None] for name, row in each.items()})[0][0]
        for each in track(tokens, "ONNX Runtime alone")
    ]


def pool_tokens(vectors: np.ndarray) -> np.ndarray:
    """A unit vector for the sentence."""
    total = vectors.sum(axis=0)
    return total / np.linalg.norm(total)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clients", type=int, default=16, help="processes (default: %(default)s)")
    parser.add_argument("--query", default=QUERY, help="what to search the sentences for")
    options = parser.parse_args()
    if options.clients < 1:
        parser.error("--clients must be at least 1")

    print(f"Fetching {MODEL}", flush=True)
    model, tokenizer_file = fetch()
    sentences = write_sentences()
    tokens = tokenize(tokenizer_file, [*sentences, options.query])
    lengths = [len(each["input_ids"]) for each in tokens]
    print(f"{len(tokens)} sentences of {min(lengths)} to {max(lengths)} tokens")

    with ferryd(f"encode={model}", "--batch-size", "32", "--pad", "0") as address:
        start = time.monotonic()
        served = encode_remotely(address, tokens, options.clients)
        seconds = time.monotonic() - start
        with ferry.Client(address) as observer:
            stats = observer.stats()["methods"]["encode"]
    print(f"{stats['calls']} calls in {stats['batches']} batches, {seconds:.1f} s with start-up")

    difference = np.abs(np.concatenate(served) - np.concatenate(encode_here(model, tokens))).max()
    print(f"Largest difference from ONNX Runtime's own results: {difference:.1e}")
    if not difference < 1e-4:  # The order of sums may depend on a batch's size.
        sys.exit("the results differ")

    *embeddings, query = map(pool_tokens, served)
    scores = np.array(embeddings) @ query
    print(f"Nearest to {options.query!r}:")
    for index in np.argsort(-scores)[:3]:
        print(f"  {scores[index]:.2f}  {sentences[index]}")


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
