// A warp copies each row, or each piece of a row as wide as logits are.
#include "kernels/common/launch.cuh"
#include "kernels/padding/padding.h"
#include "kernels/sm90/units.h"

namespace tk {
namespace {

using sm90::kWarpThreads;

constexpr int kWarps = 8, kThreads = kWarps * kWarpThreads;
constexpr int kPieceUnits = 16 * kWarpThreads;

template <class Unit>
__host__ __device__ int64_t pieces_of(const RowGather& p) {
  return ceil_div(p.row_bytes, int64_t{kPieceUnits * sizeof(Unit)});
}

template <class Unit>
__global__ void __launch_bounds__(kThreads) gather_rows_kernel(const RowGather p) {
  const auto pieces = static_cast<unsigned>(pieces_of<Unit>(p));
  const int64_t row = int64_t{blockIdx.x / pieces} * kWarps + threadIdx.x / kWarpThreads;
  const int64_t place = p.index.offset(row / p.length, row % p.length);
  const int64_t units = p.row_bytes / sizeof(Unit);
  let_next_kernel_start();
  wait_for_previous_kernel();
  if (row >= p.batch * p.length) return;

  const int64_t source = p.index_is_int64 ? reinterpret_cast<const int64_t*>(p.index.data)[place]
                                          : reinterpret_cast<const int32_t*>(p.index.data)[place];
  const bool exists = 0 <= source && source < p.x_rows;
  const Unit* __restrict__ from = reinterpret_cast<const Unit*>(p.x) + exists * source * units;
  Unit* __restrict__ to = reinterpret_cast<Unit*>(p.out) + row * units;
  const int64_t first = int64_t{blockIdx.x % pieces} * kPieceUnits,
                end = min(first + kPieceUnits, units);
#pragma unroll 4
  for (int64_t i = first + threadIdx.x % kWarpThreads; i < end; i += kWarpThreads) {
    to[i] = exists ? from[i] : Unit{};
  }
}

template <class Unit>
void launch_with(const Queue& queue, const RowGather& p) {
  const int64_t blocks = ceil_div(p.batch * p.length, kWarps) * pieces_of<Unit>(p);
  launch<gather_rows_kernel<Unit>>(queue, {blocks, kThreads}, p);
}

}  // namespace

const char* launch_row_gather(const Queue& queue, const RowGather& problem) {
  const bool has_vectors = is_vector_aligned(problem.x) && is_vector_aligned(problem.out) &&
                           problem.row_bytes % kVectorBytes == 0;
  (has_vectors ? launch_with<uint4> : launch_with<uint16_t>)(queue, problem);
  return "gather_rows";
}

}  // namespace tk
