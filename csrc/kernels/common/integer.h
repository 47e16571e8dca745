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

// Divides numbers below 2^31 with a multiplication. A GPU's integer division takes over a hundred
// cycles, and a kernel needs several before its first load.
class Divisor {
 public:
  Divisor() = default;
  explicit Divisor(int value) : value_(value), shift_(31) {
    while (int64_t{1} << (shift_ - 31) < value) ++shift_;
    multiplier_ = static_cast<uint32_t>(ceil_div(uint64_t{1} << shift_, value));
  }

  TK_HOST_DEVICE int value() const { return value_; }
  TK_HOST_DEVICE int quotient(int number) const {
    return static_cast<int>(uint64_t{multiplier_} * static_cast<uint32_t>(number) >> shift_);
  }
  TK_HOST_DEVICE int remainder(int number) const { return number - quotient(number) * value_; }

 private:
  int value_ = 1;
  int shift_ = 0;
  uint32_t multiplier_ = 1;
};

// The widest access of one thread, and the alignment that TMA asks for.
constexpr int kVectorBytes = 16;
constexpr int kCacheLineBytes = 128;

TK_HOST_DEVICE bool is_vector_aligned(const void* address) {
  return reinterpret_cast<uintptr_t>(address) % kVectorBytes == 0;
}

}  // namespace tk
