// The kernel, included once for each instruction set. That file first defines:
//
//   LANES           float32 in a vector
//   ROWS            rows that share each load of x, in dots.h
//   PANEL_ROWS      the same in panels.h: two vectors of sums for each must fit in registers
//   CHAINS          independent sums in a chunk's dot product, which hide the FMA's latency
//   TARGET          the attribute that enables its instructions
//   Floats          its vector type
//   decode_codes    4 * LANES bytes of FP4, a chunk, to eight vectors
//   widen_halves    LANES float16 to a vector
//   spread_scales   a few scales to a vector, each over 2 or 4 lanes
//   add_lanes       the sum of a vector
//
// If its vectors hold pairs of bf16, four to a chunk, it also defines PAIRS, dot and add_product.
// If it has a quicker way than decode_scale, it defines decode_scales, which takes SCALES_AT_ONCE.
#include "decode.h"
#include "dots.h"
#include "expand.h"
#include "panels.h"
