// What the norms' rows share.
#pragma once

#include <algorithm>

#include "kernels/common/error.h"
#include "kernels/norm/problem.h"
#include "ops/core/dimensions.h"
#include "ops/core/op.h"

namespace tk {

// A norm's input, with its last `dims` dimensions as the columns.
class Split {
 public:
  Split(const Tensor& x, int64_t dims) : shape_(x.shape), dims_(dims) {
    if (dims < 1 || dims > x.rank()) {
      reject("dims is ", dims, ", but needs to be from 1 to the rank of x, which has shape ",
             x.shape);
    }
  }

  Shape normalized_shape() const {
    Shape shape;
    for (int back = dims_ - 1; back >= 0; --back) shape.append(shape_.from_end(back));
    return shape;
  }

  void require_parameter(const Tensor* parameter) const {
    if (parameter != nullptr && !(parameter->shape == normalized_shape())) {
      reject(parameter->name, " has shape ", parameter->shape, ", but needs ", normalized_shape(),
             ", the normalized shape");
    }
  }

  void require_like_input(const Tensor* tensor) const {
    if (tensor != nullptr && !(tensor->shape == shape_)) {
      reject(tensor->name, " has shape ", tensor->shape, ", but needs ", shape_,
             ", the shape of x");
    }
  }

  norm::Norm describe(bool centered, double eps, double weight_offset) const {
    norm::Norm norm{1, 1, centered, static_cast<float>(eps), static_cast<float>(weight_offset)};
    for (int back = 0; back < shape_.rank; ++back) {
      (back < dims_ ? norm.width : norm.rows) *= shape_.from_end(back);
    }
    return norm;
  }

  // `tensor` broadcasts to the input's shape, or is null or empty.
  // Inlined with one dimension, it gets a false warning from GCC.
  [[gnu::noinline]] norm::Matrix matrix(const Tensor* tensor) const {
    norm::Matrix matrix;
    if (tensor == nullptr || tensor->shape.is_empty()) return matrix;
    Dimensions<1> columns, rows;
    for (int back = 0; back < shape_.rank; ++back) {
      (back < dims_ ? columns : rows)
          .wrap({shape_.from_end(back), {tensor->stride_from_end(back)}});
    }
    matrix.data = tensor->data;
    matrix.dtype = tensor->dtype;
    matrix.column_rank = std::max(columns.count(), 1);
    matrix.row_rank = std::max(rows.count(), 1);
    for (int i = 0; i < matrix.column_rank + matrix.row_rank; ++i) {
      const Dimension<1>& loop = i < matrix.column_rank ? columns[i] : rows[i - matrix.column_rank];
      matrix.axes[i] = {loop.size, loop.strides[0]};
    }
    return matrix;
  }

 private:
  const Shape& shape_;
  int dims_;
};

inline Support unless_float64(bool has_float64) {
  if (has_float64) return {kNoBackend, "the norm kernels do not compute in float64"};
  return {kPortable};
}

inline bool any_float64(std::initializer_list<const Tensor*> tensors) {
  return std::any_of(tensors.begin(), tensors.end(), [](const Tensor* tensor) {
    return tensor != nullptr && tensor->dtype == DType::kFloat64;
  });
}

}  // namespace tk
