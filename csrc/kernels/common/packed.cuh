// Vectors of the types that the memory-bound kernels serve, as they lie in registers.
#pragma once

#include "kernels/common/numeric.cuh"

namespace tk {

// Calls `function` with the TypeTag of a half type or float32, on the host or the GPU.
#pragma nv_exec_check_disable
template <class Function>
TK_HOST_DEVICE void with_type(DType dtype, Function&& function) {
  if (dtype == DType::kBFloat16) {
    function(TypeTag<__nv_bfloat16>{});
  } else if (dtype == DType::kFloat16) {
    function(TypeTag<__half>{});
  } else {
    function(TypeTag<float>{});
  }
}

template <class T>
constexpr int kPerVector = kVectorBytes / sizeof(T);

// kCount values of type T, held as words: splitting them as they are loaded would wait for each.
template <class T, int kCount = kPerVector<T>>
struct alignas(sizeof(T) * kCount < kVectorBytes ? sizeof(T) * kCount : kVectorBytes) Packed {
  uint32_t words[sizeof(T) * kCount / 4];

  static TK_DEVICE Packed from(const float (&values)[kCount]) {
    Packed packed;
#pragma unroll
    for (int i = 0; i < kCount; i += 4 / sizeof(T)) {
      if constexpr (sizeof(T) == 2) {
        packed.words[i / 2] = pack_pair<T>(values[i], values[i + 1]);
      } else {
        packed.words[i] = __float_as_uint(values[i]);
      }
    }
    return packed;
  }

  TK_DEVICE float operator[](int i) const {
    if constexpr (sizeof(T) == 2) {
      const float2 pair = unpack_pair<T>(words[i / 2]);
      return i % 2 == 0 ? pair.x : pair.y;
    } else {
      return __uint_as_float(words[i]);
    }
  }

  TK_DEVICE void unpack(float (&values)[kCount]) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] = (*this)[i];
  }
};

// The access of a kernel that cannot use vectors.
template <class T>
struct Packed<T, 1> {
  T value;

  static TK_DEVICE Packed from(const float (&values)[1]) { return {static_cast<T>(values[0])}; }
  TK_DEVICE float operator[](int) const { return static_cast<float>(value); }
};

// Calls `function` with the TypeTag of `dtype` and `width` as a constant: kPerVector, or 1.
template <class Function>
void with_access(DType dtype, int width, Function&& function) {
  with_type(dtype, [&](auto tag) {
    if (width == 1) {
      function(tag, std::integral_constant<int, 1>{});
    } else {
      function(tag, std::integral_constant<int, kPerVector<typename decltype(tag)::Type>>{});
    }
  });
}

// For data that is not needed again: its lines are the first to leave L2.
template <class T, int kCount>
TK_DEVICE Packed<T, kCount> load_last_time(const Packed<T, kCount>* address) {
  if constexpr (kCount == 1) {
    return *address;
  } else {
    const uint4 words = __ldcs(reinterpret_cast<const uint4*>(address));
    return {{words.x, words.y, words.z, words.w}};
  }
}

}  // namespace tk
