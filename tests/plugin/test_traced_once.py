"""The vLLM plugin's multiplication, compiled as vLLM compiles it. Needs no vLLM."""

import pytest
import torch
from reference import FORMATS, assert_accurate, dense, product, random_weight
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend

from fp4kit.plugin.vllm.layer import multiply, shuffle

WIDTHS = [256, 64, 64]  # as q, k and v
# Every count up to 130, both sides of each later change of kernel, and a spread between.
SOME_COUNTS = [*range(1, 131), 192, 193, 255, 256, 257, 300, 511, 512, 513, 1000, 1024, 2047, 2048]


def set_parameter(layer, name, values):
    setattr(layer, name, nn.Parameter(values, requires_grad=False))


def merged_layer(format, columns, device):
    """As vLLM's loaders leave one, and its dense matrix."""
    parts = [
        random_weight(format, rows, columns, global_scale=0.01 * (1 + index))
        for index, rows in enumerate(WIDTHS)
    ]
    layer = nn.Module()
    layer.logical_widths = WIDTHS
    set_parameter(layer, "weight", torch.cat([part.codes for part in parts]).to(device))
    scales = torch.cat([part.scales.view(torch.uint8) for part in parts])
    set_parameter(layer, "weight_scale", scales.view(parts[0].scales.dtype).to(device))
    multipliers = torch.stack([part.global_scale for part in parts]) if format == "nvfp4" else None
    shuffle(layer, multipliers, set_parameter)
    return layer, torch.cat([dense(part) for part in parts]).to(device)


@torch.inference_mode()
def check_every_count(format, columns, counts, device, backend):
    """Returns the compiled function, and the result that it should give."""
    layer, matrix = merged_layer(format, columns, device)
    bias = torch.randn(sum(WIDTHS), device=device).bfloat16()
    counter = CompileCounterWithBackend(backend)
    torch.compiler.reset()
    compiled = torch.compile(
        lambda x: multiply(layer, x * 2, bias) * 0.5,  # exact, and work for the compiler
        fullgraph=True,
        dynamic=False,
        backend=counter,
        options={"guard_filter_fn": lambda guards: [False] * len(guards)},
    )
    longest = torch.randn(2048, columns, device=device).bfloat16()
    torch._dynamo.mark_dynamic(longest, 0)
    compiled(longest)  # vLLM traces its largest batch

    def wanted(x):
        return product(x * 2, matrix, bias) * 0.5

    for tokens in counts:
        x = torch.randn(tokens, columns, device=device).bfloat16()
        assert_accurate(compiled(x), wanted(x))
    assert counter.frame_count == 1
    return compiled, wanted


@pytest.mark.parametrize("format", FORMATS)
def test_one_trace_is_right_for_every_count_on_the_cpu(format):
    check_every_count(format, 96, SOME_COUNTS, "cpu", "aot_eager")  # needs no C++ compiler


@pytest.mark.parametrize("format", FORMATS)
def test_one_trace_is_right_for_every_count_and_in_cuda_graphs(format, gpu):
    compiled, wanted = check_every_count(format, 1024, range(1, 2049), gpu, "inductor")
    with torch.inference_mode():
        for tokens in (1, 16, 64, 512):
            x, graph = torch.zeros(tokens, 1024, device=gpu).bfloat16(), torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                y = compiled(x)
            for _ in range(2):
                x.normal_()
                graph.replay()
                assert_accurate(y, wanted(x))
