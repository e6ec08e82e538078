"""transformers' own save_pretrained, on a model that was patched in part."""

import subprocess
import sys

import models
import peft
import pytest
import torch
from reference import error
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import fp4kit

pytestmark = pytest.mark.filterwarnings("ignore:fp4kit")


@pytest.fixture
def model():
    model = models.causal_lm()
    fp4kit.patch_model(model.model.layers[0], "nvfp4")
    return model


@pytest.mark.parametrize("way", ["plain", "named", "positional"])
def test_it_is_refused_before_anything_is_written(way, model, tmp_path):
    arguments = (True, model.state_dict()) if way == "positional" else ()
    options = {"state_dict": model.state_dict()} if way == "named" else {}
    with pytest.raises(RuntimeError, match=r"model\.layers\.0\..*make_savable"):
        model.save_pretrained(tmp_path, *arguments, **options)
    assert not list(tmp_path.iterdir())
    fp4kit.make_savable(model)
    wanted = models.logits(model)
    model.save_pretrained(tmp_path)
    assert torch.equal(models.logits(model), wanted)
    assert error(models.logits(fp4kit.load(tmp_path)), wanted) < 1e-5


def test_a_wrapper_that_renames_the_layers_does_not_hide_them(model, tmp_path):
    model.model.layers[0] = checkpoint_wrapper(model.model.layers[0])
    with pytest.raises(RuntimeError, match="make_savable"):
        model.save_pretrained(tmp_path, state_dict=model.state_dict())


def test_dense_weights_and_an_adapter_are_still_saved(model, tmp_path):
    dense = models.causal_lm()
    model.save_pretrained(tmp_path / "dense", state_dict=dense.state_dict())
    assert models.logits(fp4kit.load(tmp_path / "dense")).equal(models.logits(dense))
    model.add_adapter(peft.LoraConfig())
    model.save_pretrained(tmp_path / "adapter")
    assert (tmp_path / "adapter" / "adapter_model.safetensors").exists()


BUILT_LATER = """
layer = fp4kit.MXFP4Linear.from_linear(torch.nn.Linear(64, 64))
assert "transformers.modeling_utils" not in sys.modules
import transformers
model = transformers.GPT2Model(transformers.GPT2Config(n_embd=64, n_head=2, n_layer=1))
model.h[0].attn.c_proj = layer
guarded = transformers.PreTrainedModel.save_pretrained
blocks = torch.nn.Sequential(torch.nn.ReLU(), torch.nn.ReLU())
torch.compile(lambda x: blocks[:1](x), backend="eager", fullgraph=True)(torch.ones(1))
assert transformers.PreTrainedModel.save_pretrained is guarded
"""
UNPICKLED = "model = torch.load('model.pt', weights_only=False)"


@pytest.mark.parametrize("steps", [BUILT_LATER, UNPICKLED], ids=["built later", "unpickled"])
def test_a_fresh_process_refuses_it_too(steps, model, tmp_path):
    torch.save(model, tmp_path / "model.pt")
    code = f"import sys, torch, fp4kit\n{steps}\nmodel.save_pretrained('out')"
    run = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert "make_savable" in run.stderr
