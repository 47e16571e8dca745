// The rows `conv2d`, and `conv2d_nhwc` for runtimes whose tensors are all contiguous.
#include <algorithm>

#include "kernels/common/error.h"
#include "ops/core/matrices.h"
#include "ops/gemm/product.h"
#include "ops/vision/convolution.h"

namespace tk {
namespace {

// Of each pair of numbers, the first is for the height and the next for the width.
enum {
  kX,
  kWeight,
  kBias,
  kResidual,
  kStride,
  kPadding = kStride + 2,
  kDilation = kPadding + 2,
  kGroups = kDilation + 2,
  kActivation,
  kResidualFirst
};
constexpr Parameter kParameters[] = {required("x", TK_TENSOR),
                                     required("weight", TK_TENSOR),
                                     optional("bias", TK_OPTIONAL_TENSOR),
                                     optional("residual", TK_OPTIONAL_TENSOR),
                                     optional_integer("stride_h", 1),
                                     optional_integer("stride_w", 1),
                                     optional_integer("padding_h", 0),
                                     optional_integer("padding_w", 0),
                                     optional_integer("dilation_h", 1),
                                     optional_integer("dilation_w", 1),
                                     optional_integer("groups", 1),
                                     optional("activation", TK_INT),
                                     optional("residual_first", TK_BOOL)};

// A call's tensors, with the channels as their second dimension.
struct Images {
  Images(const Arguments& arguments, bool is_nhwc)
      : x(arguments.tensor(kX)), weight(arguments.tensor(kWeight)) {
    if (const Tensor* given = arguments.optional_tensor(kResidual)) residual = *given;
    if (!is_nhwc) return;
    require_rank(x, 4, "(batch, height, width, channels)");
    require_rank(weight, 4, "(out channels, height, width, in channels)");
    if (residual) require_rank(*residual, 4, "(batch, height, width, channels)");
    x = by_channels(x);
    weight = by_channels(weight);
    if (residual) residual = by_channels(*residual);
  }

  static Tensor by_channels(const Tensor& nhwc) { return nhwc.permuted({0, 3, 1, 2}); }

  Tensor x, weight;
  std::optional<Tensor> residual;
};

WindowAxis moving(WindowAxis axis, const Arguments& arguments, const Images& images, int side) {
  const Tensor &x = images.x, &weight = images.weight;
  axis.taps = weight.shape[2 + side];
  axis.step = arguments.at_least(1, kStride + side);
  axis.padding = arguments.at_least(0, kPadding + side);
  axis.dilation = arguments.at_least(1, kDilation + side);
  const int64_t padded = axis.size + 2 * axis.padding;
  if (padded == 0 || axis.taps - 1 > (padded - 1) / axis.dilation) {
    reject("x has shape ", x.shape, ", but needs room for the window of weight, of shape ",
           weight.shape, ": its padded ", side == 0 ? "height" : "width", " is ", padded,
           " and the dilation ", axis.dilation);
  }
  return axis;
}

Convolution describe(const Arguments& arguments, const Images& images) {
  const Tensor &x = images.x, &weight = images.weight;
  if (x.rank() != 4) {
    reject("x has shape ", x.shape, ", but needs the shape (batch, channels, height, width)");
  }
  if (weight.rank() != 4 || weight.shape.is_empty()) {
    reject("weight has shape ", weight.shape, ", but needs 4 dimensions, none of them empty");
  }
  require_same_dtype(weight, x);
  const int64_t groups = arguments.at_least(1, kGroups);
  if (x.shape[1] % groups != 0 || weight.shape[0] % groups != 0) {
    reject("groups is ", groups, ", but needs to divide the ", x.shape[1], " input and ",
           weight.shape[0], " output channels");
  }
  if (weight.shape[1] != x.shape[1] / groups) {
    reject("weight has shape ", weight.shape, ", but needs size ", x.shape[1] / groups,
           " in dimension 1 to match x of shape ", x.shape, " with groups = ", groups);
  }
  Window window = pixels_of(x);
  window.height = moving(window.height, arguments, images, 0);
  window.width = moving(window.width, arguments, images, 1);
  return {x,
          weight,
          arguments.optional_tensor(kBias),
          images.residual ? &*images.residual : nullptr,
          window,
          arguments.activation(kActivation),
          arguments.integer(kResidualFirst) != 0};
}

template <bool kIsNhwc>
void infer(const Arguments& arguments, TkOutput* outputs) {
  const Images images(arguments, kIsNhwc);
  const Convolution conv = describe(arguments, images);
  const Shape shape{4,
                    {conv.x.shape[0], conv.weight.shape[0], conv.window.height.positions(),
                     conv.window.width.positions()}};
  if (conv.bias != nullptr) {
    if (!fits_epilogue(conv.x.dtype, conv.bias->dtype)) require_same_dtype(*conv.bias, conv.x);
    if (const Shape wanted{1, {shape[1]}}; !(conv.bias->shape == wanted)) {
      reject("bias has shape ", conv.bias->shape, ", but needs ", wanted,
             " to match weight of shape ", conv.weight.shape);
    }
  }
  DType dtype = conv.x.dtype;
  if (conv.residual != nullptr) {
    require_broadcast(*conv.residual, shape);
    dtype = promote(dtype, conv.residual->dtype);
  }
  if (kIsNhwc) {
    outputs[0] = contiguous_output({4, {shape[0], shape[2], shape[3], shape[1]}}, dtype);
  } else if (is_channels_last(conv.x) || is_channels_last(conv.weight)) {
    outputs[0] = channels_last_output(shape, dtype);
  } else {
    outputs[0] = contiguous_output(shape, dtype);
  }
}

template <bool kIsNhwc>
Support supports(const Arguments& arguments, const TkOutput*, const Device& device) {
  const Images images(arguments, kIsNhwc);
  const Convolution conv = describe(arguments, images);
  const Window& window = conv.window;
  if (arguments.integer(kGroups) != 1) return {kNoBackend, "the kernel needs groups = 1"};
  if (conv.residual != nullptr && conv.residual->dtype != conv.x.dtype) {
    return {kNoBackend, "the kernel needs a residual in the dtype of x"};
  }
  if (!window.height.suits_tma() || !window.width.suits_tma()) {
    return {kNoBackend,
            "the kernel needs strides up to 8, padding up to 127, and a window that "
            "is at most 129 pixels larger than its padding"};
  }
  if (window.height.size == 0 || window.width.size == 0) {
    return {kNoBackend, "x has no pixels"};
  }
  const int64_t filters = conv.weight.shape[0];
  const int64_t columns = std::max(window.width.size, window.width.positions());
  if (window.images * window.height.size > kMaxGemmExtent / columns ||
      std::max(filters, round_up(window.channels, 64)) > kMaxGemmExtent / window.taps()) {
    return kExtentRefusal;
  }
  return matrix_support(conv.x.dtype, window.positions(), filters, device);
}

template <bool kIsNhwc>
const char* launch(const Call& call) {
  const Images images(call.arguments, kIsNhwc);
  const Convolution conv = describe(call.arguments, images);
  const Tensor out = kIsNhwc ? Images::by_channels(call.outputs[0]) : call.outputs[0];
  return Sequence::run(call, [&](Sequence& sequence) { conv.run(sequence, out); });
}

template <bool kIsNhwc>
constexpr Op row(const char* name) {
  return {signature(name, kParameters, 1), kHopper, infer<kIsNhwc>, supports<kIsNhwc>,
          launch<kIsNhwc>};
}

constexpr Op kRows[] = {row<false>("conv2d"), row<true>("conv2d_nhwc")};

const Registration kRegistration(kRows);

}  // namespace
}  // namespace tk
