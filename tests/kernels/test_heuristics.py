import hashlib
import inspect
import random
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from step_variants import step_variants

from fp4kit.formats import FORMATS, FP8_FORMATS, NVFP4
from fp4kit.kernels import self_check
from fp4kit.kernels.cuda import compiler
from fp4kit.kernels.cuda.candidates import TOKEN_BUCKETS, candidates
from fp4kit.kernels.cuda.estimate import Size
from fp4kit.kernels.cuda.gpu import Gpu
from fp4kit.kernels.cuda.heuristics import (
    choose_config,
    choose_fp8_rounding,
    choose_grouped_config,
    choose_rotating_config,
    choose_rounding,
    choose_step_config,
    tokens_per_expert_block,
)
from fp4kit.kernels.cuda.kernel import (
    ACTIVATIONS,
    Fusion,
    combine_variant,
    expand_variant,
    fp8_rounding_variant,
    rounding_variant,
    route_variant,
    scale_variant,
    shuffle_variant,
    transform_variant,
)
from fp4kit.kernels.cuda.layout import piece_bytes
from fp4kit.kernels.gemv import gemv_variant
from fp4kit.kernels.householder import variants as qr

EVERY_FORMAT = FORMATS | FP8_FORMATS
H100 = Gpu("sm_90a", 132, 233472, True)
GPUS = [
    Gpu("sm_80", 108, 167936, False, 1.9e6),
    Gpu("sm_86", 28, 102400, False, 0.3e6),
    Gpu("sm_89", 128, 102400, False, 0.9e6),
    Gpu("sm_90", 132, 233472, False),
    H100,
    Gpu("sm_90a", 16, 233472, True),  # a slice of one
    Gpu("sm_100", 148, 233472, False, 7.1e6),
    Gpu("sm_120", 170, 102400, False, 1.7e6),
]
each_gpu = pytest.mark.parametrize("gpu", GPUS, ids=lambda gpu: f"{gpu.arch}-{gpu.sms}")


@each_gpu
def test_every_size_gets_a_config_that_covers_it_and_fits(gpu):
    draw = random.Random(0)
    for _ in range(1000):
        format = draw.choice(list(EVERY_FORMAT.values()))
        tokens, rows, blocks = (int(2 ** draw.uniform(0, bits)) for bits in (14, 19.9, 12))
        columns = blocks * (format.block_size or 40)
        activations = draw.choice([None, "fp4", "fp8"]) if format.code_bits == 4 else None
        config = choose_config(gpu, format, tokens, rows, columns, activations)
        assert not config.fp8_input or (activations == "fp8" and tokens > 64 and gpu.has_fp8)
        assert config.in_flight >= 1 and config.lead >= 0
        assert config.row_blocks * config.tiles * 16 >= rows > (config.row_blocks - 1) * 16
        assert (config.shared_bytes(format) + 2048) * config.blocks_per_sm <= gpu.shared_bytes
        assert config.cluster_blocks <= 8 and (config.is_wgmma or config.multicast == 1)
        assert config.threads <= 1024 and config.row_blocks < 2**16
        # The last block of a cluster must have a stage to work on.
        assert (config.split_k - 1) * config.k_slices * config.pieces * 64 < columns
        assert gpu.use_wgmma or (not config.is_wgmma and config.split_k == 1)


@each_gpu
def test_every_routing_gets_a_config_that_holds_its_blocks(gpu):
    draw = random.Random(0)
    for _ in range(300):
        experts, rows, columns = (int(2 ** draw.uniform(0, 9)) for _ in range(3))
        routing = (int(2 ** draw.uniform(0, 15)), draw.randint(1, 8), experts)
        format = draw.choice(list(EVERY_FORMAT.values()))
        config = choose_grouped_config(gpu, format, routing, 16 * rows, 16 * columns)
        assert config.tokens >= tokens_per_expert_block(gpu, *routing)
        assert config.row_blocks * config.tiles >= rows >= config.row_blocks


@each_gpu
def test_every_projection_of_a_decode_step_gets_a_config_that_fits(gpu):
    draw = random.Random(0)
    for _ in range(800):
        format, ways = draw.choice([*EVERY_FORMAT.values(), None]), draw.choice([1, 2])
        tokens, tiles, pieces = (
            int(2 ** draw.uniform(0, bits)) for bits in (8 if format else 4, 13, 9)
        )
        config = choose_step_config(gpu, format, tokens, 16 * ways * tiles, 64 * pieces, ways)
        assert config.tiles % ways == 0 and config.row_blocks * config.tiles >= ways * tiles
        assert (config.shared_bytes(format) + 2048) * config.blocks_per_sm <= gpu.shared_bytes
        assert config.kernel != "mma_gemm" or config.tiles <= config.k_slices
        way_bytes = config.tiles // ways * config.k_slices * config.pieces * piece_bytes(format)
        assert not config.is_wgmma or way_bytes % 128 == 0


def test_after_experts_only_a_few_tokens_of_a_fair_size_change_kernel():
    def kernels_for(*size):
        both = (choose_step_config(H100, NVFP4, *size, after_experts=is_so) for is_so in (0, 1))
        return [config.kernel for config in both]

    assert kernels_for(1, 5120, 2048) == ["mma_gemm", "wgmma_gemm"]
    assert kernels_for(1, 1344, 2048) == kernels_for(16, 2048, 4096) == ["mma_gemm"] * 2


@each_gpu
def test_the_self_check_meets_stream_k_and_the_kernel_for_many_tokens(gpu):
    config = choose_config(gpu, NVFP4, *self_check.LONG_PRODUCT)
    assert config.kernel != "mma_gemm" and (gpu.use_wgmma or config.shares_jobs)


def test_a_long_product_multiplies_few_spare_tokens(nvrtc):
    configs = {tokens: choose_config(H100, NVFP4, tokens, 8192, 28672) for tokens in range(17, 257)}
    for tokens, config in configs.items():
        blocks = -(-tokens // config.tokens)
        assert config.tokens % 8 == 0 and blocks * config.tokens - tokens < 8 * blocks
    some = (configs[tokens] for tokens in (20, 100, 147, 230))
    assert_all_compile([each.variant("sm_90a", NVFP4, torch.bfloat16, [8192]) for each in some])


def test_a_server_compiles_few_variants():
    configs = {choose_config(H100, NVFP4, tokens, 4096, 4096) for tokens in range(1, 8193)}
    assert (
        len({config.variant("sm_90a", NVFP4, torch.bfloat16, [4096]) for config in configs}) <= 24
    )


def report_of(variant):
    """The compiler's report, from the kernel cache if it has compiled the very same text before."""
    tool = (compiler.nvrtc_version(), inspect.getsource(compiler))
    included = compiler.source_of(variant.name)  # in an order that differs between processes
    files = [each for each in compiler._sources().items() if each[1] in included]
    key = hashlib.sha256(repr((variant, files, tool)).encode())
    path = compiler.cache_folder() / "reports" / key.hexdigest()
    if (report := compiler._read(path)) is None:
        binary, log = compiler.compile_variant(variant)
        assert binary.startswith(b"\x7fELF")
        compiler._write(path, report := log.encode())
    return report.decode()


def assert_all_compile(variants):
    with ThreadPoolExecutor() as pool:
        logs = list(pool.map(report_of, variants))
    for variant, log in zip(variants, logs, strict=True):
        # ptxas only mentions these, though either can double a kernel's time.
        assert not re.search("serialized|setmaxnreg", log), (variant.macros[:12], log)
        if (variant.name, variant.arch) == ("mma_gemm", "sm_90a"):  # the rule counts its registers
            assert " 0 bytes stack frame" in log, (variant.macros[:18], log)


@each_gpu
def test_the_decode_steps_kernels_compile(gpu, nvrtc):
    dtype, variants = torch.bfloat16, step_variants(gpu)
    for rows, fusion in (
        ([4096, 1024, 1024], Fusion(3, normed=True, rotation=32)),
        ([14336, 14336], Fusion(2, gated=True, normed=True, adapted=True)),
        ([4096], Fusion(residual=True)),
    ):
        size = (sum(rows), 4096, 1 + fusion.is_paired)
        for format, tokens in ((NVFP4, 64 if fusion.residual else 1), (None, 16)):
            # Where the kernel cannot rotate, a launch of its own does.
            own = fusion.rotation and choose_rotating_config(gpu, format, tokens, *size, (32, 32))
            config = own or choose_step_config(gpu, format, tokens, *size)
            used = fusion if own else fusion._replace(rotation=0)
            variants.append(config.variant(gpu.arch, format, dtype, rows, used))
    assert gpu.sms < 100 or any(("ROTATION", "32") in each.macros for each in variants)
    assert_all_compile(variants)


@pytest.mark.parametrize("format", EVERY_FORMAT.values(), ids=EVERY_FORMAT)
def test_every_block_that_the_rule_considers_for_gates_compiles(format, nvrtc):
    sizes = (Size(format, tokens, 1536, 64, ways=2) for tokens in (8, 64, 128, 192))
    kinds = {(c.kernel, c.tokens, c.tiles): c for size in sizes for c in candidates(H100, size)}
    fusion = Fusion(2, gated=True)
    assert_all_compile(
        [each.variant("sm_90a", format, torch.bfloat16, [8, 8], fusion) for each in kinds.values()]
    )


@pytest.mark.parametrize("arch", sorted({gpu.arch for gpu in GPUS}))
def test_the_qr_kernels_compile(arch, nvrtc):
    variants = [qr.copy_variant(arch, name) for name in ("qr_load", "qr_store")]
    cluster = 4 if arch == "sm_90a" else 1
    cuts = (qr.Cut(cluster, 8, 32, True), qr.Cut(20, 16, 64))
    variants += [qr.panel_variant(arch, cut) for cut in cuts]
    variants += [qr.panel_variant(arch, qr.Cut(1, n, 64), "qr_whole") for n in (1, 16)]
    updates = (qr.update_variant(arch, cluster, 4, False), qr.update_variant(arch, 1, 8, True))
    assert_all_compile([*variants, *updates])


@each_gpu
def test_the_fp8_kernels_compile(gpu, nvrtc):
    variants = set()
    for index, format in enumerate(FP8_FORMATS.values()):
        dtypes = list(ACTIVATIONS)[:: (-1) ** index]
        variants.add(expand_variant(gpu.arch, format, dtypes[0]))
        for dtype, tokens, rows in zip(
            dtypes * 2, (1, 16, 64, 256), (6144, 28672) * 2, strict=True
        ):
            config = choose_config(gpu, format, tokens, rows, 4096)
            variants.add(config.variant(gpu.arch, format, dtype, [rows]))
        config = choose_grouped_config(gpu, format, (4, 4, 32), 5760, 2880)
        variants.add(config.variant(gpu.arch, format, dtypes[0], [5760], Fusion(1, True, True)))
        config, fusion = (
            choose_step_config(gpu, format, 1, 28672, 4096, 2),
            Fusion(2, gated=True, normed=True),
        )
        variants.add(config.variant(gpu.arch, format, dtypes[1], [14336] * 2, fusion))
    assert_all_compile(variants)


@each_gpu
def test_the_kernels_compile(gpu, nvrtc):
    variants = {route_variant(gpu.arch)}
    types = [(format, dtype) for format in FORMATS.values() for dtype in ACTIVATIONS]
    for index, (format, dtype) in enumerate(types):
        variants |= {shuffle_variant(gpu.arch, format), expand_variant(gpu.arch, format, dtype)}
        variants.add(rounding_variant(gpu.arch, format, dtype, *choose_rounding(96 << 3 * index)))
        variants.add(gemv_variant(gpu.arch, 4, 128, 1 + index // 2, 1 + index % 2))
        variants.add(transform_variant(gpu.arch, dtype, format.block_size))
        variants.add(combine_variant(gpu.arch, dtype, index < 2))
        for tokens in (1, 64, 2048):
            config = choose_grouped_config(gpu, format, (tokens, 4, 32), 5760, 2880)
            variants.add(
                config.variant(gpu.arch, format, dtype, [5760], Fusion(1, True, index % 2))
            )
        rows, columns = [(4096, 4096), (301, 672), (28672, 4096), (6144, 14336)][index]
        fusion, output = (Fusion(scaled=True), torch.float16) if index == 2 else (Fusion(), dtype)
        for tokens in (*TOKEN_BUCKETS, 2048):
            config = choose_config(gpu, format, tokens, rows, columns)
            for each in (config, config.finish())[: 1 + config.shares_jobs]:
                variants.add(each.variant(gpu.arch, format, dtype, [rows], fusion, output))
        variants.add(scale_variant(gpu.arch, dtype, index < 2))
    assert_all_compile(variants)


@each_gpu
def test_w4a8_is_taken_for_long_prompts_where_there_are_fp8_tensor_cores(gpu, nvrtc):
    variants, fusion = set(), Fusion(scaled=True)
    for format, dtype in zip(FORMATS.values(), ACTIVATIONS, strict=True):
        config = choose_config(gpu, format, 2048, 6144, 4096, "fp8")
        grouped = choose_grouped_config(gpu, format, (2048, 4, 32), 5760, 2880, "fp8")
        assert config.fp8_input == grouped.fp8_input == gpu.has_fp8
        assert not choose_config(gpu, format, 64, 6144, 4096, "fp8").fp8_input
        if gpu.has_fp8:
            variants.add(config.variant(gpu.arch, format, dtype, [6144], fusion))
            gated = fusion._replace(grouped=True, gated=True)
            variants.add(grouped.variant(gpu.arch, format, dtype, [5760], gated))
            variants.add(fp8_rounding_variant(gpu.arch, dtype, *choose_fp8_rounding(14336)))
    assert_all_compile(variants)
