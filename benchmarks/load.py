"""Times loading, and measures its peak GPU memory, on random weights: python benchmarks/load.py

docs/performance.md has the method.
"""

import argparse
import gc
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file

import fp4kit

_LLAMA = {"vocab_size": 128256, "num_attention_heads": 32, "num_key_value_heads": 8}
MODELS = {
    "Llama-3.2-1B": transformers.LlamaConfig(
        **_LLAMA,
        hidden_size=2048,
        intermediate_size=8192,
        num_hidden_layers=16,
        tie_word_embeddings=True,
    ),
    "Llama-3.1-8B": transformers.LlamaConfig(**_LLAMA, intermediate_size=14336),
    "Qwen3-30B-A3B, 4 layers": transformers.Qwen3MoeConfig(num_hidden_layers=4),
}


def run(action: Callable[[], object]) -> tuple[float, int, int]:
    """Seconds, the bytes that the result holds on the GPU, and the peak."""
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before, start = torch.cuda.memory_allocated(), time.perf_counter()
    result = action()
    torch.cuda.synchronize()
    seconds, held = time.perf_counter() - start, torch.cuda.memory_allocated() - before
    del result
    return seconds, held, torch.cuda.max_memory_allocated() - before


def measure(name: str, dense: Path, packed: Path, with_dense: bool) -> None:
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(MODELS[name], dtype=torch.bfloat16)
    largest = max(parameter.nbytes for parameter in model.parameters())
    if with_dense:
        model.save_pretrained(dense)
    fp4kit.patch_model(model, "nvfp4", method="nearest")
    model.save_pretrained(packed)
    ids = torch.arange(8, device="cuda")[None]
    wanted, found = model(ids).logits, fp4kit.load(packed, device_map="cuda")(ids).logits
    if not (found - wanted).norm() < 0.03 * wanted.norm():
        raise RuntimeError(f"{name} did not load as it was saved")
    del model

    def row(source: str, seconds: float, reading: str, held: int, peak: int) -> None:
        sizes = " | ".join(f"{size / 1e6:.0f}" for size in (held, peak, held + 2 * largest))
        print(f"| {name} | {source} | {seconds:.2f} | {reading} | {sizes} |", flush=True)

    files, ours, theirs = list(packed.glob("*.safetensors")), [], []
    for _ in range(3):
        theirs.append(run(lambda: [load_file(file, device="cuda") for file in files])[0])
        ours.append(run(lambda: fp4kit.load(packed, device_map="cuda")))
    seconds, held, peak = sorted(ours)[1]
    row("NVFP4", seconds, f"{statistics.median(theirs):.2f}", held, peak)
    if with_dense:
        seconds, held, peak = run(lambda: fp4kit.load(dense, "nvfp4", device_map="cuda"))
        row("bf16", seconds, "", held, peak)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, action="append")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this benchmark needs an NVIDIA GPU")
    warnings.filterwarnings("ignore", "fp4kit: this checkpoint")
    transformers.logging.disable_progress_bar()
    print(f"{torch.cuda.get_device_name()}, transformers {transformers.__version__}\n")
    print("| Shape | From | fp4kit.load, s | safetensors, s | Loaded, MB | Peak, MB | Limit, MB |")
    print("|---" * 7 + "|")
    for name in arguments.model or MODELS:
        with tempfile.TemporaryDirectory() as folder:
            # The 8B model's dense form would only add minutes of writing.
            measure(name, Path(folder, "dense"), Path(folder, "packed"), "8B" not in name)


if __name__ == "__main__":
    main()
