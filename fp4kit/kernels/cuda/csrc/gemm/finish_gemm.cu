// Ends a GEMM under Stream-K: adds up the sums that its blocks left, in the order of K, and runs
// the epilogue. A block takes TOKENS tokens of one shared job, and a warp one tile of those.
#include "gemm/epilogue.cuh"

constexpr int kLoadsInFlight = 4;

// The inverse of Span's first_stage_of.
DEVICE int block_of_stage(const Problem::StreamK& plan, uint32 stage) {
  return ((stage + 1) * plan.sharers - 1) / (plan.shared_jobs * plan.job_stages);
}

extern "C" __global__ void __launch_bounds__(TILES* kWarpSize)
    finish_gemm(const __grid_constant__ Problem problem) {
  let_next_kernel_start();
  const Problem::StreamK& plan = problem.stream_k;
  const int job = blockIdx.y / MULTICAST, skipped = blockIdx.x * TOKENS, tile = warp_index();
  Work work(problem, Job::numbered(plan, plan.whole_jobs + job), plan.job_tokens);
  work.first_token += skipped, work.tokens = min(work.tokens - skipped, TOKENS);
  if (work.tokens <= 0) return;

  Epilogue<TILES, 1> epilogue(problem, work, tile);
  const int first = job + block_of_stage(plan, job * plan.job_stages);
  const int last = job + block_of_stage(plan, (job + 1) * plan.job_stages - 1);
  const int groups = ceil_div(plan.job_tokens, 8);
  const float4* own = plan.sums +
                      ((place_in_pair() * TILES + tile) * groups + skipped / 8) * kWarpSize +
                      lane_index();
  wait_for_previous_kernel();
  epilogue.load_operands();

  float sums[kTokenGroups][4] = {};
#pragma unroll 1
  for (int start = first; start <= last; start += kLoadsInFlight) {
    float4 parts[kLoadsInFlight][kTokenGroups] = {};
#pragma unroll
    for (int i = 0; i < kLoadsInFlight * kTokenGroups; ++i) {
      const int slot = start + i / kTokenGroups, group = i % kTokenGroups;
      if (slot > last || group * 8 >= work.tokens) continue;
      parts[i / kTokenGroups][group] = own[(slot * MULTICAST * TILES * groups + group) * kWarpSize];
    }
#pragma unroll
    for (int i = 0; i < kLoadsInFlight * kTokenGroups; ++i) {
      const float4 part = parts[i / kTokenGroups][i % kTokenGroups];
      float* sum = sums[i % kTokenGroups];
      sum[0] += part.x, sum[1] += part.y, sum[2] += part.z, sum[3] += part.w;
    }
  }
  epilogue.finish_tile(sums);
}
