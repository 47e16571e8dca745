// The CUDA types behind DType.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstring>
#include <type_traits>

#include "kernels/common/dtype.h"
#include "kernels/common/integer.h"

namespace tk {

template <class T>
struct TypeTag {
  using Type = T;
};

// Calls `function` with the TypeTag of a floating `dtype`.
template <class Function>
void dispatch_dtype(DType dtype, Function&& function) {
  switch (dtype) {
    case DType::kFloat16:
      return function(TypeTag<__half>{});
    case DType::kBFloat16:
      return function(TypeTag<__nv_bfloat16>{});
    case DType::kFloat32:
      return function(TypeTag<float>{});
    default:
      return function(TypeTag<double>{});
  }
}

// The type in which arithmetic on T is done.
template <class T>
using Compute = std::conditional_t<std::is_same_v<T, double>, double, float>;

template <class T, int kCount>
struct alignas(sizeof(T) * kCount) Vector {
  T values[kCount];
};

template <class Half>
TK_DEVICE uint32_t pack_pair(float low, float high) {
  uint32_t bits;
  if constexpr (std::is_same_v<Half, __half>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  }
  return bits;
}

// Half types are rounded in pairs: the instruction for one value runs at a quarter of the rate.
template <class T, int kCount>
TK_DEVICE Vector<T, kCount> round_to(const Compute<T> (&values)[kCount]) {
  Vector<T, kCount> rounded;
  if constexpr (sizeof(T) == 2 && kCount % 2 == 0) {
    Vector<uint32_t, kCount / 2> pairs;
#pragma unroll
    for (int i = 0; i < kCount; i += 2)
      pairs.values[i / 2] = pack_pair<T>(values[i], values[i + 1]);
    memcpy(&rounded, &pairs, sizeof(rounded));
  } else {
#pragma unroll
    for (int i = 0; i < kCount; ++i) rounded.values[i] = static_cast<T>(values[i]);
  }
  return rounded;
}

template <class Half>
TK_DEVICE float2 unpack_pair(uint32_t bits) {
  if constexpr (std::is_same_v<Half, __half>) {
    return __half22float2(reinterpret_cast<const __half2&>(bits));
  } else {
    return {__uint_as_float(bits << 16), __uint_as_float(bits & 0xffff0000u)};
  }
}

}  // namespace tk
