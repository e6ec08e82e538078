import pytest
import torch
from reference import any_weight, dense, error
from torch.nn.functional import gelu, silu

from fp4kit import kernels
from fp4kit.kernels import step
from fp4kit.kernels.backend import GELU_GATE
from fp4kit.kernels.cuda.kernel import Config
from fp4kit.kernels.step import projection
from fp4kit.runtime.ops.flow import rms_norm

TOKENS = {"nvfp4": [1, 7, 16, 33, 64, 200], "mxfp4": [2, 32, 96], None: [1, 5, 16]}
TOKENS |= {"fp8": [1, 16, 64], "mxfp8": [4, 100], "block-fp8": [2, 48]}
CASES = [(format, tokens) for format, counts in TOKENS.items() for tokens in counts]


def random_part(format, rows, columns, dtype, device, rank=0):
    """A part with its own global scale, bias and LoRA, and its matrix."""
    if rank:
        part, matrix = random_part(format, rows, columns, dtype, device)
        kind = torch.float32 if rank % 2 else dtype
        down, up = (
            torch.randn(shape).to(device, kind) for shape in ((rank, columns), (rows, rank))
        )
        adapter = step.Lora(down, up, 0.3 * (rank * columns) ** -0.5)
        return part._replace(
            adapter=adapter
        ), matrix + adapter.scaling * up.double() @ down.double()
    bias = torch.randn(rows).to(device, dtype)
    if format is None:
        weight = (torch.randn(rows, columns) * columns**-0.5).to(device, dtype)
        return step.Part(weight, bias), weight.double()
    weight = any_weight(format, rows, columns, global_scale=torch.rand(()).item() * 1e-3 + 1e-4)
    return step.Part(kernels.pack(weight.to(device)), bias), dense(weight).to(device)


def check_layer(format, tokens, dtype, device, width, inner, heads, transform=None, rank=0):
    """An addition to the stream, then each kind of projection from it."""

    size, slack = (0, 1) if transform is None else (len(transform), 1.6)  # two more roundings

    def product(x, *pairs):
        if transform is not None:
            x = (x.double().unflatten(1, (-1, size)) @ transform.double()).flatten(1) / size**0.5
        return torch.cat([x.double() @ matrix.T + part.bias for part, matrix in pairs], 1)

    down = random_part(format, width, inner, dtype, device, rank)
    x = torch.randn(tokens, inner).to(device, dtype)
    hidden = (torch.randn(tokens, width) * torch.logspace(-1, 2, tokens)[:, None]).to(device, dtype)
    norm = step.Norm(torch.rand(width).to(device, dtype), 0.1, 0.5)
    wanted = hidden.double() + product(x, down)
    qkv = [
        random_part(format, n, width, dtype, device, rank * (i != 1)) for i, n in enumerate(heads)
    ]
    mlp = [random_part(format, inner, width, dtype, device, rank) for _ in range(2)]
    torch.cuda.synchronize()

    stream = step.add_projection(hidden, x, down[0], norm, transform)
    assert error(hidden, wanted) < 3e-3 * slack
    x = rms_norm(hidden.double(), norm)
    assert error(step.normalized(stream), x) < 2e-3
    for pairs in (qkv, qkv[:1]):
        found = step.project(stream, [part for part, _ in pairs], None, transform)
        assert error(found, product(x, *pairs)) < 3e-3 * slack
    found = step.project(stream, [part for part, _ in mlp], kernels.Gate(), transform)
    assert error(found, silu(product(x, mlp[0])) * product(x, mlp[1])) < 4e-3 * slack
    halves = [mlp[0][0]._replace(half=half) for half in (0, 1)]
    gate, up = product(x, mlp[0]).chunk(2, 1)
    found = step.project(stream, halves, GELU_GATE, transform)
    assert error(found, gelu(gate, approximate="tanh") * up) < 4e-3 * slack


@pytest.mark.parametrize(("format", "tokens"), CASES)
@pytest.mark.sanitize
def test_a_small_layer(format, tokens, cuda):
    check_layer(
        format, tokens, torch.bfloat16, cuda, 320, 448 if format is None else 416, (202, 48, 16)
    )


@pytest.mark.gpu
@pytest.mark.parametrize(("format", "tokens"), CASES)
def test_a_wide_layer(format, tokens):
    check_layer(format, tokens, torch.bfloat16, "cuda", 2112, 7232, (4096, 1024, 1024))


@pytest.mark.parametrize(("tokens", "rank"), [(16, 5), (50, 0), (200, 0)])
@pytest.mark.parametrize(("blocks", "multicast"), [(2, 1), (9, 1), (0, 2), (4, 2)])
@pytest.mark.sanitize
def test_every_fusion_under_stream_k_and_multicast(
    tokens, rank, blocks, multicast, cuda, monkeypatch
):
    def streamed(gpu, format, tokens, rows, *_):
        kernel, slices = ("wgmma_gemm", 1) if gpu.use_wgmma else ("tiled_gemm", 2)
        sizes = (32, 4, slices, 1, 3, -(-rows // 64), 1, 2 // slices)
        plan = {"stream_k": blocks, "shares_jobs": blocks > 0, "prefetched": 5}
        return Config(kernel, *sizes, **plan, multicast=multicast if gpu.use_wgmma else 1)

    monkeypatch.setattr(projection, "choose_step_config", streamed)
    check_layer("nvfp4", tokens, torch.bfloat16, cuda, 576, 864, (202, 48, 16), rank=rank)


@pytest.mark.parametrize(
    ("format", "tokens", "rank"),
    [("nvfp4", 1, 16), ("nvfp4", 13, 5), ("mxfp4", 32, 41), (None, 4, 8)],
)
@pytest.mark.sanitize
def test_adapters(format, tokens, rank, cuda):
    check_layer(format, tokens, torch.bfloat16, cuda, 320, 448, (202, 48, 16), rank=rank)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 16, 32])
def test_adapters_of_a_wide_layer(tokens):
    check_layer("nvfp4", tokens, torch.bfloat16, "cuda", 2112, 7232, (4096, 1024, 1024), rank=16)


@pytest.mark.parametrize("formats", [["nvfp4"] * 4, ["mxfp4", "mxfp4", None, None]], ids=str)
@pytest.mark.parametrize("tokens", [1, 16])
@pytest.mark.sanitize
def test_four_layers_of_any_formats(formats, tokens, cuda):
    sizes = zip(formats, (2048, 1024, 6, 6), strict=True)
    parts, matrices = zip(
        *(random_part(*each, 320, torch.bfloat16, cuda) for each in sizes), strict=True
    )
    hidden = torch.randn(tokens, 320).to(cuda, torch.bfloat16)
    bare = step.Norm(torch.ones_like(hidden[0]), None)
    torch.cuda.synchronize()
    found = step.project(step.add(hidden, None, bare), parts)
    wanted = hidden.double() @ torch.cat(matrices).T + torch.cat([part.bias for part in parts])
    assert error(found, wanted) < 3e-3 and error(found[:, -12:], wanted[:, -12:]) < 5e-3


@pytest.mark.parametrize("width", [64, 5376])
@pytest.mark.sanitize
def test_an_addend_through_its_own_norm(width, cuda):
    hidden, addend = (torch.randn(3, width).to(cuda, torch.bfloat16) * n for n in (1, 9))
    first, second = (step.Norm(torch.randn(width).to(hidden), 0.1, 1.0) for _ in range(2))
    wanted = 1.5 * (hidden + 0.3 * rms_norm(addend.double(), first))
    stream = step.add(hidden, addend, second, step.Branch(first, 0.3, 1.5))
    assert error(hidden, wanted) < 2e-3
    assert error(stream.values, rms_norm(hidden.double(), second)) < 2e-3


@pytest.mark.gpu
def test_a_layer_of_llama_8b():
    check_layer("nvfp4", 2, torch.bfloat16, "cuda", 4096, 14336, (64, 32, 32))


@pytest.mark.parametrize("format", TOKENS)
def test_float16(format, cuda):
    check_layer(format, 3, torch.float16, cuda, 320, 448, (128, 64, 64))


@pytest.mark.parametrize(("size", "tokens"), [(16, 1), (32, 11), (32, 100), (64, 2)])
@pytest.mark.sanitize
def test_a_transform_of_the_input(size, tokens, cuda):
    transform = torch.randn(size, size, device=cuda)
    check_layer("nvfp4", tokens, torch.bfloat16, cuda, 320, 448, (128, 64, 64), transform)
