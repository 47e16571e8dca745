// Adds the queries' gradients to their float32 sums in global memory: in any order, or in that of
// the keys. Waiting for a turn and passing it on would stall the products, so a warp of the
// producer's does that for each warpgroup.
#pragma once

#include "kernels/attention/backward_scores.cuh"

namespace tk::attention {

// A warp's 16 rows of 64 columns. `size` is 0 if they need no gradient.
struct SumsTarget {
  int64_t fragment;
  int size;  // in floats
  int turn;
};

// From a warpgroup to the warp that adds for it. The target is its first warp's.
struct Handover {
  cutlass::arch::ClusterBarrier staged, read;
  SumsTarget target;  // of a negative size after the last

  TK_DEVICE void initialise() {
    staged.init(kWarpsPerWarpgroup);
    read.init(1);
  }
};

TK_DEVICE float* sums_of(const BackwardParams& params, int64_t fragment) {
  return params.query_sums + fragment * kFragmentFloats;
}

// For one thread.
TK_DEVICE void start_bulk_add(float* sums, const uint8_t* staging, int count) {
  asm volatile(
      "cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;" ::"l"(sums),
      "r"(cute::cast_smem_ptr_to_uint(staging)), "r"(count * int{sizeof(float)})
      : "memory");
}

TK_DEVICE cuda::atomic_ref<int, cuda::thread_scope_device> turn_counter(
    const BackwardParams& params, const SumsTarget& target) {
  return cuda::atomic_ref<int, cuda::thread_scope_device>(params.turns[target.fragment]);
}

// For one thread. `staging` is that of the warpgroup's first warp.
TK_DEVICE void add_in_turn(const BackwardParams& params, Handover& handover,
                           const uint8_t* staging) {
#pragma unroll 1
  for (uint32_t phase = 0;; phase ^= 1) {
    handover.staged.wait(phase);
    asm volatile("" ::: "memory");
    const SumsTarget target = handover.target;
    if (target.size < 0) return;
    if (target.size == 0) {
      handover.read.arrive();
      continue;
    }
    while (turn_counter(params, target).load(cuda::memory_order_acquire) != target.turn) {
    }
    asm volatile("fence.proxy.async.global;" ::: "memory");
#pragma unroll
    for (int warp = 0; warp < kWarpsPerWarpgroup; ++warp) {
      start_bulk_add(sums_of(params, target.fragment + warp),
                     staging + warp * kFragmentFloats * sizeof(float), target.size);
    }
    cute::tma_store_arrive();
    cute::tma_store_wait<0>();
    handover.read.arrive();
    asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
    asm volatile("fence.proxy.async.global;" ::: "memory");
    turn_counter(params, target).store(target.turn + 1, cuda::memory_order_release);
  }
}

// A consumer warp's side. Every step hands over, so `parity` is that of the steps before.
class QuerySums {
 public:
  TK_DEVICE QuerySums(const BackwardParams& params, Handover* handovers)
      : params_(params), handovers_(handovers) {}

  TK_DEVICE SumsTarget target(const Job& job, const Step& step, int strip, int panel,
                              int warp) const {
    const int64_t panels = (flat_strip(params_, job, step) + strip) * params_.panels + panel;
    const int columns = min(params_.problem.head_size - panel * kChunkColumns, kChunkColumns);
    const int first_row =
        step.first_row + strip * kStripRows + warp % kWarpsPerWarpgroup * kChunkRows;
    const bool exists = params_.query_sums != nullptr && columns > 0 && first_row < job.queries;
    return {panels * kWarpsPerWarpgroup + warp % kWarpsPerWarpgroup,
            exists ? columns * kChunkRows : 0, step.turn};
  }

  // By TMA, through `staging`.
  template <int kColumns>
  TK_DEVICE void start_adding(Sums<kColumns>& sums, const SumsTarget& target, uint8_t* staging,
                              int warp, int parity) {
    if (target.size == 0 && params_.turns == nullptr) return;
    free_staging(warp, parity);
    for_each_vector(sums,
                    [&](int i, float4 values) { reinterpret_cast<float4*>(staging)[i] = values; });
    cute::tma_store_fence();
    __syncwarp();
    if (params_.turns != nullptr) return hand_over(target, warp);
    if (cute::elect_one_sync())
      start_bulk_add(sums_of(params_, target.fragment), staging, target.size);
    cute::tma_store_arrive();
  }

  TK_DEVICE void free_staging(int warp, int parity) const {
    wait_for_stores<0>();
    if (params_.turns != nullptr) handovers_[warp / kWarpsPerWarpgroup].read.wait(parity ^ 1);
  }

  // After the last job.
  TK_DEVICE void close(int warp, int parity) const {
    free_staging(warp, parity);
    if (params_.turns != nullptr) hand_over({0, -1}, warp);
  }

  // Straight from the registers, where shared memory has no room.
  TK_DEVICE void add(Sums<kChunkColumns>& sums, const SumsTarget& target) const {
    if (target.size == 0) return;
    while (params_.turns != nullptr &&
           !__all_sync(kAllLanes, turn_counter(params_, target).load(cuda::memory_order_acquire) ==
                                      target.turn)) {
    }
    auto* vectors = reinterpret_cast<float4*>(sums_of(params_, target.fragment));
    for_each_vector(sums, [&](int i, float4 values) {
      if (4 * i < target.size) atomicAdd(vectors + i, values);
    });
    __syncwarp();
    if (params_.turns != nullptr && cute::elect_one_sync()) {
      turn_counter(params_, target).store(target.turn + 1, cuda::memory_order_release);
    }
  }

 private:
  template <int kColumns, class Function>
  static TK_DEVICE void for_each_vector(Sums<kColumns>& sums, Function&& function) {
#pragma unroll
    for (int i = 0; i < Sums<kColumns>::kCount; i += 4) {
      function(i / 4 * kWarpThreads + lane_index(),
               float4{sums[i], sums[i + 1], sums[i + 2], sums[i + 3]});
    }
  }

  TK_DEVICE void hand_over(const SumsTarget& target, int warp) const {
    Handover& handover = handovers_[warp / kWarpsPerWarpgroup];
    if (cute::elect_one_sync()) {
      if (warp % kWarpsPerWarpgroup == 0) handover.target = target;
      asm volatile("" ::: "memory");
      handover.staged.arrive();
    }
  }

  const BackwardParams& params_;
  Handover* handovers_;
};

}  // namespace tk::attention
