#include "kernels/common/driver.cuh"
#include "kernels/common/error.h"

namespace tk {
namespace {

template <class Function>
void look_up(Function& function, const char* name) {
  void* address = nullptr;
#if CUDART_VERSION >= 12050
  constexpr unsigned kSignatureVersion = 12000;
  check(cudaGetDriverEntryPointByVersion(name, &address, kSignatureVersion, cudaEnableDefault),
        name);
#else
  check(cudaGetDriverEntryPoint(name, &address, cudaEnableDefault), name);
#endif
  if (address == nullptr) {
    throw Error(TK_CUDA_ERROR, concat("the NVIDIA driver lacks ", name, "; update it"));
  }
  function = reinterpret_cast<Function>(address);
}

}  // namespace

void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // reported here, so a later call must not see it again
  throw Error(TK_CUDA_ERROR, concat(action, " failed: ", cudaGetErrorString(status)));
}

void check(CUresult status, const char* action) {
  if (status == CUDA_SUCCESS) return;
  const char* text = nullptr;
  driver().error_string(status, &text);
  throw Error(TK_CUDA_ERROR, concat(action, " failed: ", text ? text : "unknown driver error"));
}

const Driver& driver() {
  static const Driver functions = [] {
    Driver found;
    look_up(found.get_context, "cuCtxGetCurrent");
    look_up(found.set_context, "cuCtxSetCurrent");
    look_up(found.get_device, "cuCtxGetDevice");
    look_up(found.error_string, "cuGetErrorString");
    look_up(found.encode_tensor_map, "cuTensorMapEncodeTiled");
    look_up(found.encode_window_map, "cuTensorMapEncodeIm2col");
    return found;
  }();
  return functions;
}

}  // namespace tk
