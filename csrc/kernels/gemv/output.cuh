#pragma once

#include "kernels/activation/functions.cuh"
#include "kernels/gemv/gemv.h"

namespace tk::gemv {

template <class T>
TK_DEVICE T value_or_zero(const void* values, int64_t index) {
  return values ? static_cast<const T*>(values)[index] : T{};
}

// Up to kWidth adjacent elements of the output. Their residuals are loaded early, and converted
// only when needed.
template <class T, int kWidth>
class Output {
 public:
  TK_DEVICE Output(const Gemv& p, int row, int column, int count) : count_(count) {
    target_ = static_cast<T*>(p.out) + row * p.out_stride + column;
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      residuals_[i] =
          value_or_zero<T>(i < count ? p.residual : nullptr, row * p.residual_stride + column + i);
    }
  }

  TK_DEVICE bool exists() const { return count_ > 0; }

  // Both sums include their biases. The second counts only with a gate.
  TK_DEVICE void store(const Gemv& p, Vector<float, kWidth> sums,
                       Vector<float, kWidth> second_sums) const {
    dispatch_activation<T>(p.activation, [&](auto function) {
#pragma unroll
      for (float& sum : sums.values) sum = function.value(sum);
    });
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      if (p.is_gated) sums.values[i] *= second_sums.values[i];
      if (i < count_) target_[i] = T(sums.values[i] + float(residuals_[i]));
    }
  }

 private:
  T* target_;
  T residuals_[kWidth];
  int count_;
};

}  // namespace tk::gemv
