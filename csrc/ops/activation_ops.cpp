// The rows `gelu` and `_activation_backward`.
#include <algorithm>

#include "kernels/activation/activation.h"
#include "kernels/activation/host_gelu.h"
#include "kernels/common/error.h"
#include "ops/dimensions.h"
#include "ops/op.h"

namespace tk {
namespace {

Support always(const Arguments&, const TkOutput*, const Device&) {
  return {TK_ROUTE_KERNEL, nullptr};
}

const char* run(const Call& call, TkActivation activation, const Tensor& x, const Tensor* grad) {
  const Tensor& out = call.outputs[0];
  Dimension<3> by_out_stride[TK_MAX_RANK];
  for (int dim = 0; dim < x.rank(); ++dim) {
    by_out_stride[dim] = {x.shape[dim],
                          {out.strides[dim], x.strides[dim], grad ? grad->strides[dim] : 0}};
  }
  std::sort(by_out_stride, by_out_stride + x.rank(),
            [](const auto& left, const auto& right) { return left.strides[0] < right.strides[0]; });
  Dimensions<3> loops;
  for (int dim = 0; dim < x.rank(); ++dim) loops.wrap(by_out_stride[dim]);

  ActivationProblem problem{activation,     x.dtype,      std::max(loops.count(), 1),       {},
                            {out.data, {}}, {x.data, {}}, {grad ? grad->data : nullptr, {}}};
  for (int dim = 0; dim < problem.rank; ++dim) {
    problem.shape[dim] = loops[dim].size;
    problem.out.strides[dim] = loops[dim].strides[0];
    problem.x.strides[dim] = loops[dim].strides[1];
    problem.grad.strides[dim] = loops[dim].strides[2];
  }
  if constexpr (kWithCuda) return launch_activation(call.queue, problem);
  return nullptr;
}

namespace gelu {

enum { kX, kApproximate };
constexpr TkParameter kParameters[] = {required("x", TK_TENSOR), optional("approximate", TK_BOOL)};

void infer(const Arguments& arguments, TkOutput* outputs) {
  outputs[0] = elementwise_output({&arguments.tensor(kX)});
}

const char* launch(const Call& call) {
  const bool approximate = call.arguments.integer(kApproximate) != 0;
  return run(call, approximate ? TK_ACTIVATION_GELU_TANH : TK_ACTIVATION_GELU,
             call.arguments.tensor(kX), nullptr);
}

const char* run_on_host(const Arguments& arguments, const Tensor* outputs,
                        const HostThreads& threads) {
  const Tensor& x = arguments.tensor(kX);
  int64_t count = 1;
  for (int dim = 0; dim < x.rank(); ++dim) count *= x.shape[dim];
  return run_host_gelu(threads, x.dtype, arguments.integer(kApproximate) != 0, x.data,
                       outputs[0].data, count);
}

}  // namespace gelu

namespace backward {

enum { kGrad, kX, kActivation };
constexpr TkParameter kParameters[] = {required("grad", TK_TENSOR), required("x", TK_TENSOR),
                                       required("activation", TK_INT)};

void infer(const Arguments& arguments, TkOutput* outputs) {
  const Tensor &grad = arguments.tensor(kGrad), &x = arguments.tensor(kX);
  if (arguments.activation(kActivation) == TK_ACTIVATION_NONE) {
    reject("activation is 0 (none), but needs to name one");
  }
  require_same_dtype(grad, x);
  if (!(grad.shape == x.shape)) {
    reject("grad has shape ", grad.shape, ", but needs ", x.shape, ", the shape of x");
  }
  outputs[0] = elementwise_output({&grad, &x});
}

const char* launch(const Call& call) {
  return run(call, call.arguments.activation(kActivation), call.arguments.tensor(kX),
             &call.arguments.tensor(kGrad));
}

}  // namespace backward

constexpr Op kRows[] = {
    {signature("gelu", gelu::kParameters, 1), gelu::infer, always, gelu::launch, gelu::run_on_host},
    {signature("_activation_backward", backward::kParameters, 1), backward::infer, always,
     backward::launch},
};

}  // namespace

constexpr OpFamily kActivationOps = family(kRows);

}  // namespace tk
