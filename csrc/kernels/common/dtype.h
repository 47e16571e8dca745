#pragma once

#include <cstdint>

#ifndef __CUDACC__
#pragma GCC diagnostic error "-Wswitch"
#endif

namespace tk {

enum class DType : uint8_t {
  kFloat16,
  kBFloat16,
  kFloat32,
  kFloat64,
  kInt32,
  kInt64,
  kBool,
  kFloat8,
  kUInt8,
  kInt8,
};

// kFloat8 is e4m3. It only stores operands, so it does not count.
constexpr bool is_floating(DType dtype) { return dtype <= DType::kFloat64; }

constexpr bool is_half(DType dtype) {
  return dtype == DType::kFloat16 || dtype == DType::kBFloat16;
}

// A dtype without a case here is a compiler's error.
constexpr int size_of(DType dtype) {
  switch (dtype) {
    case DType::kBool:
    case DType::kFloat8:
    case DType::kUInt8:
    case DType::kInt8:
      return 1;
    case DType::kFloat16:
    case DType::kBFloat16:
      return 2;
    case DType::kFloat32:
    case DType::kInt32:
      return 4;
    case DType::kFloat64:
    case DType::kInt64:
      return 8;
  }
  __builtin_unreachable();
}

// The narrowest floating type that holds both.
constexpr DType promote(DType x, DType y) {
  if (x == y) return x;
  return x == DType::kFloat64 || y == DType::kFloat64 ? DType::kFloat64 : DType::kFloat32;
}

}  // namespace tk
