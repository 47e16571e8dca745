#include "ops/vision/convolution.h"

#include <algorithm>
#include <optional>

#include "kernels/gemm/plan/tiles.h"
#include "kernels/vision/conv/pixels.h"
#include "ops/core/dimensions.h"
#include "ops/core/matrices.h"

namespace tk {
namespace {

constexpr int kVectorElements = kVectorBytes / gemm::kOperandBytes;

struct Images {
  void* data;
  Window window;

  // A pixel per row, if one stride leads from each to the next.
  std::optional<Matrix> as_rows(DType dtype) const {
    Dimensions<1> rows;
    rows.wrap({window.width.size, {window.width.stride}});
    rows.wrap({window.height.size, {window.height.stride}});
    rows.wrap({window.images, {window.image_stride}});
    if (rows.count() > 1 || window.channel_stride > 1) return std::nullopt;
    return Matrix{data, dtype, rows[0].strides[0], window.channel_stride};
  }

  bool suits_tma() const {
    const auto is_aligned = [](int64_t size, int64_t stride) {
      return size == 1 || (stride > 0 && stride % kVectorElements == 0);
    };
    return window.channel_stride == 1 && is_vector_aligned(data) &&
           is_aligned(window.images, window.image_stride) &&
           is_aligned(window.height.size, window.height.stride) &&
           is_aligned(window.width.size, window.width.stride);
  }
};

// Uninitialised channels-last images of the same sizes, whose pixels straddle no cache line.
Images packed_like(Sequence& sequence, Window window) {
  int64_t pitch = kVectorElements;
  while (pitch < std::min<int64_t>(window.channels, gemm::kBlockK)) pitch *= 2;
  window.channel_stride = 1;
  window.width.stride = round_up(window.channels, pitch);
  window.height.stride = window.width.size * window.width.stride;
  window.image_stride = window.height.size * window.height.stride;
  return {sequence.reserve(window.images * window.image_stride * gemm::kOperandBytes), window};
}

// With `folds`, the taps along the width become channels of the copy.
Images packed_copy(Sequence& sequence, const Images& source, bool folds = false) {
  Window read = source.window, written = source.window;
  if (folds) {
    written.channels *= read.width.taps;
    written.width = {read.width.positions(), 0};
  } else {
    read.width = {read.width.size, read.width.stride};
  }
  const Images copy = packed_like(sequence, written);
  if constexpr (kWithCuda) {
    sequence.launch([&](const Queue& queue) {
      conv::gather_pixels(queue, source.data, read, copy.data, copy.window.width.stride);
    });
  }
  return copy;
}

// Each tap takes whole blocks of K, which an RGB image would leave nearly empty.
bool should_fold(const Window& window) {
  return window.width.taps > 1 && window.channels <= gemm::kBlockK / 4 &&
         window.width.taps * window.channels <= 2 * gemm::kBlockK;
}

bool is_pointwise(const WindowAxis& axis) {
  return axis.taps == 1 && axis.step == 1 && axis.padding == 0;
}

// Filters are images whose pixels are the taps. Returns the first tap's matrix.
Matrix filter_matrix(Sequence& sequence, const Tensor& weight, bool folds) {
  Images filters{weight.data, pixels_of(weight)};
  const WindowAxis &height = filters.window.height, &width = filters.window.width;
  filters.window.width.taps = width.size;
  const bool taps_are_evenly_spaced =
      height.size == 1 || width.size == 1 || height.stride == width.size * width.stride;
  if (folds || !filters.suits_tma() || !taps_are_evenly_spaced) {
    filters = packed_copy(sequence, filters, folds);
  }
  const int64_t tap_stride = width.size > 1 ? width.stride : height.stride;
  return {filters.data,
          weight.dtype,
          filters.window.image_stride,
          1,
          {height.size * width.size > 1 ? tap_stride : 0}};
}

Matrix residual_rows(Sequence& sequence, Tensor residual, const Shape& shape) {
  Images images{residual.data, pixels_of(residual)};
  images.window.images = shape[0];
  images.window.channels = shape[1];
  images.window.height.size = shape[2];
  images.window.width.size = shape[3];
  const std::optional<Matrix> rows = images.as_rows(residual.dtype);
  return rows ? *rows : *packed_copy(sequence, images).as_rows(residual.dtype);
}

}  // namespace

Window pixels_of(const Tensor& tensor) {
  const Shape& shape = tensor.shape;
  return {shape.from_end(3),
          tensor.stride_from_end(3),
          shape.from_end(2),
          tensor.stride_from_end(2),
          {shape.from_end(1), tensor.stride_from_end(1)},
          {shape.from_end(0), tensor.stride_from_end(0)}};
}

void Convolution::run(Sequence& sequence, const Tensor& out) const {
  const bool folds = should_fold(window);
  Images input{x.data, window};
  if (folds || !input.suits_tma()) input = packed_copy(sequence, input, folds);
  const Matrix filters = filter_matrix(sequence, weight, folds);

  const Images target{out.data, pixels_of(out)};
  const bool is_staged = !target.as_rows(out.dtype);
  const Images result = is_staged ? packed_like(sequence, target.window) : target;

  const Window& read = input.window;
  GemmProblem problem =
      product_of({input.data, x.dtype}, filters, *result.as_rows(out.dtype), read.positions(),
                 weight.shape[0], read.taps() * round_up(read.channels, gemm::kBlockK));
  problem.epilogue.out_is_padded = is_staged;
  problem.epilogue.bias = bias_row(bias);
  problem.epilogue.activation = activation;
  if (residual != nullptr) problem.epilogue.addend = residual_rows(sequence, *residual, out.shape);

  FusedGemm gemm{Fusion::kConvolution, &problem};
  gemm.window = read;
  gemm.adds_first = residual != nullptr && residual_first && activation != TK_ACTIVATION_NONE;
  // A plain product has more tiles to choose from.
  const std::optional<Matrix> rows = input.as_rows(x.dtype);
  if (rows && is_pointwise(read.height) && is_pointwise(read.width) && !gemm.adds_first) {
    gemm.fusion = Fusion::kNone;
    problem.a = *rows;
    problem.k = read.channels;
  }
  sequence.multiply(gemm);

  if constexpr (kWithCuda) {
    if (!is_staged) return;
    sequence.launch([&](const Queue& queue) {
      conv::scatter_pixels(queue, out.data, target.window, result.data, result.window.width.stride);
    });
  }
}

}  // namespace tk
