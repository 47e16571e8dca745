// The ring of shared-memory stages between the producer's TMA loads and the consumers' wgmmas.
#pragma once

#include <cutlass/arch/barrier.h>

#include <cute/arch/cluster_sm90.hpp>

#include "kernels/sm90/warp.cuh"

namespace tk::sm90 {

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
  TK_DEVICE void initialise(int reading_warps, int producer_arrivals = 1) const {
    for (int i = 0; i < stages_; ++i) {
      barriers_[i].full.init(producer_arrivals);
      barriers_[i].empty.init(reading_warps * peers_);
    }
    cutlass::arch::fence_barrier_init();
  }

  TK_DEVICE int stage() const { return stage_; }
  TK_DEVICE uint32_t phase() const { return phase_; }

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

  TK_DEVICE void wait_until_empty() const { barriers_[stage_].empty.wait(phase_ ^ 1); }

  // Producer: waits for the stage to be free, and returns the barrier that its loads signal.
  TK_DEVICE uint64_t* acquire(int bytes) const {
    wait_until_empty();
    barriers_[stage_].full.arrive_and_expect_tx(bytes);
    return reinterpret_cast<uint64_t*>(&barriers_[stage_].full);
  }

  // Producer: one more arrival.
  TK_DEVICE void arrive() const { barriers_[stage_].full.arrive(); }

  // Likewise, once this thread's cp.async copies have landed.
  TK_DEVICE void arrive_after_copies() const {
    cutlass::arch::cpasync_barrier_arrive_noinc(
        reinterpret_cast<uint64_t*>(&barriers_[stage_].full));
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

}  // namespace tk::sm90
