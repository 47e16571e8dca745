// What host code knows of the GPU. It includes no CUDA header, so CPU-only builds compile it;
// they call the functions that need CUDA only under `if constexpr (kWithCuda)`.
#pragma once

#include <torch_kernels/c_api.h>

#include <array>
#include <cstddef>

namespace tk {

constexpr bool kWithCuda = TK_WITH_CUDA;
constexpr int kOldestArch = 80;
constexpr int kMaxClusterSize = 8;

// A Hopper SM's shared memory, of which each resident block loses 1 KB.
constexpr int hopper_shared_bytes(int blocks_per_sm) { return 228 * 1024 / blocks_per_sm - 1024; }
constexpr int kHopperSharedBytes = hopper_shared_bytes(1);

struct Device {
  int ordinal;
  int arch;  // 90 for sm_90; TORCH_KERNELS_ARCH may lower it
  int sm_count;
  // By cluster size, how many one-block-per-SM clusters fit at once. Clusters cannot span GPCs,
  // so this is often less than sm_count / size.
  std::array<int, kMaxClusterSize + 1> max_clusters{};
  double memory_speed = 1;        // over an H100 SXM's
  const char* failure = nullptr;  // why no kernel can run on it
};

// Where a call's kernels go.
struct Queue {
  const Device& device;
  void* stream;
};

int cuda_runtime_version();

// Null when there is a usable driver and GPU.
const char* cuda_failure();

int gpu_count();

// The compute capability, such as 90.
int real_arch(int ordinal);

// The highest among the GPUs that this build has code for; 0 if there is none. Unless the machine
// has GPUs of several kinds it does not start CUDA, which a forked process could then not use.
int newest_arch();

// The whole card, without its counts of clusters.
const Device& query_device(int ordinal);

// The part of the current device that `stream` may use. Equal parts are one object, for good.
const Device& share_of(const Device& card, void* stream);

// Makes a device current for a scope. It also gives a fresh thread the context that the driver's
// functions need.
class DeviceGuard {
 public:
  explicit DeviceGuard(int ordinal);
  ~DeviceGuard();
  DeviceGuard(const DeviceGuard&) = delete;
  DeviceGuard& operator=(const DeviceGuard&) = delete;

 private:
  void* previous_context_ = nullptr;
  bool switched_ = false;
};

}  // namespace tk
