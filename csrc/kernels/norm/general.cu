// The kernels for any width, strides and mix of dtypes. They read a row once for each step, and
// leave it to the caches to keep it.
#include "kernels/common/launch.cuh"
#include "kernels/norm/access.cuh"
#include "kernels/norm/launchers.h"
#include "kernels/norm/row.cuh"

namespace tk::norm {
namespace {

using Values = float[kChunk];

// One row of a Matrix.
struct Row {
  TK_DEVICE Row(const Matrix& matrix, int64_t row)
      : matrix(matrix), data(matrix.data ? row_address(matrix, row) : nullptr) {}

  const Matrix& matrix;
  char* data;
};

// kChunk of a row's columns: neighbours if they are packed, and otherwise `count` apart, so that
// neighbouring threads have neighbouring columns.
template <bool kPacked>
struct Chunk {
  int64_t index, count, width;

  TK_DEVICE int64_t column(int j) const { return kPacked ? index * kChunk + j : index + j * count; }
  TK_DEVICE bool has(int j) const { return kPacked || column(j) < width; }

  // A column past the row's end gives the value of the last one.
  TK_DEVICE void load(const Row& row, Values& values) const {
    if constexpr (kPacked) return load_packed(row.data, row.matrix.dtype, index, values);
    int64_t offsets[kChunk];
    locate(row.matrix, offsets);
    with_type(row.matrix.dtype, [&](auto tag) {
      const auto* elements = reinterpret_cast<const typename decltype(tag)::Type*>(row.data);
#pragma unroll
      for (int j = 0; j < kChunk; ++j) values[j] = static_cast<float>(elements[offsets[j]]);
    });
  }

  TK_DEVICE void store(const Row& row, const Values& values) const {
    if constexpr (kPacked) return store_packed(row.data, row.matrix.dtype, index, values);
    int64_t offsets[kChunk];
    locate(row.matrix, offsets);
    with_type(row.matrix.dtype, [&](auto tag) {
      using T = typename decltype(tag)::Type;
#pragma unroll
      for (int j = 0; j < kChunk; ++j) {
        if (has(j)) reinterpret_cast<T*>(row.data)[offsets[j]] = static_cast<T>(values[j]);
      }
    });
  }

  TK_DEVICE void add(const Row& row, Values& values) const {
    if (row.data == nullptr) return;
    Values terms;
    load(row, terms);
#pragma unroll
    for (int j = 0; j < kChunk; ++j) values[j] += terms[j];
  }

  // Each product is rounded here, so that a row of one column cancels exactly in the backward.
  TK_DEVICE void scale(const Row& weight, float offset, Values& values) const {
    if (weight.data == nullptr) return;
    Values weights;
    load(weight, weights);
#pragma unroll
    for (int j = 0; j < kChunk; ++j) values[j] = __fmul_rn(values[j], weights[j] + offset);
  }

  TK_DEVICE float sum(const Values& values) const {
    float total = 0;
#pragma unroll
    for (int j = 0; j < kChunk; ++j) total += has(j) ? values[j] : 0;
    return total;
  }

 private:
  TK_DEVICE void locate(const Matrix& matrix, int64_t (&offsets)[kChunk]) const {
#pragma unroll
    for (int j = 0; j < kChunk; ++j) offsets[j] = min(column(j), width - 1);
    if (matrix.column_rank == 1) {
#pragma unroll
      for (int64_t& offset : offsets) offset *= matrix.axes[0].stride;
    } else {
#pragma unroll
      for (int64_t& offset : offsets) {
        offset = offset_by_division(matrix.axes, matrix.column_rank, offset);
      }
    }
  }
};

// A thread's chunks of its group's row. It has none if the group lies past the last row.
template <bool kPacked>
struct Chunks {
  TK_DEVICE Chunks(const RowParams& params, const RowGroup<>& group)
      : row(int64_t{blockIdx.x} * params.rows_per_block + group.slot),
        width(params.norm.width),
        count(row < params.norm.rows ? ceil_div(width, kChunk) : 0),
        first(group.lane),
        stride(group.size) {}

  template <class Function>
  TK_DEVICE void for_each(Function&& function) const {
#pragma unroll 1
    for (int64_t i = first; i < count; i += stride) function(Chunk<kPacked>{i, count, width});
  }

  int64_t row, width, count;
  int first, stride;
};

struct ForwardParams : RowParams {
  Forward problem;
};

template <bool kPacked>
__global__ void __launch_bounds__(kMaxThreads)
    norm_general_forward_kernel(const __grid_constant__ ForwardParams params) {
  __shared__ float4 exchange[kExchangeBytes / sizeof(float4)];
  const Forward& problem = params.problem;
  const bool centered = params.norm.centered, adds = problem.residual.data != nullptr;
  RowGroup<> group(params, exchange);
  const Chunks<kPacked> chunks(params, group);
  // The sum is read back as it was rounded, by the thread that wrote it.
  const Row input(adds ? problem.sum : problem.x, chunks.row);
  let_next_kernel_start();
  wait_for_previous_kernel();

  Statistics<true> statistics;
  if (centered || adds) {
    const Row x(problem.x, chunks.row), residual(problem.residual, chunks.row);
    float total[1] = {};
    chunks.for_each([&](auto chunk) {
      Values values;
      chunk.load(x, values);
      chunk.add(residual, values);
      if (adds) chunk.store(input, values);
      total[0] += chunk.sum(values);
    });
    group.sum(total);
    if (centered) statistics.start(params, total[0]);
  }

  float sums[2] = {};
  chunks.for_each([&](auto chunk) {
    Values values;
    chunk.load(input, values);
#pragma unroll
    for (float& value : values) value = statistics.deviation(value);
    sums[0] += chunk.sum(values);
#pragma unroll
    for (float& value : values) value *= value;
    sums[1] += chunk.sum(values);
  });
  group.sum(sums);
  statistics.finish<float>(params, centered ? sums[0] : 0, sums[1]);

  const Row weight(problem.weight, 0), bias(problem.bias, 0), out(problem.out, chunks.row);
  chunks.for_each([&](auto chunk) {
    Values values;
    chunk.load(input, values);
#pragma unroll
    for (float& value : values) value = statistics.normalize(value);
    chunk.scale(weight, params.norm.weight_offset, values);
    chunk.add(bias, values);
    chunk.store(out, values);
  });
}

struct BackwardParams : RowParams {
  Backward problem;
  Partials partials;
  int partial_rows;
  Statistics<true>* statistics;  // by row; null unless the weight's gradient is wanted
};

template <bool kPacked>
__global__ void __launch_bounds__(kMaxThreads)
    norm_general_backward_kernel(const __grid_constant__ BackwardParams params) {
  __shared__ float4 exchange[kExchangeBytes / sizeof(float4)];
  const Backward& problem = params.problem;
  RowGroup<> group(params, exchange);
  const Chunks<kPacked> chunks(params, group);
  const Row x(problem.x, chunks.row), grad(problem.grad, chunks.row), weight(problem.weight, 0);
  const auto load = [&](Chunk<kPacked> chunk, Values& values, Values& scaled) {
    chunk.load(x, values);
    chunk.load(grad, scaled);
    chunk.scale(weight, params.norm.weight_offset, scaled);
  };
  let_next_kernel_start();
  wait_for_previous_kernel();

  Statistics<true> statistics;
  if (params.norm.centered) {
    float total[1] = {};
    chunks.for_each([&](auto chunk) {
      Values values;
      chunk.load(x, values);
      total[0] += chunk.sum(values);
    });
    group.sum(total);
    statistics.start(params, total[0]);
  }

  GradientSums<true> sums;
  chunks.for_each([&](auto chunk) {
    Values values, scaled;
    load(chunk, values, scaled);
    GradientSums<true> part;  // short chains of additions keep wide rows accurate
#pragma unroll
    for (int j = 0; j < kChunk; ++j) {
      if (chunk.has(j)) part.add(statistics.deviation(values[j]), scaled[j]);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) sums.values[i] += part.values[i];
  });
  group.sum(sums.values);
  if (!params.norm.centered) sums.values[sums.kDeviations] = sums.values[sums.kScaled] = 0;
  const Projection projection = finish<float>(params, sums, statistics);
  if (params.statistics && group.lane == 0 && chunks.count > 0) {
    params.statistics[chunks.row] = statistics;
  }

  const Row grad_sum(problem.grad_sum, chunks.row), grad_x(problem.grad_x, chunks.row),
      grad_copy(problem.grad_copy, chunks.row);
  if (grad_x.data == nullptr && grad_copy.data == nullptr) return;
  chunks.for_each([&](auto chunk) {
    Values values, scaled;
    load(chunk, values, scaled);
#pragma unroll
    for (int j = 0; j < kChunk; ++j) {
      values[j] = projection.apply(scaled[j], statistics.normalize(values[j])) * statistics.scale;
    }
    chunk.add(grad_sum, values);
    if (grad_x.data) chunk.store(grad_x, values);
    if (grad_copy.data) chunk.store(grad_copy, values);
  });
}

constexpr int kColumnThreads = 128;

// A thread adds one chunk of every partial_rows-th row.
template <bool kPacked>
__global__ void __launch_bounds__(kColumnThreads)
    norm_general_partials_kernel(const __grid_constant__ BackwardParams params) {
  const int64_t width = params.norm.width, count = ceil_div(width, kChunk);
  const int64_t thread = int64_t{blockIdx.x} * kColumnThreads + threadIdx.x;
  const int64_t first = thread / count;
  const Chunk<kPacked> chunk{thread - first * count, count, width};
  let_next_kernel_start();
  wait_for_previous_kernel();
  if (first >= params.partial_rows) return;

  Values weight_sums = {}, bias_sums = {};
#pragma unroll 1
  for (int64_t row = first; row < params.norm.rows; row += params.partial_rows) {
    Values grad, x;
    chunk.load({params.problem.grad, row}, grad);
#pragma unroll
    for (int j = 0; j < kChunk; ++j) bias_sums[j] += grad[j];
    if (params.partials.weight == nullptr) continue;
    const Statistics<true> statistics = params.statistics[row];
    chunk.load({params.problem.x, row}, x);
#pragma unroll
    for (int j = 0; j < kChunk; ++j) weight_sums[j] += grad[j] * statistics.normalize(x[j]);
  }
#pragma unroll
  for (int j = 0; j < kChunk; ++j) {
    const int64_t at = first * width + chunk.column(j);
    if (chunk.has(j) && params.partials.weight) params.partials.weight[at] = weight_sums[j];
    if (chunk.has(j) && params.partials.bias) params.partials.bias[at] = bias_sums[j];
  }
}

template <bool kPacked>
void launch_backward(const Queue& queue, const Plan& plan, const BackwardParams& params) {
  const Backward& problem = params.problem;
  if (problem.grad_x.data || problem.grad_copy.data || problem.grad_weight.data) {
    launch<norm_general_backward_kernel<kPacked>>(queue, {plan.blocks, plan.threads()}, params);
  }
  if (problem.parameter_gradients() > 0) {
    const int64_t threads = ceil_div(problem.norm.width, kChunk) * plan.partial_rows;
    launch<norm_general_partials_kernel<kPacked>>(
        queue, {ceil_div(threads, kColumnThreads), kColumnThreads}, params);
  }
}

}  // namespace

void launch_general(const Queue& queue, const Forward& problem, const Plan& plan) {
  const ForwardParams params{{problem.norm, plan}, problem};
  const Grid grid{plan.blocks, plan.threads()};
  if (plan.kernel == Kernel::kPacked) {
    launch<norm_general_forward_kernel<true>>(queue, grid, params);
  } else {
    launch<norm_general_forward_kernel<false>>(queue, grid, params);
  }
}

void launch_general(const Queue& queue, const Backward& problem, const Plan& plan,
                    Partials partials, void* statistics) {
  const BackwardParams params{
      {problem.norm, plan},
      problem,
      partials,
      plan.partial_rows,
      partials.weight ? static_cast<Statistics<true>*>(statistics) : nullptr};
  if (plan.kernel == Kernel::kPacked) {
    launch_backward<true>(queue, plan, params);
  } else {
    launch_backward<false>(queue, plan, params);
  }
}

}  // namespace tk::norm
