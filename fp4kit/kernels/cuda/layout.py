"""The order in which the CUDA kernels want a weight's bytes.

A tile is 16 rows, and a piece is 64 columns of a tile. N and K are padded with zeros to whole
pieces. A tile's pieces lie together, and one float32 multiplier a row follows the last tile:

    | tile 0: piece 0, piece 1, ... | tile 1: ... | ... | multipliers |

fp8_layout.py draws a piece of FP8. One of FP4 holds 512 bytes of codes, then its scales. The codes
are the A operand of four tensor-core multiplies of 16 columns, a 32-bit word for each. Lane 4g + t
reads four words in one load:

               columns 2t, 2t+1    columns 2t+8, 2t+9
    row 2g          pair 0               pair 2
    row 2g+1        pair 1               pair 3

A rotation and a mask turn a word's bits into a pair of bf16 values (dequantize.cuh).
A word of scales holds two neighbouring blocks of row 2g, then the same two of row 2g+1.

The multiplier is NVFP4's global scale. For MXFP4 it is the row's largest scale, and the scale
bytes count down from that, because no 16-bit float spans all that E8M0 can say.
"""

import functools

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...formats import (
    BLOCK_FP8,
    FP8,
    MXFP4,
    MXFP8,
    NVFP4,
    Format,
    FP4Tensor,
    get_format,
    numbers,
    row_chunks,
)

TILE_ROWS = 16
PIECE_COLUMNS = 64
_CODE_BYTES = TILE_ROWS * PIECE_COLUMNS // 2
LARGEST_MX_BYTE = 254
# dequantize.cuh's kCorrection, in bf16 and in fp16.
CORRECTIONS = {
    NVFP4: (256.0, 128.0),
    MXFP4: (0.5, 0.5),
    FP8: (1.0, 256.0),
    MXFP8: (2.0**-7, 2.0**-7),
    BLOCK_FP8: (2.0**-7, 2.0**-7),
}

# Codes: tile, g, row of the two, piece, step, column half, t -> tile, piece, g, t, step, pair.
_CODE_ORDER = (0, 3, 1, 6, 4, 5, 2)
# Scales: tile, g, row of the two, piece, word, block of the two -> tile, piece, g, word, byte.
_SCALE_ORDER = (0, 3, 1, 4, 2, 5)


def count_tiles(rows: int) -> int:
    return -(-rows // TILE_ROWS)


def count_pieces(columns: int) -> int:
    return -(-columns // PIECE_COLUMNS)


def piece_bytes(format: Format | None) -> int:
    """None stands for dense 16-bit weights."""
    if format is None:
        return 2 * TILE_ROWS * PIECE_COLUMNS
    if not format.block_size:  # the multiplier is the row's scale
        return TILE_ROWS * format.code_bytes(PIECE_COLUMNS)
    return TILE_ROWS * format.row_bytes(PIECE_COLUMNS)


def multipliers_offset(format: Format | None, rows: int, columns: int) -> int:
    return count_tiles(rows) * count_pieces(columns) * piece_bytes(format)


def split(data: Tensor, format: Format, rows: int, columns: int) -> tuple[Tensor, Tensor]:
    """Views of the pieces, uint8 [tiles, pieces, bytes], and the multipliers, float32 [N]."""
    offset = multipliers_offset(format, rows, columns)
    pieces = data[:offset].view(count_tiles(rows), count_pieces(columns), -1)
    return pieces, data[offset:].view(torch.float32)


def shuffle(weight: FP4Tensor) -> Tensor:
    """The layout's definition. On a GPU, shuffle.cu writes the same bytes in one pass."""
    format, (rows, columns) = get_format(weight.format), weight.shape
    data = weight.codes.new_empty(multipliers_offset(format, rows, columns) + 4 * rows)
    pieces, multipliers = split(data, format, rows, columns)
    for chunk in row_chunks(rows, columns // 2, weight.device):
        part = weight.rows(chunk)
        codes, scales = part.codes, part.scales.view(torch.uint8)
        if part.global_scale is None:
            largest = scales.where(part.live_blocks(), 0).amax(1, keepdim=True)
            multipliers[chunk] = numbers.decode_scales(largest[:, 0])
            scales = scales - largest + LARGEST_MX_BYTE  # wraps around, and so loses nothing
        else:
            multipliers[chunk, None] = part.global_scale
            codes = _flip_under_negative_scales(codes, scales)
        target = pieces[chunk.start // TILE_ROWS : count_tiles(chunk.stop)]
        code_shape, scale_shape = _split_shapes(target)
        words = gather(codes, code_shape, _CODE_ORDER)
        target[..., :_CODE_BYTES] = _move_bits(words, inverse=False)
        target[..., _CODE_BYTES:] = gather(scales, scale_shape, _SCALE_ORDER)
    return data


def unshuffle(data: Tensor, format: Format, rows: int, columns: int) -> FP4Tensor:
    """The very bytes that `shuffle` was given, with the global scale once for each row."""
    pieces, multipliers = split(data, format, rows, columns)
    codes = data.new_empty((rows, columns // 2))
    scales = data.new_empty((rows, columns // format.block_size))
    for chunk in row_chunks(rows, columns // 2, data.device):
        source = pieces[chunk.start // TILE_ROWS : count_tiles(chunk.stop)]
        code_shape, scale_shape = _split_shapes(source)
        words = _move_bits(source[..., :_CODE_BYTES], inverse=True)
        scatter(words, code_shape, _CODE_ORDER, codes[chunk])
        scatter(source[..., _CODE_BYTES:], scale_shape, _SCALE_ORDER, scales[chunk])
        if not format.has_global_scale:
            largest = (multipliers[chunk, None].view(torch.int32) >> 23).to(torch.uint8)
            scales[chunk] += largest - LARGEST_MX_BYTE
        else:
            codes[chunk] = _flip_under_negative_scales(codes[chunk], scales[chunk])
    global_scale = multipliers[:, None].clone() if format.has_global_scale else None
    return FP4Tensor(codes, scales.view(format.scale_dtype), global_scale)


def _flip_under_negative_scales(codes: Tensor, scales: Tensor) -> Tensor:
    """The kernels ignore a scale's sign, so its codes carry it. Doing this twice undoes it."""
    signs = (scales >> 7) * 0x88
    return (codes.unflatten(1, (scales.shape[1], -1)) ^ signs[..., None]).flatten(1)


def _split_shapes(pieces: Tensor) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """How row-major codes and scales split into the axes that the orders above name."""
    tiles, count, size = pieces.shape
    scale_words = (size - _CODE_BYTES) // (2 * TILE_ROWS)
    return (tiles, 8, 2, count, 4, 2, 4), (tiles, 8, 2, count, scale_words, 2)


def gather(matrix: Tensor, shape: tuple[int, ...], order: tuple[int, ...]) -> Tensor:
    """Row-major bytes to [tiles, pieces, bytes]."""
    rows, width = shape[0] * TILE_ROWS, torch.Size(shape[3:]).numel()
    if matrix.shape != (rows, width):
        matrix = pad(matrix, (0, width - matrix.shape[1], 0, rows - matrix.shape[0]))
    return matrix.reshape(shape).permute(order).reshape(shape[0], shape[3], -1)


def scatter(pieces: Tensor, shape: tuple[int, ...], order: tuple[int, ...], out: Tensor) -> None:
    """[tiles, pieces, bytes] to row-major bytes, less the padding."""
    axes = pieces.reshape([shape[axis] for axis in order])
    matrix = axes.movedim(tuple(range(len(order))), order).reshape(shape[0] * TILE_ROWS, -1)
    out.copy_(matrix[: out.shape[0], : out.shape[1]])


def _move_bits(words: Tensor, inverse: bool) -> Tensor:
    """Permute the bits of every four bytes, from a pair in each byte to the kernels' order."""
    table, offsets = _bit_table(words.device, inverse)
    index = words.unflatten(-1, (-1, 4)) + offsets
    moved = table.index_select(0, index.flatten()).view(index.shape)
    return ((moved[..., 0] | moved[..., 1]) | (moved[..., 2] | moved[..., 3])).view(torch.uint8)


def _stored_bit(bit: int) -> int:
    """Where a word's bit goes: its place in a pair of bf16, rotated back as dequantize.cuh will."""
    pair, half, code_bit = bit // 8, bit // 4 % 2, bit % 4
    rotation = -2 if (pair, code_bit) == (3, 2) else (0, 4, -6, 6)[pair]
    return ((6, 7, 8, 15)[code_bit] + 16 * half - rotation) % 32


@functools.cache
def _bit_table(device: torch.device, inverse: bool) -> tuple[Tensor, Tensor]:
    """What each value of a word's four bytes adds to the permuted word; where each byte starts."""
    places = torch.tensor([_stored_bit(bit) for bit in range(32)], device="cpu")
    if inverse:
        places = places.argsort()
    bits = (torch.arange(256, device="cpu")[:, None] >> torch.arange(8, device="cpu")) & 1
    table = (bits << places.view(4, 1, 8)).sum(-1).flatten()
    return table.to(device, torch.int32), torch.arange(0, 1024, 256, device=device).int()
