// The ring of shared-memory stages between the producer's TMA loads and the consumers' wgmmas.
#pragma once

#include <cutlass/arch/barrier.h>

#include <cute/arch/cluster_sm90.hpp>

#include "kernels/common/integer.h"

namespace tk::gemm {

constexpr int kWarpThreads = 32;
constexpr int kWarpsPerWarpgroup = 4;
constexpr unsigned kAllLanes = 0xffffffff;

// The 128-byte swizzle repeats at this period, and its buffers must start on it.
constexpr int kSwizzlePeriodBytes = 1024;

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

struct StageBarriers {
  cutlass::arch::ClusterTransactionBarrier full;
  cutlass::arch::ClusterBarrier empty;
};

// One thread's position in the ring. A stage is refilled once all `peers`, the blocks that
// multicast to each other, have read it.
class Pipeline {
 public:
  TK_DEVICE Pipeline(StageBarriers* barriers, int stages, int peers)
      : barriers_(barriers), stages_(stages), peers_(peers) {}

  // For one thread. The peers must synchronise before the first use.
  TK_DEVICE void initialise(int reading_warps) const {
    for (int i = 0; i < stages_; ++i) {
      barriers_[i].full.init(1);
      barriers_[i].empty.init(reading_warps * peers_);
    }
    cutlass::arch::fence_barrier_init();
  }

  TK_DEVICE int stage() const { return stage_; }

  TK_DEVICE void advance() {
    if (++stage_ == stages_) {
      stage_ = 0;
      phase_ ^= 1;
    }
  }

  TK_DEVICE void skip(unsigned count) {
    const unsigned position = stage_ + count;
    stage_ = position % stages_;
    phase_ ^= (position / stages_) & 1;
  }

  // Producer: waits for the stage to be free, and returns the barrier that its loads signal.
  TK_DEVICE uint64_t* acquire(int bytes) const {
    barriers_[stage_].empty.wait(phase_ ^ 1);
    barriers_[stage_].full.arrive_and_expect_tx(bytes);
    return reinterpret_cast<uint64_t*>(&barriers_[stage_].full);
  }

  // Producer: a block must outlive its peers' last signals to it.
  TK_DEVICE void drain() {
    if (peers_ == 1) return;
    for (int i = 0; i < stages_; ++i) {
      barriers_[stage_].empty.wait(phase_ ^ 1);
      advance();
    }
  }

  TK_DEVICE void wait_until_full() const { barriers_[stage_].full.wait(phase_); }

  // For a whole consumer warp: one lane signals each peer.
  TK_DEVICE void release(int stage) const {
    const int lane = threadIdx.x % kWarpThreads;
    barriers_[stage].empty.arrive(peers_ == 1 ? cute::block_rank_in_cluster() : lane,
                                  lane < peers_);
  }

 private:
  StageBarriers* barriers_;
  int stages_, peers_;
  int stage_ = 0;
  uint32_t phase_ = 0;
};

}  // namespace tk::gemm
