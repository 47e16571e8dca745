// Reads images at points that lie between their pixels: `grid_sample`, `warp_affine`, and the
// columns of a deformable convolution.
#pragma once

#include "kernels/common/device.h"
#include "kernels/vision/images.h"

namespace tk::vision {

// In PyTorch's order.
enum class Interpolation { kBilinear, kNearest, kBicubic };
enum class Padding { kZeros, kBorder, kReflection };

constexpr int taps_per_side(Interpolation mode) {
  return mode == Interpolation::kNearest ? 1 : mode == Interpolation::kBilinear ? 2 : 4;
}

struct Points {
  enum Source {
    kGrid,     // x and y are the two channels of `positions`, from -1 to 1
    kAffine,   // each of those is a row of three coefficients
    kOffsets,  // y and x of each part and tap, in pixels from the tap's own place in a window
  } source;
  Images positions;
  Interpolation mode = Interpolation::kBilinear;
  Padding padding = Padding::kZeros;
  bool aligns_corners = false;
  Images masks = {};  // a factor for each offset
  Sliding down = {}, across = {};
  int parts = 1;  // of an image's channels, each with points of its own
};

// With offsets, a row of `samples` is one position of the window, and a column one tap.
struct Sampling {
  Images x, samples;
  Points points;
};

// The kernels need both to be not empty.
void run_forward(const Queue& queue, const Sampling& problem);

// `samples` is their gradient. An affine map gets a grid's. Either target may be absent.
void differentiate_points(const Queue& queue, const Sampling& problem, const Images& grad_positions,
                          const Images& grad_masks);

// `samples` is their gradient, and `x` receives its own. The taps are sorted by the pixel that they
// read, so each pixel adds its own in a fixed order.
size_t image_gradient_bytes(const Sampling& problem);
void differentiate_images(const Queue& queue, const Sampling& problem, void* scratch);

}  // namespace tk::vision
