// Adds to the residual stream and normalizes it. A block takes a token.
#include "common/norm.cuh"

extern "C" __global__ void __launch_bounds__(THREADS) normalize(const __grid_constant__ Norm norm) {
  const Normalizer<ACTIVATION> normalizer(norm);
  let_next_kernel_start();  // which then loads its weights while the previous one still runs
  wait_for_previous_kernel();
  normalizer.apply(blockIdx.x);
}
