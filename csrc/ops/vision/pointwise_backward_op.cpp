// The row `_conv2d_pointwise_backward`: the gradients of a 1 x 1 convolution, as two products.
#include <algorithm>

#include "kernels/common/error.h"
#include "ops/core/dense.h"
#include "ops/core/matrices.h"

namespace tk {
namespace {

enum { kGrad, kX, kWeight, kStrideH, kStrideW, kNeedsX, kNeedsWeight };
constexpr Parameter kParameters[] = {required("grad", TK_TENSOR),      required("x", TK_TENSOR),
                                     required("weight", TK_TENSOR),    required("stride_h", TK_INT),
                                     required("stride_w", TK_INT),     required("needs_x", TK_BOOL),
                                     required("needs_weight", TK_BOOL)};

// The pixels that the window visits, with their channels last.
Tensor visited(Tensor images, const Arguments& in) {
  for (const int dim : {2, 3}) {
    const int step = in.at_least(1, kStrideH + dim - 2);
    images.shape.sizes[dim] = ceil_div(images.shape[dim], step);
    images.strides[dim] *= step;
  }
  return images.permuted({0, 2, 3, 1});
}

void infer(const Arguments& in, TkOutput* outputs) {
  const Tensor &grad = in.tensor(kGrad), &x = in.tensor(kX), &weight = in.tensor(kWeight);
  for (const Tensor* tensor : {&grad, &x, &weight}) {
    require_rank(*tensor, 4, "(count, channels, height, width)");
    require_same_dtype(*tensor, grad);
  }
  const Shape read = visited(x, in).shape;
  if (!(weight.shape == Shape{4, {grad.shape[1], x.shape[1], 1, 1}}) ||
      !(grad.shape == Shape{4, {read[0], weight.shape[0], read[1], read[2]}})) {
    reject("grad has shape ", grad.shape, ", but needs that of a 1 x 1 convolution of ", x.shape,
           " with ", weight.shape);
  }
  const TkOutput absent = absent_output(x.dtype);
  outputs[0] = in.integer(kNeedsX) ? channels_last_output(x.shape, x.dtype) : absent;
  outputs[1] = in.integer(kNeedsWeight) ? contiguous_output(weight.shape, x.dtype) : absent;
}

Support supports(const Arguments& in, const TkOutput*, const Device& device) {
  const Tensor& weight = in.tensor(kWeight);
  return matrix_support(weight.dtype, row_count(visited(in.tensor(kX), in).shape),
                        std::max(weight.shape[0], weight.shape[1]), device);
}

const char* launch(const Call& call) {
  const Arguments& in = call.arguments;
  const Tensor x = visited(in.tensor(kX), in), weight = in.tensor(kWeight).permuted({0, 1});
  const int64_t pixels = row_count(x.shape), filters = weight.shape[0], channels = weight.shape[1];
  return Sequence::run(call, [&](Sequence& sequence) {
    const Matrix grad = sequence.input_rows(in.tensor(kGrad).permuted({0, 2, 3, 1}));
    if (in.integer(kNeedsWeight)) {
      const Tensor out = call.outputs[1].permuted({0, 1});
      sequence.multiply(weight_gradient(grad, sequence.input_rows(x), out, pixels));
    }
    if (!in.integer(kNeedsX)) return;
    if (in.integer(kStrideH) > 1 || in.integer(kStrideW) > 1) sequence.fill(call.outputs[0], 0);
    const Tensor out = visited(call.outputs[0], in);
    DenseLayout(contiguous_output(out.shape, out.dtype)).output(sequence, out, [&](char* data) {
      sequence.multiply(product_of(grad, transposed(*view_rows(weight)),
                                   {data, out.dtype, channels, 1}, pixels, channels, filters));
    });
  });
}

constexpr Op kRows[] = {
    {signature("_conv2d_pointwise_backward", kParameters, 2), kHopper, infer, supports, launch}};

const Registration kRegistration(kRows);

}  // namespace
}  // namespace tk
