// What a GEMM is asked to compute.
//
// y [M, N] = x [M, K] * weights [N, K]^T * multipliers [N] + bias [N]
//
// PARTS:    that many weights multiply the same x, and their results lie side by side in y.
// GATED:    each output joins a gate row and an up row. They alternate in a single weight, or are
//           the same row of two parts.
// GROUPED:  the weights are those of several experts, one under the other. The tokens are sorted
//           by expert, and a table tells each token block which are its own.
// NORMED:   x is the residual stream, weighted but not yet normalized: see residual.cuh.
// SCALED:   each token has a multiplier too, because x was rounded. y is an OUTPUT whatever x is.
// FP8_INPUT: x is E4M3 from round_to_fp8.cu (W4A8). The weights decode to fp16, then to FP8.
// ROTATION: each block of that many features of x is rotated first. mma_gemm.cu alone does that.
// RESIDUAL: y is not stored, but added to that stream.
// ADAPTED:  parts have LoRAs. x has been through their first matrices, and the epilogue applies
//           the second.
#pragma once

#include "common/gate.cuh"
#include "common/residual.cuh"
#include "common/vector.cuh"
#include "gemm/dequantize.cuh"
#include "moe/routing.cuh"

using Format = FORMAT;
using Activation = ACTIVATION;
using Output = OUTPUT;

constexpr int kTokenGroups = ceil_div(TOKENS, 8);  // a multiply takes tokens eight at a time

// With a gate and an up part, a block loads as many tiles of the one as of the other.
constexpr bool kPaired = GATED && PARTS == 2;
constexpr int kWays = kPaired ? 2 : 1;
constexpr int kTilesPerWay = TILES / kWays;
static_assert(TILES % kWays == 0);

// x is read in rows of 128 bytes, and one multiply takes 32 bytes of a row.
constexpr int kMultipliesPerRow = 4;
constexpr int kPiecesPerRow = FP8_INPUT ? 2 : 1;
constexpr int kMultipliesPerPiece = kMultipliesPerRow / kPiecesPerRow;

DEVICE void decode_operand(const LaneWeights<Format, Activation>& weights, int multiply,
                           uint32 (&a)[4]) {
#if FP8_INPUT
  decode_to_fp8(weights, multiply, a);
#else
  weights.decode(multiply, a);
#endif
}

struct Adapter {
  Vector up;  // [N, rank]
  int rank, first_rank;
};

struct Problem {
  const uint16* x;  // K is padded to whole rows of 128 bytes
  uint16* y;
  const Assignment* table;
  struct Part {
    const Piece<Format>* weights;
    const float* multipliers;
    const uint16* bias;  // may be null
    Adapter adapter;
  } parts[PARTS];
  const float* token_data;  // squares if NORMED, multipliers if SCALED
  const float* rotation;
  const float* reduced;  // [M, ranks]
  Residual residual;
  struct Share {
    int rows, first_column;  // the part's, in y
    int blocks, first_block;
  } shares[PARTS];
  struct StreamK {
    float4* sums;  // [sharers + shared_jobs, MULTICAST, tiles, token groups, lanes]
    int whole_jobs, shared_jobs, sharers;
    int row_blocks, token_blocks, band;  // a pair counts as one row block
    int job_tokens, job_stages;
  } stream_k;
  int tokens;             // M
  int width;              // N, over all parts
  int pieces;             // along K
  int stages, in_flight;  // of wgmma_gemm's ring
  int lead;               // stages left to request when the next kernel may start
  int prefetched;         // pieces of each tile that go to L2 before the ring starts
  int ranks;              // of all the adapters
  float epsilon;
  Gate gate;
};
