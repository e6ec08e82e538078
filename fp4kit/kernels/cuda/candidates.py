"""The configs that are worth an estimate for a product, each with its ring and its pace."""

from collections.abc import Iterator
from dataclasses import replace

from ...formats import FEWEST_FP8_TOKENS, Format
from .estimate import Size, ceil_div
from .gpu import Gpu
from .kernel import MOST_STAGES, Config
from .layout import piece_bytes

TOKEN_BUCKETS = (4, 8, 16, 32, 48, 64, 80, 96, 112, 128, 160, 192, 224, 256)
_SPLITS = (1, 2, 3, 4, 8)
KB = 1000


def candidates(gpu: Gpu, size: Size) -> list[Config]:
    blocks = list(_mma_candidates(gpu, size))
    may_round = size.may_round and gpu.has_fp8 and size.tokens >= FEWEST_FP8_TOKENS
    # In a step, a ring starts too slowly for a short product of few tokens.
    is_short = size.in_step and size.tokens <= 8 and size.weight_bytes < 40 * KB * gpu.sms
    for fp8 in () if is_short and blocks else (False, True)[: 1 + may_round]:
        for config in (_wgmma_candidates if gpu.use_wgmma else _tiled_candidates)(size, fp8):
            for each in (config, *_with_multicast(config, size)):
                blocks += [each, *_with_stream_k(each, gpu, size)]
    fitted = (with_stages(config, gpu, size) for config in blocks)
    return [_paced(config, gpu, size) for config in dict.fromkeys(fitted) if config]


def _mma_candidates(gpu: Gpu, size: Size) -> Iterator[Config]:
    """Eight warps a block, and the tiles dealt evenly over one or two blocks an SM."""
    if not gpu.use_wgmma and (size.block or size.tokens) <= 64:
        yield from _plain_mma_candidates(gpu, size)
    if size.tokens > (32 if gpu.use_wgmma else 128) or size.block:
        return
    for tokens in {min(size.tokens, 32), min(size.tokens, 16)}:
        for blocks, resident in ((1, 1), (1, 2), (2, 2), (2, 1))[: 4 - gpu.use_wgmma]:
            for split in (1, 2, 4) if size.tiles <= 128 else range(1, resident + 1):
                if split > 1 and not gpu.use_wgmma:
                    continue
                slots = gpu.sms * blocks // split // size.token_blocks(tokens)
                row_blocks = min(size.tiles // size.ways, max(slots, 1))
                tiles, groups = size.tiles_per_block(row_blocks), ceil_div(tokens, 8)
                registers = (4 * tiles + 8) * groups + _tile_registers(size.format) * tiles + 26
                if tiles <= 8 and registers <= 256 // resident and 8 * split <= max(8, size.pieces):
                    yield Config("mma_gemm", tokens, tiles, 8, split, 1, row_blocks, resident)


def _plain_mma_candidates(gpu: Gpu, size: Size) -> Iterator[Config]:
    """For any size: as many tiles a block as leave no SM idle. They share the tokens they load."""
    tokens = size.block or min(32, size.tokens)
    tiles = min(4, ceil_div(size.tiles * size.token_blocks(tokens), gpu.sms))
    tiles += -tiles % size.ways
    if tokens <= 32:
        for warps in (8, 4):  # eight rings may not fit a card with 99 KB
            yield Config("mma_gemm", tokens, tiles, warps, 1, 1, ceil_div(size.tiles, tiles), 1)


def _tile_registers(format: Format | None) -> int:
    """What a lane holds of each tile's piece: its codes and scales, and the units of its sums."""
    if format is None or format.code_bits == 4:
        return 8
    return 14 if format.has_float_blocks else 11 if format.block_size else 10


def _tiled_candidates(size: Size, fp8: bool) -> Iterator[Config]:
    counts = (16, 32, 48, 64, 96, 128)
    most = next((each for each in counts if each >= (size.block or size.tokens)), counts[-1])
    for tokens in [most] if size.block else (each for each in counts if most / 4 <= each <= most):
        # Tiles, blocks an SM, slices of K, pieces.
        slices, lengths = (2, (1, 2, 4)) if tokens <= 64 else (1, (1, 2))
        shapes = ((4, 1), (4, 2), (8, 1), (8, 2), (12, 1), (16, 1))
        blocks = [(*shape, slices, pieces) for shape in shapes for pieces in lengths]
        if tokens > 64:  # slices halve the decoding, where two small blocks have the registers
            blocks += [(4, 2, 2, 1 + fp8)]
        for tiles, resident, slices, pieces in blocks:
            if pieces > fp8:
                sizes = (tokens, tiles, slices, 1, 1, ceil_div(size.tiles, tiles), resident, pieces)
                yield Config("tiled_gemm", *sizes, fp8_input=fp8)


def _wgmma_candidates(size: Size, fp8: bool) -> Iterator[Config]:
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
        if tokens <= (16 if size.in_step else 32):
            blocks += [(4, 2, 2, 2)]
        if 32 <= tokens <= 64 and not (size.in_step or size.block):
            blocks += [(8, 2, 2, 1)]
        if size.in_step and size.pieces <= 128:  # there blocks of four tiles pay only over a long K
            blocks = [block for block in blocks if block[0] > 4]
        for tiles, slices, pieces, resident in blocks:
            row_blocks, pieces = ceil_div(size.tiles, tiles), max(pieces, 1 + fp8)
            if tiles // size.ways * slices * pieces * piece_bytes(size.format) % 128:
                continue  # TMA could not write each way's part of a stage
            for split in _SPLITS:
                has_work = split <= ceil_div(size.pieces, slices * pieces)
                if has_work and (split <= 4 or size.tokens <= 64):
                    sizes = (tokens, tiles, slices, split, 1, row_blocks, resident, pieces)
                    yield Config("wgmma_gemm", *sizes, fp8_input=fp8)


def _with_multicast(config: Config, size: Size) -> Iterator[Config]:
    """For blocks of many tokens, in clusters of four at most."""
    if size.block or size.in_step or not config.is_wgmma:
        return
    if config.tokens >= 32 and config.split_k <= 2:
        yield replace(config, multicast=2)


def _with_stream_k(config: Config, gpu: Gpu, size: Size) -> Iterator[Config]:
    """Every SM at work, or K cut evenly, which leaves fewer sums. Wide blocks may only persist."""
    if (
        size.block
        or size.in_step
        or config.split_k > 1
        or (config.is_wgmma and config.k_slices > 1)
    ):
        return
    jobs, slots = size.jobs(config), gpu.sms * config.blocks_per_sm // config.multicast
    if jobs > slots and config.is_wgmma:
        yield replace(config, stream_k=slots)
    for blocks in sorted({slots, slots // jobs * jobs} - {0}):
        streamed = replace(config, stream_k=blocks, shares_jobs=True)
        _, shared, sharers = streamed.share_out(jobs, ceil_div(size.pieces, config.stage_pieces))
        if shared:
            yield streamed if jobs > blocks else replace(streamed, stream_k=sharers)


def _tokens_per_block(tokens: int) -> list[int]:
    if tokens <= 16:
        return [max(8, tokens)]
    if tokens > 256:
        return [64, 128, 192, 256]
    least = max(tokens // 4, 16 if tokens <= 64 else 32)
    return [size for size in TOKEN_BUCKETS if size >= least and tokens % size == 0]


def with_stages(config: Config, gpu: Gpu, size: Size) -> Config | None:
    """The config with as deep a ring as fits and is of use, or None if that is too shallow."""
    least, most = {"wgmma_gemm": (3, MOST_STAGES), "mma_gemm": (2, 8)}.get(config.kernel, (2, 6))
    budget, work = gpu.shared_budget(config.blocks_per_sm), size.stages_of_work(config)
    if config.tokens > 128 or config.multicast > 1:
        budget -= 1024  # the tokens' factors and the barriers may outgrow their kibibyte
    if config.stream_k or config.kernel == "tiled_gemm":
        work = MOST_STAGES  # the ring serves any number of jobs, or is compiled in
    config = replace(config, stages=min(most, work, budget // config.stage_bytes(size.format)))
    fits = config.stages >= min(least, work) and config.shared_bytes(size.format) <= budget
    return config if fits else None


def _paced(config: Config, gpu: Gpu, size: Size) -> Config:
    """How eagerly a block requests its stages, and when it lets the next kernel do so.

    Requests are served in turn, so a deep queue of them delays what a block needs to get going.
    The amounts are those that measured best.
    """
    work, stage_bytes = size.stages_of_work(config), config.stage_bytes(size.format)
    weight_bytes = config.tiles * config.stage_pieces * piece_bytes(size.format)
    bytes_per_sm, next_fits = size.weight_bytes / gpu.sms, config.blocks_per_sm > 1
    if config.is_wgmma:
        lead = max(4, work // 8) if next_fits and not size.rounded else 0
        if config.tiles >= 12 and config.tokens >= 64:  # bound by arithmetic
            in_flight = 56 * KB / stage_bytes
        elif work > 48 or bytes_per_sm > 450 * KB:  # so long that its start matters little
            in_flight = 56 * KB / weight_bytes
        else:
            in_flight = 84 * KB / stage_bytes
        if next_fits and size.blocks(config) > gpu.sms:  # two blocks share the SM's queue
            in_flight = min(in_flight, 3)
        if size.in_step and size.tokens == 16 and work < 32:  # or x queues behind weights
            in_flight, lead = in_flight - 1, 2 * lead if work <= 8 else lead
        config = replace(config, in_flight=max(2, round(in_flight)), lead=lead)
        return replace(config, prefetched=_prefetched(config, gpu, size))
    if size.rounded or config.kernel == "tiled_gemm":  # the rounding leaves the memory idle
        return config
    if bytes_per_sm < 80 * KB:  # the whole ring would still be loading when its input is ready
        return replace(config, in_flight=ceil_div(config.stages, 2))
    if next_fits and size.blocks(config) <= gpu.sms:
        in_flight = max(3, round(70 * KB / weight_bytes))
        return replace(config, in_flight=in_flight, lead=max(2 + 2 * size.in_step, work // 7))
    return config


def _prefetched(config: Config, gpu: Gpu, size: Size) -> int:
    """It pays where memory is the limit. More of it would keep the ring's first stage waiting."""
    if size.block or size.tokens > (8 if size.in_step else 32):
        return 0
    blocks = min(size.blocks(config), gpu.sms * config.blocks_per_sm)
    total = min((48 if size.tokens <= 16 else 32) * KB * gpu.sms, size.weight_bytes / 4)
    return round(total / (blocks * config.tiles * piece_bytes(size.format)))
