// The split product on every GPU.
#include "kernels/common/scratch.h"
#include "kernels/gemv/input.cuh"
#include "kernels/gemv/multiply.cuh"
#include "kernels/gemv/scales.cuh"
#include "kernels/gemv/split.cuh"
#include "kernels/gemv/split.h"

namespace tk::gemv {
namespace {

// A lane has four adjacent columns, one in each half of its warp's two strips.
constexpr int kBlockThreads = kBlockColumns;
constexpr int kTileRows = 8;
constexpr int kStages = 4;

constexpr int blocks_per_sm(int tiles) { return tiles == 2 ? 4 : tiles == 4 ? 3 : 2; }

struct Params : Split {
  void* normalised;
  size_t scratch_bytes;
};

// 64 bytes of each column. A lane reads only the weights and scales that it has copied itself.
template <class Format, int kTiles>
struct Stage {
  static constexpr int kRowVectors = 4 * Format::kPieces;
  static constexpr int kDepth = kRowVectors * kPieceValues;
  using Scales = ScaleRing<Format, 4 * kBlockThreads>;

  uint4 weights[kLaneColumns][kBlockThreads];
  uint4 x[kTiles * kTileRows * kRowVectors + Scales::kStageBytes / kVectorBytes];  // and the scales

  TK_DEVICE uint32_t own_scales() const {
    return shared_address(x + kTiles * kTileRows * kRowVectors) + threadIdx.x * 4;
  }
};

template <class Format, int kTiles>
__global__ void __launch_bounds__(kBlockThreads, blocks_per_sm(kTiles))
    split_kernel(const __grid_constant__ Params p) {
  using T = typename Format::Half;
  using Stage = gemv::Stage<Format, kTiles>;
  constexpr int kRows = kTiles * kTileRows, kPieces = Format::kPieces, kDepth = Stage::kDepth;
  static_assert(sizeof(gemm::GroupTable) <= kStages * sizeof(Stage));
  static_assert(kRows * kSumsStride * sizeof(float) <= kStages * sizeof(Stage));
  extern __shared__ __align__(kCacheLineBytes) char shared[];

  const Job job(p, shared);
  if (job.rows <= 0) return;
  const int block = job.column_index, first_k = job.first_k, end_k = job.end_k;
  Gemv::Layer layer = p.layers[p.layer_at(block, threadIdx.x)];
  go_to_expert(layer, job.expert);

  Stage* stages = reinterpret_cast<Stage*>(shared);
  const int lane = threadIdx.x % kWarpThreads, column = p.column_at(block, threadIdx.x) - lane % 4;
  const int own_depth = lane % 4 * kPieces * kPieceValues;
  const char* weights = layer.values + uint64_t(column) * layer.row_bytes + lane % 4 * kVectorBytes;
  const int x_row = threadIdx.x / Stage::kRowVectors, x_vector = threadIdx.x % Stage::kRowVectors;
  const int x_place = x_row * Stage::kRowVectors + place_of<kPieces>(x_row, x_vector);
  const T* x = static_cast<const T*>(p.x) + (job.first_row + x_row) * p.x_stride;
  typename Stage::Scales scale_ring;
  scale_ring.aim(
      [&](int i) { return Place{layer, min(column + i, layer.columns - 1), own_depth}; });
  const auto fill = [&](Stage& stage, int k) {
    if (k < end_k) {
#pragma unroll
      for (int i = 0; i < kLaneColumns; ++i) {
        copy_vector(shared_address(&stage.weights[i][threadIdx.x]),
                    weights + 2 * uint32_t(k) / kPieces + uint64_t(i) * layer.row_bytes,
                    column + i < layer.columns && k + own_depth < end_k);
      }
      scale_ring.copy(stage.own_scales(), k, p.k);
      const int depth = k + x_vector * kPieceValues;
#pragma unroll
      for (int row = 0; row < kRows; row += kBlockThreads / Stage::kRowVectors) {
        // The other rows' sums are never stored.
        if (row + x_row >= job.rows) continue;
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
  for (int i = 0; i < kLaneColumns; ++i) biases[i] = job.bias<T>(layer, column + i);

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
    scale_ring.read(stage.own_scales(), kStages - 2, scales);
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
    if (row >= job.rows) continue;
    Sums values;
#pragma unroll
    for (int j = 0; j < kLaneColumns; ++j)
      values.values[j] = sums[j / 2][tile][j % 2 * 2 + odd] + float(biases[j]);
    float* target = p.finishes_apart ? p.sums_at(job.split, job.first_row + row, block)
                                     : own_sums + row * kSumsStride;
    reinterpret_cast<Sums*>(target)[threadIdx.x / 4] = values;
  }
  if (!p.finishes_apart) finish_together<T, kBlockThreads / kWarpThreads>(p, job, block, own_sums);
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

Split split_for_mma(const Device& device, const Gemv& problem) {
  // The largest stages of int4 need more than the 99 KB of shared memory that some GPUs have.
  const bool is_tight = device.arch != 90 && problem.weight_dtype == DType::kUInt8;
  Split p(problem, kMostBlockRows >> is_tight);
  const int slots =
      device.sm_count * blocks_per_sm(p.block_rows / kTileRows) / p.row_blocks.value();
  // Larger clusters leave some slots unused.
  const int room =
      std::max(std::min(slots / p.column_blocks(), 2), slots * 3 / 4 / p.column_blocks());
  p.divide_k(std::clamp(std::min(room, p.k / line_depth(p.weight_dtype) / 2), 1, kMaxClusterSize));
  p.finishes_apart = p.splits.value() > 1 && device.arch < 90;
  return p;
}

void launch_mma(const Queue& queue, const Params& p) {
  with_format(p.dtype, p.weight_dtype, p.has_short_groups, [&](auto format) {
    with_block_rows(p, [&](auto rows) {
      using Format = decltype(format);
      constexpr int kTiles = decltype(rows)::value / kTileRows;
      const Grid grid = p.grid(kBlockThreads, kStages * sizeof(Stage<Format, kTiles>));
      launch_overlapping<split_kernel<Format, kTiles>>(queue, grid, p);
    });
  });
}

Params plan(const Device& device, const Gemv& problem, void* scratch) {
  Params p{(suits_wgmma(device, problem) ? split_for_wgmma : split_for_mma)(device, problem)};
  const int splits = p.splits.value();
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

const char* launch_split(const Queue& queue, const Gemv& problem, void* scratch) {
  Params p = plan(queue.device, problem, scratch);
  const bool uses_wgmma = suits_wgmma(queue.device, problem);
  with_half(p.dtype, [&](auto tag) {
    using T = typename decltype(tag)::Type;
    if (p.norm != GemvNorm::kNone) {
      launch_overlapping<norm_kernel<T>>(queue, {p.m, kThreads}, p);
      p.x = p.normalised;
      p.x_stride = p.k;
    }
    uses_wgmma ? launch_wgmma(queue, p) : launch_mma(queue, p);
    if (!p.finishes_apart) return;
    const Grid grid{ceil_div(int64_t{p.m} * p.column_blocks(), kWarps), kThreads};
    launch_overlapping<finish_kernel<T>>(queue, grid, p);
  });
  return uses_wgmma ? "gemv with wgmma" : "gemv with split-K";
}

}  // namespace tk::gemv
