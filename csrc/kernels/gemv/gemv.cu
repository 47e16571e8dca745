// The product for up to 8 rows, in one kernel. A block takes an equal share of the columns, and its
// warps split K. Each warp streams its weights through a ring of its own, so the main loop has no
// barrier. The rings are full before the previous kernel has ended, which keeps memory busy from
// one kernel to the next.
//
// With two warps to a scheduler, an instruction takes several cycles. So all that can be is done
// before the wait for that kernel, and the loops are kept short.
#include <algorithm>
#include <optional>

#include "kernels/gemv/multiply.cuh"
#include "kernels/gemv/output.cuh"
#include "kernels/gemv/ring.cuh"
#include "kernels/gemv/split.h"

namespace tk::gemv {
namespace {

constexpr int kMostRows = 8;
// Against bank conflicts.
constexpr int kPaddingVectors = 4, kSumsPadding = 4;

// The warps' sums are added up once for each panel of columns.
struct Params : Gemv {
  int block_columns, panel_bits, sums_stride, warp_sums, stages, copy_vectors;
  int first_blocks[kMaxGemvLayers + 1];
  int sums_offset, x_offset, norm_offset, shared_bytes;
};

TK_DEVICE Share share_of_block(const Params& p) {
  const int index = (blockIdx.x >= p.first_blocks[1]) + (blockIdx.x >= p.first_blocks[2]);
  const Gemv::Layer layer = p.layers[index];
  const int first = (blockIdx.x - p.first_blocks[index]) * p.block_columns;
  return {layer, p.is_gated ? p.layers[1] : layer, first,
          min(first + p.block_columns, layer.columns), kStripColumns >> p.is_gated};
}

// An element of the output. What is added to it is loaded early, and converted only when needed.
template <class T>
struct Output {
  T* target = nullptr;
  T bias{}, second_bias{}, residual{};

  TK_DEVICE Output(const Gemv& p, const Share& share, int row, int column) {
    if (row >= p.m || column >= share.end) return;
    const int place = share.upper.first_column + column;
    target = static_cast<T*>(p.out) + row * p.out_stride + place;
    residual = value_or_zero<T>(p.residual, row * p.residual_stride + place);
    bias = value_or_zero<T>(share.upper.bias, column);
    second_bias = value_or_zero<T>(share.lower.bias, column);
  }

  TK_DEVICE void store(const Gemv& p, float sum, float second_sum) const {
    float sums[] = {sum + float(bias)};
    activate<T>(p, sums, {second_sum + float(second_bias)});
    *target = T(sums[0] + float(residual));
  }
};

template <class Format>
__global__ void __launch_bounds__(kThreads, 2) gemv_kernel(const __grid_constant__ Params p) {
  using T = typename Format::Half;
  constexpr int kPieces = Format::kPieces;
  extern __shared__ __align__(kCacheLineBytes) char shared[];
  let_next_kernel_start();
  const int warp = threadIdx.x / kWarpThreads, lane = threadIdx.x % kWarpThreads;
  const int vectors = p.k / kPerVector<T>;
  const Share share = share_of_block(p);
  float* all_sums = reinterpret_cast<float*>(shared + p.sums_offset);
  auto* norm_weight = reinterpret_cast<Packed<T>*>(shared + p.norm_offset);
  auto* norm_bias = norm_weight + (p.norm_weight ? vectors : 0);

  const Team team(p.m, all_sums);
  const int own_vectors = team.index < p.m ? vectors : 0;
  const T* own_row = static_cast<const T*>(p.x) + team.index * p.x_stride;
  uint4* copy = reinterpret_cast<uint4*>(shared + p.x_offset);
  uint4* own_copy = copy + team.index * p.copy_vectors;
  const auto copy_x = [&] {
    wait_for_previous_kernel();
    // Zeros fill the last stage.
    const int end = round_up(own_vectors, kWarpDepth<Format> / kPieceValues);
#pragma unroll 1
    for (int i = team.member; i < end; i += team.threads) {
      copy_vector(shared_address(own_copy + place_of<kPieces>(team.index, i)),
                  own_row + i * kPieceValues, i < vectors);
    }
  };

  if (!p.has_constant_weights) copy_x();
  if (p.norm_weight) copy_vectors(norm_weight, p.norm_weight, vectors);
  if (p.norm_bias) copy_vectors(norm_bias, p.norm_bias, vectors);
  commit_copies();
  WeightRing<Format> ring(share, p.k, p.stages, shared);

  const int warp_depth = warp * kWarpDepth<Format>;
  const int own_depth = warp_depth + lane % 4 * kVectorDepth<Format>;
  uint32_t x[kPieces];
#pragma unroll
  for (int piece = 0; piece < kPieces; ++piece) {
    x[piece] = shared_address(copy + lane / 4 * p.copy_vectors +
                              place_of<kPieces>(lane / 4, own_depth / kPieceValues + piece));
  }
  const int out_row = threadIdx.x >> p.panel_bits;
  const int out_column = threadIdx.x - (out_row << p.panel_bits);
  const float* terms = all_sums + out_row * p.sums_stride +
                       (p.is_gated ? out_column / 8 * kStripColumns + out_column % 8 : out_column);
  float* own_sums = all_sums + warp * p.warp_sums + lane % 4 * 2 * p.sums_stride + lane / 4;

  if (p.has_constant_weights) copy_x();
  Output<T> output(p, share, out_row, share.first + out_column);
  if (p.has_constant_weights) {
    commit_copies();
    wait_for_copies<0>();
  }
  wait_for_copies<kFewestStages>();
  if (p.norm != GemvNorm::kNone) {
    auto* row = reinterpret_cast<Packed<T>*>(own_copy);
    normalise<kPieces>(p, team, own_vectors, row, row, norm_weight, norm_bias);
  }
#pragma unroll 2
  for (int i = team.member; kPieces == 4 && i < own_vectors; i += team.threads) {
    uint4& vector = own_copy[place_of<kPieces>(team.index, i)];
    vector = Format::reorder(vector);
  }
  __syncthreads();

  uint4 inputs[2][kPieces] = {};
  for (int panel = share.first;;) {
    const int panel_end = min(panel + (1 << p.panel_bits), share.end);
    float* target = own_sums;
#pragma unroll 1
    for (int column = panel; column < panel_end; column += share.strip_columns) {
      float sums[1][1][4] = {};
#pragma unroll 1
      for (int depth = 0; depth < p.k; depth += kBlockDepth<Format>) {
        const bool has_work = depth + warp_depth < p.k;
#pragma unroll
        for (int i = 0; i < 2 * kPieces; ++i) {
          const unsigned k = depth + i / kPieces * kWarpDepth<Format> / 2;
          if (has_work && lane / 4 < p.m)
            inputs[i / kPieces][i % kPieces] =
                read_shared<uint4>(x[i % kPieces] + k * uint32_t{sizeof(T)});
        }
        uint4 weights[4];
        Scale scales[4];
        ring.take(weights, scales);
        // Memory should wait least, except for int4, where the unpacking is the limit.
        if (kPieces < 4) ring.refill();
#pragma unroll
        for (int half = 0; has_work && half < 2; ++half) {
          multiply<Format>(sums, weights + 2 * half, scales + 2 * half,
                           [&](int, int piece) { return inputs[half][piece]; });
        }
        if (kPieces == 4) ring.refill();
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (lane % 4 * 2 + i % 2 < p.m) target[i % 2 * p.sums_stride + i / 2 * 8] = sums[0][0][i];
      }
      target += kStripColumns;
    }

    __syncthreads();
    if (output.target) {
      float sum = 0, second_sum = 0;
#pragma unroll
      for (int other = 0; other < kWarps; ++other) {
        sum += terms[other * p.warp_sums];
        if (p.is_gated) second_sum += terms[other * p.warp_sums + 8];
      }
      output.store(p, sum, second_sum);
    }
    panel = panel_end;
    if (panel == share.end) return;
    output = Output<T>(p, share, out_row, panel + out_column);
    __syncthreads();
  }
}

// A small product takes half of each SM, and leaves the rest to the next kernel's loads. A large
// one takes all, or two of its blocks could share an SM while another has none.
void share_columns(const Device& device, Params& p) {
  constexpr int64_t kFewWeightsPerSm = 64 << 10;
  const int64_t weights = (int64_t{p.n} << p.is_gated) * p.k;
  const int per_sm = weights > device.sm_count * kFewWeightsPerSm ? 2 : 1;
  const int blocks = std::max(per_sm * device.sm_count, kMaxGemvLayers);
  for (p.block_columns = ceil_div(p.n, blocks);; ++p.block_columns) {
    for (int i = 0; i < kMaxGemvLayers; ++i) {
      const int columns = p.is_gated && i > 0 ? 0 : p.layers[i].columns;
      p.first_blocks[i + 1] = p.first_blocks[i] + ceil_div(columns, p.block_columns);
    }
    if (p.first_blocks[kMaxGemvLayers] <= blocks) return;
  }
}

// None if the split product serves it, as when x does not fit into shared memory.
std::optional<Params> plan(const Device& device, const Gemv& problem) {
  if (problem.m > kMostRows || problem.experts.ends) return std::nullopt;
  // Hopper's split kernel unpacks int4 faster, but starts later and hides less in a chain.
  constexpr int64_t kManyWeights = 20 << 20, kLongRows = 8192;
  const bool is_large =
      (int64_t{problem.n} << problem.is_gated) * problem.k > kManyWeights || problem.k >= kLongRows;
  const bool is_alone = !problem.has_constant_weights && problem.norm == GemvNorm::kNone;
  if (problem.weight_dtype == DType::kUInt8 && is_large && is_alone &&
      suits_wgmma(device, problem)) {
    return std::nullopt;
  }
  Params p{problem};
  share_columns(device, p);

  // A thread adds up at most one sum of a panel, or two with a gate.
  int panel_sums = kStripColumns;
  while (2 * panel_sums * p.m <= kThreads && (panel_sums >> p.is_gated) < p.block_columns) {
    panel_sums *= 2;
  }
  p.panel_bits = __builtin_ctz(panel_sums >> p.is_gated);
  p.sums_stride = panel_sums + kSumsPadding;
  p.warp_sums = p.m * p.sums_stride;
  p.copy_vectors = round_up(p.k / kPieceValues, kLineVectors * pieces_of(p.weight_dtype)) +
                   is_half(p.weight_dtype) * kPaddingVectors;

  // Half a Hopper SM leaves room for the next kernel. Some other GPUs have no more than 99 KB.
  const int budget = device.arch == 90 ? hopper_shared_bytes(2) : 99 * 1024;
  const int sums_bytes = kWarps * p.warp_sums * sizeof(float);
  const int64_t x_bytes = int64_t{kVectorBytes} * p.m * p.copy_vectors;
  const int64_t norm_bytes = ((p.norm_weight != nullptr) + (p.norm_bias != nullptr)) * 2ll * p.k;
  int stage_bytes = 0;
  with_format(p.dtype, p.weight_dtype, p.has_short_groups, [&](auto format) {
    stage_bytes = kWarps * WeightRing<decltype(format)>::kStageBytes;
  });
  const int64_t stages = (budget - sums_bytes - x_bytes - norm_bytes) / stage_bytes;
  if (stages < kFewestStages) return std::nullopt;
  p.stages = std::min<int>(stages, kMostStages);
  p.sums_offset = p.stages * stage_bytes;
  p.x_offset = p.sums_offset + sums_bytes;
  p.norm_offset = p.x_offset + x_bytes;
  p.shared_bytes = p.norm_offset + norm_bytes;
  return p;
}

}  // namespace
}  // namespace tk::gemv

namespace tk {

size_t gemv_scratch_bytes(const Device& device, const Gemv& problem) {
  return gemv::plan(device, problem) ? 0 : gemv::split_scratch_bytes(device, problem);
}

const char* launch_gemv(const Queue& queue, const Gemv& problem, void* scratch) {
  using namespace gemv;
  const std::optional<Params> p = plan(queue.device, problem);
  if (!p) return launch_split(queue, problem, scratch);
  with_format(p->dtype, p->weight_dtype, p->has_short_groups, [&](auto format) {
    const Grid grid{p->first_blocks[kMaxGemvLayers], kThreads, p->shared_bytes};
    launch_overlapping<gemv_kernel<decltype(format)>>(queue, grid, *p);
  });
  return "gemv";
}

}  // namespace tk
