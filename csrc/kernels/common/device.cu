#include <algorithm>
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <vector>

#include "kernels/common/device.h"
#include "kernels/common/driver.cuh"
#include "kernels/common/error.h"

namespace tk {
namespace {

__global__ void occupancy_probe() {}

int attribute(cudaDeviceAttr name, int ordinal) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, name, ordinal), "reading a device attribute");
  return value;
}

int real_arch(int ordinal) {
  return 10 * attribute(cudaDevAttrComputeCapabilityMajor, ordinal) +
         attribute(cudaDevAttrComputeCapabilityMinor, ordinal);
}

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

int count_clusters(int size, int shared_bytes) {
  cudaLaunchAttribute cluster{};
  cluster.id = cudaLaunchAttributeClusterDimension;
  cluster.val.clusterDim = {static_cast<unsigned>(size), 1, 1};
  const cudaLaunchConfig_t config{dim3(size), dim3(128), static_cast<size_t>(shared_bytes),
                                  nullptr,    &cluster,  1};
  int count = 0;
  check(cudaOccupancyMaxActiveClusters(&count, occupancy_probe, &config), "counting clusters");
  return count;
}

Device describe(int ordinal) {
  Device device{};
  device.ordinal = ordinal;
  device.arch = effective_arch(real_arch(ordinal));
  device.sm_count = attribute(cudaDevAttrMultiProcessorCount, ordinal);
  device.max_clusters[1] = device.sm_count;
  if (device.arch == 90) {
    const DeviceGuard guard(ordinal);
    const int whole_sm = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, ordinal);
    check(cudaFuncSetAttribute(occupancy_probe, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               whole_sm),
          "raising the shared memory limit");
    for (int size = 2; size <= kMaxClusterSize; ++size) {
      device.max_clusters[size] = count_clusters(size, whole_sm);
    }
  }
  return device;
}

struct Machine {
  int device_count = 0;
  std::string failure;
};

const Machine& machine() {
  static const Machine probed = [] {
    Machine result;
    const cudaError_t status = cudaGetDeviceCount(&result.device_count);
    if (status == cudaSuccess) return result;
    result.device_count = 0;
    int driver_version = 0;
    if (cudaDriverGetVersion(&driver_version) != cudaSuccess || driver_version == 0) {
      result.failure = "no NVIDIA driver was found; the kernels need an NVIDIA GPU and its driver";
    } else if (status == cudaErrorInsufficientDriver) {
      result.failure = concat("this build uses CUDA ", CUDART_VERSION / 1000,
                              " but the driver supports CUDA ", driver_version / 1000,
                              "; update the driver, or reinstall with CUDA_HOME set to a ", "CUDA ",
                              driver_version / 1000, " toolkit");
    } else {
      result.failure = concat("CUDA could not start (", cudaGetErrorString(status),
                              "); check nvidia-smi and CUDA_VISIBLE_DEVICES");
    }
    return result;
  }();
  return probed;
}

}  // namespace

int cuda_runtime_version() { return CUDART_VERSION; }

const char* cuda_failure() {
  return machine().failure.empty() ? nullptr : machine().failure.c_str();
}

int newest_arch() {
  int newest = 0;
  for (int ordinal = 0; ordinal < machine().device_count; ++ordinal) {
    newest = std::max(newest, real_arch(ordinal));
  }
  return newest;
}

const Device& query_device(int ordinal) {
  struct Slot {
    std::mutex mutex;
    std::atomic<bool> known{false};
    Device device;
  };
  static std::vector<Slot> slots(machine().device_count);
  if (ordinal < 0 || ordinal >= machine().device_count) {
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

DeviceGuard::DeviceGuard(int ordinal) {
  CUcontext context = nullptr;
  check(driver().get_context(&context), "reading the current context");
  // A thread with no context uses device 0, so there is nothing to restore if that is ours.
  CUdevice current = 0;
  if (context != nullptr) {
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
