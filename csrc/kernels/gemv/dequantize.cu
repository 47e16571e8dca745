// Stored weights, written out in the half type. A warp takes a row.
#include "kernels/gemv/scales.cuh"

namespace tk::gemv {
namespace {

constexpr int kWarps = 8, kPiecesAtOnce = 4;

template <class Format>
__global__ void __launch_bounds__(kWarps* kWarpThreads)
    dequantize_kernel(const __grid_constant__ Dequantization p) {
  using T = typename Format::Half;
  using Stored = Vector<uint32_t, 4 / Format::kPieces>;
  const int64_t row = int64_t{blockIdx.x} * kWarps + threadIdx.x / kWarpThreads;
  const int column = row % p.weight.columns, pieces = p.k / kPieceValues;
  Weight weight = p.weight;
  go_to_expert(weight, row / p.weight.columns);
  const auto* source =
      reinterpret_cast<const Stored*>(weight.values + int64_t{column} * weight.row_bytes);
  auto* target = reinterpret_cast<uint4*>(static_cast<T*>(p.out) + row * p.out_stride);
  wait_for_previous_kernel();
  if (row >= p.experts * weight.columns) return;

  for (int first = threadIdx.x % kWarpThreads; first < pieces;
       first += kPiecesAtOnce * kWarpThreads) {
    uint4 stored[kPiecesAtOnce] = {};
    StoredScale scales[kPiecesAtOnce];
#pragma unroll
    for (int i = 0; i < kPiecesAtOnce; ++i) {
      const int piece = min(first + i * kWarpThreads, pieces - 1);
      const Stored words = source[piece];
      memcpy(&stored[i], &words, sizeof(words));
      scales[i] = scale_at(weight, scale_index(weight, column, piece * kPieceValues));
    }
#pragma unroll
    for (int i = 0; i < kPiecesAtOnce; ++i) {
      const Scale scale = Format::prepare(weight, scales[i]);
      uint4 values = Format::reorder(Format::piece(stored[i], 0, scale));
      if constexpr (Format::kScalesSums) {
        const float step = __uint_as_float(scale.step);
        const auto scaled = [&](uint32_t word) {
          const float2 pair = unpack_pair<T>(word);
          return pack_pair<T>(pair.x * step, pair.y * step);
        };
        values = {scaled(values.x), scaled(values.y), scaled(values.z), scaled(values.w)};
      }
      if (first + i * kWarpThreads < pieces) target[first + i * kWarpThreads] = values;
    }
  }
}

}  // namespace
}  // namespace tk::gemv

namespace tk {

void launch_dequantization(const Queue& queue, const Dequantization& problem) {
  using namespace gemv;
  const Grid grid{ceil_div(problem.experts * problem.weight.columns, kWarps),
                  kWarps * kWarpThreads};
  with_format(problem.dtype, problem.weight_dtype, true, [&](auto format) {
    using Format = decltype(format);
    if constexpr (kIsQuantized<Format>) launch<dequantize_kernel<Format>>(queue, grid, problem);
  });
}

}  // namespace tk
