// The rows `linear` and `_linear_forward`, which also returns the activation's input.
#include "kernels/common/error.h"
#include "ops/product.h"

namespace tk {
namespace {

enum { kX, kWeight, kBias, kResidual, kActivation };
constexpr TkParameter kParameters[] = {
    required("x", TK_TENSOR), required("weight", TK_TENSOR), optional("bias", TK_OPTIONAL_TENSOR),
    optional("residual", TK_OPTIONAL_TENSOR), optional("activation", TK_INT)};

Product describe(const Arguments& arguments) {
  Product product{arguments.tensor(kX), arguments.tensor(kWeight)};
  product.b_is_transposed = true;
  product.bias = arguments.optional_tensor(kBias);
  product.addend = arguments.optional_tensor(kResidual);
  product.activation = arguments.activation(kActivation);
  return product;
}

void infer(const Arguments& arguments, TkOutput* outputs) {
  const Product product = describe(arguments);
  if (product.b.rank() > 2) {
    reject("weight has shape ", product.b.shape, ", but needs 1 or 2 dimensions");
  }
  const Shape shape = product.output_shape();
  if (product.bias) require_same_dtype(*product.bias, product.a);
  const DType dtype = product.a.dtype;
  outputs[0] =
      contiguous_output(shape, product.addend ? promote(dtype, product.addend->dtype) : dtype);
}

void infer_forward(const Arguments& arguments, TkOutput* outputs) {
  infer(arguments, outputs);
  outputs[1] = contiguous_output(shape_of(outputs[0]), arguments.tensor(kX).dtype);
}

Support supports(const Arguments& arguments, const TkOutput* outputs, const Device& device) {
  return describe(arguments).support(outputs[0], device);
}

const char* launch(const Call& call) { return describe(call.arguments).launch(call, nullptr); }

const char* launch_forward(const Call& call) {
  return describe(call.arguments).launch(call, &call.outputs[1]);
}

constexpr Op kRows[] = {
    {signature("linear", kParameters, 1), infer, supports, launch},
    {signature("_linear_forward", kParameters, 2), infer_forward, supports, launch_forward},
};

}  // namespace

constexpr OpFamily kLinearOps = family(kRows);

}  // namespace tk
