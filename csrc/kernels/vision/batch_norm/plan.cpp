#include "kernels/vision/batch_norm/plan.h"

#include <algorithm>
#include <cstdio>
#include <initializer_list>

namespace tk::batch_norm {
namespace {

// Leaves room for a step past the last row.
constexpr int64_t kMaxRows = INT32_MAX - (1 << 26);
constexpr int64_t kMaxChannels = 1 << 27;

// With a sample as a row, every position in a plane has its own sums. They are small beside the
// tensor only if there are enough samples, and quick to add up only if planes are not huge.
constexpr int kEnoughSamples = 16;
constexpr int64_t kMaxPlaneOfSamples = 1 << 17;
constexpr int kShortPlane = 32;

constexpr int kUsualLanes = 32;
constexpr int kSumsPerFinishingThread = 4;

Plan choose_view(const Extents& extents, int vector) {
  const auto [outer, channels, inner] = extents;
  const int64_t sample = channels * inner;
  Plan plan{};
  const bool is_sample_countable = sample <= kMaxRows;
  const bool needs_samples_for_vectors = inner % vector != 0 && sample % vector == 0 &&
                                         outer >= kEnoughSamples && inner <= kMaxPlaneOfSamples;
  if (is_sample_countable && (inner < kShortPlane || needs_samples_for_vectors)) {
    plan.view = inner == 1 ? View::kChannelsLast : View::kSamples;
    plan.width = sample % vector == 0 ? vector : 1;
    plan.rows = outer;
    plan.columns = sample / plan.width;
    plan.run = 1;
    plan.group = inner;
  } else {
    plan.view = View::kPlanes;
    plan.width = inner % vector == 0 ? vector : 1;
    plan.run = inner / plan.width;
    plan.rows = outer * plan.run;
    plan.columns = channels;
    plan.group = plan.width;
  }
  return plan;
}

// Wider tiles when there are more than can run at once: a thread then has more rows to add up
// before its block's reduction.
int choose_lanes(const Plan& plan, int resident_blocks) {
  if (plan.view == View::kPlanes) return 1;
  int most = kUsualLanes;
  while (most < kMaxLanes && ceil_div(plan.columns, most) > resident_blocks) most *= 2;
  if (plan.columns <= most) return plan.columns;
  // Even tiles that start on whole sectors.
  return round_up(ceil_div(plan.columns, ceil_div(plan.columns, most)), plan.width == 1 ? 16 : 2);
}

// The fewest that fill the GPU, unless they would leave the last wave of blocks mostly empty.
int choose_splits(const Plan& plan, int resident_blocks, int inputs) {
  int splits = std::max(resident_blocks / plan.tiles, 1);
  const auto fill = [&] {
    const int64_t blocks = int64_t{plan.tiles} * splits;
    return static_cast<double>(blocks) / round_up(blocks, resident_blocks);
  };
  while (fill() < 0.7) ++splits;
  const int rows_per_step = kThreads / plan.lanes * (kLoadsInFlight / inputs);
  return std::min(splits, ceil_div(plan.rows, rows_per_step));
}

Plan cover(const Norm& norm, std::initializer_list<const char*> tensors, int inputs,
           const Device& device) {
  const bool is_aligned = std::all_of(tensors.begin(), tensors.end(), is_vector_aligned);
  const Extents& extents = norm.extents;
  Plan plan =
      choose_view(extents.values_per_channel() > 0 ? extents : Extents{0, extents.channels, 1},
                  is_aligned ? kVectorBytes / size_of(norm.dtype) : 1);
  const int resident_blocks = device.sm_count * blocks_per_sm(plan.width);
  plan.lanes = choose_lanes(plan, resident_blocks);
  plan.tiles = ceil_div(plan.columns, plan.lanes);
  plan.splits = choose_splits(plan, resident_blocks, inputs);
  plan.threads_per_channel = 1;
  while (plan.threads_per_channel < kThreads &&
         plan.threads_per_channel * kSumsPerFinishingThread < plan.splits * plan.group) {
    plan.threads_per_channel *= 2;
  }
  return plan;
}

size_t bytes_of_sums(const Plan& plan) {
  return 2 * sizeof(double) * plan.splits * plan.columns * plan.width;
}

}  // namespace

bool is_indexable(const Extents& extents) {
  return extents.values_per_channel() <= kMaxRows && extents.channels <= kMaxChannels;
}

Plan plan(const Forward& problem, const Device& device) {
  Plan plan = cover(problem.norm, {problem.x, problem.y}, 1, device);
  if (problem.training) plan.scratch_bytes = bytes_of_sums(plan);
  return plan;
}

Plan plan(const Backward& problem, const Device& device) {
  Plan plan = cover(problem.norm, {problem.grad, problem.x, problem.grad_x}, 2, device);
  if (problem.needs_sums()) {
    plan.totals_offset = bytes_of_sums(plan);
    plan.scratch_bytes = plan.totals_offset + 2 * sizeof(float) * problem.norm.extents.channels;
  }
  return plan;
}

const char* describe(const char* pass, const Plan& plan) {
  constexpr const char* kNames[] = {"channels_last", "samples", "planes"};
  thread_local char text[128];
  std::snprintf(text, sizeof(text), "batch_norm %s %s %s lanes=%d tiles=%d splits=%d", pass,
                kNames[static_cast<int>(plan.view)], plan.width > 1 ? "vectorised" : "scalar",
                plan.lanes, plan.tiles, plan.splits);
  return text;
}

}  // namespace tk::batch_norm
