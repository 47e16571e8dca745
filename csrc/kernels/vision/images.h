// A batch of images with any strides, for the kernels that pool and sample them.
#pragma once

#include "kernels/common/dtype.h"
#include "kernels/common/integer.h"

namespace tk::vision {

// Positions along a side are floats, which must tell its pixels apart.
constexpr int kLongestSide = 1 << 22;

struct Images {
  char* data = nullptr;  // null for an absent tensor
  DType dtype = DType::kFloat32;
  int count = 0, channels = 0, height = 0, width = 0;
  int64_t image_stride = 0;
  int channel_stride = 0, row_stride = 0, pixel_stride = 0;  // one image spans under 2^31 elements

  TK_HOST_DEVICE int offset(int row, int column) const {
    return row * row_stride + column * pixel_stride;
  }

  template <class T>
  TK_HOST_DEVICE T* plane(int image, int channel) const {
    return reinterpret_cast<T*>(data) + image * image_stride + int64_t{channel} * channel_stride;
  }

  bool has_inner_channels() const { return channel_stride == 1 && channels > 1; }

  // Whether each run of `width` channels is one aligned access.
  bool has_vectors(int width) const {
    const int64_t address = reinterpret_cast<intptr_t>(data) / size_of(dtype);
    return channel_stride == 1 &&
           (address | channels | image_stride | row_stride | pixel_stride) % width == 0;
  }
};

// A window along one side.
struct Sliding {
  int size, stride, padding, dilation;
};

// A thread takes this many channels of a pixel at once: one vector if they are adjacent, and
// otherwise as many planes, which share the work of finding the pixel.
constexpr int run_length(DType dtype) { return kVectorBytes / size_of(dtype); }

}  // namespace tk::vision
