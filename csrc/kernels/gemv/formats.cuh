// Stored weights, unpacked in registers. A 16-byte vector holds kPieces pieces of 8 values, all
// with one scale.
#pragma once

#include "kernels/common/mma.cuh"
#include "kernels/gemv/weight.h"

namespace tk::gemv {

// Arithmetic on two half values in a word.
template <class T>
struct Pairs {
  static constexpr bool kIsFloat16 = std::is_same_v<T, __half>;
  // Two of the power of 2 whose last bit counts 1: an integer that is OR-ed into it is added.
  static constexpr uint32_t kBase = kIsFloat16 ? 0x64006400 : 0x43004300;

  // Two of the largest power of 2. A byte is a subnormal number as it stands, or in line with
  // those, and this factor makes it the byte's value / kDivisor.
  static constexpr uint32_t kLargest = kIsFloat16 ? 0x78007800 : 0x7f007f00;
  static constexpr float kDivisor = kIsFloat16 ? 512 : 64;

  static TK_DEVICE uint32_t subtract(uint32_t a, uint32_t b) { return bits(__hsub2(of(a), of(b))); }
  static TK_DEVICE uint32_t multiply(uint32_t a, uint32_t b) { return bits(__hmul2(of(a), of(b))); }
  static TK_DEVICE uint32_t fma(uint32_t a, uint32_t b, uint32_t c) {
    return bits(__hfma2(of(a), of(b), of(c)));
  }

 private:
  using Pair = std::conditional_t<kIsFloat16, __half2, __nv_bfloat162>;
  static TK_DEVICE Pair of(uint32_t word) { return reinterpret_cast<const Pair&>(word); }
  static TK_DEVICE uint32_t bits(Pair pair) { return reinterpret_cast<const uint32_t&>(pair); }
};

// Unlike __byte_perm, it can fill a byte with another's sign.
TK_DEVICE uint32_t permute_bytes(uint32_t low, uint32_t high, uint32_t selectors) {
  uint32_t result;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(low), "r"(high), "r"(selectors));
  return result;
}

TK_DEVICE uint32_t word_of(uint4 vector, int i) {
  return i == 0 ? vector.x : i == 1 ? vector.y : i == 2 ? vector.z : vector.w;
}

// The same in both halves of a word.
TK_DEVICE uint32_t twice(uint32_t half) { return permute_bytes(half, 0, 0x1010); }

constexpr uint32_t kMiddle = 8;  // the zero point of a weight that has none

// Each in the low bits of a word.
struct StoredScale {
  uint32_t bits, zero_point;
};

// `step` is a pair of halves, or where the sums are scaled a float.
struct Scale {
  uint32_t step, zero;
};

template <class T>
struct Halves {
  using Half = T;
  static constexpr int kPieces = 1;
  static constexpr bool kScalesSums = false;

  static TK_DEVICE Scale prepare(const Weight&, StoredScale) { return {}; }
  static TK_DEVICE uint4 piece(uint4 vector, int, Scale) { return vector; }
  static TK_DEVICE uint4 reorder(uint4 values) { return values; }
};

// Its pieces come in the order that takes the fewest instructions: 0 4 2 6 1 5 3 7.
template <class T>
struct Nibbles {
  using Half = T;
  static constexpr int kPieces = 4;

  // From that order, or into it.
  static TK_DEVICE uint4 reorder(uint4 v) {
    return {permute_bytes(v.x, v.z, 0x5410), permute_bytes(v.y, v.w, 0x5410),
            permute_bytes(v.x, v.z, 0x7632), permute_bytes(v.y, v.w, 0x7632)};
  }
};

// For groups of any size. It scales the weights.
template <class T>
struct ShortInt4 : Nibbles<T> {
  static constexpr bool kScalesSums = false;

  static TK_DEVICE Scale prepare(const Weight&, StoredScale stored) {
    return {twice(stored.bits), above_base(twice(stored.zero_point))};
  }

  static TK_DEVICE uint4 piece(uint4 vector, int i, Scale scale) {
    const auto pair = [&](int shift) {
      const uint32_t values = above_base(word_of(vector, i) >> shift);
      return Pairs<T>::multiply(Pairs<T>::subtract(values, scale.zero), scale.step);
    };
    return {pair(0), pair(8), pair(4), pair(12)};
  }

 private:
  // (word & 0x000f000f) | kBase, of which the compiler would make two instructions.
  static TK_DEVICE uint32_t above_base(uint32_t word) {
    asm("lop3.b32 %0, %0, 0x000f000f, %1, 0xea;" : "+r"(word) : "r"(Pairs<T>::kBase));
    return word;
  }
};

// For groups of 128, which is what four lanes hold. One exact fma makes either nibble of a byte
// (value - zero point) / kDivisor.
template <class T>
struct Int4 : Nibbles<T> {
  static constexpr bool kScalesSums = true;

  static TK_DEVICE Scale prepare(const Weight&, StoredScale stored) {
    return {__float_as_uint(unpack_pair<T>(stored.bits).x * Math::kDivisor),
            Math::multiply(twice(stored.zero_point) & kLow, Math::kLargest | 0x80008000)};
  }

  static TK_DEVICE uint4 piece(uint4 vector, int i, Scale scale) {
    const uint32_t even = word_of(vector, i), odd = even >> 8;
    const auto low = [&](uint32_t word) {
      return Math::fma(word & kLow, Math::kLargest, scale.zero);
    };
    const auto high = [&](uint32_t word) {
      return Math::fma(word & kHigh, kHighFactor, scale.zero);
    };
    return {low(even), low(odd), high(even), high(odd)};
  }

 private:
  using Math = Pairs<T>;
  static constexpr uint32_t kLow = 0x000f000f, kHigh = 0x00f000f0;
  static constexpr uint32_t kHighFactor =
      Math::kIsFloat16 ? 0x68006800 : 0x7d007d00;  // kLargest / 16
};

// The values convert exactly.
template <class T, DType kStored>
struct Bytes {
  using Half = T;
  static constexpr int kPieces = 2;
  static constexpr bool kScalesSums = true;

  static TK_DEVICE Scale prepare(const Weight& weight, StoredScale stored) {
    const bool is_wide = weight.scale_bytes == sizeof(float);
    const float step = is_wide ? __uint_as_float(stored.bits) : unpack_pair<T>(stored.bits).x;
    return {__float_as_uint(kStored == DType::kInt8 ? step * Math::kDivisor : step)};
  }

  static TK_DEVICE uint4 piece(uint4 vector, int i, Scale) {
    const uint32_t low = word_of(vector, 2 * i), high = word_of(vector, 2 * i + 1);
    return {pair(low, 0), pair(low, 1), pair(high, 0), pair(high, 1)};
  }

  static TK_DEVICE uint4 reorder(uint4 values) { return values; }

 private:
  using Math = Pairs<T>;

  static TK_DEVICE uint32_t pair(uint32_t word, int half) {
    if constexpr (kStored == DType::kInt8) {
      // With its sign bit flipped, a byte is 128 more than its value.
      const uint32_t both = permute_bytes(word ^ 0x80808080, 0, half ? 0x4342 : 0x4140);
      return Math::fma(both, Math::kLargest, Math::kIsFloat16 ? 0xb400b400 : 0xc000c000);
    } else {
      // The bits move to their places, and a product corrects the exponent's bias.
      constexpr int kShift = Math::kIsFloat16 ? 7 : 4;
      constexpr uint32_t kMagnitude = 0x007f007f << kShift;
      const uint32_t both = permute_bytes(word, 0, half ? 0xb3a2 : 0x9180);
      const uint32_t bits = both << kShift & (kMagnitude | 0x80008000);
      // All ones are NaN in FP8, and so is the comparison's mask.
      uint32_t nans;
      asm("{ .reg .b32 a; abs.f16x2 a, %1; set.eq.u32.f16x2 %0, a, %2; }"
          : "=r"(nans)
          : "r"(bits), "r"(kMagnitude));
      return Math::fma(bits, Math::kIsFloat16 ? 0x5c005c00 : 0x7b807b80, nans);
    }
  }
};

// Calls `function` with a format.
template <class Function>
void with_format(DType dtype, DType weight_dtype, bool has_short_groups, Function&& function) {
  with_half(dtype, [&](auto tag) {
    using T = typename decltype(tag)::Type;
    if (weight_dtype == DType::kInt8) return function(Bytes<T, DType::kInt8>{});
    if (weight_dtype == DType::kFloat8) return function(Bytes<T, DType::kFloat8>{});
    if (weight_dtype != DType::kUInt8) return function(Halves<T>{});
    has_short_groups ? function(ShortInt4<T>{}) : function(Int4<T>{});
  });
}

constexpr int pieces_of(DType weight_dtype) {
  return is_half(weight_dtype) ? 1 : weight_dtype == DType::kUInt8 ? 4 : 2;
}

constexpr int kPieceValues = 8;

// The values in a cache line of weights.
constexpr int line_depth(DType weight_dtype) {
  return kCacheLineBytes / kVectorBytes * kPieceValues * pieces_of(weight_dtype);
}

template <class Format>
constexpr bool kIsQuantized = Format::kPieces > 1;

}  // namespace tk::gemv
