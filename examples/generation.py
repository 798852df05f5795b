"""distilgpt2 streams text to several callers at once, in batches, with a KV cache.

It needs the "examples" extra, and fetches 350 MB from Hugging Face the first time.
"""

import argparse
import json
import multiprocessing
import signal
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import tensorferry as ferry

MODEL = "distilbert/distilgpt2"
PROMPTS = [
    "The ferry left the harbour at dawn, and",
    "In a small village by the sea, there lived",
    "The best way to learn a language is",
    "Scientists have found that",
    "My favourite recipe starts with",
    "On the first day of spring",
]


def fetch() -> list[str]:
    import huggingface_hub

    try:
        names = ("config.json", "tokenizer.json", "model.safetensors")
        return [huggingface_hub.hf_hub_download(MODEL, name) for name in names]
    except OSError as error:
        sys.exit(f"cannot fetch {MODEL}: {error}")


@dataclass
class Job:
    """One caller's text so far. Dropping it frees its cache."""

    unread: list[int]  # The tokens that the model has yet to see: the prompt, and then one.
    cache: Any  # Keys and values: (layers, 2, heads, positions, head size).
    max_tokens: int
    length: int = 0  # Of the cache's part in use.
    tokens: list[int] = field(default_factory=list)
    sent: int = 0  # Characters.


class Gpt2:
    """Greedy decoding. A step's tokens share the matrix products, and each job attends alone."""

    def __init__(self, config_file: str, tokenizer_file: str, weights_file: str) -> None:
        import safetensors.torch
        import tokenizers

        self.config = json.loads(Path(config_file).read_text())
        self.tokenizer = tokenizers.Tokenizer.from_file(tokenizer_file).compile()
        weights = safetensors.torch.load_file(weights_file)
        self.weights = {name.removeprefix("transformer."): each for name, each in weights.items()}

    def start(self, prompt: str, max_tokens: int = 32) -> Job:
        """Streams the text that follows `prompt`, a piece for each token."""
        config, tokens = self.config, list(self.tokenizer.encode(prompt).ids)
        positions = len(tokens) + max_tokens
        if not 0 < len(tokens) < positions <= config["n_positions"]:
            raise ferry.InvalidArgument(
                f"the prompt's {len(tokens)} tokens and max_tokens={max_tokens} must each be at "
                f"least 1, and together at most {config['n_positions']}"
            )
        heads = config["n_head"]
        shape = (config["n_layer"], 2, heads, positions, config["n_embd"] // heads)
        return Job(tokens, self.weights["wte.weight"].new_empty(shape), max_tokens)

    def step(self, jobs: list[Job]) -> list[object]:
        going = [job for job in jobs if len(job.tokens) < job.max_tokens]
        tokens = dict(zip(map(id, going), self.predict(going) if going else [], strict=True))
        return [self.advance(job, tokens.get(id(job))) for job in jobs]

    def advance(self, job: Job, token: int | None) -> object:
        if token is None or token == self.config["eos_token_id"]:
            return ferry.END
        job.length += len(job.unread)
        job.unread = [token]
        job.tokens.append(token)
        text = self.tokenizer.decode(job.tokens).rstrip("\ufffd")  # Half a character waits.
        piece, job.sent = text[job.sent :], len(text)
        return piece

    def predict(self, jobs: list[Job]) -> list[int]:
        import torch
        from torch.nn.functional import gelu, layer_norm, scaled_dot_product_attention

        weights, heads = self.weights, self.config["n_head"]

        def linear(name: str, x: Any) -> Any:
            return torch.addmm(weights[f"{name}.bias"], x, weights[f"{name}.weight"])

        def norm(name: str, x: Any) -> Any:
            return layer_norm(x, x.shape[1:], weights[f"{name}.weight"], weights[f"{name}.bias"])

        def attend(job: Job, layer: int, qkv: Any) -> Any:
            end = job.length + len(qkv)
            qkv = qkv.unflatten(1, (3, heads, -1)).permute(1, 2, 0, 3)
            job.cache[layer, :, :, job.length : end] = qkv[1:]
            keys, values = job.cache[layer, :, None, :, :end]
            mixed = scaled_dot_product_attention(qkv[:1], keys, values, is_causal=job.length == 0)
            return mixed[0].transpose(0, 1).flatten(1)

        counts = [len(job.unread) for job in jobs]
        tokens = [token for job in jobs for token in job.unread]
        positions = [job.length + n for job in jobs for n in range(len(job.unread))]
        x = weights["wte.weight"][tokens] + weights["wpe.weight"][positions]
        for layer in range(self.config["n_layer"]):
            block = f"h.{layer}"
            parts = linear(f"{block}.attn.c_attn", norm(f"{block}.ln_1", x)).split(counts)
            mixed = [attend(job, layer, qkv) for job, qkv in zip(jobs, parts, strict=True)]
            x = x + linear(f"{block}.attn.c_proj", torch.cat(mixed))
            hidden = linear(f"{block}.mlp.c_fc", norm(f"{block}.ln_2", x))
            x = x + linear(f"{block}.mlp.c_proj", gelu(hidden, approximate="tanh"))
        last = norm("ln_f", x[torch.tensor(counts).cumsum(0) - 1])
        return list((last @ weights["wte.weight"].T).argmax(1).tolist())

    def run_alone(self, prompt: str, max_tokens: int) -> list[object]:
        job = self.start(prompt, max_tokens)
        return list(iter(lambda: self.step([job])[0], ferry.END))


def read(address: str, prompt: str, max_tokens: int) -> list[str]:
    """A caller, in a process of its own. It could show each piece as it comes."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's.
    with ferry.Client(address, timeout=120) as client:
        return list(client.generate.stream(prompt, max_tokens))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", nargs="*", default=PROMPTS, help="one for each caller")
    parser.add_argument("--tokens", type=int, default=32, help="for each (default: %(default)s)")
    options = parser.parse_args()

    print(f"Fetching {MODEL}", flush=True)
    model = Gpt2(*fetch())
    server = ferry.Server("127.0.0.1:0")
    server.bind_stream("generate", model.start, model.step, batch_size=16)
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(min(len(options.prompts), 16), context) as pool, server:
        server.start()
        start = time.monotonic()
        futures = [pool.submit(read, server.address, p, options.tokens) for p in options.prompts]
        texts = [future.result() for future in futures]
        seconds = time.monotonic() - start
        largest = server.stats()["methods"]["generate"]["batch_size"]["max"]

    for prompt, pieces in zip(options.prompts, texts, strict=True):
        print(f"{prompt!r} -> {''.join(pieces)!r}")
    count = sum(map(len, texts))
    print(f"{count} tokens in steps of up to {largest:.0f}, {seconds:.1f} s with start-up")
    if texts != [model.run_alone(prompt, options.tokens) for prompt in options.prompts]:
        sys.exit("a caller's text differs from the one that it gets alone")
    print("Each caller got the text that it gets alone.")


if __name__ == "__main__":
    try:
        main()
    except ferry.InvalidArgument as error:
        sys.exit(error.message if isinstance(error, ferry.RemoteError) else str(error))
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
