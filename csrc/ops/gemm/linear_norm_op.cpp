// The row `linear_norm`: the norm of a layer's output and a residual, whose sum is never stored.
#include "kernels/common/error.h"
#include "kernels/gemm/plan/planner.h"
#include "ops/core/matrices.h"
#include "ops/norm/norm.h"

namespace tk {
namespace {

enum { kX, kWeight, kBias, kResidual, kNormWeight, kNormBias, kEps, kCentered };
constexpr Parameter kParameters[] = {required("x", TK_TENSOR),
                                     required("weight", TK_TENSOR),
                                     required("bias", TK_OPTIONAL_TENSOR),
                                     required("residual", TK_OPTIONAL_TENSOR),
                                     required("norm_weight", TK_OPTIONAL_TENSOR),
                                     required("norm_bias", TK_OPTIONAL_TENSOR),
                                     required("eps", TK_FLOAT),
                                     required("centered", TK_BOOL)};

void infer(const Arguments& in, TkOutput* outputs) {
  const Tensor& x = in.tensor(kX);
  const Shape shape = layer_shape(x, in.tensor(kWeight), in.optional_tensor(kBias));
  for (const int index : {kResidual, kNormWeight, kNormBias}) {
    const Tensor* tensor = in.optional_tensor(index);
    if (tensor == nullptr) continue;
    require_same_dtype(*tensor, x);
    const Shape wanted = index == kResidual ? shape : Shape{1, {shape.from_end(0)}};
    if (!(tensor->shape == wanted)) {
      reject(tensor->name, " has shape ", tensor->shape, ", but needs ", wanted);
    }
  }
  if (in.optional_tensor(kNormBias) && !in.integer(kCentered)) {
    reject("norm_bias needs a centred norm");
  }
  outputs[0] = contiguous_output(shape, x.dtype);
}

Support supports(const Arguments& in, const TkOutput* outputs, const Device& device) {
  const Tensor& x = in.tensor(kX);
  if (x.shape.from_end(0) > kMaxGemmExtent) return kExtentRefusal;
  return matrix_support(x.dtype, row_count(x.shape), shape_of(outputs[0]).from_end(0), device);
}

const char* launch(const Call& call) {
  const Arguments& in = call.arguments;
  const Tensor &x = in.tensor(kX), &weight = in.tensor(kWeight), &out = call.outputs[0];
  const Tensor *scale = in.optional_tensor(kNormWeight), *shift = in.optional_tensor(kNormBias);
  const bool centered = in.integer(kCentered) != 0;
  return Sequence::run(call, [&](Sequence& sequence) {
    GemmProblem problem = product_of(sequence.input_rows(x), *view_rows(weight), output_rows(out),
                                     row_count(x.shape), weight.shape[0], weight.shape[1]);
    problem.epilogue.bias = bias_row(in.optional_tensor(kBias));
    if (const Tensor* residual = in.optional_tensor(kResidual)) {
      problem.epilogue.addend = sequence.input_rows(*residual);
    }
    if (gemm::gains_from_norm_epilogue(problem, sequence.device())) {
      FusedGemm gemm{Fusion::kNorm, &problem};
      gemm.norm = {bias_row(scale), bias_row(shift), static_cast<float>(in.real(kEps)), centered};
      return sequence.multiply(gemm);
    }
    const Tensor sum = sequence.temporary(out.shape, out.dtype);
    problem.epilogue.out = output_rows(sum);
    sequence.multiply(problem);
    normalize(sequence, sum, scale, shift, centered, in.real(kEps), 0, out);
  });
}

constexpr Op kRows[] = {
    {signature("linear_norm", kParameters, 1), kHopper, infer, supports, launch}};

const Registration kRegistration(kRows);

}  // namespace
}  // namespace tk
