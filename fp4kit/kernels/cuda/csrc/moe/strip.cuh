// One token times one tile of an expert, for experts_up.cu and experts_down.cu.
//
// The tile's PIECES pieces lie whole in shared memory, so every byte is requested at once. K_SLICES
// warps take a run of them each, and none waits for another.
#pragma once

#include "gemm/dequantize.cuh"
#include "moe/choice.cuh"

using Format = FORMAT;

constexpr int kColumns = PIECES * kPieceColumns;

// All the experts of a projection. Each has gridDim.x tiles, and block x takes tile x.
struct Stack {
  const Piece<Format>* weights;
  const float* multipliers;
  const uint16* bias;  // may be null
};

struct Strip {
  Piece<Format> weights[PIECES];
  uint16 x[PIECES][kPieceColumns];
};

// A warp's run of pieces. Lane 4g + t gets the results of rows 2g and 2g + 1.
class Slice {
 public:
  DEVICE Slice(Strip& strip, int index)
      : strip_(strip), first_(index * PIECES / K_SLICES), end_((index + 1) * PIECES / K_SLICES) {
    has_bias_ = index == 0;
  }

  DEVICE void load_weights(const Stack& stack, int expert) {
    const uint64 tile = uint64(expert) * gridDim.x + blockIdx.x;
    copy(strip_.weights, stack.weights + tile * PIECES);
    const uint64 pair = tile * kTileRows / 2 + lane_index() / 4;
    multipliers_ = reinterpret_cast<const float2*>(stack.multipliers)[pair];
    if (stack.bias && has_bias_) bias_ = stack.bias[2 * pair] | stack.bias[2 * pair + 1] << 16;
  }

  DEVICE void load_token(const uint16* x) {
    copy(strip_.x, reinterpret_cast<const uint16(*)[kPieceColumns]>(x));
  }

  DEVICE float2 multiply() const {
    const Piece<Format>::Reader reader(Piece<Format>::pair_of_lane(), 0);
    float sums[2][4] = {};
    SumUnits<Format> units;
    wait_for_copies<0>();
    __syncwarp();
#pragma unroll 2
    for (int piece = first_; piece < end_; ++piece) {
      const auto weights = reader.read<Activation>(strip_.weights + piece);
      units.enter(weights, sums);
      uint32 x[kStepsPerPiece][2];  // all eight tokens of the multiply are this one
      load_matrices(x[0], &strip_.x[piece][lane_index() / 8 * 8]);
      load_matrices(x[2], &strip_.x[piece][lane_index() / 8 * 8 + 32]);
#pragma unroll
      for (int step = 0; step < kStepsPerPiece; ++step) {
        uint32 a[4];
        weights.decode(step, a);
        Activation::mma(sums[step % 2], a, x[step]);
      }
    }
    units.leave(sums);
    constexpr float kCorrection = Format::kCorrection<Activation>;
    const float2 bias = widen_pair<Activation>(bias_);
    return {fmaf((sums[0][0] + sums[1][0]) * kCorrection, multipliers_.x, bias.x),
            fmaf((sums[0][2] + sums[1][2]) * kCorrection, multipliers_.y, bias.y)};
  }

 private:
  template <class Item>
  DEVICE void copy(Item* target, const Item* source) const {
    const int end = end_ * sizeof(Item);
    for (int i = first_ * sizeof(Item) + lane_index() * 16; i < end; i += kWarpSize * 16) {
      copy_async(shared_address(target) + i, reinterpret_cast<const uint8*>(source) + i, true);
    }
    commit_copies();
  }

  Strip& strip_;
  const int first_, end_;
  bool has_bias_;
  float2 multipliers_;
  uint32 bias_ = 0;
};

// The sum of the kWarps warps' results, in a fixed order. Threads 0 to 7 get a pair of rows each.
template <int kWarps>
DEVICE float2 add_up(float2 result) {
  __shared__ float2 results[kWarps][kTileRows / 2];
  if (lane_index() % 4 == 0) results[threadIdx.x / kWarpSize][lane_index() / 4] = result;
  __syncthreads();
  float2 sum = {};
  if (threadIdx.x >= kTileRows / 2) return sum;
  for (const auto& each : results) sum.x += each[threadIdx.x].x, sum.y += each[threadIdx.x].y;
  return sum;
}
