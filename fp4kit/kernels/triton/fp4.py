"""Inside a Triton kernel: decoding weights, and rounding activations as `formats` does."""

import triton
import triton.language as tl

# MXFP4 weights are decoded with their row's largest scale at 2^12, and MXFP8 ones at 2^7, which
# float16 holds.
MX_HEADROOM = tl.constexpr(12)
MXFP8_HEADROOM = tl.constexpr(7)


@triton.jit
def _as_float(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def _half_of(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.uint16).to(tl.float16, bitcast=True)


@triton.jit
def magnitude_bits(x: tl.tensor) -> tl.tensor:
    """Their maximum keeps a NaN, where that of floats would drop it."""
    return x.to(tl.float32).to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def decode_e4m3(codes: tl.tensor) -> tl.tensor:
    """Bytes to float32. A small float's bits, among float16's, are a smaller copy."""
    codes = codes.to(tl.int32)
    return _half_of((codes & 127) << 7 | (codes & 128) << 8).to(tl.float32) * 256.0


@triton.jit
def decode(
    codes: tl.tensor, scales: tl.tensor, largest: tl.tensor, BITS: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    """[rows, columns] in float32, for a format whose scales are bytes."""
    codes, scales = codes.to(tl.int32), scales.to(tl.int32)
    if BITS == 8:
        values = decode_e4m3(codes)
    else:
        codes = tl.interleave(codes & 15, codes >> 4)
        values = _half_of((codes & 7) << 9 | (codes & 8) << 12).to(tl.float32) * 16384.0
    if BLOCK == 16:
        factors = decode_e4m3(scales)
    else:  # a block of zeros may hold any byte
        HEADROOM: tl.constexpr = MXFP8_HEADROOM if BITS == 8 else MX_HEADROOM
        exponents = tl.minimum(scales - largest[:, None], 0) + (127 + HEADROOM)
        factors = _as_float(tl.maximum(exponents, 0) << 23)
    blocks = tl.reshape(values, (scales.shape[0], scales.shape[1], BLOCK)) * factors[:, :, None]
    return tl.reshape(blocks, values.shape)


@triton.jit
def _round_to(x: tl.tensor, BITS: tl.constexpr, LEAST_NORMAL: tl.constexpr) -> tl.tensor:
    """To BITS of mantissa, ties to even: the sum drops the rest."""
    binade = tl.maximum(_as_float(x.to(tl.int32, bitcast=True) & 0x7F800000), LEAST_NORMAL)
    offset = binade * (1.5 * 2 ** (23 - BITS))
    return (x + offset) - offset


@triton.jit
def round_blocks(x: tl.tensor, multipliers: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """x [tokens, columns] to codes' values [tokens, blocks, BLOCK] and scales [tokens, blocks].

    NVFP4's scales are floats, and MXFP4's bytes. A block with NaN or infinity gets a NaN scale.
    """
    blocks = tl.reshape(x.to(tl.float32), (x.shape[0], x.shape[1] // BLOCK, BLOCK))
    largest = tl.max(magnitude_bits(blocks), 2)
    is_finite = largest < 0x7F800000
    if BLOCK == 16:
        wanted = tl.div_rn(tl.div_rn(_as_float(largest), 6.0), multipliers[:, None])
        scales = _round_to(tl.minimum(wanted, 448.0), 3, 1 / 64)
        divisors = tl.where(scales == 0, 1.0, scales * multipliers[:, None])
        blocks = tl.div_rn(blocks, divisors[:, :, None])
        scales = tl.where(is_finite, scales, float("nan"))
    else:
        exponents = tl.maximum(((largest + (1 << 21)) >> 23) - 2, 0)
        blocks *= _as_float((254 - exponents) << 23)[:, :, None]
        scales = tl.where(is_finite, exponents, 255).to(tl.uint8)
    return _round_to(tl.minimum(tl.maximum(blocks, -6.0), 6.0), 1, 1.0), scales


@triton.jit
def encode(values: tl.tensor) -> tl.tensor:
    """Codes' values [tokens, blocks, BLOCK] to bytes [tokens, columns / 2]."""
    size = tl.abs(values)
    codes = tl.minimum(tl.minimum(2 * size, size + 2), size * 0.5 + 4).to(tl.int32)
    codes |= tl.where(values < 0, 8, 0)
    shape: tl.constexpr = (values.shape[0], values.shape[1] * values.shape[2] // 2, 2)
    even, odd = tl.split(tl.reshape(codes, shape))
    return (even | odd << 4).to(tl.uint8)
