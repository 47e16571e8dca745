#include "kernels/vision/conv/window_map.cuh"

namespace tk::conv {

void encode_window_map(CUtensorMap& map, void* images, const Window& window, int box_positions) {
  constexpr int kElementBytes = 2;
  const WindowAxis &height = window.height, &width = window.width;
  const auto size = [](int64_t count) { return static_cast<cuuint64_t>(count); };
  const cuuint64_t sizes[] = {size(window.channels), size(width.size), size(height.size),
                              size(window.images)};
  const int64_t given[] = {width.stride, height.stride, window.image_stride};
  cuuint64_t strides[3], span = round_up(sizes[0] * kElementBytes, kVectorBytes);
  for (int dim = 0; dim < 3; ++dim) {
    // A dimension of one element may come with any stride.
    strides[dim] = sizes[dim + 1] == 1 ? span : given[dim] * kElementBytes;
    span = strides[dim] * sizes[dim + 1];
  }
  // Where the first tap may lie, relative to the image's first and last pixel.
  const int first[] = {static_cast<int>(-width.padding), static_cast<int>(-height.padding)};
  const int last[] = {static_cast<int>(width.padding - width.reach()),
                      static_cast<int>(height.padding - height.reach())};
  const cuuint32_t steps[] = {1, static_cast<cuuint32_t>(width.step),
                              static_cast<cuuint32_t>(height.step), 1};
  check(driver().encode_window_map(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 4, images, sizes, strides,
                                   first, last, kCacheLineBytes / kElementBytes, box_positions,
                                   steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                                   CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                                   CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
        "describing a convolution's windows for TMA");
}

}  // namespace tk::conv
