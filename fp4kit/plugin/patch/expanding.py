"""An FP8 layer is a dense module in all but its memory.

It keeps its class, its parameters' names and its state dict, and hands its products to a packed
twin. Asked for what only dense weights can do, it expands in place, and is that module for good.
"""

import copy
import inspect
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch._compile import _disable_dynamo
from torch.utils._python_dispatch import _disable_current_modes

from ...kernels.packing import has_kernels
from ..layers.build import holders, is_conv1d
from ..layers.experts import FP4Experts
from ..layers.linear import FP4Linear
from ..layers.packed import PackedModule
from ..layers.surgery import hollow_copy
from .dense import to_dense
from .fp8_state import Loans, accept_fp8, decode_fp8
from .lazy import LazyParameter
from .subclass import extend, own_class, retract

_TWIN, _LAZY, _LOANS = "_fp4kit_twin", "_fp4kit_lazy", "_fp4kit_loans"
_lock = threading.RLock()


def in_place_of(dense: nn.Module, packed: FP4Linear | FP4Experts) -> nn.Module:
    """What a model should hold where it had `dense`, which is left as it is and may be hollow."""
    weights = holders(packed)
    if any(each.spec.code_bits == 4 for each in weights.values()):
        return packed
    module, lazy = hollow_copy(dense), {}
    for name, old in dense._parameters.items():
        del vars(module)[name]
        if old is None or name == "bias":
            module.register_parameter(name, old if old is None else packed.bias)  # type: ignore[arg-type]
            continue
        holder, shape = weights[name.removesuffix("_bias")], old.shape
        if name == "weight":  # a rank's shard is smaller than the dense layer
            shape = holder.weight.shape[:: -1 if is_conv1d(dense) else 1]
        like = holder.packed.new_empty(0, dtype=holder.weight.dtype)
        size = holder.packed.nbytes if name in weights else shape.numel() * like.itemsize
        lazy[name] = module._parameters[name] = LazyParameter(
            like, shape, old.requires_grad, module, size
        )
    vars(module).update({_TWIN: packed, _LAZY: lazy, _LOANS: Loans()})
    extend(module, _expanding)
    return module


def packed_form(module: nn.Module) -> FP4Linear | FP4Experts | None:
    """The module itself if it is an FP4 layer, and its twin if it is an FP8 one."""
    if isinstance(module, FP4Linear | FP4Experts):
        return module
    if _is_changed(module) or _is_swapped(module):
        expand(module)
    return _twin(module)


def _twin(module: nn.Module) -> Any:
    twin = vars(module).get(_TWIN)
    if isinstance(twin, FP4Linear):
        twin._parameters["bias"] = module._parameters["bias"]
    return twin


def _is_changed(module: nn.Module) -> bool:
    """Through a state dict, or through a shallow copy that shares its parameters."""
    state = vars(module)
    is_filled = any(not isinstance(each, LazyParameter) for each in state.get(_LAZY, {}).values())
    loans = None if torch.compiler.is_compiling() else state.get(_LOANS)
    return is_filled or bool(loans and loans.written())


def _is_swapped(module: nn.Module) -> bool:
    """As by torch.func and torch.export, which put the parameters back afterwards."""
    lazy = vars(module).get(_LAZY, {})
    return any(module._parameters.get(name) is not each for name, each in lazy.items())


def packed_weights(model: nn.Module) -> Iterator[PackedModule]:
    """What holds each of a model's FP4 and FP8 weights."""
    for module in model.modules():
        if packed := packed_form(module):
            yield from holders(packed).values()


@_disable_dynamo
def expand(module: Any, cause: str | None = "something uses or changes its weight") -> None:
    """Does nothing to any other module than an FP8 layer. Warns, unless there is no `cause`."""
    with _lock:
        if _TWIN not in vars(module):
            return
        if cause:
            warnings.warn(
                f"fp4kit expanded an FP8 layer, because {cause}. Such layers are dense from now "
                "on, with a dense layer's memory and speed.",
                stacklevel=1,
            )
        state = vars(module)
        values = _dense_values(module) | state[_LOANS].written()
        for name, parameter in state[_LAZY].items():
            if isinstance(parameter, LazyParameter):
                parameter.fill(values[name])
        twin = state.pop(_TWIN)
        del state[_LAZY], state[_LOANS]
        retract(module, _expanding)
        if isinstance(twin, FP4Linear):
            accept_fp8(module, twin.input_transform)


def _dense_values(module: Any) -> dict[str, Tensor]:
    """Real ones, whatever is tracing the caller."""
    with (
        _disable_current_modes(),
        torch._C._DisableFuncTorch(),
        torch.inference_mode(False),
        torch.no_grad(),
    ):
        dense = to_dense(vars(module)[_TWIN])
        return {name: dense.get_parameter(name).detach() for name in vars(module)[_LAZY]}


def _expanding(base: Any) -> dict[str, Any]:
    return {
        "expand": expand,
        "forward": _forward,
        "extra_repr": _extra_repr,
        "register_parameter": _after_expanding(base.register_parameter),
        "__setattr__": _after_expanding(base.__setattr__),
        "__delattr__": _after_expanding(base.__delattr__),
        "_apply": _apply,
        "_save_to_state_dict": _save_to_state_dict,
        "_load_from_state_dict": _load_from_state_dict,
    }


def _after_expanding(method: Callable[..., None]) -> Callable[..., None]:
    def wrapper(module: Any, name: str, *rest: Any) -> None:
        if name in vars(module).get(_LAZY, ()):
            expand(module)
        method(module, name, *rest)

    return wrapper


def _extra_repr(module: Any) -> str:
    described = own_class(module).extra_repr(module)
    return f"{described}{', ' * bool(described)}format={vars(module)[_TWIN].format}"


def _forward(module: Any, *args: Any, **kwargs: Any) -> Tensor:
    """Hooks may have bound this before the module expanded."""
    lazy = vars(module).get(_LAZY, {})
    trains = torch.is_grad_enabled() and any(each.requires_grad for each in lazy.values())
    # Checkpointing, autocast and torch.func all need the backward to mirror the forward.
    is_strict = torch._C._is_any_autocast_enabled() or torch._C._are_functorch_transforms_active()
    if _is_changed(module):
        expand(module)
    elif trains and (module.training or is_strict):
        expand(module, "its weight is trained")
    if (twin := _twin(module)) is None or _is_swapped(module):
        return own_class(module).forward(module, *args, **kwargs)
    if kwargs:
        args = inspect.signature(own_class(module).forward).bind(module, *args, **kwargs).args[1:]
    if trains:
        return _DenseBackward.apply(
            module, twin, len(args), *args, *module.parameters(recurse=False)
        )
    return twin.forward(*args)


class _DenseBackward(torch.autograd.Function):
    """Most forwards outside `no_grad` never see a backward, so only that expands the layer."""

    @staticmethod
    def forward(ctx: Any, module: Any, twin: Any, count: int, *tensors: Tensor) -> Tensor:
        ctx.module = module
        ctx.save_for_backward(*tensors[:count])
        return twin.forward(*tensors[:count]).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        expand(ctx.module, "its weight is trained")
        dense, is_wanted = copy.copy(ctx.module), ctx.needs_input_grad[3:]
        with torch.enable_grad():
            # Aliases, since an input may depend on another, or on these very parameters.
            inputs = [each.view_as(each) for each in ctx.saved_tensors]
            own = {name: each.view_as(each) for name, each in dense.named_parameters(recurse=False)}
            dense._parameters = dense._parameters | own
            y = own_class(dense).forward(dense, *inputs)
        tensors = (*inputs, *own.values())
        wanted = [each for each, flag in zip(tensors, is_wanted, strict=True) if flag]
        options = {"create_graph": torch.is_grad_enabled(), "materialize_grads": True}
        found = iter(torch.autograd.grad(y, wanted, gradient, **options))
        return None, None, None, *(next(found) if flag else None for flag in is_wanted)


def _apply(module: Any, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
    """Behind .to(), .half() and the like."""
    if twin := packed_form(module):
        weight = next(iter(holders(twin).values()))
        target = fn(weight.packed.new_empty(1, dtype=weight.weight.dtype))
        if target.is_cpu and target.is_shared():
            expand(module, "its weight is shared between processes")
        elif target.device != weight.packed.device and not has_kernels(target.device):
            expand(module, f"it has no FP8 kernel on {target.device.type}")
    if not (lazy := vars(module).get(_LAZY)):
        return module._apply(fn, recurse)
    assert twin is not None
    twin._apply(fn)
    for parameter in lazy.values():
        parameter.follow(target)
    held = {name: module._parameters[name] for name in lazy}
    module._parameters.update(dict.fromkeys(lazy))
    try:
        return own_class(module)._apply(module, fn, recurse)
    finally:
        module._parameters.update(held)


def _save_to_state_dict(
    module: Any, destination: dict[str, Any], prefix: str, keep_vars: bool
) -> None:
    decoded = _dense_values(module) if packed_form(module) and not keep_vars else {}
    for name, parameter in module._parameters.items():
        if name in decoded:
            destination[prefix + name] = vars(module)[_LOANS].lend(name, decoded[name])
        elif parameter is not None:
            destination[prefix + name] = parameter if keep_vars else parameter.detach()


def _load_from_state_dict(
    module: Any,
    state_dict: dict[str, Any],
    prefix: str,
    metadata: dict[str, Any],
    strict: bool,
    missing_keys: list[str],
    *errors: list[str],
) -> None:
    """The weight that it already has leaves it packed."""
    state_dict, twin = dict(state_dict), packed_form(module)
    if isinstance(twin, FP4Linear):
        decode_fp8(twin.input_transform, module, state_dict, prefix, *errors)
    lazy = vars(module).get(_LAZY, ())
    given = {name: state_dict[prefix + name] for name in lazy if prefix + name in state_dict}
    own = _dense_values(module) if given else {}
    if (metadata.get("assign_to_params_buffers") and given) or not all(
        isinstance(each, Tensor) and not each.is_meta and own[name].equal(each.to(own[name]))
        for name, each in given.items()
    ):
        expand(module, "it was given another weight")
        given = {}
    for name in given:
        del state_dict[prefix + name]
    missing: list[str] = []
    own_class(module)._load_from_state_dict(
        module, state_dict, prefix, metadata, strict, missing, *errors
    )
    missing_keys += [key for key in missing if key.removeprefix(prefix) not in given]
