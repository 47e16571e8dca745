#pragma once

#include <cstdint>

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
};

// kFloat8 is e4m3. It only stores operands, so it does not count.
constexpr bool is_floating(DType dtype) { return dtype <= DType::kFloat64; }

constexpr bool is_half(DType dtype) {
  return dtype == DType::kFloat16 || dtype == DType::kBFloat16;
}

constexpr int size_of(DType dtype) {
  if (is_half(dtype)) return 2;
  if (dtype == DType::kBool || dtype == DType::kFloat8 || dtype == DType::kUInt8) return 1;
  return dtype == DType::kFloat32 || dtype == DType::kInt32 ? 4 : 8;
}

// The narrowest floating type that holds both.
constexpr DType promote(DType x, DType y) {
  if (x == y) return x;
  return x == DType::kFloat64 || y == DType::kFloat64 ? DType::kFloat64 : DType::kFloat32;
}

}  // namespace tk
