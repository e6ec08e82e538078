// From the shuffled layout (drawn in layout.py) to the A operand of a tensor-core multiply.
//
// A code's bits, dropped into a 16-bit float's sign, lowest exponent bits and top mantissa bit,
// are worth code * 2^-126 in bf16 and code * 2^-14 in fp16. One multiply by the block's scale,
// raised as high as the type allows, finishes a pair of weights exactly. The power of two that
// is left over, kCorrection, is applied in float32 at the end.
#pragma once

#include "ptx.cuh"

constexpr int kTileRows = 16;
constexpr int kPieceColumns = 64;
constexpr int kStepsPerPiece = 4;  // a step is the 16 columns of one multiply

constexpr int kChunksPerRow = kPieceColumns * sizeof(uint16) / sizeof(uint4);

// Bytes `which` and `which + 2` of a word, moved to bit kShift of each half.
template <int kShift, uint32 kMask>
DEVICE uint32 place_bytes(uint32 word, int which) {
  const int shift = kShift - 8 * which;
  return (shift >= 0 ? word << shift : word >> -shift) & (kMask << kShift) * 0x10001u;
}

struct Nvfp4 {
  static constexpr bool kHasMultipliers = true;
  static constexpr int kBlocksPerPiece = 4;

  template <class Activation>
  static constexpr float kCorrection = Activation::kIsBfloat ? 256.f : 128.f;

  // E4M3's bits under the type's own are a scaled-down copy, zero and subnormals included.
  template <class Activation>
  static DEVICE uint32 scale_pair(uint32 word, int which) {
    if constexpr (Activation::kIsBfloat) {
      constexpr uint32 kTwoTo119 = 0x7B007B00;
      const uint32 tiny = place_bytes<4, 0x7F>(word, which);  // scale * 2^-120
      return Activation::multiply(Activation::multiply(tiny, kTwoTo119), kTwoTo119);
    } else {
      constexpr uint32 kTwoTo15 = 0x78007800;
      return Activation::multiply(place_bytes<7, 0x7F>(word, which), kTwoTo15);  // from 2^-8
    }
  }
};

struct Mxfp4 {
  static constexpr bool kHasMultipliers = true;
  static constexpr int kBlocksPerPiece = 2;

  template <class Activation>
  static constexpr float kCorrection = 0.5f;

  // A row's largest exponent is stored as 254, whose low five bits are fp16's largest too. Blocks
  // of zeros may hold any byte, so the minimum keeps infinity out.
  template <class Activation>
  static DEVICE uint32 scale_pair(uint32 word, int which) {
    if constexpr (Activation::kIsBfloat) {
      return Activation::minimum(place_bytes<7, 0xFF>(word, which), 0x7F007F00);
    } else {
      return Activation::minimum(place_bytes<10, 0x1F>(word, which), 0x78007800);
    }
  }
};

// One lane's share of a piece.
template <class Format>
struct LaneWeights {
  struct alignas(16) Codes {
    uint32 words[kStepsPerPiece];
  } codes;
  struct alignas(2 * Format::kBlocksPerPiece) Scales {
    uint32 words[Format::kBlocksPerPiece / 2];
  } scales;

  template <class Activation>
  DEVICE void decode(int step, uint32 (&a)[4]) const {
    constexpr uint32 kCode = 0x81C081C0, kTopBit = 0x01000100;
    const uint32 word = codes.words[step];
    a[0] = word & kCode;
    a[1] = (word << 4) & kCode;
    a[2] = __funnelshift_r(word, word, 6) & kCode;
    a[3] = ((word << 6) & (kCode ^ kTopBit)) | ((word >> 2) & kTopBit);

    const int block = step * Format::kBlocksPerPiece / kStepsPerPiece;
    uint32 row_scales[2];
    split_pair(Format::template scale_pair<Activation>(scales.words[block / 2], block % 2),
               row_scales[0], row_scales[1]);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      // fp16 wants the magnitude three bits higher: a * 9 is a + (a << 3).
      if constexpr (!Activation::kIsBfloat) a[i] = (a[i] * 9) & 0x8E008E00;
      a[i] = Activation::multiply(a[i], row_scales[i % 2]);
    }
  }
};

// 16 rows by 64 columns, as stored.
template <class Format>
struct Piece {
  typename LaneWeights<Format>::Codes codes[kWarpSize];
  typename LaneWeights<Format>::Scales scales[kTileRows / 2];

  // The pair of rows that this lane reads, and its share of them.
  static DEVICE int pair_of_lane() { return lane_index() / 4; }
  DEVICE LaneWeights<Format> share_of(int pair) const {
    return {codes[pair * 4 + lane_index() % 4], scales[pair]};
  }
};

// ---- Row-major weights of the activations' type, for the layers of a decode step that stay dense

struct Dense {
  static constexpr bool kHasMultipliers = false;

  template <class Activation>
  static constexpr float kCorrection = 1.f;
};

template <>
struct LaneWeights<Dense> {
  uint32 steps[kStepsPerPiece][4];

  template <class Activation>
  DEVICE void decode(int step, uint32 (&a)[4]) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) a[i] = steps[step][i];
  }
};

template <>
struct Piece<Dense> {
  uint4 rows[kTileRows][kChunksPerRow];

  // Swizzled, so that a column of chunks in every other row spans all banks.
  DEVICE const uint4* chunk(int row, int index) const { return &rows[row][index ^ (row / 2)]; }

  static DEVICE int pair_of_lane() { return lane_index() % 8; }
  DEVICE LaneWeights<Dense> share_of(int pair) const {
    const int matrix = lane_index() / 8;
    LaneWeights<Dense> share;
#pragma unroll
    for (int step = 0; step < kStepsPerPiece; ++step) {
      load_matrices(share.steps[step], chunk(2 * pair + matrix % 2, 2 * step + matrix / 2));
    }
    return share;
  }
};
