// The rows `_norm_backward` and `_fp8_norm_backward`.
#include "kernels/norm/norm.h"
#include "ops/fp8/blocks.h"
#include "ops/norm/split.h"

namespace tk {
namespace {

// `x` is what was normalised: in the `add_` forms, the sum. The outputs are its gradient plus
// `grad_sum`, a copy of that, and the gradients of the weight and the bias. The arguments from
// `wants_x` on say which of them are wanted.
enum { kGrad, kX, kWeight, kGradSum, kDims, kEps, kOffset, kCentered, kWantsX };
enum { kCopy = kWantsX + 1, kWantsWeight, kBiasDType };

constexpr auto parameters_with(Parameter copy) {
  return std::array{required("grad", TK_TENSOR),
                    required("x", TK_TENSOR),
                    required("weight", TK_OPTIONAL_TENSOR),
                    required("grad_sum", TK_OPTIONAL_TENSOR),
                    required("dims", TK_INT),
                    required("eps", TK_FLOAT),
                    required("weight_offset", TK_FLOAT),
                    required("centered", TK_BOOL),
                    required("wants_x", TK_BOOL),
                    copy,
                    required("wants_weight", TK_BOOL),
                    required("bias_dtype", TK_OPTIONAL_DTYPE)};
}

constexpr auto kParameters = parameters_with(required("copy_dtype", TK_OPTIONAL_DTYPE));

// Without the copy.
void infer_gradients(const Arguments& arguments, TkOutput* outputs) {
  const Tensor& x = arguments.tensor(kX);
  const Tensor* weight = arguments.optional_tensor(kWeight);
  const Split split(x, arguments.integer(kDims));
  split.require_parameter(weight);
  for (const int index : {kGrad, kGradSum}) {
    const Tensor* gradient = arguments.optional_tensor(index);
    split.require_like_input(gradient);
    if (gradient != nullptr) require_same_dtype(*gradient, x);
  }
  if (arguments.integer(kWantsWeight) && weight == nullptr) {
    reject("wants_weight is true, but needs a weight");
  }
  const auto output = [&](const Shape& shape, std::optional<DType> dtype) {
    return dtype ? contiguous_output(shape, *dtype) : absent_output(x.dtype);
  };
  const auto dtype_if = [&](int flag, const Tensor* tensor) {
    return arguments.integer(flag) ? std::optional(tensor->dtype) : std::nullopt;
  };
  outputs[0] = output(x.shape, dtype_if(kWantsX, &x));
  outputs[2] = output(split.normalized_shape(), dtype_if(kWantsWeight, weight));
  outputs[3] = output(split.normalized_shape(), arguments.optional_dtype(kBiasDType));
}

void infer(const Arguments& arguments, TkOutput* outputs) {
  infer_gradients(arguments, outputs);
  const Tensor& x = arguments.tensor(kX);
  const std::optional<DType> dtype = arguments.optional_dtype(kCopy);
  outputs[1] = dtype ? contiguous_output(x.shape, *dtype) : absent_output(x.dtype);
}

Support supports(const Arguments& arguments, const TkOutput* outputs, const Device&) {
  const auto is_float64 = [](const TkOutput& out) { return out.dtype.bits == 64; };
  return unless_float64(any_float64({&arguments.tensor(kX), arguments.optional_tensor(kWeight)}) ||
                        is_float64(outputs[1]) || is_float64(outputs[3]));
}

// Without the copy and the parameters' gradients. input(index) gives an argument's matrix.
template <class Input>
norm::Backward describe(const Call& call, const Split& split, Input&& input) {
  const Arguments& in = call.arguments;
  return {split.describe(in.integer(kCentered) != 0, in.real(kEps), in.real(kOffset)),
          input(kGrad),
          input(kX),
          input(kWeight),
          input(kGradSum),
          split.matrix(&call.outputs[0]),
          {},
          {},
          {}};
}

const char* launch(const Call& call) {
  const Split split(call.arguments.tensor(kX), call.arguments.integer(kDims));
  norm::Backward problem = describe(
      call, split, [&](int index) { return split.matrix(call.arguments.optional_tensor(index)); });
  problem.grad_copy = split.matrix(&call.outputs[1]);
  problem.grad_weight = split.matrix(&call.outputs[2]);
  problem.grad_bias = split.matrix(&call.outputs[3]);
  const norm::Plan plan = norm::plan(problem, call.queue.device);
  [[maybe_unused]] void* scratch = call.allocate_scratch(plan.scratch_bytes);
  if constexpr (kWithCuda) norm::run(call.queue, problem, plan, static_cast<char*>(scratch));
  return norm::describe("backward", plan);
}

// The second and third outputs are both copies in blocks of FP8. The last has a row for each
// parameter's gradient that is wanted.
namespace in_fp8 {

constexpr auto kParameters = parameters_with(required("wants_transposed", TK_BOOL));

void infer(const Arguments& in, TkOutput* outputs) {
  infer_gradients(in, outputs);
  if (in.integer(kDims) != 1) reject("dims is ", in.integer(kDims), ", but needs to be 1");
  const bool wants_weight = in.integer(kWantsWeight) != 0;
  const std::optional<DType> of_bias = in.optional_dtype(kBiasDType);
  const DType dtype =
      wants_weight ? in.tensor(kWeight).dtype : of_bias.value_or(in.tensor(kX).dtype);
  if (of_bias && *of_bias != dtype) reject("bias_dtype is ", *of_bias, ", but needs to be ", dtype);
  const norm::Norm matrix = Split(in.tensor(kX), 1).describe(false, 0, 0);
  const int64_t across = blocks_for(matrix.width);
  outputs[1] = blocks_output({1, {matrix.rows}}, across);
  outputs[2] =
      blocks_output({1, {across * fp8::kBlock}}, blocks_for(matrix.rows), in.integer(kCopy));
  outputs[3] = contiguous_output({2, {wants_weight + of_bias.has_value(), matrix.width}}, dtype);
}

Support supports(const Arguments& in, const TkOutput* outputs, const Device& device) {
  const Tensor& x = in.tensor(kX);
  const int64_t width = x.shape.from_end(0);
  if (width % 8 != 0 || width * size_of(x.dtype) > norm::kMaxOnePassBytes) {
    return {kNoBackend, "the kernel takes rows of up to 32 KB, in multiples of 8"};
  }
  if (!in.integer(kCentered) && in.optional_dtype(kBiasDType)) {
    return {kNoBackend, "the kernel gives RMSNorm no bias"};
  }
  const Support plain = tk::supports(in, outputs, device);
  return plain.backend == kNoBackend ? plain : best_of(kHopper, DType::kFloat8, device);
}

const char* launch(const Call& call) {
  const Split split(call.arguments.tensor(kX), 1);
  return Sequence::run(call, [&](Sequence& sequence) {
    norm::Backward problem = describe(call, split, [&](int index) {
      const Tensor* given = call.arguments.optional_tensor(index);
      const norm::Matrix matrix = split.matrix(given);
      if (!matrix.data || (matrix.row_rank == 1 && has_vector_rows(*given))) return matrix;
      const Tensor copy = sequence.copy_of(*given);
      return split.matrix(&copy);
    });
    int row = 0;
    const auto next_gradient = [&] {
      const Tensor gradient = call.outputs[3].narrowed(0, row++, 1);
      return split.matrix(&gradient);
    };
    if (call.arguments.integer(kWantsWeight)) problem.grad_weight = next_gradient();
    if (call.arguments.optional_dtype(kBiasDType)) problem.grad_bias = next_gradient();
    problem.rounded = trailed(sequence, {blocks_of(call.outputs[1]), blocks_of(call.outputs[2])});
    const norm::Plan plan = norm::plan(problem, sequence.device());
    if (problem.rounded.plain && plan.kernel != norm::Kernel::kOnePass) {
      reject("out needs contiguous, aligned rows");
    }
    [[maybe_unused]] char* scratch = sequence.reserve(plan.scratch_bytes);
    if constexpr (kWithCuda) {
      sequence.launch([&](const Queue& queue) { norm::run(queue, problem, plan, scratch); });
    }
    sequence.report("fp8_blocks");
  });
}

}  // namespace in_fp8

constexpr Op kRows[] = {
    {signature("_norm_backward", kParameters, 4), kPortable, infer, supports, launch},
    {signature("_fp8_norm_backward", in_fp8::kParameters, 4), kHopper, in_fp8::infer,
     in_fp8::supports, in_fp8::launch},
};

const Registration kRegistration(kRows);

}  // namespace
}  // namespace tk
