// Matrices in blocks of FP8 (kernels/fp8/blocks.h), as tensors of uint8.
#pragma once

#include "kernels/common/error.h"
#include "kernels/common/scalar.h"
#include "kernels/fp8/blocks.h"
#include "ops/core/sequence.h"
#include "ops/core/vectors.h"

namespace tk {

constexpr Parameter in_blocks(const char* name) {
  return required(name, TK_TENSOR).holding(Holds::kBytes);
}

inline int64_t blocks_for(int64_t columns) { return ceil_div(columns, fp8::kBlock); }

// `leading` is the shape up to the rows.
inline TkOutput blocks_output(Shape leading, int64_t blocks, bool is_wanted = true) {
  leading.append(fp8::row_bytes(blocks));
  return is_wanted ? contiguous_output(leading, DType::kUInt8) : absent_output(DType::kUInt8);
}

// Checks the tensor, and returns the number of blocks in a row.
inline int64_t count_blocks(const Tensor& tensor, int rank = 2) {
  const int64_t bytes = tensor.shape.from_end(0), blocks = fp8::blocks_in(bytes);
  if (tensor.dtype != DType::kUInt8 || tensor.rank() != rank || fp8::row_bytes(blocks) != bytes) {
    reject(tensor.name, " has shape ", tensor.shape, " and dtype ", tensor.dtype,
           ", but needs blocks of FP8 in ", rank, " dimensions");
  }
  return blocks;
}

inline fp8::Blocks blocks_of(const Tensor& tensor) {
  if (tensor.shape.is_empty()) return {};
  if (!has_vector_rows(tensor)) reject(tensor.name, " needs contiguous, aligned rows");
  const int64_t bytes = tensor.shape.from_end(0);
  return {reinterpret_cast<uint8_t*>(tensor.data),
          tensor.shape.from_end(1) == 1 ? bytes : tensor.stride_from_end(1),
          tensor.stride_from_end(2), static_cast<int>(fp8::blocks_in(bytes))};
}

inline fp8::TrailedRows trailed(Sequence& sequence, const fp8::Copies& copies) {
  if (!copies.transposed) return {copies};
  const int64_t words = int64_t{copies.transposed.blocks} * fp8::TrailedRows::kCounterStride;
  char* counters = sequence.reserve(words * sizeof(unsigned));
  if constexpr (kWithCuda) {
    sequence.launch(
        [&](const Queue& queue) { store_scalar(queue, counters, DType::kFloat32, 0, words); });
  }
  return {copies, reinterpret_cast<unsigned*>(counters)};
}

}  // namespace tk
