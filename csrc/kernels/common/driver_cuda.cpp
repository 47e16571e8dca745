#include "kernels/common/driver.cuh"
#include "kernels/common/error.h"

namespace tk {
namespace {

// `version` is the release of CUDA whose signature we call. Null if the driver is older.
void* entry_point(const char* name, [[maybe_unused]] int version) {
  void* address = nullptr;
#if CUDART_VERSION >= 12050
  int driver_version = 0;
  check(cudaDriverGetVersion(&driver_version), "reading the driver's version");
  if (driver_version < version) return nullptr;
  check(cudaGetDriverEntryPointByVersion(name, &address, version, cudaEnableDefault), name);
#else
  check(cudaGetDriverEntryPoint(name, &address, cudaEnableDefault), name);
#endif
  return address;
}

template <class Function>
void look_up(Function& function, const char* name) {
  function = reinterpret_cast<Function>(entry_point(name, 12000));
  if (function == nullptr) {
    throw Error(TK_CUDA_ERROR, concat("the NVIDIA driver lacks ", name, "; update it"));
  }
}

}  // namespace

void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // reported here, so a later call must not see it again
  if (status == cudaErrorMemoryAllocation) {
    throw Error(TK_OUT_OF_MEMORY, concat(kOutOfMemory, "The driver had none for ", action));
  }
  throw Error(TK_CUDA_ERROR, concat(action, " failed: ", cudaGetErrorString(status)));
}

void check(CUresult status, const char* action) {
  if (status == CUDA_SUCCESS) return;
  const char* text = nullptr;
  driver().error_string(status, &text);
  throw Error(TK_CUDA_ERROR, concat(action, " failed: ", text ? text : "unknown driver error"));
}

void refuse_grid(int64_t blocks) {
  throw Error(TK_UNSUPPORTED, concat("it needs ", blocks, " blocks, past CUDA's limit"));
}

int device_attribute(cudaDeviceAttr name, int ordinal) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, name, ordinal), "reading a device attribute");
  return value;
}

const Driver& driver() {
  static const Driver functions = [] {
    Driver found;
    look_up(found.get_context, "cuCtxGetCurrent");
    look_up(found.set_context, "cuCtxSetCurrent");
    look_up(found.get_device, "cuCtxGetDevice");
    look_up(found.get_context_id, "cuCtxGetId");
    look_up(found.get_stream_context, "cuStreamGetCtx");
#if CUDA_VERSION >= 12040
    found.get_resource =
        reinterpret_cast<decltype(found.get_resource)>(entry_point("cuCtxGetDevResource", 12040));
#endif
    look_up(found.error_string, "cuGetErrorString");
    look_up(found.encode_tensor_map, "cuTensorMapEncodeTiled");
    look_up(found.encode_window_map, "cuTensorMapEncodeIm2col");
    return found;
  }();
  return functions;
}

}  // namespace tk
