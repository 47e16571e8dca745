#include "kernels/common/launch.cuh"
#include "kernels/loss/per_row.cuh"

namespace tk {
namespace {

constexpr int kThreads = 1024;

struct Params {
  const RowLoss* losses;
  int64_t rows;
  Reduction reduction;
  PerRow out;
};

__global__ void __launch_bounds__(kThreads) copy_losses(const __grid_constant__ Params params) {
  const int64_t row = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  let_next_kernel_start();
  wait_for_previous_kernel();
  if (row < params.rows) write(params.out, row, params.losses[row].loss);
}

__global__ void __launch_bounds__(kThreads) add_losses(const __grid_constant__ Params params) {
  __shared__ double sums[kThreads];
  __shared__ int counts[kThreads];
  let_next_kernel_start();
  wait_for_previous_kernel();
  double sum = 0;
  int count = 0;
  for (int64_t row = threadIdx.x; row < params.rows; row += kThreads) {
    sum += params.losses[row].loss;
    count += params.losses[row].is_counted;
  }
  for (unsigned half = kThreads / 2; half > 0; half /= 2) {
    if (threadIdx.x >= half && threadIdx.x < 2 * half) {
      sums[threadIdx.x] = sum;
      counts[threadIdx.x] = count;
    }
    __syncthreads();
    if (threadIdx.x < half) {
      sum += sums[threadIdx.x + half];
      count += counts[threadIdx.x + half];
    }
  }
  if (threadIdx.x == 0)
    write(params.out, 0, params.reduction == Reduction::kMean ? sum / count : sum);
}

}  // namespace

void launch_loss_reduction(const Queue& queue, const RowLoss* losses, int64_t rows,
                           Reduction reduction, const PerRow& out) {
  const Params params{losses, rows, reduction, out};
  if (reduction != Reduction::kNone) {
    launch<add_losses>(queue, {1, kThreads}, params);
  } else if (rows > 0) {
    launch<copy_losses>(queue, {ceil_div(rows, kThreads), kThreads}, params);
  }
}

}  // namespace tk
