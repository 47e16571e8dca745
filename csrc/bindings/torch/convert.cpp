#include "bindings/torch/convert.h"

#include <array>
#include <cstring>
#include <stdexcept>

namespace tk::torch_binding {
namespace {

using torch_abi::check;
using torch_abi::cpu;
using torch_abi::Value;

struct DTypePair {
  int32_t torch;
  DLDataType dlpack;
};

// The types that no op takes are here so that errors can name them.
const auto& dtypes() {
  static const std::array<DTypePair, 13> pairs = {{
      {cpu().aoti_torch_dtype_bfloat16(), {kDLBfloat, 16, 1}},
      {cpu().aoti_torch_dtype_float16(), {kDLFloat, 16, 1}},
      {cpu().aoti_torch_dtype_float32(), {kDLFloat, 32, 1}},
      {cpu().aoti_torch_dtype_float64(), {kDLFloat, 64, 1}},
      {cpu().aoti_torch_dtype_float8_e4m3fn(), {kDLFloat8_e4m3fn, 8, 1}},
      {cpu().aoti_torch_dtype_uint8(), {kDLUInt, 8, 1}},
      {cpu().aoti_torch_dtype_int8(), {kDLInt, 8, 1}},
      {cpu().aoti_torch_dtype_int16(), {kDLInt, 16, 1}},
      {cpu().aoti_torch_dtype_int32(), {kDLInt, 32, 1}},
      {cpu().aoti_torch_dtype_int64(), {kDLInt, 64, 1}},
      {cpu().aoti_torch_dtype_bool(), {kDLBool, 8, 1}},
      {cpu().aoti_torch_dtype_complex64(), {kDLComplex, 64, 1}},
      {cpu().aoti_torch_dtype_complex128(), {kDLComplex, 128, 1}},
  }};
  return pairs;
}

DLDataType to_dlpack(int32_t dtype) {
  for (const DTypePair& pair : dtypes()) {
    if (pair.torch == dtype) return pair.dlpack;
  }
  return {kDLOpaqueHandle, static_cast<uint8_t>(8 * cpu().aoti_torch_dtype_element_size(dtype)), 1};
}

int32_t to_torch(DLDataType dtype) {
  for (const DTypePair& pair : dtypes()) {
    if (pair.dlpack.code == dtype.code && pair.dlpack.bits == dtype.bits) return pair.torch;
  }
  throw std::logic_error("torch_kernels: an op's output has a dtype that PyTorch lacks");
}

DLDevice device_of(torch_abi::TensorHandle tensor) {
  int32_t type = 0, index = 0;
  check(cpu().aoti_torch_get_device_type(tensor, &type), "reading a tensor's device");
  check(cpu().aoti_torch_get_device_index(tensor, &index), "reading a tensor's device");
  if (type == cpu().aoti_torch_device_type_cpu()) return {kDLCPU, 0};
  return {type == cpu().aoti_torch_device_type_cuda() ? kDLCUDA : kDLExtDev, index};
}

DLTensor describe(torch_abi::TensorHandle tensor) {
  DLTensor descriptor{};
  int64_t rank = 0;
  int32_t dtype = 0;
  check(cpu().aoti_torch_get_dim(tensor, &rank), "reading a tensor's rank");
  check(cpu().aoti_torch_get_dtype(tensor, &dtype), "reading a tensor's dtype");
  check(cpu().aoti_torch_get_sizes(tensor, &descriptor.shape), "reading a tensor's shape");
  check(cpu().aoti_torch_get_strides(tensor, &descriptor.strides), "reading a tensor's strides");
  descriptor.ndim = static_cast<int32_t>(rank);
  descriptor.dtype = to_dlpack(dtype);
  descriptor.device = device_of(tensor);
  if (descriptor.device.device_type == kDLCUDA) {
    // The mutable pointer would copy a copy-on-write tensor.
    const void* data = nullptr;
    check(cpu().torch_get_const_data_ptr(tensor, &data), "reading a tensor's address");
    descriptor.data = const_cast<void*>(data);
  }
  return descriptor;
}

template <class T>
T unbox(Value value) {
  T result;
  std::memcpy(&result, &value, sizeof(result));
  return result;
}

}  // namespace

void TensorDeleter::operator()(torch_abi::TensorHandle tensor) const {
  cpu().aoti_torch_delete_tensor_object(tensor);
}

OwnedTensor allocate(TkOutput& output, DLDevice device, DLTensor& descriptor) {
  torch_abi::TensorHandle handle = nullptr;
  if (cpu().aoti_torch_empty_strided(output.ndim, output.shape, output.strides,
                                     to_torch(output.dtype), cpu().aoti_torch_device_type_cuda(),
                                     device.device_id, &handle) != 0) {
    return nullptr;
  }
  OwnedTensor tensor(handle);
  descriptor = {nullptr, device, output.ndim, output.dtype, output.shape, output.strides, 0};
  check(cpu().aoti_torch_get_data_ptr(handle, &descriptor.data), "reading a tensor's address");
  return tensor;
}

BoxedArguments::BoxedArguments(const TkOp& op, Value* stack) {
  // Take ownership of everything before anything can throw.
  for (int i = 0; i < op.parameter_count; ++i) {
    const TkKind kind = op.parameters[i].kind;
    if (kind == TK_OPTIONAL_TENSOR || kind == TK_OPTIONAL_DTYPE || kind == TK_OPTIONAL_FLOAT) {
      optionals_[i].reset(unbox<Value*>(stack[i]));
    }
    if (kind == TK_TENSOR || (kind == TK_OPTIONAL_TENSOR && optionals_[i])) {
      tensors_[i].reset(unbox<torch_abi::TensorHandle>(optionals_[i] ? *optionals_[i] : stack[i]));
    }
  }
  for (int i = 0; i < op.parameter_count; ++i) {
    switch (op.parameters[i].kind) {
      case TK_TENSOR:
      case TK_OPTIONAL_TENSOR:
        values_[i].tensor =
            tensors_[i] ? &(descriptors_[i] = describe(tensors_[i].get())) : nullptr;
        break;
      case TK_FLOAT:
        values_[i].real = unbox<double>(stack[i]);
        break;
      case TK_OPTIONAL_FLOAT:
        values_[i] = optionals_[i] ? TkValue{.real = unbox<double>(*optionals_[i])}
                                   : TkValue{.integer = TK_ABSENT_FLOAT};
        break;
      case TK_INT:
        values_[i].integer = unbox<int64_t>(stack[i]);
        break;
      case TK_BOOL:
        values_[i].integer = unbox<bool>(stack[i]);
        break;
      case TK_OPTIONAL_DTYPE:
        values_[i].dtype = optionals_[i] ? to_dlpack(unbox<int32_t>(*optionals_[i])) : DLDataType{};
        break;
    }
  }
}

const DLTensor& BoxedArguments::writable(int index) {
  check(cpu().aoti_torch_get_data_ptr(tensors_[index].get(), &descriptors_[index].data),
        "reading a tensor's address");
  return descriptors_[index];
}

void BoxedArguments::release() {
  for (auto& tensor : tensors_) static_cast<void>(tensor.release());
  for (auto& optional : optionals_) static_cast<void>(optional.release());
}

}  // namespace tk::torch_binding
