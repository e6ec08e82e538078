"""The rule that picks a kernel's config from the device, the format and M, N and K.

It estimates the time of a few dozen candidates and takes the least.
"""

import functools
import math
from dataclasses import replace

from ...formats import Format
from .candidates import TOKEN_BUCKETS, candidates, with_stages
from .estimate import Size, ceil_div, dense_microseconds, microseconds
from .gpu import Gpu
from .kernel import Config
from .layout import count_pieces, count_tiles

MOST_DENSE_TOKENS = 16  # beyond which cuBLAS serves dense weights better
_MOST_ROTATED_PIECES: dict[tuple[int, ...], int] = {(16, 16): 384, (32, 32): 128}  # an SM
_WORTH_A_VARIANT = 1  # microseconds a call, against a compilation


def bucket(tokens: int) -> int:
    """The token count whose config serves this one."""
    if tokens > 2048:
        return 1 << (tokens - 1).bit_length()
    return next((size for size in TOKEN_BUCKETS if size >= tokens), ceil_div(tokens, 128) * 128)


def choose_config(
    gpu: Gpu, format: Format, tokens: int, rows: int, columns: int, activations: str | None = None
) -> Config:
    """With "fp8" `activations`, the config says whether rounding them pays."""
    size = size_of(format, tokens, rows, columns, activations)
    return _trimmed(_choose(gpu, size), gpu, size, tokens)


def _trimmed(config: Config, gpu: Gpu, size: Size, tokens: int) -> Config:
    """wgmma takes any multiple of eight tokens, so a long product need not fill its bucket."""
    if not config.is_wgmma or tokens > TOKEN_BUCKETS[-1]:
        return config
    blocks = size.token_blocks(config.tokens)
    trimmed = replace(config, tokens=8 * ceil_div(tokens, 8 * blocks))
    less = replace(size, tokens=blocks * trimmed.tokens)
    saving = microseconds(config, gpu, size) - microseconds(trimmed, gpu, less)
    return trimmed if saving > _WORTH_A_VARIANT else config


def size_of(
    format: Format | None, tokens: int, rows: int, columns: int, activations: str | None = None
) -> Size:
    sizes = (bucket(tokens), count_tiles(rows), count_pieces(columns))
    return Size(format, *sizes, rounded=activations == "fp4", may_round=activations == "fp8")


def prefers_cublas(gpu: Gpu, config: Config, size: Size) -> bool:
    """It would need the weights rounded to 16 bits, if they do not fit those."""
    if gpu.use_wgmma or size.tokens <= TOKEN_BUCKETS[-1] or size.format is None:
        return False
    is_faster = dense_microseconds(gpu, size) < microseconds(config, gpu, size)
    return is_faster and not size.format.has_float_blocks


def choose_step_config(
    gpu: Gpu,
    format: Format | None,
    tokens: int,
    rows: int,
    columns: int,
    ways: int = 1,
    activations: str | None = None,
    after_experts: bool = False,
) -> Config:
    """For a decode step, where a product lies between kernels of other kinds.

    With two `ways`, half of the rows are gates and half are ups, in weights of their own.
    The estimate is fitted to dense steps. `after_experts`, wgmma measures faster for a few tokens.
    """
    if format is None:
        return _dense_config(gpu, tokens, rows, columns, ways)
    size = _step_size(gpu, size_of(format, tokens, rows, columns, activations), ways)
    return _choose(gpu, size, prefers_wgmma=after_experts and size.tokens == TOKEN_BUCKETS[0])


@functools.lru_cache(maxsize=1024)
def choose_rotating_config(
    gpu: Gpu,
    format: Format | None,
    tokens: int,
    rows: int,
    columns: int,
    ways: int,
    shape: tuple[int, ...],
) -> Config | None:
    """One whose kernel rotates x by a matrix of that shape, which only mma_gemm can.

    Every block of rows rotates x anew, so beyond some size a launch of its own costs less.
    """
    size = _step_size(gpu, size_of(format, tokens, rows, columns), ways)
    if format is None:
        config: Config | None = _dense_config(gpu, tokens, rows, columns, ways)
    else:
        able = (
            each
            for each in candidates(gpu, size)
            if each.kernel == "mma_gemm" and size.tokens <= 16
        )
        config = _many_small_blocks(gpu, size) or min(
            able, key=lambda each: microseconds(each, gpu, size), default=None
        )
    pieces = config.row_blocks * size.pieces * ceil_div(config.tokens, 8) if config else 0
    return config if pieces <= _MOST_ROTATED_PIECES.get(shape, 0) * gpu.sms else None


def _step_size(gpu: Gpu, size: Size, ways: int) -> Size:
    """Beyond a few dozen tokens, and without clusters, configs rank as they do alone."""
    return replace(size, ways=ways, in_step=gpu.use_wgmma and size.tokens <= 64)


def _many_small_blocks(gpu: Gpu, size: Size) -> Config | None:
    """mma_gemm for a few tokens' gates and ups, whose pairs spread badly over large blocks."""
    if (
        size.in_step
        and (size.tokens, size.ways) == (4, 2)
        and size.tiles_per_block(2 * gpu.sms) > 6
    ):
        blocks = max(4 * gpu.sms, ceil_div(size.tiles, 4))
        return _deepest(Config("mma_gemm", 4, 4, 4, 1, 1, blocks, 4), gpu, size)
    return None


def choose_rounding(columns: int) -> tuple[int, int]:
    """Threads a block, with eight values each, and the loads that a thread keeps in flight."""
    octets = 1 << (columns // 8 - 1).bit_length()
    threads = min(max(octets, 64), 256)
    return threads, min(ceil_div(octets, threads), 4)


def choose_fp8_rounding(columns: int) -> tuple[int, int]:
    """Threads a token, and the runs of 16 values that each takes."""
    runs = 1 << (columns // 16 - 1).bit_length()
    threads = min(max(runs // 2, 32), 512)
    return threads, ceil_div(columns, 16 * threads)


def _dense_config(gpu: Gpu, tokens: int, rows: int, columns: int, ways: int) -> Config:
    """One block an SM if that leaves room for a ring, and else many small ones."""
    size = replace(size_of(None, tokens, rows, columns), ways=ways)
    tiles, row_blocks = size.tiles_per_block(gpu.sms), min(size.tiles // ways, gpu.sms)
    if tiles > 3:
        tiles, row_blocks = 2, ceil_div(size.tiles, 2)
    candidates = (
        Config("mma_gemm", size.tokens, tiles, warps, 1, 1, row_blocks, resident)
        for resident in (2, 1)
        for warps in (8, 4)
    )
    return next(filter(None, (with_stages(config, gpu, size) for config in candidates)))


def tokens_per_expert_block(gpu: Gpu, tokens: int, top_k: int, experts: int) -> int:
    """Enough that under even routing nearly every expert's weights are read once."""
    mean = bucket(tokens) * top_k / experts
    wanted = min(tokens, math.ceil(mean + 2 * math.sqrt(mean)))
    sizes = (4, 8, 16, 32, 64, 96, 128)
    return next((size for size in sizes if size >= wanted), sizes[-1])


def choose_grouped_config(
    gpu: Gpu,
    format: Format,
    routing: tuple[int, int, int],
    rows: int,
    columns: int,
    activations: str | None = None,
) -> Config:
    """For experts of N x K each. `routing` counts tokens, experts a token, and experts."""
    block = tokens_per_expert_block(gpu, *routing)
    tokens, top_k, experts = routing
    tokens = tokens if tokens <= 2 else bucket(tokens)
    in_use = round(experts * (1 - max(0, 1 - top_k / experts) ** tokens))
    each = ceil_div(tokens * top_k, in_use * block) * block
    sizes = (each, count_tiles(rows), count_pieces(columns), in_use, block)
    return _choose(gpu, Size(format, *sizes, may_round=activations == "fp8"))


@functools.cache
def _choose(gpu: Gpu, size: Size, prefers_wgmma: bool = False) -> Config:
    if gpu.use_wgmma and 0 < size.block <= 16:
        return _few_tokens_an_expert_config(gpu, size)
    return min(
        candidates(gpu, size),
        key=lambda config: (prefers_wgmma and not config.is_wgmma, microseconds(config, gpu, size)),
    )


def _few_tokens_an_expert_config(gpu: Gpu, size: Size) -> Config:
    """Many small blocks: how many experts are in use is not known, and those even out best."""
    is_wide = size.block <= 8 and size.groups * size.tiles >= 5 * gpu.sms
    tiles = 4 if is_wide else 2
    return _deepest(
        Config("mma_gemm", size.block, tiles, 4, 1, 1, ceil_div(size.tiles, tiles), 4), gpu, size
    )


def _deepest(config: Config, gpu: Gpu, size: Size) -> Config:
    fitted = with_stages(config, gpu, size)
    assert fitted is not None, f"{config} is too large for {gpu}"
    return fitted
