#pragma once

#include "kernels/common/device.h"
#include "kernels/vision/images.h"
#include "kernels/vision/resample/filter.h"

namespace tk::vision {

// Applies a filter down the columns and one along the rows, or else their transposes: that is the
// gradient, as a gather.
struct Resampling {
  Images in, out;
  Filter filters[2];  // of the height, and of the width
  bool is_transposed = false;
};

size_t scratch_bytes(const Resampling& problem);

// `out` is not empty.
void run(const Queue& queue, Resampling problem, void* scratch);

}  // namespace tk::vision
