"""The offline quantizer's time and memory, on random weights: python benchmarks/quantize.py

Each run is a fresh process, so that its peak host memory is its own. It quantizes a few layers, and
"Whole model" scales that up: each further layer takes as long as the slowest after the first, the
backward pass grows with the depth, and scoring and writing grow with the number of weights.

Drawing holds every layer at once, so it is always measured at full depth, on copies of the few
layers. Two batches are drawn, and each further one counts as long as the second.
"""

import argparse
import contextlib
import copy
import itertools
import json
import multiprocessing
import re
import resource
import tempfile
import time
import warnings
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import psutil
import torch
import transformers
from accelerate import init_empty_weights
from safetensors.torch import save_file
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from tokenizers.pre_tokenizers import Whitespace

import fp4kit
from fp4kit.offline.passes.final_kl import FinalKL
from fp4kit.offline.samples import sampler
from fp4kit.offline.source import DenseModel
from fp4kit.offline.workspace import Workspace

SHAPES = {
    "Llama-3.1-8B": {
        **{"vocab_size": 128256, "hidden_size": 4096, "intermediate_size": 14336},
        **{"num_attention_heads": 32, "num_key_value_heads": 8, "num_hidden_layers": 32},
    },
    "SmolLM2-135M": {
        **{"vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536},
        **{"num_attention_heads": 9, "num_key_value_heads": 3, "num_hidden_layers": 30},
    },
}
RECIPES: dict[str, dict[str, Any]] = {
    "search": {"calibration": None, "windows": None, "window_length": None},
    "gptq": {},
    "self": {"calibration": None, "self_calibrate": True},
    "high": {"effort": "high"},
    "self-high": {"self_calibrate": True, "effort": "high"},
    "fused": {"rotate": "fused"},
    "block": {"rotate": "block"},
    "w4a4": {"activations": "fp4"},
}
DRAWN_BATCHES = 2  # the first also compiles the kernels
COLUMNS = [
    *("Recipe", "Layers", "Drawing, s", "Backward pass, s", "Start and first layer, s"),
    *("Slowest later layer, s", "Scoring and writing, s", "In all, s", "Whole model, s"),
    *("GPU peak, GB", "GPU reserved, GB", "Host peak, GB", "Host after the last layer, GB"),
]


def skeleton(shape: str, **changes: int) -> Any:
    config = transformers.LlamaConfig(**SHAPES[shape] | changes, dtype="bfloat16")
    with init_empty_weights(include_buffers=False):
        return transformers.AutoModelForCausalLM.from_config(config).eval()


def write_model(folder: Path, shape: str, layers: int, device: str) -> None:
    """A shard for each tensor, so that this never holds more than one."""
    model = skeleton(shape, num_hidden_layers=layers)
    model.config.save_pretrained(folder)
    vocabulary = {str(index): index for index in range(model.config.vocab_size)}
    words = Tokenizer(WordLevel(vocabulary, "0"))
    words.pre_tokenizer = Whitespace()  # or the report's KL would have no tokens to score
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    state = model.state_dict()
    torch.manual_seed(0)
    for key, meta in state.items():
        values = torch.randn(meta.shape, device=device).mul_(0.02).add_(meta.ndim == 1)
        save_file({key: values.bfloat16().cpu()}, folder / f"{key}.safetensors")
    index = {"weight_map": {key: f"{key}.safetensors" for key in state}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def deepened(dense: DenseModel, whole: Any) -> DenseModel:
    """With the skeleton `whole`, whose layers read the stored ones in turn."""
    deep, stored = copy.copy(dense), dense.skeleton.config.num_hidden_layers

    def read(key: str, device: torch.device) -> torch.Tensor:
        return dense.read(re.sub(r"\d+", lambda index: str(int(index[0]) % stored), key), device)

    deep.skeleton, deep.read = whole, read
    return deep


class Watch:
    """Times the quantizer's phases and changes how it draws, for the rest of this process."""

    def __init__(self, whole: Any) -> None:
        self.spans = defaultdict[str, list[float]](list)
        self.layer_ends, self.resident, self.batches_left_out = list[float](), list[int](), 0
        self._time(sampler.TextSampler, "draw")
        self._time(sampler._Batch, "generate")
        self._time(FinalKL, "_measure")
        keep, load_author, generate = Workspace.keep, sampler.load_author, sampler._Batch.generate

        def timed_keep(*details: Any) -> None:
            """A layer ends when its result is on disk."""
            keep(*details)
            self.layer_ends.append(time.perf_counter())
            self.resident.append(psutil.Process().memory_info().rss)

        def generate_first_batches(batch: Any, model: Any, length: int) -> torch.Tensor:
            if len(self.spans["generate"]) < DRAWN_BATCHES:
                return generate(batch, model, length)
            self.batches_left_out += 1
            return torch.randint(whole.config.vocab_size, (len(batch._writers), length))

        Workspace.keep, sampler._Batch.generate = timed_keep, generate_first_batches
        sampler.load_author = lambda dense, *rest: load_author(deepened(dense, whole), *rest)

    def _time(self, owner: type, name: str) -> None:
        """Each of these ends with a copy to the host, and so waits for the GPU."""
        function = getattr(owner, name)

        def timed(*details: Any) -> Any:
            start, result = time.perf_counter(), function(*details)
            self.spans[name].append(time.perf_counter() - start)
            return result

        setattr(owner, name, timed)


def measure(dense: Path, layers: int, recipe: str, arguments: argparse.Namespace) -> str:
    warnings.filterwarnings("error", "fp4kit: the dense model does not fit")
    whole, few = skeleton(arguments.shape), skeleton(arguments.shape, num_hidden_layers=layers)
    watch, size = Watch(whole), (arguments.windows, arguments.window_length)
    ids = torch.randint(whole.config.vocab_size, size, generator=torch.manual_seed(0))
    options = {"calibration": ids, "windows": size[0], "window_length": size[1]} | RECIPES[recipe]
    with tempfile.TemporaryDirectory(dir=dense.parent) as folder:
        start = time.perf_counter()
        report = fp4kit.quantize_model(
            dense, Path(folder, "out"), arguments.format, **options, progress=False
        )
        total = time.perf_counter() - start
    ends = watch.layer_ends[:-1]  # the last entry is what lies outside the layers
    drawing, backward = sum(watch.spans["draw"]), sum(watch.spans["_measure"])
    first, finish = ends[0] - start - drawing - backward, start + total - ends[-1]
    slowest = max(later - earlier for earlier, later in itertools.pairwise(ends))
    depth = whole.config.num_hidden_layers
    scaled = (
        drawing
        + watch.batches_left_out * sum(watch.spans["generate"][-1:])
        + backward * depth / layers
        + first
        + slowest * (depth - 1)
        + finish * whole.num_parameters() / few.num_parameters()
    )
    on_gpu = (torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved())
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    seconds = [f"{each:.1f}" for each in (drawing, backward, first, slowest, finish, total, scaled)]
    if batches := ", ".join(f"{each:.1f}" for each in watch.spans["generate"]):
        seconds[0] += f" (batches: {batches}, and {watch.batches_left_out} left out)"
    sizes = (f"{each / 1e9:.2f}" for each in (*on_gpu, peak, watch.resident[-2]))
    row = " | ".join([recipe, str(layers), *seconds, *sizes])
    if not report.layers[0].error < 0.25:
        raise RuntimeError(f"the result is wrong: {report.layers[0]}, after {row}")
    return row


def import_model() -> None:
    skeleton("SmolLM2-135M", num_hidden_layers=1)


def new_process() -> ProcessPoolExecutor:
    """It does its imports at once, while it waits for its turn."""
    pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    pool.submit(import_model)
    return pool


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="Llama-3.1-8B")
    parser.add_argument("--format", choices=("nvfp4", "mxfp4"), default="nvfp4")
    parser.add_argument("--recipe", choices=RECIPES, nargs="+", default=["gptq"])
    parser.add_argument("--layers", type=int, nargs="+", default=[2, 6])
    parser.add_argument("--windows", type=int, default=128)
    parser.add_argument("--window-length", type=int, default=2048)
    arguments = parser.parse_args()
    if min(arguments.layers) < 2:
        parser.error("the first layer includes the start, so there must be at least two")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    name = torch.cuda.get_device_name() if device == "cuda" else "CPU"
    tokens = f"{arguments.windows} x {arguments.window_length} tokens"
    print(f"{name}, {arguments.shape}, {arguments.format}, {tokens}\n")
    print(f"| {' | '.join(COLUMNS)} |\n" + "|---" * len(COLUMNS) + "|", flush=True)
    for layers in arguments.layers:
        with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
            dense = Path(folder, "dense")
            pools = [stack.enter_context(new_process()) for _ in arguments.recipe]
            write_model(dense, arguments.shape, layers, device)
            torch.cuda.empty_cache()
            for recipe, pool in zip(arguments.recipe, pools, strict=True):
                row = pool.submit(measure, dense, layers, recipe, arguments).result()
                print(f"| {row} |", flush=True)
                pool.shutdown()


if __name__ == "__main__":
    main()
