// Decodes tiles into a dense matrix, for the products that torch computes: the weights without
// their rows' multipliers and block FP8's significands, which is exact. One warp takes one piece.
#include "gemm/dequantize.cuh"

using Format = FORMAT;
using Activation = ACTIVATION;

struct Expansion {
  const Piece<Format>* weights;
  uint4* dense;  // [16 * tiles, 8 * pieces]
  int tiles;
  int pieces;
};

extern "C" __global__ void __launch_bounds__(THREADS) expand(const Expansion task) {
  const int lane = lane_index();
  const uint32 index = blockIdx.x * (THREADS / kWarpSize) + warp_index();
  const uint32 tile = index / task.pieces, piece = index % task.pieces;
  if (tile >= task.tiles) return;

  const auto weights = Piece<Format>::Reader(lane / 4, 0).read<Activation>(task.weights + index);
  // Through shared memory, so that a row's 128 bytes leave in one piece.
  __shared__ Piece<Dense> staged[THREADS / kWarpSize];
  Piece<Dense>& own = staged[threadIdx.x / kWarpSize];
#pragma unroll
  for (int step = 0; step < kStepsPerPiece; ++step) {
    uint32 a[4];
    weights.decode(step, a);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      ((uint32*)own.chunk(lane / 4 * 2 + i % 2, 2 * step + i / 2))[lane % 4] = a[i];
    }
  }
  __syncwarp();
#pragma unroll
  for (int i = 0; i < kTileRows * kChunksPerRow; i += kWarpSize) {
    const int row = (i + lane) / kChunksPerRow, chunk = lane % kChunksPerRow;
    const uint64 first = (uint64(tile * kTileRows + row) * task.pieces + piece) * kChunksPerRow;
    task.dense[first + chunk] = *own.chunk(row, chunk);
  }
}
