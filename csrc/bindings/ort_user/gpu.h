// A run on the CUDA provider's stream, with memory from its arena.
#pragma once

#include <cuda_runtime_api.h>

#include "bindings/ort/scratch.h"
#include "bindings/ort_user/table.h"

namespace tk::ort::user {

class Gpu {
 public:
  static constexpr char kProvider[] = "CUDAExecutionProvider";
  static constexpr Code Call::* kCode = &Call::gpu;

  Gpu(const Runtime& ort, KernelContext* context, const Value* output)
      : scratch_(ort, context, output) {
    void* stream = nullptr;
    ort.check(ort.KernelContext_GetGPUComputeStream(context, &stream));
    stream_ = static_cast<cudaStream_t>(stream);
    const MemoryInfo* memory = nullptr;
    ort.check(ort.GetTensorMemoryInfo(output, &memory));
    int device = 0;
    ort.check(ort.MemoryInfoGetId(memory, &device));
    // The provider has chosen the same one, but this library has a CUDA runtime of its own.
    check(cudaSetDevice(device));
  }

  void* stream() const { return stream_; }

  char* allocate(size_t bytes) {
    void* data = Scratch::allocate(&scratch_, bytes);
    if (data == nullptr) throw Error(ErrorCode::kFail, "no scratch memory: " + scratch_.failure());
    return static_cast<char*>(data);
  }

  void zero(void* data, size_t bytes) const { check(cudaMemsetAsync(data, 0, bytes, stream_)); }

  void run(Function* function, const int64_t* words) const {
    const int status = function(words);
    check(cudaGetLastError());
    if (status != 0) throw Error(ErrorCode::kFail, "out of memory on the host");
  }

  int64_t read(const int64_t* word) const {
    // This wait also spoils a capture, or the provider would replay a graph that ends here.
    const cudaError_t waited = cudaStreamSynchronize(stream_);
    check(waited, waited == cudaErrorStreamCaptureUnsupported ? kCannotCapture : nullptr);
    int64_t value = 0;
    check(cudaMemcpyAsync(&value, word, sizeof(value), cudaMemcpyDeviceToHost, stream_));
    check(cudaStreamSynchronize(stream_));
    return value;
  }

 private:
  static constexpr char kCannotCapture[] =
      "it cannot be captured in a CUDA graph: it checks an index or a divisor as it runs, and the "
      "host has to wait for the outcome";

  static void check(cudaError_t error, const char* message = nullptr) {
    if (error == cudaSuccess) return;
    cudaGetLastError();  // Or a later run would be blamed for it.
    throw Error(ErrorCode::kFail, message != nullptr ? message : cudaGetErrorString(error));
  }

  Scratch scratch_;
  cudaStream_t stream_;
};

}  // namespace tk::ort::user
