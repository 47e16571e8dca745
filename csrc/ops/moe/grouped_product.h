// A product whose rows come in groups, each with its own matrix.
#pragma once

#include "ops/core/sequence.h"

namespace tk {

// A `(groups, rows, columns)` tensor.
Matrix per_group(const Tensor& tensor);

// Absent for null.
Matrix bias_per_group(const Tensor* bias);

// activation(a[rows] @ b[group] + bias[group])
struct GroupedProduct {
  const Tensor &a, &b, &offsets;
  const Tensor* bias;
  TkActivation activation;

  void run(Sequence& sequence, const Tensor& out, const Tensor* preactivation) const;
};

Support grouped_support(const Tensor& a, int64_t groups, int64_t n, const Device& device);

Groups groups_of(const Tensor& offsets);

// Makes the groups the problem's batch.
FusedGemm grouped(Fusion fusion, GemmProblem& problem, const Tensor& offsets);

}  // namespace tk
