// What the host passes to the Hopper kernels.
#pragma once

#include <cuda.h>

#include "kernels/common/device.h"
#include "kernels/gemm/plan/schedule.h"

namespace tk::gemm {

// Tensor maps are over (inner, outer, inner batch, outer batch), with the 128-byte swizzle.
struct OperandLayout {
  bool k_major;
  uint8_t batch_steps[kBatchRank];  // 0 along a broadcast dimension, else 1
};

// Where the pieces of split-K tiles meet. A flag reads `token` once its piece is written.
//
// The token is new for each launch and its reader clears the flag, also for the next replay of a
// CUDA graph. So the scratch memory needs no clearing, which would cost a launch.
struct Partials {
  float4* sums;
  uint64_t* flags;
  uint64_t token;
};

// How many jobs have been drawn: see WorkDealer. The flag says that the count has been reset, and
// works as those of Partials do.
struct JobCounter {
  struct State {
    uint64_t flag;
    int drawn;
  };
  State* state;  // null for fixed rounds
  uint64_t token;
};

struct KernelParams {
  OperandLayout a, b;
  int m, n;
  Divisor inner_batch;
  int prefetch_blocks;
  int clipped_bytes;  // of a stage, which no box covers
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
  bool accumulates;  // TMA adds to `out`, in place of an addend
  bool has_vectors;  // in all that the transposed form's epilogue reads and writes
  int stages;
  int columns;  // of a tile, less its trim
  int cluster_m, cluster_n;
  TileSchedule schedule;
  JobCounter counter;
  Partials partials;
  RowSums row_sums;
  Partials row_sum_partials;
  Condition condition;
  CUtensorMap a_map, b_map, preactivation_map, out_map;

  // Of the tile that starts there.
  TK_HOST_DEVICE int column_end(int first) const {
    return first + columns < n ? first + columns : n;
  }
};

// The warps beside the producer that add up rows (row_sums.cuh), or gather them (expert_gate.cuh).
constexpr int kHelperWarps = 2;

struct SkinnyParams : KernelParams {
  TileOrder order;
  int k_blocks;
  Divisor splits;

  CUtensorMap a_map, b_map;
};

// One of several products that share their input or their output.
struct Part {
  Epilogue epilogue;
  int n;
  // Where it lies among the columns and the K blocks of the whole.
  int first_column;
  int first_block, end_block;
  bool out_is_aligned;
  CUtensorMap a_map, b_map, out_map;
};

// Beside these, only the layouts of a kernel's own operands and epilogue are used.
struct Parts {
  int part_count;
  bool shares_output;
  Part parts[kMaxParts];

  // The part whose output a tile at `column` of the whole belongs to.
  TK_HOST_DEVICE int part_at(int column) const {
    int part = 0;
    while (!shares_output && part + 1 < part_count && column >= parts[part + 1].first_column)
      ++part;
    return part;
  }
};

struct JoinedSkinnyParams : SkinnyParams, Parts {};

// It is instantiated in several files, so that those compile in parallel.
template <DType kDType, Kind kKind, class Form>
void launch_persistent(const Queue& queue, int tile_index, const typename Form::Params& params);

}  // namespace tk::gemm
