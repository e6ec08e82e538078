"""The kernels that choose: a token, or experts."""

import pytest
import torch
from reference import error
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from fp4kit.kernels import step
from fp4kit.runtime.ops.experts import best_experts
from fp4kit.runtime.sampling import Filters, pick


@pytest.mark.sanitize
def test_the_best_token_is_torchs_but_for_nan(cuda):
    scores = torch.randn(6, 50258, device=cuda).bfloat16().float()[:, :-1]
    scores[1, [70, 40000]], scores[2, 9], scores[3], scores[4] = 9, torch.nan, -torch.inf, 0
    scores[4, 0] = -0.0
    wanted = scores.argmax(1).masked_fill(scores.isnan().any(1), -1)
    assert torch.equal(step.sample(scores, None), wanted)


@pytest.mark.parametrize("vocabulary", [5, 1000, 128256])
@pytest.mark.parametrize(
    ("top_k", "top_p"), [(None, 1), (1, 1), (50, 1), (50, 0.7), (None, 0.9), (9000, 0.5), (None, 0)]
)
def test_a_seed_draws_what_transformers_would(vocabulary, top_k, top_p, cuda):
    """In quarters, so that many scores tie, and from flat to peaked."""
    spread = torch.logspace(-1, 1, 24, device=cuda)[:, None]
    scores = (torch.randn(24, vocabulary, device=cuda) * spread * 4).round() / 4 + 0.0
    scores[::3, 1::2] = -torch.inf
    filtered = TopKLogitsWarper(top_k or vocabulary)(None, scores.double())
    filtered = TopPLogitsWarper(top_p)(None, filtered) if top_p < 1 else filtered
    torch.manual_seed(3)
    wanted = torch.multinomial(filtered.softmax(1).float(), 1)[:, 0]
    torch.manual_seed(3)
    found = step.sample(scores, Filters(top_k or vocabulary, top_p).to(cuda))
    if vocabulary <= 4096:  # short rows sort unstably, so which of equals stay is left open
        assert (
            scores.gather(1, found[:, None]) >= filtered.nan_to_num(neginf=99).amin(1, True)
        ).all()
    assert torch.equal(found, wanted) or (vocabulary <= 4096 and top_p < 1)


@pytest.mark.parametrize("filters", [Filters(40, 0.8, 0.2), Filters(min_p=0.5), Filters(top_p=0.3)])
def test_the_filters_apply_in_transformers_order(filters, any_device):
    scores = filtered = torch.randn(200, 500, device=any_device)
    for kind, value in zip(
        (TopKLogitsWarper, TopPLogitsWarper, MinPLogitsWarper), filters, strict=True
    ):
        filtered = kind(value)(None, filtered)
    torch.manual_seed(3)
    wanted = torch.multinomial(filtered.softmax(1), 1)[:, 0]
    torch.manual_seed(3)
    assert torch.equal(pick(scores, filters.to(any_device)), wanted)


@pytest.mark.sanitize
def test_rows_without_a_distribution_give_no_token(cuda):
    scores = torch.randn(4, 300, device=cuda)
    scores[0, 5], scores[1, 7], scores[2] = torch.nan, torch.inf, -torch.inf
    assert (step.sample(scores, Filters(10, 0.5).to(cuda)) < 0).tolist() == [
        True,
        True,
        True,
        False,
    ]


@pytest.mark.parametrize(
    ("experts", "router"),
    [
        (4, step.Router(4, True)),
        (128, step.Router(8, False)),
        (600, step.Router(32, True, factor=1.5)),
        (256, step.Router(8, True, True, groups=8, top_groups=4)),
        (60, step.Router(4, False, True, groups=3, top_groups=2)),
    ],
)
@pytest.mark.sanitize
def test_experts_are_chosen(experts, router, cuda):
    logits = torch.randn(50, experts, device=cuda)
    if router.is_sigmoid:
        router = router._replace(correction=torch.randn(experts, device=cuda))
    else:  # so that many tie
        logits = (4 * logits).round() / 4
    torch.cuda.synchronize()
    found = step.choose_experts(step.Choice(router, logits, None, None, torch.bfloat16))
    wanted = best_experts(logits, router)
    assert torch.equal(found[0], wanted[0]) and error(found[1], wanted[1]) < 1e-5


@pytest.mark.sanitize
def test_logits_of_nan_still_name_experts(cuda):
    logits = torch.full((1, 40), torch.nan, device=cuda)
    torch.cuda.synchronize()
    chosen, _ = step.choose_experts(
        step.Choice(step.Router(4, True), logits, None, None, torch.half)
    )
    assert chosen.tolist() == [[0, 1, 2, 3]]


def test_a_row_of_nan_draws_no_token(any_device):
    scores = torch.full((3, 50), -torch.inf, device=any_device)
    scores[0, 7], scores[1, 3], scores[2, 9] = 1, torch.nan, 2
    assert pick(scores, Filters().to(any_device)).tolist() == [7, -1, 9]
