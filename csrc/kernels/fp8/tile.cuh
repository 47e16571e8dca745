// A tile of 128 x 128 in shared memory, on its way to a transposed copy. Global memory is read and
// written in whole cache lines, since a request costs as much for any part of one.
#pragma once

#include "kernels/common/async_copy.cuh"
#include "kernels/fp8/blocks.cuh"

namespace tk::fp8 {

// Four values, on a scale that is coarser by `ratio`. Only those that become subnormal are rounded.
TK_DEVICE uint32_t lowered(uint32_t word, __half2 ratio) {
  const __half2 low = __hmul2(widen_pair(word, 0), ratio),
                high = __hmul2(widen_pair(word, 1), ratio);
  asm("{ .reg .b16 low, high;"
      "  cvt.rn.satfinite.e4m3x2.f16x2 low, %1; cvt.rn.satfinite.e4m3x2.f16x2 high, %2;"
      "  mov.b32 %0, {low, high}; }"
      : "=r"(word)
      : "r"(reinterpret_cast<const uint32_t&>(low)), "r"(reinterpret_cast<const uint32_t&>(high)));
  return word;
}

// The same byte of four words.
TK_DEVICE uint32_t column_of(uint32_t a, uint32_t b, uint32_t c, uint32_t d, int byte) {
  const unsigned pairs = byte < 2 ? 0x5140 : 0x7362;
  return __byte_perm(__byte_perm(a, b, pairs), __byte_perm(c, d, pairs),
                     byte % 2 == 0 ? 0x5410 : 0x7632);
}

class Tile {
 public:
  static constexpr int kVectors = kBlock / kVectorBytes;  // in a row
  static constexpr int kQuarters = 4;
  using Values = Rounded<kVectorBytes>;

  TK_DEVICE void set(int row, int vector, Values values, unsigned exponent) {
    at(row, vector) = values;
    exponents_[row] = exponent;
  }

  // For some whole warps, which then need a barrier. `x` starts at the tile's first column.
  // source_of(row) is its row in `x`, or negative for zeros.
  template <class Function>
  TK_DEVICE void fetch(const Blocks& x, int thread, int threads, Function&& source_of) {
#pragma unroll 4
    for (int row = thread / kVectors; row < kBlock; row += threads / kVectors) {
      const int source = source_of(row), vector = thread % kVectors;
      if (source < 0) {
        at(row, vector) = {};
      } else {
        copy_async(&at(row, vector), x.values(source, 0) + vector * kVectorBytes);
      }
    }
    commit_copies();
    uint8_t exponents[kBlock / 32];
#pragma unroll
    for (int i = 0; i < kBlock / 32; ++i) {
      const int source = thread + i * threads < kBlock ? source_of(thread + i * threads) : -1;
      exponents[i] = source < 0 ? 1 : *x.scales(source);
    }
#pragma unroll
    for (int i = 0; i < kBlock / 32; ++i) {
      if (thread + i * threads < kBlock) exponents_[thread + i * threads] = exponents[i];
    }
    wait_for_copies<0>();
  }

  // A warp writes a quarter of the transposed copy and of the plain one's scales. `out` starts at
  // the tile. With kIsSquare, its rows have one scale already.
  template <bool kIsSquare = false>
  TK_DEVICE void finish(const Copies& out, int quarter) {
    const int row = quarter * 32 + threadIdx.x % 32;
    if (out.plain && kIsSquare) store_square_scale(out.plain, quarter, exponents_[0]);
    if (out.plain && !kIsSquare) store_scale(out.plain, row, 0, exponents_[row]);
    if (out.transposed) transpose<kIsSquare>(out.transposed, quarter);
  }

 private:
  // In transposing, a lane has a piece of so many rows that follow each other.
  static constexpr int kRows = kVectorBytes;

  // Neighbouring lanes then read from different banks.
  TK_DEVICE Values& at(int row, int vector) { return vectors_[row][vector ^ row / kRows]; }

  template <bool kIsSquare>
  TK_DEVICE void transpose(const Blocks& out, int quarter) {
    const int lane = threadIdx.x % 32;
    const int first_row = lane % kVectors * kRows, piece = quarter * 4 + lane / kVectors;
    Rounded<kPiece> rows[kRows];
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      rows[i] = reinterpret_cast<Rounded<kPiece>*>(&at(first_row + i, piece / 2))[piece % 2];
    }
    store_square_scale(out, quarter, kIsSquare ? exponents_[0] : share_one_scale(rows, first_row));
    uint8_t* target = out.values(piece * kPiece, 0) + first_row;
#pragma unroll
    for (int j = 0; j < kPiece; ++j, target += out.row_stride) {
      const auto word = [&](int i) { return rows[i].values[j / 4]; };
      Values column;
#pragma unroll
      for (int i = 0; i < kRows; i += 4) {
        column.values[i / 4] = column_of(word(i), word(i + 1), word(i + 2), word(i + 3), j % 4);
      }
      *reinterpret_cast<Values*>(target) = column;
    }
  }

  // Returns its exponent. A lane finds the ratios of four rows, for the whole warp.
  TK_DEVICE unsigned share_one_scale(Rounded<kPiece> (&rows)[kRows], int first_row) const {
    const uchar4 own = reinterpret_cast<const uchar4*>(exponents_)[threadIdx.x % 32];
    const unsigned peak = __reduce_max_sync(~0u, max(max(own.x, own.y), max(own.z, own.w)));
    const auto ratio = [&](unsigned exponent) {
      return scale_of(127 - min(peak - exponent, 126u));
    };
    const __half2 pairs[] = {__floats2half2_rn(ratio(own.x), ratio(own.y)),
                             __floats2half2_rn(ratio(own.z), ratio(own.w))};
#pragma unroll
    for (int i = 0; i < kRows; i += 2) {
      const __half2 pair = __shfl_sync(~0u, pairs[i / 2 % 2], (first_row + i) / 4);
#pragma unroll
      for (uint32_t& word : rows[i].values) word = lowered(word, __low2half2(pair));
#pragma unroll
      for (uint32_t& word : rows[i + 1].values) word = lowered(word, __high2half2(pair));
    }
    return peak;
  }

  // The last tile of a row also clears the places that have no scale.
  static TK_DEVICE void store_square_scale(const Blocks& out, int quarter, unsigned exponent) {
    const int lane = threadIdx.x % 32, vectors = ceil_div(out.blocks, kBlock) * kVectors;
    if (quarter == 0 && lane == 0) store_scale(out, 0, 0, exponent);
    if (out.first_block + 1 < out.blocks) return;
#pragma unroll 1
    for (int row = quarter * 32 + lane / kVectors; row < quarter * 32 + 32; row += 32 / kVectors) {
      auto* places = reinterpret_cast<Values*>(out.values(row, 1));
#pragma unroll 1
      for (int i = lane % kVectors; row > 0 && i < vectors; i += kVectors) places[i] = {};
    }
  }

  Values vectors_[kBlock][kVectors];
  uint8_t exponents_[kBlock];
};

static_assert(sizeof(Tile) == kTileBytes);

}  // namespace tk::fp8
