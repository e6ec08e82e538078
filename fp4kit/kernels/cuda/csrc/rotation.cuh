// Rotates each block of kSize features of x between mma_gemm.cu's loads and its multiplies.
//
// Eight tokens as a B operand are also the top half of an A operand, and the top half of a result
// is a B operand again. So the rotation is a few more multiplies, and moves nothing between lanes.
#pragma once

#include "decode.cuh"

template <class Activation, int kSize>
class Rotation {
  static constexpr int kSteps = kSize / 16;

 public:
  // `matrix` is float32 [kSize, kSize], and sqrt(kSize) times too large.
  DEVICE Rotation(const float* matrix) {
    const float factor = rsqrtf(kSize);
#pragma unroll
    for (int i = 0; i < 4 * kSteps * kSteps; ++i) {
      const int outputs = i / (2 * kSteps), inputs = i % (2 * kSteps);  // both in eights
      const float* pair =
          matrix + (inputs * 8 + lane_index() % 4 * 2) * kSize + outputs * 8 + lane_index() / 4;
      matrix_[outputs][inputs / 2][inputs % 2] =
          Activation::round(pair[0] * factor, pair[kSize] * factor);
    }
  }

  DEVICE void apply(uint32 (&x)[kStepsPerPiece][2]) const {
#pragma unroll
    for (int first = 0; first < kStepsPerPiece; first += kSteps) {
      float sums[2 * kSteps][4] = {};
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        const uint32 a[4] = {x[first + step][0], 0, x[first + step][1], 0};
#pragma unroll
        for (int i = 0; i < 2 * kSteps; ++i) Activation::mma(sums[i], a, matrix_[i][step]);
      }
#pragma unroll
      for (int i = 0; i < 2 * kSteps; ++i)
        x[first + i / 2][i % 2] = Activation::round(sums[i][0], sums[i][1]);
    }
  }

 private:
  uint32 matrix_[2 * kSteps][kSteps][2];
};

template <class Activation>
struct Rotation<Activation, 0> {
  DEVICE Rotation(const float*) {}
  DEVICE void apply(uint32 (&)[kStepsPerPiece][2]) const {}
};
