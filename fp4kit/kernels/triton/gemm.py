"""The Triton kernels. As in the CUDA ones, weights are the left operand, and tokens the right.

A program takes ROWS rows by TOKENS tokens, over its share of K. If K is split, `add_up` sums the
shares in a fixed order. Arguments that are None are compiled away.
"""

import triton
import triton.language as tl

from . import fp4


@triton.jit
def _multiply(
    sums: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    largest: tl.tensor,
    x: tl.tensor,
    token_scales: tl.tensor,
    BITS: tl.constexpr,
    BLOCK: tl.constexpr,
    ROUNDED: tl.constexpr,
    DOT_SCALED: tl.constexpr,
) -> tl.tensor:
    if ROUNDED:
        values, x_scales = fp4.round_blocks(x, token_scales, BLOCK)
    if DOT_SCALED:
        # A weight may have a NaN scale over a block of zeros.
        if BLOCK == 16:
            scales = tl.where(scales & 127 == 127, 0, scales).to(tl.uint8)
            left, right = scales.to(tl.float8e4nv, bitcast=True), x_scales.to(tl.float8e4nv)
        else:
            left, right = tl.minimum(scales, 254).to(tl.uint8), x_scales
        sums = tl.dot_scaled(codes, left, "e2m1", tl.trans(fp4.encode(values)), right, "e2m1", sums)
    elif BLOCK == 128:  # a float32 scale times a code does not fit 16 bits
        tl.static_assert(x.shape[1] == BLOCK)
        sums += tl.dot(fp4.decode_e4m3(codes).to(x.dtype), tl.trans(x)) * scales
    else:
        if ROUNDED:
            x = tl.reshape(values * x_scales[:, :, None], x.shape).to(x.dtype)
        sums = tl.dot(
            fp4.decode(codes, scales, largest, BITS, BLOCK).to(x.dtype), tl.trans(x), sums
        )
    return sums


@triton.jit(do_not_specialize=["tokens"])
def gemm(
    x: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    multipliers: tl.tensor,
    token_scales: tl.tensor,
    bias: tl.tensor,
    table: tl.tensor,
    y: tl.tensor,
    tokens: int,
    rows: int,
    columns: int,
    BITS: tl.constexpr,
    BLOCK: tl.constexpr,
    ROUNDED: tl.constexpr,
    DOT_SCALED: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """y [shares of K, tokens, rows]. With a routing `table`, `rows` are those of one expert.

    A BLOCK of 0 is a whole row, and has no `scales`.
    """
    first_token, end_token, rows_before = tl.program_id(0) * TOKENS, tokens, 0
    if table is not None:
        assignment = table + 4 * tl.program_id(0)
        rows_before, first_token = tl.load(assignment) * rows, tl.load(assignment + 1)
        end_token = first_token + tl.load(assignment + 2)
        if end_token == first_token:
            return
    token = first_token + tl.arange(0, TOKENS)
    row = tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    has_token, has_row = token < end_token, row < rows
    # Rows and tokens past the end repeat the last, and are not stored.
    stored = (rows_before + tl.minimum(row, rows - 1)).to(tl.int64)
    source = tl.minimum(token, end_token - 1).to(tl.int64)

    # layout.py draws these.
    steps = tl.cdiv(columns, COLUMNS)
    tile, row_in_tile = (stored // 16 * steps)[:, None], (stored % 16)[:, None]
    byte = tl.arange(0, COLUMNS * BITS // 8)[None, :]
    CODE_STEP: tl.constexpr = 16 * COLUMNS * BITS // 8
    codes += tile * CODE_STEP + (byte // 16 * 16 + row_in_tile) * 16 + byte % 16
    if BLOCK == 128:  # rows share their scales, in four groups a tile
        row_in_tile = row_in_tile // 8 * 2 + row_in_tile % 2
    if BLOCK > 0:
        GROUPS: tl.constexpr = 4 if BLOCK == 128 else 16
        block = tl.arange(0, COLUMNS // BLOCK)[None, :]
        SCALE_STEP: tl.constexpr = GROUPS * COLUMNS // BLOCK
        RUN: tl.constexpr = 128 // BLOCK
        scales += tile * SCALE_STEP + (block // RUN * GROUPS + row_in_tile) * RUN + block % RUN
    column = tl.arange(0, COLUMNS)[None, :]
    x += source[:, None] * columns + column

    row_factors = tl.load(multipliers + stored)
    largest = row_factors.to(tl.int32, bitcast=True) >> 23
    token_factors = tl.full((TOKENS,), 1.0, tl.float32)
    if token_scales is not None:
        token_factors = tl.load(token_scales + source)
    sums = tl.zeros((ROWS, TOKENS), tl.float32)
    share, shares = tl.program_id(2), tl.num_programs(2)
    for step in range(share * steps // shares, (share + 1) * steps // shares):
        inputs = tl.load(x + step * COLUMNS, column < columns - step * COLUMNS, other=0.0)
        weights = tl.load(codes + step * CODE_STEP)
        if BLOCK == 0:
            sums = tl.dot(fp4.decode_e4m3(weights).to(inputs.dtype), tl.trans(inputs), sums)
        else:
            weight_scales = tl.load(scales + step * SCALE_STEP)
            sums = _multiply(
                sums,
                weights,
                weight_scales,
                largest,
                inputs,
                token_factors,
                BITS,
                BLOCK,
                ROUNDED,
                DOT_SCALED,
            )

    if BLOCK == 16:
        sums = sums * token_factors[None, :] * row_factors[:, None]
    elif BLOCK == 0:
        sums = sums * row_factors[:, None]
    elif BLOCK == 32 and not DOT_SCALED:
        HEADROOM: tl.constexpr = fp4.MXFP8_HEADROOM if BITS == 8 else fp4.MX_HEADROOM
        sums = sums * 0.5**HEADROOM * row_factors[:, None]
    if bias is not None:
        sums += tl.load(bias + stored).to(tl.float32)[:, None]
    y += (share.to(tl.int64) * tokens + token)[None, :] * rows + row[:, None]
    tl.store(y, sums.to(y.dtype.element_ty), has_row[:, None] & has_token[None, :])


@triton.jit(do_not_specialize=["shares"])
def add_up(
    partials: tl.tensor,
    bias: tl.tensor,
    y: tl.tensor,
    shares: int,
    size: int,
    rows: int,
    SIZE: tl.constexpr,
) -> None:
    index = tl.program_id(0) * SIZE + tl.arange(0, SIZE)
    sums = tl.zeros((SIZE,), tl.float32)
    for share in range(shares):
        sums += tl.load(partials + share * size + index, index < size)
    if bias is not None:
        sums += tl.load(bias + index % rows).to(tl.float32)
    tl.store(y + index, sums.to(y.dtype.element_ty), index < size)


@triton.jit
def own_global_scales(x: tl.tensor, scales: tl.tensor, columns: int, SIZE: tl.constexpr) -> None:
    """NVFP4's, for each token: its largest value falls on the largest code and scale."""
    token, column = tl.program_id(0).to(tl.int64), tl.arange(0, SIZE)
    largest = tl.zeros((SIZE,), tl.int32)
    for start in range(0, columns, SIZE):
        values = tl.load(x + token * columns + start + column, start + column < columns, other=0.0)
        largest = tl.maximum(largest, fp4.magnitude_bits(values))
    scale = tl.div_rn(tl.max(largest, 0).to(tl.float32, bitcast=True), 6.0 * 448.0)
    bits = tl.maximum(fp4.magnitude_bits(scale), 1 << 23)  # at least the least normal float
    tl.store(scales + token, bits.to(tl.float32, bitcast=True))
