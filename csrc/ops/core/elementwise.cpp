#include "ops/core/elementwise.h"

#include <algorithm>

#include "ops/core/dimensions.h"

namespace tk {

const char* run_elementwise([[maybe_unused]] const Queue& queue, Elementwise formula,
                            TkActivation activation, const Tensor& out, const Tensor& x,
                            const Tensor* factor) {
  Dimension<3> by_out_stride[TK_MAX_RANK];
  for (int dim = 0; dim < x.rank(); ++dim) {
    by_out_stride[dim] = {x.shape[dim],
                          {out.strides[dim], x.strides[dim], factor ? factor->strides[dim] : 0}};
  }
  std::sort(by_out_stride, by_out_stride + x.rank(),
            [](const auto& left, const auto& right) { return left.strides[0] < right.strides[0]; });
  Dimensions<3> loops;
  for (int dim = 0; dim < x.rank(); ++dim) loops.wrap(by_out_stride[dim]);

  ActivationProblem problem{
      formula, activation,     x.dtype,      std::max(loops.count(), 1),
      {},      {out.data, {}}, {x.data, {}}, {factor ? factor->data : nullptr, {}}};
  for (int dim = 0; dim < problem.rank; ++dim) {
    problem.shape[dim] = loops[dim].size;
    problem.out.strides[dim] = loops[dim].strides[0];
    problem.x.strides[dim] = loops[dim].strides[1];
    problem.factor.strides[dim] = loops[dim].strides[2];
  }
  if constexpr (kWithCuda) return launch_activation(queue, problem);
  return nullptr;
}

}  // namespace tk
