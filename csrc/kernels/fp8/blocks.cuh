// Rounds to blocks of FP8. A scale is a power of two, so it changes no value's digits.
#pragma once

#include "kernels/common/numeric.cuh"
#include "kernels/fp8/blocks.h"

namespace tk::fp8 {

constexpr unsigned kNotFinite = 255;

// Unlike fmaxf, it keeps a NaN.
TK_DEVICE float larger_magnitude(float peak, float value) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(peak) : "f"(fabsf(value)));
  return peak;
}

TK_DEVICE float scale_of(unsigned exponent) { return __uint_as_float(exponent << 23); }

TK_DEVICE uint16_t round_pair(float low, float high) {
  uint16_t bits;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(bits) : "f"(high), "f"(low));
  return bits;
}

// The first or the second pair of four values.
TK_DEVICE __half2 widen_pair(uint32_t word, int pair) {
  uint32_t wide[2];
  asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2;"
      "  cvt.rn.f16x2.e4m3x2 %0, low; cvt.rn.f16x2.e4m3x2 %1, high; }"
      : "=r"(wide[0]), "=r"(wide[1])
      : "r"(word));
  return reinterpret_cast<const __half2&>(wide[pair]);
}

template <int kCount>
using Rounded = Vector<uint32_t, kCount / 4>;

// Brings a block's largest magnitude to between 128 and 256.
struct Scale {
  unsigned exponent;
  float inverse;

  // Of the values that kLanes adjacent lanes hold. For whole warps.
  template <int kLanes>
  static TK_DEVICE Scale of(float peak) {
    unsigned bits = __float_as_uint(peak);
#pragma unroll
    for (int distance = 1; distance < kLanes; distance *= 2) {
      bits = max(bits, __shfl_xor_sync(~0u, bits, distance));
    }
    if (bits >> 23 >= kNotFinite) return {kNotFinite, 0};
    const unsigned exponent = max(bits >> 23, 8u) - 7;
    return {exponent, scale_of(254 - exponent)};
  }

  // Of the block that adjacent lanes hold in pieces.
  template <int kCount>
  static TK_DEVICE Scale of_pieces(const float (&values)[kCount]) {
    float peak = 0;
#pragma unroll
    for (const float value : values) peak = larger_magnitude(peak, value);
    return of<kBlock / kCount>(peak);
  }

  TK_DEVICE uint16_t round(float low, float high) const {
    return round_pair(low * inverse, high * inverse);
  }

  template <int kCount>
  TK_DEVICE Rounded<kCount> round(const float (&values)[kCount]) const {
    Rounded<kCount> words;
#pragma unroll
    for (int i = 0; i < kCount; i += 4) {
      asm("mov.b32 %0, {%1, %2};"
          : "=r"(words.values[i / 4])
          : "h"(round(values[i], values[i + 1])), "h"(round(values[i + 2], values[i + 3])));
    }
    return words;
  }
};

// Widths are multiples of this.
constexpr int kPiece = 8;

// Also pads the row's scales, after the last.
TK_DEVICE void store_scale(const Blocks& matrix, int64_t row, int block, unsigned exponent) {
  uint8_t* scale = matrix.scales(row) + block;
  *scale = exponent;
  if (matrix.first_block + block + 1 < matrix.blocks) return;
  int count = matrix.blocks;
  for (++scale; count % kVectorBytes != 0; ++count) *scale++ = 0;
  for (; count % kBlock != 0; count += kVectorBytes, scale += kVectorBytes) {
    *reinterpret_cast<uint4*>(scale) = {};
  }
}

// A row's piece of that number. For whole warps, whose lanes past the row's end have zeros.
template <int kCount>
TK_DEVICE void store_piece(const Blocks& matrix, int64_t row, int piece,
                           const float (&values)[kCount]) {
  constexpr int kLanes = kBlock / kCount;
  const Scale scale = Scale::of_pieces(values);
  if (piece / kLanes >= matrix.blocks) return;
  reinterpret_cast<Rounded<kCount>*>(matrix.values(row, 0))[piece] = scale.round(values);
  if (piece % kLanes == 0) store_scale(matrix, row, piece / kLanes, scale.exponent);
}

}  // namespace tk::fp8
