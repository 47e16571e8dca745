// Owners of the CUDA runtime's resources. Nothing here touches Python.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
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

// For destructors, which cannot throw.
void warn_if_failed(cudaError_t status, const char* step) noexcept;

class DeviceGuard {
 public:
  explicit DeviceGuard(int device);
  DeviceGuard(const DeviceGuard&) = delete;
  DeviceGuard& operator=(const DeviceGuard&) = delete;
  ~DeviceGuard();

 private:
  int device_;
  int previous_ = 0;
};

// An event of the device that is current at its construction.
class Event {
 public:
  Event();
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
  cudaEvent_t event_ = nullptr;
};

// Memory of the current device for use in `stream`'s order; free it with cudaFreeAsync.
// Throws OutOfDeviceMemory.
void* allocate_on(Stream stream, int device, size_t bytes);

bool is_capturing(Stream stream);

}  // namespace tk::python
