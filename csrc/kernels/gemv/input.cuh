// The rows of x, copied and normalised for the products that read them many times.
#pragma once

#include "kernels/common/mma.cuh"
#include "kernels/gemv/gemv.h"

namespace tk::gemv {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarpThreads;

TK_DEVICE uint32_t shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

TK_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int kLeft>
TK_DEVICE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kLeft) : "memory");
}

// Starts to copy the vectors `first`, `first + step` and so on into shared memory.
TK_DEVICE void copy_vectors(void* target, const void* source, int first, int step, int end) {
#pragma unroll 1
  for (int i = first; i < end; i += step) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(target) +
                                                                   i * kVectorBytes),
                 "l"(static_cast<const uint4*>(source) + i)
                 : "memory");
  }
}

// The warps that work on one row. Every team of the block calls `sum` at the same time.
struct Team {
  int index, member, threads;
  float* warp_sums;  // two sets of kWarps, in shared memory

  TK_DEVICE Team(int rows, float* memory) : warp_sums(memory) {
    const int bits = __clz(rows - 1) - __clz(kThreads - 1);
    threads = 1 << bits;
    index = threadIdx.x >> bits;
    member = threadIdx.x & (threads - 1);
  }

  TK_DEVICE float sum(float value, int set) const {
    float* sums = warp_sums + set * kWarps;
    sums[threadIdx.x / kWarpThreads] = warp_sum(value);
    __syncthreads();
    const auto all = *reinterpret_cast<const Packed<float, kWarps>*>(sums);
    const unsigned first = index * threads;
    float totals[2] = {};
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) {
      if (warp * kWarpThreads - first < threads) totals[warp % 2] += all[warp];
    }
    return totals[0] + totals[1];
  }
};

// A team without a row has no vectors. `source` may be `target`.
template <class T>
TK_DEVICE void normalise(const Gemv& p, const Team& team, int vectors, const Packed<T>* source,
                         Packed<T>* target, const Packed<T>* weight, const Packed<T>* bias) {
  constexpr int kWidth = kPerVector<T>;
  const auto sum_of = [&](int set, auto function) {
    float sums[2] = {};
#pragma unroll 1
    for (int i = team.member; i < vectors; i += team.threads) {
      const Packed<T> x = source[i];
#pragma unroll
      for (int j = 0; j < kWidth; ++j) sums[j % 2] += function(x[j]);
    }
    return team.sum(sums[0] + sums[1], set);
  };
  const float mean = p.norm == GemvNorm::kLayer ? sum_of(0, [](float x) { return x; }) / p.k : 0;
  const float squares = sum_of(1, [&](float x) { return (x - mean) * (x - mean); });
  const float scale = rsqrtf(__fdividef(squares, p.k) + p.eps);
  const float offset = p.norm_weight ? p.weight_offset : 1;
#pragma unroll 1
  for (int i = team.member; i < vectors; i += team.threads) {
    const Packed<T> x = source[i], shift = p.norm_bias ? bias[i] : Packed<T>{};
    const Packed<T> gain = p.norm_weight ? weight[i] : Packed<T>{};
    float values[kWidth];
#pragma unroll
    for (int j = 0; j < kWidth; ++j) {
      values[j] = (x[j] - mean) * scale * (gain[j] + offset) + shift[j];
    }
    target[i] = Packed<T>::from(values);
  }
}

}  // namespace tk::gemv
