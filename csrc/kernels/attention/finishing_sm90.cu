// The memory-bound kernels around the tiles: the merge of a decoding pass's splits, and what the
// backward pass needs before and after.
#include <cfloat>

#include "kernels/attention/params.cuh"
#include "kernels/common/launch.cuh"
#include "kernels/common/numeric.cuh"

namespace tk::attention {
namespace {

constexpr int kVectorWidth = 8;

// Calls function(TypeTag of the elements, the least power of two from 64 on that holds `columns`).
template <class Function>
void dispatch(const Problem& problem, int columns, Function&& function) {
  with_index<3>((columns > 64) + (columns > 128), [&](auto doublings) {
    constexpr std::integral_constant<int, 64 << doublings> kColumns;
    if (problem.dtype == DType::kFloat16) return function(TypeTag<__half>{}, kColumns);
    function(TypeTag<__nv_bfloat16>{}, kColumns);
  });
}

struct MergeParams {
  Problem problem;
  const float* split_rows;
  int splits;
  float exponent_scale;
};

// A block takes one query, and a thread one of its columns.
template <class Element, int kColumns>
__global__ void __launch_bounds__(kColumns)
    merge_splits(const __grid_constant__ MergeParams params) {
  const Problem& problem = params.problem;
  const int queries = problem.visibility.queries, flat_head = blockIdx.x / queries;
  const int head = flat_head % problem.heads;
  const float* splits =
      params.split_rows + int64_t{blockIdx.x} * params.splits * split_floats(kColumns);
  let_next_kernel_start();
  wait_for_previous_kernel();
  float reference = -FLT_MAX, sum = 0, value = 0;
#pragma unroll 8
  for (int i = 0; i < params.splits; ++i) {
    const float* split = splits + i * split_floats(kColumns);
    const SplitEnd own = *reinterpret_cast<const SplitEnd*>(split + kColumns);
    const float top = fmaxf(reference, own.reference);
    const float kept = exp2f((reference - top) * params.exponent_scale);
    const float factor = exp2f((own.reference - top) * params.exponent_scale);
    sum = sum * kept + own.sum * factor;
    value = value * kept + split[threadIdx.x] * factor;
    reference = top;
  }
  RowStatistics found{0, INFINITY};
  if (sum != 0) found = {reference, log2f(sum)};
  if (problem.sinks) {
    found = with_sink(found, problem.sinks.at<Element>(head), params.exponent_scale);
    sum = exp2f(found.log_sum);
  }
  if (threadIdx.x < problem.value_head_size) {
    problem.out.row<Element>(flat_head / problem.heads, head, blockIdx.x % queries)[threadIdx.x] =
        static_cast<Element>(sum == 0 ? 0 : value / sum);
  }
  if (threadIdx.x == 0 && problem.statistics != nullptr) problem.statistics[blockIdx.x] = found;
}

// A block of either kernel below takes one strip.
constexpr int kThreads = 256;
constexpr int kWarps = 4;  // that have a fragment of it

// For after the previous kernel, which may list the tiles.
struct Strip {
  TK_DEVICE explicit Strip(const BackwardParams& params)
      : flat_head(blockIdx.x / params.strips),
        batch(flat_head / params.problem.heads),
        head(flat_head % params.problem.heads),
        first_row(blockIdx.x % params.strips * kStripRows),
        end_row(params.problem.visibility.queries) {
    if (params.query_tiles == nullptr) return;
    const PackedTile tile = params.query_tiles[first_row / kStripRows / params.strips_per_step];
    first_row +=
        tile.query_end - tile.queries - tile.first_query_tile * params.strips_per_step * kStripRows;
    end_row = tile.query_end;
  }

  TK_DEVICE bool is_unused() const { return end_row == 0; }

  int flat_head, batch, head, first_row, end_row;
};

template <class Element, int kHeadSize>
__global__ void __launch_bounds__(kThreads)
    set_up_backward(const __grid_constant__ BackwardParams params) {
  constexpr int kLanesPerRow = kThreads / kStripRows,
                kLoads = kHeadSize / kVectorWidth / kLanesPerRow;
  const Problem& problem = params.problem;
  const int index = threadIdx.x / kLanesPerRow, lane = threadIdx.x % kLanesPerRow;
  let_next_kernel_start();
  wait_for_previous_kernel();
  const Strip strip(params);
  if (strip.is_unused()) return;
  const int row = strip.first_row + index;
  const bool exists = row < strip.end_row;

  uint4 outs[kLoads] = {}, grads[kLoads] = {};
#pragma unroll
  for (int i = 0; i < kLoads; ++i) {
    const int vector = i * kLanesPerRow + lane;
    if (!exists || vector * kVectorWidth >= problem.value_head_size) continue;
    outs[i] =
        reinterpret_cast<uint4*>(problem.out.row<Element>(strip.batch, strip.head, row))[vector];
    grads[i] = reinterpret_cast<uint4*>(
        params.gradients.out.row<Element>(strip.batch, strip.head, row))[vector];
  }
  RowStatistics saved{0, INFINITY};
  if (exists)
    saved = problem.statistics[int64_t{strip.flat_head} * problem.visibility.queries + row];

  const int fragments = params.panels * kWarps;
  if (params.query_sums != nullptr) {
    static_assert(kFragmentFloats == 4 * kThreads);
    auto* sums = reinterpret_cast<float4*>(params.query_sums) +
                 int64_t{blockIdx.x} * fragments * kThreads + threadIdx.x;
    for (int i = 0; i < fragments; ++i) {
      const int column = i / kWarps * 64 + threadIdx.x / 32 * kVectorWidth;
      if (column < problem.head_size && strip.first_row + i % kWarps * 16 < strip.end_row) {
        sums[i * kThreads] = {};
      }
    }
  }
  if (params.turns != nullptr && threadIdx.x < fragments)
    params.turns[blockIdx.x * fragments + threadIdx.x] = 0;

  float delta = 0;
#pragma unroll
  for (int i = 0; i < kLoads; ++i) {
    const uint32_t out_pairs[] = {outs[i].x, outs[i].y, outs[i].z, outs[i].w};
    const uint32_t grad_pairs[] = {grads[i].x, grads[i].y, grads[i].z, grads[i].w};
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const float2 out = unpack_pair<Element>(out_pairs[j]),
                   grad = unpack_pair<Element>(grad_pairs[j]);
      delta += out.x * grad.x + out.y * grad.y;
    }
  }
  for (int lanes = 1; lanes < kLanesPerRow; lanes *= 2) delta += __shfl_xor_sync(~0u, delta, lanes);

  const bool is_huge = fabsf(saved.reference * params.exponent_scale) > kHugeExponent;
  StripStatistics& statistics = params.strip_statistics[blockIdx.x];
  if (lane == 0) {
    const float log_sum = saved.log_sum - kProbabilityShift<Element>;
    statistics.offsets[index] =
        is_huge ? log_sum : fmaf(saved.reference, params.exponent_scale, log_sum);
    statistics.deltas[index] = delta * kUndoShift<Element>;
    params.references[int64_t{blockIdx.x} * kStripRows + index] = is_huge ? saved.reference : 0;
  }
  const int has_references = __syncthreads_or(is_huge);
  if (threadIdx.x == 0) statistics.has_references = has_references;
}

// A thread takes what four lanes held of a fragment: 8 columns of two rows that lie 8 apart.
template <class Element, int kHeadSize>
__global__ void __launch_bounds__(kThreads)
    write_query_gradient(const __grid_constant__ BackwardParams params) {
  constexpr int kPanels = kHeadSize / 64;
  const Problem& problem = params.problem;
  const int vector = threadIdx.x % 8, quad = threadIdx.x / 8 % 8, warp = threadIdx.x / 64;
  const auto* sums = reinterpret_cast<const float4*>(
                         params.query_sums +
                         (int64_t{blockIdx.x} * params.panels * kWarps + warp) * kFragmentFloats) +
                     vector * 32 + quad * 4;
  let_next_kernel_start();
  wait_for_previous_kernel();
  const Strip strip(params);
  if (strip.first_row + warp * 16 >= strip.end_row) return;
  float4 held[kPanels][4];
#pragma unroll
  for (int i = 0; i < 4 * kPanels; ++i) {
    if (i / 4 * 64 + vector * kVectorWidth >= problem.head_size) break;
    held[i / 4][i % 4] = sums[i / 4 * kFragmentFloats + i % 4];
  }
#pragma unroll
  for (int i = 0; i < 2 * kPanels; ++i) {
    const int panel = i / 2, h = i % 2;
    const int row = strip.first_row + warp * 16 + 8 * h + quad,
              column = panel * 64 + vector * kVectorWidth;
    if (row >= strip.end_row || column >= problem.head_size) continue;
    float values[kVectorWidth];
#pragma unroll
    for (int lane = 0; lane < 4; ++lane) {
      values[2 * lane] = problem.scale * (h == 0 ? held[panel][lane].x : held[panel][lane].z);
      values[2 * lane + 1] = problem.scale * (h == 0 ? held[panel][lane].y : held[panel][lane].w);
    }
    *reinterpret_cast<Vector<Element, kVectorWidth>*>(
        params.gradients.q.row<Element>(strip.batch, strip.head, row) + column) =
        round_to<Element>(values);
  }
}

Grid per_strip(const BackwardParams& params) {
  return {int64_t{params.problem.batches} * params.problem.heads * params.strips, kThreads};
}

}  // namespace

void launch_split_merge(const Queue& queue, const ForwardParams& params) {
  const Problem& problem = params.problem;
  const MergeParams merge{problem, params.split_rows, params.tiles, params.exponent_scale};
  const int64_t rows = int64_t{problem.batches} * problem.heads * problem.visibility.queries;
  dispatch(problem, params.split_columns, [&](auto tag, auto head_size) {
    launch<merge_splits<typename decltype(tag)::Type, head_size>>(queue, {rows, head_size}, merge);
  });
}

void launch_backward_setup(const Queue& queue, const BackwardParams& params) {
  dispatch(params.problem, params.problem.value_head_size, [&](auto tag, auto head_size) {
    launch<set_up_backward<typename decltype(tag)::Type, head_size>>(queue, per_strip(params),
                                                                     params);
  });
}

void launch_query_gradient(const Queue& queue, const BackwardParams& params) {
  dispatch(params.problem, params.problem.head_size, [&](auto tag, auto head_size) {
    launch<write_query_gradient<typename decltype(tag)::Type, head_size>>(queue, per_strip(params),
                                                                          params);
  });
}

}  // namespace tk::attention
