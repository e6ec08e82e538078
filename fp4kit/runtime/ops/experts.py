"""Routed experts."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear

from ...kernels import Gate, PackedWeight, grouped_linear, route
from ...kernels.step import (
    MOST_CHOSEN,
    PLAIN,
    Branch,
    Choice,
    Norm,
    Part,
    Router,
    Sum,
    add,
    choose_experts,
    combine_experts,
    experts_down,
    experts_up,
    fits_unsorted,
    folded,
    normalize,
    score_experts,
)
from .flow import Flow, Op, add_through, rms_norm, widened
from .projections import dense


class Stack(NamedTuple):
    """One projection of all the experts. A first one without a gate ends in a squared ReLU."""

    weight: PackedWeight
    bias: Tensor | None
    before: Callable[[Tensor], Tensor]  # the transform of its input
    gate: Gate | None = None
    fp8: bool = False  # W4A8

    def reference(self, x: Tensor, experts: int) -> Tensor:
        """From [experts, tokens, K], or [tokens, K], to [experts, tokens, N]."""
        weight, bias = dense(Part(self.weight, self.bias), x.dtype)
        y = self.before(x) @ weight.unflatten(0, (experts, -1)).mT
        y = y if bias is None else y + bias.view(experts, 1, -1)
        return self.gate(y) if self.gate else y


class Shared(NamedTuple):
    """A shared expert, whose result the ops before leave in x."""

    gate: Tensor | None = None  # [1, width]: the sigmoid of its product weighs the result
    norms: tuple[Norm, Norm] | None = None  # of its result and the routed experts', before the sum


class AddExperts(Op):
    """hidden += each token's weighted sum of its experts' results for the normalized stream.

    Args:
        logits: the router's weight, in the model's dtype or in float32.
        module: takes the tokens, their experts and their weights. It serves if there are no
            `stacks`, which are the experts' first and second projection.
    """

    norm: Norm

    def __init__(
        self,
        norm: Norm,
        logits: Part,
        router: Router,
        module: Callable[[Tensor, Tensor, Tensor], Tensor],
        stacks: tuple[Stack, Stack] | None,
        shared: Shared | None = None,
        branch: Branch = PLAIN,
    ) -> None:
        self.norm, self._logits, self._router = norm, logits, router
        self.module, self._stacks, self.apart = module, stacks, [] if stacks else [module]
        self._shared, self._branch = shared, branch

    def obstacle(self) -> str | None:
        if max(self._router.top_k, self._router.groups) > MOST_CHOSEN:
            return f"its router has over {MOST_CHOSEN} groups, or experts a token"
        return None

    def bytes_read(self, tokens: int) -> float:
        share = 1 - (1 - self._router.top_k / self._logits.rows) ** tokens
        return share * sum(stack.weight.data.nbytes for stack in self._stacks or ())

    def reference(self, flow: Flow) -> None:
        dtype, experts, router = flow.hidden.dtype, self._logits.rows, self._router
        x = rms_norm(flow.hidden, self.norm)
        weight, bias = dense(self._logits, x.dtype)
        seen = router.input_factor * rms_norm(flow.hidden, router.norm or self.norm)
        flow.routing = chosen, weights = best_experts(linear(seen, weight, bias), router)
        if self._stacks:
            up, down = self._stacks
            y = up.reference(x, experts)
            y = down.reference(y if up.gate else y.relu().square(), experts)
            tokens = torch.arange(len(x), device=x.device)[:, None]
            y = (y[chosen, tokens] * weights[..., None]).sum(1)
        else:
            y = widened(self.module(x.to(dtype), chosen, weights.to(dtype)))
        if self._shared:
            gate, norms = self._shared
            shared = flow.x if gate is None else flow.x * linear(x, widened(gate)).sigmoid()
            y = rms_norm(shared, norms[0]) + rms_norm(y, norms[1]) if norms else shared + y
        add_through(self._branch, flow.hidden, y)

    def launch(self, flow: Flow) -> None:
        hidden, (gate, norms) = flow.hidden, self._shared or Shared()
        x, choice = score_experts(flow.stream, self.norm, self._logits, self._router, gate)
        is_plain = bool(self._stacks) and not norms and self._branch is PLAIN
        stream = folded(hidden, flow.next_norm) if is_plain else None
        total = Sum(stream or torch.empty_like(x), flow.x if self._shared and not norms else None)
        flow.routing = self._multiply(x, choice, total)
        if isinstance(y := total.target, Tensor):
            if norms:
                routed, y = y, normalize(flow.x, norms[0])
                add(y, routed, norms[1], Branch(norms[1]))
            stream = add(hidden, y, flow.next_norm, self._branch)
        assert stream
        flow.stream = stream

    def _multiply(self, x: Tensor, choice: Choice, total: Sum) -> tuple[Tensor, Tensor]:
        """Makes the sum, and gives the routing."""
        if not self._stacks:
            chosen, weights = choose_experts(choice)
            assert isinstance(total.target, Tensor)
            y = total.target.copy_(self.module(x, chosen, weights.to(x.dtype)))
            if total.shared is not None:
                gates = choice.shared_logits
                y += total.shared if gates is None else total.shared * gates.sigmoid()
            return chosen, weights
        up, down = self._stacks
        if fits_unsorted(x, up.weight, down.weight, choice):
            x = experts_up(up.before(x), Part(up.weight, up.bias), up.gate, choice)
            return experts_down(down.before(x), Part(down.weight, down.bias), choice, total)
        chosen, weights = choose_experts(choice)
        x, routing = route(up.before(x), chosen, up.weight, choice.experts)
        x = grouped_linear(x, up.weight, up.bias, routing, up.gate, up.fp8)
        x = down.before(x if up.gate else x.relu_().square_())
        y = grouped_linear(x, down.weight, down.bias, routing, None, down.fp8)
        combine_experts(y, routing, weights, choice, total)
        return chosen, weights


def best_experts(logits: Tensor, router: Router) -> tuple[Tensor, Tensor]:
    """Each token's experts, the earlier of two equals first, and their weights."""
    logits = widened(logits)
    scores = logits.sigmoid() if router.is_sigmoid else logits
    ranked = scores if router.correction is None else scores + router.correction
    if router.groups > 1:
        groups = ranked.unflatten(1, (router.groups, -1))
        order = groups.topk(2).values.sum(2).argsort(descending=True, stable=True)
        is_kept = order.argsort() < router.top_groups
        ranked = groups.where(is_kept[..., None], -torch.inf).flatten(1)
    chosen = ranked.argsort(descending=True, stable=True)[:, : router.top_k]
    weights = (scores if router.is_sigmoid else logits.softmax(1)).gather(1, chosen)
    if router.renormalize:
        weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
    return chosen, router.factor * weights * (1 if router.scales is None else router.scales[chosen])
