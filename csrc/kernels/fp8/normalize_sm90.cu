// A norm whose result exists only in FP8. A block holds its rows in registers. After the
// blocks of each band come those that transpose an earlier one.
#include "kernels/common/launch.cuh"
#include "kernels/common/packed.cuh"
#include "kernels/fp8/producers.h"
#include "kernels/fp8/trailing.cuh"
#include "kernels/norm/row.cuh"

namespace tk::fp8 {
namespace {

using norm::kMaxVectors;
static_assert(kWidestNorm == norm::kMaxThreads * kMaxVectors * kPiece);

constexpr int kBlocksPerSm = 2;  // of the largest size

using Row = float[kMaxVectors][kPiece];

struct Params : norm::RowParams {
  Normalization problem;
  int leaders;     // the blocks that hold a band's rows
  Divisor period;  // those, and the ones that trail
  int bands, lag;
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
__global__ void __launch_bounds__(norm::kMaxThreads, kBlocksPerSm)
    fp8_normalize(const __grid_constant__ Params params) {
  extern __shared__ float4 shared[];
  norm::RowGroup<> group(params, shared);
  const Normalization& problem = params.problem;
  // Last rows first: the previous kernel left those in L2.
  const int band = params.bands - 1 - params.period.quotient(blockIdx.x);
  const int place = params.period.remainder(blockIdx.x);
  let_next_kernel_start();
  wait_for_previous_kernel();
  if (place >= params.leaders) {
    if (band + params.lag >= params.bands) return;
    return trail(problem.out, problem.rows, group.size / norm::kWarpSize, band + params.lag,
                 place - params.leaders, *reinterpret_cast<Tile*>(shared), threadIdx.x, blockDim.x,
                 /*barrier=*/0);
  }
  const int64_t first = int64_t{band + 1} * kBlock - (place + 1) * params.rows_per_block;
  const int64_t row = first + group.slot;
  if (first < 0 || first >= problem.rows) return;
  const norm::Share share{group.lane, group.size,
                          row < problem.rows ? static_cast<int>(problem.columns / kPiece) : 0};
  const auto add = [](float& value, float term) { value += term; };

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

  if (row >= problem.rows) return;
#pragma unroll
  for (int i = 0; i < kMaxVectors; ++i) {
    store_piece(problem.out.plain, row, group.lane + i * group.size, values[i]);
  }
  publish(problem.out, row, row + 1);
}

}  // namespace

void run(const Queue& queue, const Normalization& problem) {
  const int threads = round_up(ceil_div(problem.columns, kMaxVectors * kPiece), norm::kWarpSize);
  const norm::Norm norm{problem.rows, problem.columns, problem.centered, problem.eps};
  // Every block has the shared memory of a tile, so small ones would leave an SM idle.
  int rows = 1;
  while (rows * threads < Tile::kQuarters * norm::kWarpSize) rows *= 2;
  const bool trails = static_cast<bool>(problem.out.transposed);
  const int bands = ceil_div(problem.rows, kBlock), leaders = kBlock / rows;
  const int period = leaders + (trails ? problem.out.plain.blocks : 0);
  // A band is done once the blocks that ran beside it are, so few have to wait for it.
  const int resident =
      queue.device.sm_count * (kBlocksPerSm * norm::kMaxThreads / (rows * threads));
  const int lag = trails ? std::min<int>(2 * ceil_div(resident, period), bands) : 0;
  const norm::RowParams shape(norm, {norm::Kernel::kOnePass, threads, rows});
  const Params params{shape, problem, leaders, Divisor(period), bands, lag};
  const Grid grid{int64_t{period} * (bands + lag), rows * threads,
                  trails ? kTileBytes : norm::kExchangeBytes};
  with_index<2>(problem.centered,
                [&](auto centered) { launch<fp8_normalize<centered == 1>>(queue, grid, params); });
}

}  // namespace tk::fp8
