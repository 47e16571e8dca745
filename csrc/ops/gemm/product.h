// A matrix product with NumPy's batching and a fused epilogue: what `gemm` and `linear` share.
#pragma once

#include "ops/core/sequence.h"

namespace tk {

// Whether an epilogue can read or write `dtype` beside such operands.
constexpr bool fits_epilogue(DType operands, DType dtype) {
  return dtype == operands || (is_half(operands) && dtype == DType::kFloat32);
}

constexpr Support kEpilogueTypeRefusal{
    kNoBackend, "the epilogue takes the operands' dtype, or float32 with half operands"};

// activation(alpha * (a @ b) + beta * bias) + beta * addend; `bias` and `addend` are broadcast.
struct Product {
  const Tensor& a;
  const Tensor& b;
  bool b_is_transposed = false;  // b is stored as (n, k), like a layer's weight
  const Tensor* bias = nullptr;
  const Tensor* addend = nullptr;
  double alpha = 1;
  double beta = 1;
  TkActivation activation = TK_ACTIVATION_NONE;

  // Checks the tensors against each other.
  Shape output_shape() const;
  // Whether a tensor that is broadcast to the output is the same for all rows of a matrix.
  bool repeats_over_rows(const Tensor& tensor) const;
  Support support(const TkOutput& output, const Device& device) const;
  // `out` is not empty.
  void run(Sequence& sequence, const Tensor& out, const Tensor* preactivation) const;
  const char* launch(const Call& call, const Tensor* preactivation) const;
};

}  // namespace tk
