// Reading and writing a Matrix as floats.
#pragma once

#include "kernels/common/packed.cuh"
#include "kernels/norm/problem.h"

namespace tk::norm {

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
