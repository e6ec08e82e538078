// The merge of the partial softmaxes that split-K leaves.
#pragma once

#include "attention/task.cuh"

// Four features of one head, over several partial results.
struct Merged {
  int feature;
  float maximum = kNoKeys, total = 0.f;
  float4 sums = {};

  // All of a batch's loads are in flight together.
  template <int kBatch, class Source>
  DEVICE void add(int count, Source partial) {
    float4 parts[kBatch];
    float maxima[kBatch], totals[kBatch], largest = maximum;
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const Partial& each = partial(min(i, count - 1));
      parts[i] = *reinterpret_cast<const float4*>(&each.sums[feature]);
      maxima[i] = each.maximum, totals[i] = each.total;
      largest = fmaxf(largest, maxima[i]);
    }
    const float decay = power_of_two(maximum - largest);
    maximum = largest, total *= decay;
    sums = {sums.x * decay, sums.y * decay, sums.z * decay, sums.w * decay};
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const float factor = i < count ? power_of_two(maxima[i] - largest) : 0.f;
      total += totals[i] * factor;
      sums.x += parts[i].x * factor, sums.y += parts[i].y * factor;
      sums.z += parts[i].z * factor, sums.w += parts[i].w * factor;
    }
  }

  DEVICE void store(Partial& partial) const {
    *reinterpret_cast<float4*>(&partial.sums[feature]) = sums;
    if (feature == 0) partial.maximum = maximum, partial.total = total;
  }

  DEVICE void add_all(const Partial* partials, int count) {
    for (int first = 0; first < count; first += 8) {
      add<8>(count - first, [&](int i) -> auto& { return partials[first + i]; });
    }
  }

  DEVICE void finish(const Task& task, int token, int head) const {
    const float factor = 1.f / (total + power_of_two(task.sink(head) - maximum));
    *reinterpret_cast<uint2*>(task.result(token, head) + feature) = {
        task.finished(token, head, feature, sums.x * factor, sums.y * factor),
        task.finished(token, head, feature + 2, sums.z * factor, sums.w * factor)};
  }
};
