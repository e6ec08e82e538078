// Decodes tiles into a dense matrix, for the products that torch computes: the weights without
// their rows' multipliers and block FP8's significands, which is exact. One warp takes one piece.
#include "gemm/dequantize.cuh"

using Format = FORMAT;
using Activation = ACTIVATION;

struct Expansion {
  const Piece<Format>* weights;
  uint32* pairs;  // [16 * tiles, 32 * pieces]
  int tiles;
  int pieces;
};

extern "C" __global__ void __launch_bounds__(THREADS) expand(const Expansion task) {
  const int lane = lane_index();
  const uint32 index = blockIdx.x * (THREADS / kWarpSize) + warp_index();
  const uint32 tile = index / task.pieces, piece = index % task.pieces;
  if (tile >= task.tiles) return;

  const auto weights = Piece<Format>::Reader(lane / 4, 0).read<Activation>(task.weights + index);
  const uint64 row_stride = task.pieces * (kPieceColumns / 2);
  uint32* corner = task.pairs + (tile * kTileRows + lane / 4 * 2) * row_stride +
                   piece * (kPieceColumns / 2) + lane % 4;
#pragma unroll
  for (int step = 0; step < kStepsPerPiece; ++step) {
    uint32 a[4];
    weights.decode(step, a);
#pragma unroll
    for (int i = 0; i < 4; ++i) corner[i % 2 * row_stride + step * 8 + i / 2 * 4] = a[i];
  }
}
