// Runs a plan, and adds up the partial gradients that its kernels leave.
#include "kernels/common/launch.cuh"
#include "kernels/norm/access.cuh"
#include "kernels/norm/launchers.h"
#include "kernels/norm/norm.h"

namespace tk::norm {
namespace {

// A block takes a warp's width of columns, and its warps share the rows. Up to kWarps * kBatch
// rows, which covers one for each SM, all loads are in flight at once.
constexpr int kWarps = 16;
constexpr int kBatch = 10;

struct FinishParams {
  struct Gradient {
    const float* partials;
    Matrix out;
  } gradients[2];
  int64_t width, blocks_per_gradient;
  int partial_rows;
};

__global__ void __launch_bounds__(kWarps* kWarpSize)
    norm_finish_kernel(const __grid_constant__ FinishParams params) {
  __shared__ float by_warp[kWarps][kWarpSize];
  const int warp = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;
  const int which = blockIdx.x >= params.blocks_per_gradient;
  const auto& [partials, out] = params.gradients[which];
  const int64_t column = (blockIdx.x - which * params.blocks_per_gradient) * kWarpSize + lane;
  const int rows = column < params.width ? params.partial_rows : 0;
  let_next_kernel_start();
  wait_for_previous_kernel();

  float total = 0;
#pragma unroll 1
  for (int first = warp; first < rows; first += kWarps * kBatch) {
    float terms[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int row = first + i * kWarps;
      terms[i] = row < rows ? partials[row * params.width + column] : 0;
    }
#pragma unroll
    for (int i = 1; i < kBatch; ++i) terms[0] += terms[i];
    total += terms[0];
  }
  by_warp[warp][lane] = total;
  __syncthreads();
  if (warp > 0 || column >= params.width) return;

  // In floats, these last additions would make most of the rounding error.
  double sum = 0;
#pragma unroll
  for (int i = 0; i < kWarps; ++i) sum += by_warp[i][lane];
  char* const data = out.data;
  const int64_t offset = column_offset(out, column);
  with_type(out.dtype, [&](auto tag) {
    using T = typename decltype(tag)::Type;
    reinterpret_cast<T*>(data)[offset] = static_cast<T>(static_cast<float>(sum));
  });
}

}  // namespace

void run(const Queue& queue, const Forward& problem, const Plan& plan) {
  if (plan.kernel == Kernel::kOnePass) {
    launch_one_pass(queue, problem, plan);
  } else {
    launch_general(queue, problem, plan);
  }
}

void run(const Queue& queue, const Backward& problem, const Plan& plan, char* scratch) {
  const int64_t width = problem.norm.width;
  FinishParams finish{{}, width, ceil_div(width, kWarpSize), plan.partial_rows};
  int count = 0;
  const auto reserve = [&](const Matrix& gradient) -> float* {
    if (gradient.data == nullptr) return nullptr;
    float* partials = reinterpret_cast<float*>(scratch) + count * width * plan.partial_rows;
    finish.gradients[count++] = {partials, gradient};
    return partials;
  };
  const Partials partials{reserve(problem.grad_weight), reserve(problem.grad_bias)};

  if (problem.norm.rows > 0 && plan.kernel == Kernel::kOnePass) {
    launch_one_pass(queue, problem, plan, partials);
  } else if (problem.norm.rows > 0) {
    launch_general(queue, problem, plan, partials, scratch + plan.statistics_offset);
  }
  if (count > 0) {
    launch<norm_finish_kernel>(queue, {count * finish.blocks_per_gradient, kWarps * kWarpSize},
                               finish);
  }
}

}  // namespace tk::norm
