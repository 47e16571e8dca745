// The row `deform_conv2d`: the windows' samples as the rows of a matrix, and then a product.
// `_deform_columns` gives that matrix, as (batch, positions, taps, channels), for the gradients.
#include <algorithm>

#include "kernels/common/error.h"
#include "ops/core/dense.h"
#include "ops/core/matrices.h"
#include "ops/gemm/product.h"
#include "ops/vision/sampling.h"

namespace tk {
namespace {

// Of the samples that exist at once, unless one image has more.
constexpr int64_t kColumnBytes = 1 << 29;

constexpr Parameter kSteps[] = {
    optional_integer("stride_h", 1),   optional_integer("stride_w", 1),
    optional("padding_h", TK_INT),     optional("padding_w", TK_INT),
    optional_integer("dilation_h", 1), optional_integer("dilation_w", 1)};
constexpr Parameter kLayer[] = {required("x", TK_TENSOR), required("offset", TK_TENSOR),
                                required("weight", TK_TENSOR), optional("bias", TK_OPTIONAL_TENSOR),
                                optional("mask", TK_OPTIONAL_TENSOR)};
// Only the weight's shape is read.
constexpr Parameter kColumns[] = {kLayer[0], kLayer[1], kLayer[2],
                                  required("mask", TK_OPTIONAL_TENSOR)};
constexpr Parameter kGradient[] = {required("grad", TK_TENSOR), required("needs_x", TK_BOOL),
                                   required("needs_points", TK_BOOL)};
constexpr auto kParameters = concatenated(kLayer, kSteps);
constexpr auto kColumnParameters = concatenated(kColumns, kSteps);
constexpr auto kBackwardParameters = concatenated(kColumns, kGradient, kSteps);

enum { kX, kOffset, kWeight, kBias, kGrad, kNeedsX, kNeedsPoints };

// Dense memory in another shape.
Tensor viewed(Tensor tensor, const Shape& shape) {
  tensor.shape = shape;
  std::copy_n(contiguous_output(shape, tensor.dtype).strides, shape.rank, tensor.strides);
  return tensor;
}

struct Deformation {
  explicit Deformation(const Arguments& in)
      : x(in.tensor(kX)),
        offset(in.tensor(kOffset)),
        weight(in.tensor(kWeight)),
        mask(in.optional_tensor(in.index_of("mask"))) {
    require_images(x);
    require_rank(offset, 4, "(batch, 2 * offset groups * taps, height, width)");
    if (weight.rank() != 4 || weight.shape.is_empty() || x.shape[1] == 0 ||
        x.shape[1] % weight.shape[1] != 0 || weight.shape[0] % groups() != 0) {
      reject("weight has shape ", weight.shape,
             ", but needs 4 dimensions, none of them empty, and ",
             "groups that divide its filters and the channels of x, of shape ", x.shape);
    }
    const int64_t parts = offset.shape[1] / (2 * taps());
    if (parts == 0 || x.shape[1] % parts != 0) {
      reject("offset has shape ", offset.shape, ", but needs ", 2 * taps(), " channels for each ",
             "of a number of groups that divides the ", x.shape[1], " channels of x");
    }
    Shape wanted{4, {x.shape[0], 2 * parts * taps()}};
    for (const int side : {0, 1}) {
      const int first = in.index_of("stride_h") + side;
      const auto [size, stride, padding, dilation] =
          sides[side] = {static_cast<int>(weight.shape[2 + side]), in.at_least(1, first),
                         in.at_least(0, first + 2), in.at_least(1, first + 4)};
      const int64_t room =
          x.shape[2 + side] + 2 * int64_t{padding} - (size - int64_t{1}) * dilation - 1;
      if (room < 0) reject("x has shape ", x.shape, ", but needs room for the window of weight");
      wanted.sizes[2 + side] = room / stride + 1;
    }
    require_shape(offset, wanted, "a y and an x for each tap of each window");
    wanted.sizes[1] /= 2;
    if (mask) require_shape(*mask, wanted, "a factor for each tap of each window");
  }

  int64_t groups() const { return x.shape[1] / weight.shape[1]; }
  int64_t taps() const { return weight.shape[2] * weight.shape[3]; }
  int64_t positions() const { return offset.shape[2] * offset.shape[3]; }
  int64_t parts() const { return offset.shape[1] / (2 * taps()); }
  Shape output_shape() const {
    return {4, {x.shape[0], weight.shape[0], offset.shape[2], offset.shape[3]}};
  }
  Shape columns(int64_t images) const { return {4, {images, positions(), taps(), x.shape[1]}}; }

  Support support(const Arguments& in, const Device& device) const {
    const Shape padded{4,
                       {0, 0, x.shape[2] + 2 * int64_t{sides[0].padding},
                        x.shape[3] + 2 * int64_t{sides[1].padding}}};
    const Support room = image_support(in, {padded, output_shape()}, device);
    if (room.backend == kNoBackend) return room;
    return sampling_support(in, with_sides(x.shape, positions(), taps()), 4 * parts(), device);
  }

  // For as many images as `columns` has, from `first` on.
  vision::Sampling sampling(const Tensor& images, const Tensor& columns, int64_t first = 0) const {
    const auto part = [&](const Tensor& tensor) {
      const Tensor view = tensor.narrowed(0, first, columns.shape[0]);
      return images_of(&view);
    };
    const Tensor samples = columns.permuted({0, 3, 1, 2});
    return {part(images),
            images_of(&samples),
            {vision::Points::kOffsets, part(offset), vision::Interpolation::kBilinear,
             vision::Padding::kZeros, false, mask ? part(*mask) : vision::Images{}, sides[0],
             sides[1], static_cast<int>(parts())}};
  }

  const Tensor &x, &offset, &weight, *mask;
  vision::Sliding sides[2];
};

void infer(const Arguments& in, TkOutput* outputs) {
  const Deformation conv(in);
  require_same_dtype(conv.weight, conv.x);
  if (const Tensor* bias = in.optional_tensor(kBias)) {
    require_same_dtype(*bias, conv.x);
    require_shape(*bias, {1, {conv.weight.shape[0]}}, "a value for each filter");
  }
  outputs[0] = image_output(conv.output_shape(), conv.x.dtype, is_channels_last(conv.x));
}

Support supports(const Arguments& in, const TkOutput*, const Device& device) {
  const Deformation conv(in);
  if (const Support own = conv.support(in, device); own.backend == kNoBackend) return own;
  return matrix_support(conv.x.dtype, conv.x.shape[0] * conv.positions(), conv.weight.shape[0],
                        device);
}

const char* launch(const Call& call) {
  const Deformation conv(call.arguments);
  const Tensor &x = conv.x, &out = call.outputs[0];
  const int64_t groups = conv.groups(), taps = conv.taps(), channels = conv.weight.shape[1];
  const int64_t filters = out.shape[1] / groups, images = x.shape[0];
  const int64_t at_once =
      std::clamp<int64_t>(kColumnBytes / size_of(x.dtype) / conv.columns(1).count(), 1, images);
  return Sequence::run(call, [&](Sequence& sequence) {
    const Tensor source = with_inner_channels(sequence, x);
    const Tensor weight = viewed(
        DenseLayout(channels_last_output(conv.weight.shape, x.dtype)).input(sequence, conv.weight),
        {3, {groups, filters, taps * channels}});
    std::optional<Tensor> bias;
    if (const Tensor* given = call.arguments.optional_tensor(kBias)) {
      const DenseLayout vector(contiguous_output(given->shape, x.dtype));
      bias = viewed(vector.input(sequence, *given), {3, {groups, 1, filters}});
    }
    const bool is_staged = !DenseLayout(channels_last_output(out.shape, x.dtype)).is_that_of(out);
    const Tensor result = is_staged ? temporary_images(sequence, out, out.shape, true) : out;
    const Tensor columns = temporary_images(sequence, x, conv.columns(at_once));
    const Tensor by_group = groups > 1 ? temporary_images(sequence, x, columns.shape) : columns;

    for (int64_t first = 0; first < images; first += at_once) {
      const int64_t count = std::min(at_once, images - first), rows = count * conv.positions();
      sample(sequence, conv.sampling(source, columns.narrowed(0, 0, count), first));
      if (groups > 1) {
        sequence.copy(viewed(by_group, {4, {groups, rows, taps, channels}}),
                      viewed(columns, {4, {rows, taps, groups, channels}}).permuted({2, 0, 1, 3}));
      }
      const Tensor left = viewed(by_group, {3, {groups, rows, taps * channels}});
      const Tensor sums = viewed(result.narrowed(0, first, count), {3, {rows, groups, filters}});
      Product{left, weight, true, bias ? &*bias : nullptr}.run(sequence, sums.permuted({1, 0, 2}),
                                                               nullptr);
    }
    if (is_staged) copy_images(sequence, out, result);
  });
}

void infer_columns(const Arguments& in, TkOutput* outputs) {
  const Deformation conv(in);
  outputs[0] = contiguous_output(conv.columns(conv.x.shape[0]), conv.x.dtype);
}

Support supports_columns(const Arguments& in, const TkOutput*, const Device& device) {
  return Deformation(in).support(in, device);
}

const char* launch_columns(const Call& call) {
  const Deformation conv(call.arguments);
  Sequence::run(call, [&](Sequence& sequence) {
    sample(sequence, conv.sampling(with_inner_channels(sequence, conv.x), call.outputs[0]));
  });
  return "sample_points";
}

// The outputs are the gradients of x, the offsets and the mask.
void infer_backward(const Arguments& in, TkOutput* outputs) {
  const Deformation conv(in);
  const Tensor& x = conv.x;
  require_shape(in.tensor(kGrad), conv.columns(x.shape[0]), "the columns'");
  require_same_dtype(in.tensor(kGrad), x);
  outputs[0] = outputs[1] = outputs[2] = absent_output(x.dtype);
  if (in.integer(kNeedsX)) outputs[0] = image_output(x.shape, x.dtype, is_channels_last(x));
  if (!in.integer(kNeedsPoints)) return;
  outputs[1] = contiguous_output(conv.offset.shape, conv.offset.dtype);
  if (conv.mask) outputs[2] = contiguous_output(conv.mask->shape, conv.mask->dtype);
}

const char* launch_backward(const Call& call) {
  const Arguments& in = call.arguments;
  const Deformation conv(in);
  Sequence::run(call, [&](Sequence& sequence) {
    const Tensor& given = in.tensor(kGrad);
    const Tensor grad =
        DenseLayout(contiguous_output(given.shape, given.dtype)).input(sequence, given);
    const Tensor x = in.integer(kNeedsPoints) ? with_inner_channels(sequence, conv.x) : conv.x;
    differentiate_samples(sequence, conv.sampling(x, grad), grad.permuted({0, 3, 1, 2}),
                          call.outputs[0], call.outputs[1], &call.outputs[2]);
  });
  return "sample_points backward";
}

constexpr Op kRows[] = {
    {signature("deform_conv2d", kParameters, 1), kHopper | kCublasLt, infer, supports, launch},
    {signature("_deform_columns", kColumnParameters, 1), kPortable, infer_columns, supports_columns,
     launch_columns},
    {signature("_deform_columns_backward", kBackwardParameters, 3), kPortable, infer_backward,
     supports_columns, launch_backward},
};

const Registration kRegistration(kRows);

}  // namespace
}  // namespace tk
