#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define TK_HOST_DEVICE __host__ __device__ __forceinline__
#define TK_DEVICE __device__ __forceinline__
#else
#define TK_HOST_DEVICE inline
#endif

namespace tk {

template <class T, class U>
TK_HOST_DEVICE constexpr T ceil_div(T value, U divisor) {
  return (value + divisor - 1) / divisor;
}

template <class T, class U>
TK_HOST_DEVICE constexpr T round_up(T value, U multiple) {
  return ceil_div(value, multiple) * multiple;
}

// The widest access of one thread, and the alignment that TMA asks for.
constexpr int kVectorBytes = 16;

inline bool is_vector_aligned(const void* address) {
  return reinterpret_cast<uintptr_t>(address) % kVectorBytes == 0;
}

}  // namespace tk
