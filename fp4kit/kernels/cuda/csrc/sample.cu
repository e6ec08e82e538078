// Picks each row's next token: the best, or a draw from what top-k and then top-p leave.
//
// A block takes a row, and nothing is sorted. A cut is found digit by digit, from histograms of the
// scores' bits. Sums are integers, so their order does not matter. The draw is a race: the token
// with the largest probability / noise wins, for exponential noise, as in torch.multinomial.
#include "ptx.cuh"

constexpr int kThreads = 1024, kWarps = kThreads / kWarpSize;
constexpr int kDigitBits = 11, kBins = 1 << kDigitBits;
constexpr int kScoreDigits = 3, kAllDigits = 5;
constexpr int kIndexBits = kAllDigits * kDigitBits - 32;
constexpr int kShortList = 3072;

// Mirrored in decode/sampling.py.
struct Task {
  const float* scores;  // [rows, stride]
  const float* noise;   // [rows, vocabulary], or null for the best token
  long long* tokens;    // -1 where the scores give no distribution to draw from
  long long stride;
  int vocabulary, top_k;
  float top_p;
};

// Orders tokens by score, and equals by index.
DEVICE uint64 rank_of(float score, int index) {
  return uint64(sortable(score)) << kIndexBits | index;
}

template <class Combine>
DEVICE uint64 over_block(uint64 value, Combine combine) {
  __shared__ uint64 warps[kWarps];
  const auto over_warp = [&](uint64 x) {
    for (int distance = 1; distance < kWarpSize; distance *= 2) {
      x = combine(x, __shfl_xor_sync(~0u, x, distance));
    }
    return x;
  };
  value = over_warp(value);
  __syncthreads();
  if (lane_index() == 0) warps[threadIdx.x / kWarpSize] = value;
  __syncthreads();
  return over_warp(warps[lane_index()]);
}

// The sum over the threads before this one, and over all.
DEVICE uint2 prefix_sum(uint32 value) {
  __shared__ uint32 warps[kWarps];
  uint32 sum = value;
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const uint32 before = __shfl_up_sync(~0u, sum, distance);
    if (lane_index() >= distance) sum += before;
  }
  if (lane_index() == kWarpSize - 1) warps[threadIdx.x / kWarpSize] = sum;
  __syncthreads();
  const uint32 other = warps[lane_index()];
  const bool is_before = lane_index() < threadIdx.x / kWarpSize;
  return {sum - value + __reduce_add_sync(~0u, is_before ? other : 0),
          __reduce_add_sync(~0u, other)};
}

// The tokens that are still in the running. Once they are few, they move to shared memory.
class Candidates {
 public:
  DEVICE Candidates(const float* scores, int count) : scores_(scores), count_(count) {}

  template <class Body>
  DEVICE void for_each(Body body) const {
    const auto visit = [&](float score, int index) {
      if (rank_of(score, index) >= floor_) body(score, index);
    };
    if (listed_ >= 0) {
      for (int i = threadIdx.x; i < listed_; i += kThreads) visit(list()[i].score, list()[i].index);
      return;
    }
    constexpr int kInFlight = 16;
    for (int start = threadIdx.x; start < count_; start += kInFlight * kThreads) {
      float scores[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i)
        scores[i] = scores_[min(start + i * kThreads, count_ - 1)];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (start + i * kThreads < count_) visit(scores[i], start + i * kThreads);
      }
    }
  }

  // The index of the largest value, or of the first among equals.
  template <class Value>
  DEVICE int best(Value value) const {
    uint64 most = 0;
    for_each([&](float score, int index) {
      most = max(most, uint64(sortable(value(score, index))) << 32 | ~uint32(index));
    });
    return ~uint32(over_block(most, [](uint64 a, uint64 b) { return max(a, b); }));
  }

  // Keeps the fewest of the best whose weights reach `wanted`, telling ranks apart by `digits`.
  template <class Weight>
  DEVICE void cut(uint32 wanted, int digits, Weight weight) {
    __shared__ uint32 bins[kBins], found_bin, still_wanted;
    uint64 prefix = 0;
    for (int digit = 0; digit < digits; ++digit) {
      const int shift = (kAllDigits - 1 - digit) * kDigitBits;
      const int high = kBins - 1 - 2 * threadIdx.x, low = high - 1;
      bins[high] = bins[low] = 0;
      __syncthreads();
      for_each([&](float score, int index) {
        const uint64 leading = rank_of(score, index) >> shift;
        if (leading >> kDigitBits == prefix) atomicAdd(&bins[leading % kBins], weight(score));
      });
      __syncthreads();
      const auto [above, total] = prefix_sum(bins[high] + bins[low]);
      wanted = min(wanted, total);
      if (above < wanted && wanted <= above + bins[high] + bins[low]) {
        const bool is_high = wanted <= above + bins[high];
        found_bin = is_high ? high : low;
        still_wanted = wanted - above - (is_high ? 0 : bins[high]);
      }
      __syncthreads();
      prefix = prefix << kDigitBits | found_bin, wanted = still_wanted;
      floor_ = max(floor_, prefix << shift);
      if (listed_ < 0 && digit < 2) try_to_list();
    }
  }

 private:
  struct Entry {
    float score;
    int index;
  };

  static DEVICE Entry* list() {
    __shared__ Entry entries[kShortList];
    return entries;
  }

  DEVICE void try_to_list() {
    __shared__ int length;
    if (threadIdx.x == 0) length = 0;
    __syncthreads();
    bool has_room = true;
    for_each([&](float score, int index) {
      const int place = has_room ? atomicAdd(&length, 1) : kShortList;
      if ((has_room = place < kShortList)) list()[place] = {score, index};
    });
    __syncthreads();
    if (length <= kShortList) listed_ = length;
  }

  const float* const scores_;
  const int count_;
  int listed_ = -1;
  uint64 floor_ = 0;
};

DEVICE int draw(const Task& task, Candidates& candidates, float largest) {
  if (!(fabsf(largest) < kInfinity)) return -1;
  // Equal scores stay together here, and are told apart in top-p: transformers does the same.
  if (task.top_k < task.vocabulary)
    candidates.cut(task.top_k, kScoreDigits, [](float) { return 1; });
  if (task.top_p < 1.f) {
    constexpr float kOne = 1ull << 40, kAll = 1u << 31;
    uint64 sum = 0;
    candidates.for_each([&](float score, int) { sum += uint64(__expf(score - largest) * kOne); });
    const float unit = kAll * kOne / over_block(sum, [](uint64 a, uint64 b) { return a + b; });
    candidates.cut(max(1u, uint32(task.top_p * kAll)), kAllDigits,
                   [&](float score) { return __float2uint_rn(__expf(score - largest) * unit); });
  }
  const float* noise = task.noise + uint64(blockIdx.x) * task.vocabulary;
  return candidates.best([&](float score, int index) { return score - logf(noise[index]); });
}

extern "C" __global__ void __launch_bounds__(kThreads) sample(const Task task) {
  const float* scores = task.scores + blockIdx.x * task.stride;
  Candidates candidates(scores, task.vocabulary);
  wait_for_previous_kernel();
  int token = candidates.best([](float score, int) { return score; });
  if (task.noise) token = draw(task, candidates, scores[token]);
  if (threadIdx.x == 0) task.tokens[blockIdx.x] = token;
}
