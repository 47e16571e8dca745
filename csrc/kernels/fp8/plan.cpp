#include "kernels/fp8/plan.h"

#include <algorithm>

#include "kernels/common/integer.h"

namespace tk::quantize {
namespace {

constexpr int kPartsPerSm = 4;

int access_width(const Problem& problem) {
  const int vector = kVectorBytes / size_of(problem.dtype);
  const auto q_address = static_cast<int64_t>(reinterpret_cast<uintptr_t>(problem.q) % vector);
  const bool is_whole =
      (problem.columns | problem.x_pitch | problem.q_pitch | q_address) % vector == 0;
  return is_whole && is_vector_aligned(problem.x) ? vector : 1;
}

}  // namespace

Plan plan(const Problem& problem, const Device& device) {
  Plan plan{};
  plan.width = access_width(problem);
  const int64_t threads = ceil_div(problem.columns / plan.width, kAccessesPerThread);
  plan.is_one_pass = threads <= kMaxThreads;
  plan.parts = 1;
  plan.threads = plan.threads_per_row = kUsualThreads;
  if (!plan.is_one_pass) {
    const int64_t to_fill = device.sm_count * kPartsPerSm / problem.rows;
    plan.parts = std::clamp<int64_t>(to_fill, 1, ceil_div(threads, kUsualThreads));
    plan.scratch_bytes = problem.rows * plan.parts * sizeof(float);
  } else if (threads > kWarpSize) {
    plan.threads = plan.threads_per_row = round_up(threads, kWarpSize);
  } else {
    while (plan.threads_per_row >= 2 * threads) plan.threads_per_row /= 2;
  }
  plan.blocks = ceil_div(problem.rows, plan.threads / plan.threads_per_row) * plan.parts;
  return plan;
}

const char* describe(const Plan& plan) {
  constexpr const char* kNames[2][2] = {
      {"quantize two_passes scalar", "quantize two_passes vectorised"},
      {"quantize one_pass scalar", "quantize one_pass vectorised"}};
  return kNames[plan.is_one_pass][plan.width > 1];
}

}  // namespace tk::quantize
