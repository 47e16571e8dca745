// What the host passes to the Hopper kernels.
#pragma once

#include <cuda.h>

#include "kernels/common/device.h"
#include "kernels/gemm/schedule.h"

namespace tk::gemm {

// Tensor maps are over (inner, outer, inner batch, outer batch), with the 128-byte swizzle.
struct OperandLayout {
  bool k_major;
  uint8_t batch_steps[kBatchRank];  // 0 along a broadcast dimension, else 1
};

// Where the pieces of cut tiles meet. A flag reads `token` once its piece is written.
//
// The token is new for each launch and its reader clears the flag, also for the next replay of a
// CUDA graph. So the scratch memory needs no clearing, which would cost a launch.
struct Partials {
  float4* sums;
  uint64_t* flags;
  uint64_t token;
};

struct KernelParams {
  OperandLayout a, b;
  int m, n;
  Divisor inner_batch;
  int prefetch_blocks;
  float alpha, beta;

  Epilogue epilogue;

  TK_HOST_DEVICE BatchIndex batch_index(int batch) const {
    return {inner_batch.remainder(batch), inner_batch.quotient(batch)};
  }
};

// The maps come last, so that what threads read shares few lines of the constant cache.
struct PersistentParams : KernelParams {
  // Whether rows are aligned for vector copies, and for the outputs, whether they have a map.
  bool addend_is_aligned, preactivation_is_aligned, out_is_aligned;
  int cluster_m, cluster_n;
  TileSchedule schedule;
  Partials partials;
  CUtensorMap a_map, b_map, preactivation_map, out_map;
};

struct SkinnyParams : KernelParams {
  TileOrder order;
  int k_blocks;
  Divisor splits;

  CUtensorMap a_map, b_map;
};

// Each is instantiated in a file of its own, so that they compile in parallel.
template <DType kDType, Kind kKind>
void launch_persistent(const Queue& queue, int tile_index, const PersistentParams& params);

void launch_skinny(const Queue& queue, DType dtype, int tile_index, const SkinnyParams& params);

}  // namespace tk::gemm
