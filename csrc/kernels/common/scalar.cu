#include "kernels/common/launch.cuh"
#include "kernels/common/numeric.cuh"
#include "kernels/common/scalar.h"

namespace tk {
namespace {

constexpr int kThreads = 256;

struct Params {
  void* address;
  float value;
  int64_t count;
};

template <class T>
__global__ void scalar_kernel(const Params params) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  const int64_t index = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (index < params.count) static_cast<T*>(params.address)[index] = static_cast<T>(params.value);
}

}  // namespace

void store_scalar(const Queue& queue, void* address, DType dtype, float value, int64_t count) {
  dispatch_dtype(dtype, [&](auto tag) {
    launch<scalar_kernel<typename decltype(tag)::Type>>(
        queue, {ceil_div(count, kThreads), kThreads}, Params{address, value, count});
  });
}

void copy_bytes(const Queue& queue, void* target, const void* source, size_t bytes) {
  const auto stream = static_cast<cudaStream_t>(queue.stream);
  check(cudaMemcpyAsync(target, source, bytes, cudaMemcpyDeviceToDevice, stream), "copying");
}

void clear_bytes(const Queue& queue, void* target, size_t bytes) {
  check(cudaMemsetAsync(target, 0, bytes, static_cast<cudaStream_t>(queue.stream)), "clearing");
}

}  // namespace tk
