// The threads that share a row, and the statistics that they compute together.
#pragma once

#include "kernels/common/numeric.cuh"
#include "kernels/norm/plan.h"

namespace tk::norm {

// What every kernel needs to know of the problem and the plan.
struct RowParams {
  RowParams(const Norm& norm, const Plan& plan)
      : norm(norm),
        inverse_width(static_cast<float>(1.0 / norm.width)),
        threads_per_row(plan.threads_per_row),
        rows_per_block(plan.rows_per_block) {}

  Norm norm;
  float inverse_width;
  Divisor threads_per_row;
  int rows_per_block;
};

// With kSharesBlock, a block may hold several groups of more than a warp. Each then has a named
// barrier, which is not the default because an SM has few of them to give to its blocks.
template <bool kSharesBlock = false>
class RowGroup {
 public:
  // `exchange` is kExchangeBytes of shared memory.
  TK_DEVICE RowGroup(const RowParams& params, float4* exchange)
      : size(params.threads_per_row.value()),
        slot(params.threads_per_row.quotient(threadIdx.x)),
        lane(threadIdx.x - slot * size),
        exchange_(exchange) {}

  // Replaces each value with its sum over the group, which has the same bits in every thread.
  // Whole warps must call it, even where some of their groups have no row.
  template <int kCount>
  TK_DEVICE void sum(float (&values)[kCount]) {
#pragma unroll
    for (int distance = 1; distance < kWarpSize; distance *= 2) {
      if (distance >= size) return;
#pragma unroll
      for (float& value : values) value += __shfl_xor_sync(~0u, value, distance);
    }
    if (size == kWarpSize) return;

    // Two sets take turns, so that one barrier is enough.
    set_ ^= kMaxThreads / kWarpSize;
    const unsigned warps = static_cast<unsigned>(size) / kWarpSize;
    using Sums = Vector<float, kCount>;
    Sums* by_warp = reinterpret_cast<Sums*>(exchange_ + set_ + slot * warps);
    if (threadIdx.x % kWarpSize == 0) {
      by_warp[static_cast<unsigned>(lane) / kWarpSize] = round_to<float>(values);
    }
    if constexpr (kSharesBlock) {
      asm volatile("bar.sync %0, %1;" ::"r"(slot + 1), "r"(size) : "memory");
    } else {
      __syncthreads();
    }
    // Every run of kMaxThreads / kWarpSize lanes adds them all.
    const unsigned source = threadIdx.x % (kMaxThreads / kWarpSize);
    Sums sums{};
    if (source < warps) sums = by_warp[source];
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      values[i] = sums.values[i];
#pragma unroll
      for (int distance = 1; distance < kMaxThreads / kWarpSize; distance *= 2) {
        values[i] += __shfl_xor_sync(~0u, values[i], distance);
      }
    }
  }

  const int size;  // in threads
  const int slot;  // among the block's groups
  const int lane;  // within the group

 private:
  float4* exchange_;
  int set_ = 0;
};

// A thread's vectors of one row: lane, lane + stride, ... while they lie below `end`.
struct Share {
  int lane, stride, end;

  template <class Function>
  TK_DEVICE void for_each(Function&& function) const {
#pragma unroll
    for (int i = 0; i < kMaxVectors; ++i) {
      if (lane + i * stride < end) function(i, lane + i * stride);
    }
  }
};

// The variance is taken about a first estimate of the mean, so nothing cancels. The same pass
// measures that estimate's error, which matters when a row lies far from zero.
template <bool kCentered>
struct alignas(kVectorBytes) Statistics {
  float estimate = 0;
  float error = 0;
  float scale = 0;  // 1 / sqrt(variance + eps)

  // Takes the row's sum. The product must not be fused into only some of the subtractions.
  TK_DEVICE void start(const RowParams& params, float total) {
    estimate = __fmul_rn(total, params.inverse_width);
  }

  TK_DEVICE float deviation(float x) const { return kCentered ? x - estimate : x; }
  TK_DEVICE float normalize(float x) const {
    return kCentered ? fmaf(deviation(x), scale, -error * scale) : x * scale;
  }

  // Takes the row's sums of deviations and of their squares. T is the precision that is needed.
  template <class T>
  TK_DEVICE void finish(const RowParams& params, float deviations, float squares) {
    float variance = squares * params.inverse_width;
    if constexpr (kCentered) {
      error = __fmul_rn(deviations, params.inverse_width);
      variance -= error * error;
      if (variance < 0) variance = 0;  // fmaxf would drop a NaN
    }
    variance += params.norm.eps;
    scale = sizeof(T) == 2 ? rsqrtf(variance) : __frsqrt_rn(variance);
  }
};

// The sums from which a row's gradient follows. `scaled` is the incoming gradient times the weight.
template <bool kCentered>
struct GradientSums {
  enum { kSquares, kProducts, kDeviations, kScaled };
  float values[kCentered ? 4 : 2] = {};

  TK_DEVICE void add(float deviation, float scaled) {
    values[kSquares] += deviation * deviation;
    values[kProducts] += deviation * scaled;
    if constexpr (kCentered) {
      values[kDeviations] += deviation;
      values[kScaled] += scaled;
    }
  }
};

// Removes from a gradient its parts along the constant row and along the normalised one.
struct Projection {
  float constant = 0, normalized = 0;

  TK_DEVICE float apply(float scaled, float normalized_x) const {
    return scaled - constant - normalized_x * normalized;
  }
};

// Completes `statistics` from the sums over a whole row.
template <class T, bool kCentered>
TK_DEVICE Projection finish(const RowParams& params, const GradientSums<kCentered>& sums,
                            Statistics<kCentered>& statistics) {
  Projection projection;
  float product = sums.values[sums.kProducts] * params.inverse_width;
  if constexpr (kCentered) {
    statistics.template finish<T>(params, sums.values[sums.kDeviations],
                                  sums.values[sums.kSquares]);
    projection.constant = sums.values[sums.kScaled] * params.inverse_width;
    product -= statistics.error * projection.constant;
  } else {
    statistics.template finish<T>(params, 0, sums.values[sums.kSquares]);
  }
  projection.normalized = product * statistics.scale;
  return projection;
}

}  // namespace tk::norm
