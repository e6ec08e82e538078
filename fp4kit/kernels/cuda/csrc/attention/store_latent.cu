// What store_prompt.cu does, for latent attention: the latent's norm and the rope, with the
// queries' rotary features put behind their absorbed ones, and the key written to the cache.
//
// grid.x: tokens.
// grid.y: the key, and the queries. Lane l takes pair l of the rotary features.
#include "attention/task.cuh"

constexpr int kPairs = (HEAD_DIM - LATENT_DIM) / 2;
static_assert(kPairs <= kWarpSize && LATENT_DIM % kWarpSize == 0);

struct LatentTask {
  Task task;
  Rows rotary;  // the queries' features that the rope has yet to rotate
  int head_stride, is_interleaved;
};

class PairRope {
 public:
  DEVICE PairRope(const LatentTask& latent, int token) : pair_(min(lane_index(), kPairs - 1)) {
    const Task& task = latent.task;
    sincosf(float(task.positions[token]) * task.frequencies[pair_], &sine_, &cosine_);
    sine_ *= task.rope_scaling, cosine_ *= task.rope_scaling;
    first_ = latent.is_interleaved ? 2 * pair_ : pair_;
    second_ = first_ + (latent.is_interleaved ? 1 : kPairs);
  }

  DEVICE uint32 turn(const uint16* head) const {
    const float low = Activation::widen(head[first_]), high = Activation::widen(head[second_]);
    return Activation::round(low * cosine_ - high * sine_, high * cosine_ + low * sine_);
  }

  DEVICE void store(uint32 turned, uint16* head) const {
    if (lane_index() >= kPairs) return;
    head[LATENT_DIM + pair_] = turned, head[LATENT_DIM + kPairs + pair_] = turned >> 16;
  }

 private:
  int pair_, first_, second_;
  float sine_, cosine_;
};

DEVICE void store_key(const Task& task, const PairRope& rope, int token, uint16* key) {
  constexpr int kTurns = LATENT_DIM / kWarpSize;
  float weights[kTurns], values[kTurns], squares = 0.f;
#pragma unroll
  for (int i = 0; i < kTurns; ++i) {
    weights[i] = Activation::widen(task.key_norm[i * kWarpSize + lane_index()]) + task.norm_offset;
  }
  wait_for_previous_kernel();
  let_next_kernel_start();
  if (!key || threadIdx.x >= kWarpSize) return;
#pragma unroll
  for (int i = 0; i < kTurns; ++i) {
    values[i] = Activation::widen(task.keys[token][i * kWarpSize + lane_index()]);
    squares += values[i] * values[i];
  }
  rope.store(rope.turn(task.keys[token] + LATENT_DIM), key);
  const float factor = rsqrtf(sum_over_lanes<1, kWarpSize>(squares) / LATENT_DIM + task.epsilon);
#pragma unroll
  for (int i = 0; i < kTurns; ++i) {
    key[i * kWarpSize + lane_index()] = Activation::round(values[i] * factor * weights[i], 0.f);
  }
}

extern "C" __global__ void __launch_bounds__(WARPS* kWarpSize)
    store_latent(const __grid_constant__ LatentTask latent) {
  const Task& task = latent.task;
  const int token = blockIdx.x, warp = warp_index();
  uint16* key = task.new_key(token);
  const PairRope rope(latent, token);
  if (blockIdx.y == 0) return store_key(task, rope, token, key);

  wait_for_previous_kernel();
  let_next_kernel_start();
  uint32 turned[ceil_div(GROUP, WARPS)];  // all loads go out before the first store
#pragma unroll
  for (int i = 0; i < ceil_div(GROUP, WARPS); ++i) {
    turned[i] =
        rope.turn(latent.rotary[token] + min(i * WARPS + warp, GROUP - 1) * latent.head_stride);
  }
#pragma unroll
  for (int i = 0; i < ceil_div(GROUP, WARPS); ++i) {
    const int head = i * WARPS + warp;
    if (head >= GROUP) break;
    rope.store(turned[i], task.query(token, head));
    if (!key) task.clear_result(token, head);
  }
}
