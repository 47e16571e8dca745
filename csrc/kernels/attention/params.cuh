// What the host passes to the kernels.
#pragma once

#include <cuda.h>

#include "kernels/attention/packing.h"
#include "kernels/attention/scores.cuh"
#include "kernels/common/numeric.cuh"

namespace tk::attention {

// Over (columns, rows, heads, planes). A plane is a batch entry. Packed rows have a plane that ends
// at each of them, so in that of a sequence's end TMA reads zeros past it, and writes nothing.
struct HeadsMap {
  CUtensorMap map;
  int head_step, batch_step;  // 0 along a broadcast dimension, else 1
};

// Hands out the jobs after each block's first. The counter's upper half is a token that is new for
// each launch: block 0 writes it, and the last ticket's taker clears it, also for the next replay
// of a CUDA graph. So the scratch memory needs no clearing, which would cost a launch.
struct Tickets {
  unsigned long long* counter;
  uint64_t token;
  int job_bits;  // the lower bits, which count
  // Where jobs wait for earlier ones, the first are drawn too: a block that has no SM yet must not
  // own one.
  bool draws_first;
};

struct CommonParams {
  Problem problem;
  MaskStates states;
  JobOrder order;
  const PackedTile* packed_tiles;  // those of the jobs; null unless the problem is packed
  Tickets tickets;
  Divisor group;
  float exponent_scale;  // the c of RowStatistics
};

// `statistics` with a sink's share in the sum. A row without keys stays as it is.
TK_DEVICE RowStatistics with_sink(RowStatistics statistics, float sink, float exponent_scale) {
  const float own = fmaf(sink, kLog2E, -statistics.reference * exponent_scale);
  const float top = fmaxf(own, statistics.log_sum), bottom = fminf(own, statistics.log_sum);
  statistics.log_sum = isinf(top) ? top : own != own ? own : top + log2f(1 + exp2f(bottom - top));
  return statistics;
}

// What a split found for one query, before the division by the sum: a value for each column of the
// tile, and then these.
struct SplitEnd {
  float reference, sum;
};
TK_HOST_DEVICE constexpr int split_floats(int columns) {
  return columns + sizeof(SplitEnd) / sizeof(float);
}

struct ForwardParams : CommonParams {
  int tiles, packed_heads;
  int split_columns;
  float* split_rows;  // (batches, heads, queries, tiles, split_floats)
  Heads statistics;   // in the planes of the maps
  HeadsMap q, k, v, out;
};

// Of a strip, for the backward pass: a probability is exp2((score - reference) * c - offset).
struct alignas(16) StripStatistics {
  float offsets[kStripRows];
  float deltas[kStripRows];  // the row's sum of out * its gradient
  int has_references;        // false unless some are huge; the others are part of the offsets
};

// Beyond this, rounding reference * c would show in a probability.
constexpr float kHugeExponent = 1024;

// The backward pass enlarges float16 probabilities by 2 to this power, or those of long rows would
// be subnormal. The offsets and the deltas include it.
template <class Element>
constexpr int kProbabilityShift = std::is_same_v<Element, __half> ? 14 : 0;
template <class Element>
constexpr float kUndoShift = 1.0f / (1 << kProbabilityShift<Element>);

// A warp's part of q's gradient is 16 x 64 floats, kept in the order of its registers.
constexpr int kFragmentFloats = 16 * 64;

struct BackwardParams : CommonParams {
  Gradients gradients;
  int strips;  // per head, rounded up to whole steps
  int strips_per_step;
  int panels;                     // of 64 columns, in q
  const PackedTile* query_tiles;  // the steps of a packed problem
  StripStatistics* strip_statistics;
  float* references;  // by strip and row
  // By (batch, head, strip, 64 columns, warp): the sums, and how many jobs have added to them.
  float* query_sums;  // null if q needs no gradient
  int* turns;         // null unless the order is fixed
  HeadsMap q, k, v, grad_out, grad_k, grad_v;
};

template <DType kDType>
void launch_forward_tiles(const Queue& queue, int blocks, const ForwardTile& tile,
                          const ForwardParams& params);
void launch_split_merge(const Queue& queue, const ForwardParams& params);

void launch_backward_setup(const Queue& queue, const BackwardParams& params);
template <DType kDType>
void launch_backward_tiles(const Queue& queue, int blocks, const BackwardTile& tile,
                           const BackwardParams& params);
void launch_query_gradient(const Queue& queue, const BackwardParams& params);

}  // namespace tk::attention
