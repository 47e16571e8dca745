#include "kernels/norm/plan.h"

#include <algorithm>
#include <cstdio>
#include <initializer_list>
#include <optional>

#include "kernels/common/integer.h"

namespace tk::norm {
namespace {

constexpr int kSmallBlock = 128;
// With fewer threads than this for each SM, a call's time is latency, so rows are spread thinner.
constexpr int kBusyThreads = 256;
// What an SM must have on the way from DRAM to keep it busy.
constexpr int kBytesInFlight = 64 * 1024;
// What every GPU from sm_80 on can give a block.
constexpr int kPortableSharedBytes = 99 * 1024;
constexpr int kMaxPartialRows = 2048;
// LayerNorm's backward, which has the most arithmetic per byte, is 8% faster than in a full block.
constexpr int kCenteredBackwardThreads = 384;

thread_local Overrides forced{};

using Matrices = std::initializer_list<const Matrix*>;

int64_t choose(int32_t override, int64_t otherwise) { return override > 0 ? override : otherwise; }

// Whether each run of `count` columns can be accessed as vectors.
bool are_packed(Matrices matrices, int count) {
  return std::all_of(matrices.begin(), matrices.end(), [&](const Matrix* matrix) {
    if (matrix->data == nullptr) return true;
    const Matrix::Axis* axes = matrix->axes;
    return matrix->column_rank == 1 && axes->stride == 1 && axes->size % count == 0 &&
           is_vector_aligned(matrix->data) &&
           std::all_of(axes + 1, axes + 1 + matrix->row_rank,
                       [&](const Matrix::Axis& axis) { return axis.stride % count == 0; });
  });
}

// Whether a one-pass kernel for `dtype` can address them. The float32 one converts any dtype.
bool suit_one_pass(Matrices matrices, DType dtype) {
  return are_packed(matrices, kVectorBytes / size_of(dtype)) &&
         std::all_of(matrices.begin(), matrices.end(), [&](const Matrix* matrix) {
           return matrix->data == nullptr ||
                  (matrix->row_rank == 1 && (matrix->dtype == dtype || !is_half(dtype)));
         });
}

int whole_group(int64_t threads) {
  if (threads > kWarpSize) return std::min<int64_t>(round_up(threads, kWarpSize), kMaxThreads);
  int power = 1;
  while (power < threads) power *= 2;
  return power;
}

// For rows of `pieces` vectors or chunks.
int threads_per_row(int64_t rows, int64_t pieces, const Device& device) {
  // Two neighbours fill a 32-byte sector.
  const int64_t fewest = std::max<int64_t>(ceil_div(pieces, kMaxVectors), 2);
  const int64_t to_fill = device.sm_count * kBusyThreads / std::max<int64_t>(rows, 1);
  return whole_group(choose(forced.threads_per_row, std::min(std::max(fewest, to_fill), pieces)));
}

// Blocks are made of whole warps.
int fewest_rows(int threads_per_row) { return ceil_div(kWarpSize, threads_per_row); }

int rows_per_block(int threads_per_row, int64_t wanted) {
  const int64_t rows = std::max<int64_t>(choose(forced.rows_per_block, wanted), 1);
  return std::min<int64_t>(round_up(rows, fewest_rows(threads_per_row)),
                           kMaxThreads / threads_per_row);
}

// A block for every few rows. A row of several warps has a block, and so a barrier, to itself.
Plan cover_rows(Kernel kernel, int64_t rows, int threads) {
  const int together = threads > kWarpSize ? 1 : rows_per_block(threads, kSmallBlock / threads);
  return {kernel, threads, together, ceil_div(rows, together)};
}

Plan plan_general(const Norm& norm, Matrices matrices, const Device& device) {
  const bool packed = forced.general < 2 && are_packed(matrices, kChunk);
  return cover_rows(packed ? Kernel::kPacked : Kernel::kStrided, norm.rows,
                    threads_per_row(norm.rows, ceil_div(norm.width, kChunk), device));
}

// Nothing if a row is too wide for one pass.
std::optional<int> one_pass_threads(const Norm& norm, DType dtype, const Device& device) {
  const int64_t vectors = ceil_div(norm.width * size_of(dtype), kVectorBytes);
  const int threads = threads_per_row(norm.rows, vectors, device);
  if (forced.general > 0 || vectors > threads * kMaxVectors) return std::nullopt;
  return threads;
}

bool suit_one_pass(const Matrix& weight, const Matrix& bias, DType dtype) {
  const DType own = weight.data ? weight.dtype : bias.dtype;
  return (own == dtype || own == DType::kFloat32) && (!bias.data || bias.dtype == own) &&
         are_packed({&weight, &bias}, kVectorBytes / size_of(dtype));
}

// One persistent block for each SM, so that there are few partial gradients to add.
std::optional<Plan> plan_one_pass(const Backward& problem, const Device& device) {
  const Norm& norm = problem.norm;
  const DType dtype = problem.x.dtype;
  std::optional<int> threads = one_pass_threads(norm, dtype, device);
  // Lanes share a scale.
  if (threads && problem.rounded.plain) threads = std::max(*threads, kWarpSize);
  if (!threads || (!norm.centered && problem.grad_bias.data) ||
      (is_half(dtype) && problem.grad_copy.data) ||
      !are_packed({&problem.weight}, kVectorBytes / size_of(dtype)) ||
      !suit_one_pass(
          {&problem.grad, &problem.x, &problem.grad_sum, &problem.grad_x, &problem.grad_copy},
          dtype)) {
    return std::nullopt;
  }
  const int width = norm.width;
  const int row_bytes = (problem.grad_sum.data ? 3 : 2) * width * size_of(dtype);
  const int fixed_bytes = kExchangeBytes + width * sizeof(float);
  const int limit = device.arch == 90 ? kHopperSharedBytes : kPortableSharedBytes;
  const int room = (limit - fixed_bytes) / row_bytes;  // in rows
  const int step = fewest_rows(*threads);
  if (room < step) return std::nullopt;

  int64_t wanted = ceil_div(norm.rows, device.sm_count);
  if (norm.centered && !problem.grad_sum.data && *threads <= kSmallBlock) {
    wanted = std::min<int64_t>(wanted, kCenteredBackwardThreads / *threads);
  }
  // Two stages matter more than many rows: with one, loads and arithmetic take turns.
  const int rows = std::min(rows_per_block(*threads, wanted), std::max(room / 2 / step, 1) * step);
  Plan plan{Kernel::kOnePass, *threads, rows,
            std::min(choose(forced.blocks, device.sm_count), ceil_div(norm.rows, rows))};
  plan.stages =
      std::min<int64_t>(choose(forced.stages, 1 + ceil_div(kBytesInFlight, rows * row_bytes)),
                        std::min(room / rows, kMaxStages));
  plan.shared_bytes = fixed_bytes + plan.stages * rows * row_bytes;
  plan.partial_rows = plan.blocks;
  if (problem.rounded.transposed) {
    plan.trailing_blocks = device.sm_count;
    plan.shared_bytes = std::max<int>(plan.shared_bytes, kTrailingWarps * fp8::kTileBytes);
  }
  return plan;
}

Plan plan_general(const Backward& problem, const Device& device) {
  const Norm& norm = problem.norm;
  Plan plan = plan_general(norm,
                           {&problem.grad, &problem.x, &problem.weight, &problem.grad_sum,
                            &problem.grad_x, &problem.grad_copy},
                           device);
  const int64_t to_fill = ceil_div(int64_t{device.sm_count} * 1024, ceil_div(norm.width, kChunk));
  plan.partial_rows = std::min<int64_t>({to_fill, ceil_div(norm.rows, 4), kMaxPartialRows});
  return plan;
}

}  // namespace

bool can_modulate(const Forward& problem) {
  const auto& [norm, x, residual, weight, bias, out, sum, modulates, gate] = problem;
  const int width = kVectorBytes / size_of(out.dtype);
  for (const Matrix* parameter : {&weight, &bias, &gate}) {
    if (parameter->data == nullptr) continue;
    const bool repeats = parameter->row_rank == 2 && parameter->axes[1].stride == 0;
    if (!repeats && parameter->row_rank > 1) return false;
  }
  return are_packed({&weight, &bias, &gate}, width) &&
         suit_one_pass({&x, &residual, &out, &sum}, out.dtype);
}

Plan plan(const Forward& problem, const Device& device) {
  const auto& [norm, x, residual, weight, bias, out, sum, modulates, gate] = problem;
  if (modulates) {
    const int64_t vectors = norm.width * size_of(out.dtype) / kVectorBytes;
    const int threads = std::max(threads_per_row(norm.rows, vectors, device),
                                 whole_group(ceil_div(vectors, kMaxVectors)));
    return cover_rows(Kernel::kOnePass, norm.rows, threads);
  }
  const std::optional<int> threads = one_pass_threads(norm, out.dtype, device);
  if (threads && suit_one_pass({&x, &residual, &out, &sum}, out.dtype) &&
      suit_one_pass(weight, bias, out.dtype)) {
    return cover_rows(Kernel::kOnePass, norm.rows, *threads);
  }
  return plan_general(norm, {&x, &residual, &weight, &bias, &out, &sum}, device);
}

Plan plan(const Backward& problem, const Device& device) {
  const Norm& norm = problem.norm;
  const std::optional<Plan> one_pass = plan_one_pass(problem, device);
  Plan plan = one_pass ? *one_pass : plan_general(problem, device);
  const size_t partials = norm.width * plan.partial_rows * problem.parameter_gradients();
  plan.scratch_bytes = plan.statistics_offset = round_up(partials * sizeof(float), kVectorBytes);
  if (!one_pass && problem.grad_weight.data) plan.scratch_bytes += norm.rows * kVectorBytes;
  return plan;
}

const char* describe(const char* direction, const Plan& plan) {
  constexpr const char* kNames[] = {"one_pass", "packed", "strided"};
  thread_local char text[96];
  const int length = std::snprintf(text, sizeof(text), "norm %s %s threads=%d rows=%d", direction,
                                   kNames[static_cast<int>(plan.kernel)], plan.threads_per_row,
                                   plan.rows_per_block);
  if (plan.stages > 0) {
    std::snprintf(text + length, sizeof(text) - length, " stages=%d blocks=%d", plan.stages,
                  static_cast<int>(plan.blocks));
  }
  return text;
}

void force(const Overrides& overrides) { forced = overrides; }

}  // namespace tk::norm
