// Stream-ordered scratch memory. A device's default pool gives its memory back at every
// synchronisation, and its settings belong to the application, so each device gets one of ours.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>
#include <map>
#include <mutex>

namespace torch_kernels::detail {

class ScratchPools {
 public:
  // Never destroyed, so that the destructors of other statics may still launch.
  static ScratchPools& instance() {
    static ScratchPools* const pools = new ScratchPools;
    return *pools;
  }

  cudaError_t allocate(void** memory, size_t bytes, int device, cudaStream_t stream) {
    cudaMemPool_t pool = nullptr;
    if (const cudaError_t status = find(device, &pool); status != cudaSuccess) return status;
    return cudaMallocFromPoolAsync(memory, bytes, pool, stream);
  }

  cudaError_t trim() {
    const std::lock_guard<std::mutex> lock(mutex_);
    for (const auto& entry : by_device_) {
      const cudaError_t status = cudaMemPoolTrimTo(entry.second, 0);
      if (status != cudaSuccess) return status;
    }
    return cudaSuccess;
  }

  // Creates the pool on first use.
  cudaError_t find(int device, cudaMemPool_t* pool) {
    const std::lock_guard<std::mutex> lock(mutex_);
    if (const auto known = by_device_.find(device); known != by_device_.end()) {
      *pool = known->second;
      return cudaSuccess;
    }
    // The first call may come during a graph capture, which forbids set-up work in other modes.
    cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
    const cudaError_t relaxed = cudaThreadExchangeStreamCaptureMode(&mode);
    if (relaxed != cudaSuccess) return relaxed;
    const cudaError_t created = create(device, pool);
    const cudaError_t restored = cudaThreadExchangeStreamCaptureMode(&mode);
    if (created != cudaSuccess) return created;
    by_device_[device] = *pool;
    return restored;
  }

 private:
  static cudaError_t create(int device, cudaMemPool_t* pool) {
    cudaMemPoolProps properties{};
    properties.allocType = cudaMemAllocationTypePinned;
    properties.location.type = cudaMemLocationTypeDevice;
    properties.location.id = device;
    const cudaError_t created = cudaMemPoolCreate(pool, &properties);
    if (created != cudaSuccess) return created;
    uint64_t keep_everything = UINT64_MAX;
    const cudaError_t configured =
        cudaMemPoolSetAttribute(*pool, cudaMemPoolAttrReleaseThreshold, &keep_everything);
    if (configured != cudaSuccess) cudaMemPoolDestroy(*pool);
    return configured;
  }

  std::mutex mutex_;
  std::map<int, cudaMemPool_t> by_device_;
};

}  // namespace torch_kernels::detail
