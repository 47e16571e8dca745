// The rows `layer_norm`, `rms_norm`, `modulated_norm`, and their `add_` forms.
#include "kernels/common/error.h"
#include "kernels/norm/norm.h"
#include "ops/core/staged.h"
#include "ops/norm/norm.h"
#include "ops/norm/split.h"

namespace tk {
namespace {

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

constexpr Op kRows[] = {
    forward::row<true, false>("layer_norm", forward::kLayerNorm),
    forward::row<false, false>("rms_norm", forward::kRmsNorm),
    forward::row<true, true>("add_layer_norm", forward::kAddLayerNorm),
    forward::row<false, true>("add_rms_norm", forward::kAddRmsNorm),
    modulated::Row<false>::row("modulated_norm", modulated::kParameters),
    modulated::Row<true>::row("add_modulated_norm", modulated::kAddParameters),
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
