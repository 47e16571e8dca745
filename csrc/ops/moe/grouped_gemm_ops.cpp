// The rows `grouped_gemm`; `_grouped_gemm_forward`, which also returns the activation's input; and
// `_grouped_gemm_weight_backward`, the gradient of `b`.
#include "kernels/common/error.h"
#include "ops/core/matrices.h"
#include "ops/moe/grouped_product.h"

namespace tk {
namespace {

enum { kA, kB, kOffsets, kBias, kActivation };
constexpr Parameter kParameters[] = {required("a", TK_TENSOR), required("b", TK_TENSOR),
                                     required("offsets", TK_TENSOR).holding(Holds::kIndices),
                                     optional("bias", TK_OPTIONAL_TENSOR),
                                     optional("activation", TK_INT)};

void infer(const Arguments& arguments, TkOutput* outputs) {
  const Tensor &a = arguments.tensor(kA), &b = arguments.tensor(kB);
  const Tensor& offsets = arguments.tensor(kOffsets);
  require_rank(a, 2, "(tokens, K)");
  require_rank(b, 3, "(groups, K, N)");
  require_same_dtype(b, a);
  if (b.shape[1] != a.shape[1]) {
    reject("b has shape ", b.shape, ", but needs size ", a.shape[1],
           " in dimension 1 to match a of shape ", a.shape);
  }
  if (const Shape wanted{1, {b.shape[0]}}; !(offsets.shape == wanted)) {
    reject("offsets has shape ", offsets.shape, ", but needs ", wanted,
           ", an end for each matrix of b");
  }
  if (const Tensor* bias = arguments.optional_tensor(kBias)) {
    require_same_dtype(*bias, a);
    const Shape each{2, {b.shape[0], b.shape[2]}}, shared{1, {b.shape[2]}};
    if (!(bias->shape == each) && !(bias->shape == shared)) {
      reject("bias has shape ", bias->shape, ", but needs ", each, " or ", shared);
    }
  }
  arguments.activation(kActivation);
  outputs[0] = contiguous_output({2, {a.shape[0], b.shape[2]}}, a.dtype);
}

void infer_forward(const Arguments& arguments, TkOutput* outputs) {
  infer(arguments, outputs);
  outputs[1] = outputs[0];
}

Support supports(const Arguments& arguments, const TkOutput*, const Device& device) {
  const Shape& b = arguments.tensor(kB).shape;
  return grouped_support(arguments.tensor(kA), b[0], b[2], device);
}

template <bool kSavesPreactivation>
const char* launch(const Call& call) {
  const Arguments& arguments = call.arguments;
  const GroupedProduct product{arguments.tensor(kA), arguments.tensor(kB),
                               arguments.tensor(kOffsets), arguments.optional_tensor(kBias),
                               arguments.activation(kActivation)};
  return Sequence::run(call, [&](Sequence& sequence) {
    product.run(sequence, call.outputs[0], kSavesPreactivation ? &call.outputs[1] : nullptr);
  });
}

namespace weight_backward {

enum { kGrad = kB, kTransposed = kOffsets + 1 };
constexpr Parameter kParameters[] = {required("a", TK_TENSOR), required("grad", TK_TENSOR),
                                     required("offsets", TK_TENSOR).holding(Holds::kIndices),
                                     required("transposed", TK_BOOL)};

void infer(const Arguments& arguments, TkOutput* outputs) {
  const Tensor &a = arguments.tensor(kA), &grad = arguments.tensor(kGrad);
  const Tensor& offsets = arguments.tensor(kOffsets);
  require_rank(a, 2, "(tokens, K)");
  require_rank(grad, 2, "(tokens, N)");
  require_rank(offsets, 1, "(groups,)");
  require_same_dtype(grad, a);
  if (grad.shape[0] != a.shape[0]) {
    reject("grad has shape ", grad.shape, ", but needs the rows of a, of shape ", a.shape);
  }
  const Shape shape{3, {offsets.shape[0], a.shape[1], grad.shape[1]}};
  outputs[0] = arguments.integer(kTransposed) ? channels_last_output(shape, a.dtype)
                                              : contiguous_output(shape, a.dtype);
}

Support supports(const Arguments& arguments, const TkOutput* outputs, const Device& device) {
  const Shape shape = shape_of(outputs[0]);
  return grouped_support(arguments.tensor(kA), shape[0], shape[2], device);
}

const char* launch(const Call& call) {
  const Tensor &a = call.arguments.tensor(kA), &out = call.outputs[0];
  GemmProblem problem = weight_gradient(*view_rows(a), *view_rows(call.arguments.tensor(kGrad)),
                                        plane_of(out, 0), a.shape[0]);
  problem.epilogue.out.batch_strides[0] = out.stride_from_end(2);
  const FusedGemm gemm = grouped(Fusion::kGroupedDepth, problem, call.arguments.tensor(kOffsets));
  return Sequence::run(call, [&](Sequence& sequence) { sequence.multiply(gemm); });
}

}  // namespace weight_backward

constexpr Op kRows[] = {
    {signature("grouped_gemm", kParameters, 1), kHopper, infer, supports, launch<false>},
    {signature("_grouped_gemm_forward", kParameters, 2), kHopper, infer_forward, supports,
     launch<true>},
    {signature("_grouped_gemm_weight_backward", weight_backward::kParameters, 1), kHopper,
     weight_backward::infer, weight_backward::supports, weight_backward::launch},
};

const Registration kRegistration(kRows);

}  // namespace
}  // namespace tk
