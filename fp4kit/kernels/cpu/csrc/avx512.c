// AVX-512. All 16 values fit one register, so a single shuffle turns nibbles into floats.
#ifdef __x86_64__
#include <immintrin.h>
#include <stdint.h>

#define LANES 16
#define ROWS 2
#define TARGET __attribute__((target("avx512f,avx512bw,avx512vl,fma")))

typedef __m512 Floats;

static inline TARGET void decode_codes(const uint8_t* codes, Floats* values) {
  const __m512 table = {0, .5f, 1, 1.5f, 2, 3, 4, 6, -0.f, -.5f, -1, -1.5f, -2, -3, -4, -6};
  const __m512i words = _mm512_loadu_si512(codes);
  for (int j = 0; j < 8; ++j) {
    values[j] = _mm512_permutexvar_ps(_mm512_srli_epi32(words, 4 * j), table);
  }
}

static inline TARGET Floats spread_scales(const float* scales, int lanes_each) {
  const __m512i lanes = _mm512_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
  return _mm512_permutexvar_ps(_mm512_srli_epi32(lanes, lanes_each / 2),
                               _mm512_castps256_ps512(_mm256_loadu_ps(scales)));
}

static inline TARGET float add_lanes(Floats sums) { return _mm512_reduce_add_ps(sums); }

#include "kernel.h"

const InstructionSet kAvx512 = {LANES, multiply, expand};
#endif
