"""How long a product takes with a given config.

benchmarks/fit.py writes the constants, from an H100's timings of FP4: see docs/kernels.md. FP8
weights take about as many instructions to decode, so they differ in their bytes.
"""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from ...formats import Format
from .gpu import Gpu
from .kernel import Config
from .layout import PIECE_COLUMNS, TILE_ROWS, piece_bytes


class Costs(NamedTuple):
    """One kernel's, in microseconds. A unit is one piece of each of four tiles."""

    decode: float  # instruction issue, for a unit
    issue: float  # the same, for each of its tokens
    tensor: float  # the tensor cores, for each token of a unit
    fp8_decode: float  # the same three under W4A8
    fp8_issue: float
    fp8_tensor: float
    piece: float  # a warp's latency, for a piece
    stage: float  # and for a stage
    l2: float  # an SM's read of 1,000 bytes
    multicast: float  # the share of that which is left for x, where two blocks load it once
    overlap: float  # the exponent of the soft maximum of those limits: 1 for their sum
    memory: float  # a factor on the weights' bytes over the bandwidth
    start: float
    later_wave: float  # each wave of blocks after the first
    wave: float  # the first, for blocks that cannot start beside the kernel before
    doubled: float  # the same, where they take the room that would have allowed it
    balance: float  # how much the busiest SM's blocks count, against the mean SM's
    crowding: float  # the share lost for each microsecond, where two blocks fit an SM
    packing: float  # the further share lost there by clusters of more than two
    store: float  # a tile's results, for a token
    add: float  # the same, for each time that they pass through shared memory
    cluster: float  # each further block of one
    pair: float  # the handshake of multicast
    job: float  # of Stream-K
    finish: float  # its second launch
    gather: float  # its wait for each part of a job
    leave: float  # the trip of its sums through L2, for a tile and a token
    uneven: float  # the share lost where its blocks read a weight at different times
    rounding: float  # W4A8's launch


COSTS_FILE = Path(__file__).with_name("costs.json")
COSTS = {kernel: Costs(**each) for kernel, each in json.loads(COSTS_FILE.read_bytes()).items()}


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


@dataclass(frozen=True)
class Size:
    format: Format | None
    tokens: int
    tiles: int
    pieces: int
    groups: int = 1  # experts in use, each with as many tokens
    block: int = 0  # tokens a block, where the routing has fixed that
    ways: int = 1  # weights of which a block takes equally many tiles
    rounded: bool = False  # whether W4A4's rounding kernel runs before each product
    may_round: bool = False  # to FP8, where that is faster
    in_step: bool = False  # a decode step, where it has more to do and follows other kernels

    @property
    def weight_bytes(self) -> int:
        return self.groups * self.tiles * self.pieces * piece_bytes(self.format)

    def tiles_per_block(self, row_blocks: int) -> int:
        return self.ways * ceil_div(self.tiles, self.ways * row_blocks)

    def token_blocks(self, per_block: int) -> int:
        return self.groups * ceil_div(self.tokens, per_block)

    def jobs(self, config: Config) -> int:
        return ceil_div(config.row_blocks, config.multicast) * self.token_blocks(config.tokens)

    def blocks(self, config: Config) -> int:
        return config.multicast * (config.stream_k or config.split_k * self.jobs(config))

    def stages_of_work(self, config: Config) -> int:
        """Of the busiest block."""
        stages = ceil_div(self.pieces, config.stage_pieces * config.split_k)
        if not config.stream_k:
            return stages
        whole, shared, sharers = config.share_out(self.jobs(config), stages)
        return ceil_div(whole, config.stream_k) * stages + ceil_div(shared * stages, sharers or 1)


def kind_of(config: Config, size: Size) -> str:
    """The name of its constants."""
    in_step = f"{config.kernel} in a step"
    return in_step if size.in_step and in_step in COSTS else config.kernel


def microseconds(config: Config, gpu: Gpu, size: Size, costs: Costs | None = None) -> float:
    """An estimate for the busiest SM, good for ranking configs and little else."""
    costs, blocks = costs or COSTS[kind_of(config, size)], size.blocks(config)
    # A cluster cannot straddle two groups of SMs, so larger ones leave some SMs out.
    sms = gpu.sms if config.cluster_blocks <= 2 else gpu.sms * 89 // 100
    load = ceil_div(blocks, sms)
    is_exclusive = size.in_step and blocks <= gpu.sms  # see Gpu.exclusive_shared_bytes
    waves = load if is_exclusive else ceil_div(load, config.blocks_per_sm)
    busy = load if waves > 1 else load**costs.balance * max(1, blocks / sms) ** (1 - costs.balance)
    columns = size.stages_of_work(config) * config.stage_pieces
    reading = costs.memory * size.weight_bytes / gpu.bandwidth

    def run(busy: float, waves: int, share: float) -> float:
        return _slowest(columns * _column(config, gpu, size, costs, busy, waves), reading * share)

    if size.in_step and waves > 1:  # with no Stream-K, a thin last wave cannot keep the memory busy
        full = (waves - 1) * (1 if is_exclusive else config.blocks_per_sm)
        share = full * sms / blocks
        loop = run(full, waves - 1, share) + run(load - full, 1, 1 - share)
    else:
        loop = run(busy, waves, 1)
    if _is_uneven(config, size) and size.token_blocks(config.tokens) > 1:
        loop *= 1 + costs.uneven
    start = costs.start + costs.pair * (config.multicast > 1)
    if config.blocks_per_sm == 1 or blocks > gpu.sms or waves > 1:  # no room beside the last kernel
        start += (costs.wave if config.blocks_per_sm == 1 else costs.doubled) + 0.5 * size.rounded
        start += costs.later_wave * (waves - 1)
    else:
        # Where two blocks fit an SM, the scheduler now and then pairs two of one kernel and leaves
        # another SM idle. The longer the kernel, the likelier that is.
        loop *= 1 + costs.crowding * loop + costs.packing * (config.cluster_blocks > 2)
        # Half an SM holds too few of FP8's larger stages.
        if size.format and size.format.code_bits == 8 and size.tokens > 32:
            loop *= 1.2
    if config.fp8_input:
        x_bytes = size.groups * size.tokens * size.pieces * PIECE_COLUMNS
        start += costs.rounding + 3 * x_bytes / gpu.bandwidth
    return start + loop + _ends(config, gpu, size, costs, load)


def dense_microseconds(gpu: Gpu, size: Size) -> float:
    """For cuBLAS, between the kernels that expand the weights and that scale its sums."""
    units = size.tiles * size.pieces / 4 / gpu.sms
    multiplies = units * size.tokens * COSTS["tiled_gemm"].tensor * gpu.mma_slowdown
    expanded, results = size.tiles * size.pieces * piece_bytes(None), size.tiles * TILE_ROWS
    traffic = size.weight_bytes + expanded + 8 * size.tokens * results
    return 8 + multiplies / gpu.dense_speedup + traffic / gpu.bandwidth


def _is_uneven(config: Config, size: Size) -> bool:
    """Whether Stream-K's shares start at other places in each job."""
    return config.shares_jobs and config.stream_k % size.jobs(config) > 0


def _column(config: Config, gpu: Gpu, size: Size, costs: Costs, load: float, waves: int) -> float:
    """One piece of each of the tiles of the `load` blocks on an SM."""
    tokens, units = config.tokens, load * config.tiles / 4
    decode, issue, tensor = costs[3:6] if config.fp8_input else costs[:3]
    if config.kernel == "tiled_gemm":  # without slices, two warps decode each tile
        decode *= 2 / config.k_slices
    latency = waves * (costs.piece + costs.stage / config.pieces) / config.k_slices
    if config.is_wgmma and size.format and size.format.has_float_blocks:
        # Not fitted: a change of units is counted as its instructions, and one drained batch.
        changes = 0.5 if config.pieces > 1 else 1
        decode += changes * (0.01 + 0.0003 * tokens)
        latency += changes * waves * (0.02 + 0.0005 * tokens) / config.k_slices
    x_bytes = tokens * config.token_bytes * (costs.multicast if config.multicast > 1 else 1)
    from_l2 = x_bytes + config.tiles * piece_bytes(size.format)
    return _slowest(
        units * (decode + issue * tokens),
        units * tensor * tokens * gpu.mma_slowdown,
        latency,
        costs.l2 * load * from_l2 / 1000,
        exponent=costs.overlap,
    )


def _ends(config: Config, gpu: Gpu, size: Size, costs: Costs, load: int) -> float:
    """From the sums to the results."""
    results, slices = config.tokens * config.tiles, config.k_slices * config.split_k
    passes = (1 if config.kernel == "mma_gemm" else config.k_slices) * (slices > 1)
    each = load * results * (costs.store / config.split_k + costs.add * passes)
    if not config.stream_k:
        return each + costs.cluster * (config.split_k - 1)
    stages = ceil_div(size.pieces, config.stage_pieces)
    whole, shared, sharers = config.share_out(size.jobs(config), stages)
    time = ceil_div(whole, config.stream_k) * (each + costs.job)
    if shared:
        parts = config.multicast * (sharers + (shared if sharers % shared else 0))
        time += costs.finish + costs.gather * sharers / shared
        time += each + costs.leave * results * parts / gpu.sms
    return time


def _slowest(*times: float, exponent: float = 5) -> float:
    """A soft maximum: limits that are close to each other also get in each other's way."""
    return float(sum(time**exponent for time in times) ** (1 / exponent))
