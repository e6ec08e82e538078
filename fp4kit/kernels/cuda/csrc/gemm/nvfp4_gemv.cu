// A batch of NVFP4 matrices times NVFP4 vectors, both in standard bytes. Each of a block's TEAMS
// takes ROWS rows of one matrix, and its THREADS take turns along K at BLOCKS blocks of 16 values.
//
// Twice a code is a small integer, so a block's product is exact in dp4a. One byte permute looks up
// four codes in a table of magnitudes, and gives zero for those with the sign bit set. A second,
// with the signs flipped, gives those.
#include "common/ptx.cuh"

constexpr int kWarps = THREADS / kWarpSize;

// Strides are in bytes.
struct Operand {
  const uint8* bytes;
  long long row_stride, batch_stride;

  template <class Item>
  DEVICE const Item* row(int index) const {
    return reinterpret_cast<const Item*>(bytes + blockIdx.y * batch_stride + index * row_stride);
  }
};

struct Task {
  Operand a, b, a_scales, b_scales;
  uint16* c;  // [batch, rows]
  int rows, chunks;
};

struct alignas(8 * BLOCKS) Codes {
  uint32 words[BLOCKS][2];
};

struct alignas(BLOCKS) Scales {
  uint8 bytes[BLOCKS];
};

// Twice the 16 codes of a block, as bytes: value = positive - negative.
struct Block {
  uint32 positive[4], negative[4];

  DEVICE Block(const uint32 (&words)[2]) {
    constexpr uint32 kLow = 0x03020100, kHigh = 0x0C080604;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32 codes = words[i / 2] >> i % 2 * 16;
      positive[i] = permute_bytes(kLow, kHigh, codes);
      negative[i] = permute_bytes(kLow, kHigh, codes ^ 0x8888);
    }
  }
};

extern "C" __global__ void __launch_bounds__(TEAMS* THREADS)
    nvfp4_gemv(const __grid_constant__ Task task) {
  const int team = TEAMS > 1 ? threadIdx.x / THREADS : 0, thread = threadIdx.x - team * THREADS;
  const int first_row = (blockIdx.x * TEAMS + team) * ROWS;
  const auto row = [&](int i) { return min(first_row + i, task.rows - 1); };
  // Even if the previous kernel is still writing these, L2 cannot go stale.
  const auto prefetch = [&](int chunk) {
    if (chunk >= task.chunks) return;
#pragma unroll
    for (int i = 0; i < ROWS; ++i) {
      prefetch_to_l2(task.a.row<Codes>(row(i)) + chunk);
      prefetch_to_l2(task.a_scales.row<Scales>(row(i)) + chunk);
    }
  };
  prefetch(thread);
  wait_for_previous_kernel();
  let_next_kernel_start();

  float sums[ROWS] = {};
#pragma unroll 1
  for (int chunk = thread; chunk < task.chunks; chunk += THREADS) {
    Codes a[ROWS];
    Scales a_scales[ROWS];
#pragma unroll
    for (int i = 0; i < ROWS; ++i) {
      a[i] = task.a.row<Codes>(row(i))[chunk],
      a_scales[i] = task.a_scales.row<Scales>(row(i))[chunk];
    }
    prefetch(chunk + THREADS);
    const Codes b = task.b.row<Codes>(0)[chunk];
    const Scales b_scales = task.b_scales.row<Scales>(0)[chunk];
#pragma unroll
    for (int block = 0; block < BLOCKS; ++block) {
      const Block vector(b.words[block]);
      const float vector_scale = widen_e4m3(b_scales.bytes[block]);
      int values[4];
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        // The top bits keep a borrow within its byte.
        values[j] = ((vector.positive[j] | 0x80808080) - vector.negative[j]) ^ 0x80808080;
      }
#pragma unroll
      for (int i = 0; i < ROWS; ++i) {
        const Block matrix(a[i].words[block]);
        int positive = 0, negative = 0;
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          positive = __dp4a(int(matrix.positive[j]), values[j], positive);
          negative = __dp4a(int(matrix.negative[j]), values[j], negative);
        }
        sums[i] += (positive - negative) * (widen_e4m3(a_scales[i].bytes[block]) * vector_scale);
      }
    }
  }

  __shared__ float partials[TEAMS * kWarps][ROWS];
#pragma unroll
  for (int i = 0; i < ROWS; ++i) {
    const float sum = sum_over_lanes<1, kWarpSize>(sums[i]);
    if (lane_index() == 0) partials[threadIdx.x / kWarpSize][i] = sum;
  }
  kWarps > 1 ? __syncthreads() : __syncwarp();
  if (thread >= ROWS || first_row + thread >= task.rows) return;
  float total = 0.f;
#pragma unroll
  for (int warp = 0; warp < kWarps; ++warp) total += partials[team * kWarps + warp][thread];
  task.c[uint64(blockIdx.y) * task.rows + first_row + thread] = Float16::round(total / 4, 0.f);
}
