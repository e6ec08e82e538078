// The short causal convolution in front of a recurrent layer, for recur.cu.
#pragma once

#include "recurrent/task.cuh"

constexpr int kChunkTokens = 16, kBlockValues = 32;
constexpr int kKeys = ceil_div(KEY_DIM, 32) * 32;  // padded with zeros
constexpr int kChannels = 2 * kKeys + kBlockValues;

// A block's channels: its key head's queries and keys, and its share of a value head.
struct Features {
  float queries[kKeys], keys[kKeys], values[kBlockValues];
};

// A thread takes one channel, and slides its window along the tokens.
class Convolution {
 public:
  DEVICE Convolution(const Task& task, const float* state) : task_(task) {
    const int head = blockIdx.y, key_head = head / GROUP, kind = threadIdx.x / kKeys;
    if (kind < 2) {
      const int index = threadIdx.x % kKeys;
      const Columns& columns = kind ? task.keys : task.queries;
      column_ = columns.first + key_head * columns.stride + index;
      channel_ = (kind ? task.key_channel : task.query_channel) + key_head * KEY_DIM + index;
      is_live_ = index < KEY_DIM, is_owner_ = blockIdx.x == 0 && head % GROUP == 0;
    } else {
      const int index = blockIdx.x * kBlockValues + threadIdx.x - 2 * kKeys;
      column_ = task.values.of_value_head(head, VALUE_DIM, index);
      channel_ = task.value_channel + head * VALUE_DIM + index;
      is_live_ = threadIdx.x < kChannels && index < VALUE_DIM, is_owner_ = true;
    }
    if (!is_live_) return;
    bias_ = task.filter_bias.at<Activation>(channel_);
#pragma unroll
    for (int tap = 0; tap < TAPS; ++tap) {
      filter_[tap] = task.filters.at<Activation>(channel_ * TAPS + tap);
      if (state) window_[tap] = __ldcg(state + tail() + tap);
    }
  }

  // Starts to load the chunk of tokens from `first` on.
  DEVICE void load(int first, int end) {
#pragma unroll
    for (int i = 0; i < kChunkTokens; ++i) {
      inputs_[i] =
          is_live_ && first + i < end ? task_.x[uint64(first + i) * task_.width + column_] : 0;
    }
  }

  DEVICE void apply(Features* chunk, int count) {
    if (threadIdx.x >= kChannels) return;
#pragma unroll
    for (int i = 0; i < kChunkTokens; ++i) {
      if (i == count) break;
      float sum = bias_;
#pragma unroll
      for (int tap = 0; tap < TAPS; ++tap) {
        window_[tap] = tap + 1 < TAPS ? window_[(tap + 1) % TAPS] : Activation::widen(inputs_[i]);
        sum += window_[tap] * filter_[tap];
      }
      reinterpret_cast<float*>(&chunk[i])[threadIdx.x] = sum * sigmoid(sum);
    }
  }

  DEVICE void store(float* state) const {
#pragma unroll
    for (int tap = 0; tap < TAPS; ++tap) {
      if (is_live_ && is_owner_) state[tail() + tap] = window_[tap];
    }
  }

 private:
  DEVICE int tail() const { return task_.value_heads * VALUE_DIM * KEY_DIM + channel_ * TAPS; }

  const Task& task_;
  int column_, channel_;
  bool is_live_, is_owner_;
  float bias_ = 0.f, filter_[TAPS] = {}, window_[TAPS] = {};
  uint16 inputs_[kChunkTokens];
};
