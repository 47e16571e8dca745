#pragma once

#include "kernels/common/device.h"
#include "kernels/vision/images.h"

namespace tk::vision {

// A choice is the number of the tap that won, counted along the window's rows, in a byte.
constexpr int kMostChoices = 256;

// `choices` has the sizes of `pooled`, and may be absent in the forward pass.
struct MaxPool {
  Images whole, pooled, choices;
  Sliding down, across;
};

// Writes `pooled`, which is not empty. The first of equal values wins, but the last NaN.
void run_forward(const Queue& queue, MaxPool problem);

// Gathers the gradient of `whole` from that of `pooled`.
void run_backward(const Queue& queue, MaxPool problem);

}  // namespace tk::vision
