"""The Triton back end without a GPU: its layout, its configs, and what it compiles to."""

import os
import random
import re

import pytest
import torch
from reference import FORMATS, FP8_BLOCK, assert_same_bytes, dense, random_fp8, random_weight

from fp4kit.formats import FP8_FORMATS, MXFP4, NVFP4
from fp4kit.kernels.triton.backend import TritonBackend
from fp4kit.kernels.triton.config import Target, choose_config

# The instruction that multiplies FP4 by FP4, for MXFP4 and NVFP4.
NATIVE = {
    "gfx942": (None, None),
    "gfx950": (r"v_mfma_scale_f32_\w+_f8f6f4.* cbsz:4 blgp:4", None),
    "sm_100": (r"tcgen05\.mma\S*mxf4\S*block_scale", r"tcgen05\.mma\S*mxf4nvf4\S*block_scale"),
    "sm_120": (
        r"mma\.sync\S*block_scale\S*e2m1\.e2m1\S*ue8m0",
        r"mma\.sync\S*block_scale\S*e2m1\.e2m1\S*ue4m3",
    ),
}


SHARED_KIB = {"gfx942": 64, "gfx950": 160, "sm_100": 227, "sm_120": 99}


def assembly(arch, format, size, rounded, expert_block=None):
    triton = __import__("triton") if os.environ.get("CI") else pytest.importorskip("triton")
    from triton.backends.compiler import GPUTarget

    from fp4kit.kernels.triton.gemm import gemm

    config = choose_config(Target(arch, 128), format, size, rounded, expert_block)
    types = {"x": "*bf16", "codes": "*u8", "multipliers": "*fp32"}
    types |= {"scales": "*fp32" if format.has_float_blocks else "*u8"} if format.block_size else {}
    types |= dict.fromkeys(("tokens", "rows", "columns"), "i32")
    types |= {"y": "*fp32"} if config.split_k > 1 else {"y": "*bf16", "bias": "*bf16"}
    types |= {"token_scales": "*fp32"} if rounded and format is NVFP4 else {}
    types |= {"table": "*i32"} if expert_block else {}
    names = ("BITS", "BLOCK", "ROUNDED", "DOT_SCALED", "TOKENS", "ROWS", "COLUMNS")
    settings = (format.code_bits, format.block_size, rounded, config.dot_scaled, *config[:3])
    values = dict(zip(names, settings, strict=True))
    # As Triton finds at a launch: pointers and K are multiples of 16.
    hints = [gemm.arg_names.index(name) for name in types if name not in ("tokens", "rows")]
    source = triton.compiler.ASTSource(
        gemm,
        {name: types.get(name, "constexpr") for name in gemm.arg_names},
        {name: values.get(name) for name in gemm.arg_names if name not in types},
        {(index,): [["tt.divisibility", 16]] for index in hints},
    )
    is_amd = arch.startswith("gfx")
    target = GPUTarget("hip", arch, 64) if is_amd else GPUTarget("cuda", int(arch[3:]), 32)
    kernel = triton.compile(
        source, target, {"num_warps": config.warps, "num_stages": config.stages}
    )
    assert kernel.metadata.shared <= SHARED_KIB[arch] * 1024
    return kernel.asm["amdgcn" if is_amd else "ptx"]


@pytest.mark.parametrize("arch", NATIVE)
@pytest.mark.parametrize("format", [MXFP4, NVFP4], ids=lambda format: format.name)
@pytest.mark.parametrize("size", [(4, 2880, 512), (256, 3072, 1536)], ids=str)
def test_w4a4_compiles_to_the_native_instruction_where_there_is_one(arch, format, size):
    code, native = assembly(arch, format, size, True), NATIVE[arch][format is NVFP4]
    assert re.search(native, code) if native else "v_mfma_f32" in code


@pytest.mark.parametrize("arch", NATIVE)
def test_weight_only_compiles_to_wide_loads_and_tensor_cores(arch):
    cases = [(NVFP4, (256, 4096, 4096), None), (MXFP4, (8, 5760, 2880), 16)]
    cases += [(each, (256, 4096, 4096), None) for each in FP8_FORMATS.values()]
    for format, size, block in cases:
        code = assembly(arch, format, size, False, block)
        assert re.search(r"v_mfma|mma\.sync|tcgen05\.mma", code)
        assert re.search(r"load_(lds_)?dwordx4|cp\.async\.c\w.*0x10|ld\.global\S*\.v4", code)


def test_every_size_gets_tiles_that_divide_it():
    draw = random.Random(0)
    for _ in range(2000):
        tokens, rows, blocks = (int(2 ** draw.uniform(0, bits)) for bits in (13, 17, 11))
        target, columns = Target(draw.choice(list(NATIVE)), 256), 32 * blocks
        config = choose_config(target, MXFP4, (tokens, rows, columns), draw.random() < 0.5)
        padded = -(-columns // 128) * 128
        assert padded % config.columns == 0 and 1 <= config.split_k <= padded // config.columns
        assert config.split_k == 1 or config.split_k * tokens * rows < 2**31


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("shape", [(1, 32), (16, 128), (301, 672)])
def test_the_layout_gives_back_any_bytes(format, shape):
    weight, backend = random_weight(format, *shape, range(127)), TritonBackend()
    packed = backend.pack(weight)
    assert_same_bytes(backend.unpack(packed).with_one_global_scale(), weight)
    rows = slice(shape[0] // 32 * 16, shape[0])
    torch.testing.assert_close(backend.dense_rows(packed, rows, torch.float64), dense(weight)[rows])


@pytest.mark.parametrize("format", FP8_BLOCK)
@pytest.mark.parametrize("shape", [(1, 129), (301, 672)])
def test_the_layout_gives_back_fp8(format, shape):
    weight, backend = random_fp8(format, *shape), TritonBackend()
    packed = backend.pack(weight)
    assert_same_bytes(backend.unpack(packed), weight)
    rows = slice(shape[0] // 32 * 16, shape[0])
    assert backend.dense_rows(packed, rows, torch.float64).equal(dense(weight)[rows])
