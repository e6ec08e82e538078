// A warp's WARP_ROWS rows of a panel. Lane 8g + c holds columns c, c + 8, c + 16 and c + 24, and of
// every 16 rows the four from 4g on. So few values cross between lanes for a column's product.
//
// What there is one of for each column, lane j has for column j.
#pragma once

#include "qr/qr.cuh"

constexpr int kLaneRows = WARP_ROWS / 4, kOctets = kPanel / 8;

struct Slab {
  float a[kOctets][kLaneRows];

  static DEVICE int column(int octet) { return 8 * octet + lane_index() % 8; }
  static DEVICE int row(int i) { return i / 4 * 16 + lane_index() / 8 * 4 + i % 4; }
  static DEVICE float of_column(float each, int octet) {
    return __shfl_sync(~0u, each, column(octet));
  }

  // Calls `body` with an octet and the first of four rows, for those below `rows`.
  template <class Body>
  static DEVICE void for_each_quad(int rows, Body body) {
#pragma unroll
    for (int i = 0; i < kOctets * kLaneRows; i += 4) {
      if (i % kLaneRows * 4 < rows) body(i / kLaneRows, i % kLaneRows);
    }
  }

  // Each column's sum of `term(octet, i)` over the rows.
  template <class Number, class Term>
  static DEVICE Number sum_columns(Term term) {
    Number sums[kOctets] = {};
#pragma unroll
    for (int i = 0; i < kOctets * kLaneRows; ++i)
      sums[i % kOctets] += term(i % kOctets, i / kOctets);
    const auto fold = [](Number low, Number high, int bit) {
      const bool is_high = lane_index() & bit;
      return (is_high ? high : low) + __shfl_xor_sync(~0u, is_high ? low : high, bit);
    };
    return fold(fold(sums[0], sums[1], 8), fold(sums[2], sums[3], 8), 16);
  }

  // Row j of each column, for a j in `octet`. No register is named at run time.
  DEVICE float entries(int octet, int j) const {
    float found = 0.f;
#pragma unroll
    for (int each = 0; each < kOctets; ++each) {
      const float* quad = a[each] + octet / 2 * 4;
      const float own = j & 2 ? (j & 1 ? quad[3] : quad[2]) : (j & 1 ? quad[1] : quad[0]);
      const float moved = __shfl_sync(~0u, own, j % 16 / 4 * 8 + lane_index() % 8);
      if (lane_index() / 8 == each) found = moved;
    }
    return found;
  }
};
