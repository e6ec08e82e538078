// AVX-512 for bf16 inputs: each instruction decodes or multiplies twice as many weights, still
// summing in float32. Lane i of vector j holds the pair of columns 8i + j and 8i + j + 4.
#ifdef __x86_64__
#define TARGET __attribute__((target("avx512f,avx512bw,avx512vl,avx512bf16,fma")))
#define PAIRS
#include "avx512.h"

#define MAGNITUDES 0x0000, 0x3F00, 0x3F80, 0x3FC0, 0x4000, 0x4040, 0x4080, 0x40C0
#define NEGATIVES 0x8000, 0xBF00, 0xBF80, 0xBFC0, 0xC000, 0xC040, 0xC080, 0xC0C0

static inline TARGET void decode_codes(const uint8_t* codes, Floats* values) {
  // Twice over, because the shuffle reads a fifth bit, which is the next code's.
  static const uint16_t table[32] = {MAGNITUDES, NEGATIVES, MAGNITUDES, NEGATIVES};
  const __m512i words = _mm512_loadu_si512(codes);
  for (int j = 0; j < 4; ++j) {
    const __m512i indices = _mm512_srli_epi16(words, 4 * j);
    values[j] = (Floats)_mm512_permutexvar_epi16(indices, _mm512_loadu_si512(table));
  }
}

static inline TARGET Floats dot(const Floats* values, const Floats* x) {
  Floats sum = {0};
  for (int j = 0; j < 4; ++j) sum = _mm512_dpbf16_ps(sum, (__m512bh)values[j], (__m512bh)x[j]);
  return sum;
}

static inline TARGET Floats add_product(Floats sums, Floats x, float pair) {
  return _mm512_dpbf16_ps(sums, (__m512bh)x, (__m512bh)_mm512_set1_ps(pair));
}

#include "kernel.h"

const InstructionSet kAvx512Bf16 = {LANES, multiply, multiply_panels, NULL, &kAvx512};
#endif
