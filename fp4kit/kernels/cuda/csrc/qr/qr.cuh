// What the kernels of the batched QR share. householder/kernels.py says how they fit together.
#pragma once

#include "common/ptx.cuh"
#if CLUSTER > 1
#include "common/ptx_hopper.cuh"
#endif

constexpr int kPanel = 32;  // columns, and so one for each lane

// Column-major matrices, padded with zeros to whole panels both ways. grid.y picks one.
struct Matrices {
  float* values;
  int rows, columns;

  DEVICE float* column(int index) const {
    return values + (uint64(blockIdx.y) * columns + index) * rows;
  }
};

// A panel's reflectors I - tau v v^T. The rest of each v stays in the matrix, under this block.
struct Reflectors {
  float top[kPanel][kPanel];       // [j]: the first rows of v_j, its zeros and its one included
  float products[kPanel][kPanel];  // [j][k]: v_j . v_k for k < j, and tau_j for k = j
};

DEVICE float4& quad_at(float* values) { return *reinterpret_cast<float4*>(values); }
DEVICE float4 quad_at(const float* values) { return *reinterpret_cast<const float4*>(values); }
