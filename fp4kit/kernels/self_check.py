"""Compares code with the reference at its first use on hardware that it was never tested on."""

import platform
import threading
import warnings
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from ..formats import (
    FORMATS,
    FP8_FORMATS,
    FP4Tensor,
    FP8Tensor,
    get_format,
    round_activations,
    row_groups,
)
from .backend import Backend, Gate, Mode

# A relative error. One rounding to bf16 costs 0.002, and a single misplaced code far more.
TOLERANCE = 0.005
LONG_PRODUCT = (160, 64, 8192)  # M, N and K: so few rows that Stream-K splits them
Probe = Callable[[torch.device], float]

OPERATORS: dict[str, Probe] = {}  # those beside the back ends, which enter themselves

_faults: dict[tuple[str, torch.device], str | None] = {}
_lock = threading.RLock()


def is_tested(device: torch.device) -> bool:
    """Whether the test suite has run on this kind of hardware."""
    if device.type == "cuda":
        return not torch.version.hip and torch.cuda.get_device_capability(device) == (9, 0)
    return platform.machine().lower() in ("x86_64", "amd64")


def passes(name: str, device: torch.device, probe: Probe) -> bool:
    """Warns, once, if not."""
    if (name, device) not in _faults:
        with _lock:
            if (name, device) not in _faults:
                _faults[name, device] = found = None if is_tested(device) else fault(device, probe)
                if found:
                    warnings.warn(
                        f"fp4kit: {name} failed its self-check on {device}, so something slower "
                        f"takes its place: {found}. Please report what `fp4kit info --check` says.",
                        stacklevel=1,
                    )
    return _faults[name, device] is None


def failures(device: torch.device) -> list[str]:
    return [name for (name, where), found in _faults.items() if found and where == device]


def fault(device: torch.device, probe: Probe) -> str | None:
    """What goes wrong in a probe, if anything does."""
    try:
        with (
            torch.inference_mode(False),
            torch.no_grad(),
            torch.device("cpu"),
            torch.autocast("cpu", enabled=False),
            torch.autocast(device.type, enabled=False),
        ):
            found = probe(device)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        return f"{type(error).__name__}: {str(error).strip()[:300]}"
    return None if found < TOLERANCE else f"a result is off by {found:.2g} of its size"


def error(found: Tensor, wanted: Tensor) -> float:
    difference = (found.cpu().double() - wanted.double()).norm() / wanted.double().norm()
    return difference.nan_to_num(torch.inf).item()


def random_weight(format: str, rows: int, columns: int) -> FP4Tensor:
    """On the CPU, and from a generator of its own."""
    spec, generator = get_format(format), torch.Generator().manual_seed(0)
    low, high, global_scale = (
        (40, 64, torch.tensor(0.03)) if spec.has_global_scale else (119, 123, None)
    )
    codes = torch.randint(256, (rows, columns // 2), generator=generator, dtype=torch.uint8)
    scales = torch.randint(low, high, (rows, columns // spec.block_size), generator=generator)
    return FP4Tensor(codes, scales.to(torch.uint8).view(spec.scale_dtype), global_scale)


def _random_fp8(format: str, rows: int, columns: int) -> FP8Tensor:
    spec, generator = get_format(format), torch.Generator().manual_seed(0)
    codes = torch.randn(rows, columns, generator=generator).to(spec.code_dtype)
    scales = 119 + 4 * torch.rand(rows, spec.blocks(columns), generator=generator)
    scales = row_groups.spread(spec, scales, slice(0, rows))
    return FP8Tensor(codes, scales.byte() if spec.has_exponent_scales else 2 ** (scales - 127))


def probe_of(backend: Backend) -> Probe:
    return lambda device: max(error(*pair) for pair in _products(backend, device))


def _products(backend: Backend, device: torch.device) -> Iterator[tuple[Tensor, Tensor]]:
    """Results beside their references, for each kind of product that has a kernel."""
    inputs = torch.randn(150, 1056, generator=torch.Generator().manual_seed(1)).bfloat16()
    for format, dtype in zip(FORMATS, (torch.float16, torch.bfloat16), strict=True):
        weight = random_weight(format, 288, inputs.shape[1])
        packed, matrix = backend.pack(weight.to(device)), weight.dequantize(torch.float64)
        backend.settle(packed.data)
        yield backend.unpack(packed).dequantize(torch.float64), matrix
        for x in (inputs[:1].to(dtype), inputs[:40], inputs):
            bias = x[0, : len(matrix)]
            yield (
                backend.linear(x.to(device), packed, bias.to(device)),
                x.double() @ matrix.T + bias,
            )
        for x in (inputs[:4], inputs):
            values, multipliers = round_activations(x, format)
            wanted = values.double() @ matrix.T * (1 if multipliers is None else multipliers)
            yield backend.multiply(x.to(device), packed, None, Mode("fp4")), wanted

        x, chosen = inputs[:5], torch.tensor([[2], [0], [2], [1], [2]])
        ordered, routing = backend.route(x.to(device), chosen.to(device), 3)
        y = backend.multiply(ordered, packed, None, Mode(routing=routing, gate=Gate(1, 1e3, 1)))
        wanted = Gate(1, 1e3, 1)((x.double() @ matrix.T).view(5, 3, -1)[range(5), chosen[:, 0]])
        yield backend.combine(y, routing, y.new_ones(5, 1)), wanted

    tokens, rows, columns = LONG_PRODUCT
    weight = random_weight("nvfp4", rows, columns)
    x = torch.randn(tokens, columns, generator=torch.Generator().manual_seed(2)).bfloat16()
    wanted = x.double() @ weight.dequantize(torch.float64).T
    yield backend.linear(x.to(device), backend.pack(weight.to(device)), None), wanted

    # FP8 shares all with those but its layout and its decoding.
    for format in FP8_FORMATS:
        fp8 = _random_fp8(format, 288, inputs.shape[1])
        packed, matrix = backend.pack(fp8.to(device)), fp8.dequantize(torch.float64)
        backend.settle(packed.data)
        for x in (inputs[:1].half(), inputs):
            yield backend.linear(x.to(device), packed, None), x.double() @ matrix.T
