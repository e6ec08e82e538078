// Any little-endian processor, through the compiler's own vectors. It builds each float's bits.
#include <stdint.h>
#include <string.h>

#define LANES 4
#define ROWS 1
#define PANEL_ROWS 6
#define CHAINS 1
#define TARGET

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "codes are read as little-endian words");

typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef uint32_t Bits __attribute__((vector_size(4 * LANES)));

static inline void decode_codes(const uint8_t* codes, Floats* values) {
  Bits words;
  memcpy(&words, codes, sizeof words);
  for (int j = 0; j < 8; ++j) {
    const Bits top = words << (28 - 4 * j), magnitude = (top & 0x70000000) >> 6;
    // Read as a normal number, v is right from 1 on. For 0 and 0.5 the smaller 2v - 1 is.
    const Floats normal = (Floats)(magnitude + (126 << 23)), small = normal + normal - 1;
    const Bits is_small = (Bits)(small < normal);
    values[j] =
        (Floats)(((Bits)small & is_small) | ((Bits)normal & ~is_small) | (top & 0x80000000));
  }
}

// Of finite numbers. A subnormal one is read with a leading 1, which is then taken away.
static inline Floats widen_halves(const void* halves) {
  uint16_t narrow[LANES];
  memcpy(narrow, halves, sizeof narrow);
  const Bits bits = {narrow[0], narrow[1], narrow[2], narrow[3]};
  const Bits is_subnormal = (Bits)((bits & 0x7C00) == 0);
  const Floats value = (Floats)(((bits & 0x7FFF) << 13) + (112 << 23) + (is_subnormal & 1 << 23));
  return (Floats)((Bits)(value - (Floats)(is_subnormal & 113 << 23)) | (bits & 0x8000) << 16);
}

static inline Floats spread_scales(const float* scales, int lanes_each) {
  return (Floats){scales[0], scales[0], scales[2 / lanes_each], scales[2 / lanes_each]};
}

static inline float add_lanes(Floats sums) { return (sums[0] + sums[2]) + (sums[1] + sums[3]); }

#include "kernel.h"

const InstructionSet kPortable = {LANES, multiply, multiply_panels, expand};
