// The softmax of attend.cu, built up from tiles of keys.
//
//     scores [heads, 16 keys] = queries [heads, HEAD_DIM] * keys^T
//     sums^T [HEAD_DIM, heads] += values^T * exp(scores)^T
//
// The first product leaves the scores in just the layout that the second wants them in.
#pragma once

#include "attention/reader.cuh"

// A warp's running softmax. Lane 4g + t has head g's maximum, and heads 2t and 2t + 1's sums.
// The heads past the block's last hold garbage, which mixes with nothing.
class Softmax {
 public:
  DEVICE void score(const Row* queries, const Row* keys, uint32 visible, const Task& task) {
    const int head = lane_index() / 4, column = lane_index() % 4 * 2;
    float scores[2][4] = {};
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const uint32* query = reinterpret_cast<const uint32*>(&queries[head][step * 16 + column]);
      uint32 a[4] = {query[0], 0, query[4], 0}, b[4];
      load_matrices(b, fragment(keys, step));
      Activation::mma(scores[0], a, b), Activation::mma(scores[1], a, b + 2);
    }
    float mine[4], maximum = maximum_;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const bool is_visible = visible >> (i / 2 * 8 + column + i % 2) & 1;
      mine[i] = is_visible ? task.squashed(scores[i / 2][i % 2]) * task.score_factor() : -kInfinity;
      maximum = fmaxf(maximum, mine[i]);
    }
    maximum = fmaxf(maximum, __shfl_xor_sync(~0u, maximum, 1));
    maximum = fmaxf(maximum, __shfl_xor_sync(~0u, maximum, 2));
    const float decay = power_of_two(maximum_ - maximum);
    maximum_ = maximum, total_ *= decay;
#pragma unroll
    for (int i = 0; i < 4; ++i) total_ += mine[i] = power_of_two(mine[i] - maximum);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      weights_[i] = Activation::round(mine[2 * i], mine[2 * i + 1]);
      const float factor = __shfl_sync(~0u, decay, (column + i) * 4);
#pragma unroll
      for (auto& sums : sums_) sums[i] *= factor, sums[i + 2] *= factor;
    }
  }

  DEVICE void accumulate(const Row* values) {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      uint32 a[4];
      load_transposed_matrices(a, fragment(values, step));
      Activation::mma(sums_[step], a, weights_);
    }
  }

  DEVICE void store(Partial* heads) const {
    const int g = lane_index() / 4, t = lane_index() % 4;
    const float total = sum_over_lanes<1, 4>(total_);
    if (t == 0) heads[g].maximum = maximum_, heads[g].total = total;
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        heads[2 * t + i % 2].sums[step * 16 + i / 2 * 8 + g] = sums_[step][i];
      }
    }
  }

 private:
  static DEVICE const uint16* fragment(const Row* tile, int step) {
    const int lane = lane_index();
    return &tile[lane / 16 * 8 + lane % 8][step * 16 + lane / 8 % 2 * 8];
  }

  float maximum_ = kNoKeys, total_ = 0.f, sums_[kSteps][4] = {};
  uint32 weights_[2];
};
