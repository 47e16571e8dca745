// Deals tiles to clusters as they get to them, from a counter in global memory.
//
// The tiles of groups differ in cost. In fixed rounds the clusters would drift apart, and those
// that share an operand would no longer find it in L2. Each cluster's first tile is its own number.
#pragma once

#include <cuda/atomic>

#include "kernels/gemm/params.cuh"
#include "kernels/gemm/pipeline.cuh"

namespace tk::gemm {

// In shared memory: a ring, which the producer of a cluster's first block writes for all its
// blocks.
struct TileSlots {
  static constexpr int kCount = 4;

  int tiles[kCount];
  StageBarriers barriers[kCount];  // only the first block's are emptied

  // For one thread. `readers` counts the cluster's producers and consumer warps.
  TK_DEVICE void initialise(int readers) {
    for (StageBarriers& slot : barriers) {
      slot.full.init(1);
      slot.empty.init(readers);
    }
  }

  static TK_DEVICE int of(int step) { return (step - 1u) % kCount; }
  static TK_DEVICE uint32_t phase(int step) { return (step - 1u) / kCount & 1; }
};

// A producer's or a consumer warp's view of its cluster's tiles. -1 follows the last.
class TileReader {
 public:
  TK_DEVICE explicit TileReader(int first = -1) : latest_(first) {}

  // `step` may go back by one from the highest so far, or on by two.
  template <bool kIsWarp>
  TK_DEVICE int tile(TileSlots& slots, int step) {
    if (step_ < step) advance<kIsWarp>(slots);
    if (kIsWarp && step_ < step) advance<kIsWarp>(slots);
    const int tile = step == step_ ? latest_ : previous_;
    return kIsWarp ? __shfl_sync(kAllLanes, tile, 0) : tile;
  }

 private:
  template <bool kIsWarp>
  TK_DEVICE void advance(TileSlots& slots) {
    ++step_;
    previous_ = latest_;
    if (latest_ < 0) return;
    StageBarriers& slot = slots.barriers[TileSlots::of(step_)];
    slot.full.wait(TileSlots::phase(step_));
    latest_ = slots.tiles[TileSlots::of(step_)];
    if constexpr (kIsWarp) latest_ = __shfl_sync(kAllLanes, latest_, 0);
    slot.empty.arrive(0, !kIsWarp || threadIdx.x % kWarpThreads == 0);
  }

  int step_ = 0;
  int latest_, previous_ = -1;
};

// For the producer of a cluster's first block, once the previous kernel has ended.
class TileDealer {
 public:
  TK_DEVICE TileDealer(const GroupedParams& params, TileSlots& slots, int tile_count)
      : params_(params), slots_(slots), tile_count_(tile_count) {}

  // The first cluster starts first, so the others may wait for it.
  TK_DEVICE void start() const {
    if (cute::cluster_id_in_grid().x > 0) return;
    drawn().store(0, cuda::memory_order_relaxed);
    flag().store(params_.counter.token, cuda::memory_order_release);
  }

  // Once for each tile that the cluster takes, which makes `tile_count` draws in all.
  TK_DEVICE void deal(int step) const {
    while (step == 1 && flag().load(cuda::memory_order_acquire) != params_.counter.token) {
    }
    const int number = drawn().fetch_add(1, cuda::memory_order_relaxed);
    if (number == tile_count_ - 1) flag().store(0, cuda::memory_order_relaxed);
    const int workers = params_.schedule.workers;
    const int tile = number < tile_count_ - workers ? number + workers : -1;

    int& stored = slots_.tiles[TileSlots::of(step)];
    StageBarriers& slot = slots_.barriers[TileSlots::of(step)];
    slot.empty.wait(TileSlots::phase(step) ^ 1);
    stored = tile;
    slot.full.arrive();
#pragma unroll 1
    for (int rank = 1; rank < params_.cluster_m * params_.cluster_n; ++rank) {
      slot.full.arrive_and_expect_tx(sizeof(tile), rank, true);
      cute::store_shared_remote(tile, cute::cast_smem_ptr_to_uint(&stored),
                                cute::cast_smem_ptr_to_uint(&slot.full), rank);
    }
  }

  // The block must outlive its peers' signals to it. They read the slots in order.
  TK_DEVICE void drain(int last_step) const {
    slots_.barriers[TileSlots::of(last_step)].empty.wait(TileSlots::phase(last_step));
  }

 private:
  template <class T>
  using Atomic = cuda::atomic_ref<T, cuda::thread_scope_device>;

  TK_DEVICE Atomic<uint64_t> flag() const { return Atomic<uint64_t>(params_.counter.state->flag); }
  TK_DEVICE Atomic<int> drawn() const { return Atomic<int>(params_.counter.state->drawn); }

  const GroupedParams& params_;
  TileSlots& slots_;
  int tile_count_;
};

}  // namespace tk::gemm
