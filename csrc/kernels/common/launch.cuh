// Kernel launches. From sm_90 on each one may start while the kernel before it still runs
// (programmatic dependent launch), so every kernel calls wait_for_previous_kernel() before it
// reads or writes global memory.
#pragma once

#include <atomic>

#include "kernels/common/device.h"
#include "kernels/common/driver.cuh"
#include "kernels/common/integer.h"

namespace tk {

TK_DEVICE void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

TK_DEVICE void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

struct Grid {
  int64_t blocks;
  int threads;
  int shared_bytes = 0;
  int cluster_size = 1;
};

constexpr int64_t kMaxBlocks = INT32_MAX;

template <auto kKernel>
void allow_all_shared_memory(const Device& device) {
  static std::atomic<uint64_t> done_by_ordinal{0};
  const uint64_t bit = device.ordinal < 64 ? uint64_t{1} << device.ordinal : 0;
  if (done_by_ordinal.load(std::memory_order_acquire) & bit) return;
  const int limit = device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, device.ordinal);
  check(cudaFuncSetAttribute(kKernel, cudaFuncAttributeMaxDynamicSharedMemorySize, limit),
        "raising the shared memory limit");
  done_by_ordinal.fetch_or(bit, std::memory_order_release);
}

template <auto kKernel, class Params>
void launch(const Queue& queue, const Grid& grid, const Params& params) {
  if (grid.blocks > kMaxBlocks) refuse_grid(grid.blocks);
  if (grid.shared_bytes > 0) allow_all_shared_memory<kKernel>(queue.device);

  cudaLaunchAttribute attributes[2];
  unsigned count = 0;
  if (queue.device.arch >= 90) {
    attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[count++].val.programmaticStreamSerializationAllowed = 1;
  }
  if (grid.cluster_size > 1) {
    attributes[count].id = cudaLaunchAttributeClusterDimension;
    attributes[count++].val.clusterDim = {static_cast<unsigned>(grid.cluster_size), 1, 1};
  }
  const cudaLaunchConfig_t config{dim3(static_cast<unsigned>(grid.blocks)),
                                  dim3(grid.threads),
                                  static_cast<size_t>(grid.shared_bytes),
                                  static_cast<cudaStream_t>(queue.stream),
                                  attributes,
                                  count};
  void* arguments[] = {const_cast<Params*>(&params)};
  void (*kernel)(Params) = kKernel;
  check(cudaLaunchKernelExC(&config, reinterpret_cast<const void*>(kernel), arguments),
        "launching a kernel");
}

// Calls `function` with `index`, which is below kCount, as a constant.
template <int kCount, class Function>
void with_index(int index, Function&& function) {
  if constexpr (kCount > 1) {
    if (index < kCount - 1) return with_index<kCount - 1>(index, function);
  }
  function(std::integral_constant<int, kCount - 1>{});
}

}  // namespace tk
