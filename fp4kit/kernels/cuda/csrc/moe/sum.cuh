// Where the weighted sum of a token's experts goes, after a shared expert's result has joined it.
#pragma once

#include "common/gate.cuh"
#include "common/residual.cuh"

// Values go in pairs.
struct Sum {
  uint32* sums;  // [tokens, width], or null if they are added to the residual stream
  Residual residual;
  const uint32* shared;        // [tokens, width], or null
  const float* shared_logits;  // [tokens, logit_stride], or null: their sigmoids weigh it
  int logit_stride;
};

// A thread's pair of columns of a token. Build it before the sum is ready: it loads the operands.
template <class Activation>
class Summand {
 public:
  Summand() = default;
  DEVICE Summand(const Sum& sum, uint64 token, int pairs, int pair) : index_(token * pairs + pair) {
    if (!sum.sums) hidden_ = sum.residual.hidden[index_], weight_ = sum.residual.norm_weight[pair];
    if (sum.shared) shared_ = sum.shared[index_];
    if (sum.shared_logits) logit_ = sum.shared_logits[token * sum.logit_stride];
  }

  // Returns the pair's sum of squares in the stream.
  DEVICE float finish(const Sum& sum, float low, float high) const {
    const float2 shared = widen_pair<Activation>(shared_);
    const float gate = sum.shared_logits ? sigmoid(logit_) : 1.f;
    low += gate * shared.x, high += gate * shared.y;
    if (!sum.sums) return sum.residual.add<Activation>(index_, hidden_, weight_, low, high);
    sum.sums[index_] = Activation::round(low, high);
    return 0.f;
  }

  // By one thread, for the kColumnsPerSquare columns that its pair lies in.
  DEVICE void store_squares(const Sum& sum, float squares) const {
    if (!sum.sums) sum.residual.squares[index_ / (kColumnsPerSquare / 2)] = squares;
  }

 private:
  uint64 index_;
  uint32 hidden_ = 0, weight_ = 0, shared_ = 0;
  float logit_ = 0.f;
};
