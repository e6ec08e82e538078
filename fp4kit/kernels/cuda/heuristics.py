"""The rule that picks a kernel's config from the device, the format and M, N and K.

On Hopper it estimates the time of a few dozen candidates and takes the least.
"""

import functools
import math
from collections.abc import Iterator
from dataclasses import replace

from ...formats import Format
from .estimate import Size, ceil_div, microseconds
from .gpu import Gpu
from .kernel import MOST_STAGES, Config
from .layout import count_pieces, count_tiles, piece_bytes

TOKEN_BUCKETS = (4, 8, 16, 32, 48, 64, 96, 128, 192, 256)
MOST_DENSE_TOKENS = 16  # beyond which cuBLAS serves dense weights better
_MOST_ROTATED_PIECES: dict[tuple[int, ...], int] = {(16, 16): 384, (32, 32): 128}  # an SM
_SPLITS = (1, 2, 3, 4, 8)
_KB = 1000


def bucket(tokens: int) -> int:
    """The token count whose config serves this one."""
    if tokens > 2048:
        return 1 << (tokens - 1).bit_length()
    return next((size for size in TOKEN_BUCKETS if size >= tokens), ceil_div(tokens, 128) * 128)


def choose_config(
    gpu: Gpu, format: Format, tokens: int, rows: int, columns: int, rounded: bool = False
) -> Config:
    size = Size(format, bucket(tokens), count_tiles(rows), count_pieces(columns), rounded=rounded)
    return _choose(gpu, size)


def choose_step_config(
    gpu: Gpu, format: Format | None, tokens: int, rows: int, columns: int, ways: int = 1
) -> Config:
    """For a decode step, where a product lies between kernels of other kinds.

    With two `ways`, half of the rows are gates and half are ups, in weights of their own.
    """
    if format is None:
        return _dense_config(gpu, tokens, rows, columns, ways)
    size = Size(format, bucket(tokens), count_tiles(rows), count_pieces(columns), ways=ways)
    # Whole pairs of tiles spread badly over large blocks.
    if gpu.use_wgmma and (size.tokens, ways) == (4, 2) and size.tiles_per_block(2 * gpu.sms) > 6:
        blocks = max(4 * gpu.sms, ceil_div(size.tiles, 4))
        return _deepest(Config("mma_gemm", 4, 4, 4, 1, 1, blocks, 4), gpu, size)
    config = _choose(gpu, size)
    if gpu.use_wgmma and size.tokens == 16:
        config = _step_config_for_16(gpu, size)
    return config if config.is_wgmma else replace(config, lead=max(4, config.lead))


@functools.cache
def _step_config_for_16(gpu: Gpu, size: Size) -> Config:
    """Back to back mma_gemm ties with wgmma_gemm here, but in a step it starts later."""
    config = _choose(gpu, size)
    if size.weight_bytes < 60 * _KB * gpu.sms:  # too short for a ring to pay
        return config
    ring = (each for each in candidates(gpu, size) if each.is_wgmma)
    config = min(ring, key=lambda each: microseconds(each, gpu, size))
    return replace(config, in_flight=3) if config.blocks_per_sm > 1 else config


def rotates_in_kernel(gpu: Gpu, config: Config, shape: tuple[int, ...], columns: int) -> bool:
    """Every block of rows rotates x anew, so beyond some size a launch of its own costs less."""
    pieces = config.row_blocks * count_pieces(columns) * ceil_div(config.tokens, 8)
    return not config.is_wgmma and pieces <= _MOST_ROTATED_PIECES.get(shape, 0) * gpu.sms


def choose_rounding(columns: int) -> tuple[int, int]:
    """Threads a block, with eight values each, and the loads that a thread keeps in flight."""
    octets = 1 << (columns // 8 - 1).bit_length()
    threads = min(max(octets, 64), 256)
    return threads, min(ceil_div(octets, threads), 4)


def _dense_config(gpu: Gpu, tokens: int, rows: int, columns: int, ways: int) -> Config:
    """One block an SM if that leaves room for a ring, and else many small ones."""
    size = Size(None, bucket(tokens), count_tiles(rows), count_pieces(columns), ways=ways)
    tiles, row_blocks = size.tiles_per_block(gpu.sms), min(size.tiles // ways, gpu.sms)
    if tiles > 3:
        tiles, row_blocks = 2, ceil_div(size.tiles, 2)
    candidates = (
        Config("mma_gemm", size.tokens, tiles, warps, 1, 1, row_blocks, resident)
        for resident in (2, 1)
        for warps in (8, 4)
    )
    return next(filter(None, (_with_stages(config, gpu, size) for config in candidates)))


def tokens_per_expert_block(gpu: Gpu, tokens: int, top_k: int, experts: int) -> int:
    """Enough that under even routing nearly every expert's weights are read once."""
    mean = bucket(tokens) * top_k / experts
    wanted = min(tokens, math.ceil(mean + 2 * math.sqrt(mean)))
    sizes = (4, 8, 16, 32, 64, 96, 128) if gpu.use_wgmma else (4, 8, 16, 32, 64)
    return next((size for size in sizes if size >= wanted), sizes[-1])


def choose_grouped_config(
    gpu: Gpu, format: Format, routing: tuple[int, int, int], rows: int, columns: int
) -> Config:
    """For experts of N x K each. `routing` counts tokens, experts a token, and experts."""
    block = tokens_per_expert_block(gpu, *routing)
    tokens, top_k, experts = routing
    tokens = tokens if tokens <= 2 else bucket(tokens)
    in_use = round(experts * (1 - max(0, 1 - top_k / experts) ** tokens))
    each = ceil_div(tokens * top_k, in_use * block) * block
    return _choose(gpu, Size(format, each, count_tiles(rows), count_pieces(columns), in_use, block))


@functools.cache
def _choose(gpu: Gpu, size: Size) -> Config:
    if not gpu.use_wgmma:
        return _portable_config(gpu, size)
    if 0 < size.block <= 16:
        return _few_tokens_an_expert_config(gpu, size)
    return min(candidates(gpu, size), key=lambda config: microseconds(config, gpu, size))


def candidates(gpu: Gpu, size: Size) -> list[Config]:
    blocks = (*_mma_candidates(gpu, size), *_wgmma_candidates(size))
    fitted = (_with_stages(config, gpu, size) for config in blocks)
    return [_paced(config, gpu, size) for config in fitted if config]


def _portable_config(gpu: Gpu, size: Size) -> Config:
    """One block an SM, with as many tiles as leave none idle: they share the tokens they load."""
    tokens = size.block or min(64, 1 << (size.tokens - 1).bit_length())
    # Four tiles' sums for 64 tokens leave no registers for the scales of FP8's blocks.
    is_tight = tokens == 64 and _tile_registers(size.format) > 10
    most = 3 - 3 % size.ways if is_tight else 4
    tiles = min(most, ceil_div(size.tiles * size.token_blocks(tokens), gpu.sms))
    tiles, warps = tiles + -tiles % size.ways, 8 if tokens <= 16 else 4
    config = Config("mma_gemm", tokens, tiles, warps, 1, 1, ceil_div(size.tiles, tiles), 1)
    # Eight rings of FP8 may not fit a card with 99 KB.
    return _with_stages(config, gpu, size) or _deepest(replace(config, k_slices=4), gpu, size)


def _few_tokens_an_expert_config(gpu: Gpu, size: Size) -> Config:
    """Many small blocks: how many experts are in use is not known, and those even out best."""
    is_wide = size.block <= 8 and size.groups * size.tiles >= 5 * gpu.sms
    tiles = 4 if is_wide else 2
    return _deepest(
        Config("mma_gemm", size.block, tiles, 4, 1, 1, ceil_div(size.tiles, tiles), 4), gpu, size
    )


def _deepest(config: Config, gpu: Gpu, size: Size) -> Config:
    fitted = _with_stages(config, gpu, size)
    assert fitted is not None, f"{config} is too large for {gpu}"
    return fitted


def _mma_candidates(gpu: Gpu, size: Size) -> Iterator[Config]:
    """Eight warps a block, and the tiles dealt evenly over one or two blocks an SM."""
    if size.tokens > 32 or size.block:
        return
    for tokens in {size.tokens, min(size.tokens, 16)}:
        for blocks, resident in ((1, 1), (1, 2), (2, 2)):
            for split in (1, 2, 4) if size.tiles <= 128 else range(1, resident + 1):
                slots = gpu.sms * blocks // split // size.token_blocks(tokens)
                row_blocks = min(size.tiles // size.ways, slots)
                tiles, groups = size.tiles_per_block(row_blocks), ceil_div(tokens, 8)
                registers = (4 * tiles + 8) * groups + _tile_registers(size.format) * tiles + 26
                if tiles <= 8 and registers <= 256 // resident and 8 * split <= max(8, size.pieces):
                    yield Config("mma_gemm", tokens, tiles, 8, split, 1, row_blocks, resident)


def _tile_registers(format: Format | None) -> int:
    """What a lane holds of each tile's piece: its codes and scales, and the units of its sums."""
    if format is None or format.code_bits == 4:
        return 8
    return 14 if format.has_float_blocks else 11 if format.block_size else 10


def _wgmma_candidates(size: Size) -> Iterator[Config]:
    for tokens in [size.block] if size.block else _tokens_per_block(size.tokens):
        # Tiles, slices of K, pieces, blocks an SM. With two, the next kernel can start beside us.
        blocks = [(8, 1, 2 if tokens <= 96 else 1, 1)]
        if tokens <= 192:
            # Half of one piece's tiles would miss the alignment that TMA wants.
            blocks += [(12, 1, 1 if tokens == 128 and size.ways == 1 else 2, 1)]
        if tokens <= 128:
            blocks += [(16, 1, 2 if tokens <= 64 else 1, 1)]
        if tokens <= 64:
            blocks += [(4, 1, 4 if tokens <= 16 else 2, 2), (8, 1, 2, 2)]
        if tokens <= 16:
            blocks += [(4, 2, 2, 2)]
        for tiles, slices, pieces, resident in blocks:
            row_blocks = ceil_div(size.tiles, tiles)
            for split in _SPLITS:
                has_work = split <= ceil_div(size.pieces, slices * pieces)
                if has_work and (split <= 4 or size.tokens <= 64):
                    yield Config(
                        "wgmma_gemm", tokens, tiles, slices, split, 1, row_blocks, resident, pieces
                    )


def _tokens_per_block(tokens: int) -> list[int]:
    if tokens <= 16:
        return [max(8, tokens)]
    if tokens > 256:
        return [64, 128, 192, 256]
    least = max(tokens // 4, 16 if tokens <= 64 else 32)
    return [size for size in TOKEN_BUCKETS if size >= least and tokens % size == 0]


def _with_stages(config: Config, gpu: Gpu, size: Size) -> Config | None:
    """The config with as deep a ring as fits and is of use, or None if that is too shallow."""
    least, most = (3, MOST_STAGES) if config.is_wgmma else (2, 8)
    budget, work = gpu.shared_budget(config.blocks_per_sm), size.stages_of_work(config)
    config = replace(config, stages=min(most, work, budget // config.stage_bytes(size.format)))
    fits = config.stages >= min(least, work) and config.shared_bytes(size.format) <= budget
    return config if fits else None


def _paced(config: Config, gpu: Gpu, size: Size) -> Config:
    """How eagerly a block requests its stages, and when it lets the next kernel do so.

    Requests are served in turn, so a deep queue of them delays what a block needs to get going.
    The amounts are those that measured best.
    """
    work, stage_bytes = size.stages_of_work(config), config.stage_bytes(size.format)
    weight_bytes = config.tiles * config.k_slices * config.pieces * piece_bytes(size.format)
    bytes_per_sm, next_fits = size.weight_bytes / gpu.sms, config.blocks_per_sm > 1
    if config.is_wgmma:
        lead = max(4, work // 8) if next_fits and not size.rounded else 0
        if config.tiles >= 12 and config.tokens >= 64:  # bound by arithmetic
            in_flight = 56 * _KB / stage_bytes
        elif work > 48 or bytes_per_sm > 450 * _KB:  # so long that its start matters little
            in_flight = 56 * _KB / weight_bytes
        else:
            in_flight = 84 * _KB / stage_bytes
        return replace(config, in_flight=max(2, round(in_flight)), lead=lead)
    if size.rounded:  # the rounding leaves the memory idle
        return config
    if bytes_per_sm < 80 * _KB:  # the whole ring would still be loading when its input is ready
        return replace(config, in_flight=ceil_div(config.stages, 2))
    if next_fits and size.blocks(config) <= gpu.sms:
        in_flight = max(3, round(70 * _KB / weight_bytes))
        return replace(config, in_flight=in_flight, lead=max(2, work // 7))
    return config
