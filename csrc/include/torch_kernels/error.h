// How the C++ API reports failures: launchers return a code, and the other functions throw.
#pragma once

#include <cuda_runtime_api.h>

#include <stdexcept>
#include <string>
#include <utility>

namespace torch_kernels {

class Error : public std::runtime_error {
 public:
  Error(cudaError_t code, const std::string& message) : std::runtime_error(message), code_(code) {}
  cudaError_t code() const noexcept { return code_; }

 private:
  cudaError_t code_;
};

namespace detail {

inline std::string& error_text() {
  thread_local std::string text;
  return text;
}

inline cudaError_t fail(cudaError_t code, std::string message) {
  error_text() = std::move(message);
  return code;
}

// Passes on a status of the CUDA runtime, and keeps the message of a failure.
inline cudaError_t record(cudaError_t status, const char* step) {
  if (status == cudaSuccess) return status;
  return fail(status, std::string("CUDA failed to ") + step + ": " + cudaGetErrorString(status));
}

}  // namespace detail

// Why this thread's latest failure happened. Valid until its next one.
inline const char* last_error() { return detail::error_text().c_str(); }

// Turns the status of a launcher into an Error.
inline void throw_if_failed(cudaError_t status) {
  if (status != cudaSuccess) throw Error(status, last_error());
}

namespace detail {

inline void check(cudaError_t status, const char* step) { throw_if_failed(record(status, step)); }

inline void require(bool condition, const char* message) {
  if (!condition) throw_if_failed(fail(cudaErrorInvalidValue, message));
}

}  // namespace detail
}  // namespace torch_kernels
