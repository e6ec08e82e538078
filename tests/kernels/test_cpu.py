"""What is particular to the C kernel. The other tests run on each instruction set too."""

import os
import shutil
import subprocess
import threading
from pathlib import Path

import pytest
import torch
from reference import BLOCK, FORMATS, assert_accurate, dense, make_layer, product, random_weight

from fp4kit.cli.environment import describe
from fp4kit.kernels.cpu import backend, library

SOURCES = Path(library.__file__).parent / "csrc"


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("tokens", [1, 3, 7, backend.FEW_TOKENS])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_any_number_of_threads_gives_the_same_bits(format, tokens, dtype, cpu, threads):
    layer, x = make_layer(random_weight(format, 301, 2880), cpu), torch.randn(tokens, 2880)
    results = []
    for count in (1, 2, 3, 16):
        threads(count)
        results.append(layer(x.to(dtype)))
    assert all(torch.equal(each, results[0]) for each in results)


@pytest.mark.skipif(not os.path.isdir("/proc/self/task"), reason="counts Linux's threads")
def test_it_runs_on_torchs_own_threads(cpu, threads):
    layer, counts = make_layer(random_weight("nvfp4", 512, 1024), cpu), []

    x, large = torch.ones(1024), torch.ones(1 << 20)

    def on_a_thread_with_no_team_yet():
        threads(4)
        for work in (lambda: None, lambda: layer(x), large.sum):
            work()
            counts.append(set(os.listdir("/proc/self/task")))

    thread = threading.Thread(target=on_a_thread_with_no_team_yet)
    thread.start(), thread.join()
    assert len(counts[1] - counts[0]) == 3 and not counts[2] - counts[1]


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_many_tokens_over_several_tiles(format, dtype, cpu, monkeypatch):
    monkeypatch.setattr(backend, "_TILE_BYTES", 1)
    weight, bias = random_weight(format, 301, 2144), torch.randn(301).to(dtype)
    x = torch.randn(130, 2144).to(dtype)
    assert_accurate(make_layer(weight, cpu, bias)(x), product(x, dense(weight), bias))


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_every_count_of_tokens_up_to_the_tiles(format, dtype, cpu):
    weight, bias = random_weight(format, 37, 1120), torch.randn(37).to(dtype)
    x = torch.randn(129, 1120).to(dtype)
    layer, wanted = make_layer(weight, cpu, bias), product(x, dense(weight), bias)
    for tokens in range(1, 130):
        assert_accurate(layer(x[:tokens]), wanted[:tokens])


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("tokens", [300, 600])
def test_a_long_prompt_on_several_threads(format, tokens, cpu, threads):
    threads(3)
    weight, bias = random_weight(format, 1501, 416), torch.randn(1501).bfloat16()
    x = torch.randn(tokens, 416).bfloat16()
    assert_accurate(make_layer(weight, cpu, bias)(x), product(x, dense(weight), bias))


@pytest.mark.parametrize("tokens", [3, 16, 40, 200])
def test_weights_that_are_subnormal_in_bf16_still_count(tokens, cpu):
    weight, x = random_weight("mxfp4", 64, 256), (2.0**100 * torch.randn(tokens, 256)).bfloat16()
    weight.scales.random_(0, 2)
    assert_accurate(make_layer(weight, cpu)(x), product(x, dense(weight)))


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("blocks", [15, 16, 23])  # about the 16 scales that AVX2 decodes at once
def test_every_scale_byte_decodes_exactly_in_every_block(format, blocks, cpu):
    scale_bytes = torch.stack([torch.arange(256).roll(shift) for shift in range(blocks)], 1)
    is_nan = scale_bytes % 128 == 127 if format == "nvfp4" else scale_bytes == 255
    columns = blocks * BLOCK[format]
    weight = random_weight(format, 256, columns, scale_bytes * ~is_nan, global_scale=1.0)
    weight.codes.bitwise_and_(0x99)  # halves, which float32 holds under any scale
    weight.codes.view(256, blocks, -1)[is_nan] = 0
    wanted = dense(weight)
    weight.scales.view(torch.uint8).copy_(scale_bytes)
    layer = make_layer(weight, cpu)
    for tokens in (4, 32):
        found = torch.cat([layer(x) for x in torch.eye(columns).split(tokens)])
        assert torch.equal(found.T.double(), wanted)


@pytest.mark.parametrize("tokens", [2, 13, 31])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_a_token_of_nan_spoils_no_other(tokens, dtype, cpu):
    x = torch.randn(tokens, 208).to(dtype)
    x[1, 0] = torch.nan
    y = make_layer(random_weight("nvfp4", 20, 208), cpu)(x)
    assert y.isnan().tolist() == [[token == 1] * 20 for token in range(tokens)]


def test_without_the_library_it_is_slow_and_says_so(monkeypatch):
    monkeypatch.setattr(library, "library_path", lambda: None)
    monkeypatch.setattr(backend, "load_kernel", library.load_kernel.__wrapped__)
    weight, x = random_weight("nvfp4", 512, 64), torch.randn(2, 64)
    with pytest.warns(UserWarning, match="slow on cpu.*Install gcc or clang"):
        layer = make_layer(weight, "cpu")
    assert_accurate(layer(x), product(x, dense(weight)))
    assert "back end: torch (slow:" in describe()["cpu"]


@pytest.fixture(scope="module")
def sanitized(tmp_path_factory):
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler")
    program = tmp_path_factory.mktemp("sanitized") / "awkward_shapes"
    files = [Path(__file__).with_name("awkward_shapes.c")]
    files += [path for path in SOURCES.glob("*.c") if path.name != "library.c"]
    # Unoptimized, it builds in a third of the time, and no access is optimized away.
    flags = ["-O0", "-fsanitize=address,undefined", "-fno-sanitize-recover", f"-I{SOURCES}"]
    subprocess.run(["cc", *flags, *files, "-o", program], check=True)
    return program


def test_address_sanitizer_finds_nothing(cpu, sanitized):
    command = [sanitized, os.environ["FP4KIT_BACKEND"]]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, result.stderr, result.stdout) == (0, "", "1280 cases\n")
