// The rows `avg_pool2d`, `adaptive_avg_pool2d` and `interpolate`, each with its `_backward`. All
// are one filter for the height and one for the width.
#include <cmath>

#include <algorithm>

#include "kernels/common/error.h"
#include "ops/vision/images.h"

namespace tk {
namespace {

using vision::Filter;

// Each kind has the options that start at `first`. From them, `shape` checks and gives the
// output's, and `filter` that of one side.
struct Average {
  enum { kCeilMode = 6, kCountsPadding, kDivisor };
  static constexpr Parameter kOptions[] = {
      required("kernel_h", TK_INT),        required("kernel_w", TK_INT),
      required("stride_h", TK_INT),        required("stride_w", TK_INT),
      optional("padding_h", TK_INT),       optional("padding_w", TK_INT),
      optional("ceil_mode", TK_BOOL),      optional_integer("count_include_pad", 1, TK_BOOL),
      optional("divisor_override", TK_INT)};

  static Shape shape(const Arguments& in, int first, Shape shape) {
    for (const int side : {0, 1}) {
      shape.sizes[2 + side] = pooled_size(shape, side, sliding_of(in, first, side, false),
                                          in.integer(first + kCeilMode));
    }
    return shape;
  }

  static Filter filter(const Arguments& in, int first, int side, bool, Filter filter) {
    const auto [size, stride, padding, dilation] = sliding_of(in, first, side, false);
    const int64_t divisor = in.integer(first + kDivisor);
    return {Filter::kBox,
            filter.inputs,
            filter.outputs,
            1.0f * stride,
            false,
            size,
            stride,
            padding,
            in.integer(first + kCountsPadding) != 0,
            side == 0 ? 1.0f * divisor : divisor != 0};
  }
};

struct Adaptive {
  static constexpr Parameter kOptions[] = {
      optional("size", TK_OPTIONAL_TENSOR).holding(Holds::kAnything), optional("height", TK_INT),
      optional("width", TK_INT)};

  static Shape shape(const Arguments& in, int first, const Shape& shape) {
    return with_given_sides(shape, in, first);
  }

  static Filter filter(const Arguments&, int, int, bool, Filter filter) { return filter; }
};

struct Interpolation {
  enum { kStep = 3, kMode = kStep + 2, kAlignsCorners, kAntialias };
  // A step is the inverse of a scale factor. ONNX keeps floats in 32 bits, as the kernel does a
  // step.
  static constexpr Parameter kOwnOptions[] = {
      optional("step_h", TK_OPTIONAL_FLOAT), optional("step_w", TK_OPTIONAL_FLOAT),
      optional("mode", TK_INT), optional("align_corners", TK_BOOL), optional("antialias", TK_BOOL)};
  static constexpr auto kOptions = concatenated(Adaptive::kOptions, kOwnOptions);

  static Shape shape(const Arguments& in, int first, const Shape& input) {
    const int mode = in.choice(first + kMode, {"nearest", "nearest-exact", "bilinear", "bicubic"});
    if (mode < Filter::kLinear &&
        (in.integer(first + kAlignsCorners) || in.integer(first + kAntialias))) {
      reject("align_corners and antialias need the mode bilinear or bicubic");
    }
    for (const int side : {0, 1}) {
      const double step = in.optional_real(first + kStep + side).value_or(1);
      if (!(step > 0)) reject("a step is ", step, ", but needs to be positive");
    }
    return with_given_sides(input, in, first);
  }

  static Filter filter(const Arguments& in, int first, int side, bool keeps_size, Filter filter) {
    const bool is_smooth = in.integer(first + kAntialias);
    filter.kind = static_cast<Filter::Kind>(in.integer(first + kMode) + 2 * is_smooth);
    filter.aligns_corners = in.integer(first + kAlignsCorners);
    if (keeps_size && !is_smooth) {
      return {Filter::kNearest, filter.inputs, filter.outputs, 1};  // PyTorch copies.
    }
    if (filter.aligns_corners) {
      filter.step = filter.outputs > 1 ? (filter.inputs - 1.0f) / (filter.outputs - 1) : 0;
    } else if (const std::optional<double> step = in.optional_real(first + kStep + side)) {
      filter.step = *step;
    }
    return filter;
  }
};

constexpr Parameter kInput[] = {required("x", TK_TENSOR)};
constexpr Parameter kGradient[] = {required("grad", TK_TENSOR),
                                   required("input_size", TK_TENSOR).holding(Holds::kAnything),
                                   required("channels_last", TK_BOOL)};

template <class Kind, bool kIsBackward>
struct Row {
  static constexpr int kFirst = kIsBackward ? std::size(kGradient) : std::size(kInput);

  explicit Row(const Arguments& in) : given(in.tensor(0)) {
    require_images(given);
    input = kIsBackward ? with_sides_of(given.shape, in.tensor(1)) : given.shape;
    output = Kind::shape(in, kFirst, input);
  }

  // Needs sides that the kernels take.
  Filter filter(const Arguments& in, int side) const {
    const int inputs = input[2 + side], outputs = output[2 + side];
    return Kind::filter(in, kFirst, side, input == output,
                        {Filter::kAdaptive, inputs, outputs, 1.0f * inputs / outputs});
  }

  static void infer(const Arguments& in, TkOutput* outputs) {
    const auto [given, input, output] = Row(in);
    if (kIsBackward) require_shape(given, output, "the output's");
    outputs[0] = kIsBackward ? image_output(input, given.dtype, in.integer(2))
                             : image_output(output, given.dtype, is_channels_last(given));
  }

  static Support supports(const Arguments& in, const TkOutput*, const Device& device) {
    const Row row(in);
    const Support support = image_support(in, {row.input, row.output}, device);
    for (int side = 0; side < 2 && support.backend != kNoBackend; ++side) {
      const Filter filter = row.filter(in, side);
      if (filter.step * filter.outputs + filter.size > 4 * vision::kLongestSide ||
          1.0 * filter.inputs * filter.most_readers() + 1.0 * filter.outputs * filter.most_taps() >
              1 << 26) {
        return {kNoBackend, "the windows along a side reach over 2^24 pixels, or have 2^26 taps"};
      }
    }
    return support;
  }

  static const char* launch(const Call& call) {
    const Row row(call.arguments);
    const vision::Resampling problem{images_of(&row.given),
                                     images_of(call.outputs),
                                     {row.filter(call.arguments, 0), row.filter(call.arguments, 1)},
                                     kIsBackward};
    Sequence::run(call, [&](Sequence& sequence) { resample(sequence, problem); });
    return kIsBackward ? "resample backward" : "resample";
  }

  const Tensor& given;
  Shape input, output;
};

template <class Kind>
constexpr auto kParameters = concatenated(kInput, Kind::kOptions);
template <class Kind>
constexpr auto kBackwardParameters = concatenated(kGradient, Kind::kOptions);

template <class Kind, bool kIsBackward>
constexpr Op row(const char* name) {
  using Functions = Row<Kind, kIsBackward>;
  return {kIsBackward ? signature(name, kBackwardParameters<Kind>, 1)
                      : signature(name, kParameters<Kind>, 1),
          kPortable, Functions::infer, Functions::supports, Functions::launch};
}

constexpr Op kRows[] = {
    row<Average, false>("avg_pool2d"),
    row<Average, true>("_avg_pool2d_backward"),
    row<Adaptive, false>("adaptive_avg_pool2d"),
    row<Adaptive, true>("_adaptive_avg_pool2d_backward"),
    row<Interpolation, false>("interpolate"),
    row<Interpolation, true>("_interpolate_backward"),
};

const Registration kRegistration(kRows);

}  // namespace
}  // namespace tk
