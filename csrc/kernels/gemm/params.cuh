// What the host passes to the Hopper kernels.
#pragma once

#include <cuda.h>

#include "kernels/common/device.h"
#include "kernels/gemm/schedule.h"

namespace tk::gemm {

// A tensor map over (inner, outer, inner batch, outer batch), with the 128-byte swizzle.
struct Operand {
  CUtensorMap map;
  bool k_major;
  int batch_steps[kBatchRank];  // 0 along a broadcast dimension, else 1
  uint64_t hint;
};

struct Destination {
  CUtensorMap map;
  bool has_map;  // false when the rows are not aligned for TMA
  uint64_t hint;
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
  Operand a, b;
  int m, n;
  Divisor inner_batch;
  int prefetch_blocks;
  float alpha, beta;
  uint64_t* trace; int hints; //TRACE
  Epilogue epilogue;

  TK_HOST_DEVICE BatchIndex batch_index(int batch) const {
return {inner_batch.remainder(batch), inner_batch.quotient(batch)};
  }
};

struct PersistentParams : KernelParams {
  Destination out, preactivation;
  bool addend_is_aligned;
  int cluster_m, cluster_n;
  TileSchedule schedule;
  Partials partials;
};

struct SkinnyParams : KernelParams {
  TileOrder order;
int k_blocks;
Divisor splits;
  int stages;
};

// Each is instantiated in a file of its own, so that they compile in parallel.
template <DType kDType, Kind kKind>
void launch_persistent(const Queue& queue, int tile_index, const PersistentParams& params);

void launch_skinny(const Queue& queue, DType dtype, int tile_index,
                   const SkinnyParams& params);

}  // namespace tk::gemm
