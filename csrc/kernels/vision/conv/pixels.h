// Copies between half-precision images of any strides and packed pixels: rows of `pitch` elements,
// a multiple of 16 bytes, in the order (image, y, x). There are fewer than 2^31 of them.
#pragma once

#include "kernels/common/device.h"
#include "kernels/vision/conv/window.h"

namespace tk::conv {

// Writes a pixel for each position along the width. It holds the channels of all of that axis's
// taps, one after another, and then zeros. Along the height, only the size and the stride count.
void gather_pixels(const Queue& queue, const void* images, const Window& window, void* pixels,
                   int64_t pitch);

// The reverse, for a window of one tap.
void scatter_pixels(const Queue& queue, void* images, const Window& window, const void* pixels,
                    int64_t pitch);

}  // namespace tk::conv
