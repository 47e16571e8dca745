// The rows `layer_norm`, `rms_norm`, `modulated_norm`, their `add_` forms, and `_norm_backward`.
#include <algorithm>

#include "kernels/common/error.h"
#include "kernels/norm/norm.h"
#include "ops/core/dimensions.h"
#include "ops/core/staged.h"
#include "ops/norm/norm.h"

namespace tk {
namespace {

// A norm's input, with its last `dims` dimensions as the columns.
class Split {
 public:
  Split(const Tensor& x, int64_t dims) : shape_(x.shape), dims_(dims) {
    if (dims < 1 || dims > x.rank()) {
      reject("dims is ", dims, ", but needs to be from 1 to the rank of x, which has shape ",
             x.shape);
    }
  }

  Shape normalized_shape() const {
    Shape shape;
    for (int back = dims_ - 1; back >= 0; --back) shape.append(shape_.from_end(back));
    return shape;
  }

  void require_parameter(const Tensor* parameter) const {
    if (parameter != nullptr && !(parameter->shape == normalized_shape())) {
      reject(parameter->name, " has shape ", parameter->shape, ", but needs ", normalized_shape(),
             ", the normalized shape");
    }
  }

  void require_like_input(const Tensor* tensor) const {
    if (tensor != nullptr && !(tensor->shape == shape_)) {
      reject(tensor->name, " has shape ", tensor->shape, ", but needs ", shape_,
             ", the shape of x");
    }
  }

  norm::Norm describe(bool centered, double eps, double weight_offset) const {
    norm::Norm norm{1, 1, centered, static_cast<float>(eps), static_cast<float>(weight_offset)};
    for (int back = 0; back < shape_.rank; ++back) {
      (back < dims_ ? norm.width : norm.rows) *= shape_.from_end(back);
    }
    return norm;
  }

  // `tensor` broadcasts to the input's shape, or is null or empty.
  // Inlined with one dimension, it gets a false warning from GCC.
  [[gnu::noinline]] norm::Matrix matrix(const Tensor* tensor) const {
    norm::Matrix matrix;
    if (tensor == nullptr || tensor->shape.is_empty()) return matrix;
    Dimensions<1> columns, rows;
    for (int back = 0; back < shape_.rank; ++back) {
      (back < dims_ ? columns : rows)
          .wrap({shape_.from_end(back), {tensor->stride_from_end(back)}});
    }
    matrix.data = tensor->data;
    matrix.dtype = tensor->dtype;
    matrix.column_rank = std::max(columns.count(), 1);
    matrix.row_rank = std::max(rows.count(), 1);
    for (int i = 0; i < matrix.column_rank + matrix.row_rank; ++i) {
      const Dimension<1>& loop = i < matrix.column_rank ? columns[i] : rows[i - matrix.column_rank];
      matrix.axes[i] = {loop.size, loop.strides[0]};
    }
    return matrix;
  }

 private:
  const Shape& shape_;
  int dims_;
};

Support unless_float64(bool has_float64) {
  if (has_float64) return {kNoBackend, "the norm kernels do not compute in float64"};
  return {kPortable};
}

bool any_float64(std::initializer_list<const Tensor*> tensors) {
  return std::any_of(tensors.begin(), tensors.end(), [](const Tensor* tensor) {
    return tensor != nullptr && tensor->dtype == DType::kFloat64;
  });
}

namespace forward {

constexpr Parameter kX = required("x", TK_TENSOR), kResidual = required("residual", TK_TENSOR),
                    kWeightOffset = optional("weight_offset", TK_FLOAT);

constexpr Parameter kLayerNorm[] = {kX,
                                    optional("weight", TK_OPTIONAL_TENSOR),
                                    optional("bias", TK_OPTIONAL_TENSOR),
                                    optional_integer("dims", 1),
                                    optional_real("eps", 1e-5),
                                    kWeightOffset};
constexpr Parameter kAddLayerNorm[] = {
    kX, kResidual, kLayerNorm[1], kLayerNorm[2], kLayerNorm[3], kLayerNorm[4], kWeightOffset};
// PyTorch's default eps depends on the dtype, so this one has none.
constexpr Parameter kRmsNorm[] = {kX, required("weight", TK_OPTIONAL_TENSOR),
                                  required("dims", TK_INT), required("eps", TK_FLOAT),
                                  kWeightOffset};
constexpr Parameter kAddRmsNorm[] = {kX,          kResidual,   kRmsNorm[1],
                                     kRmsNorm[2], kRmsNorm[3], kWeightOffset};

template <bool kCentered, bool kAdds>
struct Row {
  enum { kWeight = 1 + kAdds, kDims = kWeight + 1 + kCentered, kEps, kOffset };

  explicit Row(const Arguments& arguments)
      : x(arguments.tensor(0)),
        residual(kAdds ? &arguments.tensor(1) : nullptr),
        weight(arguments.optional_tensor(kWeight)),
        bias(kCentered ? arguments.optional_tensor(kWeight + 1) : nullptr),
        split(x, arguments.integer(kDims)) {}

  static void infer(const Arguments& arguments, TkOutput* outputs) {
    const auto [x, residual, weight, bias, split] = Row(arguments);
    split.require_parameter(weight);
    split.require_parameter(bias);
    if (kAdds) require_broadcast(*residual, x.shape);
    outputs[0] = contiguous_output(x.shape, kAdds ? promote(x.dtype, residual->dtype) : x.dtype);
    if (kAdds) outputs[1] = outputs[0];
  }

  static Support supports(const Arguments& arguments, const TkOutput*, const Device&) {
    const Row row(arguments);
    return unless_float64(any_float64({&row.x, row.residual, row.weight, row.bias}));
  }

  static const char* launch(const Call& call) {
    const auto [x, residual, weight, bias, split] = Row(call.arguments);
    const norm::Forward problem{
        split.describe(kCentered, call.arguments.real(kEps), call.arguments.real(kOffset)),
        split.matrix(&x),
        split.matrix(residual),
        split.matrix(weight),
        split.matrix(bias),
        split.matrix(&call.outputs[0]),
        split.matrix(kAdds ? &call.outputs[1] : nullptr)};
    const norm::Plan plan = norm::plan(problem, call.queue.device);
    if constexpr (kWithCuda) norm::run(call.queue, problem, plan);
    return norm::describe("forward", plan);
  }

  const Tensor& x;
  const Tensor *residual, *weight, *bias;
  Split split;
};

template <bool kCentered, bool kAdds, int kCount>
constexpr Op row(const char* name, const Parameter (&parameters)[kCount]) {
  using Functions = Row<kCentered, kAdds>;
  static_assert(kCount == Functions::kOffset + 1);
  return {signature(name, parameters, 1 + kAdds), kPortable, Functions::infer, Functions::supports,
          Functions::launch};
}

}  // namespace forward

namespace modulated {

constexpr Parameter kModulation[] = {optional("scale", TK_OPTIONAL_TENSOR),
                                     optional("shift", TK_OPTIONAL_TENSOR),
                                     optional_real("eps", 1e-6), optional_real("scale_offset", 1),
                                     optional_integer("centered", 1, TK_BOOL)};
constexpr Parameter kInput[] = {forward::kX};
constexpr Parameter kTerms[] = {forward::kX, forward::kResidual,
                                required("gate", TK_OPTIONAL_TENSOR)};
constexpr auto kParameters = concatenated(kInput, kModulation);
constexpr auto kAddParameters = concatenated(kTerms, kModulation);

template <bool kAdds>
struct Row {
  enum { kX, kResidual, kGate, kScale = 1 + 2 * kAdds, kShift, kEps, kOffset, kCentered };

  static void infer(const Arguments& arguments, TkOutput* outputs) {
    const Tensor& x = arguments.tensor(kX);
    if (x.rank() == 0) reject("x is a scalar, but needs at least 1 dimension");
    for (int index = kX + 1; index <= kShift; ++index) {
      if (const Tensor* tensor = arguments.optional_tensor(index))
        require_broadcast(*tensor, x.shape);
    }
    const DType dtype = kAdds ? promote(x.dtype, arguments.tensor(kResidual).dtype) : x.dtype;
    outputs[0] = contiguous_output(x.shape, dtype);
    if (kAdds) outputs[1] = outputs[0];
  }

  static Support supports(const Arguments& in, const TkOutput* outputs, const Device& device) {
    const DType dtype = from_dlpack(outputs[0].dtype, "out");
    for (int index = kScale - kAdds; index <= kShift; ++index) {
      if (const Tensor* parameter = in.optional_tensor(index);
          parameter && parameter->dtype != dtype) {
        return {kNoBackend, "the kernel takes a gate, a scale and a shift of the result's dtype"};
      }
    }
    const norm::Norm rows = Split(in.tensor(kX), 1).describe(false, 0, 0);
    const int64_t bytes = rows.width * size_of(dtype);
    if (bytes % kVectorBytes != 0 || bytes > norm::kMaxOnePassBytes || rows.rows > INT32_MAX) {
      return {kNoBackend,
              "the kernel takes under 2^31 rows, each a multiple of 16 bytes up to 32 KB"};
    }
    return best_of(kPortable, dtype, device);
  }

  static const char* launch(const Call& call) {
    const Arguments& in = call.arguments;
    const Split split(in.tensor(kX), 1);
    Tensor expanded[kShift + 1];
    const auto input = [&](int index, bool is_taken = true) -> const Tensor* {
      const Tensor* given = is_taken ? in.optional_tensor(index) : nullptr;
      return given ? &(expanded[index] = given->expanded(in.tensor(kX).shape)) : nullptr;
    };
    const auto describe = [&](const Operands<7>& operands) -> std::optional<norm::Forward> {
      const auto [out, sum, x, residual, gate, scale, shift] = operands;
      const norm::Forward problem{
          split.describe(in.integer(kCentered) != 0, in.real(kEps), in.real(kOffset)),
          split.matrix(x),
          split.matrix(residual),
          split.matrix(scale),
          split.matrix(shift),
          split.matrix(out),
          split.matrix(sum),
          /*modulates=*/true,
          split.matrix(gate)};
      return norm::can_modulate(problem) ? std::optional(problem) : std::nullopt;
    };
    const Operands<7> operands{&call.outputs[0],    kAdds ? &call.outputs[1] : nullptr,
                               input(kX),           input(kResidual, kAdds),
                               input(kGate, kAdds), input(kScale),
                               input(kShift)};
    return run_staged<2>(call, operands, describe,
                         [](const Queue& queue, const norm::Forward& problem) {
                           const norm::Plan plan = norm::plan(problem, queue.device);
                           if constexpr (kWithCuda) norm::run(queue, problem, plan);
                           return norm::describe("modulated", plan);
                         });
  }

  template <class Parameters>
  static constexpr Op row(const char* name, const Parameters& parameters) {
    return {signature(name, parameters, 1 + kAdds), kPortable, infer, supports, launch};
  }
};

}  // namespace modulated

// `x` is what was normalised: in the `add_` forms, the sum. The outputs are its gradient plus
// `grad_sum`, the same rounded to `copy_dtype`, and the gradients of the weight and the bias.
// The last four arguments say which of them are wanted.
namespace backward {

enum {
  kGrad,
  kX,
  kWeight,
  kGradSum,
  kDims,
  kEps,
  kOffset,
  kCentered,
  kWantsX,
  kCopyDType,
  kWantsWeight,
  kBiasDType
};
constexpr Parameter kParameters[] = {required("grad", TK_TENSOR),
                                     required("x", TK_TENSOR),
                                     required("weight", TK_OPTIONAL_TENSOR),
                                     required("grad_sum", TK_OPTIONAL_TENSOR),
                                     required("dims", TK_INT),
                                     required("eps", TK_FLOAT),
                                     required("weight_offset", TK_FLOAT),
                                     required("centered", TK_BOOL),
                                     required("wants_x", TK_BOOL),
                                     required("copy_dtype", TK_OPTIONAL_DTYPE),
                                     required("wants_weight", TK_BOOL),
                                     required("bias_dtype", TK_OPTIONAL_DTYPE)};

void infer(const Arguments& arguments, TkOutput* outputs) {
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
  outputs[1] = output(x.shape, arguments.optional_dtype(kCopyDType));
  outputs[2] = output(split.normalized_shape(), dtype_if(kWantsWeight, weight));
  outputs[3] = output(split.normalized_shape(), arguments.optional_dtype(kBiasDType));
}

Support supports(const Arguments& arguments, const TkOutput*, const Device&) {
  return unless_float64(any_float64({&arguments.tensor(kX), arguments.optional_tensor(kWeight)}) ||
                        arguments.optional_dtype(kCopyDType) == DType::kFloat64 ||
                        arguments.optional_dtype(kBiasDType) == DType::kFloat64);
}

const char* launch(const Call& call) {
  const Arguments& arguments = call.arguments;
  const Split split(arguments.tensor(kX), arguments.integer(kDims));
  const auto input = [&](int index) { return split.matrix(arguments.optional_tensor(index)); };
  const auto output = [&](int index) { return split.matrix(&call.outputs[index]); };
  const norm::Backward problem{split.describe(arguments.integer(kCentered) != 0,
                                              arguments.real(kEps), arguments.real(kOffset)),
                               input(kGrad),
                               input(kX),
                               input(kWeight),
                               input(kGradSum),
                               output(0),
                               output(1),
                               output(2),
                               output(3)};
  const norm::Plan plan = norm::plan(problem, call.queue.device);
  [[maybe_unused]] void* scratch = call.allocate_scratch(plan.scratch_bytes);
  if constexpr (kWithCuda) norm::run(call.queue, problem, plan, static_cast<char*>(scratch));
  return norm::describe("backward", plan);
}

}  // namespace backward

constexpr Op kRows[] = {
    forward::row<true, false>("layer_norm", forward::kLayerNorm),
    forward::row<false, false>("rms_norm", forward::kRmsNorm),
    forward::row<true, true>("add_layer_norm", forward::kAddLayerNorm),
    forward::row<false, true>("add_rms_norm", forward::kAddRmsNorm),
    modulated::Row<false>::row("modulated_norm", modulated::kParameters),
    modulated::Row<true>::row("add_modulated_norm", modulated::kAddParameters),
    {signature("_norm_backward", backward::kParameters, 4), kPortable, backward::infer,
     backward::supports, backward::launch},
};

const Registration kRegistration(kRows);

}  // namespace

void normalize(Sequence& sequence, const Tensor& x, const Tensor* weight, const Tensor* bias,
               bool centered, double eps, double weight_offset, const Tensor& out) {
  const Split split(x, 1);
  const norm::Forward problem{split.describe(centered, eps, weight_offset),
                              split.matrix(&x),
                              {},
                              split.matrix(weight),
                              split.matrix(bias),
                              split.matrix(&out)};
  sequence.launch([&](const Queue& queue) {
    if constexpr (kWithCuda) norm::run(queue, problem, norm::plan(problem, queue.device));
  });
}

Tensor normalized(Sequence& sequence, const Tensor& x, const Tensor* weight, const Tensor* bias,
                  bool centered, double eps, double weight_offset) {
  const Tensor out = sequence.temporary(x.shape, x.dtype);
  normalize(sequence, x, weight, bias, centered, eps, weight_offset, out);
  return out;
}

}  // namespace tk
