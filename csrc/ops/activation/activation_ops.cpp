// The rows `gelu` and `_activation_backward`.
#include "kernels/activation/host_gelu.h"
#include "kernels/common/error.h"
#include "ops/core/elementwise.h"
#include "ops/core/op.h"

namespace tk {
namespace {

namespace gelu {

enum { kX, kApproximate };
constexpr Parameter kParameters[] = {required("x", TK_TENSOR), optional("approximate", TK_BOOL)};

void infer(const Arguments& arguments, TkOutput* outputs) {
  outputs[0] = elementwise_output({&arguments.tensor(kX)});
}

const char* launch(const Call& call) {
  const bool approximate = call.arguments.integer(kApproximate) != 0;
  return run_elementwise(call.queue, Elementwise::kValue,
                         approximate ? TK_ACTIVATION_GELU_TANH : TK_ACTIVATION_GELU,
                         call.outputs[0], call.arguments.tensor(kX));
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
constexpr Parameter kParameters[] = {required("grad", TK_TENSOR), required("x", TK_TENSOR),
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
  return run_elementwise(call.queue, Elementwise::kBackward, call.arguments.activation(kActivation),
                         call.outputs[0], call.arguments.tensor(kX), &call.arguments.tensor(kGrad));
}

}  // namespace backward

constexpr Op kRows[] = {
    {signature("gelu", gelu::kParameters, 1), kPortable, gelu::infer, always, gelu::launch,
     gelu::run_on_host},
    {signature("_activation_backward", backward::kParameters, 1), kPortable, backward::infer,
     always, backward::launch},
};

const Registration kRegistration(kRows);

}  // namespace
}  // namespace tk
