// AVX2. A code's value has two bytes that are not zero, and a byte shuffle looks up each.
#ifdef __x86_64__
#include <immintrin.h>
#include <stdint.h>

#define LANES 8
#define ROWS 1
#define PANEL_ROWS 6
#define CHAINS 2
#define SCALES_AT_ONCE 16
#define TARGET __attribute__((target("avx2,fma,f16c")))
#define BYTES(...) _mm256_setr_epi8(__VA_ARGS__, __VA_ARGS__)

typedef __m256 Floats;

static inline TARGET void decode_codes(const uint8_t* codes, Floats* values) {
  const __m256i high =
      BYTES(0, 63, 63, 63, 64, 64, 64, 64, -128, -65, -65, -65, -64, -64, -64, -64);
  const __m256i low = BYTES(0, 0, -128, -64, 0, 64, -128, -64, 0, 0, -128, -64, 0, 64, -128, -64);
  // Unpacking spreads bytes over the lanes. This order sends each back to its own.
  const __m256i order = BYTES(0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15);
  const __m256i bytes = _mm256_shuffle_epi8(_mm256_loadu_si256((const __m256i*)codes), order);
  for (int odd = 0; odd < 2; ++odd) {
    const __m256i nibbles = _mm256_srli_epi16(bytes, 4 * odd) & _mm256_set1_epi8(15);
    const __m256i lows = _mm256_shuffle_epi8(low, nibbles);
    const __m256i highs = _mm256_shuffle_epi8(high, nibbles);
    const __m256i pairs[2] = {_mm256_unpacklo_epi8(lows, highs), _mm256_unpackhi_epi8(lows, highs)};
    for (int half = 0; half < 2; ++half) {
      values[4 * half + odd] = (Floats)_mm256_slli_epi32(pairs[half], 16);
      values[4 * half + odd + 2] = (Floats)(pairs[half] & _mm256_set1_epi32(-65536));
    }
  }
}

static inline TARGET Floats widen_halves(const void* halves) {
  return _mm256_cvtph_ps(_mm_loadu_si128(halves));
}

// The same values as decode_scale's. E4M3 goes by way of float16, as in decode_bytes.
static inline TARGET void decode_scales(const uint8_t* bytes, int block, float* scales) {
  for (int i = 0; i < SCALES_AT_ONCE; i += LANES) {
    const __m128i eight = _mm_loadl_epi64((const __m128i*)(bytes + i));
    if (block == 32) {
      const __m256i exponents = _mm256_cvtepu8_epi32(_mm_min_epu8(eight, _mm_set1_epi8(-2)));
      const __m256i bits = _mm256_slli_epi32(exponents, 23);
      _mm256_storeu_ps(scales + i, (Floats)_mm256_max_epi32(bits, _mm256_set1_epi32(1 << 22)));
    } else {
      const __m128i halves = _mm_slli_epi16(_mm_cvtepi8_epi16(eight), 7) & _mm_set1_epi16(~0x4000);
      _mm256_storeu_ps(scales + i, widen_halves(&halves) * 256);
    }
  }
}

static inline TARGET Floats spread_scales(const float* scales, int lanes_each) {
  const __m256i lanes = _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7);
  return _mm256_permutevar8x32_ps(_mm256_castps128_ps256(_mm_loadu_ps(scales)),
                                  _mm256_srli_epi32(lanes, lanes_each / 2));
}

static inline TARGET float add_lanes(Floats sums) {
  const __m128 four = _mm256_castps256_ps128(sums) + _mm256_extractf128_ps(sums, 1);
  return (four[0] + four[2]) + (four[1] + four[3]);
}

#include "kernel.h"

const InstructionSet kAvx2 = {LANES, multiply, multiply_panels, expand};
#endif
