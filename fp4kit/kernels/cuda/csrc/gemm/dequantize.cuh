// From the shuffled layout (drawn in layout.py) to the A operand of a tensor-core multiply.
//
// An FP4 code's bits, dropped into a 16-bit float's sign, lowest exponent bits and top mantissa
// bit, are worth code * 2^-126 in bf16 and code * 2^-14 in fp16. One multiply by the block's scale,
// raised as high as the type allows, finishes a pair of weights exactly. The power of two that
// is left over, kCorrection, is applied in float32 at the end.
#pragma once

#include "common/ptx_fp8.cuh"

constexpr int kTileRows = 16;
constexpr int kPieceColumns = 64;
constexpr int kStepsPerPiece = 4;  // a step is the 16 columns of one multiply

constexpr int kChunksPerRow = kPieceColumns * sizeof(uint16) / sizeof(uint4);

// The low byte of each half, moved to bit kShift.
template <int kShift, uint32 kMask>
DEVICE uint32 place_bytes(uint32 pair) {
  return pair << kShift & (kMask << kShift) * 0x10001u;
}

struct Nvfp4 {
  static constexpr bool kHasMultipliers = true;
  static constexpr int kBlocksPerPiece = 4;
  using Narrow = Float8E4m3;  // which rounds a code times its scale

  template <class Activation>
  static constexpr float kCorrection = Activation::kIsBfloat ? 256.f : 128.f;

  // E4M3's bits under the type's own are a scaled-down copy, zero and subnormals included.
  template <class Activation>
  static DEVICE uint32 scale_pair(uint32 bytes) {
    if constexpr (Activation::kIsBfloat) {
      constexpr uint32 kTwoTo119 = 0x7B007B00;
      const uint32 tiny = place_bytes<4, 0x7F>(bytes);  // scale * 2^-120
      return Activation::multiply(Activation::multiply(tiny, kTwoTo119), kTwoTo119);
    } else {
      constexpr uint32 kTwoTo15 = 0x78007800;
      return Activation::multiply(place_bytes<7, 0x7F>(bytes), kTwoTo15);  // from 2^-8
    }
  }
};

struct Mxfp4 {
  static constexpr bool kHasMultipliers = true;
  static constexpr int kBlocksPerPiece = 2;
  using Narrow = Float8E5m2;  // which holds a code times its scale, down to 2^-16 of the largest

  template <class Activation>
  static constexpr float kCorrection = 0.5f;

  // A row's largest exponent is stored as 254, whose low five bits are fp16's largest too. Blocks
  // of zeros may hold any byte, so the minimum keeps infinity out.
  template <class Activation>
  static DEVICE uint32 scale_pair(uint32 bytes) {
    if constexpr (Activation::kIsBfloat) {
      return Activation::minimum(place_bytes<7, 0xFF>(bytes), 0x7F007F00);
    } else {
      return Activation::minimum(place_bytes<10, 0x1F>(bytes), 0x78007800);
    }
  }
};

struct alignas(16) Codes {
  uint32 words[kStepsPerPiece];
};

// One lane's share of a piece.
template <class Format, class Activation>
struct LaneWeights {
  Codes codes;
  uint32 scales[Format::kBlocksPerPiece];  // of its two rows

  DEVICE void decode(int step, uint32 (&a)[4]) const {
    constexpr uint32 kCode = 0x81C081C0, kTopBit = 0x01000100;
    const uint32 word = codes.words[step];
    a[0] = word & kCode;
    a[2] = __funnelshift_r(word, word, 6) & kCode;
    if constexpr (Activation::kIsBfloat) {
      a[1] = (word << 4) & kCode;
      a[3] = ((word << 6) & (kCode ^ kTopBit)) | ((word >> 2) & kTopBit);
    } else {
      // fp16 wants the magnitude three bits higher: a * 9 is a + (a << 3). That multiply shifts
      // too.
      a[0] *= 9, a[2] *= 9;
      a[1] = (word & kCode >> 4) * (9 << 4);
      a[3] = (word & (kCode ^ kTopBit) >> 6) * (9 << 6) + (word & kTopBit << 2) * 2;
    }

    uint32 row_scales[2];
    split_pair(scales[step * Format::kBlocksPerPiece / kStepsPerPiece], row_scales[0],
               row_scales[1]);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if constexpr (!Activation::kIsBfloat) a[i] &= 0x8E008E00;
      a[i] = Activation::multiply(a[i], row_scales[i % 2]);
    }
  }
};

// The A operand of a multiply of 32 columns in FP8. It has a lane's four columns of each step side
// by side, so round_to_fp8.cu stores x in that order too.
template <class Format>
DEVICE void decode_to_fp8(const LaneWeights<Format, Float16>& weights, int half, uint32 (&a)[4]) {
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    uint32 pairs[4];
    weights.decode(2 * half + i, pairs);
    a[2 * i] = Format::Narrow::from_pairs(pairs[0], pairs[2]);
    a[2 * i + 1] = Format::Narrow::from_pairs(pairs[1], pairs[3]);
  }
}

// 16 rows by 64 columns, as stored.
template <class Format>
struct Piece {
  struct alignas(2 * Format::kBlocksPerPiece) Scales {
    uint32 words[Format::kBlocksPerPiece / 2];
  };

  Codes codes[kWarpSize];
  Scales scales[kTileRows / 2];

  static DEVICE int pair_of_lane() { return lane_index() / 4; }

  // Reads a lane's share of a pair of rows, from the piece `skipped` after the one it is given.
  class Reader {
   public:
    DEVICE Reader(int pair, int skipped) {
      const int start = skipped * sizeof(Piece), block = lane_index() % Format::kBlocksPerPiece;
      codes_ = start + (pair * 4 + lane_index() % 4) * sizeof(Codes);
      scales_ = start + sizeof(Piece::codes) + pair * sizeof(Scales) + block / 2 * sizeof(uint32);
      shift_ = block % 2 * 8;
      pin(codes_), pin(scales_), pin(shift_);
    }

    template <class Activation>
    DEVICE LaneWeights<Format, Activation> read(const Piece* piece) const {
      const auto* bytes = reinterpret_cast<const uint8*>(piece);
      LaneWeights<Format, Activation> share = {*reinterpret_cast<const Codes*>(bytes + codes_)};
      // The pair's four lanes all need its scales, so each decodes one block's and passes it on.
      const uint32 word = *reinterpret_cast<const uint32*>(bytes + scales_);
      const uint32 own = Format::template scale_pair<Activation>(word >> shift_);
#pragma unroll
      for (int block = 0; block < Format::kBlocksPerPiece; ++block) {
        share.scales[block] = __shfl_sync(~0u, own, block, 4);
      }
      return share;
    }

   private:
    uint32 codes_, scales_, shift_;
  };
};

// ---- FP8. Under a 16-bit float's bits, a code is worth 2^-120 of itself in bf16 and 2^-8 in fp16.
//
// The three formats differ in their Scaling: what a piece stores for a pair of rows, how many
// pairs share that, and the powers of two that it gives for each half of the piece.

template <class Scaling>
struct E4m3 {
  static constexpr bool kHasMultipliers = true;

  template <class Activation>
  static constexpr float kCorrection = Scaling::template kCorrection<Activation>;
};

// The row's multiplier is the only scale.
struct RowScaling {
  template <class Activation>
  static constexpr float kCorrection = Activation::kIsBfloat ? 1.f : 256.f;

  // Left so small, bf16 codes would underflow the sums.
  template <class Activation>
  DEVICE uint32 apply(uint32 codes, int, int) const {
    constexpr uint32 kTwoTo120 = 0x7B807B80;
    return Activation::kIsBfloat ? Activation::multiply(codes, kTwoTo120) : codes;
  }
};

// Exponents that count down from the row's largest, as MXFP4's do.
struct MxScaling {
  using Stored = uint32;
  static constexpr int kSharingPairs = 1;

  template <class Activation>
  static constexpr float kCorrection = 0x1p-7f;

  uint32 powers[2];

  template <class Activation>
  DEVICE void decode(Stored bytes) {
    powers[0] = Mxfp4::scale_pair<Activation>(bytes);
    powers[1] = Mxfp4::scale_pair<Activation>(bytes >> 8);
  }

  template <class Activation>
  DEVICE uint32 apply(uint32 codes, int row, int half) const {
    uint32 of_row[2];
    split_pair(powers[half], of_row[0], of_row[1]);
    return Activation::multiply(codes, of_row[row]);
  }
};

// A float32 scale times a code does not fit 16 bits. So the codes take only the scale's exponent,
// and its sign and significand are left to SumUnits.
struct BlockScaling : MxScaling {
  using Stored = uint2;
  static constexpr int kSharingPairs = 4;

  float significands[2];

  template <class Activation>
  DEVICE void decode(Stored bits) {
    const uint32 high_halves = permute_bytes(bits.x, bits.y, 0x7632);
    powers[0] = powers[1] = Mxfp4::scale_pair<Activation>(high_halves >> 7);
    significands[0] = __uint_as_float((bits.x & 0x807FFFFF) | 0x3F800000);
    significands[1] = __uint_as_float((bits.y & 0x807FFFFF) | 0x3F800000);
  }
};

using Fp8 = E4m3<RowScaling>;
using Mxfp8 = E4m3<MxScaling>;
using BlockFp8 = E4m3<BlockScaling>;

template <class Scaling, class Activation>
struct LaneWeights<E4m3<Scaling>, Activation> {
  Codes halves[2];
  Scaling scaling;

  DEVICE void decode(int step, uint32 (&a)[4]) const {
    constexpr uint32 kCode = 0x87F087F0, kMagnitude = 0x07F007F0;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      // No one shift lines up the bits that the first pair leaves. The layout is solved for the
      // XOR of two, which shares an instruction with the mask.
      const uint32 word = halves[step / 2].words[step % 2 * 2 + i / 2];
      a[i] = (i % 2 ? (word << 4) ^ (word >> 4) : word) & kCode;
      // fp16 wants the magnitude three bits higher.
      if constexpr (!Activation::kIsBfloat) a[i] += (a[i] & kMagnitude) * 7;
      a[i] = scaling.template apply<Activation>(a[i], i % 2, step / 2);
    }
  }
};

template <class Scaling>
struct E4m3Bytes {
  Codes codes[2 * kWarpSize];
  typename Scaling::Stored scales[kTileRows / 2 / Scaling::kSharingPairs];
};

template <>
struct E4m3Bytes<RowScaling> {
  Codes codes[2 * kWarpSize];
};

template <class Scaling>
struct Piece<E4m3<Scaling>> : E4m3Bytes<Scaling> {
  static DEVICE int pair_of_lane() { return lane_index() / 4; }

  class Reader {
    static constexpr bool kHasScales = sizeof(Piece) > sizeof(Piece::codes);

   public:
    DEVICE Reader(int pair, int skipped) {
      const int start = skipped * sizeof(Piece);
      codes_ = start + (pair * 4 + lane_index() % 4) * sizeof(Codes);
      pin(codes_);
      if constexpr (kHasScales) {
        const uint32 index = uint32(pair) / Scaling::kSharingPairs;
        scales_ = start + sizeof(Piece::codes) + index * sizeof(typename Scaling::Stored);
        pin(scales_);
      }
    }

    template <class Activation>
    DEVICE LaneWeights<E4m3<Scaling>, Activation> read(const Piece* piece) const {
      const auto* bytes = reinterpret_cast<const uint8*>(piece);
      const auto* codes = reinterpret_cast<const Codes*>(bytes + codes_);
      LaneWeights<E4m3<Scaling>, Activation> share = {{codes[0], codes[kWarpSize]}};
      if constexpr (kHasScales) {
        share.scaling.template decode<Activation>(
            *reinterpret_cast<const typename Scaling::Stored*>(bytes + scales_));
      }
      return share;
    }

   private:
    uint32 codes_, scales_;
  };
};

// ---- What `decode` leaves out of a block's scale
//
// A GEMM keeps one of these for each tile of sums. It calls `enter` before it multiplies a piece of
// another block of 128 columns, and `leave` after the last. Only block FP8 makes them do anything.
template <class Format>
struct SumUnits {
  static constexpr bool kChange = false;

  template <class Weights, int kGroups>
  DEVICE void enter(const Weights&, float (&)[kGroups][4]) {}
  template <int kGroups>
  DEVICE void leave(float (&)[kGroups][4]) {}
};

// Sums are held in units of the current block's significand, so they need no second set of
// registers. As those lie between 1 and 2, no change of units can overflow or divide by zero.
template <>
class SumUnits<BlockFp8> {
 public:
  static constexpr bool kChange = true;

  template <class Weights, int kGroups>
  DEVICE void enter(const Weights& weights, float (&sums)[kGroups][4]) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float next = weights.scaling.significands[row];
      scale_row(sums, row, divide_normals(units_[row], next));
      units_[row] = next;
    }
  }

  template <int kGroups>
  DEVICE void leave(float (&sums)[kGroups][4]) {
    scale_row(sums, 0, units_[0]), scale_row(sums, 1, units_[1]);
  }

 private:
  template <int kGroups>
  static DEVICE void scale_row(float (&sums)[kGroups][4], int row, float factor) {
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      sums[group][2 * row] *= factor, sums[group][2 * row + 1] *= factor;
    }
  }

  float units_[2] = {1.f, 1.f};
};

// ---- Row-major weights of the activations' type, for the layers of a decode step that stay dense

struct Dense {
  static constexpr bool kHasMultipliers = false;

  template <class Activation>
  static constexpr float kCorrection = 1.f;
};

template <class Activation>
struct LaneWeights<Dense, Activation> {
  uint32 steps[kStepsPerPiece][4];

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

  struct Reader {
    int pair, skipped;

    template <class Activation>
    DEVICE LaneWeights<Dense, Activation> read(const Piece* piece) const {
      const int matrix = lane_index() / 8;
      LaneWeights<Dense, Activation> share;
#pragma unroll
      for (int step = 0; step < kStepsPerPiece; ++step) {
        load_matrices(share.steps[step],
                      piece[skipped].chunk(2 * pair + matrix % 2, 2 * step + matrix / 2));
      }
      return share;
    }
  };
};
