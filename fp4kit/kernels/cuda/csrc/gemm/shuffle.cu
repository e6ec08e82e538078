// Standard FP4 bytes to the shuffled layout, in one pass: the same bytes as shuffle() in layout.py.
// A block takes one tile. Each warp first surveys one row, then writes every 16th piece.
#include "gemm/dequantize.cuh"

using Format = FORMAT;

constexpr bool kIsMx = Format::kBlocksPerPiece == Mxfp4::kBlocksPerPiece;
constexpr int kBlockBytes = kPieceColumns / 2 / Format::kBlocksPerPiece;
constexpr int kLargestMxByte = 254;

struct Task {
  const uint8* codes;
  const uint8* scales;
  const float* global_scales;  // null for MXFP4
  Piece<Format>* pieces;
  float* multipliers;
  int* findings;  // whether a scale is NaN where it matters; the widest row's span, in binades
  int rows, blocks;
  int global_scale_stride;  // 0 if all rows share one
};

DEVICE bool is_live(const Task& task, uint64 block) {
  uint32 any = 0;
#pragma unroll
  for (int i = 0; i < kBlockBytes / 4; ++i) {
    any |= reinterpret_cast<const uint32*>(task.codes + block * kBlockBytes)[i];
  }
  return any & 0x77777777;
}

// Writes the row's multiplier, and returns its largest scale byte.
DEVICE uint32 survey_row(const Task& task, int row) {
  uint32 largest = 0, smallest = 255;
  for (int i = lane_index(); i < task.blocks; i += kWarpSize) {
    const uint64 block = uint64(row) * task.blocks + i;
    const uint32 scale = task.scales[block] | (kIsMx ? 0 : 0x80);
    if (is_live(task, block)) largest = max(largest, scale), smallest = min(smallest, scale);
  }
  largest = __reduce_max_sync(~0u, largest), smallest = __reduce_min_sync(~0u, smallest);
  if (lane_index() == 0) {
    const float multiplier = kIsMx ? __uint_as_float(largest ? largest << 23 : 1 << 22)
                                   : task.global_scales[row * task.global_scale_stride];
    task.multipliers[row] = multiplier;
    if (largest == 255 || !(fabsf(multiplier) <= 3.4028235e38f)) task.findings[0] = 1;
    if (kIsMx) atomicMax(&task.findings[1], int(largest) - int(smallest));
  }
  return largest;
}

// The inverse of LaneWeights::decode's masks, for the two codes in a byte.
DEVICE uint32 place_pair(uint32 byte, int pair) {
  const uint32 bits =
      (byte & 7) << 6 | (byte & 8) << 12 | (byte & 0x70) << 18 | (byte & 0x80) << 24;
  if (pair == 3) return (bits & 0x80C080C0) >> 6 | (bits & 0x01000100) << 2;
  return pair == 2 ? __funnelshift_l(bits, bits, 6) : bits >> 4 * pair;
}

extern "C" __global__ void __launch_bounds__(kTileRows* kWarpSize) shuffle(const Task task) {
  __shared__ uint32 largest[kTileRows];
  const int warp = warp_index(), lane = lane_index(), first_row = blockIdx.x * kTileRows;
  const uint32 found = first_row + warp < task.rows ? survey_row(task, first_row + warp) : 0;
  if (lane == 0) largest[warp] = found;
  __syncthreads();

  const int pieces = ceil_div(task.blocks, Format::kBlocksPerPiece);
  for (int piece = warp; piece < pieces; piece += kTileRows) {
    Codes shuffled = {};
    Piece<Format>::Scales scales = {};
#pragma unroll
    for (int step = 0; step < kStepsPerPiece; ++step) {
#pragma unroll
      for (int odd = 0; odd < 2; ++odd) {
        const int row = lane / 4 * 2 + odd, part = step * Format::kBlocksPerPiece / kStepsPerPiece;
        const int column_block = piece * Format::kBlocksPerPiece + part;
        if (first_row + row >= task.rows || column_block >= task.blocks) continue;
        const uint64 block = uint64(first_row + row) * task.blocks + column_block;
        const uint8* codes = task.codes + block * kBlockBytes + step * 8 % kBlockBytes + lane % 4;
        const uint32 scale = task.scales[block], flip = !kIsMx && scale >> 7 ? 0x88 : 0;
        shuffled.words[step] |=
            place_pair(codes[0] ^ flip, odd) | place_pair(codes[4] ^ flip, odd + 2);
        const uint32 stored = kIsMx ? uint8(scale - largest[row] + kLargestMxByte) : scale;
        scales.words[part / 2] |= stored << 8 * (2 * odd + part % 2);
      }
    }
    Piece<Format>& target = task.pieces[uint64(blockIdx.x) * pieces + piece];
    target.codes[lane] = shuffled;
    if (lane % 4 == 0) target.scales[lane / 4] = scales;
  }
}
