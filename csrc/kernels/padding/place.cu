// A block takes a sequence. The new tokens' columns depend on all sequences, hence two kernels.
#include <cub/block/block_reduce.cuh>
#include <cub/block/block_scan.cuh>

#include "kernels/common/launch.cuh"
#include "kernels/padding/padding.h"

namespace tk {
namespace {

constexpr int kThreads = 256;

// Of a row of the mask, or a part of it.
struct Tally {
  int real, end;  // how many tokens are real, and the column after the last of those
};

TK_DEVICE Tally over_block(Tally own) {
  using Reduce = cub::BlockReduce<Tally, kThreads>;
  __shared__ Reduce::TempStorage storage;
  __shared__ Tally all;
  __syncthreads();
  own = Reduce(storage).Reduce(own, [](Tally left, Tally right) {
    return Tally{left.real + right.real, max(left.end, right.end)};
  });
  if (threadIdx.x == 0) all = own;
  __syncthreads();
  return all;
}

TK_DEVICE Tally tally(const Placement& p, int first, int end) {
  Tally own{};
#pragma unroll 4
  for (int column = first + threadIdx.x; column < end; column += kThreads) {
    if (p.mask(blockIdx.x, column) != 0) own = {own.real + 1, column + 1};
  }
  return over_block(own);
}

__global__ void __launch_bounds__(kThreads) tally_kernel(const __grid_constant__ Placement p) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  const Tally row = tally(p, 0, p.length);
  if (threadIdx.x == 0) reinterpret_cast<Tally*>(p.scratch)[blockIdx.x] = row;
}

__global__ void __launch_bounds__(kThreads) place_kernel(const __grid_constant__ Placement p) {
  using Scan = cub::BlockScan<int, kThreads>;
  __shared__ Scan::TempStorage storage;
  const Tally* rows = reinterpret_cast<const Tally*>(p.scratch);
  const int sequence = blockIdx.x;
  let_next_kernel_start();
  wait_for_previous_kernel();

  int end = p.length;
  if (p.ends_at_last_token) {
    Tally own{0, p.count};
    for (int i = threadIdx.x; i < p.batch; i += kThreads) own.end = max(own.end, rows[i].end);
    end = over_block(own).end;
  }
  const int start = end - p.count, real = tally(p, start, end).real;
  const int first = rows[sequence].real - real, stored = max(real, 1);
  if (threadIdx.x < 2) p.spans(sequence, threadIdx.x) = first + threadIdx.x * stored;
  for (int tile = 0, passed = 0; tile < p.count; tile += kThreads) {
    const int token = tile + threadIdx.x;
    const int is_real = token < p.count && p.mask(sequence, start + token) != 0;
    int before, in_tile;
    __syncthreads();
    Scan(storage).ExclusiveSum(is_real, before, in_tile);
    before += passed;
    passed += in_tile;
    if (token >= p.count) continue;
    const int place = is_real ? p.count - real + before : token - before;
    p.tokens(sequence, place) = is_real ? p.ids(sequence, token) : 0;
    p.places(sequence, token) = int64_t{sequence} * p.count + place;
    p.positions(sequence, token) = first + max(token - (p.count - stored), 0);
  }
}

}  // namespace

const char* launch_placement(const Queue& queue, const Placement& problem) {
  launch<tally_kernel>(queue, {problem.batch, kThreads}, problem);
  launch<place_kernel>(queue, {problem.batch, kThreads}, problem);
  return "place_tokens";
}

}  // namespace tk
