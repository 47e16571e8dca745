// Reading and writing a Matrix as floats.
#pragma once

#include "kernels/common/numeric.cuh"
#include "kernels/norm/problem.h"

namespace tk::norm {

// Calls `function` with the TypeTag of a dtype that the kernels serve, on the host or the GPU.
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

// `index` counts runs of kCount elements.
template <int kCount>
TK_DEVICE void load_packed(const char* data, DType dtype, int64_t index, float (&values)[kCount]) {
  with_type(dtype, [&](auto tag) {
    const auto packed =
        reinterpret_cast<const Packed<typename decltype(tag)::Type, kCount>*>(data)[index];
    packed.unpack(values);
  });
}

template <int kCount>
TK_DEVICE void store_packed(char* data, DType dtype, int64_t index, const float (&values)[kCount]) {
  with_type(dtype, [&](auto tag) {
    using Values = Packed<typename decltype(tag)::Type, kCount>;
    reinterpret_cast<Values*>(data)[index] = Values::from(values);
  });
}

// A Matrix whose rows are evenly spaced and made of aligned vectors.
struct Rows {
  Rows(const Matrix& matrix)
      : data(matrix.data),
        pitch(matrix.axes[1].stride * size_of(matrix.dtype)),
        dtype(matrix.dtype) {}

  TK_DEVICE char* operator[](int64_t row) const { return data + row * pitch; }

  char* data;
  int64_t pitch;  // in bytes
  DType dtype;
};

// Not inlined: it is rarely needed, and a 64-bit division is long.
static __device__ __noinline__ int64_t offset_by_division(const Matrix::Axis* axes, int rank,
                                                          uint64_t index) {
  int64_t offset = 0;
#pragma unroll 1
  for (; rank > 1; --rank, ++axes) {
    const uint64_t outer = index / axes->size;
    offset += (index - outer * axes->size) * axes->stride;
    index = outer;
  }
  return offset + index * axes->stride;
}

TK_DEVICE int64_t offset_of(const Matrix::Axis* axes, int rank, int64_t index) {
  return rank == 1 ? index * axes->stride : offset_by_division(axes, rank, index);
}

TK_DEVICE char* row_address(const Matrix& matrix, int64_t row) {
  return matrix.data +
         offset_of(matrix.axes + matrix.column_rank, matrix.row_rank, row) * size_of(matrix.dtype);
}

TK_DEVICE int64_t column_offset(const Matrix& matrix, int64_t column) {
  return offset_of(matrix.axes, matrix.column_rank, column);
}

}  // namespace tk::norm
