// Describes a convolution's windows to TMA, in its im2col mode.
#pragma once

#include "kernels/common/driver.cuh"
#include "kernels/vision/conv/window.h"

namespace tk::conv {

// A box is 128 bytes of channels at `box_positions` consecutive positions, with the 128-byte
// swizzle. The images are of a half type and channels-last, with strides of whole vectors.
void encode_window_map(CUtensorMap& map, void* images, const Window& window, int box_positions);

}  // namespace tk::conv
