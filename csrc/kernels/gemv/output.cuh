#pragma once

#include "kernels/activation/functions.cuh"
#include "kernels/gemv/gemv.h"

namespace tk::gemv {

template <class T>
TK_DEVICE T value_or_zero(const void* values, int64_t index) {
  return values ? static_cast<const T*>(values)[index] : T{};
}

// Both sums include their biases. The second counts only with a gate.
template <class T, int kWidth>
TK_DEVICE void activate(const Gemv& p, float (&sums)[kWidth], const float (&second_sums)[kWidth]) {
  dispatch_activation<T>(p.activation, [&](auto function) {
#pragma unroll
    for (float& sum : sums) sum = function.value(sum);
  });
#pragma unroll
  for (int i = 0; p.is_gated && i < kWidth; ++i) sums[i] *= second_sums[i];
}

}  // namespace tk::gemv
