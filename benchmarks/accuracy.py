"""The KL of each recipe on two texts: python benchmarks/accuracy.py wiki.valid.raw wiki.test.raw

The second text is the manual of the Python that runs this, unless `--manual` gives another's.
"""

import argparse
import itertools
import tempfile
import time
import warnings
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import fp4kit
from fp4kit.cli.scoring import evaluate
from fp4kit.offline.data import first_windows, open_data
from fp4kit.plugin import load_tokenizer

CALIBRATION, SCORED = {"windows": 32, "window_length": 512}, (16, 512)


def recipes(text: Path) -> dict[str, dict[str, Any]]:
    own, given = CALIBRATION | {"self_calibrate": True}, CALIBRATION | {"calibration": text}
    return {
        "search": {},
        "self": own,
        "text": given,
        "both": own | given,
        "high": own | given | {"effort": "high"},
        "fused": given | {"rotate": "fused"},
        "block": given | {"rotate": "block"},
        "w4a4": given | {"activations": "fp4"},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("calibration", type=Path)
    parser.add_argument("test", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--format", nargs="+", default=["nvfp4", "mxfp4"])
    parser.add_argument("--recipe", choices=recipes(Path()), nargs="+", default=["self", "high"])
    parser.add_argument("--saved", type=Path, nargs="+", help="score these checkpoints instead")
    parser.add_argument("--manual", type=Path, help="a file of pydoc_data's topics, end to end")
    parser.add_argument("--w4a8", action="store_true", help="score with FP8 activations too")
    parser.add_argument("--dtype", default="auto")
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", "fp4kit")
    name, loading = arguments.model, {"dtype": arguments.dtype, "device_map": "auto"}
    reference, tokenizer = fp4kit.load(name, **loading), load_tokenizer(name)
    manual = arguments.manual.read_text("utf-8") if arguments.manual else "\n".join(topics.values())
    texts = [
        first_windows(open_data(each, "text"), lambda: tokenizer, *SCORED)
        for each in (arguments.test, [manual])
    ]

    def score(folder: Path, activations: str | None = None) -> str:
        model = fp4kit.load(folder, activations=activations, **loading)
        return " | ".join(f"{evaluate(model, each, reference).kl:.3f}" for each in texts)

    print(f"{name}, {reference.dtype}, {reference.device}\n")
    print("| Recipe | Format | KL, test text | KL, manual | Quantizing, s |\n" + "|---" * 5 + "|")
    if arguments.saved:
        for saved in arguments.saved:
            print(f"| {saved.name} | | {score(saved)} | |", flush=True)
        return
    for recipe, format in itertools.product(arguments.recipe, arguments.format):
        options = recipes(arguments.calibration)[recipe]
        with tempfile.TemporaryDirectory() as folder:
            start, out = time.perf_counter(), Path(folder, "out")
            fp4kit.quantize_model(name, out, format, **options, dtype=arguments.dtype)
            seconds = time.perf_counter() - start
            kls = score(out, options.get("activations"))
            print(f"| {recipe} | {format} | {kls} | {seconds:.0f} |", flush=True)
            if arguments.w4a8:
                print(f"| {recipe}, W4A8 | {format} | {score(out, 'fp8')} | |", flush=True)


if __name__ == "__main__":
    main()
