"""Many `openai` clients of a server on loopback: python benchmarks/serve.py [-- VLLM'S FLAGS]

On random weights in a temporary folder: 6 GB for Llama-3.1-8B's shape. A word is a token.
"""

import argparse
import contextlib
import gc
import json
import multiprocessing
import os
import random
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial

import numpy as np
import openai
import torch
from decode import NEW_TOKENS, rate
from shapes import MODELS, fp4_model
from tokenizers import Tokenizer, pre_tokenizers
from tokenizers.models import WordLevel
from transformers import PreTrainedTokenizerFast

import fp4kit

# Each takes the model's folder next.
SERVERS = {
    "transformers": ["fp4kit", "serve"],
    "vllm": ["fp4kit", "serve", "--engine", "vllm"],
    "vllm-swap": ["fp4kit", "serve", "--engine", "vllm"],
    "vllm-alone": ["vllm.entrypoints.cli.main", "serve"],
}
NAME = "model"
START_SECONDS = 1200
PAUSE_SECONDS = 0.1  # the mean, before each of a client's requests
WORDS = 10_000  # that prompts draw from, so that no two share a start


def save_model(folder: str, name: str, layers: int | None) -> float | None:
    """Returns the tokens a second of `generate` on a GPU, at batch 1 after a prompt of 128."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = fp4_model(name, None, device, **{"num_hidden_layers": layers} if layers else {})
    model.save_pretrained(folder)
    save_tokenizer(folder, model.config.vocab_size)
    return rate(fp4kit.optimize_decode(model), 1, 128) if device == "cuda" else None


def save_tokenizer(folder: str, size: int) -> None:
    words = Tokenizer(WordLevel({f"w{index}": index for index in range(size)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)


@contextlib.contextmanager
def serving(server: str, folder: str, vllm_flags: list[str]) -> Iterator[int]:
    """Its port, once it answers."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", *SERVERS[server], folder, "--served-model-name", NAME]
    command += ["--host", "127.0.0.1", "--port", str(port)]
    command += vllm_flags if server != "transformers" else []
    quiet = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "HF_HUB_OFFLINE": "1"}
    local = {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    environment = os.environ | quiet | local | {"FP4KIT_VLLM": "0"}  # `--engine vllm` sets it
    environment["FP4KIT_VLLM_STEP"] = "0" if server == "vllm-swap" else "1"
    with subprocess.Popen(command, env=environment, stdout=sys.stderr) as process:
        try:
            wait_for(process, port)
            yield port
        finally:
            process.terminate()


def connect(port: int) -> openai.OpenAI:
    return openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0)


def wait_for(process: subprocess.Popen, port: int) -> None:
    deadline = time.monotonic() + START_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(openai.APIConnectionError), connect(port) as client:
            client.models.list(timeout=5)
            return
        time.sleep(0.5)
    raise RuntimeError(f"the server did not start: {' '.join(process.args)}")


def ask(client: openai.OpenAI, draw: random.Random, length: int, count: int) -> list[float]:
    """When the request left, and when each token came."""
    prompt = " ".join(f"w{draw.randrange(WORDS)}" for _ in range(length))
    times = [time.perf_counter()]
    # As lines, because the client takes longer to build a chunk's object than a GPU takes a token.
    with client.completions.with_streaming_response.create(
        model=NAME, prompt=prompt, max_tokens=count, temperature=0, stream=True
    ) as response:
        for line in response.iter_lines():
            if line.startswith("data: {"):
                event = json.loads(line.removeprefix("data: "))
                if "error" in event:
                    raise RuntimeError(f"the server failed: {event['error']}")
                for choice in event["choices"]:
                    times += [time.perf_counter()] * len(choice["text"].split())
    if len(times) != 1 + count:
        raise RuntimeError(f"an answer has {len(times) - 1} tokens, not {count}")
    return times


def converse(port: int, requests: int, load: argparse.Namespace, seed: str) -> list[list[float]]:
    """One client. Its prompts' lengths are uniform in their logarithm."""
    draw, (shortest, longest), answers = random.Random(seed), load.prompt_tokens, []
    with connect(port) as client:
        for _ in range(requests):
            time.sleep(draw.expovariate(1 / PAUSE_SECONDS))
            length = round(shortest * (longest / shortest) ** draw.random())
            try:
                answers.append(ask(client, draw, length, load.new_tokens))
            except openai.APIError as error:  # the pool cannot unpickle it, and would wait for ever
                raise RuntimeError(f"a request failed: {error}") from error
    return answers


def measure(port: int, clients: int, load: argparse.Namespace) -> str:
    """Each client has a process, or Python's lock would set the pace. The first round warms up."""
    with multiprocessing.get_context("fork").Pool(clients) as pool:
        for stage, requests in enumerate((1, max(2, load.requests // clients))):
            seeds = [f"{clients} {stage} {client}" for client in range(clients)]
            answers = pool.map(partial(converse, port, requests, load), seeds, chunksize=1)
    times = np.concatenate(answers)
    waits = 1e3 * np.diff(times)
    figures = np.concatenate([np.percentile(each, [50, 99]) for each in np.hsplit(waits, [1])])
    cells = " | ".join(f"{figure:.1f}" for figure in figures)
    return f"{clients} | {waits.size / np.ptp(times):.0f} | {cells}"


def streamed_rate(port: int) -> float:
    """One client's, from the first token to the last, after a prompt of 128."""
    draw = random.Random(0)
    with connect(port) as client:
        answers = [ask(client, draw, 128, 1 + NEW_TOKENS) for _ in range(3)]
    return NEW_TOKENS / np.median([times[-1] - times[1] for times in answers])


def batch_rate(port: int, batch: int, tokens: int = NEW_TOKENS) -> float:
    """Of vLLM's decode steps, after prompts of 128. A run of one token is all prefill."""

    def seconds(count: int) -> float:
        prompts = np.random.default_rng().integers(WORDS, size=(batch, 128)).tolist()
        start = time.perf_counter()
        answer = client.completions.create(
            model=NAME, prompt=prompts, max_tokens=count, temperature=0
        )
        assert answer.usage.completion_tokens == batch * count
        return time.perf_counter() - start

    with connect(port) as client:
        rounds = [[seconds(count) for count in (1, 1 + tokens)] for _ in range(4)]
    short, long = np.median(rounds[1:], 0)
    return batch * tokens / (long - short)


def first_token(port: int, length: int) -> float:
    """In ms, for one client."""
    draw = random.Random(length)
    with connect(port) as client:
        return 1e3 * np.median([np.diff(ask(client, draw, length, 1)) for _ in range(10)][1:])


def report_clients(port: int, load: argparse.Namespace) -> None:
    print("| Clients | Tokens/s | First token | p99 | Each token | p99 |\n" + "|---" * 6 + "|")
    for clients in load.clients:
        print(f"| {measure(port, clients, load)} |", flush=True)


def report_engine(port: int, batches: list[int]) -> None:
    rates = (f"{batch_rate(port, batch):.0f} at {batch}" for batch in batches)
    print(f"\nTokens/s of a batch that starts together: {', '.join(rates)}")
    waits = (f"{first_token(port, length):.1f} at {length}" for length in (128, 2048))
    print(f"First token alone: {', '.join(waits)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, default="Llama-3.1-8B")
    parser.add_argument("--layers", type=int, help="fewer than the model's, for a rehearsal")
    parser.add_argument("--servers", nargs="+", choices=SERVERS, default=["transformers"])
    parser.add_argument("--clients", nargs="+", type=int, default=[1, 16, 64])
    parser.add_argument(
        "--requests", type=int, default=64, help="in all, and two a client at least"
    )
    parser.add_argument("--prompt-tokens", nargs=2, type=int, default=[32, 2048])
    parser.add_argument("--new-tokens", type=int, default=256)
    parser.add_argument("vllm_flags", nargs="*")
    load = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        direct = save_model(folder, load.model, load.layers)
        gc.collect(), torch.cuda.empty_cache()  # the servers need the GPU's memory
        print(f"{load.model} on {torch.cuda.get_device_name() if direct else 'the CPU'}")
        for server in load.servers:
            print(f"\n{server}. Times are in ms: the median, and the 99th percentile.\n")
            with serving(server, folder, load.vllm_flags) as port:
                report_clients(port, load)
                if server != "transformers":
                    report_engine(port, load.clients)
                if direct:
                    served = streamed_rate(port)
                    print(f"\nOne stream: {served:.0f} tokens/s, {served / direct:.0%} of generate")


if __name__ == "__main__":
    main()
