"""ferryd serves a pretrained sentence encoder to many client processes, in batches.

It needs the "examples" extra, and fetches 90 MB from Hugging Face the first time.
"""

import os

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # Before ONNX Runtime loads.

import argparse
import itertools
import multiprocessing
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
TOKENS = 16  # Calls join a batch only when their shapes agree, so sentences are padded.
QUERY = "A kitten is napping."
SUBJECTS = ["The cat", "A pilot", "My neighbour", "The chef", "An old dog", "The violinist"]
ACTIONS = ["sleeps", "cooks dinner", "repairs a bicycle", "reads the news", "sings loudly"]
PLACES = ["on the sofa", "at the airport", "in the rain", "before dawn", "near the river"]

client: ferry.Client  # One in each client process.


def join(address: str) -> None:
    global client
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's.
    client = ferry.Client(address, timeout=60)


def encode(tokens: dict[str, np.ndarray]) -> np.ndarray:
    """One sentence in, a vector for each of its tokens out. ferryd does the batching."""
    return client.encode(**tokens)


def fetch() -> tuple[str, str]:
    import huggingface_hub

    try:
        model = huggingface_hub.hf_hub_download(MODEL, "onnx/model.onnx")
        return model, huggingface_hub.hf_hub_download(MODEL, "tokenizer.json")
    except OSError as error:
        sys.exit(f"cannot fetch {MODEL}: {error}")


def tokenize(tokenizer_file: str, sentences: list[str]) -> dict[str, np.ndarray]:
    import tokenizers

    tokenizer = tokenizers.Tokenizer.from_file(tokenizer_file).compile()
    encoded = tokenizer.encode_batch(
        sentences,
        padding=tokenizers.Padding(length=TOKENS),
        truncation=tokenizers.Truncation(max_length=TOKENS),
    )
    return {
        "input_ids": np.array([each.ids for each in encoded]),
        "attention_mask": np.array([each.attention_mask for each in encoded]),
        "token_type_ids": np.array([each.type_ids for each in encoded]),
    }


@contextmanager
def ferryd(*arguments: str) -> Iterator[str]:
    """Runs the server, and gives its address."""
    program = shutil.which("ferryd", path=sysconfig.get_path("scripts")) or "ferryd"
    with subprocess.Popen([program, *arguments], stdout=subprocess.PIPE, text=True) as server:
        try:
            yield server.stdout.readline().strip() or sys.exit("ferryd did not start")
        finally:
            server.terminate()


def encode_remotely(address: str, tokens: dict[str, np.ndarray], clients: int) -> np.ndarray:
    rows = [dict(zip(tokens, row, strict=True)) for row in zip(*tokens.values(), strict=True)]
    context = multiprocessing.get_context("spawn")
    pool = ProcessPoolExecutor(clients, context, initializer=join, initargs=(address,))
    try:
        replies = track(pool.map(encode, rows), f"{clients} clients", total=len(rows))
        return np.stack(list(replies))
    finally:
        pool.shutdown(cancel_futures=True)


def encode_here(model: str, tokens: dict[str, np.ndarray]) -> np.ndarray:
    import onnxruntime

    session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    starts = track(range(0, len(tokens["input_ids"]), 32), "ONNX Runtime alone")
    batches = (
        {name: rows[start : start + 32] for name, rows in tokens.items()} for start in starts
    )
    return np.concatenate([session.run(None, batch)[0] for batch in batches])


def pool_tokens(vectors: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """A unit vector for each sentence."""
    sums = (vectors * mask[..., None]).sum(axis=1)
    return sums / np.linalg.norm(sums, axis=1, keepdims=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clients", type=int, default=16, help="processes (default: %(default)s)")
    parser.add_argument("--query", default=QUERY, help="what to search the sentences for")
    options = parser.parse_args()
    if options.clients < 1:
        parser.error("--clients must be at least 1")

    print(f"Fetching {MODEL}", flush=True)
    model, tokenizer_file = fetch()
    sentences = [f"{' '.join(parts)}." for parts in itertools.product(SUBJECTS, ACTIONS, PLACES)]
    tokens = tokenize(tokenizer_file, [*sentences, options.query])

    with ferryd(f"encode={model}", "--batch-size", "32") as address:
        start = time.monotonic()
        served = encode_remotely(address, tokens, options.clients)
        seconds = time.monotonic() - start
        with ferry.Client(address) as observer:
            stats = observer.stats()["methods"]["encode"]
    print(f"{stats['calls']} calls in {stats['batches']} batches, {seconds:.1f} s with start-up")

    difference = np.abs(served - encode_here(model, tokens)).max()
    print(f"Largest difference from ONNX Runtime's own results: {difference:.1e}")
    if not difference < 1e-4:  # The order of sums may depend on a batch's size.
        sys.exit("the results differ")

    *embeddings, query = pool_tokens(served, tokens["attention_mask"])
    scores = np.array(embeddings) @ query
    print(f"Nearest to {options.query!r}:")
    for index in np.argsort(-scores)[:3]:
        print(f"  {scores[index]:.2f}  {sentences[index]}")


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
