#include "kernels/common/launch.cuh"
#include "kernels/common/numeric.cuh"
#include "kernels/loss/loss.h"

namespace tk {
namespace {

constexpr int kThreads = 256, kWidth = 4, kLoads = 2;
constexpr int kPerBlock = kThreads * kWidth * kLoads;

struct Params {
  const float *values, *scale;
  void* out;
  int64_t count;
};

template <class T>
__global__ void __launch_bounds__(kThreads) scale_and_round(const __grid_constant__ Params params) {
  const int64_t first = int64_t{blockIdx.x} * kPerBlock;
  const float* values = params.values + first;
  T* out = static_cast<T*>(params.out) + first;
  let_next_kernel_start();
  wait_for_previous_kernel();
  const float scale = params.scale != nullptr ? *params.scale : 1;
  const int count = min(params.count - first, int64_t{kPerBlock});
  if (count < kPerBlock || !is_vector_aligned(values) || !is_vector_aligned(out)) {
    for (int i = threadIdx.x; i < count; i += kThreads) out[i] = static_cast<T>(scale * values[i]);
    return;
  }
  Vector<float, kWidth> loaded[kLoads];
#pragma unroll
  for (int i = 0; i < kLoads; ++i) {
    loaded[i] = reinterpret_cast<const Vector<float, kWidth>*>(values)[i * kThreads + threadIdx.x];
  }
#pragma unroll
  for (int i = 0; i < kLoads; ++i) {
    for (float& value : loaded[i].values) value *= scale;
    reinterpret_cast<Vector<T, kWidth>*>(out)[i * kThreads + threadIdx.x] =
        round_to<T>(loaded[i].values);
  }
}

}  // namespace

void launch_scale_and_round(const Queue& queue, const float* values, const float* scale, void* out,
                            DType dtype, int64_t count) {
  const Params params{values, scale, out, count};
  const Grid grid{ceil_div(count, kPerBlock), kThreads};
  if (dtype == DType::kFloat16) {
    launch<scale_and_round<__half>>(queue, grid, params);
  } else if (dtype == DType::kBFloat16) {
    launch<scale_and_round<__nv_bfloat16>>(queue, grid, params);
  } else {
    launch<scale_and_round<float>>(queue, grid, params);
  }
}

}  // namespace tk
