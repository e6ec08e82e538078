// x @ H / sqrt(SIZE) for each block of SIZE features, in float32. A thread makes eight outputs.
#include "ptx.cuh"

using Activation = ACTIVATION;

constexpr int kOctets = SIZE / 8;

// Mirrored in activations.py.
struct Task {
  const Octet* x;          // [tokens, octets]
  const float4* matrices;  // [SIZE, SIZE], or one of those for each block
  Octet* y;
  int octets, matrix_stride;
  float factor;
};

extern "C" __global__ void __launch_bounds__(THREADS) transform(const Task task) {
  const int octet = blockIdx.y * THREADS + threadIdx.x, block = octet / kOctets;
  const uint64 row = uint64(blockIdx.x) * task.octets;
  const float4* columns = task.matrices + block * task.matrix_stride + octet % kOctets * 2;
  wait_for_previous_kernel();
  let_next_kernel_start();
  if (octet >= task.octets) return;

  float sums[8] = {};
#pragma unroll 4
  for (int i = 0; i < kOctets; ++i) {
    const Octet inputs = task.x[row + block * kOctets + i];
#pragma unroll
    for (int j = 0; j < 8; ++j) {
      const float input = Activation::widen(inputs.pairs[j / 2] >> j % 2 * 16);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const float4 h = columns[(8 * i + j) * (SIZE / 4) + half];
        float* four = sums + 4 * half;
        four[0] += input * h.x, four[1] += input * h.y, four[2] += input * h.z,
            four[3] += input * h.w;
      }
    }
  }
  Octet outputs;
#pragma unroll
  for (int i = 0; i < 4; ++i)
    outputs.pairs[i] = Activation::round(sums[2 * i] * task.factor, sums[2 * i + 1] * task.factor);
  task.y[row + octet] = outputs;
}
