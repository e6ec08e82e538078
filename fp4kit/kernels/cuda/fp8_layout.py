"""FP8 weights in the tiles and pieces of layout.py.

A piece holds 512 bytes of codes for each 32 of its columns. Lane 4g + t reads four words of each,
two for every multiply of 16 columns:

               columns 2t, 2t+1    columns 2t+8, 2t+9
    row 2g     word 0, pair 0       word 1, pair 0
    row 2g+1   word 0, pair 1       word 1, pair 1

Pair 0 lies where two bf16 values want it. The word's other bits are chosen so that the XOR of two
shifts puts pair 1 there (dequantize.cuh). The scales follow the codes, row by row:

    format      a row's scales in a piece              its multiplier
    fp8         none                                   its scale
    mxfp8       two exponents                          its largest scale
    block-fp8   a float32, in both pieces of a block   the power of two of its largest scale

Exponents count down from the multiplier's, as MXFP4's do. Block FP8 stores only the scales of rows
0, 1, 8 and 9, which stand for their groups (row_groups.py). So a group has one multiplier too.
"""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...formats import BLOCK_FP8, RUN_ROWS, Format, FP8Tensor, numbers, row_chunks, row_groups
from ..limits import float16_binades
from . import layout
from .layout import LARGEST_MX_BYTE, PIECE_COLUMNS, TILE_ROWS

_CODE_BYTES = TILE_ROWS * PIECE_COLUMNS
# tile, g, row of the two, piece, half of it, word, t, column of the two
# -> tile, piece, half, g, t, word, column, row.
_CODE_ORDER = (0, 3, 4, 1, 6, 5, 7, 2)
# tile, g, row of the two, piece, byte -> tile, piece, g, row, byte.
_SCALE_ORDER = (0, 3, 1, 2, 4)
_EXPONENT = 0x7F800000


def shuffle(weight: FP8Tensor) -> tuple[Tensor, bool]:
    """The bytes, and whether they fit float16."""
    format, (rows, columns) = weight.spec, weight.shape
    row_groups.shared_scales(weight)  # refuses rows that differ
    size = layout.multipliers_offset(format, rows, columns) + 4 * rows
    data = weight.codes.new_empty(size, dtype=torch.uint8)
    pieces, multipliers = layout.split(data, format, rows, columns)
    spans = []
    for chunk, target in _chunks(pieces, rows):
        part = weight.rows(chunk)
        words = layout.gather(part.codes.view(torch.uint8), _code_shape(target), _CODE_ORDER)
        target[..., :_CODE_BYTES] = _encode(words.contiguous().view(torch.int32)).view(torch.uint8)
        if not format.block_size:
            multipliers[chunk, None] = part.scales
            continue
        scales, largest, span = _relative_scales(part)
        target[..., _CODE_BYTES:] = _in_pieces(scales, target, format)
        multipliers[chunk, None] = numbers.decode_scales(largest)
        spans.append(span)
    return data, not spans or bool(torch.stack(spans).max() <= float16_binades(format))


def unshuffle(data: Tensor, format: Format, rows: int, columns: int) -> FP8Tensor:
    """The very bytes that `shuffle` was given."""
    pieces, multipliers = layout.split(data, format, rows, columns)
    codes = data.new_empty((rows, columns))
    scales = data.new_empty((rows, format.blocks(columns)), dtype=format.scale_dtype)
    for chunk, source in _chunks(pieces, rows):
        words = _decode(source[..., :_CODE_BYTES].view(torch.int32)).view(torch.uint8)
        layout.scatter(words, _code_shape(source), _CODE_ORDER, codes[chunk])
        if not format.block_size:
            scales[chunk] = multipliers[chunk, None]
            continue
        largest = multipliers[chunk, None].view(torch.int32) >> 23
        stored = _stored_scales(source, format)[: len(largest)]
        if format.has_float_blocks:
            bits = _add_to_exponents(stored.view(torch.int32)[:, ::2], largest)
            scales[chunk] = bits.view(torch.float32)
        else:
            scales[chunk] = stored[:, : scales.shape[1]] + largest.byte() - LARGEST_MX_BYTE
    return FP8Tensor(codes.view(format.code_dtype), scales)


def significands(pieces: Tensor) -> Tensor:
    """What the decoding of block FP8's pieces leaves out, for each of their rows and columns."""
    bits = _stored_scales(pieces, BLOCK_FP8).view(torch.int32) & ~_EXPONENT | 127 << 23
    return bits.view(torch.float32).repeat_interleave(PIECE_COLUMNS, 1)


def _chunks(pieces: Tensor, rows: int) -> Iterator[tuple[slice, Tensor]]:
    for chunk in row_chunks(rows, pieces.shape[1] * PIECE_COLUMNS // 2, pieces.device):
        yield chunk, pieces[chunk.start // TILE_ROWS : layout.count_tiles(chunk.stop)]


def _code_shape(pieces: Tensor) -> tuple[int, ...]:
    """How row-major codes split into the axes that the order above names."""
    return len(pieces), 8, 2, pieces.shape[1], 2, 4, 4, 2


def _in_pieces(scales: Tensor, pieces: Tensor, format: Format) -> Tensor:
    """Row-major bytes of scales, as these pieces store them."""
    tiles, count, size = pieces.shape
    width = (size - _CODE_BYTES) // row_groups.count(format, TILE_ROWS)
    by_row = layout.gather(scales, (tiles, 8, 2, count, width), _SCALE_ORDER)
    step = RUN_ROWS // 2 if format.has_float_blocks else 1
    return by_row.unflatten(2, (8, -1))[:, :, ::step].flatten(2)


def _stored_scales(pieces: Tensor, format: Format) -> Tensor:
    """Their bytes, a row for each of the tiles' rows."""
    groups = row_groups.count(format, TILE_ROWS)
    by_group = pieces[..., _CODE_BYTES:].unflatten(2, (groups, -1)).transpose(1, 2)
    by_group = by_group.reshape(len(pieces) * groups, -1)
    return row_groups.spread(format, by_group, slice(0, len(pieces) * TILE_ROWS))


def _relative_scales(weight: FP8Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The bytes to store, each row's largest exponent, and the widest row's span in binades."""
    live, exponents = weight.live_blocks(), weight.scales
    if weight.spec.has_float_blocks:
        bits = weight.scales.view(torch.int32)
        exponents = (bits >> 23).to(torch.uint8)
        live = _in_any_of_group(live) & (exponents != 0)
    largest = exponents.where(live, 0).amax(1, keepdim=True)
    span = (largest - exponents).where(live, 0).max()
    if not weight.spec.has_float_blocks:
        return exponents - largest + LARGEST_MX_BYTE, largest, span  # wraps, and so loses nothing
    scales = _add_to_exponents(bits, -largest.int()).repeat_interleave(2, 1)
    scales = scales[:, : layout.count_pieces(weight.shape[1])]
    return scales.contiguous().view(torch.uint8), largest, span


def _in_any_of_group(flags: Tensor) -> Tensor:
    runs = pad(flags, (0, 0, 0, -len(flags) % RUN_ROWS)).unflatten(0, (-1, RUN_ROWS // 2, 2))
    return row_groups.spread(BLOCK_FP8, runs.any(1).flatten(0, 1), slice(0, len(flags)))


def _add_to_exponents(bits: Tensor, amounts: Tensor) -> Tensor:
    """Wraps around from 254 to 1, which loses nothing, and leaves a zero scale zero."""
    exponents = (bits & _EXPONENT) >> 23
    moved = (exponents - 1 + amounts) % LARGEST_MX_BYTE + 1
    return bits.where(exponents == 0, bits & ~_EXPONENT | moved << 23)


def _encode(words: Tensor) -> Tensor:
    """From a pair in each word's even bytes and one in its odd ones, to the kernels' bits."""
    first = _place(words)
    missing = _place(words >> 8) ^ _fold(first)
    # Bits 3, 11, 19 and 27 each reach two of the pair's, so they are solved from the top down.
    chain = missing >> 4 & 0x08080808
    chain ^= chain >> 8
    chain ^= chain >> 16
    return first | chain | (missing & 0x00700070) >> 4 | (missing & 0x07000700) << 4


def _decode(words: Tensor) -> Tensor:
    return _pick(words) | _pick(_fold(words)) << 8


def _fold(words: Tensor) -> Tensor:
    return words << 4 ^ (words >> 4 & 0x0FFFFFFF)  # torch's shift repeats the sign


def _place(words: Tensor) -> Tensor:
    """The even bytes, to where two bf16 values want them."""
    return (words & 0x007F007F) << 4 | (words & 0x00800080) << 8


def _pick(pairs: Tensor) -> Tensor:
    return pairs >> 4 & 0x007F007F | pairs >> 8 & 0x00800080
