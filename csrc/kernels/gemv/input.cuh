// The rows of x, copied and normalised for the products that read them many times.
#pragma once

#include "kernels/gemv/copies.cuh"
#include "kernels/gemv/gemv.h"

namespace tk::gemv {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarpThreads;

// A lane multiplies kPieces adjacent vectors of x with one of the weight. Against bank conflicts,
// vector i of a row lies here. cp.async is several times slower if it parts a sector's two vectors.
template <int kPieces>
TK_DEVICE unsigned place_of(unsigned row, unsigned i) {
  return i ^ (kPieces == 4 ? i / 8 % 2 + row % 2 * 2 : row % kPieces);
}

// For a whole block. Starts to copy them into shared memory.
TK_DEVICE void copy_vectors(void* target, const void* source, int count) {
#pragma unroll 1
  for (int i = threadIdx.x; i < count; i += kThreads) {
    copy_vector(shared_address(target) + i * kVectorBytes, static_cast<const uint4*>(source) + i);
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
template <int kPieces, class T>
TK_DEVICE void normalise(const Gemv& p, const Team& team, int vectors, const Packed<T>* source,
                         Packed<T>* target, const Packed<T>* weight, const Packed<T>* bias) {
  constexpr int kWidth = kPerVector<T>;
  const auto sum_of = [&](int set, auto function) {
    float sums[2] = {};
#pragma unroll 1
    for (int i = team.member; i < vectors; i += team.threads) {
      const Packed<T> x = source[place_of<kPieces>(team.index, i)];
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
    const Packed<T> x = source[place_of<kPieces>(team.index, i)],
                    shift = p.norm_bias ? bias[i] : Packed<T>{};
    const Packed<T> gain = p.norm_weight ? weight[i] : Packed<T>{};
    float values[kWidth];
#pragma unroll
    for (int j = 0; j < kWidth; ++j) {
      values[j] = (x[j] - mean) * scale * (gain[j] + offset) + shift[j];
    }
    target[place_of<kPieces>(team.index, i)] = Packed<T>::from(values);
  }
}

}  // namespace tk::gemv
