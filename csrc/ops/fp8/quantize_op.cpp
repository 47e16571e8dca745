// The row `quantize`.
#include "kernels/common/error.h"
#include "kernels/fp8/quantize.h"
#include "ops/core/dense.h"
#include "ops/core/matrices.h"

namespace tk {
namespace {

enum { kX, kPerRow };
constexpr Parameter kParameters[] = {required("x", TK_TENSOR),
                                     optional_integer("per_row", true, TK_BOOL)};

void infer(const Arguments& arguments, TkOutput* outputs) {
  const Tensor& x = arguments.tensor(kX);
  const bool per_row = arguments.integer(kPerRow) != 0;
  if (per_row && x.rank() == 0) {
    reject("x is a scalar, but needs at least 1 dimension for a scale per row");
  }
  outputs[0] = contiguous_output(x.shape, DType::kFloat8);
  outputs[1] = contiguous_output(per_row ? with_columns(x.shape, 1) : Shape{}, DType::kFloat32);
}

Support supports(const Arguments& arguments, const TkOutput*, const Device& device) {
  return best_of(kPortable, arguments.tensor(kX).dtype, device);
}

quantize::Problem by_row(Sequence& sequence, const Tensor& x, const Tensor& q,
                         const Tensor& scale) {
  const int64_t columns = x.shape.from_end(0);
  const bool has_adjacent_columns = columns == 1 || x.stride_from_end(0) == 1;
  const Matrix source = sequence.input_rows(has_adjacent_columns ? x : sequence.copy_of(x));
  return {row_count(x.shape),
          columns,
          x.dtype,
          static_cast<const char*>(source.data),
          source.row_stride,
          q.data,
          output_rows(q).row_stride,
          reinterpret_cast<float*>(scale.data),
          output_rows(scale).row_stride};
}

quantize::Problem as_one_row(Sequence& sequence, const Tensor& x, const Tensor& q,
                             const Tensor& scale) {
  const DenseLayout layout(contiguous_output(x.shape, x.dtype));
  if (!layout.is_that_of(q)) reject(q.name, " needs to be contiguous");
  return {1,       row_count(x.shape) * x.shape.from_end(0),
          x.dtype, layout.input(sequence, x).data,
          0,       q.data,
          0,       reinterpret_cast<float*>(scale.data),
          0};
}

const char* launch(const Call& call) {
  const Tensor &x = call.arguments.tensor(kX), &q = call.outputs[0], &scale = call.outputs[1];
  const auto describe = call.arguments.integer(kPerRow) != 0 ? by_row : as_one_row;
  return Sequence::run(call, [&](Sequence& sequence) {
    if (x.shape.is_empty()) return sequence.fill(scale, 1);
    const quantize::Problem problem = describe(sequence, x, q, scale);
    const quantize::Plan plan = quantize::plan(problem, sequence.device());
    [[maybe_unused]] char* scratch = sequence.reserve(plan.scratch_bytes);
    if constexpr (kWithCuda) {
      sequence.launch([&](const Queue& queue) { quantize::run(queue, problem, plan, scratch); });
    }
    sequence.report(quantize::describe(plan));
  });
}

constexpr Op kRows[] = {
    {signature("quantize", kParameters, 2), kPortable, infer, supports, launch}};

const Registration kRegistration(kRows);

}  // namespace
}  // namespace tk
