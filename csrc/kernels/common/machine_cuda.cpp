// Whether this build's code can run on the machine's GPUs.
#include <dlfcn.h>

#include <algorithm>
#include <optional>

#include "kernels/common/device.h"
#include "kernels/common/driver.cuh"
#include "kernels/common/error.h"

namespace tk {
namespace {

// Newer GPUs compile our PTX, which a driver older than our toolkit cannot read.
constexpr int kNewestCompiledArch = 90;

bool has_code_for(int arch, int driver_version) {
  return arch > kNewestCompiledArch ? driver_version >= CUDART_VERSION
                                    : driver_version / 1000 >= CUDART_VERSION / 1000;
}

std::string old_driver(int driver_version) {
  const auto name = [](int version) { return concat(version / 1000, '.', version % 1000 / 10); };
  return concat("this build uses CUDA ", name(CUDART_VERSION), " but the driver supports CUDA ",
                name(driver_version), "; update the driver, or reinstall with CUDA_HOME set to a ",
                "CUDA ", name(driver_version), " toolkit");
}

struct Machine {
  int gpu_count = 0, newest_arch = 0;
  std::string failure;
};

Machine ask_cuda() {
  Machine machine;
  int driver_version = 0;
  const cudaError_t status = cudaGetDeviceCount(&machine.gpu_count);
  if (cudaDriverGetVersion(&driver_version) != cudaSuccess || driver_version == 0) {
    return {0, 0, "no NVIDIA driver was found; the kernels need an NVIDIA GPU and its driver"};
  }
  if (status == cudaErrorInsufficientDriver) return {0, 0, old_driver(driver_version)};
  if (status != cudaSuccess) {
    return {0, 0,
            concat("CUDA could not start (", cudaGetErrorString(status),
                   "); check nvidia-smi and CUDA_VISIBLE_DEVICES")};
  }
  for (int ordinal = 0; ordinal < machine.gpu_count; ++ordinal) {
    const int arch = real_arch(ordinal);
    if (has_code_for(arch, driver_version)) {
      machine.newest_arch = std::max(machine.newest_arch, arch);
    }
  }
  if (machine.newest_arch == 0) machine.failure = old_driver(driver_version);
  return machine;
}

const Machine& machine() {
  static const Machine asked = ask_cuda();
  return asked;
}

// NVML does not start CUDA. But it ignores CUDA_VISIBLE_DEVICES, so it can answer only where the
// GPUs are all of one kind.
std::optional<int> newest_arch_by_nvml() {
  void* nvml = dlopen("libnvidia-ml.so.1", RTLD_LAZY);
  const auto call = [nvml](const char* name, auto... arguments) {
    const auto function = reinterpret_cast<int (*)(decltype(arguments)...)>(dlsym(nvml, name));
    return function != nullptr && function(arguments...) == 0;
  };
  if (nvml == nullptr || !call("nvmlInit_v2")) return std::nullopt;
  unsigned count = 0;
  int driver_version = 0, arch = 0;
  bool is_known = call("nvmlDeviceGetCount_v2", &count) &&
                  call("nvmlSystemGetCudaDriverVersion_v2", &driver_version);
  for (unsigned index = 0; is_known && index < count; ++index) {
    void* gpu = nullptr;
    int major = 0, minor = 0;
    // It counts the GPUs that this process may not open, too.
    if (!call("nvmlDeviceGetHandleByIndex_v2", index, &gpu)) continue;
    is_known = call("nvmlDeviceGetCudaComputeCapability", gpu, &major, &minor) &&
               (arch == 0 || arch == 10 * major + minor);
    arch = 10 * major + minor;
  }
  call("nvmlShutdown");
  if (!is_known || arch == 0) return std::nullopt;
  return has_code_for(arch, driver_version) ? arch : 0;
}

}  // namespace

int cuda_runtime_version() { return CUDART_VERSION; }

const char* cuda_failure() {
  return machine().failure.empty() ? nullptr : machine().failure.c_str();
}

int gpu_count() { return machine().gpu_count; }

int real_arch(int ordinal) {
  return 10 * device_attribute(cudaDevAttrComputeCapabilityMajor, ordinal) +
         device_attribute(cudaDevAttrComputeCapabilityMinor, ordinal);
}

int newest_arch() {
  static const std::optional<int> by_nvml = newest_arch_by_nvml();
  return by_nvml ? *by_nvml : machine().newest_arch;
}

}  // namespace tk
