// What the rows that read images at points share.
#pragma once

#include "kernels/vision/sample/sample.h"
#include "ops/vision/images.h"

namespace tk {

// Of images that are the first argument. Each pixel of the `samples` has `taps`.
Support sampling_support(const Arguments& arguments, const Shape& samples, int64_t taps,
                         const Device& device);

Tensor temporary_images(Sequence& sequence, Tensor like, const Shape& shape,
                        bool is_channels_last = false);

// Where neighbouring points lie apart, each should find its channels side by side.
Tensor with_inner_channels(Sequence& sequence, const Tensor& x);

void sample(Sequence& sequence, const vision::Sampling& problem);

// The problem's samples are their gradient, `grad`. An empty target is not wanted.
void differentiate_samples(Sequence& sequence, vision::Sampling problem, const Tensor& grad,
                           const Tensor& grad_x, const Tensor& grad_positions,
                           const Tensor* grad_masks = nullptr);

}  // namespace tk
