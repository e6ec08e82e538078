// What the kernels of the batched QR share. householder/kernels.py says how they fit together.
#pragma once

#include "common/ptx.cuh"
#if CLUSTER > 1
#include "common/ptx_hopper.cuh"
#endif

constexpr int kPanel = 32;  // columns, and so one for each lane

// The caller's matrices, of any strides. grid.y picks one.
struct Input {
  const float* values;
  long long matrix_stride, row_stride, column_stride;
  int rows, columns;

  DEVICE float at_or_zero(int row, int column) const {
    const float* first = values + blockIdx.y * matrix_stride + column * column_stride;
    return row < rows && column < columns ? first[row * row_stride] : 0.f;
  }
};

// Each column is scaled by a power of two, to a largest entry near one. That changes no reflector,
// and keeps the sums of squares in range.
struct Scaling {
  float factor, inverse;

  DEVICE Scaling(uint32 largest_bits) {
    const int exponent = min(max(largest_bits >> 23, 1u), 253u);
    factor = __int_as_float((254 - exponent) << 23), inverse = __int_as_float(exponent << 23);
  }
};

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
