// Gated activations.
#pragma once

#include "common/ptx.cuh"

DEVICE float sigmoid(float x) { return __fdividef(1.f, 1.f + __expf(-x)); }

// As in backend.py.
struct Gate {
  float sharpness, limit, shift, cubic;

  // Comparisons, because fminf would turn a NaN into the limit.
  DEVICE float join(float gate, float up) const {
    gate = gate > limit ? limit : gate;
    up = up > limit ? limit : up < -limit ? -limit : up;
    return (up + shift) *
           __fdividef(gate, 1.f + __expf(-fmaf(cubic * gate, gate, sharpness) * gate));
  }
};
