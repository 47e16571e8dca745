// The rows `linear`; `_linear_forward`, which also returns the activation's input; and
// `_linear_weight_backward`, the gradients of a weight and its bias from one kernel.
#include <algorithm>

#include "kernels/common/error.h"
#include "ops/core/matrices.h"
#include "ops/gemm/product.h"

namespace tk {
namespace {

enum { kX, kWeight, kBias, kResidual, kActivation };
constexpr Parameter kParameters[] = {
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

namespace weight_backward {

enum { kGrad, kInput, kTransposed };
constexpr Parameter kParameters[] = {required("grad", TK_TENSOR), required("x", TK_TENSOR),
                                     required("transposed", TK_BOOL)};

void infer(const Arguments& arguments, TkOutput* outputs) {
  const Tensor &grad = arguments.tensor(kGrad), &x = arguments.tensor(kInput);
  require_same_dtype(x, grad);
  const int64_t n = grad.shape.from_end(0), k = x.shape.from_end(0);
  if (grad.rank() == 0 || !(x.shape == with_columns(grad.shape, k))) {
    reject("x has shape ", x.shape, ", but needs the rows of grad, of shape ", grad.shape);
  }
  outputs[0] = weight_output(n, k, x.dtype, arguments.integer(kTransposed));
  outputs[1] = contiguous_output({1, {n}}, x.dtype);
}

Support supports(const Arguments& arguments, const TkOutput* outputs, const Device& device) {
  const Tensor& x = arguments.tensor(kInput);
  const auto [shorter, longer] = std::minmax(outputs[0].shape[0], outputs[0].shape[1]);
  if (x.shape.from_end(0) == 0) return {kNoBackend, "x has no features"};
  if (row_count(x.shape) > kMaxGemmExtent) return kExtentRefusal;
  return matrix_support(x.dtype, longer, shorter, device);
}

const char* launch(const Call& call) {
  const Tensor &x = call.arguments.tensor(kInput), &bias = call.outputs[1];
  return Sequence::run(call, [&](Sequence& sequence) {
    const Matrix grad = sequence.input_rows(call.arguments.tensor(kGrad));
    GemmProblem problem =
        weight_gradient(grad, sequence.input_rows(x), call.outputs[0], row_count(x.shape));
    problem.row_sums = {bias.data, bias.dtype, bias.strides[0], problem.row_sums.of_b};
    sequence.multiply(problem);
  });
}

}  // namespace weight_backward

constexpr Op kRows[] = {
    {signature("linear", kParameters, 1), kHopper | kCublasLt, infer, supports, launch},
    {signature("_linear_forward", kParameters, 2), kHopper | kCublasLt, infer_forward, supports,
     launch_forward},
    {signature("_linear_weight_backward", weight_backward::kParameters, 2), kHopper,
     weight_backward::infer, weight_backward::supports, weight_backward::launch},
};

const Registration kRegistration(kRows);

}  // namespace
}  // namespace tk
