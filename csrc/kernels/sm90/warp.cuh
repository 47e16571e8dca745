#pragma once

#include "kernels/common/integer.h"
#include "kernels/sm90/units.h"

namespace tk::sm90 {

constexpr unsigned kAllLanes = 0xffffffff;

// Volatile, so that addresses derived from it are computed where they are used. Hoisted out of the
// tile loop, they would take registers that the accumulators need.
TK_DEVICE int lane_index() {
  int lane;
  asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
  __builtin_assume(lane >= 0 && lane < kWarpThreads);
  return lane;
}

// The shuffle tells the compiler that the value is the same across the warp.
TK_DEVICE int warp_index() { return __shfl_sync(kAllLanes, threadIdx.x / kWarpThreads, 0); }

TK_DEVICE void prefetch_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// A barrier after which the blocks of a cluster may read what each other has written to shared
// memory. Threads that have exited count as arrived.
TK_DEVICE void publish_to_cluster() {
#if CUDART_VERSION >= 12080
  // Fences for shared memory alone are half a microsecond quicker than the barrier's own.
  asm volatile("fence.release.sync_restrict::shared::cta.cluster;" ::: "memory");
  asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory");
#else
  asm volatile("barrier.cluster.arrive.aligned;" ::: "memory");
#endif
  asm volatile("barrier.cluster.wait.aligned;" ::: "memory");
}

}  // namespace tk::sm90
