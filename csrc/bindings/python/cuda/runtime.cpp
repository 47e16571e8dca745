#include "bindings/python/cuda/runtime.h"

#include <dlfcn.h>

#include <algorithm>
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

// Null if the thread has none. Unlike the runtime's functions, this makes no context.
void* current_context() {
  static auto* const get_context = driver_function<int(void**)>("cuCtxGetCurrent");
  void* context = nullptr;
  return get_context(&context) == 0 ? context : nullptr;
}

}  // namespace

void check(cudaError_t status, const char* step) {
  if (status == cudaSuccess) return;
  throw std::runtime_error(std::string("CUDA failed to ") + step + ": " +
                           cudaGetErrorString(status));
}

bool is_exiting() {
  int device = 0;
  return cudaGetDevice(&device) == cudaErrorCudartUnloading;
}

DeviceGuard::DeviceGuard(int device) {
  int current = 0;
  check(cudaGetDevice(&current), "find the current device");
  previous_context_ = current_context();
  has_switched_ = previous_context_ == nullptr || current != device;
  if (has_switched_) check(cudaSetDevice(device), "select the device");
}

DeviceGuard::~DeviceGuard() {
  // Not cudaSetDevice: it would make a context on a GPU that the process may never use.
  static auto* const set_context = driver_function<int(void*)>("cuCtxSetCurrent");
  if (has_switched_) set_context(previous_context_);
}

Event::Event(int device) : device_(device) {
  const DeviceGuard guard(device_);
  check(cudaEventCreateWithFlags(&event_, cudaEventDisableTiming), "create an event");
}

Event::~Event() {
  clean_up(device_, [&] { check(cudaEventDestroy(event_), "destroy an event"); });
}

void Event::record(Stream stream) {
  check(cudaEventRecord(event_, to_cuda(stream)), "record an event");
}

void Event::record_device() {
  static auto* const record_context = driver_function<int(void*, cudaEvent_t)>("cuCtxRecordEvent");
  if (record_context && record_context(current_context(), event_) == 0) return;
  check(cudaDeviceSynchronize(), "wait for the device");
}

void Event::block(Stream stream) const {
  check(cudaStreamWaitEvent(to_cuda(stream), event_, 0), "order two streams");
}

bool Event::has_happened() const {
  const DeviceGuard guard(device_);
  const cudaError_t status = cudaEventQuery(event_);
  if (status == cudaErrorNotReady) return false;
  check(status, "run an earlier op");
  return true;
}

void Event::synchronize() const {
  const DeviceGuard guard(device_);
  check(cudaEventSynchronize(event_), "run an earlier op");
}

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
