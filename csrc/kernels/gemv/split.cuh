// Past a few rows, a block that took all of K would read more of x than of the weights. So it takes
// 128 columns, whose warps share x, and a part of K. The parts are added in a fixed order:
// within a cluster, or by a second kernel.
#pragma once

#include <algorithm>

#include "kernels/gemm/sm90/group_table.cuh"
#include "kernels/gemv/formats.cuh"
#include "kernels/gemv/output.cuh"

namespace tk::gemv {

// With a gate, the second half of them are the same columns of the second layer.
constexpr int kBlockColumns = 128;
constexpr int kLaneColumns = kBlockColumns / kWarpThreads;
constexpr int kSumsStride = kBlockColumns + 4;  // in shared memory, against bank conflicts
constexpr int kFewestBlockRows = 16, kMostBlockRows = 64;

using Sums = Vector<float, kLaneColumns>;

struct Split : Gemv {
  int block_rows = kFewestBlockRows, split_depth;
  Divisor splits, row_blocks;
  int first_blocks[kMaxGemvLayers + 1] = {};
  int teams = 1;  // blocks of columns that a thread block takes
  bool finishes_apart = false;
  float* sums = nullptr;  // for that: (splits, m, blocks of columns, kBlockColumns)

  Split(const Gemv& problem, int most_rows) : Gemv(problem) {
    // Some experts get more rows than the mean.
    const int rows = experts.ends ? std::min(m, 2 * ceil_div(m, experts.count)) : m;
    while (block_rows < std::min(rows, most_rows)) block_rows *= 2;
    row_blocks = Divisor(experts.ends ? std::min(m, m / block_rows + experts.count + 1)
                                      : ceil_div(m, block_rows));
    for (int i = 0; i < kMaxGemvLayers; ++i) {
      const int columns = is_gated && i > 0 ? 0 : layers[i].columns;
      first_blocks[i + 1] = first_blocks[i] + ceil_div(columns, kBlockColumns >> is_gated);
    }
  }

  // Into at most that many parts, which start on cache lines of the weights.
  void divide_k(int parts) {
    split_depth = round_up(ceil_div(k, parts), line_depth(weight_dtype));
    splits = Divisor(ceil_div(k, split_depth));
  }

  TK_HOST_DEVICE int column_blocks() const { return first_blocks[kMaxGemvLayers]; }
  int64_t tiles() const { return int64_t{row_blocks.value()} * ceil_div(column_blocks(), teams); }

  Grid grid(int threads, int shared_bytes) const {
    return {tiles() * splits.value(), threads, shared_bytes, finishes_apart ? 1 : splits.value()};
  }

  TK_DEVICE float* sums_at(int64_t split, int row, int block) const {
    return sums + ((split * m + row) * column_blocks() + block) * kBlockColumns;
  }

  // Of the column at `place` in a block.
  TK_DEVICE int layer_at(int block, int place) const {
    return (block >= first_blocks[1]) + (block >= first_blocks[2]) + is_second_factor(place);
  }
  TK_DEVICE int column_at(int block, int place) const {
    return (block - first_blocks[layer_at(block, 0)]) * (kBlockColumns >> is_gated) + place -
           is_second_factor(place) * kBlockColumns / 2;
  }

 private:
  TK_DEVICE bool is_second_factor(int place) const {
    return is_gated && place >= kBlockColumns / 2;
  }
};

// Calls `function` with the rows of a block as a constant.
template <class Function>
void with_block_rows(const Split& p, Function&& function) {
  with_index<3>(__builtin_ctz(p.block_rows / kFewestBlockRows), [&](auto log) {
    function(std::integral_constant<int, kFewestBlockRows << decltype(log)::value>{});
  });
}

// What a thread block multiplies. Those that read the same weights run together.
struct Job {
  int split, column_index, first_k, end_k, first_row, rows, expert = 0;
  bool adds_bias;

  // For the whole block. With experts it uses `shared` for a while, and there may be no rows.
  TK_DEVICE Job(const Split& p, void* shared) {
    const int tile = p.splits.quotient(blockIdx.x), row_block = p.row_blocks.remainder(tile);
    split = p.splits.remainder(blockIdx.x);
    column_index = p.row_blocks.quotient(tile);
    first_k = split * p.split_depth;
    end_k = min(first_k + p.split_depth, p.k);
    first_row = row_block * p.block_rows;
    adds_bias = split == 0;
    int end_row = p.m;
    if (p.experts.ends) {
      auto& table = *static_cast<gemm::GroupTable*>(shared);
      table.fill({p.experts, p.m}, p.block_rows);
      expert = table.group_of(row_block, p.experts.count);
      first_row = table.starts[expert] + (row_block - table.first_tiles[expert]) * p.block_rows;
      end_row = table.starts[expert + 1];
      __syncthreads();
      // The rows that the experts leave.
      if (expert == p.experts.count) {
        end_k = first_k;
        adds_bias = false;
        expert = 0;
      }
    }
    rows = min(p.block_rows, end_row - first_row);
  }

  template <class T>
  TK_DEVICE T bias(const Gemv::Layer& layer, int column) const {
    return value_or_zero<T>(adds_bias && column < layer.columns ? layer.bias : nullptr,
                            expert * layer.expert_biases + column);
  }
};

// For a warp: the rows `first`, `first + step` and so on of a block of columns. `part(split, row)`
// is where a split's sums lie.
template <class T, class Part>
TK_DEVICE void finish_rows(const Split& p, int block, int first, int step, int end, Part part) {
  const Gemv::Layer& layer = p.layers[p.layer_at(block, 0)];
  const int place = threadIdx.x % kWarpThreads * kLaneColumns;
  const int column = p.column_at(block, place), target = layer.first_column + column;
  const int count = place < kBlockColumns >> p.is_gated ? layer.columns - column : 0;
  T* out = static_cast<T*>(p.out) + first * p.out_stride + target;
  const T* residual = static_cast<const T*>(p.residual) + first * p.residual_stride + target;
  using Halves = Packed<T, kLaneColumns>;
  const uintptr_t addresses =
      reinterpret_cast<uintptr_t>(out) | reinterpret_cast<uintptr_t>(residual);
  const bool is_vector =
      count >= kLaneColumns &&
      (addresses | (p.out_stride | p.residual_stride) * sizeof(T)) % sizeof(Halves) == 0;
#pragma unroll 1
  for (int row = first; row < end;
       row += step, out += step * p.out_stride, residual += step * p.residual_stride) {
    Halves added{};
    if (is_vector && p.residual) added = *reinterpret_cast<const Halves*>(residual);
    Sums total = *reinterpret_cast<const Sums*>(part(0, row) + place), second_total;
    if (p.splits.value() > 1) {
      Sums terms[kMaxClusterSize] = {};
#pragma unroll
      for (int split = 1; split < kMaxClusterSize; ++split) {
        if (split < p.splits.value())
          terms[split] = *reinterpret_cast<const Sums*>(part(split, row) + place);
      }
#pragma unroll
      for (int i = kLaneColumns; i < kMaxClusterSize * kLaneColumns; ++i) {
        total.values[i % kLaneColumns] += terms[i / kLaneColumns].values[i % kLaneColumns];
      }
    }
#pragma unroll
    for (int i = 0; p.is_gated && i < kLaneColumns; ++i) {
      second_total.values[i] = __shfl_down_sync(kAllLanes, total.values[i], kWarpThreads / 2);
    }
    activate<T>(p, total.values, second_total.values);
    if (is_vector) {
#pragma unroll
      for (int i = 0; i < kLaneColumns; ++i) total.values[i] += added[i];
      *reinterpret_cast<Halves*>(out) = Halves::from(total.values);
      continue;
    }
#pragma unroll
    for (int i = 0; i < kLaneColumns && i < count; ++i) {
      out[i] = T(total.values[i] + (p.residual ? float(residual[i]) : 0));
    }
  }
}

// The splits are the blocks of a cluster. They, and kWarps warps of each, take rows in turn.
template <class T, int kWarps>
TK_DEVICE void finish_together(const Split& p, const Job& job, int block, float* sums) {
#if __CUDA_ARCH__ >= 900
  __syncwarp();
  sm90::publish_to_cluster();
  const auto of_split = [&](int other) {
    return static_cast<float*>(__cluster_map_shared_rank(sums, other));
  };
#else
  __syncthreads();
  const auto of_split = [&](int) { return sums; };
#endif
  const int splits = p.splits.value(), warp = threadIdx.x / kWarpThreads % kWarps;
  finish_rows<T>(p, block, job.first_row + warp * splits + job.split, kWarps * splits,
                 job.first_row + job.rows, [&](int other, int row) {
                   return of_split(other) + (row - job.first_row) * kSumsStride;
                 });
#if __CUDA_ARCH__ >= 900
  // A block's shared memory must outlive the others' reads.
  __cluster_barrier_arrive_relaxed();
  __cluster_barrier_wait();
#endif
}

// For a problem that `suits_wgmma`.
Split split_for_wgmma(const Device& device, const Gemv& problem);
void launch_wgmma(const Queue& queue, const Split& split);

}  // namespace tk::gemv
