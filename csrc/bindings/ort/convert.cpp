#include "bindings/ort/convert.h"

#include <memory>
#include <utility>

namespace tk::ort {
namespace {

[[noreturn]] void reject(const std::string& name, const std::string& problem) {
  throw Error(ErrorCode::kInvalidArgument, name + " " + problem);
}

// The core decides which of them an argument may have.
constexpr std::pair<ElementType, DLDataType> kDTypes[] = {
    {ElementType::kFloat16, {kDLFloat, 16, 1}}, {ElementType::kBFloat16, {kDLBfloat, 16, 1}},
    {ElementType::kFloat32, {kDLFloat, 32, 1}}, {ElementType::kFloat64, {kDLFloat, 64, 1}},
    {ElementType::kInt32, {kDLInt, 32, 1}},     {ElementType::kInt64, {kDLInt, 64, 1}},
    {ElementType::kBool, {kDLBool, 8, 1}},      {ElementType::kFloat8, {kDLFloat8_e4m3fn, 8, 1}},
    {ElementType::kUInt8, {kDLUInt, 8, 1}},     {ElementType::kInt8, {kDLInt, 8, 1}},
};

DLDataType to_dlpack(int64_t element_type, const std::string& name) {
  for (const auto& [known, dtype] : kDTypes) {
    if (element_type == static_cast<int64_t>(known)) return dtype;
  }
  reject(name, "has the ONNX element type " + std::to_string(element_type) +
                   ", but ops take only float8e4m3fn, float16, bfloat16, float, double, "
                   "int8, uint8, int32, int64 and bool");
}

}  // namespace

const DLTensor* TensorView::describe(const Runtime& ort, const Value* value, DLDeviceType device,
                                     const char* name) {
  int is_tensor = 0;
  ort.check(ort.IsTensor(value, &is_tensor));
  if (!is_tensor) reject(name, "needs to be a tensor");

  TypeAndShape* info = nullptr;
  ort.check(ort.GetTensorTypeAndShape(value, &info));
  const std::unique_ptr<TypeAndShape, void (*)(TypeAndShape*)> owner(
      info, ort.ReleaseTensorTypeAndShapeInfo);
  ElementType element_type;
  ort.check(ort.GetTensorElementType(info, &element_type));
  size_t rank = 0;
  ort.check(ort.GetDimensionsCount(info, &rank));
  if (rank > TK_MAX_RANK) {
    reject(name, "has " + std::to_string(rank) + " dimensions, but needs at most " +
                     std::to_string(TK_MAX_RANK));
  }
  ort.check(ort.GetDimensions(info, shape_, rank));

  const DLDataType dtype = to_dlpack(static_cast<int64_t>(element_type), name);
  descriptor_ = {nullptr, {device, 0}, static_cast<int32_t>(rank), dtype, shape_, nullptr, 0};
  ort.check(ort.GetTensorMutableData(const_cast<Value*>(value), &descriptor_.data));
  if (device == kDLCUDA) {
    const MemoryInfo* memory = nullptr;
    ort.check(ort.GetTensorMemoryInfo(value, &memory));
    ort.check(ort.MemoryInfoGetId(memory, &descriptor_.device.device_id));
  }
  return &descriptor_;
}

TkValue read_attribute(const Runtime& ort, const KernelInfo* node, const TkParameter& parameter) {
  const bool is_real = parameter.kind == TK_FLOAT || parameter.kind == TK_OPTIONAL_FLOAT;
  float real = 0;
  int64_t integer = 0;
  const std::string failure =
      ort.message_of(is_real ? ort.KernelInfoGetAttribute_float(node, parameter.name, &real)
                             : ort.KernelInfoGetAttribute_int64(node, parameter.name, &integer));
  const std::string name = std::string("the attribute ") + parameter.name;
  if (!failure.empty()) {
    // Only the message tells an absent attribute from one of the wrong type.
    if (parameter.has_default && failure.rfind("No attribute", 0) == 0) {
      return parameter.default_value;
    }
    reject(name, (is_real ? "needs to be a FLOAT: " : "needs to be an INT: ") + failure);
  }

  if (is_real) return {.real = real};
  if (parameter.kind == TK_OPTIONAL_DTYPE) return {.dtype = to_dlpack(integer, name)};
  if (parameter.kind == TK_BOOL && integer != 0 && integer != 1) {
    reject(name, "is " + std::to_string(integer) + ", but needs to be 0 or 1");
  }
  return {.integer = integer};
}

}  // namespace tk::ort
