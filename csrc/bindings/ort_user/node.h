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
    const size_t scratch_bytes = bytes_of_words(plan[kScratchWords]);
    size_t bytes = scratch_bytes;
    for (const Operand& output : outputs_) bytes += output.temporary_count * output.temporary_bytes;
    char* memory = bytes != 0 ? device.allocate(bytes) : nullptr;
    auto* scratch = reinterpret_cast<int64_t*>(memory);
    if (scratch_bytes != 0) device.zero(scratch, sizeof(int64_t));
    memory += scratch_bytes;
    for (Operand& output : outputs_) {
      if (output.bytes_to_zero != 0) device.zero(output.data, output.bytes_to_zero);
      for (int i = 0; i < output.temporary_count; ++i, memory += output.temporary_bytes) {
        output.temporaries[i] = memory;
      }
    }

    device.run(plan[kIsFast] ? code.fast : code.general, words(device.stream(), scratch).data());
    if (const int64_t report = plan[kMayFail] ? device.read(scratch) : 0) {
      throw Error(ErrorCode::kInvalidArgument, explain(report));
    }
  }

 private:
  enum PlanWord { kIsFast, kMayFail, kScratchWords, kPlanOfOutputs };
  enum OutputWord { kNeedsZeros, kTemporaries, kSizes };
  static constexpr int kReportedBits = 48;
  static constexpr int kMostTemporaries = 10;

  static size_t bytes_of_words(size_t count) {
    constexpr size_t kAlignment = 256;
    return (count * sizeof(int64_t) + kAlignment - 1) & ~(kAlignment - 1);
  }

  struct Operand {
    const char* name;
    Shape shape;
    Value* value = nullptr;
    void* data = nullptr;
    void* temporaries[kMostTemporaries] = {};
    int temporary_count = 0;
    size_t bytes_to_zero = 0;
    size_t temporary_bytes = 0;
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
      output.temporary_count = plan[kTemporaries];
      output.temporary_bytes = bytes_of_words(elements);
      plan += kSizes + shape.size();
    }
  }

  std::vector<int64_t> words(void* stream, int64_t* scratch) const {
    const auto word = [](void* address) { return reinterpret_cast<int64_t>(address); };
    std::vector<int64_t> result{word(stream), word(scratch)};
    result.insert(result.end(), call_.scalars.begin(), call_.scalars.end());
    for (const auto* operands : {&inputs_, &outputs_}) {
      for (const Operand& each : *operands) {
        result.push_back(word(each.data));
        for (void* temporary : each.temporaries) result.push_back(word(temporary));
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
