// The tensors of one weight, which may be quantised.
#pragma once

#include "kernels/gemv/gemv.h"
#include "ops/core/sequence.h"

namespace tk {

constexpr Parameter kGroupSize = optional_integer("group_size", 128);

struct StoredWeight {
  const Tensor& values;
  const Tensor* scale;
  const Tensor* zero_point;
  int64_t group_size;

  bool is_quantized() const { return !is_floating(values.dtype); }
  int64_t columns() const { return values.shape.from_end(1); }
  int64_t depth() const { return values.shape.from_end(0) << (values.dtype == DType::kUInt8); }
  // Of the values that it stands for.
  Shape shape() const;

  // Checks that it stands for values of `dtype`, with any number of matrices.
  void check(DType dtype) const;
  // Checks `x @ weight.T + bias`, and returns its shape. With experts the weight has a matrix for
  // each, and the bias may have a row for each.
  Shape check_layer(const Tensor& x, const Tensor* bias, const Tensor* offsets = nullptr) const;
  Support support(DType dtype) const;

  Weight describe() const;
  Gemv::Layer as_layer(Sequence& sequence, const Tensor* bias, int first_column) const;
  // `out` has its shape.
  void dequantize(Sequence& sequence, const Tensor& out) const;
  // The values themselves, or a temporary with those that they stand for.
  Tensor plain(Sequence& sequence, DType dtype) const;
};

// With no layers yet, but the format of `weight`.
Gemv gemv_of(Sequence& sequence, const StoredWeight& weight, const Tensor& x,
             const Tensor* residual, const Tensor& out);

void run_gemv(Sequence& sequence, const Gemv& problem);

}  // namespace tk
