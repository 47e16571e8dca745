// The epilogue for a few adjacent elements at any address, where there is too little output for
// staging to pay, or no accumulator tile to begin with.
#pragma once

#include "kernels/activation/functions.cuh"
#include "kernels/gemm/problem.h"

namespace tk::gemm {

// Finishes kCount elements of a row from `column` on; those at `n` and past it are dropped.
template <class Element, int kCount>
class ElementEpilogue {
 public:
  using Real = Compute<Element>;

  // Reads the bias and the addend, so that their latency overlaps with fetching the products.
  TK_DEVICE ElementEpilogue(const Epilogue& epilogue, BatchIndex batch, int row, int column, int n)
      : epilogue_(epilogue), batch_(batch), row_(row), column_(column), count_(n - column) {
    load(epilogue.bias, bias_);
    load(epilogue.addend, addend_);
  }

  TK_DEVICE void run(Real (&values)[kCount], Real alpha, Real beta) const {
    for_each([&](int i) { values[i] *= alpha; });
    if (epilogue_.bias) for_each([&](int i) { values[i] += beta * bias_[i]; });
    store(epilogue_.preactivation, values);
    dispatch_activation<Element>(epilogue_.activation, [&](auto function) {
      for_each([&](int i) { values[i] = function.value(values[i]); });
    });
    if (epilogue_.addend) for_each([&](int i) { values[i] += beta * addend_[i]; });
    store(epilogue_.out, values);
  }

 private:
  template <class Function>
  static TK_DEVICE void for_each(Function&& function) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) function(i);
  }

  // Calls function(i, element) for the elements inside the matrix, if there is one.
  template <class Function>
  TK_DEVICE void visit(const Matrix& matrix, Function&& function) const {
    const auto visit_as = [&](auto* first) {
      for_each([&](int i) {
        if (i < count_) function(i, first[i * matrix.column_stride]);
      });
    };
    if (!matrix) return;
    if (sizeof(Element) == 2 && matrix.dtype == DType::kFloat32) {
      visit_as(matrix.at<float>(batch_, row_, column_));
    } else {
      visit_as(matrix.at<Element>(batch_, row_, column_));
    }
  }

  TK_DEVICE void load(const Matrix& matrix, Real (&values)[kCount]) const {
    visit(matrix, [&](int i, auto& element) { values[i] = static_cast<Real>(element); });
  }

  TK_DEVICE void store(const Matrix& matrix, const Real (&values)[kCount]) const {
    visit(matrix, [&](int i, auto& element) {
      element = static_cast<std::remove_reference_t<decltype(element)>>(values[i]);
    });
  }

  const Epilogue& epilogue_;
  BatchIndex batch_;
  int row_, column_, count_;
  Real bias_[kCount] = {}, addend_[kCount] = {};
};

}  // namespace tk::gemm
