// A block takes an equal share of the columns, and its warps split K. Each warp streams its weights
// through a ring of its own, so the main loop has no barrier. The rings are full before the
// previous kernel has ended, which keeps memory busy from one kernel to the next.
//
// With two warps to a scheduler, an instruction takes several cycles. So all that can be is done
// before the wait for that kernel, and the loops are kept short.
#include <algorithm>

#include "kernels/activation/functions.cuh"
#include "kernels/gemv/ring.cuh"

namespace tk::gemv {
namespace {

constexpr int kTileRows = 8;  // of x
// Against bank conflicts.
constexpr int kInputPadding = 32, kSumsPadding = 4;

// The warps' sums are added up once for each panel of columns, and for each tile of rows.
struct Params : Gemv {
  int row_tiles, block_columns, panel_bits, sums_stride, warp_sums, stages;
  int first_blocks[kMaxGemvLayers + 1];
  bool stages_x;  // in shared memory, where it is also normalised
  int sums_offset, x_offset, norm_offset, shared_bytes;
};

TK_DEVICE Share share_of_block(const Params& p) {
  const int index = (blockIdx.x >= p.first_blocks[1]) + (blockIdx.x >= p.first_blocks[2]);
  const Gemv::Layer layer = p.layers[index];
  const int first = (blockIdx.x - p.first_blocks[index]) * p.block_columns;
  return {layer, p.is_gated ? p.layers[1] : layer, first,
          min(first + p.block_columns, layer.columns), p.is_gated ? kGroupRows / 2 : kGroupRows};
}

// One element of the output. Its operands are loaded early, and converted only when needed.
template <class T>
class Output {
 public:
  TK_DEVICE Output(const Gemv& p, const Share& share, int row, int column, bool exists) {
    if (!exists) return;
    const auto load = [](const void* vector, int64_t index) {
      return vector ? static_cast<const T*>(vector)[index] : T{};
    };
    const int place = share.upper.first_column + column;
    target_ = static_cast<T*>(p.out) + row * p.out_stride + place;
    bias_ = load(share.upper.bias, column);
    second_bias_ = load(share.lower.bias, column);
    residual_ = load(p.residual, row * p.residual_stride + place);
  }

  TK_DEVICE bool exists() const { return target_ != nullptr; }

  TK_DEVICE void store(const Gemv& p, float sum, float second_sum) const {
    float value = sum + float(bias_);
    dispatch_activation<T>(p.activation, [&](auto function) { value = function.value(value); });
    if (p.is_gated) value *= second_sum + float(second_bias_);
    *target_ = T(value + float(residual_));
  }

 private:
  T* target_ = nullptr;
  T bias_{}, second_bias_{}, residual_{};
};

// More rows of x cost more to load, so two groups then share them.
TK_HOST_DEVICE constexpr int groups_for(int row_tiles) { return row_tiles == 1 ? 1 : 2; }

template <class T, int kRowTiles, bool kStagesX>
__global__ void __launch_bounds__(kThreads, kRowTiles < 8 ? 2 : 1)
    gemv_kernel(const __grid_constant__ Params p) {
  constexpr int kGroups = groups_for(kRowTiles);
  extern __shared__ __align__(kCacheLineBytes) char shared[];
  let_next_kernel_start();
  const int warp = threadIdx.x / kWarpThreads, lane = threadIdx.x % kWarpThreads;
  const int vectors = p.k / kPerVector<T>;
  const Share share = share_of_block(p);
  float* all_sums = reinterpret_cast<float*>(shared + p.sums_offset);
  auto* norm_weight = reinterpret_cast<Packed<T>*>(shared + p.norm_offset);
  auto* norm_bias = norm_weight + (p.norm_weight ? vectors : 0);

  if (!p.has_constant_weights) wait_for_previous_kernel();
  if constexpr (kStagesX) {
    if (p.norm_weight) copy_vectors(norm_weight, p.norm_weight, threadIdx.x, kThreads, vectors);
    if (p.norm_bias) copy_vectors(norm_bias, p.norm_bias, threadIdx.x, kThreads, vectors);
  }
  WeightRing<kGroups> ring(share, p.k, p.stages, reinterpret_cast<uint4*>(shared));

  const Team team(min(p.m, kTileRows), all_sums);
  const int own_vectors = team.index < p.m ? vectors : 0;
  const T* own_row = static_cast<const T*>(p.x) + team.index * p.x_stride;
  T* copy = reinterpret_cast<T*>(shared + p.x_offset);
  auto* own_copy = reinterpret_cast<Packed<T>*>(copy + team.index * (p.k + kInputPadding));
  const int64_t x_stride = kStagesX ? p.k + kInputPadding : p.x_stride;
  const int own_depth = warp * kWarpDepth + lane % 4 * kPerVector<T>;
  const T* x = (kStagesX ? copy : static_cast<const T*>(p.x)) + lane / 4 * x_stride + own_depth;

  const int out_row = threadIdx.x >> p.panel_bits;
  const int out_column = threadIdx.x - (out_row << p.panel_bits);
  const auto output_at = [&](int tile, int panel) {
    const int row = tile * kTileRows + out_row, column = panel + out_column;
    return Output<T>(p, share, row, column, out_row < kTileRows && row < p.m && column < share.end);
  };
  const float* terms = all_sums + out_row * p.sums_stride +
                       (p.is_gated ? out_column / 8 * kGroupRows + out_column % 8 : out_column);
  float* own_sums = all_sums + warp * p.warp_sums + lane % 4 * 2 * p.sums_stride + lane / 4;
  wait_for_previous_kernel();

  if constexpr (kStagesX) copy_vectors(own_copy, own_row, team.member, team.threads, own_vectors);
  Output<T> output = output_at(0, share.first);
  if constexpr (kStagesX) {
    commit_copies();
    wait_for_copies<0>();
    if (p.norm != GemvNorm::kNone) {
      normalise(p, team, own_vectors, own_copy, own_copy, norm_weight, norm_bias);
    }
    __syncthreads();
  }

  for (int panel = share.first;;) {
    const int panel_end = min(panel + (1 << p.panel_bits), share.end);
    float sums[kGroups][kRowTiles][4];
    const auto store_sums = [&](int tile, float* target) {
#pragma unroll
      for (int i = 0; i < 4 * kGroups; ++i) {
        if (lane % 4 * 2 + i % 2 < p.m) {
          target[i % 2 * p.sums_stride + i / 2 * 8] = sums[i / 4][tile][i % 4];
        }
      }
    };
    float* target = own_sums;
#pragma unroll 1
    for (int column = panel; column < panel_end; column += kGroups * share.group_columns) {
      memset(sums, 0, sizeof(sums));
#pragma unroll 1
      for (int depth = 0; depth < p.k; depth += kBlockDepth) {
        uint4 inputs[kRowTiles][2];
#pragma unroll
        for (int i = 0; i < 2 * kRowTiles; ++i) {
          const int row = i / 2 * kTileRows, k = depth + i % 2 * kWarpDepth / 2;
          inputs[i / 2][i % 2] =
              vector_or_zeros(x + row * x_stride + k, row + lane / 4 < p.m && k + own_depth < p.k);
        }
#pragma unroll
        for (int group = 0; group < kGroups; ++group) {
          if (group > 0 && column + group * share.group_columns >= share.end) break;
          uint4 upper[2], lower[2];
          ring.take(upper, lower);
#pragma unroll
          for (int i = 0; i < 2 * kRowTiles; ++i) {
            const int half = i / kRowTiles, tile = i % kRowTiles;
            mma_vectors<T>(sums[group][tile], upper[half], lower[half], inputs[tile][half]);
          }
          ring.refill();
        }
      }
      store_sums(0, target);
      target += kGroups * kGroupRows;
    }

    // With several tiles, a panel is one pass of that loop.
#pragma unroll
    for (int tile = 0; tile < kRowTiles; ++tile) {
      if (tile > 0) {
        if (tile * kTileRows >= p.m) break;
        output = output_at(tile, panel);
        __syncthreads();
        store_sums(tile, own_sums);
      }
      __syncthreads();
      if (!output.exists()) continue;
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
    output = output_at(0, panel);
    __syncthreads();
  }
}

struct NormParams : Gemv {
  void* normalised;
};

// For an x that does not fit into shared memory. A block takes a row.
template <class T>
__global__ void __launch_bounds__(kThreads) norm_kernel(const __grid_constant__ NormParams p) {
  __shared__ __align__(kVectorBytes) float warp_sums[2 * kWarps];
  using Vector = Packed<T>;
  const int vectors = p.k / kPerVector<T>;
  let_next_kernel_start();
  if (p.norm_weight && threadIdx.x * kLineVectors < vectors) {
    prefetch_to_l2(static_cast<const Vector*>(p.norm_weight) + threadIdx.x * kLineVectors);
  }
  wait_for_previous_kernel();
  normalise(p, Team(1, warp_sums), vectors,
            reinterpret_cast<const Vector*>(static_cast<const T*>(p.x) + blockIdx.x * p.x_stride),
            static_cast<Vector*>(p.normalised) + int64_t{blockIdx.x} * vectors,
            static_cast<const Vector*>(p.norm_weight), static_cast<const Vector*>(p.norm_bias));
}

// A small product takes half of each SM, and leaves the rest to the next kernel's loads. A large
// one takes all, or two of its blocks could share an SM while another has none.
void share_columns(const Device& device, Params& p) {
  constexpr int64_t kSmallBytesPerSm = 128 << 10;
  const int64_t bytes = (int64_t{2} << p.is_gated) * p.n * p.k;
  const int per_sm = bytes > device.sm_count * kSmallBytesPerSm ? 2 : 1;
  const int blocks = std::max(per_sm * device.sm_count, kMaxGemvLayers);
  for (p.block_columns = ceil_div(p.n, blocks);; ++p.block_columns) {
    for (int i = 0; i < kMaxGemvLayers; ++i) {
      const int columns = p.is_gated && i > 0 ? 0 : p.layers[i].columns;
      p.first_blocks[i + 1] = p.first_blocks[i] + ceil_div(columns, p.block_columns);
    }
    if (p.first_blocks[kMaxGemvLayers] <= blocks) return;
  }
}

Params plan(const Device& device, const Gemv& problem) {
  Params p{problem, 1};
  while (p.row_tiles * kTileRows < p.m) p.row_tiles *= 2;
  share_columns(device, p);

  // A thread adds up at most one sum of a panel, or two with a gate.
  const int tile_rows = std::min(p.m, kTileRows);
  int weight_rows = groups_for(p.row_tiles) * kGroupRows;
  while (2 * weight_rows * tile_rows <= kThreads && (weight_rows >> p.is_gated) < p.block_columns) {
    weight_rows *= 2;
  }
  p.panel_bits = __builtin_ctz(weight_rows >> p.is_gated);
  p.sums_stride = weight_rows + kSumsPadding;
  p.warp_sums = tile_rows * p.sums_stride;

  // Half a Hopper SM, which leaves room for the next kernel. Some other GPUs have no more than 99
  // KB.
  const int budget = device.arch == 90 ? hopper_shared_bytes(2) : 99 * 1024;
  const int sums_bytes = kWarps * p.warp_sums * sizeof(float);
  const int64_t x_bytes = p.m * (int64_t{p.k} + kInputPadding) * 2;
  const int64_t norm_bytes = ((p.norm_weight != nullptr) + (p.norm_bias != nullptr)) * 2ll * p.k;
  p.stages_x =
      p.row_tiles == 1 && sums_bytes + x_bytes + norm_bytes + kFewestStages * kStageBytes <= budget;
  const int other_bytes = sums_bytes + (p.stages_x ? x_bytes + norm_bytes : 0);
  p.stages = std::min((budget - other_bytes) / kStageBytes, kMostStages);
  p.sums_offset = p.stages * kStageBytes;
  p.x_offset = p.sums_offset + sums_bytes;
  p.norm_offset = p.x_offset + (p.stages_x ? x_bytes : 0);
  p.shared_bytes = p.sums_offset + other_bytes;
  return p;
}

bool normalises_apart(const Params& p) { return p.norm != GemvNorm::kNone && !p.stages_x; }

}  // namespace
}  // namespace tk::gemv

namespace tk {

size_t gemv_scratch_bytes(const Device& device, const Gemv& problem) {
  return normalises_apart(gemv::plan(device, problem)) ? size_t{2} * problem.m * problem.k : 0;
}

const char* launch_gemv(const Queue& queue, const Gemv& problem, void* scratch) {
  using namespace gemv;
  Params p = plan(queue.device, problem);
  with_half(p.dtype, [&](auto tag) {
    using T = typename decltype(tag)::Type;
    if (normalises_apart(p)) {
      launch_overlapping<norm_kernel<T>>(queue, {p.m, kThreads}, NormParams{problem, scratch});
      p.x = scratch;
      p.x_stride = p.k;
    }
    const Grid grid{p.first_blocks[kMaxGemvLayers], kThreads, p.shared_bytes};
    if (p.stages_x) return launch_overlapping<gemv_kernel<T, 1, true>>(queue, grid, p);
    with_index<4>(__builtin_ctz(p.row_tiles), [&](auto log) {
      launch_overlapping<gemv_kernel<T, 1 << decltype(log)::value, false>>(queue, grid, p);
    });
  });
  return normalises_apart(p) ? "gemv after a norm" : "gemv";
}

}  // namespace tk
