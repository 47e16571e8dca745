// A norm whose result exists only in FP8. A block holds a row in registers.
#include "kernels/common/launch.cuh"
#include "kernels/common/packed.cuh"
#include "kernels/fp8/blocks.cuh"
#include "kernels/fp8/producers.h"
#include "kernels/norm/row.cuh"

namespace tk::fp8 {
namespace {

using norm::kMaxVectors;
static_assert(kWidestNorm == norm::kMaxThreads * kMaxVectors * kPiece);

using Row = float[kMaxVectors][kPiece];

struct Params : norm::RowParams {
  Normalization problem;
};

// Calls function(value, the matrix's). All loads come first, so that they overlap.
template <class Function>
TK_DEVICE void combine(Row& values, const Matrix& matrix, int64_t row, norm::Share share,
                       Function&& function) {
  if (!matrix) return;
  with_type(matrix.dtype, [&](auto tag) {
    using T = typename decltype(tag)::Type;
    const auto* pieces = reinterpret_cast<const Packed<T, kPiece>*>(matrix.at<T>({}, row, 0));
    // Half as many floats are in flight, in the same registers.
    constexpr int kAtOnce = kMaxVectors * 2 / sizeof(T);
#pragma unroll
    for (int first = 0; first < kMaxVectors; first += kAtOnce) {
      Packed<T, kPiece> held[kAtOnce] = {};
      share.for_each([&](int i, int piece) {
        if (i / kAtOnce * kAtOnce == first) held[i % kAtOnce] = pieces[piece];
      });
#pragma unroll
      for (int i = 0; i < kAtOnce * kPiece; ++i) {
        function(values[first + i / kPiece][i % kPiece], held[i / kPiece][i % kPiece]);
      }
    }
  });
}

template <bool kCentered>
__global__ void __launch_bounds__(norm::kMaxThreads, 2)
    fp8_normalize(const __grid_constant__ Params params) {
  __shared__ float4 exchange[norm::kExchangeBytes / sizeof(float4)];
  norm::RowGroup<> group(params, exchange);
  const Normalization& problem = params.problem;
  // Last rows first: the previous kernel left those in L2.
  const int64_t row = gridDim.x - 1 - blockIdx.x;
  const norm::Share share{group.lane, group.size, static_cast<int>(problem.columns / kPiece)};
  const auto add = [](float& value, float term) { value += term; };
  let_next_kernel_start();
  wait_for_previous_kernel();

  Row values;
  combine(values, problem.x, row, share, [](float& value, float x) { value = x; });
  combine(values, problem.residual, row, share, add);
  if (problem.residual) {
    with_type(problem.sum.dtype, [&](auto tag) {
      using T = typename decltype(tag)::Type;
      auto* sums = reinterpret_cast<Packed<T, kPiece>*>(problem.sum.at<T>({}, row, 0));
      share.for_each([&](int i, int piece) {
        const auto rounded = Packed<T, kPiece>::from(values[i]);
        sums[piece] = rounded;
        rounded.unpack(values[i]);
      });
    });
  }

  const auto for_each = [&](auto function) {
    share.for_each([&](int i, int) {
#pragma unroll
      for (float& value : values[i]) function(value);
    });
  };
  norm::Statistics<kCentered> statistics;
  if constexpr (kCentered) {
    float total[1] = {};
    for_each([&](float value) { total[0] += value; });
    group.sum(total);
    statistics.start(params, total[0]);
  }
  float sums[kCentered ? 2 : 1] = {};  // of squares, and of deviations
  for_each([&](float value) {
    const float deviation = statistics.deviation(value);
    sums[0] += deviation * deviation;
    if constexpr (kCentered) sums[1] += deviation;
  });
  group.sum(sums);
  statistics.template finish<float>(params, sums[kCentered], sums[0]);
  for_each([&](float& value) { value = statistics.normalize(value); });
  combine(values, problem.weight, 0, share,
          [&](float& value, float weight) { value *= weight + problem.weight_offset; });
  combine(values, problem.bias, 0, share, add);

#pragma unroll
  for (int i = 0; i < kMaxVectors; ++i) {
    store_piece(problem.out, row, group.lane + i * group.size, values[i]);
  }
}

}  // namespace

void run(const Queue& queue, const Normalization& problem) {
  const int threads = round_up(ceil_div(problem.columns, kMaxVectors * kPiece), norm::kWarpSize);
  const norm::Norm norm{problem.rows, problem.columns, problem.centered, problem.eps};
  const Params params{{norm, {norm::Kernel::kOnePass, threads, 1}}, problem};
  with_index<2>(problem.centered, [&](auto centered) {
    launch<fp8_normalize<centered == 1>>(queue, {problem.rows, threads}, params);
  });
}

}  // namespace tk::fp8
