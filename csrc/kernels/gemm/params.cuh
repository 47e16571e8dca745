// What the host passes to the Hopper kernels.
#pragma once

#include <cuda.h>

#include <tuple>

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
  int cluster_m, cluster_n;
  TileSchedule schedule;
  JobCounter counter;
  Partials partials;
  RowSums row_sums;
  Partials row_sum_partials;
  CUtensorMap a_map, b_map, preactivation_map, out_map;
};

// The warps of a block that add up rows: see row_sums.cuh.
constexpr int kSummingWarps = 2;

struct GateParams : PersistentParams {
  CUtensorMap up_map;
};

struct GradientParams : PersistentParams {
  Matrix hidden;
  bool hidden_is_aligned;
  CUtensorMap hidden_map;
};

struct GroupedParams : PersistentParams {
  Groups groups;
  int rows;  // that the groups divide
  int band;
};

struct ScaledParams : PersistentParams {
  Matrix row_scales, column_scales;
};

// `a_map` is in im2col mode, and `b_map` has a plane per tap.
struct ConvolutionParams : PersistentParams {
  struct Axis {
    Divisor positions;
    int step, padding, dilation;
  };
  Axis height, width;
  Divisor blocks_per_tap, taps_per_row;
  bool adds_first;
};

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

// Of the base's operands and epilogue, only the layouts are used.
template <class Base>
struct Joined : Base {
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
static_assert(sizeof(Joined<PersistentParams>) <= 4096, "the limit on a kernel's parameters");

// Of one type per Form, in their order, that of kForm.
template <Form kForm, class... Types>
using ByForm = std::tuple_element_t<index_of(kForm), std::tuple<Types...>>;

template <Form kForm>
using ParamsOf =
    ByForm<kForm, PersistentParams, Joined<PersistentParams>, GateParams, GradientParams,
           GradientParams, GroupedParams, GroupedParams, ScaledParams, ConvolutionParams>;

// These are instantiated in several files, so that they compile in parallel.
template <DType kDType, Kind kKind, Form kForm>
void launch_persistent(const Queue& queue, int tile_index, const ParamsOf<kForm>& params);

template <class Params>
void launch_skinny(const Queue& queue, DType dtype, int tile_index, const Params& params);

}  // namespace tk::gemm
