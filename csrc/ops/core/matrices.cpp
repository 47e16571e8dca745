#include "ops/core/matrices.h"

#include <algorithm>
#include <utility>

#include "kernels/common/error.h"
#include "ops/core/dimensions.h"

namespace tk {
namespace {

// `weight` must match the last dimension of `rows` in its dimension `inner`.
Shape multiplied_shape(const Tensor& rows, const Tensor& weight, int inner) {
  if (rows.rank() == 0) reject(rows.name, " is a scalar, but needs at least 1 dimension");
  if (weight.rank() != 2) {
    reject(weight.name, " has shape ", weight.shape, ", but needs 2 dimensions");
  }
  require_same_dtype(weight, rows);
  if (weight.shape[inner] != rows.shape.from_end(0)) {
    reject(weight.name, " has shape ", weight.shape, ", but needs size ", rows.shape.from_end(0),
           " in dimension ", inner, " to match ", rows.name, " of shape ", rows.shape);
  }
  return with_columns(rows.shape, weight.shape[1 - inner]);
}

}  // namespace

int64_t row_count(const Shape& shape) {
  int64_t rows = 1;
  for (int dim = 0; dim < shape.rank - 1; ++dim) rows *= shape[dim];
  return rows;
}

Shape with_columns(Shape shape, int64_t columns) {
  shape.sizes[shape.rank - 1] = columns;
  return shape;
}

std::optional<Matrix> view_rows(const Tensor& tensor) {
  Dimensions<1> rows;
  for (int dim = tensor.rank() - 2; dim >= 0; --dim) {
    rows.wrap({tensor.shape[dim], {tensor.strides[dim]}});
  }
  if (rows.count() > 1 && !tensor.shape.is_empty()) return std::nullopt;
  return Matrix{tensor.data, tensor.dtype, rows[0].strides[0], tensor.stride_from_end(0)};
}

Matrix output_rows(const Tensor& tensor) {
  const std::optional<Matrix> rows = view_rows(tensor);
  if (!rows || (rows->column_stride > 1 && !tensor.shape.is_empty())) {
    reject(tensor.name, " needs stride 1 in its last dimension, and evenly spaced rows");
  }
  return *rows;
}

Matrix bias_row(const Tensor* bias) { return bias != nullptr ? *view_rows(*bias) : Matrix{}; }

Matrix transposed(Matrix matrix) {
  std::swap(matrix.row_stride, matrix.column_stride);
  return matrix;
}

Matrix moved(Matrix matrix, int64_t row, int64_t column) {
  const int64_t elements = row * matrix.row_stride + column * matrix.column_stride;
  if (matrix) matrix.data = static_cast<char*>(matrix.data) + elements * size_of(matrix.dtype);
  return matrix;
}

Tensor plane_of(const Tensor& tensor, int index) {
  Tensor plane = tensor;
  plane.data += index * tensor.strides[0] * size_of(tensor.dtype);
  --plane.shape.rank;
  std::copy_n(tensor.shape.sizes + 1, plane.rank(), plane.shape.sizes);
  std::copy_n(tensor.strides + 1, plane.rank(), plane.strides);
  return plane;
}

GemmProblem product_of(const Matrix& a, const Matrix& b, const Matrix& out, int64_t m, int64_t n,
                       int64_t k) {
  GemmProblem problem{m, n, k, {1, 1}, a, b, {}};
  problem.epilogue.out = out;
  return problem;
}

GemmProblem weight_gradient(const Matrix& grad, const Matrix& x, const Tensor& out, int64_t m) {
  const int64_t n = out.shape[0], k = out.shape[1];
  const Matrix rows = *view_rows(out);
  if (rows.column_stride <= 1) return product_of(transposed(grad), transposed(x), rows, n, k, m);
  if (rows.row_stride > 1) reject(out.name, " needs stride 1 in one of its dimensions");
  GemmProblem problem = product_of(transposed(x), transposed(grad), transposed(rows), k, n, m);
  problem.row_sums.of_b = true;
  return problem;
}

TkOutput weight_output(int64_t rows, int64_t columns, DType dtype, bool transposed) {
  TkOutput output = contiguous_output({2, {rows, columns}}, dtype);
  if (transposed) {
    output.strides[0] = 1;
    output.strides[1] = std::max<int64_t>(rows, 1);
  }
  return output;
}

Shape layer_shape(const Tensor& x, const Tensor& weight, const Tensor* bias) {
  const Shape shape = multiplied_shape(x, weight, 1);
  if (bias != nullptr) {
    require_same_dtype(*bias, x);
    if (const Shape wanted{1, {weight.shape[0]}}; !(bias->shape == wanted)) {
      reject(bias->name, " has shape ", bias->shape, ", but needs ", wanted, " to match ",
             weight.name, " of shape ", weight.shape);
    }
  }
  return shape;
}

Shape input_gradient_shape(const Tensor& grad, const Tensor& weight) {
  return multiplied_shape(grad, weight, 0);
}

Support matrix_support(DType dtype, int64_t rows, int64_t width, const Device& device) {
  // The second bound keeps the number of tiles within 32 bits.
  if (std::max(rows, width) > kMaxGemmExtent || rows * ceil_div(width, 64) > kMaxGemmExtent) {
    return kExtentRefusal;
  }
  return best_of(kHopper | kCublasLt, dtype, device);
}

}  // namespace tk
