// Finds the rows that count, and moves them to the slots that the products compute, and back.
#include <cub/block/block_scan.cuh>

#include "kernels/common/launch.cuh"
#include "kernels/loss/per_row.cuh"

namespace tk {
namespace {

constexpr int kListThreads = 1024, kRowThreads = 128, kLoads = 4;

// One block.
__global__ void __launch_bounds__(kListThreads)
    assign_slots(const __grid_constant__ SlotAssignment params) {
  using Scan = cub::BlockScan<int, kListThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ Scan::TempStorage storage;
  const auto scan = [&](int value, int& total) {
    Scan(storage).ExclusiveSum(value, value, total);
    __syncthreads();
    return value;
  };
  const Chunks& chunks = params.chunks;
  int* const sources = params.slots.sources;
  let_next_kernel_start();
  wait_for_previous_kernel();

  int own = 0, counted;
  for (int64_t start = threadIdx.x; start < chunks.rows; start += kLoads * kListThreads) {
    const auto row = [&](int i) { return start + i * kListThreads; };
    int64_t targets[kLoads];
#pragma unroll
    for (int i = 0; i < kLoads; ++i)
      targets[i] = read<int64_t>(params.target, min(row(i), chunks.rows - 1));
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      if (row(i) >= chunks.rows) break;
      const bool counts = targets[i] != params.ignore_index;
      sources[row(i)] = counts ? row(i) : kEmptySlot;
      if (!counts) params.losses[row(i)] = {0, false};
      own += counts;
    }
  }
  scan(own, counted);
  const Chunks::Used used = chunks.used_by(params.skips ? counted : chunks.rows);
  for (int chunk = threadIdx.x; chunk < chunks.count(); chunk += kListThreads) {
    params.slots.used[chunk] = chunks.used_in(chunk, used);
  }

  if (used.first_end == chunks.step && used.end == chunks.rows) return;

  // Only the rows that lie outside the used slots move, each to the next one that is empty. Here a
  // thread takes a run of rows.
  const int64_t run = ceil_div(chunks.rows, kListThreads);
  const int first = min(threadIdx.x * run, chunks.rows), end = min(first + run, chunks.rows);
  const auto is_used = [&](int row) {
    return row < used.first_end || (row >= chunks.step && row < used.end);
  };
  const auto moves = [&](int row) { return !is_used(row) && sources[row] != kEmptySlot; };
  const auto is_free = [&](int row) { return is_used(row) && sources[row] == kEmptySlot; };
  int own_moves = 0, own_free = 0, all_moves, all_free;
  for (int row = first; row < end; ++row) {
    own_moves += moves(row);
    own_free += is_free(row);
  }
  int next = scan(own_moves, all_moves);
  for (int row = first; row < end; ++row) {
    if (moves(row)) params.moving[next++] = row;
  }
  next = scan(own_free, all_free);
  for (int row = first; row < end && next < all_moves; ++row) {
    if (is_free(row)) sources[row] = params.moving[next++];
  }
}

// Calls function(index of a T), for a block that takes a row of `bytes`.
template <class T, class Function>
TK_DEVICE void for_each_in_row(int64_t bytes, Function&& function) {
#pragma unroll 4
  for (int64_t i = threadIdx.x; i < bytes / sizeof(T); i += kRowThreads) function(i);
}

template <class T>
TK_DEVICE T* row_of(const Matrix& matrix, int64_t row) {
  char* const bytes = static_cast<char*>(matrix.data);
  return reinterpret_cast<T*>(bytes + row * matrix.row_stride * size_of(matrix.dtype));
}

// T is a vector if the rows are aligned, and else has the size of an element.
template <class T>
__global__ void __launch_bounds__(kRowThreads) gather_rows(const __grid_constant__ Gather params) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  if (blockIdx.x >= *params.slots.used) return;
  const int source = params.slots.sources[blockIdx.x];
  const T* __restrict__ from = row_of<T>(params.x, source);
  T* __restrict__ to = row_of<T>(params.out, blockIdx.x);
  for_each_in_row<T>(params.columns * size_of(params.x.dtype), [&](int64_t i) {
    to[i] = source == kEmptySlot ? T{} : from[i * params.x.column_stride];
  });
}

struct Return {
  const int* sources;
  Matrix rows;
  int64_t columns;
};

template <class T>
__global__ void __launch_bounds__(kRowThreads) return_rows(const __grid_constant__ Return params) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  const int source = params.sources[blockIdx.x];
  if (source == blockIdx.x) return;
  T* __restrict__ from = row_of<T>(params.rows, blockIdx.x);
  T* __restrict__ to = row_of<T>(params.rows, source);
  for_each_in_row<T>(params.columns * sizeof(float), [&](int64_t i) {
    if (source != kEmptySlot) to[i] = from[i];
    from[i] = {};
  });
}

}  // namespace

void launch_slot_assignment(const Queue& queue, const SlotAssignment& assignment) {
  launch<assign_slots>(queue, {1, kListThreads}, assignment);
}

void launch_gather(const Queue& queue, const Gather& gather, int64_t rows) {
  const Grid grid{rows, kRowThreads};
  if (has_whole_vectors(gather.x, gather.columns)) {
    launch<gather_rows<uint4>>(queue, grid, gather);
  } else if (is_half(gather.x.dtype)) {
    launch<gather_rows<uint16_t>>(queue, grid, gather);
  } else {
    launch<gather_rows<uint32_t>>(queue, grid, gather);
  }
}

void launch_return(const Queue& queue, const int* sources, const Matrix& gradient, int64_t rows,
                   int64_t columns) {
  const Return params{sources, gradient, columns};
  if (has_whole_vectors(gradient, columns)) {
    launch<return_rows<uint4>>(queue, {rows, kRowThreads}, params);
  } else {
    launch<return_rows<float>>(queue, {rows, kRowThreads}, params);
  }
}

}  // namespace tk
