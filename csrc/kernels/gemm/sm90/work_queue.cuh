// Deals work to clusters as they get to it, from a counter in global memory.
//
// In fixed rounds, a cluster whose SMs another kernel holds would start its whole share when the
// others had finished theirs. And the tiles of groups differ in cost, so clusters that share an
// operand would drift apart and no longer find it in L2. Each cluster starts on its own number.
#pragma once

#include <cuda/atomic>

#include "kernels/gemm/sm90/params.cuh"
#include "kernels/sm90/pipeline.cuh"

namespace tk::gemm {

// In shared memory: a ring, which the dealer of a cluster's first block writes for all its blocks.
struct WorkSlots {
  static constexpr int kCount = 4;

  int indices[kCount];
  StageBarriers barriers[kCount];  // only the first block's are emptied
  cutlass::arch::ClusterBarrier wanted;

  // For one thread. `readers` counts the cluster's producers, consumer warps and busy helper warps.
  TK_DEVICE void initialise(int readers) {
    for (StageBarriers& slot : barriers) {
      slot.full.init(1);
      slot.empty.init(readers);
    }
    wanted.init(1);
    cutlass::arch::fence_barrier_init();
  }

  // For the producer, once a step. Without it the dealer would draw a ring's worth at once.
  TK_DEVICE void ask_for_next() const { wanted.arrive(); }

  static TK_DEVICE int of(int step) { return (step - 1u) % kCount; }
  static TK_DEVICE uint32_t phase(int step) { return (step - 1u) / kCount & 1; }
};

// A producer's or a warp's view of the indices of its cluster's work. -1 follows the last.
class WorkReader {
 public:
  TK_DEVICE explicit WorkReader(int first = -1) : latest_(first) {}

  // `step` may go back by one from the highest so far, or on by two.
  template <bool kIsWarp>
  TK_DEVICE int index(WorkSlots& slots, int step) {
    if (step_ < step) advance<kIsWarp>(slots);
    if (kIsWarp && step_ < step) advance<kIsWarp>(slots);
    const int index = step == step_ ? latest_ : previous_;
    return kIsWarp ? __shfl_sync(kAllLanes, index, 0) : index;
  }

 private:
  template <bool kIsWarp>
  TK_DEVICE void advance(WorkSlots& slots) {
    ++step_;
    previous_ = latest_;
    if (latest_ < 0) return;
    StageBarriers& slot = slots.barriers[WorkSlots::of(step_)];
    slot.full.wait(WorkSlots::phase(step_));
    latest_ = slots.indices[WorkSlots::of(step_)];
    if constexpr (kIsWarp) latest_ = __shfl_sync(kAllLanes, latest_, 0);
    slot.empty.arrive(0, !kIsWarp || threadIdx.x % kWarpThreads == 0);
  }

  int step_ = 0;
  int latest_, previous_ = -1;
};

// For one otherwise idle thread of a cluster's first block, so that no load waits for the counter.
class WorkDealer {
 public:
  TK_DEVICE WorkDealer(const PersistentParams& params, WorkSlots& slots, int job_count)
      : params_(params), slots_(slots), job_count_(job_count) {}

  // Once the previous kernel has ended.
  TK_DEVICE void run() const {
    int index = cute::cluster_id_in_grid().x, step = 0;
    await_counter();
#pragma unroll 1
    while (index >= 0) {
      slots_.wanted.wait(step++ & 1);
      index = params_.schedule.job_goes_on(index) ? index + workers() : next_job();
      publish(step, index);
    }
    // The block must outlive its peers' signals to it. They read the slots in order.
    slots_.barriers[WorkSlots::of(step)].empty.wait(WorkSlots::phase(step));
  }

 private:
  template <class T>
  using Atomic = cuda::atomic_ref<T, cuda::thread_scope_device>;

  TK_DEVICE Atomic<uint64_t> flag() const { return Atomic<uint64_t>(params_.counter.state->flag); }
  TK_DEVICE Atomic<int> drawn() const { return Atomic<int>(params_.counter.state->drawn); }
  TK_DEVICE int workers() const { return params_.schedule.workers; }

  // The first cluster starts first, so the others may wait for it.
  TK_DEVICE void await_counter() const {
    if (cute::cluster_id_in_grid().x == 0) {
      drawn().store(0, cuda::memory_order_relaxed);
      flag().store(params_.counter.token, cuda::memory_order_release);
    } else {
      while (flag().load(cuda::memory_order_acquire) != params_.counter.token) {
      }
    }
  }

  // Each job ends in one draw, so there are `job_count` in all.
  TK_DEVICE int next_job() const {
    const int index = drawn().fetch_add(1, cuda::memory_order_relaxed);
    if (index == job_count_ - 1) flag().store(0, cuda::memory_order_relaxed);
    return index < job_count_ - workers() ? index + workers() : -1;
  }

  TK_DEVICE void publish(int step, int index) const {
    int& stored = slots_.indices[WorkSlots::of(step)];
    StageBarriers& slot = slots_.barriers[WorkSlots::of(step)];
    slot.empty.wait(WorkSlots::phase(step) ^ 1);
    stored = index;
    slot.full.arrive();
#pragma unroll 1
    for (int rank = 1; rank < params_.cluster_m * params_.cluster_n; ++rank) {
      slot.full.arrive_and_expect_tx(sizeof(index), rank, true);
      cute::store_shared_remote(index, cute::cast_smem_ptr_to_uint(&stored),
                                cute::cast_smem_ptr_to_uint(&slot.full), rank);
    }
  }

  const PersistentParams& params_;
  WorkSlots& slots_;
  int job_count_;
};

}  // namespace tk::gemm
