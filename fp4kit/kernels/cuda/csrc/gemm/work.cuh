// Which part of a GEMM falls to this block. A job is a block of rows times a block of tokens.
//
// As a rule the grid has a block for each job, or a cluster whose blocks split its K:
//
// grid.x: the SPLIT_K blocks of a cluster, times a band of token blocks.
// grid.y: row blocks.
// grid.z: bands. Blocks that run together then share both their tokens and their weights in L2.
//
// With STREAM_K the blocks are persistent. They take whole jobs in that same order, and then an
// equal share of the stages of the jobs that are left. finish_gemm.cu adds up the parts of those.
//
//     job      |  0  |  1  |  2  |  3  |  4  |
//     block    |  0  |  1  |  2  | 0 |1|1| 2 |
//     slot                       | 0 |1|2| 3 |      of the sums that a block leaves
//
// With MULTICAST, each two neighbours in grid.y are a pair: they lie in one cluster and share their
// loads of x. Stream-K counts a pair as one block, and grid.y is then just the pair.
#pragma once

#include "gemm/problem.cuh"

DEVICE int place_in_pair() { return blockIdx.y % MULTICAST; }

// The cluster's rank for the block that has these rows and that part of K.
DEVICE int cluster_rank(int part_of_k) { return place_in_pair() * SPLIT_K + part_of_k; }

struct Job {
  uint32 row_block, token_block;

  static DEVICE Job of_block() {
    return {blockIdx.y, blockIdx.z * (gridDim.x / SPLIT_K) + blockIdx.x / SPLIT_K};
  }

  static DEVICE Job numbered(const Problem::StreamK& plan, uint32 number) {
    const uint32 first = number / (plan.band * plan.row_blocks) * plan.band;
    const uint32 band = min(plan.band, plan.token_blocks - first);
    number -= first * plan.row_blocks;
    return {number / band * MULTICAST + place_in_pair(), first + number % band};
  }
};

struct Work {
  int part_of_k;  // of SPLIT_K
  int part, rows;
  int first_token, tokens;
  int first_tile, tiles;  // of each way
  int tiles_before;       // those of the experts before this block's
  bool reads_weights_alone;

  DEVICE Work(const Problem& problem, Job job, int job_tokens = TOKENS) {
    part_of_k = blockIdx.x % SPLIT_K;
    part = 0;
#pragma unroll
    for (int i = 1; i < PARTS / kWays; ++i) part += job.row_block >= problem.shares[i].first_block;
    const Problem::Share& share = problem.shares[part];
    rows = share.rows;
    // Tiles are dealt as evenly as can be: a block gets kTilesPerWay of them at most.
    const uint32 all_tiles = ceil_div(rows, kTileRows), block = job.row_block - share.first_block;
    first_tile = block * all_tiles / share.blocks;
    tiles = (block + 1) * all_tiles / share.blocks - first_tile;

    if constexpr (GROUPED) {
      // Even the choice of weights comes from an earlier kernel, so nothing can load early.
      wait_for_previous_kernel();
      const Assignment assignment = problem.table[job.token_block];
      first_token = assignment.first_token, tokens = assignment.tokens;
      tiles_before = assignment.expert * all_tiles;
      reads_weights_alone = tokens < TOKENS;
    } else {
      first_token = job.token_block * job_tokens;
      tokens = min(problem.tokens - first_token, job_tokens);
      tiles_before = 0;
      reads_weights_alone = problem.tokens <= TOKENS;
    }
  }

  DEVICE int first_stored_tile() const { return tiles_before + first_tile; }
};

// The stages of one job that this block multiplies. No block is left without one.
template <int kStagePieces>
class Span {
  static_assert(!STREAM_K || (SPLIT_K == 1 && !GROUPED));

 public:
  int begin, end;

  DEVICE Span(const Problem& problem) : plan_(problem.stream_k), job_(blockIdx.x) {
    if constexpr (STREAM_K) {
      begin = 0, end = plan_.job_stages;
      if (is_shared()) start_share();
    } else {
      const uint32 all = ceil_div(problem.pieces, kStagePieces), rank = blockIdx.x % SPLIT_K;
      begin = rank * all / SPLIT_K, end = (rank + 1) * all / SPLIT_K;
    }
  }

  DEVICE Job job() const { return STREAM_K ? Job::numbered(plan_, job_) : Job::of_block(); }
  DEVICE bool is_shared() const { return STREAM_K && job_ >= plan_.whole_jobs; }

  // Where the sums of a shared job go, or null for a whole one.
  DEVICE float4* slot() const {
    const uint32 index = (blockIdx.x + job_ - plan_.whole_jobs) * MULTICAST + place_in_pair();
    return is_shared() ? plan_.sums + index * (TILES * kTokenGroups * kWarpSize) : nullptr;
  }

  // Moves on to this block's next job, if it has one.
  DEVICE bool advance() {
    if constexpr (!STREAM_K) return false;
    if (is_shared()) {
      ++job_, begin = 0, end = end_of_share();
      return end > 0;
    }
    job_ += gridDim.x;
    if (!is_shared()) return true;
    start_share();
    return blockIdx.x < plan_.sharers;
  }

 private:
  // Counted over all the shared jobs.
  DEVICE uint32 first_stage_of(uint32 block) const {
    return block * plan_.shared_jobs * plan_.job_stages / plan_.sharers;
  }

  DEVICE void start_share() {
    const uint32 first = first_stage_of(blockIdx.x);
    job_ = plan_.whole_jobs + first / plan_.job_stages;
    begin = first % plan_.job_stages, end = end_of_share();
  }

  DEVICE int end_of_share() const {
    const int before = (job_ - plan_.whole_jobs) * plan_.job_stages;
    return min(int(first_stage_of(blockIdx.x + 1)) - before, plan_.job_stages);
  }

  const Problem::StreamK& plan_;
  int job_;
};

// Where one of the eight row pairs of a multiplied tile comes from. If paired, the tile is half a
// tile of gates over the same half of ups, so that a warp ends up with both.
struct Origin {
  int way, tile, pair;

  DEVICE Origin(int multiplied_tile, int multiplied_pair)
      : way(kPaired ? multiplied_pair / 4 : 0),
        tile(multiplied_tile / kWays),
        pair(kPaired ? multiplied_tile % 2 * 4 + multiplied_pair % 4 : multiplied_pair) {}

  // Its tile's place in a stage.
  DEVICE int slot() const { return way * kTilesPerWay + tile; }
};
