// Tensors of the shape (batch, channels, height, width), for the rows that pool and sample.
#pragma once

#include "kernels/vision/resample/resample.h"
#include "ops/core/sequence.h"

namespace tk {

// Also refuses images without pixels.
void require_images(const Tensor& tensor);

void require_shape(const Tensor& tensor, const Shape& shape, const char* why);

// As many images and channels as `model` has.
Shape with_sides(const Shape& model, int64_t height, int64_t width);

// An int in a schema would be a constant of a traced graph. So sides that may vary come as the last
// two sizes of a tensor, which needs no elements.
Shape with_sides_of(const Shape& model, const Tensor& size);

// An output's sides: those of the optional tensor at `index`, or else the two numbers after it.
Shape with_given_sides(const Shape& model, const Arguments& arguments, int index);

TkOutput image_output(const Shape& shape, DType dtype, bool is_channels_last);

// The kernels number in 32 bits the images that are given, and those with these shapes.
Support image_support(const Arguments& arguments, std::initializer_list<Shape> shapes,
                      const Device& device);

// Absent for null, and without elements.
vision::Images images_of(const Tensor* tensor);

void resample(Sequence& sequence, const vision::Resampling& problem);

// Faster than Sequence::copy between the two layouts.
void copy_images(Sequence& sequence, const Tensor& target, const Tensor& source);

// The window whose size, stride, padding and dilation start at `first`, each a height and a width.
// `side` is 0 for the height.
vision::Sliding sliding_of(const Arguments& arguments, int first, int side, bool is_dilated = true);

// How many places a pooling's window has along that side of `shape`.
int64_t pooled_size(const Shape& shape, int side, const vision::Sliding& window, bool rounds_up);

}  // namespace tk
