// Picks each row's next token: the best, or a draw from what top-k, top-p and min-p leave.
//
// A block takes a row, and nothing is sorted. The k-th score is found digit by digit, from
// histograms of the scores' bits. The draw is a race: the token with the largest probability /
// noise wins, for exponential noise, as in torch.multinomial. If top-p would have cut the winner,
// the race is run again among the tokens above it. Sums are integers, so that their order does not
// matter.
#include "common/ranking.cuh"

constexpr int kThreads = kRankThreads, kWarps = kThreads / kWarpSize;
constexpr int kDigitBits = 11, kBins = 1 << kDigitBits;
constexpr int kShortList = 8192;

struct Task {
  const float* scores;   // [rows, stride]
  const float* noise;    // [rows, vocabulary], or null for the best token
  long long* tokens;     // -1 for a NaN, or where there is no distribution to draw from
  const float* filters;  // top-k, top-p and min-p: on the device, so that one graph serves all
  long long* copy;       // in pinned memory, or null. With it, `tokens` has 0 for -1.
  Classes classes;
  long long stride;
  int vocabulary;
};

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

// The sum over the threads before this one.
DEVICE uint32 prefix_sum(uint32 value) {
  __shared__ uint32 warps[kWarps];
  uint32 sum = value;
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const uint32 before = __shfl_up_sync(~0u, sum, distance);
    if (lane_index() >= distance) sum += before;
  }
  if (lane_index() == kWarpSize - 1) warps[threadIdx.x / kWarpSize] = sum;
  __syncthreads();
  const bool is_before = lane_index() < threadIdx.x / kWarpSize;
  return sum - value + __reduce_add_sync(~0u, is_before ? warps[lane_index()] : 0);
}

struct Token {
  float score, noise;
  int index;

  // Of equal scores top-p cuts the earlier first, as transformers' stable sort does.
  DEVICE bool outranks(const Token& other) const {
    return score > other.score || (score == other.score && index > other.index);
  }
};

// The tokens that are still in the running. Once they are few, shared memory lists them.
class Candidates {
 public:
  DEVICE Candidates(const Task& task)
      : scores_(task.scores + blockIdx.x * task.stride),
        noise_(task.noise + uint64(blockIdx.x) * task.vocabulary),
        count_(task.vocabulary) {}

  template <bool kWithNoise = false>
  DEVICE Token at(int index) const {
    return {scores_[index], kWithNoise ? noise_[index] : 1.f, index};
  }

  template <bool kWithNoise = false, class Body>
  DEVICE void for_each(Body body) const {
    const auto visit = [&](const Token& token) {
      if (!(token.score < least_)) body(token);
    };
    if (listed_ >= 0) {
      for (int i = threadIdx.x; i < listed_; i += kThreads) visit(at<kWithNoise>(list()[i]));
      return;
    }
    constexpr int kInFlight = 16;
    int start = threadIdx.x;
    for (; start + (kInFlight - 1) * kThreads < count_; start += kInFlight * kThreads) {
      Token tokens[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) tokens[i] = at<kWithNoise>(start + i * kThreads);
#pragma unroll
      for (const Token& token : tokens) visit(token);
    }
#pragma unroll 4
    for (; start < count_; start += kThreads) visit(at<kWithNoise>(start));
  }

  // The token with the largest value, or the first among equals.
  template <bool kWithNoise = false, class Value>
  DEVICE Token best(Value value) const {
    uint64 most = 0;
    for_each<kWithNoise>([&](const Token& token) {
      most = max(most, uint64(sortable(value(token))) << 32 | ~uint32(token.index));
    });
    return at(~uint32(over_block(most, [](uint64 a, uint64 b) { return max(a, b); })));
  }

  // Keeps the `wanted` best, and their equals.
  DEVICE void keep(uint32 wanted) {
    __shared__ uint32 bins[kBins], found_bin, still_wanted;
    uint64 prefix = 0;
    for (int shift = 2 * kDigitBits; shift >= 0; shift -= kDigitBits) {
      const int high = kBins - 1 - 2 * threadIdx.x, low = high - 1;
      bins[high] = bins[low] = 0;
      __syncthreads();
      for_each([&](const Token& token) {
        const uint32 leading = sortable(token.score) >> shift;
        if (leading >> kDigitBits == prefix) atomicAdd(&bins[leading % kBins], 1);
      });
      __syncthreads();
      const uint32 above = prefix_sum(bins[high] + bins[low]);
      if (above < wanted && wanted <= above + bins[high] + bins[low]) {
        const bool is_high = wanted <= above + bins[high];
        found_bin = is_high ? high : low;
        still_wanted = wanted - above - (is_high ? 0 : bins[high]);
      }
      __syncthreads();
      prefix = prefix << kDigitBits | found_bin, wanted = still_wanted;
      least_ = from_sortable(prefix << shift);
      if (listed_ < 0) try_to_list();
    }
  }

 private:
  static DEVICE int* list() {
    __shared__ int indices[kShortList];
    return indices;
  }

  DEVICE void try_to_list() {
    __shared__ int length;
    if (threadIdx.x == 0) length = 0;
    __syncthreads();
    bool has_room = true;
    for_each([&](const Token& token) {
      const int place = has_room ? atomicAdd(&length, 1) : kShortList;
      if ((has_room = place < kShortList)) list()[place] = token.index;
    });
    __syncthreads();
    if (length <= kShortList) listed_ = length;
  }

  const float *const scores_, *const noise_;
  const int count_;
  int listed_ = -1;
  float least_ = -kInfinity;
};

DEVICE int draw(const Task& task, Candidates& candidates, float largest) {
  if (!(fabsf(largest) < kInfinity)) return -1;
  const float top_k = task.filters[0], top_p = task.filters[1];
  const float least = largest + logf(task.filters[2]);
  if (top_k < task.vocabulary) candidates.keep(top_k);
  const auto add = [](uint64 a, uint64 b) { return a + b; };
  Token winner = {-kInfinity, 1.f, -1};
  while (true) {
    winner = candidates.best<true>([&, cut = winner](const Token& token) {
      const bool runs = token.outranks(cut) && token.score >= least;
      return runs ? token.score - logf(token.noise) : -kInfinity;
    });
    if (top_p >= 1.f) return winner.index;
    uint64 all = 0, above = 0;
    candidates.for_each([&](const Token& token) {
      const uint64 mass = __expf(token.score - largest) * float(1ull << 40);
      all += mass, above += token.outranks(winner) ? mass : 0;
    });
    all = over_block(all, add), above = over_block(above, add);
    if (above == 0 || above < double(top_p) * all) return winner.index;
  }
}

extern "C" __global__ void __launch_bounds__(kThreads) sample(const Task task) {
  Candidates candidates(task);
  wait_for_previous_kernel();
  let_next_kernel_start();
  const Ranked best = Contest().best(task.classes.of(blockIdx.x));
  const float largest = from_sortable(best.value);
  const int index = isnan(largest) ? -1 : task.noise ? draw(task, candidates, largest) : best.index;
  if (threadIdx.x) return;
  task.tokens[blockIdx.x] = task.copy ? max(index, 0) : index;
  if (task.copy) task.copy[blockIdx.x] = index;
}
