// The forward pass: the moments of x, the statistics that follow from them, and y.
#include "kernels/activation/functions.cuh"
#include "kernels/vision/batch_norm/batch_norm.h"
#include "kernels/vision/batch_norm/channel.cuh"
#include "kernels/vision/batch_norm/sums.cuh"

namespace tk::batch_norm {
namespace {

constexpr int kRows = kLoadsInFlight;

struct Params {
  Forward problem;
  Tiling tiling;
  Partials partials;
};

// The sums that leave a thread are of deviations from this value, the channel's first. So a
// constant channel has a variance of exactly zero, however large it is.
TK_DEVICE PerChannel origins(const Forward& problem) {
  return {const_cast<char*>(problem.x), problem.norm.dtype, problem.norm.extents.inner};
}

// The origin may be an outlier, about which float32 squares would cancel. So a thread takes them
// about the mean of its first rows, and moves them to the origin in float64.
template <class T, int kWidth>
__global__ void __launch_bounds__(kThreads, blocks_per_sm(kWidth))
    batch_norm_moments_kernel(const __grid_constant__ Params params) {
  using Access = Packed<T, kWidth>;
  const auto* x = reinterpret_cast<const Access*>(params.problem.x);
  auto walk = Walk<kWidth, kRows>::downward(params.tiling);
  let_next_kernel_start();
  wait_for_previous_kernel();

  Access held[kRows] = {};
  const auto load = [&] { walk.for_each_row([&](int i, int64_t at) { held[i] = x[at]; }); };
  load();
  float origin[kWidth];
  const PerChannel first_values = origins(params.problem);
  walk.gather(origin, [&](int channel) { return Fetched(first_values, channel).value(); });

  float pivot[kWidth] = {};
  const float share = 1.0f / max(walk.row_count(), 1);
  walk.for_each_row([&](int i, int64_t) {
#pragma unroll
    for (int j = 0; j < kWidth; ++j) pivot[j] += held[i][j] * share;
  });

  float deviations[kWidth] = {}, squares[kWidth] = {};
  int count = 0;
  while (true) {
    walk.for_each_row([&](int i, int64_t) {
      ++count;
#pragma unroll
      for (int j = 0; j < kWidth; ++j) {
        const float deviation = held[i][j] - pivot[j];
        deviations[j] += deviation;
        squares[j] += deviation * deviation;
      }
    });
    if (!walk.advance()) break;
    load();
  }

  double2 sums[kWidth] = {};
  if (count > 0) {
#pragma unroll
    for (int j = 0; j < kWidth; ++j) {
      const double shift = static_cast<double>(pivot[j]) - origin[j];
      sums[j].x = deviations[j] + count * shift;
      sums[j].y = squares[j] + shift * (deviations[j] + sums[j].x);
    }
  }
  params.partials.contribute(sums, walk, params.tiling);
}

__global__ void __launch_bounds__(kThreads)
    batch_norm_statistics_kernel(const __grid_constant__ Params params) {
  const Forward& problem = params.problem;
  const int channel = params.partials.channel();
  const double count = problem.norm.extents.values_per_channel();
  const PerChannel first_values = count > 0 ? origins(problem) : PerChannel{};
  let_next_kernel_start();
  wait_for_previous_kernel();

  const Fetched origin(first_values, channel), old_mean(problem.running_mean.before, channel),
      old_variance(problem.running_variance.before, channel);
  const double2 sums = params.partials.total();
  if (!params.partials.holds_total()) return;

  // An empty batch leaves the running statistics as they were.
  double mean = 0, variance = 0, new_mean = old_mean.value(), new_variance = old_variance.value();
  if (count > 0) {
    const double shift = sums.x / count;
    double squares = sums.y - shift * sums.x;
    if (squares < 0) squares = 0;  // fmax would drop a NaN
    mean = origin.value() + shift;
    variance = squares / count;
    const double kept = 1 - problem.momentum;
    new_mean = kept * new_mean + problem.momentum * mean;
    new_variance = kept * new_variance + problem.momentum * (squares / (count - 1));
  }
  store(problem.norm.mean, channel, mean);
  store(problem.norm.spread, channel, rsqrt(variance + problem.eps));
  store(problem.running_mean.after, channel, new_mean);
  store(problem.running_variance.after, channel, new_variance);
}

template <class T, int kWidth>
__global__ void __launch_bounds__(kThreads, blocks_per_sm(kWidth))
    batch_norm_output_kernel(const __grid_constant__ Params params) {
  using Access = Packed<T, kWidth>;
  const Forward& problem = params.problem;
  const auto* x = reinterpret_cast<const Access*>(problem.x);
  auto* y = reinterpret_cast<Access*>(problem.y);
  auto walk = Walk<kWidth, kRows>::upward(params.tiling);
  let_next_kernel_start();
  wait_for_previous_kernel();

  Access held[kRows] = {};
  const auto load = [&] {
    walk.for_each_row([&](int i, int64_t at) { held[i] = load_last_time(x + at); });
  };
  load();
  Affine channels[kWidth];
  walk.gather(channels, [&](int channel) {
    // rsqrtf has the bits of torch.rsqrt, from which the backward gets a given variance's.
    return Affine::read(problem.norm, channel, [&](float spread) {
      return problem.training ? spread : rsqrtf(spread + static_cast<float>(problem.eps));
    });
  });

  dispatch_activation_or_identity<T>(problem.norm.activation, [&](auto activation) {
    while (true) {
      walk.for_each_row([&](int i, int64_t at) {
        const Access input = preactivation(held[i], channels);
        float values[kWidth];
#pragma unroll
        for (int j = 0; j < kWidth; ++j) values[j] = activation.value(input[j]);
        y[at] = Access::from(values);
      });
      if (!walk.advance()) break;
      load();
    }
  });
}

}  // namespace

void run(const Queue& queue, const Forward& problem, const Plan& plan, char* scratch) {
  const Params params{problem, Tiling(plan), {plan, problem.norm.extents.channels, scratch}};
  const Grid grid{plan.blocks(), kThreads};
  with_access(problem.norm.dtype, plan.width, [&](auto tag, auto width) {
    using T = typename decltype(tag)::Type;
    constexpr int kWidth = decltype(width)::value;
    if (problem.training) {
      if (plan.rows > 0) launch<batch_norm_moments_kernel<T, kWidth>>(queue, grid, params);
      launch<batch_norm_statistics_kernel>(queue, params.partials.finishing_grid(), params);
    }
    if (plan.rows > 0) launch<batch_norm_output_kernel<T, kWidth>>(queue, grid, params);
  });
}

}  // namespace tk::batch_norm
