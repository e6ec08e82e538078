"""One streaming client of `fp4kit serve`, against `generate`: python benchmarks/serve.py

On random weights of Llama-3.1-8B's shape, which take 6 GB in a temporary folder.
"""

import contextlib
import socket
import subprocess
import sys
import tempfile
import time

import openai
import torch
from decode import NEW_TOKENS, rate
from shapes import fp4_model
from tokenizers import Tokenizer, pre_tokenizers
from tokenizers.models import WordLevel
from transformers import PreTrainedTokenizerFast

import fp4kit


def save_tokenizer(folder: str, size: int) -> None:
    words = Tokenizer(WordLevel({f"w{index}": index for index in range(size)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    template = "{{ messages[0].content }}"
    PreTrainedTokenizerFast(tokenizer_object=words, chat_template=template).save_pretrained(folder)


def streamed_rate(client: openai.OpenAI, folder: str) -> float:
    """From the first word to the last. A word is a token."""
    messages = [{"role": "user", "content": " ".join(f"w{index}" for index in range(128))}]
    chunks = client.chat.completions.create(
        model=folder, messages=messages, max_tokens=1 + NEW_TOKENS, temperature=0, stream=True
    )
    texts = ((chunk.choices[0].delta.content or "") for chunk in chunks if chunk.choices)
    times = [time.perf_counter() for text in texts for _ in text.split()]
    return (len(times) - 1) / (times[-1] - times[0])


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as exits:
        model = fp4_model("Llama-3.1-8B")
        model.save_pretrained(folder)
        save_tokenizer(folder, model.config.vocab_size)
        direct = rate(fp4kit.optimize_decode(model), 1, 128)

        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        command = [sys.executable, "-m", "fp4kit", "serve", folder, "--port", str(port)]
        server = exits.enter_context(subprocess.Popen(command, stdout=subprocess.DEVNULL))
        exits.callback(server.terminate)
        while server.poll() is None:
            with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                break
            time.sleep(0.2)
        client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none")
        served = sorted([streamed_rate(client, folder) for _ in range(4)][1:])[1]
    print(
        f"{torch.cuda.get_device_name()}: generate {direct:.0f} tokens/s, "
        f"served {served:.0f} ({served / direct:.0%})"
    )


if __name__ == "__main__":
    main()
