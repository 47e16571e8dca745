#pragma once

#include <torch_kernels/c_api.h>

#include "kernels/common/dtype.h"
#include "kernels/common/integer.h"

namespace tk {

// Two batch dimensions cover a (batch, heads) pair of any strides.
constexpr int kBatchRank = 2;

struct BatchIndex {
  int inner, outer;
};

// Strides are in elements, and 0 along a dimension that is broadcast or has one element.
struct Matrix {
  void* data = nullptr;  // null for an absent tensor
  DType dtype = DType::kFloat32;
  int64_t row_stride = 0;
  int64_t column_stride = 0;
  int64_t batch_strides[kBatchRank] = {};

  TK_HOST_DEVICE explicit operator bool() const { return data != nullptr; }

  template <class T>
  TK_HOST_DEVICE T* at(BatchIndex batch, int64_t row, int64_t column) const {
    return static_cast<T*>(data) + batch.inner * batch_strides[0] + batch.outer * batch_strides[1] +
           row * row_stride + column * column_stride;
  }
};

// preactivation = alpha * product + beta * bias
// out = activation(preactivation) + beta * addend
// `preactivation` has the operands' dtype; the others may also be float32 with half operands.
struct Epilogue {
  double alpha = 1;
  double beta = 1;
  TkActivation activation = TK_ACTIVATION_NONE;
  Matrix bias;  // the same for every row
  Matrix addend;
  Matrix preactivation;  // this and `out` have adjacent columns
  Matrix out;
};

// The product of a (m x k) and the transpose of b (n x k). Only k may be 0.
struct GemmProblem {
  int64_t m, n, k;
  int64_t batch[kBatchRank];
  Matrix a, b;
  Epilogue epilogue;

  int64_t batch_count() const { return batch[0] * batch[1]; }
};

// Coordinates are 32-bit in TMA and in cuBLASLt; this leaves room to round up to whole tiles.
constexpr int64_t kMaxGemmExtent = INT32_MAX - 4096;

}  // namespace tk
