#include "ops/moe/grouped_product.h"

#include <algorithm>
#include <utility>

#include "ops/core/matrices.h"

namespace tk {

Matrix per_group(const Tensor& tensor) {
  return {tensor.data,
          tensor.dtype,
          tensor.stride_from_end(1),
          tensor.stride_from_end(0),
          {tensor.stride_from_end(2)}};
}

Matrix bias_per_group(const Tensor* bias) {
  Matrix rows = bias_row(bias);
  std::swap(rows.row_stride, rows.batch_strides[0]);
  return rows;
}

void GroupedProduct::run(Sequence& sequence, const Tensor& out, const Tensor* preactivation) const {
  GemmProblem problem = product_of(*view_rows(a), transposed(per_group(b)), output_rows(out),
                                   a.shape[0], b.shape[2], a.shape[1]);
  Epilogue& epilogue = problem.epilogue;
  epilogue.activation = activation;
  if (preactivation) epilogue.preactivation = output_rows(*preactivation);
  epilogue.bias = bias_per_group(bias);
  sequence.multiply(grouped(Fusion::kGroupedRows, problem, offsets));
}

Support grouped_support(const Tensor& a, int64_t groups, int64_t n, const Device& device) {
  if (groups == 0 || groups > kMaxGroups) {
    return {kNoBackend, "the kernel takes 1 to 1024 groups"};
  }
  // Each group may end in a partial tile.
  const int64_t rows = std::max(a.shape[0], groups * a.shape[1]) + 256 * (groups + 1);
  return matrix_support(a.dtype, rows, std::max(n, a.shape[1]), device);
}

Groups groups_of(const Tensor& offsets) {
  return {offsets.data, offsets.dtype, offsets.strides[0], static_cast<int>(offsets.shape[0])};
}

FusedGemm grouped(Fusion fusion, GemmProblem& problem, const Tensor& offsets) {
  problem.batch[0] = offsets.shape[0];
  FusedGemm gemm{fusion, &problem};
  gemm.groups = groups_of(offsets);
  return gemm;
}

}  // namespace tk
