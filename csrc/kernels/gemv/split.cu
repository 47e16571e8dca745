// Past a few rows, a block that took all of K would read more of x than of the weights. So a block
// takes 128 columns, whose warps share x, and a part of K. The parts are added in a fixed order:
// within a cluster, or on GPUs that have none by a second kernel.
#include <algorithm>

#include "kernels/common/scratch.h"
#include "kernels/gemm/sm90/group_table.cuh"
#include "kernels/gemv/input.cuh"
#include "kernels/gemv/multiply.cuh"
#include "kernels/gemv/output.cuh"
#include "kernels/gemv/scales.cuh"
#include "kernels/gemv/split.h"

namespace tk::gemv {
namespace {

// A lane has four adjacent columns, one in each half of its warp's two strips. With a gate, the
// second half of the warps has the same columns of the second layer.
constexpr int kLaneColumns = 4;
constexpr int kBlockColumns = 128, kBlockThreads = 128;
constexpr int kTileRows = 8, kFewestTiles = 2, kMostTiles = 8;
constexpr int kStages = 4;
constexpr int kSumsStride = kBlockColumns + 4;  // in shared memory, against bank conflicts

using Sums = Vector<float, kLaneColumns>;

constexpr int blocks_per_sm(int tiles) { return tiles == 2 ? 4 : tiles == 4 ? 3 : 2; }

struct Params : Gemv {
  int tiles, split_depth;
  Divisor splits, row_blocks;
  int first_blocks[kMaxGemvLayers + 1];
  bool finishes_apart;
  float* sums;  // for that: (splits, m, blocks of columns, kBlockColumns)
  void* normalised;
  size_t scratch_bytes;

  TK_HOST_DEVICE int column_blocks() const { return first_blocks[kMaxGemvLayers]; }
  TK_DEVICE int layer_of(int block) const {
    return (block >= first_blocks[1]) + (block >= first_blocks[2]);
  }
  TK_DEVICE int first_column_of(int block) const {
    return (block - first_blocks[layer_of(block)]) * (kBlockColumns >> is_gated);
  }
  TK_DEVICE float* sums_at(int64_t split, int row, int block) const {
    return sums + ((split * m + row) * column_blocks() + block) * kBlockColumns;
  }
};

// 64 bytes of each column. A lane reads only the weights and scales that it has copied itself.
template <class Format, int kTiles>
struct Stage {
  static constexpr int kRowVectors = 4 * Format::kPieces;
  static constexpr int kDepth = kRowVectors * kPieceValues;
  static constexpr int kScaleBytes = kBlockThreads * ScaleRing<Format>::kLaneBytes;

  uint4 weights[kLaneColumns][kBlockThreads];
  uint4 x[kTiles * kTileRows * kRowVectors + kScaleBytes / kVectorBytes];  // and the scales

  TK_DEVICE const char* own_scales() const {
    return reinterpret_cast<const char*>(x + kTiles * kTileRows * kRowVectors) + threadIdx.x * 4;
  }
};

struct Rows {
  int first, count, expert;
};

// The last expert is that of the rows which the others leave.
TK_DEVICE Rows rows_of_expert(const Params& p, int index, int most, gemm::GroupTable& table) {
  table.fill({p.experts, p.m}, most);
  const int expert = table.group_of(index, p.experts.count);
  const int first = table.starts[expert] + (index - table.first_tiles[expert]) * most;
  const Rows rows{first, min(most, table.starts[expert + 1] - first), expert};
  __syncthreads();
  return rows;
}

// For a warp: the rows `first`, `first + step` and so on of a block of columns. `part(split, row)`
// is where a split's sums lie.
template <class T, class Part>
TK_DEVICE void finish_rows(const Params& p, int block, int first, int step, int end, Part part) {
  const Gemv::Layer& layer = p.layers[p.layer_of(block)];
  const int place = threadIdx.x % kWarpThreads * kLaneColumns;
  const int column = p.first_column_of(block) + place, target = layer.first_column + column;
  const int count = place < kBlockColumns >> p.is_gated ? layer.columns - column : 0;
#pragma unroll 1
  for (int row = first; row < end; row += step) {
    const Output<T, kLaneColumns> output(p, row, target, count);
    Sums total{}, second_total;
#pragma unroll 4
    for (int split = 0; split < p.splits.value(); ++split) {
      const Sums terms = *reinterpret_cast<const Sums*>(part(split, row) + place);
#pragma unroll
      for (int i = 0; i < kLaneColumns; ++i) total.values[i] += terms.values[i];
    }
#pragma unroll
    for (int i = 0; i < kLaneColumns; ++i) {
      second_total.values[i] = __shfl_down_sync(kAllLanes, total.values[i], kWarpThreads / 2);
    }
    output.store(p, total, second_total);
  }
}

// The blocks of the cluster, and their warps, take rows in turn.
template <class T>
TK_DEVICE void finish_together(const Params& p, Rows rows, int split, int block, float* sums) {
#if __CUDA_ARCH__ >= 900
  __cluster_barrier_arrive();
  __cluster_barrier_wait();
  const auto of_split = [&](int other) {
    return static_cast<float*>(__cluster_map_shared_rank(sums, other));
  };
#else
  __syncthreads();
  const auto of_split = [&](int) { return sums; };
#endif
  const int splits = p.splits.value();
  finish_rows<T>(
      p, block, rows.first + threadIdx.x / kWarpThreads * splits + split,
      kBlockThreads / kWarpThreads * splits, rows.first + rows.count,
      [&](int other, int row) { return of_split(other) + (row - rows.first) * kSumsStride; });
#if __CUDA_ARCH__ >= 900
  // A block's shared memory must outlive the others' reads.
  __cluster_barrier_arrive_relaxed();
  __cluster_barrier_wait();
#endif
}

template <class Format, int kTiles>
__global__ void __launch_bounds__(kBlockThreads, blocks_per_sm(kTiles))
    split_kernel(const __grid_constant__ Params p) {
  using T = typename Format::Half;
  using Stage = gemv::Stage<Format, kTiles>;
  constexpr int kRows = kTiles * kTileRows, kPieces = Format::kPieces, kDepth = Stage::kDepth;
  static_assert(sizeof(gemm::GroupTable) <= kStages * sizeof(Stage));
  static_assert(kRows * kSumsStride * sizeof(float) <= kStages * sizeof(Stage));
  extern __shared__ __align__(kCacheLineBytes) char shared[];

  // Blocks that read the same weights run together.
  const int split = p.splits.remainder(blockIdx.x), job = p.splits.quotient(blockIdx.x);
  const int row_block = p.row_blocks.remainder(job), block = p.row_blocks.quotient(job);
  const bool is_second_factor = p.is_gated && threadIdx.x >= kBlockThreads / 2;
  Gemv::Layer layer = p.layers[p.layer_of(block) + is_second_factor];
  const int own_column =
      p.first_column_of(block) + threadIdx.x - is_second_factor * kBlockColumns / 2;
  const int first_k = split * p.split_depth;
  int end_k = min(first_k + p.split_depth, p.k);

  Rows rows{row_block * kRows, min(kRows, p.m - row_block * kRows), 0};
  if (p.experts.ends) {
    rows = rows_of_expert(p, row_block, kRows, *reinterpret_cast<gemm::GroupTable*>(shared));
    if (rows.count <= 0) return;
    if (rows.expert == p.experts.count) {
      end_k = first_k;
      layer.bias = nullptr;
      rows.expert = 0;
    }
    go_to_expert(layer, rows.expert);
  }

  Stage* stages = reinterpret_cast<Stage*>(shared);
  const int lane = threadIdx.x % kWarpThreads, column = own_column - lane % 4;
  const int own_depth = lane % 4 * kPieces * kPieceValues;
  const char* weights = layer.values + uint64_t(column) * layer.row_bytes + lane % 4 * kVectorBytes;
  const int x_row = threadIdx.x / Stage::kRowVectors, x_vector = threadIdx.x % Stage::kRowVectors;
  const int x_place = x_row * Stage::kRowVectors + place_of<kPieces>(x_row, x_vector);
  const T* x = static_cast<const T*>(p.x) + (rows.first + x_row) * p.x_stride;
  ScaleRing<Format> scale_ring;
  const auto places_at = [&](int k) {
    return [&, k](int i) {
      return Place{layer, min(column + i, layer.columns - 1), min(k + own_depth, p.k - 1)};
    };
  };
  const auto fill = [&](Stage& stage, int k) {
    if (k < end_k) {
#pragma unroll
      for (int i = 0; i < kLaneColumns; ++i) {
        copy_vector(shared_address(&stage.weights[i][threadIdx.x]),
                    weights + 2 * uint32_t(k) / kPieces + uint64_t(i) * layer.row_bytes,
                    column + i < layer.columns && k + own_depth < end_k);
      }
      scale_ring.template copy<4 * kBlockThreads>(stage.own_scales(), places_at(k));
      const int depth = k + x_vector * kPieceValues;
#pragma unroll
      for (int row = 0; row < kRows; row += kBlockThreads / Stage::kRowVectors) {
        // The other rows' sums are never stored.
        if (row + x_row >= rows.count) continue;
        copy_vector(shared_address(&stage.x[row * Stage::kRowVectors + x_place]),
                    x + row * p.x_stride + depth, depth < end_k);
      }
    } else {
      scale_ring.skip();
    }
    commit_copies();
  };

  wait_for_previous_kernel();
#pragma unroll 1
  for (int i = 0; i < kStages - 1; ++i) fill(stages[i], first_k + i * kDepth);
  T biases[kLaneColumns];
#pragma unroll
  for (int i = 0; i < kLaneColumns; ++i) {
    const void* bias = split == 0 && column + i < layer.columns ? layer.bias : nullptr;
    biases[i] = value_or_zero<T>(bias, rows.expert * layer.expert_biases + column + i);
  }

  float sums[2][kTiles][4] = {};
  unsigned step = 0;
#pragma unroll 1
  for (int k = first_k; k < end_k; k += kDepth, ++step) {
    wait_for_copies<kStages - 2>();
    __syncthreads();
    const Stage& stage = stages[step % kStages];
    uint4 vectors[kLaneColumns];
#pragma unroll
    for (int i = 0; i < kLaneColumns; ++i) vectors[i] = stage.weights[i][threadIdx.x];
    Scale scales[kLaneColumns];
    scale_ring.template read<4 * kBlockThreads>(stage.own_scales(), kStages - 2, places_at(k),
                                                scales);
    fill(stages[(step + kStages - 1) % kStages], k + (kStages - 1) * kDepth);
    multiply<Format>(sums, vectors, scales, [&](int tile, int piece) {
      const int place = place_of<kPieces>(lane / 4, lane % 4 * kPieces + piece);
      return Format::reorder(stage.x[(tile * kTileRows + lane / 4) * Stage::kRowVectors + place]);
    });
  }

  // Any earlier, its blocks would be placed unevenly.
  let_next_kernel_start();
  __syncthreads();
  float* own_sums = reinterpret_cast<float*>(shared);
#pragma unroll
  for (int i = 0; i < 2 * kTiles; ++i) {
    const int tile = i / 2, odd = i % 2, row = tile * kTileRows + lane % 4 * 2 + odd;
    if (row >= rows.count) continue;
    Sums values;
#pragma unroll
    for (int j = 0; j < kLaneColumns; ++j)
      values.values[j] = sums[j / 2][tile][j % 2 * 2 + odd] + float(biases[j]);
    float* target =
        p.finishes_apart ? p.sums_at(split, rows.first + row, block) : own_sums + row * kSumsStride;
    reinterpret_cast<Sums*>(target)[threadIdx.x / 4] = values;
  }
  if (!p.finishes_apart) finish_together<T>(p, rows, split, block, own_sums);
}

template <class T>
__global__ void __launch_bounds__(kThreads) finish_kernel(const __grid_constant__ Params p) {
  let_next_kernel_start();
  const unsigned job = blockIdx.x * kWarps + threadIdx.x / kWarpThreads;
  const int row = job / p.column_blocks(), block = job % p.column_blocks();
  wait_for_previous_kernel();
  finish_rows<T>(p, block, row, p.m, p.m,
                 [&](int split, int) { return p.sums_at(split, row, block); });
}

// A block takes a row.
template <class T>
__global__ void __launch_bounds__(kThreads) norm_kernel(const __grid_constant__ Params p) {
  __shared__ __align__(kVectorBytes) float warp_sums[2 * kWarps];
  using Vector = Packed<T>;
  const int vectors = p.k / kPerVector<T>, line = threadIdx.x * kCacheLineBytes / kVectorBytes;
  const auto* weight = static_cast<const Vector*>(p.norm_weight);
  let_next_kernel_start();
  if (weight && line < vectors) prefetch_to_l2(weight + line);
  wait_for_previous_kernel();
  normalise<1>(
      p, Team(1, warp_sums), vectors,
      reinterpret_cast<const Vector*>(static_cast<const T*>(p.x) + blockIdx.x * p.x_stride),
      static_cast<Vector*>(p.normalised) + int64_t{blockIdx.x} * vectors, weight,
      static_cast<const Vector*>(p.norm_bias));
}

Params plan(const Device& device, const Gemv& problem, void* scratch) {
  constexpr int kFewestStages = 4;
  Params p{problem, kFewestTiles};
  // Some experts get more rows than the mean.
  const int rows = p.experts.ends ? std::min(p.m, 2 * ceil_div(p.m, p.experts.count)) : p.m;
  // The largest stages of int4 need more than the 99 KB of shared memory that some GPUs have.
  const bool is_tight = device.arch != 90 && p.weight_dtype == DType::kUInt8;
  while (p.tiles < kMostTiles >> is_tight && p.tiles * kTileRows < rows) p.tiles *= 2;
  const int block_rows = p.tiles * kTileRows;
  const int row_blocks = p.experts.ends ? std::min(p.m, p.m / block_rows + p.experts.count + 1)
                                        : ceil_div(p.m, block_rows);
  for (int i = 0; i < kMaxGemvLayers; ++i) {
    const int columns = p.is_gated && i > 0 ? 0 : p.layers[i].columns;
    p.first_blocks[i + 1] = p.first_blocks[i] + ceil_div(columns, kBlockColumns >> p.is_gated);
  }

  // A split starts on a cache line, which is two stages.
  const int stage_depth = 4 * kPieceValues * pieces_of(p.weight_dtype);
  const int slots = device.sm_count * blocks_per_sm(p.tiles) / row_blocks;
  // Larger clusters leave some slots unused.
  const int room =
      std::max(std::min(slots / p.column_blocks(), 2), slots * 3 / 4 / p.column_blocks());
  const int wanted =
      std::clamp(std::min(room, p.k / stage_depth / kFewestStages), 1, kMaxClusterSize);
  p.split_depth = round_up(ceil_div(p.k, wanted), 2 * stage_depth);
  const int splits = ceil_div(p.k, p.split_depth);
  p.splits = Divisor(splits);
  p.row_blocks = Divisor(row_blocks);
  p.finishes_apart = splits > 1 && device.arch < 90;

  ScratchLayout layout(scratch);
  p.sums = layout.take<float>(
      p.finishes_apart ? int64_t{splits} * p.m * p.column_blocks() * kBlockColumns : 0);
  p.normalised = layout.take<uint16_t>(p.norm == GemvNorm::kNone ? 0 : int64_t{p.m} * p.k);
  p.scratch_bytes = layout.bytes();
  return p;
}

}  // namespace

size_t split_scratch_bytes(const Device& device, const Gemv& problem) {
  return plan(device, problem, nullptr).scratch_bytes;
}

void launch_split(const Queue& queue, const Gemv& problem, void* scratch) {
  Params p = plan(queue.device, problem, scratch);
  with_format(p.dtype, p.weight_dtype, p.has_short_groups, [&](auto format) {
    using Format = decltype(format);
    using T = typename Format::Half;
    if (p.norm != GemvNorm::kNone) {
      launch_overlapping<norm_kernel<T>>(queue, {p.m, kThreads}, p);
      p.x = p.normalised;
      p.x_stride = p.k;
    }
    with_index<3>(__builtin_ctz(p.tiles / kFewestTiles), [&](auto log) {
      constexpr int kTiles = kFewestTiles << decltype(log)::value;
      const int splits = p.splits.value();
      const Grid grid{int64_t{p.row_blocks.value()} * splits * p.column_blocks(), kBlockThreads,
                      kStages * sizeof(Stage<Format, kTiles>), p.finishes_apart ? 1 : splits};
      launch_overlapping<split_kernel<Format, kTiles>>(queue, grid, p);
    });
    if (!p.finishes_apart) return;
    const int64_t jobs = int64_t{p.m} * p.column_blocks();
    launch_overlapping<finish_kernel<T>>(queue, {ceil_div(jobs, kWarps), kThreads}, p);
  });
}

}  // namespace tk::gemv
