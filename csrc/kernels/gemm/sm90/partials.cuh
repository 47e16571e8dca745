// Hands one warp's accumulators to the warp that finishes a split-K tile. They travel in register
// order, so every access is coalesced and no layout is involved.
#pragma once

#include <cuda/atomic>

#include "kernels/gemm/sm90/mainloop.cuh"

namespace tk::gemm {

template <class Sums>
class WarpPartials {
 public:
  // A slot holds the sums of `warps` warps, of which the caller is number `warp`.
  TK_DEVICE WarpPartials(const Partials& partials, int warp, int warps)
      : partials_(partials), warp_(warp), warps_(warps) {}

  TK_DEVICE void contribute(Sums& sums, int slot) const {
    for_each_vector(sums, slot, [](float4* stored, float* values) {
      __stcg(stored, make_float4(values[0], values[1], values[2], values[3]));
    });
    __syncwarp();
    if (cute::elect_one_sync()) flag(slot).store(partials_.token, cuda::memory_order_release);
  }

  TK_DEVICE void collect(Sums& sums, int first_slot, int slot_count) const {
#pragma unroll 1
    for (int slot = first_slot; slot < first_slot + slot_count; ++slot) {
      // The whole warp polls: a loop in one lane would cost the main loop its uniform registers.
      while (
          !__all_sync(kAllLanes, flag(slot).load(cuda::memory_order_acquire) == partials_.token)) {
      }
      flag(slot).store(0, cuda::memory_order_relaxed);
      for_each_vector(sums, slot, [](float4* stored, float* values) {
        const float4 partial = __ldcg(stored);
        values[0] += partial.x;
        values[1] += partial.y;
        values[2] += partial.z;
        values[3] += partial.w;
      });
    }
  }

 private:
  static constexpr int kVectorsPerBlock = Sums::kValuesPerBlock / 4;
  static constexpr int kVectors = Sums::kBlocks * kVectorsPerBlock;

  TK_DEVICE cuda::atomic_ref<uint64_t, cuda::thread_scope_device> flag(int slot) const {
    return cuda::atomic_ref<uint64_t, cuda::thread_scope_device>(
        partials_.flags[slot * warps_ + warp_]);
  }

  template <class Function>
  TK_DEVICE void for_each_vector(Sums& sums, int slot, Function&& function) const {
    float4* stored =
        partials_.sums + (slot * warps_ + warp_) * (kVectors * kWarpThreads) + lane_index();
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      function(stored + i * kWarpThreads,
               &sums.values[i / kVectorsPerBlock][i % kVectorsPerBlock * 4]);
    }
  }

  const Partials& partials_;
  int warp_, warps_;
};

}  // namespace tk::gemm
