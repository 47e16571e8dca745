// The row `conv2d`.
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

int64_t at_least(int64_t lowest, const Arguments& arguments, int index) {
  const int64_t value = arguments.integer(index);
  if (value < lowest || value > INT32_MAX) {
    reject(kParameters[index].name, " is ", value, ", but needs to be from ", lowest,
           " to 2^31 - 1");
  }
  return value;
}

WindowAxis moving(WindowAxis axis, const Arguments& arguments, int side) {
  const Tensor &x = arguments.tensor(kX), &weight = arguments.tensor(kWeight);
  axis.taps = weight.shape[2 + side];
  axis.step = at_least(1, arguments, kStride + side);
  axis.padding = at_least(0, arguments, kPadding + side);
  axis.dilation = at_least(1, arguments, kDilation + side);
  const int64_t padded = axis.size + 2 * axis.padding;
  if (padded == 0 || axis.taps - 1 > (padded - 1) / axis.dilation) {
    reject("x has shape ", x.shape, ", but needs room for the window of weight, of shape ",
           weight.shape, ": its padded ", side == 0 ? "height" : "width", " is ", padded,
           " and the dilation ", axis.dilation);
  }
  return axis;
}

Convolution describe(const Arguments& arguments) {
  const Tensor &x = arguments.tensor(kX), &weight = arguments.tensor(kWeight);
  if (x.rank() != 4) {
    reject("x has shape ", x.shape, ", but needs the shape (batch, channels, height, width)");
  }
  if (weight.rank() != 4 || weight.shape.is_empty()) {
    reject("weight has shape ", weight.shape, ", but needs 4 dimensions, none of them empty");
  }
  require_same_dtype(weight, x);
  const int64_t groups = at_least(1, arguments, kGroups);
  if (x.shape[1] % groups != 0 || weight.shape[0] % groups != 0) {
    reject("groups is ", groups, ", but needs to divide the ", x.shape[1], " input and ",
           weight.shape[0], " output channels");
  }
  if (weight.shape[1] != x.shape[1] / groups) {
    reject("weight has shape ", weight.shape, ", but needs size ", x.shape[1] / groups,
           " in dimension 1 to match x of shape ", x.shape, " with groups = ", groups);
  }
  Window window = pixels_of(x);
  window.height = moving(window.height, arguments, 0);
  window.width = moving(window.width, arguments, 1);
  return {x,
          weight,
          arguments.optional_tensor(kBias),
          arguments.optional_tensor(kResidual),
          window,
          arguments.activation(kActivation),
          arguments.integer(kResidualFirst) != 0};
}

void infer(const Arguments& arguments, TkOutput* outputs) {
  const Convolution conv = describe(arguments);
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
  outputs[0] = is_channels_last(conv.x) || is_channels_last(conv.weight)
                   ? channels_last_output(shape, dtype)
                   : contiguous_output(shape, dtype);
}

Support supports(const Arguments& arguments, const TkOutput*, const Device& device) {
  const Convolution conv = describe(arguments);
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

const char* launch(const Call& call) {
  const Convolution conv = describe(call.arguments);
  return Sequence::run(call, [&](Sequence& sequence) { conv.run(sequence, call.outputs[0]); });
}

constexpr Op kRows[] = {{signature("conv2d", kParameters, 1), kHopper, infer, supports, launch}};

const Registration kRegistration(kRows);

}  // namespace
}  // namespace tk
