#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <mutex>
#include <vector>

#include "kernels/common/device.h"
#include "kernels/common/driver.cuh"
#include "kernels/common/error.h"

namespace tk {
namespace {

__global__ void occupancy_probe() {}

int effective_arch(int real_arch) {
  const char* forced = std::getenv("TORCH_KERNELS_ARCH");
  if (forced == nullptr || *forced == '\0') return real_arch;
  int arch = 0;
  char excess = 0;
  if (std::sscanf(forced, "sm_%4d%c", &arch, &excess) != 1 || arch > real_arch ||
      (arch == 90 && real_arch != 90)) {
    reject("TORCH_KERNELS_ARCH is '", forced, "', but needs a value like sm_80 that this GPU (sm_",
           real_arch, ") can run");
  }
  return arch;
}

// The driver may be unable to compile our PTX, for its age or for a missing part.
bool can_load_kernels() {
  cudaFuncAttributes attributes;
  switch (const cudaError_t status = cudaFuncGetAttributes(&attributes, occupancy_probe)) {
    case cudaErrorUnsupportedPtxVersion:
    case cudaErrorNoKernelImageForDevice:
    case cudaErrorJitCompilerNotFound:
    case cudaErrorJitCompilationDisabled:
      cudaGetLastError();
      return false;
    default:
      check(status, "loading the kernels");
      return true;
  }
}

// Of the SMs that `stream` may use.
void count_clusters(Device& device, void* stream) {
  device.max_clusters[1] = device.sm_count;
  if (device.arch != 90) return;
  const int whole_sm = device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, device.ordinal);
  check(
      cudaFuncSetAttribute(occupancy_probe, cudaFuncAttributeMaxDynamicSharedMemorySize, whole_sm),
      "raising the shared memory limit");
  for (unsigned size = 2; size <= kMaxClusterSize; ++size) {
    cudaLaunchAttribute cluster{};
    cluster.id = cudaLaunchAttributeClusterDimension;
    cluster.val.clusterDim = {size, 1, 1};
    const cudaLaunchConfig_t config{
        dim3(size), dim3(128), static_cast<size_t>(whole_sm), static_cast<cudaStream_t>(stream),
        &cluster,   1};
    check(cudaOccupancyMaxActiveClusters(&device.max_clusters[size], occupancy_probe, &config),
          "counting clusters");
  }
}

Device describe(int ordinal) {
  Device device{ordinal, effective_arch(real_arch(ordinal)),
                device_attribute(cudaDevAttrMultiProcessorCount, ordinal)};
  constexpr double kH100 = 2619000.0 * 5120;  // kHz times bits
  const double speed = 1.0 * device_attribute(cudaDevAttrMemoryClockRate, ordinal) *
                       device_attribute(cudaDevAttrGlobalMemoryBusWidth, ordinal) / kH100;
  if (speed > 0) device.memory_speed = speed;
  if (device.arch < kOldestArch) {
    device.failure = "the kernels need an sm_80 or newer GPU";
  } else if (const DeviceGuard guard(ordinal); !can_load_kernels()) {
    device.failure = "the driver cannot compile this build's PTX for the GPU; update the driver";
  }
  return device;
}

// Fewer than the card has in a green context, or under a limit of MPS.
int sm_count_of([[maybe_unused]] CUcontext context, const Device& card) {
#if CUDA_VERSION >= 12040
  if (driver().get_resource != nullptr) {
    CUdevResource resource;
    check(driver().get_resource(context, &resource, CU_DEV_RESOURCE_TYPE_SM), "counting SMs");
    return resource.sm.smCount;
  }
#endif
  return card.sm_count;
}

}  // namespace

const Device& query_device(int ordinal) {
  struct Slot {
    std::mutex mutex;
    std::atomic<bool> known{false};
    Device device;
  };
  static std::vector<Slot> slots(gpu_count());
  if (ordinal < 0 || ordinal >= gpu_count()) {
    reject("the tensors are on cuda:", ordinal, ", but there are ", slots.size(), " GPUs");
  }
  Slot& slot = slots[ordinal];
  if (!slot.known.load(std::memory_order_acquire)) {
    const std::lock_guard lock(slot.mutex);
    if (!slot.known) slot.device = describe(ordinal);
    slot.known.store(true, std::memory_order_release);
  }
  return slot.device;
}

const Device& share_of(const Device& card, void* stream) {
  // Contexts come and go, and a later one may get the same handle, but never the same id.
  constexpr size_t kRememberedContexts = 64;
  thread_local std::map<unsigned long long, const Device*> by_context;
  CUcontext context = nullptr;
  unsigned long long id = 0;
  const auto find_context = [&] {
    check(driver().get_stream_context(static_cast<CUstream>(stream), &context),
          "finding the stream's context");
  };
  // The default stream's is the current one, for which null stands.
  if (stream != nullptr) find_context();
  check(driver().get_context_id(context, &id), "identifying the stream's context");
  if (const auto found = by_context.find(id); found != by_context.end()) return *found->second;

  find_context();
  Device share = card;
  share.sm_count = sm_count_of(context, card);
  count_clusters(share, stream);
  static std::mutex mutex;
  static auto& shares = *new std::map<std::pair<int, decltype(share.max_clusters)>, Device>;
  const std::lock_guard lock(mutex);
  const Device& kept = shares.try_emplace({card.ordinal, share.max_clusters}, share).first->second;
  if (by_context.size() == kRememberedContexts) by_context.clear();
  return *(by_context[id] = &kept);
}

DeviceGuard::DeviceGuard(int ordinal) {
  CUcontext context = nullptr;
  check(driver().get_context(&context), "reading the current context");
  // A thread with no context uses device 0, so there is nothing to restore if that is ours.
  CUdevice current = 0;
  if (context != nullptr) {
    if (gpu_count() == 1) return;
    check(driver().get_device(&current), "reading the current device");
    if (current == ordinal) return;
  }
  check(cudaSetDevice(ordinal), "selecting the tensors' device");
  previous_context_ = context;
  switched_ = current != ordinal;
}

DeviceGuard::~DeviceGuard() {
  // Not cudaSetDevice: it would create a context on a GPU that the process may never use.
  if (switched_) driver().set_context(static_cast<CUcontext>(previous_context_));
}

}  // namespace tk
