// Keeps TVM's pools out of CUDA graphs: they would hand a graph's memory to someone else.
#include "bindings/tvm/capture.h"

#include <tvm/ffi/extra/c_env_api.h>

#include <cstring>

#if TK_WITH_CUDA
#include <torch_kernels/detail/scratch_pools.h>
#endif

// Null unless TVM's runtime was loaded before this library.
extern "C" {
[[gnu::weak]] void* TVMBackendAllocWorkspace(int device_type, int device, uint64_t bytes, int code,
                                             int bits);
[[gnu::weak]] int TVMBackendFreeWorkspace(int device_type, int device, void* memory);
}

namespace tk::tvm {
namespace {

// A virtual machine looks its functions up once. This one looks up its target in every call.
int call_by_name(void* name, const TVMFFIAny* args, int32_t count, TVMFFIAny* result) {
  const TVMFFIByteArray key{static_cast<char*>(name), std::strlen(static_cast<char*>(name))};
  TVMFFIObjectHandle function = nullptr;
  if (TVMFFIFunctionGetGlobal(&key, &function) != 0) return -1;
  if (function == nullptr) {
    TVMFFIErrorSetRaisedFromCStr("LookupError", key.data);
    return -1;
  }
  const int status = TVMFFIFunctionCall(function, const_cast<TVMFFIAny*>(args), count, result);
  TVMFFIObjectDecRef(function);
  return status;
}

#if TK_WITH_CUDA
// Null unless it is being captured.
cudaStream_t captured_stream(int device_type, int device) {
  if (device_type != kDLCUDA) return nullptr;
  const auto stream = static_cast<cudaStream_t>(TVMFFIEnvGetStream(kDLCUDA, device));
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  if (stream != nullptr) cudaStreamIsCapturing(stream, &status);
  return status == cudaStreamCaptureStatusNone ? nullptr : stream;
}

// The generated code raises on null.
void* allocate_workspace(int device_type, int device, uint64_t bytes, int code, int bits) {
  const cudaStream_t stream = captured_stream(device_type, device);
  if (!stream) return TVMBackendAllocWorkspace(device_type, device, bytes, code, bits);
  void* memory = nullptr;
  auto& pools = torch_kernels::detail::ScratchPools::instance();
  return pools.allocate(&memory, bytes + 1, device, stream) == cudaSuccess ? memory : nullptr;
}

int free_workspace(int device_type, int device, void* memory) {
  const cudaStream_t stream = captured_stream(device_type, device);
  if (!stream) return TVMBackendFreeWorkspace(device_type, device, memory);
  return cudaFreeAsync(memory, stream) == cudaSuccess ? 0 : -1;
}
#endif

[[maybe_unused]] const bool registered = [] {
  static char targets[][32] = {"tvm_bridge.alloc_storage", "tvm_bridge.alloc_tensor"};
  for (char* target : targets) {
    register_function(std::string(target) + ".by_name", call_by_name, target);
  }
#if TK_WITH_CUDA
  // For the libraries that are loaded from now on.
  if (TVMBackendAllocWorkspace != nullptr) {
    TVMFFIEnvModRegisterContextSymbol("__TVMBackendAllocWorkspace",
                                      reinterpret_cast<void*>(allocate_workspace));
    TVMFFIEnvModRegisterContextSymbol("__TVMBackendFreeWorkspace",
                                      reinterpret_cast<void*>(free_workspace));
  }
#endif
  return true;
}();

}  // namespace

#if TK_WITH_CUDA
LentScratch::~LentScratch() {
  if (tensor_.type_index == kTVMFFITensor) TVMFFIObjectDecRef(tensor_.v_obj);
  if (function_ != nullptr) TVMFFIObjectDecRef(function_);
}

TkContext LentScratch::in_place_of(TkContext context, int device) {
  constexpr char kName[] = "tvm_bridge.allocate";
  const TVMFFIByteArray key{kName, sizeof(kName) - 1};
  if (!captured_stream(kDLCUDA, device)) return context;
  if (TVMFFIFunctionGetGlobal(&key, &function_) != 0 || function_ == nullptr) return context;
  const auto allocate = [](void* state, size_t bytes) -> void* {
    auto& self = *static_cast<LentScratch*>(state);
    TVMFFIAny size{};
    size.type_index = kTVMFFIInt;
    size.v_int64 = static_cast<int64_t>(bytes);
    if (TVMFFIFunctionCall(self.function_, &size, 1, &self.tensor_) != 0) return nullptr;
    return TVMFFITensorGetDLTensorPtr(self.tensor_.v_obj)->data;
  };
  return {context.stream, allocate, this, context.allow_tf32};
}
#endif

}  // namespace tk::tvm
