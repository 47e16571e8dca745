// Copies of operands that TMA or cuBLASLt cannot read where they lie.
#pragma once

#include "kernels/common/device.h"
#include "kernels/gemm/problem.h"

namespace tk::gemm {

// An operand of `rows` x k, read in place or through a copy in scratch memory.
class OperandSource {
 public:
  // In place needs one dimension of stride 1, and rows that start on `alignment` bytes.
  // That dimension is K if `k_major`. Copies are quickest where they keep is_k_major(matrix).
  OperandSource(const Matrix& matrix, int64_t rows, const GemmProblem& problem, int alignment,
                bool k_major);

  bool k_major() const { return k_major_; }
  int64_t inner_extent() const { return inner_extent_; }
  int64_t outer_extent() const { return outer_extent_; }
  size_t scratch_bytes() const { return scratch_bytes_; }

  // Returns an outer x inner matrix with adjacent columns. If that is a copy, this queues it and
  // moves `scratch` past it.
  Matrix prepare(const Queue& queue, char*& scratch) const;

 private:
  bool k_major_;
  int64_t inner_extent_, outer_extent_;
  int64_t batch_[kBatchRank];  // 1 where the operand is broadcast
  Matrix source_, packed_;     // outer x inner
  size_t scratch_bytes_ = 0;
};

}  // namespace tk::gemm
