// Each warp counts a run of the choices, and then deals out the rows that those counts give it.
#include <algorithm>

#include "kernels/common/launch.cuh"
#include "kernels/moe/moe.h"
#include "kernels/sm90/units.h"

namespace tk::moe {
namespace {

using sm90::kWarpThreads;

constexpr int kWarps = 8, kThreads = kWarps * kWarpThreads;
constexpr int kFewestPerWarp = 128;

struct Params : Routing {
  Divisor by_token;
  int per_warp;
};

// With kOnlyCounts it finds what each block holds, which the others must know to place theirs.
template <bool kOnlyCounts>
__global__ void __launch_bounds__(kThreads) route(const __grid_constant__ Params p) {
  __shared__ int by_warp[kWarps][kMaxGroups + 1], totals[kMaxGroups + 1];
  const int warp = threadIdx.x / kWarpThreads, lane = threadIdx.x % kWarpThreads;
  const int bins = p.expert_count + 1, choices = p.tokens * p.per_token;
  const int first = (blockIdx.x * kWarps + warp) * p.per_warp;
  const int end = min(first + p.per_warp, choices);
  const auto bin_of = [&](int choice) {
    const int token = p.by_token.quotient(choice), column = p.by_token.remainder(choice);
    const int64_t given = p.experts.dtype == DType::kInt64
                              ? *p.experts.at<int64_t>({}, token, column)
                              : *p.experts.at<int>({}, token, column);
    return given >= 0 && given < p.expert_count ? static_cast<int>(given) : p.expert_count;
  };
  int* const own = by_warp[warp];
  for (int bin = lane; bin < bins; bin += kWarpThreads) own[bin] = 0;
  __syncwarp();
  let_next_kernel_start();
  wait_for_previous_kernel();
#pragma unroll 4
  for (int choice = first + lane; choice < end; choice += kWarpThreads) {
    atomicAdd(own + bin_of(choice), 1);
  }
  __syncthreads();

  // Each count becomes the number of the expert's choices before the warp's.
  for (int bin = threadIdx.x; bin < bins; bin += kThreads) {
    int before = 0, after = 0;
    if constexpr (!kOnlyCounts) {
#pragma unroll 8
      for (unsigned block = 0; block < gridDim.x; ++block) {
        const int count = block == blockIdx.x ? 0 : p.counts[block * bins + bin];
        (block < blockIdx.x ? before : after) += count;
      }
    }
    for (auto& counts : by_warp) {
      const int count = counts[bin];
      counts[bin] = before;
      before += count;
    }
    (kOnlyCounts ? p.counts[blockIdx.x * bins + bin] : totals[bin]) = before + after;
  }
  if constexpr (kOnlyCounts) return;
  __syncthreads();

  for (int base = 0, earlier = 0; base < bins; base += kWarpThreads) {
    const int bin = base + lane, total = bin < bins ? totals[bin] : 0;
    int bin_end = total;
#pragma unroll
    for (int distance = 1; distance < kWarpThreads; distance *= 2) {
      const int other = __shfl_up_sync(~0u, bin_end, distance);
      if (lane >= distance) bin_end += other;
    }
    bin_end += earlier;
    earlier = __shfl_sync(~0u, bin_end, kWarpThreads - 1);
    if (bin < bins) own[bin] += bin_end - total;
    if (first == 0 && bin < p.expert_count) p.ends[bin] = bin_end;
  }

  for (int base = first; base < end; base += kWarpThreads) {
    const int choice = base + lane, bin = choice < end ? bin_of(choice) : -1;
    __syncwarp();
    const unsigned peers = __match_any_sync(~0u, bin);
    const int row = own[max(bin, 0)] + __popc(peers & ((1u << lane) - 1));
    __syncwarp();
    if (bin < 0) continue;
    if (peers >> lane == 1) own[bin] = row + 1;
    p.places[choice] = row;
    p.sources[row] = p.by_token.quotient(choice);
  }
}

}  // namespace

void launch_routing(const Queue& queue, const Routing& routing) {
  const int choices = routing.tokens * routing.per_token;
  const int per_warp = round_up(
      std::max(ceil_div(choices, Routing::kMaxBlocks * kWarps), kFewestPerWarp), kWarpThreads);
  const Params params{routing, Divisor(routing.per_token), per_warp};
  const Grid grid{std::max(ceil_div(choices, per_warp * kWarps), 1), kThreads};
  if (grid.blocks > 1) launch<route<true>>(queue, grid, params);
  launch<route<false>>(queue, grid, params);
}

}  // namespace tk::moe
