// A recurrent layer's convolution and scan, for any number of new tokens a sequence, in float32.
//
//     S = decay * S
//     S += strength * (value - S * key) * key^T     Mamba-2 leaves out S * key.
//     y = S * query + skip * value
//
// The rows of S do not depend on each other. A block keeps kBlockValues of them in registers, eight
// lanes to a row, and takes the tokens in chunks: it loads the next while it scans this one.
//
// grid.x: shares of a value head.
// grid.y: value heads.
// grid.z: sequences.
#include "recurrent/convolution.cuh"

constexpr int kRowLanes = 8, kScanThreads = kBlockValues * kRowLanes;
constexpr int kQuads = kKeys / (4 * kRowLanes);
constexpr float kUnitEpsilon = 1e-6f;

// Queries and keys stay unscaled in shared memory, and their factors wait here.
struct Factors {
  float decay, strength;
  float query, key, overlap;  // the last is the product of the scaled query and key
};

DEVICE float dot(float4 a, float4 b, float sum) {
  return fmaf(a.x, b.x, fmaf(a.y, b.y, fmaf(a.z, b.z, fmaf(a.w, b.w, sum))));
}

DEVICE float4 quad_of(const float* features, int i) {
  return reinterpret_cast<const float4*>(features)[i * kRowLanes + threadIdx.x % kRowLanes];
}

// Thread i finds the decay and the strength of a chunk's token i.
class Rates {
 public:
  DEVICE Rates(const Task& task)
      : task_(task),
        rate_(expf(task.log_rates.at<Activation>(blockIdx.y))),
        bias_(task.step_bias.at<Activation>(blockIdx.y)) {}

  DEVICE void load(int first, int end) {
    if (threadIdx.x >= kChunkTokens || first + threadIdx.x >= end) return;
    const uint16* row = task_.x + uint64(first + threadIdx.x) * task_.width;
    step_ = row[task_.steps.of_value_head(blockIdx.y, 1, 0)];
    if constexpr (DELTA) strength_ = row[task_.strengths.of_value_head(blockIdx.y, 1, 0)];
  }

  DEVICE void apply(Factors* chunk) const {
    if (threadIdx.x >= kChunkTokens) return;
    float step = Activation::widen(step_) + bias_;
    step = step > 20.f ? step : log1pf(expf(step));  // softplus
    step = step < task_.least_step  ? task_.least_step
           : step > task_.most_step ? task_.most_step
                                    : step;
    chunk[threadIdx.x].decay = expf(-rate_ * step);
    chunk[threadIdx.x].strength = DELTA ? sigmoid(Activation::widen(strength_)) : step;
  }

 private:
  const Task& task_;
  const float rate_, bias_;
  uint16 step_ = 0, strength_ = 0;
};

// By eight lanes. The delta rule scales queries and keys to length 1.
DEVICE void measure(const Features& token, Factors& factors) {
  float queries = 0.f, keys = 0.f, both = 0.f;
#pragma unroll
  for (int i = 0; i < kQuads; ++i) {
    const float4 query = quad_of(token.queries, i), key = quad_of(token.keys, i);
    queries = dot(query, query, queries), keys = dot(key, key, keys), both = dot(query, key, both);
  }
  queries = DELTA ? rsqrtf((sum_over_lanes<1, kRowLanes>(queries) + kUnitEpsilon) * KEY_DIM) : 1.f;
  keys = DELTA ? rsqrtf(sum_over_lanes<1, kRowLanes>(keys) + kUnitEpsilon) : 1.f;
  both = sum_over_lanes<1, kRowLanes>(both) * queries * keys;
  if (threadIdx.x % kRowLanes == 0)
    factors.query = queries, factors.key = keys, factors.overlap = both;
}

// A thread's share of a row of S.
class StateRow {
 public:
  const int row = blockIdx.x * kBlockValues + threadIdx.x / kRowLanes;

  DEVICE StateRow(const float* state) {
#pragma unroll
    for (int i = 0; i < kQuads; ++i) {
      if (state && has(i)) quads_[i] = __ldcg(reinterpret_cast<const float4*>(state + place(i)));
    }
  }

  // Both products are with the old state, so that a token waits for one round of shuffles.
  DEVICE float take(const Features& token, const Factors& factors, float skip) {
    float4 keys[kQuads];
    float recalled[2] = {}, read[2] = {};
#pragma unroll
    for (int i = 0; i < kQuads; ++i) {
      keys[i] = quad_of(token.keys, i);
      recalled[i % 2] = dot(quads_[i], keys[i], recalled[i % 2]);
      read[i % 2] = dot(quads_[i], quad_of(token.queries, i), read[i % 2]);
    }
    const float decay = factors.decay, value = token.values[threadIdx.x / kRowLanes];
    const float known = DELTA ? sum_over_lanes<1, kRowLanes>(recalled[0] + recalled[1]) : 0.f;
    const float change = factors.strength * (value - known * (decay * factors.key));
    const float step = change * factors.key;
#pragma unroll
    for (int i = 0; i < kQuads; ++i) {
      float4& quad = quads_[i];
      quad = {fmaf(step, keys[i].x, decay * quad.x), fmaf(step, keys[i].y, decay * quad.y),
              fmaf(step, keys[i].z, decay * quad.z), fmaf(step, keys[i].w, decay * quad.w)};
    }
    return sum_over_lanes<1, kRowLanes>(read[0] + read[1]) * (decay * factors.query) +
           change * factors.overlap + skip * value;
  }

  DEVICE void store(float* state) const {
#pragma unroll
    for (int i = 0; i < kQuads; ++i) {
      if (has(i)) *reinterpret_cast<float4*>(state + place(i)) = quads_[i];
    }
  }

 private:
  static DEVICE int column(int i) { return (i * kRowLanes + threadIdx.x % kRowLanes) * 4; }
  DEVICE int place(int i) const { return (blockIdx.y * VALUE_DIM + row) * KEY_DIM + column(i); }
  DEVICE bool has(int i) const {
    return threadIdx.x < kScanThreads && row < VALUE_DIM && column(i) < KEY_DIM;
  }

  float4 quads_[kQuads] = {};
};

extern "C" __global__ void __launch_bounds__(THREADS) recur(const __grid_constant__ Task task) {
  __shared__ __align__(16) Features features[kChunkTokens];
  __shared__ Factors factors[kChunkTokens];
  const int sequence = blockIdx.z, end = task.offsets[sequence + 1];
  float* const target = task.state(true, sequence);
  if (!target) return wait_for_previous_kernel();
  // Only x comes from the previous kernel, so the state loads while that still runs.
  StateRow state(task.state(false, sequence));
  Convolution convolution(task, task.state(false, sequence));
  Rates rates(task);
  const float skip = task.skips.at<Activation>(blockIdx.y);
  const bool writes = threadIdx.x % kRowLanes == 0 && state.row < VALUE_DIM;
  int first = task.offsets[sequence];

  wait_for_previous_kernel();
  let_next_kernel_start();
  convolution.load(first, end), rates.load(first, end);
  for (; first < end; first += kChunkTokens) {
    const int count = min(end - first, kChunkTokens);
    convolution.apply(features, count), rates.apply(factors);
    convolution.load(first + count, end), rates.load(first + count, end);
    __syncthreads();
    if (const int token = threadIdx.x / kRowLanes; token < kChunkTokens) {
      measure(features[token], factors[token]);
    }
    __syncthreads();
    if (threadIdx.x < kScanThreads) {
      uint16* y = task.y + (uint64(first) * task.value_heads + blockIdx.y) * VALUE_DIM + state.row;
#pragma unroll 2
      for (int token = 0; token < count; ++token, y += task.value_heads * VALUE_DIM) {
        const float result = state.take(features[token], factors[token], skip);
        store_if(writes, y, uint16(Activation::round(result, 0.f)));
      }
    }
    __syncthreads();
  }
  state.store(target), convolution.store(target);
}
