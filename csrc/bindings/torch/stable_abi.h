// The part of PyTorch's stable C ABI that the binding uses, as of torch 2.10.
//
// The functions are looked up in the torch that is already loaded, so building needs no torch and
// one binary serves every later release. A test compares the signatures with torch's headers.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

struct AtenTensorOpaque;
class TorchLibraryOpaque;

namespace tk::torch_abi {

constexpr uint64_t kTargetVersion = 0x020a000000000000;

using TensorHandle = AtenTensorOpaque*;
using LibraryHandle = TorchLibraryOpaque*;
using Status = int32_t;  // 0 is success; torch prints the cause of a failure itself

// One argument or result. It owns a tensor that it holds; an optional is null, or an owning pointer
// to another Value made with `new`.
using Value = uint64_t;
using BoxedKernel = void (*)(Value* stack, uint64_t arguments, uint64_t results);

// clang-format off
#define TK_TORCH_CPU_FUNCTIONS(X)                                                                  \
  X(aoti_torch_device_type_cpu, int32_t())                                                         \
  X(aoti_torch_device_type_cuda, int32_t())                                                        \
  X(aoti_torch_dtype_float16, int32_t())                                                           \
  X(aoti_torch_dtype_bfloat16, int32_t())                                                          \
  X(aoti_torch_dtype_float32, int32_t())                                                           \
  X(aoti_torch_dtype_float64, int32_t())                                                           \
  X(aoti_torch_dtype_float8_e4m3fn, int32_t()) \
  X(aoti_torch_dtype_uint8, int32_t())                                                             \
  X(aoti_torch_dtype_int8, int32_t())                                                              \
  X(aoti_torch_dtype_int16, int32_t())                                                             \
  X(aoti_torch_dtype_int32, int32_t())                                                             \
  X(aoti_torch_dtype_int64, int32_t())                                                             \
  X(aoti_torch_dtype_bool, int32_t())                                                              \
  X(aoti_torch_dtype_complex64, int32_t())                                                         \
  X(aoti_torch_dtype_complex128, int32_t())                                                        \
  X(aoti_torch_dtype_element_size, size_t(int32_t))                                                \
  X(aoti_torch_get_data_ptr, Status(TensorHandle, void**))                                         \
  X(torch_get_const_data_ptr, Status(TensorHandle, const void**))                                  \
  X(aoti_torch_get_dim, Status(TensorHandle, int64_t*))                                            \
  X(aoti_torch_get_sizes, Status(TensorHandle, int64_t**))                                         \
  X(aoti_torch_get_strides, Status(TensorHandle, int64_t**))                                       \
  X(aoti_torch_get_dtype, Status(TensorHandle, int32_t*))                                          \
  X(aoti_torch_get_device_type, Status(TensorHandle, int32_t*))                                    \
  X(aoti_torch_get_device_index, Status(TensorHandle, int32_t*))                                   \
  X(aoti_torch_empty_strided,                                                                      \
    Status(int64_t, const int64_t*, const int64_t*, int32_t, int32_t, int32_t, TensorHandle*))     \
  X(aoti_torch_delete_tensor_object, Status(TensorHandle))                                         \
  X(aoti_torch_library_init_fragment, Status(const char*, const char*, uint32_t, LibraryHandle*))  \
  X(aoti_torch_library_init_impl,                                                                  \
    Status(const char*, const char*, const char*, uint32_t, LibraryHandle*))                       \
  X(aoti_torch_library_def, Status(LibraryHandle, const char*))                                    \
  X(torch_library_impl, Status(LibraryHandle, const char*, BoxedKernel, uint64_t))                 \
  X(torch_call_dispatcher, Status(const char*, const char*, Value*, uint64_t))

#define TK_TORCH_CUDA_FUNCTIONS(X)                                                                 \
  X(aoti_torch_get_current_cuda_stream, Status(int32_t, void**))
// clang-format on

template <class Signature>
using Pointer = Signature*;

#define TK_DECLARE(name, ...) Pointer<__VA_ARGS__> name;
struct CpuFunctions {
  TK_TORCH_CPU_FUNCTIONS(TK_DECLARE)
};
struct CudaFunctions {
  TK_TORCH_CUDA_FUNCTIONS(TK_DECLARE)
};
#undef TK_DECLARE

// These throw when torch is not loaded, or too old.
const CpuFunctions& cpu();
const CudaFunctions& cuda();

void check(Status status, const char* action);

// Throws what Python sees as torch.OutOfMemoryError. This alone is outside the stable ABI: under a
// torch that lacks the symbols, it throws a std::runtime_error.
[[noreturn]] void throw_out_of_memory(const std::string& message);

}  // namespace tk::torch_abi
