// The backward pass: two sums for each channel, the parameters' gradients, and the gradient of x.
// The activation's input is recomputed from x, so y is never read.
#include "kernels/activation/functions.cuh"
#include "kernels/vision/batch_norm/batch_norm.h"
#include "kernels/vision/batch_norm/channel.cuh"
#include "kernels/vision/batch_norm/sums.cuh"

namespace tk::batch_norm {
namespace {

constexpr int kRows = kLoadsInFlight / 2;

// What the statistics take from a gradient: its parts along a constant and along x - mean.
struct Projection {
  float constant, slope;
};

struct Params {
  Backward problem;
  Tiling tiling;
  Partials partials;
  Projection* projections;
};

template <class T, int kWidth>
__global__ void __launch_bounds__(kThreads, blocks_per_sm(kWidth))
    batch_norm_gradient_sums_kernel(const __grid_constant__ Params params) {
  using Access = Packed<T, kWidth>;
  const Backward& problem = params.problem;
  auto walk = Walk<kWidth, kRows>::downward(params.tiling);
  let_next_kernel_start();
  wait_for_previous_kernel();

  Access x[kRows] = {}, grad[kRows] = {};
  const auto load = [&] {
    walk.for_each_row([&](int i, int64_t at) {
      x[i] = reinterpret_cast<const Access*>(problem.x)[at];
      grad[i] = reinterpret_cast<const Access*>(problem.grad)[at];
    });
  };
  load();
  Affine channels[kWidth];
  walk.gather(channels, [&](int channel) { return Affine::read(problem.norm, channel); });

  float gradients[kWidth] = {}, products[kWidth] = {};
  dispatch_activation_or_identity<T>(problem.norm.activation, [&](auto activation) {
    while (true) {
      walk.for_each_row([&](int i, int64_t) {
        const Access input = preactivation(x[i], channels);
#pragma unroll
        for (int j = 0; j < kWidth; ++j) {
          const float gradient = activation.backward(grad[i][j], input[j]);
          gradients[j] += gradient;
          products[j] += gradient * (x[i][j] - channels[j].mean);
        }
      });
      if (!walk.advance()) break;
      load();
    }
  });

  double2 sums[kWidth];
#pragma unroll
  for (int j = 0; j < kWidth; ++j) sums[j] = {gradients[j], products[j]};
  params.partials.contribute(sums, walk, params.tiling);
}

__global__ void __launch_bounds__(kThreads)
    batch_norm_parameter_gradients_kernel(const __grid_constant__ Params params) {
  const Backward& problem = params.problem;
  const int channel = params.partials.channel();
  const double share = 1.0 / problem.norm.extents.values_per_channel();
  let_next_kernel_start();
  wait_for_previous_kernel();

  const Fetched spread(problem.norm.spread, channel);
  const double2 sums = params.partials.total();
  if (!params.partials.holds_total()) return;
  // The sum over an empty batch is zero, whatever its statistics are.
  const double inverse_std = params.tiling.rows > 0 ? spread.value() : 0;
  const double grad_weight = sums.y * inverse_std;
  store(problem.grad_weight, channel, grad_weight);
  store(problem.grad_bias, channel, sums.x);
  params.projections[channel] = {static_cast<float>(sums.x * share),
                                 static_cast<float>(grad_weight * inverse_std * share)};
}

template <class T, int kWidth>
__global__ void __launch_bounds__(kThreads, blocks_per_sm(kWidth))
    batch_norm_input_gradient_kernel(const __grid_constant__ Params params) {
  using Access = Packed<T, kWidth>;
  struct Channel : Affine, Projection {};
  const Backward& problem = params.problem;
  auto walk = Walk<kWidth, kRows>::upward(params.tiling);
  let_next_kernel_start();
  wait_for_previous_kernel();

  Access x[kRows] = {}, grad[kRows] = {};
  const auto load = [&] {
    walk.for_each_row([&](int i, int64_t at) {
      x[i] = load_last_time(reinterpret_cast<const Access*>(problem.x) + at);
      grad[i] = load_last_time(reinterpret_cast<const Access*>(problem.grad) + at);
    });
  };
  load();
  Channel channels[kWidth];
  walk.gather(channels, [&](int channel) {
    const Projection projection = problem.training ? params.projections[channel] : Projection{};
    return Channel{Affine::read(problem.norm, channel), projection};
  });

  dispatch_activation_or_identity<T>(problem.norm.activation, [&](auto activation) {
    while (true) {
      walk.for_each_row([&](int i, int64_t at) {
        const Access input = preactivation(x[i], channels);
        float values[kWidth];
#pragma unroll
        for (int j = 0; j < kWidth; ++j) {
          const Channel& channel = channels[j];
          float gradient = activation.backward(grad[i][j], input[j]);
          // A slope of zero would not do: it makes a NaN of an infinite x.
          if (problem.training) {
            gradient = gradient - channel.constant - (x[i][j] - channel.mean) * channel.slope;
          }
          values[j] = gradient * channel.scale;
        }
        reinterpret_cast<Access*>(problem.grad_x)[at] = Access::from(values);
      });
      if (!walk.advance()) break;
      load();
    }
  });
}

}  // namespace

void run(const Queue& queue, const Backward& problem, const Plan& plan, char* scratch) {
  const Params params{problem,
                      Tiling(plan),
                      {plan, problem.norm.extents.channels, scratch},
                      reinterpret_cast<Projection*>(scratch + plan.totals_offset)};
  const Grid grid{plan.blocks(), kThreads};
  with_access(problem.norm.dtype, plan.width, [&](auto tag, auto width) {
    using T = typename decltype(tag)::Type;
    constexpr int kWidth = decltype(width)::value;
    if (problem.needs_sums()) {
      if (plan.rows > 0) launch<batch_norm_gradient_sums_kernel<T, kWidth>>(queue, grid, params);
      launch<batch_norm_parameter_gradients_kernel>(queue, params.partials.finishing_grid(),
                                                    params);
    }
    if (problem.grad_x != nullptr && plan.rows > 0) {
      launch<batch_norm_input_gradient_kernel<T, kWidth>>(queue, grid, params);
    }
  });
}

}  // namespace tk::batch_norm
