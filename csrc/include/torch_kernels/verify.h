// Compares the result of a product with a reference.
#pragma once

#include <cuda_fp16.h>
#include <cuda_runtime_api.h>
#include <torch_kernels/error.h>

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <sstream>
#include <vector>

namespace torch_kernels {
namespace detail {

// Whether queued GPU work could be writing there: device, managed or pinned memory.
inline bool is_known_to_cuda(const void* pointer) {
  int devices = 0;
  if (cudaGetDeviceCount(&devices) != cudaSuccess) return false;
  cudaPointerAttributes attributes{};
  check(cudaPointerGetAttributes(&attributes, pointer), "locate a matrix");
  return attributes.type != cudaMemoryTypeUnregistered;
}

inline std::vector<__half> copy_to_host(const __half* values, size_t count) {
  if (!is_known_to_cuda(values)) return std::vector<__half>(values, values + count);
  // The copy alone would not wait for non-blocking streams.
  check(cudaDeviceSynchronize(), "finish the queued work");
  std::vector<__half> copy(count);
  check(cudaMemcpy(copy.data(), values, count * sizeof(__half), cudaMemcpyDefault),
        "copy a matrix to the host");
  return copy;
}

inline float mean_finite_magnitude(const std::vector<__half>& values) {
  double sum = 0, count = 0;
  for (const __half& value : values) {
    const float magnitude = std::fabs(__half2float(value));
    if (!std::isfinite(magnitude)) continue;
    sum += static_cast<double>(magnitude);
    count += 1;
  }
  return count > 0 ? static_cast<float>(sum / count) : 0.0f;
}

}  // namespace detail

// Whether every element of the M x N matrix C has
//
//   |C - C_ref| <= rtol * max(|C_ref|, mean |C_ref|, 2^-14).
//
// The default allows one unit in fp16's last place. The mean is there because a sum that cancels
// to nearly 0 keeps the rounding error of its terms. A NaN matches nothing, and an infinity only
// itself. After `false`, last_error() names the first wrong element.
//
// Either matrix may be on the host or on the current device, whose queued work this then waits for.
// Throws an Error if it cannot compare them.
inline bool verify_gemm(const __half* C, const __half* C_ref, int M, int N, float rtol = 1e-3f) {
  detail::require(M >= 0 && N >= 0, "verify_gemm: M and N cannot be negative");
  detail::require(std::isfinite(rtol) && rtol >= 0,
                  "verify_gemm: rtol needs to be finite and at least 0");
  const size_t columns = static_cast<size_t>(N), count = static_cast<size_t>(M) * columns;
  if (count == 0) return true;
  detail::require(C != nullptr && C_ref != nullptr, "verify_gemm: C or C_ref is null");

  const std::vector<__half> result = detail::copy_to_host(C, count);
  const std::vector<__half> reference = detail::copy_to_host(C_ref, count);
  constexpr float kSmallestNormal = 0x1p-14f;  // below it, fp16's steps get no finer
  const float least_scale = std::max(detail::mean_finite_magnitude(reference), kSmallestNormal);
  for (size_t i = 0; i < count; ++i) {
    const float got = __half2float(result[i]), wanted = __half2float(reference[i]);
    const float allowed =
        std::isfinite(wanted) ? rtol * std::max(std::fabs(wanted), least_scale) : 0;
    if (got == wanted || std::fabs(got - wanted) <= allowed) continue;
    std::ostringstream text;
    text << "verify_gemm: C[" << i / columns << "][" << i % columns << "] is " << got
         << ", but needs to be within " << allowed << " of " << wanted;
    detail::error_text() = text.str();
    return false;
  }
  return true;
}

}  // namespace torch_kernels
