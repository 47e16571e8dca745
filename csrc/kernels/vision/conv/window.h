// How a convolution's window moves over a batch of images.
#pragma once

#include "kernels/common/integer.h"

namespace tk {

struct WindowAxis {
  int64_t size, stride;  // of the images, in elements
  int64_t taps = 1, step = 1, padding = 0, dilation = 1;

  // From the first tap to the last.
  int64_t reach() const { return (taps - 1) * dilation; }
  int64_t positions() const { return (size + 2 * padding - reach() - 1) / step + 1; }

  // The widths of the fields of an im2col tensor map and of its instruction.
  bool suits_tma() const {
    return step <= 8 && padding <= 127 && reach() <= 255 && reach() - padding <= 128;
  }
};

struct Window {
  int64_t images, image_stride;
  int64_t channels, channel_stride;
  WindowAxis height, width;

  int64_t taps() const { return height.taps * width.taps; }
  int64_t positions() const { return images * height.positions() * width.positions(); }
};

}  // namespace tk
