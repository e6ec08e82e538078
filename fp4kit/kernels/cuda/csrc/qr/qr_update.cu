// Applies a panel's reflectors V to other columns C, on tensor cores. A CLUSTER of blocks takes 32
// columns, and its warps take turns at runs of 32 rows.
//
//     Y = V^T C        Z = what each reflector takes, given Y and those before it        C -= V Z
//
// Each float is split into two of TF32, and a product is three multiplies. Tensor cores round their
// sums towards zero, so each short chain starts afresh, and joins the total by a plain addition.
// Operands come straight from memory: a multiply does not care in which order it takes its K.
#include "qr/qr.cuh"

struct Task {
  Matrices factored, target;
  const Reflectors* reflectors;  // [batch, panels]
  int first;                     // the panel's row and column
  int first_target;
  int runs_beside;  // the kernel before it, which is the next panel's and so no input
};

template <int kCount>
struct Split {
  uint32 high[kCount], low[kCount];

  DEVICE void set(int i, float value) {
    high[i] = (__float_as_uint(value) + 0x1000) & ~0x1FFFu;
    low[i] = __float_as_uint(value - __uint_as_float(high[i]));
  }
};

// The small terms come first, while the sum is small too.
template <int kSteps>
DEVICE void multiply(float (&sums)[4], const Split<4> (&a)[kSteps], const Split<2> (&b)[kSteps]) {
#pragma unroll
  for (int i = 0; i < kSteps; ++i)
    mma_tf32(sums, a[i].low, b[i].high), mma_tf32(sums, a[i].high, b[i].low);
#pragma unroll
  for (int i = 0; i < kSteps; ++i) mma_tf32(sums, a[i].high, b[i].high);
}

DEVICE float item(const float4& quad, int i) {
  return i == 0 ? quad.x : i == 1 ? quad.y : i == 2 ? quad.z : quad.w;
}

// 32 rows of the reflectors and of the block's columns.
struct Run {
  const float* v;
  float* c;
  uint32 v_stride, c_stride;

  DEVICE float4 reflector(int index, int row) const { return quad_at(v + index * v_stride + row); }
  DEVICE float4& column(int index, int row) const { return quad_at(c + index * c_stride + row); }
};

// Lane 4g + t loads four rows from 4t on, of reflectors and columns g, g + 8, g + 16 and g + 24.
DEVICE void add_products(const Run& run, float (&y)[2][4][4]) {
  const int g = lane_index() / 4, t = lane_index() % 4;
  float4 v[2][4], c[2][4];
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    v[i / 4][i % 4] = run.reflector(i % 4 * 8 + g, i / 4 * 16 + 4 * t);
    c[i / 4][i % 4] = run.column(i % 4 * 8 + g, i / 4 * 16 + 4 * t);
  }
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    Split<4> a[2][2];
#pragma unroll
    for (int i = 0; i < 16; ++i)
      a[i / 8][i / 4 % 2].set(i % 4, item(v[half][i / 8 * 2 + i % 2], i / 2 % 4));
#pragma unroll
    for (int columns = 0; columns < 4; ++columns) {
      Split<2> b[2];
#pragma unroll
      for (int i = 0; i < 4; ++i) b[i / 2].set(i % 2, item(c[half][columns], i));
#pragma unroll
      for (int reflectors = 0; reflectors < 2; ++reflectors) {
        float sums[4] = {};
        multiply(sums, a[reflectors], b);
#pragma unroll
        for (int i = 0; i < 4; ++i) y[reflectors][columns][i] += sums[i];
      }
    }
  }
}

// C^T -= Z^T V^T. The rows are dealt to the multiplies so that a lane ends up with whole quads.
DEVICE void subtract(const Run& run, const Split<4> (&z)[2][4]) {
  const int g = lane_index() / 4, t = lane_index() % 4;
  float4 v[8];
  float c[2][4][4];  // by 16 columns, entry of a multiply's result, and row of the quad
  const auto quad = [&](int i) -> float4& { return run.column(i / 2 * 8 + g, i % 2 * 16 + 4 * t); };
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    v[i] = run.reflector(4 * i + t, g / 2 * 4 + g % 2 * 16);
    const float4 loaded = quad(i);
#pragma unroll
    for (int row = 0; row < 4; ++row) c[i / 4][i % 4][row] = item(loaded, row);
  }
#pragma unroll
  for (int row = 0; row < 4; ++row) {
    Split<2> b[4];
#pragma unroll
    for (int i = 0; i < 8; ++i) b[i / 2].set(i % 2, item(v[i], row));
#pragma unroll
    for (int columns = 0; columns < 2; ++columns) {
      float sums[4] = {};
      multiply(sums, z[columns], b);
#pragma unroll
      for (int i = 0; i < 4; ++i) c[columns][i][row] -= sums[i];
    }
  }
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const float* rows = c[i / 4][i % 4];
    quad(i) = {rows[0], rows[1], rows[2], rows[3]};
  }
}

using Square = float[kPanel][kPanel + 8];  // padded, so that fragments span all banks

// From Y to Z in place, by one warp with a column a lane. Q^T takes the first reflector first, and
// Q, which is BACKWARD, the last.
DEVICE void substitute(Square& y, const Square& products) {
  float z[kPanel];
#pragma unroll
  for (int i = 0; i < kPanel; ++i) z[i] = y[i][lane_index()];
#pragma unroll
  for (int step = 0; step < kPanel; ++step) {
    const int j = BACKWARD ? kPanel - 1 - step : step;
#pragma unroll
    for (int k = 0; k < kPanel; ++k) {
      if (!BACKWARD && k < j) z[j] -= products[j][k] * z[k];
    }
    z[j] *= products[j][j];
#pragma unroll
    for (int k = 0; k < kPanel; ++k) {
      if (BACKWARD && k < j) z[k] -= products[j][k] * z[j];
    }
  }
#pragma unroll
  for (int i = 0; i < kPanel; ++i) y[i][lane_index()] = z[i];
}

#if CLUSTER > 1
// Every block adds up all the parts in the same order, and so finds the same Z.
DEVICE void sum_over_cluster(const Square& part, Square& total) {
  sync_cluster();
  for (int i = threadIdx.x; i < kPanel * kPanel / 4; i += WARPS * kWarpSize) {
    float4 sum = {};
#pragma unroll
    for (int rank = 0; rank < CLUSTER; ++rank) {
      const float4 quad = read_from_block(rank, &part[i / 8][i % 8 * 4]);
      sum = {sum.x + quad.x, sum.y + quad.y, sum.z + quad.z, sum.w + quad.w};
    }
    quad_at(&total[i / 8][i % 8 * 4]) = sum;
  }
  arrive_in_cluster();
}
#endif

extern "C" __global__ void __launch_bounds__(WARPS* kWarpSize, 12 / WARPS)
    qr_update(const Task task) {
  __shared__ alignas(16) Square partials[WARPS], products;
  const int lane = lane_index(), g = lane / 4, t = lane % 4, warp = warp_index();
  const Reflectors& reflectors =
      task.reflectors[(uint64(blockIdx.y) * task.factored.columns + task.first) / kPanel];
  constexpr int kTurns = CLUSTER * WARPS;
  const int turn = blockIdx.x % CLUSTER * WARPS + warp;
  const uint32 stride = task.target.rows;
  const int runs = (task.target.rows - task.first) / kPanel;
  const auto run_at = [&](int index) -> Run {
    const int row = task.first + index * kPanel;
    float* c = task.target.column(task.first_target + blockIdx.x / CLUSTER * kPanel) + row;
    if (index == 0) return {reflectors.top[0], c, kPanel, stride};
    return {task.factored.column(task.first) + row, c, stride, stride};
  };
  // That panel let this kernel start only once the kernels before it had ended.
  task.runs_beside ? __threadfence() : wait_for_previous_kernel();
  let_next_kernel_start();
  // A spare row of blocks makes the end of this kernel stand for the panel's too.
  if (task.runs_beside && blockIdx.y + 1 == gridDim.y) {
    if (blockIdx.x == 0) wait_for_previous_kernel();
    return;
  }
  for (int i = threadIdx.x; i < kPanel * kPanel / 4; i += WARPS * kWarpSize) {
    copy_async_or_zero(&products[i / 8][i % 8 * 4], &reflectors.products[i / 8][i % 8 * 4], true);
  }
  commit_copies();

  float y[2][4][4] = {};
#pragma unroll 1
  for (int run = turn; run < runs; run += kTurns) add_products(run_at(run), y);
#pragma unroll
  for (int i = 0; i < 32; ++i) {
    const int rows = i / 16, columns = i / 4 % 4, entry = i % 4;
    partials[warp][rows * 16 + entry / 2 * 8 + g][columns * 8 + 2 * t + entry % 2] =
        y[rows][columns][entry];
  }
  wait_for_copies<0>();
  __syncthreads();
  for (int row = warp; row < kPanel; row += WARPS) {
#pragma unroll
    for (int other = 1; other < WARPS; ++other)
      partials[0][row][lane] += partials[other][row][lane];
  }
  Square& total = partials[CLUSTER > 1];
#if CLUSTER > 1
  sum_over_cluster(partials[0], total);
#endif
  __syncthreads();
  if (warp == 0) substitute(total, products);
  __syncthreads();

  Split<4> z[2][4];
#pragma unroll
  for (int i = 0; i < 32; ++i) {
    const int columns = i / 16, step = i / 4 % 4, entry = i % 4;
    z[columns][step].set(entry,
                         total[step * 8 + entry / 2 * 4 + t][columns * 16 + entry % 2 * 8 + g]);
  }
#if CLUSTER > 1
  wait_for_cluster();  // which may still be reading this block's Y
#endif
  // From the end, which is likeliest to be in the cache still.
#pragma unroll 1
  for (int run = runs - 1 - turn; run >= 0; run -= kTurns) subtract(run_at(run), z);
}
