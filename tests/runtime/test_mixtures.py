"""The kernels of a mixture of experts against their op's reference."""

import pytest
import torch
from ragged import random_norm
from reference import FP8_BLOCK, any_weight, error

from fp4kit import kernels
from fp4kit.formats import FP8Tensor
from fp4kit.kernels import step
from fp4kit.runtime.ops import AddExperts, Flow, Shared, Stack
from fp4kit.runtime.ops.flow import rms_norm

WIDTH, INNER, EXPERTS = 320, 192, 48


def random_mixture(kind, dtype, device):
    def vector(*shape, dtype=dtype):
        return torch.randn(*shape).to(device, dtype)

    def stack(rows, columns, gate=None):
        format = kind if kind in FP8_BLOCK else "mxfp4" if kind == "biased" else "nvfp4"
        weight = any_weight(format, EXPERTS * rows, columns)
        if kind in FP8_BLOCK:  # large enough not to drown in the stream's rounding
            scales = weight.scales + 4 if kind == "mxfp8" else weight.scales * 16
            weight = FP8Tensor(weight.codes, scales)
        weight = kernels.pack(weight.to(device))
        return Stack(
            weight, vector(EXPERTS * rows) if kind == "biased" else None, lambda x: x, gate
        )

    norms = [random_norm(WIDTH, dtype, device) for _ in range(5)]
    logits = step.Part(vector(EXPERTS, WIDTH) / 8, vector(EXPERTS) if kind == "biased" else None)
    router, extras, up = (
        step.Router(4, kind == "biased"),
        (),
        stack(2 * INNER, WIDTH, kernels.Gate()),
    )
    if kind == "gated share":
        router, extras = step.Router(10, True), (Shared(vector(1, WIDTH) / 8),)
    elif kind == "sigmoid":
        logits, up, extras = step.Part(logits.weight.float()), stack(INNER, WIDTH), (Shared(),)
        router = step.Router(3, True, True, vector(EXPERTS, dtype=torch.float32) / 4, 4, 2, 2.5)
    elif kind == "sandwich":
        router = step.Router(8, True, scales=vector(EXPERTS), norm=norms[1], input_factor=0.7)
        extras = Shared(norms=(norms[2], norms[3])), step.Branch(norms[4], sum_factor=0.6)
    return AddExperts(norms[0], logits, router, None, (up, stack(WIDTH, INNER)), *extras)


@pytest.mark.parametrize(
    "kind", ["plain", "biased", "gated share", "sigmoid", "sandwich", *FP8_BLOCK]
)
@pytest.mark.parametrize(
    ("tokens", "dtype"),
    [
        *((n, torch.bfloat16) for n in (1, 2, 8)),
        pytest.param(100, torch.bfloat16, marks=pytest.mark.cublas),
        (1, torch.float16),
    ],
)
@pytest.mark.sanitize
def test_the_kernels_match_the_reference(tokens, dtype, kind, cuda):
    op, next_norm = random_mixture(kind, dtype, cuda), random_norm(WIDTH, dtype, cuda)
    hidden, shared = (torch.randn(tokens, WIDTH).to(cuda, dtype) / 4 for _ in range(2))

    def run(method):
        flow = Flow(None, 1)
        flow.hidden, flow.x, flow.next_norm = hidden.clone(), shared, next_norm
        torch.cuda.synchronize()
        flow.stream = step.add(flow.hidden, None, op.norm)
        method(flow)
        return flow

    wanted, found, again = map(run, (op.reference, op.launch, op.launch))
    # Many tokens are rounded on their way to the router, which tips a few near-ties.
    agree = (found.routing[0].sort().values == wanted.routing[0].sort().values).all(1)
    assert agree.float().mean() >= (1 if tokens <= 8 else 0.85)
    assert error(*(each.routing[1][agree].sort().values for each in (found, wanted))) < 1e-2
    added = [(each.hidden.double() - hidden)[agree] for each in (found, wanted)]
    assert error(*added) < (1.5e-2 if dtype == torch.bfloat16 else 2e-3)
    assert torch.equal(found.hidden, again.hidden)
    values, squares = found.stream.values.float(), found.stream.squares
    if squares is not None:
        values = values * (squares.sum(1, keepdim=True) / WIDTH + next_norm.epsilon).rsqrt()
    assert error(values, rms_norm(found.hidden, next_norm)) < 3e-3
