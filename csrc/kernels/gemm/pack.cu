#include <algorithm>
#include <utility>

#include "kernels/common/launch.cuh"
#include "kernels/common/numeric.cuh"
#include "kernels/gemm/gemm.h"
#include "kernels/gemm/pack.h"

namespace tk::gemm {
namespace {

constexpr int kThreads = 256;

struct Params {
  Matrix source;
  void* packed;
  uint32_t columns, rows, inner_batch;
  uint32_t vectors_per_row;
  uint64_t vectors;
};

// A thread gathers and writes one vector of the packed matrix.
template <class Bits>
__global__ void __launch_bounds__(kThreads) pack_operand(const __grid_constant__ Params params) {
  constexpr int kWidth = kVectorBytes / sizeof(Bits);
  let_next_kernel_start();
  const uint64_t index = uint64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (index >= params.vectors) return;
  const uint64_t line = index / params.vectors_per_row, matrix = line / params.rows;
  const uint32_t column = (index - line * params.vectors_per_row) * kWidth;
  const uint32_t batch = matrix;
  const Bits* source = params.source.at<Bits>(
      {static_cast<int>(batch % params.inner_batch), static_cast<int>(batch / params.inner_batch)},
      line - matrix * params.rows, column);
  wait_for_previous_kernel();
  Vector<Bits, kWidth> vector = {};
  if (params.source.column_stride == 1 && column + kWidth <= params.columns &&
      is_vector_aligned(source)) {
    vector = *reinterpret_cast<const Vector<Bits, kWidth>*>(source);
  } else {
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      if (column + i < params.columns) vector.values[i] = source[i * params.source.column_stride];
    }
  }
  static_cast<Vector<Bits, kWidth>*>(params.packed)[index] = vector;
}

}  // namespace

OperandSource::OperandSource(const Matrix& matrix, int64_t rows, const GemmProblem& problem,
                             int alignment, bool k_major)
    : k_major_(k_major), source_(matrix) {
  const int element_bytes = size_of(matrix.dtype);
  inner_extent_ = k_major_ ? problem.k : rows;
  outer_extent_ = k_major_ ? rows : problem.k;
  if (!k_major_) std::swap(source_.row_stride, source_.column_stride);
  if (outer_extent_ == 1) source_.row_stride = round_up(inner_extent_, kVectorBytes);

  const auto is_aligned = [&](int64_t stride) { return stride * element_bytes % alignment == 0; };
  bool in_place = (source_.column_stride == 1 || inner_extent_ == 1) &&
                  source_.row_stride >= inner_extent_ && is_aligned(source_.row_stride) &&
                  reinterpret_cast<uintptr_t>(matrix.data) % alignment == 0;
  for (int dim = 0; dim < kBatchRank; ++dim) {
    batch_[dim] = matrix.batch_strides[dim] == 0 ? 1 : problem.batch[dim];
    in_place &= is_aligned(matrix.batch_strides[dim]);
  }
  if (in_place || problem.k == 0) return;

  // Long rows start on cache lines, so that each row of a TMA box is one line.
  const int64_t row_bytes = inner_extent_ * element_bytes;
  packed_.dtype = matrix.dtype;
  packed_.column_stride = 1;
  packed_.row_stride =
      round_up(row_bytes, row_bytes > kCacheLineBytes ? kCacheLineBytes : kVectorBytes) /
      element_bytes;
  int64_t elements = packed_.row_stride * outer_extent_;
  for (int dim = 0; dim < kBatchRank; ++dim) {
    packed_.batch_strides[dim] = batch_[dim] == 1 ? 0 : elements;
    elements *= batch_[dim];
  }
  scratch_bytes_ = round_up(static_cast<size_t>(elements) * element_bytes, kScratchAlignment);
}

Matrix OperandSource::prepare(const Queue& queue, char*& scratch) const {
  if (scratch_bytes_ == 0) return source_;
  Matrix packed = packed_;
  packed.data = std::exchange(scratch, scratch + scratch_bytes_);
  const uint32_t vectors_per_row = packed.row_stride * size_of(packed.dtype) / kVectorBytes;
  const Params params{
      source_,
      packed.data,
      static_cast<uint32_t>(inner_extent_),
      static_cast<uint32_t>(outer_extent_),
      static_cast<uint32_t>(batch_[0]),
      vectors_per_row,
      static_cast<uint64_t>(vectors_per_row * outer_extent_ * batch_[0] * batch_[1])};
  const Grid grid{static_cast<int64_t>(ceil_div(params.vectors, kThreads)), kThreads};
  if (packed.dtype == DType::kFloat8) {
    launch<pack_operand<uint8_t>>(queue, grid, params);
  } else if (is_half(packed.dtype)) {
    launch<pack_operand<uint16_t>>(queue, grid, params);
  } else if (packed.dtype == DType::kFloat32) {
    launch<pack_operand<uint32_t>>(queue, grid, params);
  } else {
    launch<pack_operand<uint64_t>>(queue, grid, params);
  }
  return packed;
}

}  // namespace tk::gemm
