#pragma once

#include <cstdint>

namespace tk {

enum class DType : uint8_t { kFloat16, kBFloat16, kFloat32, kFloat64 };

constexpr bool is_half(DType dtype) {
  return dtype == DType::kFloat16 || dtype == DType::kBFloat16;
}

constexpr int size_of(DType dtype) { return is_half(dtype) ? 2 : dtype == DType::kFloat32 ? 4 : 8; }

// The narrowest type that holds both.
constexpr DType promote(DType x, DType y) {
  if (x == y) return x;
  return x == DType::kFloat64 || y == DType::kFloat64 ? DType::kFloat64 : DType::kFloat32;
}

}  // namespace tk
