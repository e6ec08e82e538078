// Parameters that a model may keep in float32 beside its 16-bit ones.
#pragma once

#include "common/ptx.cuh"

struct Vector {
  const void* data;  // may be null
  int is_wide;

  template <class Activation>
  DEVICE float at(uint64 index, float if_null = 0.f) const {
    if (!data) return if_null;
    return is_wide ? static_cast<const float*>(data)[index]
                   : Activation::widen(static_cast<const uint16*>(data)[index]);
  }

  template <class Activation>
  DEVICE void load_octet(uint64 octet, float* values) const {
    if (is_wide) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const float4 quad = static_cast<const float4*>(data)[2 * octet + i];
        values[4 * i] = quad.x, values[4 * i + 1] = quad.y;
        values[4 * i + 2] = quad.z, values[4 * i + 3] = quad.w;
      }
    } else {
      const Octet narrow = static_cast<const Octet*>(data)[octet];
#pragma unroll
      for (int i = 0; i < 8; ++i) values[i] = Activation::widen(narrow.pairs[i / 2] >> i % 2 * 16);
    }
  }
};
