// What both AVX-512 kernels share. They define TARGET first.
#pragma once

#include <immintrin.h>
#include <stdint.h>

#define LANES 16
#define ROWS 2
#define PANEL_ROWS 12
#define CHAINS 1

typedef __m512 Floats;

static inline TARGET Floats widen_halves(const void* halves) {
  return _mm512_cvtph_ps(_mm256_loadu_si256(halves));
}

static inline TARGET Floats spread_scales(const float* scales, int lanes_each) {
  const __m512i lanes = _mm512_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
  return _mm512_permutexvar_ps(_mm512_srli_epi32(lanes, lanes_each / 2),
                               _mm512_castps256_ps512(_mm256_loadu_ps(scales)));
}

static inline TARGET float add_lanes(Floats sums) { return _mm512_reduce_add_ps(sums); }
