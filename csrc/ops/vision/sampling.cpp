#include "ops/vision/sampling.h"

#include "ops/core/dense.h"

namespace tk {

Support sampling_support(const Arguments& arguments, const Shape& samples, int64_t taps,
                         const Device& device) {
  for (int i = 0; i < arguments.count(); ++i) {
    const Tensor* tensor = arguments.optional_tensor(i);
    if (tensor && tensor->dtype == DType::kFloat64)
      return best_of(kPortable, tensor->dtype, device);
  }
  const double per_image = 1.0 * samples[2] * samples[3] * taps;
  if (per_image > INT32_MAX / 2 || per_image * samples[0] > 3.9 * INT32_MAX) {
    return {kNoBackend, "the kernels take 2^30 taps for each image, and about 2^33 in all"};
  }
  return image_support(arguments, {arguments.tensor(0).shape, samples}, device);
}

Tensor temporary_images(Sequence& sequence, Tensor like, const Shape& shape,
                        bool is_channels_last) {
  like.shape = shape;
  return DenseLayout(image_output(shape, like.dtype, is_channels_last))
      .temporary_like(sequence, like);
}

Tensor with_inner_channels(Sequence& sequence, const Tensor& x) {
  if (x.shape.is_empty() || x.strides[1] == 1) return x;
  const Tensor copy = temporary_images(sequence, x, x.shape, /*is_channels_last=*/true);
  copy_images(sequence, copy, x);
  return copy;
}

void sample([[maybe_unused]] Sequence& sequence, [[maybe_unused]] const vision::Sampling& problem) {
  if constexpr (kWithCuda) {
    sequence.launch([&](const Queue& queue) { vision::run_forward(queue, problem); });
  }
}

void differentiate_samples(Sequence& sequence, vision::Sampling problem, const Tensor& grad,
                           const Tensor& grad_x, const Tensor& grad_positions,
                           const Tensor* grad_masks) {
  const bool has_samples = problem.samples.count > 0;
  if (!has_samples || problem.points.mode == vision::Interpolation::kNearest) {
    sequence.fill(grad_positions, 0);
    if (grad_masks) sequence.fill(*grad_masks, 0);
  } else if constexpr (kWithCuda) {
    sequence.launch([&](const Queue& queue) {
      if (grad_positions.shape.is_empty()) return;
      differentiate_points(queue, problem, images_of(&grad_positions), images_of(grad_masks));
    });
  }
  if (!has_samples || grad_x.shape.is_empty()) return sequence.fill(grad_x, 0);
  if constexpr (kWithCuda) {
    const bool has_runs = grad.shape[1] % vision::run_length(grad.dtype) == 0;
    const Tensor gathered = has_runs ? with_inner_channels(sequence, grad) : grad;
    problem.x = images_of(&grad_x);
    problem.samples = images_of(&gathered);
    char* scratch = sequence.reserve(image_gradient_bytes(problem));
    sequence.launch([&](const Queue& queue) { differentiate_images(queue, problem, scratch); });
  }
}

}  // namespace tk
