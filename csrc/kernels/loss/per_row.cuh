#pragma once

#include "kernels/common/numeric.cuh"
#include "kernels/loss/loss.h"

namespace tk {

// Calls `function` with a reference to the row's value, in its own type.
template <class Function>
TK_DEVICE void with_value(const PerRow& values, uint32_t row, Function&& function) {
  int64_t offset = 0;
#pragma unroll 1
  for (int dim = 0; dim < values.rank; ++dim) {
    const auto size = static_cast<uint32_t>(values.sizes[dim]);
    offset += row % size * values.strides[dim];
    row /= size;
  }
  switch (values.dtype) {
    case DType::kFloat16:
      return function(static_cast<__half*>(values.data)[offset]);
    case DType::kBFloat16:
      return function(static_cast<__nv_bfloat16*>(values.data)[offset]);
    case DType::kFloat32:
      return function(static_cast<float*>(values.data)[offset]);
    case DType::kFloat64:
      return function(static_cast<double*>(values.data)[offset]);
    case DType::kInt32:
      return function(static_cast<int32_t*>(values.data)[offset]);
    case DType::kUInt8:
      return function(static_cast<uint8_t*>(values.data)[offset]);
    default:
      return function(static_cast<int64_t*>(values.data)[offset]);
  }
}

template <class T>
TK_DEVICE T read(const PerRow& values, uint32_t row) {
  T result{};
  with_value(values, row, [&](auto value) { result = static_cast<T>(value); });
  return result;
}

TK_DEVICE void write(const PerRow& values, uint32_t row, float value) {
  with_value(values, row, [&](auto& stored) {
    stored = static_cast<std::remove_reference_t<decltype(stored)>>(value);
  });
}

}  // namespace tk
