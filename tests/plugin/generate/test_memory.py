import contextlib
import gc
import random

import pytest
import torch
from decoding import lively, prompts

import fp4kit
from fp4kit.plugin.generate import hooks
from fp4kit.runtime.capture import Recorder

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error:fp4kit.*(decode|generate|prompt)")]


@pytest.fixture
def model():
    model = lively(dtype=torch.bfloat16, num_hidden_layers=1).cuda()
    model.set_attn_implementation("eager")  # cuDNN would plan anew for each length
    fp4kit.patch_model(model, "nvfp4")
    return fp4kit.optimize_decode(model)


@contextlib.contextmanager
def room_for(nbytes):
    gc.collect(), torch.cuda.empty_cache()
    total = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + nbytes) / total)
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def test_500_mixed_calls_reuse_their_graphs_and_memory(model):
    draw, held = random.Random(0), []
    for call in range(500):
        batch, longest = (16, 700) if call == 0 else (draw.randint(1, 16), draw.randint(1, 700))
        inputs = prompts([longest, *(draw.randint(1, longest) for _ in range(batch - 1))], "cuda")
        model.generate(**inputs, max_new_tokens=draw.randint(2, 9), do_sample=call % 2 == 0)
        del inputs
        held.append(torch.cuda.memory_allocated())
    assert len(set(held[100:])) == 1
    assert len(hooks.engine_of(model).fused.replays) <= 5 * 19  # sizes of batch, and of tokens


@pytest.mark.parametrize("is_warm", [True, False])
def test_running_out_of_memory_leaves_the_model_usable(is_warm, model):
    inputs, large = prompts([9, 4], "cuda"), prompts([4000] * 256, "cuda")
    wanted = model.generate(**inputs, max_new_tokens=9)
    if not is_warm:
        fp4kit.optimize_decode(model)
    with room_for(2**26):
        with pytest.raises(torch.OutOfMemoryError, match=r"batch of 256.*try fewer"):
            model.generate(**large, max_new_tokens=9)
        assert torch.equal(model.generate(**inputs, max_new_tokens=9), wanted)


def test_a_capture_gets_the_memory_that_torch_has_cached():
    total, recorder = torch.zeros((), device="cuda"), Recorder()

    def step():
        total.add_(torch.ones(2**26, device="cuda")[-1])

    with room_for(3 * 2**27):  # one and a half of that tensor
        replay = recorder.record(step)
    replay()
    recorder.record(step)()
    assert total.item() == 4


def test_a_module_that_asks_the_gpu_is_not_captured(model):
    inputs = prompts([9, 4], "cuda")
    model.model.layers[0].mlp.forward = lambda x: x if x.sum().item() else -x
    with pytest.warns(UserWarning) as notices:
        assert model.generate(**inputs, max_new_tokens=9).shape == (2, 18)
    assert sum("cannot be captured" in str(each.message) for each in notices) == 2


def test_fusing_copies_no_weight_and_leaving_the_gpu_frees_all():
    sizes = {"hidden_size": 1024, "intermediate_size": 8192, "num_attention_heads": 16}
    model, inputs = lively(dtype=torch.bfloat16, **sizes), prompts([9], "cuda")
    fp4kit.patch_model(model.cuda(), "mxfp4")
    model.generate(**inputs, max_new_tokens=3)
    gc.collect()
    before = torch.cuda.memory_allocated()
    fp4kit.optimize_decode(model).generate(**inputs, max_new_tokens=3)
    assert (
        torch.cuda.memory_allocated() - before
        < model.model.layers[0].self_attn.q_proj.packed.nbytes
    )
    model.cpu()
    assert hooks.engine_of(model).fused is None


def test_scores_that_cannot_be_sampled_raise(model):
    spoil = [lambda ids, scores: scores * torch.nan if ids.shape[1] == 6 else scores]
    with pytest.raises(RuntimeError, match="NaN"):
        model.generate(
            **prompts([4], "cuda"), do_sample=True, max_new_tokens=9, logits_processor=spoil
        )
