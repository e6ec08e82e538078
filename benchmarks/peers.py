"""Another tool's weight-only FP4 form of a model, for `accuracy.py --saved` to score.

The tools pin another transformers, so run this in an environment of its own. ModelOpt and
llmcompressor's AWQ need a GPU.
"""

import argparse
import copy
import importlib
import time
from pathlib import Path

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

WINDOWS, LENGTH = 32, 512
DEVICE = "cuda:0" if torch.cuda.is_available() else "cpu"
PACKAGES = {"modelopt": "modelopt.torch.quantization"}


def llmcompressor(model, tokenizer, windows: Tensor, format: str, recipe: str, out: str) -> None:
    """The recipe is an observer for GPTQ, with "awq+" in front if AWQ's scaling goes first."""
    from compressed_tensors.quantization import preset_name_to_scheme
    from datasets import Dataset
    from llmcompressor import oneshot
    from llmcompressor.modifiers.gptq import GPTQModifier
    from llmcompressor.modifiers.transform.awq import AWQModifier

    scheme = preset_name_to_scheme(f"{format.upper()}A16", ["Linear"])
    scheme.weights.observer = recipe.removeprefix("awq+")
    gptq = GPTQModifier(config_groups={"linear": scheme}, ignore=["lm_head"])
    oneshot(
        model=model,
        processor=tokenizer,
        dataset=Dataset.from_dict({"input_ids": windows, "attention_mask": windows * 0 + 1}),
        recipe=[AWQModifier(), gptq] if recipe.startswith("awq+") else gptq,
        num_calibration_samples=len(windows),
        max_seq_length=LENGTH,
        batch_size=8,
        output_dir=out,
    )


def auto_round(model, tokenizer, windows: Tensor, format: str, recipe: str, out: str) -> None:
    """The recipe is the number of steps: 200 by default, and 1000 in auto-round-best."""
    from auto_round import AutoRound

    data = {"dataset": list(windows.split(1)), "nsamples": len(windows), "seqlen": LENGTH}
    options = {"iters": int(recipe), "enable_alg_ext": True, "device_map": DEVICE}
    options |= {"enable_torch_compile": False, "low_cpu_mem_usage": False}
    scheme = {"scheme": format.upper(), "act_bits": 16, "act_data_type": "float"}
    tuned, _ = AutoRound(model, tokenizer, **scheme, **data, **options).quantize()
    _save_dense(tuned, out)


def modelopt(model, tokenizer, windows: Tensor, format: str, recipe: str, out: str) -> None:
    """The recipe is gptq, local_hessian (NVFP4 alone) or none, which is MXFP4's preset."""
    from modelopt.torch import quantization

    preset = "NVFP4_W4A4_WEIGHT_LOCAL_HESSIAN_CFG" if format == "nvfp4" else "MXFP4_DEFAULT_CFG"
    config = copy.deepcopy(getattr(quantization, preset))
    config["quant_cfg"].append({"quantizer_name": "*input_quantizer", "enable": False})
    # Its docs advise going layer by layer, and for local_hessian one window at a time.
    config["algorithm"] = {"method": recipe, "layerwise": {"enable": True}}
    if recipe == "none":
        config["algorithm"] = None
    model.to(DEVICE)  # the other tools take a model on the host, and move it themselves
    batches = windows.to(DEVICE).split(1 if recipe == "local_hessian" else 4)
    quantization.quantize(model, config, lambda each: [each(ids) and None for ids in batches])
    quantization.fold_weight(model)
    _save_dense(model, out)


def _save_dense(model, out: str) -> None:
    """The rounded weights alone, as these tools' own files would round the activations too."""
    vars(model.config).pop("quantization_config", None)
    plain, rounded = AutoModelForCausalLM.from_config(model.config), model.state_dict()
    plain.load_state_dict({name: rounded[name] for name in plain.state_dict()})
    for name, weight in plain.model.layers.named_parameters():
        if weight.ndim == 2:
            sizes = weight.detach()[:8].abs().reshape(-1, 16).sort().values
            if sizes.diff().count_nonzero(1).max() >= 8:
                raise RuntimeError(f"a block of layers.{name} has more magnitudes than FP4 has")
    plain.save_pretrained(out)


def main() -> None:
    tools = {each.__name__: each for each in (llmcompressor, auto_round, modelopt)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tool", choices=tools)
    parser.add_argument("recipe", help="as the tool's function here describes it")
    parser.add_argument("calibration", type=Path)
    parser.add_argument("out")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--format", choices=["nvfp4", "mxfp4"], default="nvfp4")
    arguments = parser.parse_args()
    importlib.import_module(PACKAGES.get(arguments.tool, arguments.tool))  # not part of the time
    start = time.perf_counter()
    model = AutoModelForCausalLM.from_pretrained(arguments.model)
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    ids = torch.tensor(tokenizer(arguments.calibration.read_text("utf-8")).input_ids)
    windows = ids.unfold(0, LENGTH, LENGTH)
    windows = windows[torch.linspace(0, len(windows) - 1, WINDOWS).long()]
    tool = tools[arguments.tool]
    tool(model, tokenizer, windows, arguments.format, arguments.recipe, arguments.out)
    print(f"Quantizing took {time.perf_counter() - start:.0f} s")


if __name__ == "__main__":
    main()
