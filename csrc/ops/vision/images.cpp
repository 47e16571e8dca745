#include "ops/vision/images.h"

#include <algorithm>

#include "kernels/common/error.h"

namespace tk {

namespace {

bool is_compact(const Tensor& tensor) {
  return tensor.shape.is_empty() || tensor.narrowed(0, 0, 1).span() <= INT32_MAX;
}

}  // namespace

void require_images(const Tensor& tensor) {
  require_rank(tensor, 4, "(batch, channels, height, width)");
  if (tensor.shape[2] == 0 || tensor.shape[3] == 0) {
    reject(tensor.name, " has shape ", tensor.shape, ", but needs at least one pixel");
  }
}

void require_shape(const Tensor& tensor, const Shape& shape, const char* why) {
  if (!(tensor.shape == shape)) {
    reject(tensor.name, " has shape ", tensor.shape, ", but needs ", shape, ", ", why);
  }
}

Shape with_sides(const Shape& model, int64_t height, int64_t width) {
  return {4, {model[0], model[1], height, width}};
}

Shape with_sides_of(const Shape& model, const Tensor& size) {
  const Shape shape = with_sides(model, size.shape.from_end(1), size.shape.from_end(0));
  if (size.rank() < 2 || shape[2] == 0 || shape[3] == 0) {
    reject(size.name, " has shape ", size.shape, ", but needs to end in a height and a width");
  }
  return shape;
}

Shape with_given_sides(const Shape& model, const Arguments& arguments, int index) {
  if (const Tensor* size = arguments.optional_tensor(index)) return with_sides_of(model, *size);
  const int height = arguments.at_least(1, index + 1);
  return with_sides(model, height, arguments.at_least(1, index + 2));
}

TkOutput image_output(const Shape& shape, DType dtype, bool is_channels_last) {
  return (is_channels_last ? channels_last_output : contiguous_output)(shape, dtype);
}

Support image_support(const Arguments& arguments, std::initializer_list<Shape> shapes,
                      const Device& device) {
  const DType dtype = arguments.tensor(0).dtype;
  bool fits = true;
  for (int i = 0; i < arguments.count(); ++i) {
    const Tensor* tensor = arguments.optional_tensor(i);
    fits &= tensor == nullptr || tensor->rank() == 0 || is_compact(*tensor);
  }
  for (const Shape& shape : shapes) {
    const double plane = 1.0 * shape[2] * shape[3];
    const int64_t runs = ceil_div(std::max<int64_t>(shape[1], 1), vision::run_length(dtype));
    fits &= std::max(shape[2], shape[3]) <= vision::kLongestSide && plane * shape[1] <= INT32_MAX &&
            (plane * shape[0] + 32) * runs < 0.99 * INT32_MAX;
  }
  if (fits) return best_of(kPortable, dtype, device);
  return {kNoBackend,
          "the kernels take sides up to 2^22, images within 2^31 elements, and 2^31 vectors"};
}

vision::Images images_of(const Tensor* tensor) {
  if (tensor == nullptr || tensor->shape.is_empty()) return {};
  const auto size = [&](int back) -> int { return tensor->shape.from_end(back); };
  const auto stride = [&](int back) -> int { return tensor->stride_from_end(back); };
  if (!is_compact(*tensor)) reject(tensor->name, " needs each image within 2^31 elements");
  return {
      tensor->data, tensor->dtype, size(3),  size(2), size(1), size(0), tensor->stride_from_end(3),
      stride(2),    stride(1),     stride(0)};
}

void resample([[maybe_unused]] Sequence& sequence,
              [[maybe_unused]] const vision::Resampling& problem) {
  if constexpr (kWithCuda) {
    char* scratch = sequence.reserve(vision::scratch_bytes(problem));
    sequence.launch([&](const Queue& queue) { vision::run(queue, problem, scratch); });
  }
}

void copy_images(Sequence& sequence, const Tensor& target, const Tensor& source) {
  const vision::Images in = images_of(&source);
  const auto same = [](int size) {
    return vision::Filter{vision::Filter::kNearest, size, size, 1};
  };
  resample(sequence, {in, images_of(&target), {same(in.height), same(in.width)}});
}

vision::Sliding sliding_of(const Arguments& arguments, int first, int side, bool is_dilated) {
  const auto option = [&](int lowest, int pair) {
    return arguments.at_least(lowest, first + 2 * pair + side);
  };
  return {option(1, 0), option(1, 1), option(0, 2), is_dilated ? option(1, 3) : 1};
}

int64_t pooled_size(const Shape& shape, int side, const vision::Sliding& window, bool rounds_up) {
  const auto [size, stride, padding, dilation] = window;
  if (padding > size / 2) {
    reject("padding is ", padding, ", but needs to be at most half of the kernel's size, ", size);
  }
  const int64_t inputs = shape[2 + side], reach = (size - int64_t{1}) * dilation + 1;
  const int64_t room = inputs + 2 * int64_t{padding} - reach + (rounds_up ? stride - 1 : 0);
  if (room < 0) {
    reject("x has shape ", shape, ", but needs room for a window whose ",
           side == 0 ? "height" : "width", " is ", reach, ", with a padding of ", padding);
  }
  // The last window may not start in the padding.
  const int64_t last = room / stride;
  return last + !(rounds_up && last * stride >= inputs + padding);
}

}  // namespace tk
