// One run of a node that calls a user's kernel.
#pragma once

#include <algorithm>
#include <memory>
#include <string>
#include <vector>

#include "bindings/ort/runtime.h"
#include "bindings/ort_user/table.h"

namespace tk::ort::user {

using Shape = std::vector<int64_t>;

inline std::string in_words(const Shape& shape, const char* for_dynamic = "-1") {
  std::string text;
  for (const int64_t size : shape) {
    text += (text.empty() ? "" : ", ") + (size == kDynamic ? for_dynamic : std::to_string(size));
  }
  return "[" + text + "]";
}

class Run {
 public:
  Run(const Runtime& ort, KernelContext* context, const Call& call)
      : ort_(ort), context_(context), call_(call) {}

  template <class Device>
  void on() {
    const Code& code = call_.*Device::kCode;
    read_inputs();
    const std::vector<int64_t> plan = make_plan(code);
    make_outputs(&plan[kPlanOfOutputs]);

    Device device(ort_, context_, outputs_[0].value);
    size_t residual_bytes = 0;
    for (const Operand& output : outputs_) residual_bytes += output.residual_bytes;
    // The residuals and the report lie side by side, to be zeroed at once.
    int64_t* scratch = nullptr;
    char* residual = nullptr;
    if (const size_t bytes = residual_bytes + plan[kScratchWords] * sizeof(int64_t)) {
      residual = device.allocate(bytes);
      scratch = reinterpret_cast<int64_t*>(residual + residual_bytes);
      device.zero(residual, std::min(bytes, residual_bytes + sizeof(int64_t)));
    }
    for (Operand& output : outputs_) {
      if (output.bytes_to_zero != 0) device.zero(output.data, output.bytes_to_zero);
      output.residual = residual;
      residual += output.residual_bytes;
    }

    device.run(plan[kIsFast] ? code.fast : code.general, words(device.stream(), scratch).data());
    if (const int64_t report = plan[kMayFail] ? device.read(scratch) : 0) {
      throw Error(ErrorCode::kInvalidArgument, explain(report));
    }
  }

 private:
  enum PlanWord { kIsFast, kMayFail, kScratchWords, kPlanOfOutputs };
  enum OutputWord { kNeedsZeros, kHasResidual, kSizes };
  static constexpr int kReportedBits = 48;
  static constexpr size_t kAlignment = 256;

  struct Operand {
    const char* name;
    Shape shape;
    Value* value = nullptr;
    void* data = nullptr;
    void* residual = nullptr;
    size_t bytes_to_zero = 0;
    size_t residual_bytes = 0;
  };

  // ONNX Runtime has checked the dtypes. The plan relies on the ranks and the fixed sizes.
  void read_inputs() {
    for (const Tensor& tensor : call_.inputs) {
      const Value* value = nullptr;
      ort_.check(ort_.KernelContext_GetInput(context_, inputs_.size(), &value));
      Operand& input = inputs_.emplace_back(Operand{tensor.name, shape_of(value)});
      const auto fits = [](int64_t size, int64_t fixed) {
        return fixed == kDynamic || size == fixed;
      };
      if (!std::equal(input.shape.begin(), input.shape.end(), tensor.shape.begin(),
                      tensor.shape.end(), fits)) {
        throw Error(ErrorCode::kInvalidArgument,
                    tensor.name + (" has the shape " + in_words(input.shape)) +
                        ", but was exported with " + in_words(tensor.shape, "any"));
      }
      ort_.check(ort_.GetTensorMutableData(const_cast<Value*>(value), &input.data));
    }
  }

  Shape shape_of(const Value* value) const {
    TypeAndShape* info = nullptr;
    ort_.check(ort_.GetTensorTypeAndShape(value, &info));
    const std::unique_ptr<TypeAndShape, void (*)(TypeAndShape*)> owner(
        info, ort_.ReleaseTensorTypeAndShapeInfo);
    size_t rank = 0;
    ort_.check(ort_.GetDimensionsCount(info, &rank));
    Shape shape(rank);
    ort_.check(ort_.GetDimensions(info, shape.data(), rank));
    return shape;
  }

  std::vector<int64_t> make_plan(const Code& code) {
    size_t length = kPlanOfOutputs;
    for (const Tensor& tensor : call_.outputs) {
      outputs_.push_back({tensor.name, tensor.shape});
      length += kSizes + tensor.shape.size();
    }
    std::vector<int64_t> plan(length);
    if (code.plan(words(nullptr, plan.data()).data()) != 0) {
      throw Error(ErrorCode::kFail, "out of memory on the host");
    }
    return plan;
  }

  void make_outputs(const int64_t* plan) {
    for (size_t i = 0; i < outputs_.size(); ++i) {
      Operand& output = outputs_[i];
      Shape& shape = output.shape;
      std::copy_n(plan + kSizes, shape.size(), shape.begin());
      size_t elements = 1;
      for (const int64_t size : shape) {
        if (size < 0) {
          throw Error(ErrorCode::kInvalidArgument,
                      output.name + (" would have the shape " + in_words(shape)));
        }
        elements *= size;
      }
      ort_.check(
          ort_.KernelContext_GetOutput(context_, i, shape.data(), shape.size(), &output.value));
      if (output.value == nullptr)
        throw Error(ErrorCode::kInvalidArgument, "an output has no name");
      ort_.check(ort_.GetTensorMutableData(output.value, &output.data));
      if (plan[kNeedsZeros]) output.bytes_to_zero = elements * call_.outputs[i].item_size;
      if (plan[kHasResidual]) {
        output.residual_bytes = (elements * sizeof(double) + kAlignment - 1) & ~(kAlignment - 1);
      }
      plan += kSizes + shape.size();
    }
  }

  std::vector<int64_t> words(void* stream, int64_t* scratch) const {
    const auto word = [](void* address) { return reinterpret_cast<int64_t>(address); };
    std::vector<int64_t> result{word(stream), word(scratch)};
    result.insert(result.end(), call_.scalars.begin(), call_.scalars.end());
    for (const auto* operands : {&inputs_, &outputs_}) {
      for (const Operand& each : *operands) {
        result.insert(result.end(), {word(each.data), word(each.residual)});
        result.insert(result.end(), each.shape.begin(), each.shape.end());
      }
    }
    return result;
  }

  std::string explain(int64_t report) const {
    std::string message = call_.errors.at((report >> kReportedBits) - 1);
    const auto fill = [&](const std::string& field, const std::string& text) {
      if (const size_t at = message.find(field); at != std::string::npos) {
        message.replace(at, field.size(), text);
      }
    };
    constexpr int64_t kHalf = int64_t{1} << (kReportedBits - 1);
    const int64_t value = report % (2 * kHalf) - kHalf;
    const bool is_clamped = value == -kHalf || value == kHalf - 1;
    fill("{value}", std::to_string(value) + (is_clamped ? " or beyond" : ""));
    for (const auto* operands : {&inputs_, &outputs_}) {
      for (const Operand& each : *operands) {
        fill(std::string("{") + each.name + ".shape}", in_words(each.shape));
      }
    }
    return message;
  }

  const Runtime& ort_;
  KernelContext* context_;
  const Call& call_;
  std::vector<Operand> inputs_;
  std::vector<Operand> outputs_;
};

}  // namespace tk::ort::user
