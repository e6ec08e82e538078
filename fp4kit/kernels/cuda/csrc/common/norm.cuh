// The RMS norm of one token by a whole block of THREADS threads, where no GEMM folds it in.
#pragma once

#include "common/ptx.cuh"

struct Scaling {
  const Octet* weight;    // null for no norm at all
  float epsilon, offset;  // the offset is added to the weights
  int divides;            // by the rms
};

struct Norm {
  Octet* hidden;        // [tokens, stride]
  const Octet* addend;  // [tokens, octets]. It joins `hidden` first, unless null.
  Octet* normalized;    // [tokens, octets]
  Scaling scaling, addend_scaling;
  int octets, stride;
  float addend_factor, sum_factor;
};

// The TURNS octets of a row that a thread keeps in registers.
template <class Activation>
struct Share {
  Octet octets[TURNS];

  // Zeros past the end, and for null.
  static DEVICE Share load(const Octet* row, int octets) {
    Share share = {};
#pragma unroll
    for (int turn = 0; turn < TURNS; ++turn) {
      const int i = turn * THREADS + threadIdx.x;
      if (row && i < octets) share.octets[turn] = row[i];
    }
    return share;
  }

  // Returns the values as they were rounded.
  template <class Value>
  static DEVICE Share store(Octet* row, int octets, Value value) {
    Share share;
#pragma unroll
    for (int turn = 0; turn < TURNS; ++turn) {
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const int i = turn * 8 + 2 * j;
        share.octets[turn].pairs[j] = Activation::round(value(i), value(i + 1));
      }
      const int i = turn * THREADS + threadIdx.x;
      if (i < octets) row[i] = share.octets[turn];
    }
    return share;
  }

  DEVICE float operator[](int i) const {
    return Activation::widen(octets[i / 8].pairs[i % 8 / 2] >> i % 2 * 16);
  }

  template <int kUse>
  DEVICE float inverse_rms(const Scaling& scaling, int octets) const;
};

// Each use has shared memory of its own, which saves a barrier.
template <int kUse>
DEVICE float sum_over_block(float value) {
  __shared__ float sums[THREADS / kWarpSize];
  value = sum_over_lanes<1, kWarpSize>(value);
  if (lane_index() == 0) sums[threadIdx.x / kWarpSize] = value;
  __syncthreads();
  float total = 0.f;
  for (const float sum : sums) total += sum;
  return total;
}

template <class Activation>
template <int kUse>
DEVICE float Share<Activation>::inverse_rms(const Scaling& scaling, int octets) const {
  if (!scaling.divides) return 1.f;
  float squares = 0.f;
#pragma unroll
  for (int i = 0; i < 8 * TURNS; ++i) squares += (*this)[i] * (*this)[i];
  return rsqrtf(sum_over_block<kUse>(squares) / (8 * octets) + scaling.epsilon);
}

// Build it early: it loads the weights.
template <class Activation>
class Normalizer {
  using Row = Share<Activation>;

 public:
  DEVICE Normalizer(const Norm& norm)
      : norm_(norm),
        weight_(Row::load(norm.scaling.weight, norm.octets)),
        addend_weight_(Row::load(norm.addend_scaling.weight, norm.octets)) {}

  DEVICE void apply(uint64 token) const {
    const int octets = norm_.octets;
    Octet* row = norm_.hidden + token * norm_.stride;
    Row hidden = Row::load(row, octets);
    if (norm_.addend) {
      const Scaling& scaling = norm_.addend_scaling;
      const Row addend = Row::load(norm_.addend + token * octets, octets);
      const float factor = norm_.addend_factor * addend.template inverse_rms<0>(scaling, octets);
      hidden = Row::store(row, octets, [&](int i) {
        const float weight = scaling.weight ? addend_weight_[i] + scaling.offset : 1.f;
        return (hidden[i] + addend[i] * factor * weight) * norm_.sum_factor;
      });
    }
    const float factor = hidden.template inverse_rms<1>(norm_.scaling, octets);
    Row::store(norm_.normalized + token * octets, octets,
               [&](int i) { return hidden[i] * factor * (weight_[i] + norm_.scaling.offset); });
  }

 private:
  const Norm& norm_;
  const Row weight_, addend_weight_;
};
