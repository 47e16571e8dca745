// Owners of the CUDA runtime's resources. Nothing here touches Python.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdio>
#include <new>
#include <string>
#include <utility>

#include "bindings/python/stream.h"

namespace tk::python {

inline cudaStream_t to_cuda(Stream stream) { return reinterpret_cast<cudaStream_t>(stream); }

// pybind11 turns a std::bad_alloc into MemoryError.
class OutOfDeviceMemory : public std::bad_alloc {
 public:
  explicit OutOfDeviceMemory(std::string message) : message_(std::move(message)) {}
  const char* what() const noexcept override { return message_.c_str(); }

 private:
  std::string message_;
};

// Throws std::runtime_error.
void check(cudaError_t status, const char* step);

// At exit the runtime may go first, and takes its resources with it.
bool is_exiting();

// Every call of the runtime needs one: on a thread without a context, it would make one on GPU 0.
class DeviceGuard {
 public:
  explicit DeviceGuard(int device);
  DeviceGuard(const DeviceGuard&) = delete;
  DeviceGuard& operator=(const DeviceGuard&) = delete;
  ~DeviceGuard();

 private:
  void* previous_context_;
  bool has_switched_;
};

// For destructors, which cannot throw.
template <class Function>
void clean_up(int device, Function&& function) noexcept {
  if (is_exiting()) return;
  try {
    const DeviceGuard guard(device);
    function();
  } catch (const std::exception& error) {
    std::fprintf(stderr, "torch_kernels.dlpack: %s\n", error.what());
  }
}

// To record it, or to block a stream, its device must be current.
class Event {
 public:
  explicit Event(int device);
  Event(const Event&) = delete;
  Event& operator=(const Event&) = delete;
  ~Event();

  void record(Stream stream);
  // Records the work queued on all of the device's streams. Under a driver older than CUDA 12.5,
  // it waits for that work instead.
  void record_device();
  void block(Stream stream) const;
  bool has_happened() const;
  void synchronize() const;

 private:
  int device_;
  cudaEvent_t event_ = nullptr;
};

// Memory of the current device for use in `stream`'s order; free it with cudaFreeAsync.
// Throws OutOfDeviceMemory.
void* allocate_on(Stream stream, int device, size_t bytes);

bool is_capturing(Stream stream);

}  // namespace tk::python
