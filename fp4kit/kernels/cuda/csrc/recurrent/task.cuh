// What the kernels of a recurrent layer are asked to compute: the gated delta rule if DELTA, and
// else Mamba-2. GROUP value heads share each key head. recurrent.py explains the fields.
//
// A sequence's state holds matrices [value heads, VALUE_DIM, KEY_DIM], and then the last inputs of
// the convolution, [channels, TAPS].
#pragma once

#include "common/gate.cuh"
#include "common/vector.cuh"

using Activation = ACTIVATION;

struct Columns {
  int first, stride;

  // Feature `index` of a value head, in an input with `size` features for each.
  DEVICE int of_value_head(int head, int size, int index) const {
    return first + head / GROUP * stride + head % GROUP * size + index;
  }
};

struct Task {
  const uint16* x;           // [tokens, width]
  uint16* y;                 // [tokens, value_heads, VALUE_DIM]
  const long long* offsets;  // [sequences + 1], of each one's new tokens
  const uint64* slots;       // [2, sequences]: the old state or null, and the new one
  Vector filters, filter_bias, log_rates, step_bias, skips, norm_weight;
  Columns queries, keys, values, gates, steps, strengths;
  int query_channel, key_channel, value_channel;
  int width, sequences, value_heads, state_offset;
  float least_step, most_step, epsilon;

  DEVICE float* state(int is_new, int sequence) const {
    float* slot = reinterpret_cast<float*>(slots[is_new * sequences + sequence]);
    return slot ? slot + state_offset : nullptr;
  }
};
