// Error checks, and the driver functions that we use. They are looked up through the runtime, so
// that the library loads on a machine without a driver.
#pragma once

#include <cuda.h>
#include <cuda_runtime.h>

#include <cstdint>

namespace tk {

void check(cudaError_t status, const char* action);
void check(CUresult status, const char* action);
// Not inline: the streams that format its message would slow every kernel's compilation.
[[noreturn]] void refuse_grid(int64_t blocks);

int device_attribute(cudaDeviceAttr name, int ordinal);

struct Driver {
  decltype(&cuCtxGetCurrent) get_context;
  decltype(&cuCtxSetCurrent) set_context;
  decltype(&cuCtxGetDevice) get_device;
  decltype(&cuCtxGetId) get_context_id;
  decltype(&cuStreamGetCtx) get_stream_context;
#if CUDA_VERSION >= 12040
  decltype(&cuCtxGetDevResource) get_resource;  // null under an older driver
#endif
  decltype(&cuGetErrorString) error_string;
  decltype(&cuTensorMapEncodeTiled) encode_tensor_map;
  decltype(&cuTensorMapEncodeIm2col) encode_window_map;
};

const Driver& driver();

}  // namespace tk
