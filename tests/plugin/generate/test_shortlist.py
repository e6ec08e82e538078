"""The shortlist head against the dense one."""

import pytest
import torch
from decoding import lively, prompts, quantized

from fp4kit.kernels.step import SHORTLIST, Part, rescore
from fp4kit.plugin.generate import hooks, sampler

pytestmark = pytest.mark.filterwarnings("error:fp4kit.*(decode|generate|a prompt)")
SIZES = {"vocab_size": 3000, "intermediate_size": 128}


@pytest.fixture
def listed(monkeypatch):
    """How many tokens have a score, in each step."""
    counts, pick = [], sampler.pick_and_send
    monkeypatch.setattr(
        sampler,
        "pick_and_send",
        lambda x, y: counts.append(int(x[0].isfinite().sum())) or pick(x, y),
    )
    return counts


def answer(model, **options):
    torch.manual_seed(1)
    return model.generate(**prompts([9, 4], model.device), max_new_tokens=12, **options)


@pytest.mark.parametrize(("vocabulary", "width"), [(100, 64), (50257, 960), (128256, 5376)])
@pytest.mark.sanitize
def test_the_kernels_score_at_least_the_best_rough_tokens(vocabulary, width, cuda):
    sizes = ([3, vocabulary], [3, width], [vocabulary, width], [vocabulary])
    rough, x, weight, bias = (torch.randn(each, device=cuda).bfloat16() for each in sizes)
    found = rescore(rough, x, Part(weight, bias))
    is_listed = found.isfinite()
    assert is_listed.gather(1, rough.topk(min(vocabulary, SHORTLIST)).indices).all()
    assert is_listed.sum(1).max() < 1.5 * SHORTLIST
    wanted = (x.float() @ weight.float().T + bias).where(is_listed, -torch.inf)
    torch.testing.assert_close(found, wanted, rtol=2**-8, atol=1e-3)


@pytest.mark.parametrize("options", [{}, {"do_sample": True, "top_k": 20, "top_p": 0.9}], ids=str)
def test_it_gives_the_dense_heads_text(options, optimize, listed):
    model = lively(dtype=torch.float16, **SIZES)
    wanted = answer(optimize(model), **options)
    assert torch.equal(answer(optimize(model, head="shortlist"), **options), wanted)
    assert max(listed[13:]) < 1.5 * SHORTLIST


def test_it_follows_a_write_to_the_head_and_serves_trees(optimize):
    model = optimize(lively(dtype=torch.float16, **SIZES), head="shortlist", speculate=True)
    answer(model)
    model.lm_head.weight.data.neg_()
    text = answer(model)[:1]
    assert hooks.engine_of(model).fused.step.head.rough
    logits = model(text).logits[0, 8:-1]
    assert (logits.gather(1, text[:, 9:].T) > logits.amax(1, True) - 0.03).all()


@pytest.mark.parametrize(
    ("format", "options", "cause"),
    [
        (None, {"do_sample": True, "top_k": 65}, "no top-k of 64"),
        (None, {"output_logits": True, "return_dict_in_generate": True}, "scores or logits"),
        (None, {"sequence_bias": [[[5], 9.0]]}, "SequenceBiasLogitsProcessor"),
        ({"lm_head": "nvfp4"}, {}, "quantized already"),
    ],
)
def test_all_else_takes_the_whole_head_with_a_notice(format, options, cause, optimize, listed):
    model = optimize(quantized("llama", format, **SIZES), head="shortlist")
    with pytest.warns(UserWarning, match=f"whole head.*{cause}"):
        answer(model, **options)
    assert options.get("do_sample") or set(listed) == {3000}


def test_a_chain_of_drafts_takes_the_whole_head_with_a_notice(optimize):
    model = optimize(lively(dtype=torch.float16, **SIZES), head="shortlist")
    options = {"assistant_model": lively(**SIZES).to(model.device), "max_new_tokens": 4}
    with pytest.warns(UserWarning, match="whole head.*transformers' drafts"):
        model.generate(**prompts([9], model.device), **options)
