// LayerNorm and RMSNorm, as work on the rows of matrices.
#pragma once

#include <torch_kernels/c_api.h>

#include "kernels/common/dtype.h"
#include "kernels/fp8/blocks.h"

namespace tk::norm {

// A strided tensor whose normalised dimensions are the columns. A weight has one row.
struct Matrix {
  struct Axis {
    int64_t size, stride;
  };

  char* data = nullptr;  // null if the tensor is absent or empty
  DType dtype = DType::kFloat32;
  int column_rank = 1, row_rank = 1;  // at least 1 each
  Axis axes[TK_MAX_RANK + 1] = {};    // innermost first, so the columns' come first
};

struct Norm {
  int64_t rows, width;
  bool centered;  // LayerNorm subtracts the mean, and RMSNorm does not
  float eps;
  float weight_offset;
};

// sum = x + residual, and out = normalize(sum) * (weight + weight_offset) + bias.
// If it modulates, x is first multiplied by `gate`, and runs of rows have parameters of their own.
struct Forward {
  Norm norm;
  Matrix x, residual, weight, bias, out, sum;
  bool modulates = false;  // needs can_modulate
  Matrix gate = {};
};

// `x` is what was normalised. Its gradient, plus `grad_sum`, goes to `grad_x` and `grad_copy`.
// The statistics are recomputed from it, in time that would be spent waiting for memory.
struct Backward {
  Norm norm;
  Matrix grad, x, weight, grad_sum, grad_x, grad_copy, grad_weight, grad_bias;
  fp8::TrailedRows rounded = {};  // grad_x again, from the one-pass kernel on Hopper

  int parameter_gradients() const {
    return (grad_weight.data != nullptr) + (grad_bias.data != nullptr);
  }
};

}  // namespace tk::norm
