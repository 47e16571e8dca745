// The epilogue for a few adjacent columns at any address, where there is too little output for
// staging to pay, or no accumulator tile to begin with.
#pragma once

#include "kernels/activation/functions.cuh"
#include "kernels/gemm/problem.h"

namespace tk::gemm {

// kCount adjacent columns of a matrix whose elements are Element, or float with a half Element.
template <class Element, int kCount>
class Columns {
 public:
  using Real = Compute<Element>;

  // Only the first `count` columns exist.
  TK_DEVICE Columns(const Matrix& matrix, BatchIndex batch, int column, int count)
      : matrix_(matrix), count_(count) {
    if (!matrix) return;
    first_ = is_wide() ? static_cast<void*>(matrix.at<Real>(batch, 0, column))
                       : matrix.at<Element>(batch, 0, column);
    const int vector_bytes = kCount * (is_wide() ? sizeof(Real) : sizeof(Element));
    is_vector_ = count >= kCount && matrix.column_stride == 1 && matrix.row_stride % kCount == 0 &&
                 (reinterpret_cast<uintptr_t>(first_) & (vector_bytes - 1)) == 0;
  }

  TK_DEVICE explicit operator bool() const { return first_ != nullptr; }

  TK_DEVICE void load(int row, Real (&values)[kCount]) const {
    with_row(row, [&](auto* first) {
      Vector<std::remove_pointer_t<decltype(first)>, kCount> loaded = {};
      if (is_vector_) {
        loaded = *reinterpret_cast<decltype(loaded)*>(first);
      } else {
        for_each_present([&](int i) { loaded.values[i] = first[i * matrix_.column_stride]; });
      }
#pragma unroll
      for (int i = 0; i < kCount; ++i) values[i] = static_cast<Real>(loaded.values[i]);
    });
  }

  TK_DEVICE void store(int row, const Real (&values)[kCount]) const {
    with_row(row, [&](auto* first) {
      using T = std::remove_pointer_t<decltype(first)>;
      Vector<T, kCount> rounded = round_to<T>(values);
      if (is_vector_) {
        *reinterpret_cast<decltype(rounded)*>(first) = rounded;
      } else {
        for_each_present([&](int i) { first[i] = rounded.values[i]; });
      }
    });
  }

 private:
  TK_DEVICE bool is_wide() const {
    return sizeof(Element) == 2 && matrix_.dtype == DType::kFloat32;
  }

  template <class Function>
  TK_DEVICE void with_row(int row, Function&& function) const {
    if (is_wide()) {
      function(static_cast<Real*>(first_) + row * matrix_.row_stride);
    } else {
      function(static_cast<Element*>(first_) + row * matrix_.row_stride);
    }
  }

  template <class Function>
  TK_DEVICE void for_each_present(Function&& function) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (i < count_) function(i);
    }
  }

  const Matrix& matrix_;
  void* first_ = nullptr;
  int count_;
  bool is_vector_ = false;
};

// Finishes kCount columns from `column` on, row by row; those at `n` and past it are dropped.
template <class Element, int kCount>
class ElementEpilogue {
 public:
  using Real = Compute<Element>;

  // Does all that is the same for every row, including reading the bias.
  TK_DEVICE ElementEpilogue(const Epilogue& epilogue, BatchIndex batch, int column, int n,
                            Real alpha, Real beta)
      : addend_(epilogue.addend, batch, column, n - column),
        preactivation_(epilogue.preactivation, batch, column, n - column),
        out_(epilogue.out, batch, column, n - column),
        activation_(epilogue.activation),
        alpha_(alpha),
        beta_(beta) {
    if (const Columns<Element, kCount> bias(epilogue.bias, batch, column, n - column); bias) {
      bias.load(0, bias_);
      for_each([&](int i) { bias_[i] *= beta; });
    }
  }

  TK_DEVICE void run(int row, Real (&values)[kCount]) const {
    Real addend[kCount];
    if (addend_) addend_.load(row, addend);
    for_each([&](int i) { values[i] = alpha_ * values[i] + bias_[i]; });
    if (preactivation_) preactivation_.store(row, values);
    dispatch_activation<Element>(activation_, [&](auto function) {
      for_each([&](int i) { values[i] = function.value(values[i]); });
    });
    if (addend_) for_each([&](int i) { values[i] += beta_ * addend[i]; });
    out_.store(row, values);
  }

 private:
  template <class Function>
  static TK_DEVICE void for_each(Function&& function) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) function(i);
  }

  Columns<Element, kCount> addend_, preactivation_, out_;
  TkActivation activation_;
  Real alpha_, beta_;
  Real bias_[kCount] = {};
};

}  // namespace tk::gemm
