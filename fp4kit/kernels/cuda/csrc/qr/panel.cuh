// Householder QR of one panel, in registers. A warp holds WARP_ROWS rows of it.
//
//           column 0 .. j .. 31
//            +---------+-------+      For each column j, its lanes show it to the warp, which takes
//    warp 0  | \   R   |       |      every column's product with it: the norm for column j, the
//            |  \------+-------+      update for the columns after, and for those before what
//            +---------+-------+      qr_update.cu needs to apply the reflectors as a block. One
//    warp 1  |    V    | to do |      sum over the warps a column is all that they share.
//            +---------+-------+
//
// The blocks along grid.x share a tall panel. They are a CLUSTER, or if SPREAD they write to each
// other through global memory. Those must all be resident at once, so that launch is cooperative.
#pragma once

#include "qr/slab.cuh"

// Against columns scaled to one, less than this under the diagonal is nothing, and would underflow.
constexpr float kLeastSquares = 1e-30f;

// Where the blocks of a SPREAD panel write to each other.
struct Post {
  uint64* letters;  // [batch, 2, most_blocks + 1, kPanel], zero before the first panel
  int most_blocks, first_column;
};

struct Shared {
  // By the round's parity, or the stage if SPREAD, so that one barrier a stage is enough.
  float sums[2][WARPS][kPanel], pivot_row[2][kPanel];
  float r[kPanel][kPanel];
#if CLUSTER > 1
  float4 inbox[2][CLUSTER][kPanel];
  Barrier delivered[2];
#endif
};

// For the lane's column: its product with the pivot column under the diagonal, and its entry in the
// pivot's row.
struct Products {
  float below, in_row;
};

DEVICE Products sum_over_warps(Products mine, int side, Shared& shared) {
  const int lane = lane_index(), warp = threadIdx.x / kWarpSize;
  shared.sums[side][warp][lane] = mine.below;
  if (warp == 0) shared.pivot_row[side][lane] = mine.in_row;
  __syncthreads();
  float sums[4] = {};
#pragma unroll
  for (int other = 0; other < WARPS; ++other) sums[other % 4] += shared.sums[side][other][lane];
  return {(sums[0] + sums[1]) + (sums[2] + sums[3]), shared.pivot_row[side][lane]};
}

// A letter is a value and its round's number in one word, so that it needs no fence.
DEVICE Products sum_over_blocks(Products mine, int round, const Post& post, Shared& shared) {
  const int warp = threadIdx.x / kWarpSize;
  const uint64 stamp = 2 * post.first_column + round + 1;
  volatile uint64* letters =
      post.letters + (blockIdx.y * 2 + round % 2) * (post.most_blocks + 1) * kPanel + lane_index();
  const auto send = [&](int box, float value) {
    letters[box * kPanel] = stamp << 32 | __float_as_uint(value);
  };
  if (warp == 0) send(blockIdx.x, mine.below);
  if (warp == 0 && blockIdx.x == 0) send(post.most_blocks, mine.in_row);

  Products theirs = {};
  for (int block = warp; block < gridDim.x; block += WARPS) {
    uint64 below, in_row;
    do {
      below = letters[block * kPanel];
      in_row = block == 0 ? letters[post.most_blocks * kPanel] : below;
    } while (below >> 32 != stamp || in_row >> 32 != stamp);
    theirs.below += __uint_as_float(below);
    if (block == 0) theirs.in_row = __uint_as_float(in_row);
  }
  return sum_over_warps(theirs, 1, shared);
}

#if CLUSTER > 1
// Warp i sends the block's sum to block i, and every warp adds up what its own block receives.
DEVICE Products sum_over_cluster(Products mine, int round, Shared& shared) {
  auto& inbox = shared.inbox[round % 2];
  Barrier& delivered = shared.delivered[round % 2];
  const int lane = lane_index(), warp = threadIdx.x / kWarpSize;
  const float letter[4] = {mine.below, mine.in_row};
  if (warp < CLUSTER) send_to_block(warp, &inbox[blockIdx.x][lane], 0, letter, delivered);
  if (threadIdx.x == 0) delivered.arrive_and_expect(sizeof(inbox));
  delivered.wait(round / 2 % 2);
  Products all = {0.f, inbox[0][lane].y};
#pragma unroll
  for (const auto& block : inbox) all.below += block[lane].x;
  return all;
}
#endif

DEVICE Products sum_over_panel(Products mine, int round, const Post& post, Shared& shared) {
  mine = sum_over_warps(mine, SPREAD ? 0 : round % 2, shared);
#if CLUSTER > 1
  return sum_over_cluster(mine, round, shared);
#else
  return SPREAD ? sum_over_blocks(mine, round, post, shared) : mine;
#endif
}

// Each column's sum of squares times `factor`, for one under 2, to far more than a float's digits:
// the coarse parts add up exactly. It takes two rounds.
DEVICE double exact_squares(const Slab& slab, double factor, int round, const Post& post,
                            Shared& shared) {
  const auto square = [&](int octet, int i) { return double(slab.a[octet][i]) * slab.a[octet][i]; };
  const double mine = Slab::sum_columns<double>(square) * factor * factor;
  const float coarse = rintf(float(mine) * 65536.f) / 65536.f, fine = mine - coarse;
  const double total = sum_over_panel({coarse}, round, post, shared).below;
  return total + sum_over_panel({fine}, round + 1, post, shared).below;
}

// From u under the diagonal to v, and returns tau. The reflector is as far from orthogonal as tau
// is from 2 / |v|^2. So v is first stretched, by about a rounding, to where that is a float.
DEVICE float to_reflector(Slab& slab, float head, int round, const Post& post, Shared& shared) {
  double factor = head == 0.f ? 0. : 1. / head;
  const double squares = exact_squares(slab, factor, round, post, shared);
  const double wanted = 2. / float(2. / (1. + squares)) - 1.;
  if (squares > 0.25) factor *= 0.5 + 0.5 * wanted / squares;  // a shorter v would move too far
  const float rounded = factor, rest = factor - rounded;
#pragma unroll
  for (int octet = 0; octet < kOctets; ++octet) {
    const float high = Slab::of_column(rounded, octet), low = Slab::of_column(rest, octet);
#pragma unroll
    for (float& value : slab.a[octet]) value = fmaf(value, high, value * low);
  }
  const float tau = 2. / (1. + exact_squares(slab, 1., round + 2, post, shared));
  return head == 0.f ? 0.f : tau;
}

// The reflectors so far. A finished column stays as it was, until it is divided by its head.
struct Factoring {
  Slab slab = {};
  float own_head = 0.f, own_inverse = 0.f;

  // Reflects column j, which lies in `octet`, and returns its products with the earlier reflectors.
  DEVICE float reflect(int octet, int j, bool has_diagonal, const Post& post, Shared& shared) {
    const int lane = lane_index();
    float pivot[kLaneRows];
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) {
      pivot[i] = __shfl_sync(~0u, slab.a[octet][i], j % 8, 8);
      if (i < kPanel / 4 && has_diagonal && Slab::row(i) <= j) pivot[i] = 0.f;
    }
    Products products = {};
    if (has_diagonal) products.in_row = slab.entries(octet, j);
    products.below =
        Slab::sum_columns<float>([&](int k, int i) { return slab.a[k][i] * pivot[i]; });
    products = sum_over_panel(products, j, post, shared);

    // The reflector is u / head, for u = (head, the pivot column under the diagonal).
    const float squares = __shfl_sync(~0u, products.below, j);
    const float alpha = __shfl_sync(~0u, products.in_row, j);
    const bool is_identity = squares < kLeastSquares;
    const float beta =
        is_identity ? alpha : -copysignf(root_of_normal(alpha * alpha + squares), alpha);
    const float head = alpha - beta, with_u = products.below + head * products.in_row;
    const float factor = lane > j && !is_identity ? divide_normals(with_u, beta * head) : 0.f;
#pragma unroll
    for (int later = octet; later < kOctets; ++later) {
      const float own = Slab::of_column(factor, later);
#pragma unroll
      for (int i = 0; i < kLaneRows; ++i) slab.a[later][i] += own * pivot[i];
    }

    const float inverse = is_identity ? 0.f : __fdividef(1.f, head);
    if (lane == j) own_head = is_identity ? 0.f : head, own_inverse = inverse;
    if (has_diagonal) shared.r[j][lane] = lane == j ? beta : products.in_row + factor * head;
    return with_u * inverse * own_inverse;
  }
};

// Writes the top of V, and puts R in its place.
DEVICE void finish_diagonal(Slab& slab, int steps, Reflectors& reflectors, const Shared& shared) {
  __syncwarp();
  Slab::for_each_quad(kPanel, [&](int octet, int first) {
    const int column = Slab::column(octet);
    float* quad = slab.a[octet] + first;
    const auto unit = [&](int i) { return Slab::row(first + i) == column ? 1.f : quad[i]; };
    quad_at(&reflectors.top[column][Slab::row(first)]) = {unit(0), unit(1), unit(2), unit(3)};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int row = Slab::row(first + i);
      if (row <= column && row < steps) quad[i] = shared.r[row][column];
    }
  });
  for (int j = steps; j < kPanel; ++j) reflectors.products[j][lane_index()] = 0.f;
}

// Factors the first `steps` columns of the slab in place, and returns each column's tau.
DEVICE float factor_panel(Factoring& factoring, int steps, bool has_diagonal,
                          Reflectors& reflectors, const Post& post, Shared& shared) {
  const int lane = lane_index();
#pragma unroll
  for (int octet = 0; octet < kOctets; ++octet) {
#pragma unroll 1
    for (int j = 8 * octet; j < min(8 * octet + 8, steps); ++j) {
      const float product = factoring.reflect(octet, j, has_diagonal, post, shared);
      if (has_diagonal) reflectors.products[j][lane] = product;
    }
  }

#pragma unroll
  for (int i = 0; i < kPanel; ++i) {
    if (has_diagonal && Slab::row(i % 8) <= Slab::column(i / 8))
      factoring.slab.a[i / 8][i % 8] = 0.f;
  }
  const float tau = to_reflector(factoring.slab, factoring.own_head, steps, post, shared);
  if (has_diagonal) {
    finish_diagonal(factoring.slab, steps, reflectors, shared);
    reflectors.products[lane][lane] = tau;
  }
  return tau;
}
