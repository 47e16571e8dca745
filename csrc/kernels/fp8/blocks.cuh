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

TK_DEVICE __half2 widen_pair(uint16_t bits) {
  uint32_t wide;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(wide) : "h"(bits));
  return reinterpret_cast<const __half2&>(wide);
}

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

  TK_DEVICE uint16_t round(float low, float high) const {
    return round_pair(low * inverse, high * inverse);
  }
};

// A block is 16 lanes' pieces.
constexpr int kPiece = 8, kLanesPerBlock = kBlock / kPiece;

// Or 32 lanes' half pieces.
template <int kCount>
TK_DEVICE auto round_piece(const float (&values)[kCount], unsigned& exponent) {
  float peak = 0;
#pragma unroll
  for (const float value : values) peak = larger_magnitude(peak, value);
  const Scale scale = Scale::of<kBlock / kCount>(peak);
  const auto word = [&](int i) -> uint32_t {
    return scale.round(values[i], values[i + 1]) | scale.round(values[i + 2], values[i + 3]) << 16;
  };
  exponent = scale.exponent;
  if constexpr (kCount == kPiece) {
    return uint2{word(0), word(4)};
  } else {
    return word(0);
  }
}

// Also pads the row's scales, after the last.
TK_DEVICE void store_scale(const Blocks& matrix, int64_t row, int block, unsigned exponent,
                           int batch = 0) {
  uint8_t* scale = matrix.scales(row, batch) + block;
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
  unsigned exponent;
  auto rounded = round_piece(values, exponent);
  if (piece / kLanes >= matrix.blocks) return;
  reinterpret_cast<decltype(rounded)*>(matrix.values(row, 0))[piece] = rounded;
  if (piece % kLanes == 0) store_scale(matrix, row, piece / kLanes, exponent);
}

}  // namespace tk::fp8
