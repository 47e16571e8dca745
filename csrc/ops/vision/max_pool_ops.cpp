// The rows `max_pool2d`; `_max_pool2d_forward`, which also says which tap of each window won; and
// `_max_pool2d_backward`.
#include "kernels/common/error.h"
#include "kernels/vision/pool/max_pool.h"
#include "ops/vision/images.h"

namespace tk {
namespace {

constexpr Parameter kWindow[] = {
    required("kernel_h", TK_INT),      required("kernel_w", TK_INT),
    required("stride_h", TK_INT),      required("stride_w", TK_INT),
    optional("padding_h", TK_INT),     optional("padding_w", TK_INT),
    optional_integer("dilation_h", 1), optional_integer("dilation_w", 1),
    optional("ceil_mode", TK_BOOL)};
constexpr Parameter kInput[] = {required("x", TK_TENSOR)};
constexpr Parameter kSaved[] = {required("grad", TK_TENSOR),
                                required("choices", TK_TENSOR).holding(Holds::kClasses),
                                required("input_size", TK_TENSOR).holding(Holds::kAnything)};
constexpr auto kParameters = concatenated(kInput, kWindow);
constexpr auto kBackwardParameters = concatenated(kSaved, kWindow);

struct Pooling {
  Pooling(const Arguments& in, const Shape& shape)
      : down(sliding_of(in, in.index_of("kernel_h"), 0)),
        across(sliding_of(in, in.index_of("kernel_h"), 1)),
        whole(shape) {
    const bool rounds_up = in.integer(in.index_of("ceil_mode"));
    const int64_t height = pooled_size(whole, 0, down, rounds_up);
    pooled = with_sides(whole, height, pooled_size(whole, 1, across, rounds_up));
  }

  DType choice_dtype() const {
    return int64_t{down.size} * across.size <= vision::kMostChoices ? DType::kUInt8 : DType::kInt64;
  }

  Support support(const Arguments& in, bool has_choices, const Device& device) const {
    if (has_choices && choice_dtype() != DType::kUInt8) {
      return {kNoBackend, "the gradient's kernel takes windows of up to 256 pixels"};
    }
    const auto reach = [](const vision::Sliding& side) {
      return int64_t{side.size} * side.dilation + side.stride;
    };
    return image_support(in, {whole, pooled, {4, {0, 0, reach(down), reach(across)}}}, device);
  }

  vision::Sliding down, across;
  Shape whole, pooled;
};

template <bool kChooses>
void infer(const Arguments& in, TkOutput* outputs) {
  const Tensor& x = in.tensor(0);
  require_images(x);
  const Pooling pooling(in, x.shape);
  outputs[0] = image_output(pooling.pooled, x.dtype, is_channels_last(x));
  if (kChooses)
    outputs[1] = image_output(pooling.pooled, pooling.choice_dtype(), is_channels_last(x));
}

template <bool kChooses>
Support supports(const Arguments& in, const TkOutput*, const Device& device) {
  return Pooling(in, in.tensor(0).shape).support(in, kChooses, device);
}

template <bool kChooses>
const char* launch(const Call& call) {
  if constexpr (kWithCuda) {
    const Tensor& x = call.arguments.tensor(0);
    const Pooling pooling(call.arguments, x.shape);
    vision::run_forward(call.queue, {images_of(&x), images_of(call.outputs),
                                     images_of(kChooses ? call.outputs + 1 : nullptr), pooling.down,
                                     pooling.across});
  }
  return "max_pool";
}

namespace backward {

enum { kGrad, kChoices, kInputSize };

Pooling describe(const Arguments& in) {
  return {in, with_sides_of(in.tensor(kGrad).shape, in.tensor(kInputSize))};
}

void infer(const Arguments& in, TkOutput* outputs) {
  const Tensor &grad = in.tensor(kGrad), &choices = in.tensor(kChoices);
  require_images(grad);
  const Pooling pooling = describe(in);
  for (const Tensor* each : {&grad, &choices}) require_shape(*each, pooling.pooled, "the output's");
  if (choices.dtype != pooling.choice_dtype()) {
    reject("choices has dtype ", choices.dtype, ", but needs ", pooling.choice_dtype());
  }
  outputs[0] = image_output(pooling.whole, grad.dtype, is_channels_last(choices));
}

Support supports(const Arguments& in, const TkOutput*, const Device& device) {
  return describe(in).support(in, true, device);
}

const char* launch([[maybe_unused]] const Call& call) {
  if constexpr (kWithCuda) {
    const Arguments& in = call.arguments;
    const Pooling pooling = describe(in);
    vision::run_backward(call.queue,
                         {images_of(call.outputs), images_of(&in.tensor(kGrad)),
                          images_of(&in.tensor(kChoices)), pooling.down, pooling.across});
  }
  return "max_pool backward";
}

}  // namespace backward

constexpr Op kRows[] = {
    {signature("max_pool2d", kParameters, 1), kPortable, infer<false>, supports<false>,
     launch<false>},
    {signature("_max_pool2d_forward", kParameters, 2), kPortable, infer<true>, supports<true>,
     launch<true>},
    {signature("_max_pool2d_backward", kBackwardParameters, 1), kPortable, backward::infer,
     backward::supports, backward::launch},
};

const Registration kRegistration(kRows);

}  // namespace
}  // namespace tk
