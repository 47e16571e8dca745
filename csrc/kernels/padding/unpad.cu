// Each block places a stretch of the tokens. It counts the real ones outside that by itself, which
// takes less time than a second launch.
#include <algorithm>

#include "kernels/common/launch.cuh"
#include "kernels/padding/padding.h"
#include "kernels/sm90/warp.cuh"

namespace tk {
namespace {

using sm90::kAllLanes, sm90::kWarpThreads;

// A warp for each lane.
constexpr int kThreads = kWarpThreads * kWarpThreads;

struct Params : Unpadding {
  Divisor by_length;
  int stretch;  // a multiple of kThreads
};

TK_DEVICE int is_real(const Params& p, int token) {
  return p.mask(p.by_length.quotient(token), p.by_length.remainder(token));
}

struct Counts {
  int earlier, all;
};

// Adds up a count of each warp's: over the earlier warps, and over all.
TK_DEVICE Counts over_warps(int count) {
  __shared__ int counts[kWarpThreads];
  const int warp = threadIdx.x / kWarpThreads, lane = threadIdx.x % kWarpThreads;
  __syncthreads();
  if (lane == 0) counts[warp] = count;
  __syncthreads();
  return {__reduce_add_sync(kAllLanes, lane < warp ? counts[lane] : 0),
          __reduce_add_sync(kAllLanes, counts[lane])};
}

TK_DEVICE int count_real(const Params& p, int first, int end) {
  int own = 0;
#pragma unroll 8
  for (int token = first + threadIdx.x; token < end; token += kThreads) own += is_real(p, token);
  return over_warps(__reduce_add_sync(kAllLanes, own)).all;
}

__global__ void __launch_bounds__(kThreads) unpad_kernel(const __grid_constant__ Params p) {
  const int tokens = p.batch * p.length;
  const int first = blockIdx.x * p.stretch, end = min(first + p.stretch, tokens);
  let_next_kernel_start();
  wait_for_previous_kernel();
  int passed = count_real(p, 0, first);
  const int all = passed + count_real(p, first, tokens);
  for (int start = first; start < end; start += kThreads) {
    const int token = start + threadIdx.x, own = token < end ? is_real(p, token) : 0;
    const unsigned lanes = __ballot_sync(kAllLanes, own),
                   lower = (1u << threadIdx.x % kWarpThreads) - 1;
    const Counts round = over_warps(__popc(lanes));
    const int before = passed + round.earlier + __popc(lanes & lower);
    passed += round.all;
    if (token >= end) break;
    const int sequence = p.by_length.quotient(token), position = p.by_length.remainder(token);
    p.indices(0, own ? before : all + (token - before)) = token;
    p.rows(sequence, position) = own ? before : -1;
    if (position == 0) p.offsets(0, sequence) = before;
  }
  // The offsets at which no token starts.
  for (int i = (p.length > 0 ? p.batch : 0) + threadIdx.x; i <= p.batch; i += kThreads) {
    if (blockIdx.x == 0) p.offsets(0, i) = all;
  }
}

}  // namespace

const char* launch_unpadding(const Queue& queue, const Unpadding& problem) {
  const int tokens = std::max(problem.batch * problem.length, 1);
  const int stretch = round_up(ceil_div(tokens, queue.device.sm_count), kThreads);
  const Params params{problem, Divisor(std::max(problem.length, 1)), stretch};
  launch<unpad_kernel>(queue, {ceil_div(tokens, stretch), kThreads}, params);
  return "unpad_indices";
}

}  // namespace tk
