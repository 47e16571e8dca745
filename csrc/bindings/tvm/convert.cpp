#include "bindings/tvm/convert.h"

#include <cstdio>

#include <cstring>
#include <optional>

namespace tk::tvm {
namespace {

[[noreturn]] void reject(const TkOp& op, const char* name, const char* needed) {
  throw Error("TypeError", std::string(op.name) + ": " + name + " needs to be " + needed);
}

bool is_integer(const TVMFFIAny& value) {
  return value.type_index == kTVMFFIInt || value.type_index == kTVMFFIBool;
}

std::optional<TVMFFIByteArray> to_text(const TVMFFIAny& value) {
  switch (value.type_index) {
    case kTVMFFIRawStr:
      return TVMFFIByteArray{value.v_c_str, std::strlen(value.v_c_str)};
    case kTVMFFISmallStr:
      return TVMFFISmallBytesGetContentByteArray(&value);
    case kTVMFFIStr:
      return *TVMFFIBytesGetByteArrayPtr(value.v_obj);
    default:
      return std::nullopt;
  }
}

DLDataType to_dtype(const TVMFFIAny& value, const TkOp& op, const char* name) {
  if (value.type_index == kTVMFFINone) return {};
  if (value.type_index == kTVMFFIDataType) return value.v_dtype;
  if (const auto text = to_text(value)) {
    DLDataType dtype;
    if (TVMFFIDataTypeFromString(&*text, &dtype) == 0) return dtype;
  }
  reject(op, name, "a dtype, the name of one, or None");
}

}  // namespace

void register_function(const std::string& name, TVMFFISafeCallType call, void* state) {
  const TVMFFIByteArray key{name.data(), name.size()};
  TVMFFIObjectHandle function = nullptr;
  if (TVMFFIFunctionCreate(state, call, nullptr, &function) != 0 ||
      TVMFFIFunctionSetGlobal(&key, function, /*allow_override=*/1) != 0) {
    std::fprintf(stderr, "torch_kernels could not register %s with TVM\n", name.c_str());
  }
  TVMFFIObjectDecRef(function);
}

const DLTensor* to_tensor(const TVMFFIAny& value, const TkOp& op, const char* name) {
  if (value.type_index == kTVMFFITensor) return TVMFFITensorGetDLTensorPtr(value.v_obj);
  if (value.type_index == kTVMFFIDLTensorPtr) return static_cast<const DLTensor*>(value.v_ptr);
  reject(op, name, "a tensor");
}

TkValue to_value(const TVMFFIAny& value, const TkOp& op, const TkParameter& parameter) {
  switch (parameter.kind) {
    case TK_OPTIONAL_TENSOR:
      if (value.type_index == kTVMFFINone) return {.tensor = nullptr};
      [[fallthrough]];
    case TK_TENSOR:
      return {.tensor = to_tensor(value, op, parameter.name)};
    case TK_OPTIONAL_FLOAT:
      if (value.type_index == kTVMFFINone) return {.integer = TK_ABSENT_FLOAT};
      [[fallthrough]];
    case TK_FLOAT:
      if (value.type_index == kTVMFFIFloat) return {.real = value.v_float64};
      if (is_integer(value)) return {.real = static_cast<double>(value.v_int64)};
      reject(op, parameter.name, "a number");
    case TK_INT:
    case TK_BOOL:
      if (is_integer(value)) return {.integer = value.v_int64};
      reject(op, parameter.name, parameter.kind == TK_INT ? "an integer" : "a bool");
    case TK_OPTIONAL_DTYPE:
      break;
  }
  return {.dtype = to_dtype(value, op, parameter.name)};
}

}  // namespace tk::tvm
