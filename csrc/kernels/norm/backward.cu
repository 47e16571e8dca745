// The one-pass backward. Blocks are persistent, and a thread keeps its columns from row to row, so
// the parameters' gradients add up in its registers. That leaves too few for the rows on their way
// from DRAM, which go through a ring in shared memory instead. A thread reads only what it copied
// there itself, so the ring needs no barrier.
#include "kernels/common/launch.cuh"
#include "kernels/fp8/trailing.cuh"
#include "kernels/norm/access.cuh"
#include "kernels/norm/launchers.h"
#include "kernels/norm/row.cuh"

namespace tk::norm {
namespace {

struct Params : RowParams {
  Rows grad, x, weight, grad_sum, grad_x, grad_copy;
  Partials partials;
  int stages, blocks;  // Any further blocks transpose the copy in FP8.
  fp8::TrailedRows rounded;
};

// Waits for all but the latest `pending` groups of copies. The instruction takes a constant.
template <int kMost = kMaxStages - 1>
TK_DEVICE void wait_for_all_but(int pending) {
  if (kMost == 0 || pending == kMost) {
    wait_for_copies<kMost>();
  } else if constexpr (kMost > 0) {
    wait_for_all_but<kMost - 1>(pending);
  }
}

// A row of floats in shared memory. A vector's are split into planes of four, so that
// neighbouring threads use different banks.
template <class T>
struct FloatRow {
  static constexpr int kPlanes = kPerVector<T> / 4;
  float4* data;
  int vectors;

  TK_DEVICE void load(int vector, float (&values)[kPerVector<T>]) const {
#pragma unroll
    for (int plane = 0; plane < kPlanes; ++plane) {
      const float4 four = data[plane * vectors + vector];
      memcpy(values + 4 * plane, &four, sizeof(four));
    }
  }

  TK_DEVICE void store(int vector, const float (&values)[kPerVector<T>]) const {
#pragma unroll
    for (int plane = 0; plane < kPlanes; ++plane) {
      const float* four = values + 4 * plane;
      data[plane * vectors + vector] = {four[0], four[1], four[2], four[3]};
    }
  }
};

template <class T>
TK_DEVICE void stage_weights(const Params& params, FloatRow<T> weights) {
#pragma unroll 1
  for (int vector = threadIdx.x; vector < weights.vectors; vector += blockDim.x) {
    float values[kPerVector<T>] = {};
    if (params.weight.data) load_packed(params.weight.data, params.weight.dtype, vector, values);
#pragma unroll
    for (float& value : values) value += params.weight.data ? params.norm.weight_offset : 1;
    weights.store(vector, values);
  }
  __syncthreads();
}

template <class T>
using ColumnSums = float[kMaxVectors][kPerVector<T>];

// Adds the groups' sums in order, into this block's row of `partials`.
template <class T>
TK_DEVICE void write_partials(const Params& params, const RowGroup<true>& group,
                              const ColumnSums<T>& sums, float4* buffer, float* partials) {
  constexpr int kPlanes = FloatRow<T>::kPlanes;
  const int fours = static_cast<int>(params.norm.width) / 4, vectors = fours / kPlanes;
  const FloatRow<T> own{buffer + group.slot * fours, vectors};
  __syncthreads();
  Share{group.lane, group.size, vectors}.for_each(
      [&](int i, int vector) { own.store(vector, sums[i]); });
  __syncthreads();
#pragma unroll 1
  for (int four = threadIdx.x; four < fours; four += blockDim.x) {
    const float4* terms = buffer + four % kPlanes * vectors + four / kPlanes;
    float4 total{};
#pragma unroll 2
    for (int slot = 0; slot < params.rows_per_block; ++slot) {
      const float4 term = terms[slot * fours];
      total = {total.x + term.x, total.y + term.y, total.z + term.z, total.w + term.w};
    }
    reinterpret_cast<float4*>(partials)[int64_t{blockIdx.x} * fours + four] = total;
  }
}

// One row's place in the ring.
template <class T>
struct Stage {
  Packed<T>* data;
  int vectors;

  TK_DEVICE Packed<T>& x(int vector) const { return data[vector]; }
  TK_DEVICE Packed<T>& grad(int vector) const { return data[vectors + vector]; }
  TK_DEVICE Packed<T>& grad_sum(int vector) const { return data[2 * vectors + vector]; }

  TK_DEVICE void fetch(const Params& params, int64_t row, Share share) const {
    const char *xs = params.x[row], *grads = params.grad[row], *sums = params.grad_sum[row];
    share.for_each([&](int, int vector) {
      copy_async(&x(vector), xs + vector * kVectorBytes);
      copy_async(&grad(vector), grads + vector * kVectorBytes);
      if (params.grad_sum.data) copy_async(&grad_sum(vector), sums + vector * kVectorBytes);
    });
    commit_copies();
  }
};

// Makes the compiler read shared memory again, instead of keeping a row in registers.
TK_DEVICE void forget_loads() { asm volatile("" ::: "memory"); }

template <class T, bool kCentered>
TK_DEVICE void differentiate_row(const Params& params, RowGroup<true>& group, int64_t row,
                                 Share share, Stage<T> stage, FloatRow<T> weights,
                                 ColumnSums<T>& weight_sums, ColumnSums<T>& bias_sums) {
  constexpr int kCount = kPerVector<T>;
  Statistics<kCentered> statistics;
  if constexpr (kCentered) {
    float total[1] = {};
    share.for_each([&](int, int vector) {
      const Packed<T> x = stage.x(vector);
#pragma unroll
      for (int j = 0; j < kCount; ++j) total[0] += x[j];
    });
    group.sum(total);
    statistics.start(params, total[0]);
    forget_loads();
  }

  GradientSums<kCentered> sums;
  share.for_each([&](int, int vector) {
    const Packed<T> x = stage.x(vector), grad = stage.grad(vector);
    float weight[kCount];
    weights.load(vector, weight);
#pragma unroll
    for (int j = 0; j < kCount; ++j) sums.add(statistics.deviation(x[j]), grad[j] * weight[j]);
  });
  group.sum(sums.values);
  const Projection projection = finish<T>(params, sums, statistics);
  forget_loads();

  share.for_each([&](int i, int vector) {
    const Packed<T> x = stage.x(vector), grad = stage.grad(vector);
    float weight[kCount], values[kCount];
    weights.load(vector, weight);
#pragma unroll
    for (int j = 0; j < kCount; ++j) {
      const float normalized = statistics.normalize(x[j]);
      values[j] = projection.apply(grad[j] * weight[j], normalized) * statistics.scale;
      if (params.partials.weight) weight_sums[i][j] += grad[j] * normalized;
      if (kCentered && params.partials.bias) bias_sums[i][j] += grad[j];
    }
    if (params.grad_sum.data) {
      const Packed<T> grad_sum = stage.grad_sum(vector);
#pragma unroll
      for (int j = 0; j < kCount; ++j) values[j] += grad_sum[j];
    }
    const Packed<T> rounded = Packed<T>::from(values);
    if (params.grad_x.data) reinterpret_cast<Packed<T>*>(params.grad_x[row])[vector] = rounded;
    if (params.rounded.plain) stage.x(vector) = rounded;
    if constexpr (sizeof(T) == 4) {
      if (params.grad_copy.data) {
        store_packed(params.grad_copy[row], params.grad_copy.dtype, vector, values);
      }
    }
  });
}

// The gradient has taken the place of x. Here it needs no register beside the parameters' sums.
template <class T>
TK_DEVICE void quantize_row(const Params& params, int64_t row, Share share, Stage<T> stage) {
#if __CUDA_ARCH__ >= 900
  const int vectors = round_up(share.end, kWarpSize);
#pragma unroll 2
  for (int vector = share.lane; vector < vectors; vector += share.stride) {
    float values[kPerVector<T>] = {};
    if (vector < share.end) Packed<T>(stage.x(vector)).unpack(values);
    fp8::store_piece(params.rounded.plain, row, vector, values);
  }
#endif
}

// These blocks take the SMs that the others leave. The last rows are still in L2, so go first.
TK_DEVICE void transpose_rounded(const Params& params, fp8::Tile* tiles) {
#if __CUDA_ARCH__ >= 900
  const int warp = threadIdx.x / kWarpSize, warps = min(blockDim.x / kWarpSize, kTrailingWarps);
  const int blocks = gridDim.x - params.blocks, across = params.rounded.plain.blocks;
  const int last = params.rounded.transposed.blocks * across - 1;
  if (warp >= warps) return;
#pragma unroll 1
  for (int index = last - warp * blocks - (blockIdx.x - params.blocks); index >= 0;
       index -= warps * blocks) {
    fp8::trail(params.rounded, params.norm.rows, params.threads_per_row.value() / kWarpSize,
               index / across, index % across, tiles[warp], threadIdx.x % kWarpSize, kWarpSize,
               /*barrier=*/warp);
    __syncwarp();
  }
#endif
}

template <class T, bool kCentered>
__global__ void __launch_bounds__(kMaxThreads, 1)
    norm_backward_kernel(const __grid_constant__ Params params) {
  extern __shared__ float4 shared[];
  const int vectors = static_cast<int>(params.norm.width) / kPerVector<T>;
  RowGroup<true> group(params, shared);
  const FloatRow<T> weights{shared + kExchangeBytes / sizeof(float4), vectors};
  float4* ring = weights.data + vectors * weights.kPlanes;
  const auto stage_at = [&](int index) {
    const int size = (params.grad_sum.data ? 3 : 2) * vectors;
    return Stage<T>{
        reinterpret_cast<Packed<T>*>(ring) + (group.slot * params.stages + index) * size, vectors};
  };
  const auto share_of = [&](int64_t row) {
    return Share{group.lane, group.size, row < params.norm.rows ? vectors : 0};
  };
  // Blocks take turns, so that at any time they all read one region of memory.
  const int64_t step = int64_t{params.blocks} * params.rows_per_block;
  const int64_t first = int64_t{blockIdx.x} * params.rows_per_block + group.slot;
  int64_t row = first;
  let_next_kernel_start();
  wait_for_previous_kernel();
  if (blockIdx.x >= params.blocks)
    return transpose_rounded(params, reinterpret_cast<fp8::Tile*>(shared));

#pragma unroll 1
  for (int index = 0; index < params.stages; ++index) {
    stage_at(index).fetch(params, row + index * step, share_of(row + index * step));
  }
  stage_weights(params, weights);

  ColumnSums<T> weight_sums = {}, bias_sums = {};
#pragma unroll 1
  for (int index = 0; row - group.slot < params.norm.rows; row += step) {
    const Stage<T> stage = stage_at(index);
    wait_for_all_but(params.stages - 1);
    differentiate_row<T, kCentered>(params, group, row, share_of(row), stage, weights, weight_sums,
                                    bias_sums);
    if (params.rounded.plain) quantize_row(params, row, share_of(row), stage);
    const int64_t next = row + params.stages * step;
    stage.fetch(params, next, share_of(next));
    if (++index == params.stages) index = 0;
  }

#if __CUDA_ARCH__ >= 900
  // All at once: a fence after each row costs more than an earlier start saves.
  fp8::publish(params.rounded, first, params.norm.rows, step);
#endif
  // Every copy that was started has been used, so the ring is free.
  if (params.partials.weight) {
    write_partials<T>(params, group, weight_sums, ring, params.partials.weight);
  }
  if (kCentered && params.partials.bias) {
    write_partials<T>(params, group, bias_sums, ring, params.partials.bias);
  }
}

}  // namespace

void launch_one_pass(const Queue& queue, const Backward& problem, const Plan& plan,
                     Partials partials) {
  const Params params{{problem.norm, plan},
                      problem.grad,
                      problem.x,
                      problem.weight,
                      problem.grad_sum,
                      problem.grad_x,
                      problem.grad_copy,
                      partials,
                      plan.stages,
                      static_cast<int>(plan.blocks),
                      problem.rounded};
  const Grid grid{plan.blocks + plan.trailing_blocks, plan.threads(), plan.shared_bytes};
  with_type(problem.x.dtype, [&](auto tag) {
    using T = typename decltype(tag)::Type;
    if (problem.norm.centered) {
      launch<norm_backward_kernel<T, true>>(queue, grid, params);
    } else {
      launch<norm_backward_kernel<T, false>>(queue, grid, params);
    }
  });
}

}  // namespace tk::norm
