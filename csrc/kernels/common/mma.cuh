// What the kernels of a decoding step share. They run on every GPU from sm_80 on.
#pragma once

#include "kernels/common/launch.cuh"
#include "kernels/common/packed.cuh"
#include "kernels/sm90/warp.cuh"

namespace tk {

using sm90::kAllLanes;
using sm90::kWarpThreads;
using sm90::prefetch_to_l2;

// sums (16 x 8) += a (16 x 16) @ b (16 x 8). Any order of K will do if both operands have it, so a
// thread feeds two of these from one 16-byte load of each row, with no shuffle and no ldmatrix.
template <class Half>
TK_DEVICE void mma(float (&sums)[4], uint4 a, uint2 b) {
#define TK_MMA(type)                                                         \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])           \
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y))
  if constexpr (std::is_same_v<Half, __half>) {
    TK_MMA("f16");
  } else {
    TK_MMA("bf16");
  }
#undef TK_MMA
}

// 32 steps of K. Lane l has 8 of them, of rows l / 4 and l / 4 + 8 of a and of column l / 4 of b.
template <class Half>
TK_DEVICE void mma_vectors(float (&sums)[4], uint4 upper, uint4 lower, uint4 b) {
  mma<Half>(sums, {upper.x, lower.x, upper.y, lower.y}, {b.x, b.y});
  mma<Half>(sums, {upper.z, lower.z, upper.w, lower.w}, {b.z, b.w});
}

TK_DEVICE uint4 vector_or_zeros(const void* address, bool exists) {
  return exists ? *static_cast<const uint4*>(address) : uint4{};
}

TK_DEVICE float warp_sum(float value) {
#pragma unroll
  for (int step = kWarpThreads / 2; step > 0; step /= 2) {
    value += __shfl_xor_sync(kAllLanes, value, step);
  }
  return value;
}

template <class Function>
void with_half(DType dtype, Function&& function) {
  dtype == DType::kFloat16 ? function(TypeTag<__half>{}) : function(TypeTag<__nv_bfloat16>{});
}

// Two kernels overlap on an SM only if they divide its memory between L1 and shared memory alike.
template <auto kKernel, class Params>
void launch_overlapping(const Queue& queue, const Grid& grid, const Params& params) {
  check(cudaFuncSetAttribute(kKernel, cudaFuncAttributePreferredSharedMemoryCarveout,
                             cudaSharedmemCarveoutMaxShared),
        "choosing the size of shared memory");
  launch<kKernel>(queue, grid, params);
}

}  // namespace tk
