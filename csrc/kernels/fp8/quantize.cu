// Every step is one correctly rounded operation of the reference, so the two give the same bits.
#include <cuda_fp8.h>

#include <cfloat>

#include "kernels/common/launch.cuh"
#include "kernels/common/packed.cuh"
#include "kernels/fp8/quantize.h"

namespace tk::quantize {
namespace {

constexpr float kInverseLargestFloat8 = static_cast<float>(1.0 / 448);

struct Params {
  Problem problem;
  int64_t accesses;  // in a row
  Divisor threads_per_row, parts;
  int rows_per_block;
  float* peaks;  // one for each part of each row
};

TK_DEVICE float max_or_nan(float x, float y) {
  float larger;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(larger) : "f"(x), "f"(y));
  return larger;
}

// Over each group of `threads`: a power of two up to a warp, or the whole block. Call it only once.
TK_DEVICE float largest_among(int threads, float peak) {
  __shared__ float by_warp[kMaxThreads / kWarpSize];
  const auto within_warp = [&] {
#pragma unroll
    for (int distance = 1; distance < kWarpSize; distance *= 2) {
      if (distance < threads) peak = max_or_nan(peak, __shfl_xor_sync(~0u, peak, distance));
    }
  };
  within_warp();
  if (threads <= kWarpSize) return peak;
  const int lane = threadIdx.x % kWarpSize;
  if (lane == 0) by_warp[threadIdx.x / kWarpSize] = peak;
  __syncthreads();
  peak = lane * kWarpSize < threads ? by_warp[lane] : 0;
  within_warp();
  return peak;
}

// The lower bound keeps the reciprocal finite.
TK_DEVICE float scale_for(float peak) {
  return peak == 0 ? 1 : max_or_nan(peak * kInverseLargestFloat8, FLT_MIN);
}

// A thread's accesses first, first + stride, ... of one row, where they lie below `end`.
template <class T, int kWidth, class Index>
class Piece {
 public:
  using Access = Packed<T, kWidth>;

  TK_DEVICE Piece(const Problem& problem, int64_t row, Index first, int stride, Index end)
      : q_(problem.q + row * problem.q_pitch), first_(first), end_(end), stride_(stride) {
    const auto* x = reinterpret_cast<const Access*>(problem.x + row * problem.x_pitch * sizeof(T));
    for_each([&](int i, Index at) { held_[i] = x[at]; });
  }

  TK_DEVICE float peak() const {
    float peak = 0;
#pragma unroll
    for (const Access& access : held_) {
#pragma unroll
      for (int j = 0; j < kWidth; ++j) peak = max_or_nan(peak, fabsf(access[j]));
    }
    return peak;
  }

  // The conversion saturates. It is one instruction for two values from sm_89 on.
  TK_DEVICE void write(float factor) const {
    for_each([&](int i, Index at) {
      if constexpr (kWidth == 1) {
        q_[at] = __nv_cvt_float_to_fp8(held_[i][0] * factor, __NV_SATFINITE, __NV_E4M3);
      } else {
        Vector<__nv_fp8x2_storage_t, kWidth / 2> pairs;
#pragma unroll
        for (int j = 0; j < kWidth; j += 2) {
          const float2 pair{held_[i][j] * factor, held_[i][j + 1] * factor};
          pairs.values[j / 2] = __nv_cvt_float2_to_fp8x2(pair, __NV_SATFINITE, __NV_E4M3);
        }
        reinterpret_cast<decltype(pairs)*>(q_)[at] = pairs;
      }
    });
  }

 private:
  template <class Function>
  TK_DEVICE void for_each(Function&& function) const {
#pragma unroll
    for (int i = 0; i < kAccessesPerThread; ++i) {
      if (first_ + i * stride_ < end_) function(i, first_ + i * stride_);
    }
  }

  char* q_;
  Index first_, end_;
  int stride_;
  Access held_[kAccessesPerThread] = {};
};

template <class T, int kWidth>
__global__ void __launch_bounds__(kMaxThreads)
    quantize_rows_kernel(const __grid_constant__ Params params) {
  const Problem& problem = params.problem;
  const int threads = params.threads_per_row.value();
  const int lane = params.threads_per_row.remainder(threadIdx.x);
  // Last rows first: the previous kernel left those in L2, and the next starts with the first.
  const int64_t row = int64_t{gridDim.x - 1 - blockIdx.x} * params.rows_per_block +
                      params.threads_per_row.quotient(threadIdx.x);
  const int end = row < problem.rows ? params.accesses : 0;
  let_next_kernel_start();
  wait_for_previous_kernel();

  const Piece<T, kWidth, int> piece(problem, row, lane, threads, end);
  const float scale = scale_for(largest_among(threads, piece.peak()));
  piece.write(__frcp_rn(scale));
  if (lane == 0 && end > 0) problem.scales[row * problem.scale_pitch] = scale;
}

// The parts of a long row take turns, each with this many accesses.
constexpr int kTurn = kUsualThreads * kAccessesPerThread;

template <class T, int kWidth>
__global__ void __launch_bounds__(kUsualThreads)
    quantize_peaks_kernel(const __grid_constant__ Params params) {
  const int row = params.parts.quotient(blockIdx.x), part = params.parts.remainder(blockIdx.x);
  const int step = params.parts.value() * kTurn;
  let_next_kernel_start();
  wait_for_previous_kernel();

  float peak = 0;
#pragma unroll 1
  for (int64_t first = part * kTurn + threadIdx.x; first < params.accesses; first += step) {
    const Piece<T, kWidth, int64_t> piece(params.problem, row, first, kUsualThreads,
                                          params.accesses);
    peak = max_or_nan(peak, piece.peak());
  }
  peak = largest_among(kUsualThreads, peak);
  if (threadIdx.x == 0) params.peaks[blockIdx.x] = peak;
}

// Runs the other way, to start on what the first pass left in L2.
template <class T, int kWidth>
__global__ void __launch_bounds__(kUsualThreads)
    quantize_parts_kernel(const __grid_constant__ Params params) {
  const Problem& problem = params.problem;
  const int block = gridDim.x - 1 - blockIdx.x, parts = params.parts.value();
  const int row = params.parts.quotient(block), part = params.parts.remainder(block);
  const int step = parts * kTurn;
  const int64_t last = (params.accesses - 1) / step * step + part * kTurn + threadIdx.x;
  let_next_kernel_start();
  wait_for_previous_kernel();

  float peak = 0;
  for (int i = threadIdx.x; i < parts; i += kUsualThreads) {
    peak = max_or_nan(peak, params.peaks[row * parts + i]);
  }
  const float scale = scale_for(largest_among(kUsualThreads, peak)), factor = __frcp_rn(scale);
  if (part == 0 && threadIdx.x == 0) problem.scales[row * problem.scale_pitch] = scale;
#pragma unroll 1
  for (int64_t first = last; first >= 0; first -= step) {
    Piece<T, kWidth, int64_t>(problem, row, first, kUsualThreads, params.accesses).write(factor);
  }
}

}  // namespace

void run(const Queue& queue, const Problem& problem, const Plan& plan, char* scratch) {
  const Params params{problem,
                      problem.columns / plan.width,
                      Divisor(plan.threads_per_row),
                      Divisor(plan.parts),
                      plan.threads / plan.threads_per_row,
                      reinterpret_cast<float*>(scratch)};
  const Grid grid{plan.blocks, plan.threads};
  with_access(problem.dtype, plan.width, [&](auto tag, auto width) {
    using T = typename decltype(tag)::Type;
    constexpr int kWidth = decltype(width)::value;
    if (plan.is_one_pass) return launch<quantize_rows_kernel<T, kWidth>>(queue, grid, params);
    launch<quantize_peaks_kernel<T, kWidth>>(queue, grid, params);
    launch<quantize_parts_kernel<T, kWidth>>(queue, grid, params);
  });
}

}  // namespace tk::quantize
