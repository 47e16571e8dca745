// One call of the C API, on the current device and with scratch memory of its own.
#pragma once

#include <cuda_runtime_api.h>
#include <torch_kernels/c_api.h>
#include <torch_kernels/detail/scratch_pools.h>
#include <torch_kernels/error.h>

namespace torch_kernels::detail {

inline cudaError_t to_cuda_error(TkStatus status) {
  switch (status) {
    case TK_OK:
      return cudaSuccess;
    case TK_INVALID_ARGUMENT:
      return cudaErrorInvalidValue;
    case TK_UNSUPPORTED:
      return tk_cuda_unavailable_reason() ? cudaErrorNoDevice : cudaErrorNotSupported;
    case TK_OUT_OF_MEMORY:
      return cudaErrorMemoryAllocation;
    case TK_CUDA_ERROR:  // the library has its own copy of the runtime, and passes on only text
    case TK_INTERNAL_ERROR:
      break;
  }
  return cudaErrorUnknown;
}

// The library would take a null stream for the legacy one, however the caller was compiled.
inline cudaStream_t resolve_default(cudaStream_t stream) {
#ifdef CUDA_API_PER_THREAD_DEFAULT_STREAM
  if (stream == nullptr) return cudaStreamPerThread;
#endif
  return stream;
}

// The C API asks for scratch memory at most once per call.
struct Scratch {
  int device;
  cudaStream_t stream;
  void* memory = nullptr;
  cudaError_t status = cudaSuccess;

  static void* allocate(void* state, size_t bytes) {
    Scratch& self = *static_cast<Scratch*>(state);
    self.status = ScratchPools::instance().allocate(&self.memory, bytes, self.device, self.stream);
    if (self.status != cudaSuccess) self.memory = nullptr;
    return self.memory;
  }
};

// `function` takes a TkContext and a DLDevice, and returns a TkStatus.
template <class Function>
cudaError_t call(cudaStream_t stream, Function&& function) {
  int device = 0;
  // With no GPU the call goes ahead: it reports bad arguments first, and then why it cannot run.
  if (tk_cuda_unavailable_reason() == nullptr) {
    const cudaError_t found = cudaGetDevice(&device);
    if (found != cudaSuccess) return record(found, "find the current device");
  }
  Scratch scratch{device, resolve_default(stream)};
  TkContext context{};
  context.stream = scratch.stream;
  context.allocate = Scratch::allocate;
  context.allocator_state = &scratch;

  const TkStatus status = function(context, DLDevice{kDLCUDA, device});
  const cudaError_t freed =
      scratch.memory ? cudaFreeAsync(scratch.memory, scratch.stream) : cudaSuccess;
  if (scratch.status != cudaSuccess) return record(scratch.status, "allocate scratch memory");
  if (status != TK_OK) return fail(to_cuda_error(status), tk_last_error());
  return record(freed, "free scratch memory");
}

// A row-major tensor. It keeps a pointer to `shape`.
template <class Element, size_t kRank>
DLTensor describe(const Element* data, int64_t (&shape)[kRank], DLDevice device) {
  DLTensor tensor{};
  tensor.data = const_cast<Element*>(data);
  tensor.device = device;
  tensor.ndim = kRank;
  tensor.dtype = {kDLFloat, 8 * sizeof(Element), 1};
  tensor.shape = shape;
  return tensor;
}

}  // namespace torch_kernels::detail
