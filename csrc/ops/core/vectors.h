// Operands for kernels that load 16 bytes at a time along the last dimension.
#pragma once

#include "ops/core/sequence.h"

namespace tk {

inline bool has_adjacent_columns(const Tensor& tensor) {
  return tensor.shape.from_end(0) == 1 || tensor.stride_from_end(0) == 1;
}

inline bool has_vector_rows(const Tensor& tensor) {
  int64_t offsets = reinterpret_cast<intptr_t>(tensor.data);
  for (int back = 1; back < tensor.rank(); ++back) {
    offsets |= tensor.stride_from_end(back) * size_of(tensor.dtype);
  }
  return has_adjacent_columns(tensor) && offsets % kVectorBytes == 0;
}

// The tensor itself where that will do, and otherwise a copy.
inline Tensor with_adjacent_columns(Sequence& sequence, const Tensor& tensor) {
  return has_adjacent_columns(tensor) ? tensor : sequence.copy_of(tensor);
}

inline Tensor with_vector_rows(Sequence& sequence, const Tensor& tensor) {
  return has_vector_rows(tensor) ? tensor : sequence.copy_of(tensor);
}

}  // namespace tk
