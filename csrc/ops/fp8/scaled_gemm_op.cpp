// The row `scaled_gemm`: (a @ b) * scale_a * scale_b + bias, with FP8 operands.
#include <algorithm>

#include "kernels/common/error.h"
#include "ops/core/matrices.h"
#include "ops/gemm/product.h"

namespace tk {
namespace {

enum { kA, kB, kScaleA, kScaleB, kBias, kOutDType };
constexpr Parameter kParameters[] = {required("a", TK_TENSOR).holding(Holds::kFloat8),
                                     required("b", TK_TENSOR).holding(Holds::kFloat8),
                                     required("scale_a", TK_TENSOR),
                                     required("scale_b", TK_TENSOR),
                                     optional("bias", TK_OPTIONAL_TENSOR),
                                     optional("out_dtype", TK_OPTIONAL_DTYPE)};

DType out_dtype(const Arguments& arguments) {
  return arguments.optional_dtype(kOutDType).value_or(DType::kBFloat16);
}

bool is_single(const Tensor& scale) {
  return row_count(scale.shape) == 1 && scale.shape.from_end(0) == 1;
}

void require_scale(const Tensor& scale, const Shape& each) {
  if (scale.dtype != DType::kFloat32) {
    reject(scale.name, " has dtype ", scale.dtype, ", but needs float32");
  }
  const bool is_whole =
      row_count(scale.shape) == row_count(each) && scale.shape.from_end(0) == each.from_end(0);
  if (!scale.shape.broadcasts_to(each) || !(is_whole || is_single(scale))) {
    reject(scale.name, " has shape ", scale.shape, ", but needs ", each,
           ", or a single element in at most as many dimensions");
  }
}

void infer(const Arguments& arguments, TkOutput* outputs) {
  const Tensor& a = arguments.tensor(kA);
  if (a.rank() < 2) reject("a has shape ", a.shape, ", but needs at least 2 dimensions");
  const Shape shape = input_gradient_shape(a, arguments.tensor(kB));
  const int64_t n = shape.from_end(0);
  require_scale(arguments.tensor(kScaleA), with_columns(shape, 1));
  require_scale(arguments.tensor(kScaleB), {2, {1, n}});
  const Tensor* bias = arguments.optional_tensor(kBias);
  if (const Shape wanted{1, {n}}; bias != nullptr && !(bias->shape == wanted)) {
    reject("bias has shape ", bias->shape, ", but needs ", wanted);
  }
  outputs[0] = contiguous_output(shape, out_dtype(arguments));
}

Support supports(const Arguments& arguments, const TkOutput*, const Device& device) {
  const Tensor &a = arguments.tensor(kA), *bias = arguments.optional_tensor(kBias);
  const DType out = out_dtype(arguments), added = bias != nullptr ? bias->dtype : out;
  const DType half = scaled_half_type(out, added);
  if (!fits_epilogue(half, out) || !fits_epilogue(half, added)) {
    return {kNoBackend, "the output and the bias need float32 or one half type"};
  }
  if (!view_rows(a)) return {kNoBackend, "the rows of a are not evenly spaced"};
  const Shape& b = arguments.tensor(kB).shape;
  if (b[0] > kMaxGemmExtent) return kExtentRefusal;
  return matrix_support(half, row_count(a.shape), b[1], device);
}

const char* launch(const Call& call) {
  const Tensor &a = call.arguments.tensor(kA), &b = call.arguments.tensor(kB);
  GemmProblem problem =
      product_of(*view_rows(a), transposed(*view_rows(b)), output_rows(call.outputs[0]),
                 row_count(a.shape), b.shape[1], b.shape[0]);
  problem.epilogue.bias = bias_row(call.arguments.optional_tensor(kBias));
  return Sequence::run(call, [&](Sequence& sequence) {
    FusedGemm gemm{Fusion::kScaled, &problem};
    gemm.row_scales = sequence.input_rows(call.arguments.tensor(kScaleA));
    gemm.column_scales = *view_rows(call.arguments.tensor(kScaleB));
    sequence.multiply(gemm);
  });
}

constexpr Op kRows[] = {
    {signature("scaled_gemm", kParameters, 1), kHopper, infer, supports, launch}};

const Registration kRegistration(kRows);

}  // namespace
}  // namespace tk
