#include "bindings/python/cuda/runtime.h"

#include <dlfcn.h>

#include <algorithm>
#include <cstdio>
#include <map>
#include <mutex>
#include <stdexcept>

namespace tk::python {
namespace {

// Freed memory kept for reuse across synchronisations. The rest goes back to the driver, because
// the caller's library has an allocator of its own.
constexpr uint64_t kRetainedBytes = uint64_t{256} << 20;

// A pool of our own, so that the device's default pool keeps its settings.
cudaMemPool_t pool_of(int device) {
  static std::mutex mutex;
  static std::map<int, cudaMemPool_t> pools;
  std::lock_guard lock(mutex);
  if (auto known = pools.find(device); known != pools.end()) return known->second;

  cudaMemPoolProps properties{};
  properties.allocType = cudaMemAllocationTypePinned;
  properties.location.type = cudaMemLocationTypeDevice;
  properties.location.id = device;
  cudaMemPool_t pool = nullptr;
  check(cudaMemPoolCreate(&pool, &properties), "create a memory pool");
  uint64_t threshold = kRetainedBytes;
  check(cudaMemPoolSetAttribute(pool, cudaMemPoolAttrReleaseThreshold, &threshold),
        "configure a memory pool");
  return pools[device] = pool;
}

// For what the runtime does not wrap. Null if the driver, which the runtime loaded, is too old.
template <class Function>
Function* driver_function(const char* name) {
  void* driver = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
  return driver ? reinterpret_cast<Function*>(dlsym(driver, name)) : nullptr;
}

}  // namespace

void check(cudaError_t status, const char* step) {
  if (status == cudaSuccess) return;
  throw std::runtime_error(std::string("CUDA failed to ") + step + ": " +
                           cudaGetErrorString(status));
}

void warn_if_failed(cudaError_t status, const char* step) noexcept {
  // At exit the runtime may go first, and takes its resources with it.
  if (status == cudaSuccess || status == cudaErrorCudartUnloading) return;
  std::fprintf(stderr, "torch_kernels.dlpack: CUDA failed to %s: %s\n", step,
               cudaGetErrorString(status));
}

DeviceGuard::DeviceGuard(int device) : device_(device) {
  check(cudaGetDevice(&previous_), "find the current device");
  check(cudaSetDevice(device), "select the device");  // also gives a new thread its context
}

DeviceGuard::~DeviceGuard() {
  if (previous_ != device_) warn_if_failed(cudaSetDevice(previous_), "restore the device");
}

Event::Event() {
  check(cudaEventCreateWithFlags(&event_, cudaEventDisableTiming), "create an event");
}

Event::~Event() { warn_if_failed(cudaEventDestroy(event_), "destroy an event"); }

void Event::record(Stream stream) {
  check(cudaEventRecord(event_, to_cuda(stream)), "record an event");
}

void Event::record_device() {
  static auto* const get_context = driver_function<int(void**)>("cuCtxGetCurrent");
  static auto* const record_context = driver_function<int(void*, cudaEvent_t)>("cuCtxRecordEvent");
  void* context = nullptr;
  if (record_context && get_context(&context) == 0 && record_context(context, event_) == 0) return;
  check(cudaDeviceSynchronize(), "wait for the device");
}

void Event::block(Stream stream) const {
  check(cudaStreamWaitEvent(to_cuda(stream), event_, 0), "order two streams");
}

bool Event::has_happened() const {
  const cudaError_t status = cudaEventQuery(event_);
  if (status == cudaErrorNotReady) return false;
  check(status, "run an earlier op");
  return true;
}

void Event::synchronize() const { check(cudaEventSynchronize(event_), "run an earlier op"); }

void* allocate_on(Stream stream, int device, size_t bytes) {
  void* data = nullptr;
  // At least a byte: some consumers ask the driver about even an empty tensor's pointer.
  const cudaError_t status =
      cudaMallocFromPoolAsync(&data, std::max<size_t>(bytes, 1), pool_of(device), to_cuda(stream));
  if (status == cudaErrorMemoryAllocation) {
    throw OutOfDeviceMemory("cuda:" + std::to_string(device) + " has no room for " +
                            std::to_string(bytes) + " bytes");
  }
  check(status, "allocate memory");
  return data;
}

bool is_capturing(Stream stream) {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  check(cudaStreamIsCapturing(to_cuda(stream), &status), "inspect the stream");
  return status != cudaStreamCaptureStatusNone;
}

}  // namespace tk::python
