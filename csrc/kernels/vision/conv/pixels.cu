#include "kernels/common/launch.cuh"
#include "kernels/common/numeric.cuh"
#include "kernels/vision/conv/pixels.h"

namespace tk::conv {
namespace {

// A warp moves two vectors of each of 16 pixels. That fills whole sectors on both sides, whether
// the images' channels or their columns are adjacent.
constexpr int kPixelsPerBlock = 128;
constexpr int kVectorsPerBlock = 2;
constexpr int kThreads = kPixelsPerBlock * kVectorsPerBlock;

using Bits = uint16_t;
constexpr int kWidth = kVectorBytes / sizeof(Bits);

struct Params {
  Bits* images;
  Vector<Bits, kWidth>* pixels;
  int64_t image_stride, row_stride, column_stride, channel_stride;
  int pixel_count, vectors_per_pixel;
  int columns, taps, step, padding, dilation;
  Divisor blocks_per_pixel, positions, rows, channels;
};

template <bool kGathers>
__global__ void __launch_bounds__(kThreads) move_pixels(const __grid_constant__ Params params) {
  let_next_kernel_start();
  const int pixel = params.blocks_per_pixel.quotient(blockIdx.x) * kPixelsPerBlock +
                    threadIdx.x / kVectorsPerBlock;
  const int index = params.blocks_per_pixel.remainder(blockIdx.x) * kVectorsPerBlock +
                    threadIdx.x % kVectorsPerBlock;
  if (pixel >= params.pixel_count || index >= params.vectors_per_pixel) return;

  const int line = params.positions.quotient(pixel);
  Bits* const row = params.images + params.rows.quotient(line) * params.image_stride +
                    params.rows.remainder(line) * params.row_stride;
  const int first_column = params.positions.remainder(pixel) * params.step - params.padding;
  Vector<Bits, kWidth>& packed = params.pixels[int64_t{pixel} * params.vectors_per_pixel + index];

  wait_for_previous_kernel();
  Vector<Bits, kWidth> vector = {};
  if constexpr (!kGathers) vector = packed;
#pragma unroll
  for (int i = 0; i < kWidth; ++i) {
    const int tap = params.channels.quotient(index * kWidth + i);
    const int channel = params.channels.remainder(index * kWidth + i);
    const int column = first_column + tap * params.dilation;
    if (tap >= params.taps || column < 0 || column >= params.columns) continue;
    Bits& element = row[column * params.column_stride + channel * params.channel_stride];
    if constexpr (kGathers) {
      vector.values[i] = element;
    } else {
      element = vector.values[i];
    }
  }
  if constexpr (kGathers) packed = vector;
}

template <bool kGathers>
void move(const Queue& queue, const void* images, const Window& window, const void* pixels,
          int64_t pitch) {
  const WindowAxis& width = window.width;
  Params params{static_cast<Bits*>(const_cast<void*>(images)),
                static_cast<Vector<Bits, kWidth>*>(const_cast<void*>(pixels)),
                window.image_stride,
                window.height.stride,
                width.stride,
                window.channel_stride};
  params.pixel_count = window.images * window.height.size * width.positions();
  params.vectors_per_pixel = pitch / kWidth;
  params.columns = width.size;
  params.taps = width.taps;
  params.step = width.step;
  params.padding = width.padding;
  params.dilation = width.dilation;
  params.blocks_per_pixel = Divisor(ceil_div(params.vectors_per_pixel, kVectorsPerBlock));
  params.positions = Divisor(width.positions());
  params.rows = Divisor(window.height.size);
  params.channels = Divisor(window.channels);
  const int64_t groups = ceil_div(params.pixel_count, kPixelsPerBlock);
  launch<move_pixels<kGathers>>(queue, {groups * params.blocks_per_pixel.value(), kThreads},
                                params);
}

}  // namespace

void gather_pixels(const Queue& queue, const void* images, const Window& window, void* pixels,
                   int64_t pitch) {
  move</*kGathers=*/true>(queue, images, window, pixels, pitch);
}

void scatter_pixels(const Queue& queue, void* images, const Window& window, const void* pixels,
                    int64_t pitch) {
  move</*kGathers=*/false>(queue, images, window, pixels, pitch);
}

}  // namespace tk::conv
