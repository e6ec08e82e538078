"""The rule that picks a kernel's config from the device, the format and M, N and K.

On Hopper it estimates the time of a few dozen candidates and takes the least. The estimate's
constants were fitted to timings of 28 layer shapes at 11 token counts on an H100; see
docs/kernels.md.
"""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from ...formats import Format
from .kernel import Config
from .layout import count_pieces, count_tiles, piece_bytes

TOKEN_BUCKETS = (4, 8, 16, 32, 48, 64, 96, 128, 192, 256)
MOST_DENSE_TOKENS = 16  # beyond which cuBLAS serves dense weights better
_MOST_ROTATED_PIECES: dict[tuple[int, ...], int] = {(16, 16): 384, (32, 32): 128}  # an SM
_SPLITS = (1, 2, 3, 4, 8)
# Where two blocks fit an SM, the scheduler now and then pairs two of one kernel and leaves another
# SM idle. This charge on the main loop keeps long kernels, which have most to lose, from that.
_CROWDING = 1.02


@dataclass(frozen=True)
class Gpu:
    arch: str  # NVRTC's name for it
    sms: int
    shared_bytes: int  # of one SM
    use_wgmma: bool  # and with it clusters and the copy engine

    @property
    def overlaps_launches(self) -> bool:
        return int(self.arch.split("_")[1].rstrip("a")) >= 90

    @property
    def one_of_a_kind(self) -> int:
        """Shared memory that keeps two blocks of a kernel apart, yet leaves room for another's.

        After a kernel that frees the SMs unevenly, the scheduler would pair them on the first free.
        """
        return self.shared_bytes // 2 - 1024 + 128

    def shared_budget(self, blocks_per_sm: int) -> int:
        """The driver keeps 1 KiB of each block's share, and barriers with their padding another."""
        return self.shared_bytes // blocks_per_sm - 2048


@dataclass(frozen=True)
class _Size:
    format: Format | None
    tokens: int
    tiles: int
    pieces: int
    groups: int = 1  # experts in use, each with as many tokens
    block: int = 0  # tokens a block, where the routing has fixed that
    ways: int = 1  # weights of which a block takes equally many tiles

    def tiles_per_block(self, row_blocks: int) -> int:
        return self.ways * _ceil_div(self.tiles, self.ways * row_blocks)

    def token_blocks(self, per_block: int) -> int:
        return self.groups * _ceil_div(self.tokens, per_block)


def _ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def bucket(tokens: int) -> int:
    """The token count whose config serves this one."""
    if tokens > 2048:
        return 1 << (tokens - 1).bit_length()
    return next((size for size in TOKEN_BUCKETS if size >= tokens), _ceil_div(tokens, 128) * 128)


def choose_config(
    gpu: Gpu, format: Format, tokens: int, rows: int, columns: int, ways: int = 1
) -> Config:
    """With two `ways`, half of the rows are gates and half are ups, in weights of their own."""
    size = _Size(format, bucket(tokens), count_tiles(rows), count_pieces(columns), ways=ways)
    return _choose(gpu, size)


def choose_step_config(
    gpu: Gpu, format: Format | None, tokens: int, rows: int, columns: int, ways: int = 1
) -> Config:
    """For a decode step, where two kinds of product at up to four tokens do best on more blocks."""
    if format is None:
        return _dense_config(gpu, tokens, rows, columns, ways)
    config = choose_config(gpu, format, tokens, rows, columns, ways)
    size = _Size(format, bucket(tokens), count_tiles(rows), count_pieces(columns), ways=ways)
    if not gpu.use_wgmma or config.is_wgmma or size.tokens > 4:
        return config
    if ways == 2 and config.tiles > 6:  # whole pairs of tiles spread badly over large blocks
        blocks = max(4 * gpu.sms, _ceil_div(size.tiles, 4))
        return _deepest(Config("mma_gemm", 4, 4, 4, 1, 1, blocks, 4), gpu, size)
    if size.pieces >= 192 and (config.row_blocks, config.split_k) == (gpu.sms, 1):
        return _with_stages(replace(config, split_k=2, blocks_per_sm=2), gpu, size) or config
    return config


def rotates_in_kernel(gpu: Gpu, config: Config, shape: tuple[int, ...], columns: int) -> bool:
    """Every block of rows rotates x anew, so beyond some size a launch of its own costs less."""
    pieces = config.row_blocks * count_pieces(columns) * _ceil_div(config.tokens, 8)
    return not config.is_wgmma and pieces <= _MOST_ROTATED_PIECES.get(shape, 0) * gpu.sms


def choose_rounding(columns: int) -> tuple[int, int]:
    """Threads a block, with eight values each, and the loads that a thread keeps in flight."""
    octets = 1 << (columns // 8 - 1).bit_length()
    threads = min(max(octets, 64), 256)
    return threads, min(_ceil_div(octets, threads), 4)


def _dense_config(gpu: Gpu, tokens: int, rows: int, columns: int, ways: int) -> Config:
    """One block an SM if that leaves room for a ring, and else many small ones."""
    size = _Size(None, bucket(tokens), count_tiles(rows), count_pieces(columns), ways=ways)
    tiles, row_blocks = size.tiles_per_block(gpu.sms), min(size.tiles // ways, gpu.sms)
    if tiles > 3:
        tiles, row_blocks = 2, _ceil_div(size.tiles, 2)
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
    each = _ceil_div(tokens * top_k, in_use * block) * block
    return _choose(
        gpu, _Size(format, each, count_tiles(rows), count_pieces(columns), in_use, block)
    )


@functools.cache
def _choose(gpu: Gpu, size: _Size) -> Config:
    if not gpu.use_wgmma:
        return _portable_config(gpu, size)
    if 0 < size.block <= 16:
        return _few_tokens_an_expert_config(gpu, size)
    candidates = (*_mma_candidates(gpu, size), *_wgmma_candidates(size))
    fitted = (_with_stages(config, gpu, size) for config in candidates)
    return min(filter(None, fitted), key=lambda config: _microseconds(config, gpu, size))


def _portable_config(gpu: Gpu, size: _Size) -> Config:
    """One block an SM, with as many tiles as leave none idle: they share the tokens they load."""
    tokens = size.block or min(64, 1 << (size.tokens - 1).bit_length())
    tiles = min(4, _ceil_div(size.tiles * size.token_blocks(tokens), gpu.sms))
    tiles, warps = tiles + -tiles % size.ways, 8 if tokens <= 16 else 4
    config = Config("mma_gemm", tokens, tiles, warps, 1, 1, _ceil_div(size.tiles, tiles), 1)
    return _deepest(config, gpu, size)


def _few_tokens_an_expert_config(gpu: Gpu, size: _Size) -> Config:
    """Many small blocks: how many experts are in use is not known, and those even out best."""
    is_wide = size.block <= 8 and size.groups * size.tiles >= 5 * gpu.sms
    tiles = 4 if is_wide else 2
    return _deepest(
        Config("mma_gemm", size.block, tiles, 4, 1, 1, _ceil_div(size.tiles, tiles), 4), gpu, size
    )


def _deepest(config: Config, gpu: Gpu, size: _Size) -> Config:
    fitted = _with_stages(config, gpu, size)
    assert fitted is not None, f"{config} is too large for {gpu}"
    return fitted


def _mma_candidates(gpu: Gpu, size: _Size) -> Iterator[Config]:
    """Eight warps a block, and the tiles dealt evenly over one or two blocks an SM."""
    if size.tokens > 32 or size.block:
        return
    for tokens in {size.tokens, min(size.tokens, 16)}:
        for blocks, resident in ((1, 1), (1, 2), (2, 2)):
            for split in (1, 2, 4) if size.tiles <= 128 else (1, 2):
                slots = gpu.sms * blocks // split // size.token_blocks(tokens)
                row_blocks = min(size.tiles // size.ways, slots)
                tiles, groups = size.tiles_per_block(row_blocks), _ceil_div(tokens, 8)
                registers = (4 * tiles + 8) * groups + 6 * tiles + 30
                if tiles <= 8 and registers <= 256 // resident and 8 * split <= max(8, size.pieces):
                    yield Config("mma_gemm", tokens, tiles, 8, split, 1, row_blocks, resident)


def _wgmma_candidates(size: _Size) -> Iterator[Config]:
    for tokens in [size.block] if size.block else _tokens_per_block(size.tokens):
        # Tiles, slices of K, pieces, blocks an SM. With two, the next kernel can start beside us.
        blocks = [(8, 1, 2 if tokens <= 128 else 1, 1)]
        if tokens <= 192:
            blocks += [(12, 1, 2, 1)]
        if tokens <= 128:
            blocks += [(16, 1, 2 if tokens <= 64 else 1, 1)]
        if tokens <= 64:
            blocks += [(4, 1, 4 if tokens <= 32 else 2, 2), (8, 1, 2, 2)]
        if tokens <= 32:
            blocks += [(4, 2, 2, 2)]
        for tiles, slices, pieces, resident in blocks:
            row_blocks = _ceil_div(size.tiles, tiles)
            for split in _SPLITS:
                has_work = split <= _ceil_div(size.pieces, slices * pieces)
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


def _stages_of_work(config: Config, size: _Size) -> int:
    return _ceil_div(size.pieces, config.k_slices * config.pieces * config.split_k)


def _with_stages(config: Config, gpu: Gpu, size: _Size) -> Config | None:
    """The config with as deep a ring as fits and is of use, or None if that is too shallow."""
    least, most = (3, 16) if config.is_wgmma else (2, 8)
    budget, work = gpu.shared_budget(config.blocks_per_sm), _stages_of_work(config, size)
    config = replace(config, stages=min(most, work, budget // config.stage_bytes(size.format)))
    fits = config.stages >= min(least, work) and config.shared_bytes(size.format) <= budget
    return config if fits else None


def _slowest(*times: float) -> float:
    """A soft maximum: limits that are close to each other also get in each other's way."""
    return float(sum(time**4 for time in times) ** 0.25)


def _microseconds(config: Config, gpu: Gpu, size: _Size) -> float:
    """An estimate for the busiest SM, good for ranking configs and little else."""
    tokens, tiles, split = config.tokens, config.tiles, config.split_k
    blocks = config.row_blocks * split * size.token_blocks(tokens)
    # A cluster cannot straddle two groups of SMs, so larger ones leave some SMs out.
    load = _ceil_div(blocks, gpu.sms if split <= 2 else gpu.sms * 85 // 100)
    waves = _ceil_div(load, config.blocks_per_sm)
    warpgroups = load * tiles / 4

    # For one column of pieces.
    from_l2 = 0.0016 * load * (tokens + 4.5 * tiles)
    if config.is_wgmma:
        latency = waves * (0.096 + 0.00045 * tokens) / config.k_slices
        column = _slowest(0.098 * warpgroups, 0.0011 * tokens * warpgroups, latency, from_l2)
    else:
        column = _slowest((0.062 + 0.0028 * tokens) * warpgroups, from_l2)
    columns = _stages_of_work(config, size) * config.k_slices * config.pieces
    from_memory = size.groups * size.tiles * size.pieces * piece_bytes(size.format) / 3.1e6
    loop = _slowest(columns * column, from_memory)

    start = 1.0 if config.is_wgmma else 0.84
    if config.blocks_per_sm == 1 or blocks > gpu.sms:
        start += 0.62 * waves  # no room to start beside the kernel before
    else:
        loop *= _CROWDING
    parts = (config.k_slices if config.is_wgmma else 1) * (config.k_slices * split > 1)
    finish = load * tokens * tiles * (0.00044 + 0.0016 * parts) + 0.036 * (split - 1)
    return start + loop + finish
