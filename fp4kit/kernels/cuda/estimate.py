"""How long a product takes on Hopper with a given config.

The constants were fitted to the FP4 timings that benchmarks/configs.py takes; see docs/kernels.md.
FP8 takes about as many instructions to decode, so it differs in its bytes.
"""

from dataclasses import dataclass

from ...formats import Format
from .gpu import Gpu
from .kernel import Config
from .layout import piece_bytes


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

    @property
    def weight_bytes(self) -> int:
        return self.groups * self.tiles * self.pieces * piece_bytes(self.format)

    def tiles_per_block(self, row_blocks: int) -> int:
        return self.ways * ceil_div(self.tiles, self.ways * row_blocks)

    def token_blocks(self, per_block: int) -> int:
        return self.groups * ceil_div(self.tokens, per_block)

    def blocks(self, config: Config) -> int:
        return config.row_blocks * config.split_k * self.token_blocks(config.tokens)

    def stages_of_work(self, config: Config) -> int:
        return ceil_div(self.pieces, config.k_slices * config.pieces * config.split_k)


def microseconds(config: Config, gpu: Gpu, size: Size) -> float:
    """An estimate for the busiest SM, good for ranking configs and little else."""
    tokens, tiles, split, blocks = config.tokens, config.tiles, config.split_k, size.blocks(config)
    # A cluster cannot straddle two groups of SMs, so larger ones leave some SMs out.
    load = ceil_div(blocks, gpu.sms if split <= 2 else gpu.sms * 89 // 100)
    waves = ceil_div(load, config.blocks_per_sm)
    warpgroups = load * tiles / 4

    # For one column of pieces.
    code_bits = size.format.code_bits if size.format else 16
    from_l2 = 0.002 * load * (tokens + 4.5 * tiles * (code_bits // 4))
    if config.is_wgmma:
        issue, tensor_cores = (0.048 + 0.00073 * tokens) * warpgroups, 0.00099 * tokens * warpgroups
        latency = waves * (0.062 + 0.044 / config.pieces) / config.k_slices
        if size.format and size.format.has_float_blocks:
            # Not fitted: a change of units is counted as its instructions, and one drained batch.
            changes = 0.5 if config.pieces > 1 else 1
            issue += changes * (0.01 + 0.0003 * tokens) * warpgroups
            latency += changes * waves * (0.02 + 0.0005 * tokens) / config.k_slices
        column = _slowest(issue, tensor_cores, latency, from_l2)
    else:
        column = _slowest((0.04 + 0.0028 * tokens) * warpgroups + 0.008 * load, from_l2)
    columns = size.stages_of_work(config) * config.k_slices * config.pieces
    loop = _slowest(columns * column, size.weight_bytes / 3.1e6)

    start = 1.5 if config.is_wgmma else 1.3
    if config.blocks_per_sm == 1 or blocks > gpu.sms:
        start += 0.83 * waves + 0.5 * size.rounded  # no room to start beside the kernel before
    else:
        # Where two blocks fit an SM, the scheduler now and then pairs two of one kernel and leaves
        # another SM idle. The longer the kernel, the likelier that is.
        loop *= 1 + 0.004 * loop
        if code_bits == 8 and size.tokens > 32:  # half an SM holds too few of these larger stages
            loop *= 1.2
    parts = (config.k_slices if config.is_wgmma else 1) * (config.k_slices * split > 1)
    finish = load * tokens * tiles * (0.00026 + 0.00088 * parts) + 0.16 * (split - 1)
    return start + loop + finish


def _slowest(*times: float) -> float:
    """A soft maximum: limits that are close to each other also get in each other's way."""
    return float(sum(time**5 for time in times) ** 0.2)
