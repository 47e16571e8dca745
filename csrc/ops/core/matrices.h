// Tensors as the matrices of a layer: `(..., in)` inputs and `(out, in)` weights.
#pragma once

#include <optional>

#include "kernels/gemm/problem.h"
#include "ops/core/op.h"

namespace tk {

// The product of all sizes but the last.
int64_t row_count(const Shape& shape);

Shape with_columns(Shape shape, int64_t columns);

// `tensor` with all but its last dimension as rows, if one stride leads from each to the next.
std::optional<Matrix> view_rows(const Tensor& tensor);

// The same for an output, which must allow it and have adjacent columns.
Matrix output_rows(const Tensor& tensor);

// Absent for null.
Matrix bias_row(const Tensor* bias);

Matrix transposed(Matrix matrix);

// The part that starts there. An absent matrix stays absent.
Matrix moved(Matrix matrix, int64_t row, int64_t column);

// One index of the first dimension.
Tensor plane_of(const Tensor& tensor, int index);

// A `(2, ..., n)` tensor whose first plane is `rows`.
inline Matrix with_planes(Matrix rows, const Tensor& tensor) {
  rows.batch_strides[0] = tensor.strides[0];
  return rows;
}

// out (m x n) = a (m x k) @ b.T
GemmProblem product_of(const Matrix& a, const Matrix& b, const Matrix& out, int64_t m, int64_t n,
                       int64_t k);

// The gradient `out` (n x k, in either layout) of a weight, from those of its m outputs.
GemmProblem weight_gradient(const Matrix& grad, const Matrix& x, const Tensor& out, int64_t m);

// A matrix with strides (1, rows) if `transposed`.
TkOutput weight_output(int64_t rows, int64_t columns, DType dtype, bool transposed);

// Checks `x @ weight.T + bias`, and returns its shape.
Shape layer_shape(const Tensor& x, const Tensor& weight, const Tensor* bias);

// Checks `grad @ weight`, and returns its shape.
Shape input_gradient_shape(const Tensor& grad, const Tensor& weight);

constexpr Support kExtentRefusal{kNoBackend, "a dimension of the product is past 2^31"};

// Where the products of `rows` rows run whose other sizes are at most `width`.
Support matrix_support(DType dtype, int64_t rows, int64_t width, const Device& device);

}  // namespace tk
