"""For the tests of the fast loop: lively models, forced text, and its stand-in on a CPU."""

import copy

import models
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import fp4kit
from fp4kit.plugin.generate import call, engine, hooks, obstacles
from fp4kit.plugin.generate.forward import graphs
from fp4kit.plugin.patch import subclass
from fp4kit.runtime import Cache, References


def lively(family="llama", dtype=torch.float32, **settings):
    """With the usual tiny weights attention is uniform, and a wrong rope or mask goes unseen."""
    model = (models.moe if family in models.MOE_FAMILIES else models.causal_lm)(family, **settings)
    return enliven(model, dtype)


def enliven(model, dtype):
    width = model.config.get_text_config().hidden_size
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if "norm" in name:
                parameter.uniform_(0.5, 1.5)
            elif "sinks" in name or "embed" in name:
                parameter.normal_()
            elif name.endswith(("bias", "weight", "proj")) and "conv" not in name:
                parameter.normal_(std=width**-0.5)
            elif "conv1d" in name:
                parameter.normal_(std=0.5)
            if name.endswith(("A_log", "dt_bias")):  # some heads forget at once, and some hardly
                parameter.copy_(torch.linspace(-4, 1, len(parameter)))
            elif name.endswith((".D", "router.scale", "per_expert_scale")):
                parameter.uniform_(0.3, 2)
        for module in model.modules():
            if hasattr(module, "v_norm"):  # Gemma 4 leaves the scaling of its scores to this
                module.k_norm.weight *= module.head_dim**-0.5
        for name, buffer in model.named_buffers():
            if name.endswith("correction_bias"):
                buffer.normal_(std=0.2)
            elif name.endswith("layer_scalar"):
                buffer.uniform_(0.4, 0.8)
    return model.to(dtype)


def next_turn(inputs, said, more):
    """The inputs for all that has been said, and more."""
    answer = torch.ones_like(said.sequences[:, inputs["input_ids"].shape[1] :]).cpu()
    return {
        "input_ids": torch.cat([said.sequences.cpu(), more["input_ids"]], 1),
        "attention_mask": torch.cat([inputs["attention_mask"], answer, more["attention_mask"]], 1),
    }


def twins_of(model, optimize, device):
    """A fast copy, as exact as the device allows, and the plain model in float32."""
    dtype = torch.float32 if device.type == "cpu" else torch.float16
    model = model.to(dtype)
    if any(name.endswith(".experts") for name, _ in model.named_modules()):
        fp4kit.patch_model(model, {"experts": "nvfp4"}, method="nearest")  # or they run apart
    return optimize(copy.deepcopy(model)), fp4kit.dequantize_model(model.float())


def assert_alike(found, wanted):
    assert step_errors(found, wanted).max() < (0.01 if found.sequences.is_cuda else 1e-4)


def quantized(family, format="nvfp4", dtype=torch.bfloat16, **settings):
    model = lively(family, dtype, **settings)
    if format:
        fp4kit.patch_model(model, format, method="nearest")
    return model


def compare(model, optimize, lengths=(21, 3, 12), steps=50, quantile=1.0):
    """The fast loop may be little further from float32 than the plain 16-bit loop is."""
    inputs, tokens = prompts(lengths, "cpu"), torch.randint(256, (len(lengths), steps))
    wanted = forced(fp4kit.dequantize_model(copy.deepcopy(model).float()), inputs, tokens)
    noise = step_errors(
        forced(fp4kit.dequantize_model(copy.deepcopy(model)), inputs, tokens), wanted
    )
    model = optimize(model)
    errors = step_errors(forced(model, inputs, tokens), wanted)
    assert hooks.engine_of(hooks.generator_in(model)).fused
    assert errors.mean() < 1.25 * noise.mean() or quantile < 1
    assert errors.quantile(quantile) < min(2 * noise.quantile(quantile), 0.1)


def prompts(lengths, device, pad=0):
    """Random tokens, padded on the left."""
    mask = torch.arange(max(lengths), 0, -1) <= torch.tensor(lengths)[:, None]
    ids = torch.randint(1, 256, mask.shape).where(mask, pad)
    return {"input_ids": ids.to(device), "attention_mask": mask.long().to(device)}


def forced(model, inputs, tokens, **options):
    """The output of `generate` when it must go on with these tokens."""
    inputs = {name: value.to(model.device) for name, value in inputs.items()}
    tokens, start = tokens.to(model.device), inputs["input_ids"].shape[1]

    def force(ids, scores):
        return torch.zeros_like(scores).scatter_(1, tokens[:, ids.shape[1] - start, None], 1)

    output = model.generate(
        **inputs,
        max_new_tokens=tokens.shape[1],
        logits_processor=[force],
        output_logits=True,
        return_dict_in_generate=True,
        **options,
    )
    assert torch.equal(output.sequences[:, start:], tokens)
    return output


def step_errors(found, wanted):
    """Relative, for each sequence at each step."""
    found, wanted = (torch.stack(each.logits).double().cpu() for each in (found, wanted))
    return (found - wanted).norm(dim=-1) / wanted.norm(dim=-1)


def cache_of(output):
    return output["cache" if "cache" in output else "past_key_values"]


class _Tape(TorchDispatchMode):
    """Stands in for a CUDA graph: it repeats torch's operations, and none of the Python."""

    def __init__(self):
        super().__init__()
        self.operations = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        self.operations.append((operator, args, kwargs or {}, result))
        return result

    def replay(self):
        current = {}

        def latest(tensor):
            return current.get(id(tensor), tensor)

        for operator, *operands, recorded in self.operations:
            args, kwargs = tree_map_only(torch.Tensor, latest, operands)
            pairs = zip(tree_leaves(recorded), tree_leaves(operator(*args, **kwargs)), strict=True)
            current.update((id(old), new) for old, new in pairs)


class _Recorder:
    def record(self, step):
        step()
        with _Tape() as tape:
            step()
        return tape.replay


class _References(References):
    obstacle = staticmethod(lambda step: None)


def simulate_on_cpu(monkeypatch):
    """Returns a stand-in for optimize_decode."""
    monkeypatch.setattr(obstacles, "GRAPH_DEVICE", "cpu")
    monkeypatch.setattr(engine, "Graphs", _References)
    monkeypatch.setattr(graphs, "Recorder", _Recorder)

    def optimize(model, **options):
        call.Options(**options).give_to(hooks.generator_in(model))
        subclass.extend(hooks.generator_in(model), hooks.fast_decoding)
        return model

    return optimize


def assert_survives_running_out(twins, lengths, most, monkeypatch, message=None):
    """A second turn runs out of memory past `most` tokens, and is then tried again."""
    first, more = (prompts([length], "cpu") for length in lengths)
    tokens, reserve = torch.randint(256, (1, 3)), Cache.reserve
    monkeypatch.setattr("fp4kit.runtime.batch.TOKEN_SIZES", (16, 128))

    def run_out(cache, lengths, ahead):
        if lengths.max() > most:
            raise torch.OutOfMemoryError
        reserve(cache, lengths, ahead)

    def chat(model, fails):
        said = forced(model, first, tokens)
        inputs, cache = next_turn(first, said, more), cache_of(said)
        if fails:
            with monkeypatch.context() as patch:
                patch.setattr(Cache, "reserve", run_out)
                with pytest.raises(torch.OutOfMemoryError, match=message):
                    forced(model, inputs, tokens, past_key_values=cache)
        return forced(model, inputs, tokens, past_key_values=cache)

    assert_alike(*map(chat, twins, (True, False)))
