// The products of a few tokens with a few dense rows, in float32. A block takes one token and one
// row, which it loads while the previous kernel still runs.
//
// grid.x: the rows of all PARTS matrices. A block past them applies the norm `also`.
// grid.y: tokens.
#include "common/norm.cuh"
#include "common/vector.cuh"

using Activation = ACTIVATION;
using Row = Share<Activation>;

struct Matrix {
  Vector weight;
  int rows;
  float factor;
};

struct Task {
  const Octet* x;   // [tokens, octets]
  Scaling scaling;  // of x
  Matrix matrices[PARTS];
  float* results;  // [tokens, rows]
  Norm also;
  int octets, rows;
};

extern "C" __global__ void __launch_bounds__(THREADS) dot_rows(const __grid_constant__ Task task) {
  const uint64 token = blockIdx.y;
  let_next_kernel_start();  // which then loads its weights while the previous one still runs
  if (blockIdx.x == task.rows) {
    const Normalizer<Activation> normalizer(task.also);
    wait_for_previous_kernel();
    return normalizer.apply(token);
  }
  int row = blockIdx.x, part = 0;
  while (row >= task.matrices[part].rows) row -= task.matrices[part++].rows;
  const Matrix& matrix = task.matrices[part];
  const Row norm = Row::load(task.scaling.weight, task.octets);
  float weights[8 * TURNS] = {};
#pragma unroll
  for (int turn = 0; turn < TURNS; ++turn) {
    const int i = turn * THREADS + threadIdx.x;
    if (i < task.octets) {
      matrix.weight.load_octet<Activation>(uint64(row) * task.octets + i, weights + 8 * turn);
    }
  }
#pragma unroll
  for (int i = 0; i < 8 * TURNS; ++i) {
    if (task.scaling.weight) weights[i] *= norm[i] + task.scaling.offset;
  }
  pin(weights);

  wait_for_previous_kernel();
  const Row x = Row::load(task.x + token * task.octets, task.octets);
  float sum = 0.f;
#pragma unroll
  for (int i = 0; i < 8 * TURNS; ++i) sum += x[i] * weights[i];
  sum = sum_over_block<2>(sum) * x.inverse_rms<3>(task.scaling, task.octets);
  if (threadIdx.x == 0) task.results[token * task.rows + blockIdx.x] = sum * matrix.factor;
}
