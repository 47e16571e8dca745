// Where a point lies, and which pixels it reads with which weights. Whatever the data holds, each
// index is inside the image or negative.
#pragma once

#include "kernels/vision/images.cuh"
#include "kernels/vision/resample/filter.h"
#include "kernels/vision/sample/sample.h"

namespace tk::vision {

TK_DEVICE float read(const Images& images, int image, int channel, int row, int column) {
  float value;
  with_type(images.dtype, [&](auto tag) {
    const auto* plane = images.plane<typename decltype(tag)::Type>(image, channel);
    value = static_cast<float>(plane[images.offset(row, column)]);
  });
  return value;
}

// In pixels, with its derivative by the number that the caller gave.
struct Coordinate {
  float value, slope;
};

// Not inlined: a bicubic point has eight, and fmodf is long.
static __device__ __noinline__ Coordinate reflected(Coordinate at, int size, bool aligns_corners) {
  const float low = aligns_corners ? 0 : -0.5f, length = size - aligns_corners;
  const float distance = fabsf(at.value - low), rest = fmodf(distance, length);
  const bool is_flipped = static_cast<int>(floorf(distance / length)) % 2 != 0;
  return {(is_flipped ? length - rest : rest) + low,
          is_flipped != (at.value < low) ? -at.slope : at.slope};
}

TK_DEVICE Coordinate padded(Coordinate at, int size, const Points& points) {
  if (points.padding == Padding::kZeros) return at;
  if (points.padding == Padding::kReflection) at = reflected(at, size, points.aligns_corners);
  // A NaN becomes 0.
  const bool is_inside = at.value > 0 && at.value < size - 1;
  return {fminf(fmaxf(at.value, 0), size - 1), is_inside ? at.slope : 0};
}

// Along one side.
template <int kCount>
struct Taps {
  int indices[kCount];
  float weights[kCount], slopes[kCount];

  TK_DEVICE Taps(Coordinate at, int size, const Points& points) {
    if (kCount < 4) at = padded(at, size, points);
    const float left = kCount == 1 ? rintf(at.value) : floorf(at.value);
    float share = at.value - left;
    // As in PyTorch and torchvision, only a cubic's taps or an offset's pass a NaN on.
    const bool keeps_nan = points.source == Points::kOffsets && at.value != at.value;
    if (kCount == 2 && !keeps_nan && share != share) share = 0;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const float pixel = kCount == 4 ? padded({left - 1 + i, 0}, size, points).value : left + i;
      indices[i] = pixel >= 0 && pixel < size ? static_cast<int>(pixel) : -1;
      weights[i] = kCount == 1 ? 1 : kCount == 4 ? cubic_weight(i, share) : i ? share : 1 - share;
      slopes[i] = at.slope * (kCount == 4 ? cubic_slope(i, share) : i ? 1 : -1);
    }
  }

 private:
  static TK_DEVICE float cubic_slope(int tap, float share) {
    const float x = tap < 2 ? share : 1 - share, a = kSharpness;
    const float slope =
        tap == 1 || tap == 2 ? (3 * (a + 2) * x - 2 * (a + 3)) * x : ((3 * x - 4) * x + 1) * a;
    return tap < 2 ? slope : -slope;
  }
};

struct Point {
  Coordinate y, x;
  float factor;
  Place place;  // in `masks`; and in `positions`, but for the channel
};

// Numbers the pixels of `images`, part by part. 2^lane_bits threads divide each one's channels.
class Pixels {
 public:
  Pixels(const Images& images, const Images& read, int parts, const Device& device)
      : columns_(images.width),
        rows_(images.height),
        parts_(parts),
        channels_(images.channels / parts),
        count_(images.count * parts * images.height * images.width) {
    // A cache line of each pixel at once, and more where too few pixels would leave SMs idle.
    const int runs = ceil_div(channels_, run_length(read.dtype));
    const auto is_too_few = [&] { return threads() < device.sm_count * 1024; };
    while (lanes() < std::min(runs, 32) && threads() < INT32_MAX / 4 &&
           (is_too_few() || (read.has_inner_channels() && lanes() < 8))) {
      ++lane_bits_;
    }
  }

  TK_HOST_DEVICE int lanes() const { return 1 << lane_bits_; }
  TK_HOST_DEVICE int channels() const { return channels_; }
  int64_t threads() const { return int64_t{count_} << lane_bits_; }
  Grid grid() const { return {ceil_div(threads(), kThreads), kThreads}; }

  TK_DEVICE int own() const { return (blockIdx.x * kThreads + threadIdx.x) >> lane_bits_; }
  TK_DEVICE int lane() const { return threadIdx.x & (lanes() - 1); }
  TK_DEVICE bool has(int index) const { return index < count_; }

  // Its channel is the number of the part.
  TK_DEVICE Place place(int index) const {
    index = min(index, count_ - 1);
    const int line = columns_.quotient(index), plane = rows_.quotient(line);
    return {parts_.quotient(plane), parts_.remainder(plane), rows_.remainder(line),
            columns_.remainder(index)};
  }

  // Calls function(place, how many channels follow) for the thread's runs of a pixel.
  template <class T, class Function>
  TK_DEVICE void for_each_run(Place pixel, Function&& function) const {
#pragma unroll 1
    for (int first = lane() * kPerVector<T>; first < channels_;
         first += kPerVector<T> << lane_bits_) {
      function(Place{pixel.image, pixel.channel * channels_ + first, pixel.row, pixel.column},
               channels_ - first);
    }
  }

 private:
  Divisor columns_, rows_, parts_;
  int channels_, count_, lane_bits_ = 0;
};

// One part of `images`, for asking whether its runs are vectors.
inline Images one_part(Images images, int parts) {
  images.channels /= parts;
  return images;
}

struct Sampler : Sampling {
  Sampler(const Sampling& problem)
      : Sampling(problem),
        by_width(std::max(points.positions.width, 1)),
        by_taps(std::max(points.across.size, 1)) {}

  TK_DEVICE Point point(const Place& sample) const {
    const int image = sample.image, row = sample.row, column = sample.column;
    const Images& positions = points.positions;
    if (points.source == Points::kOffsets) {
      const int tap = sample.channel * samples.width + column;
      const int y = by_width.quotient(row), x = by_width.remainder(row);
      const auto moved = [&](const Sliding& side, int position, int index, int channel) {
        const int own = position * side.stride - side.padding + index * side.dilation;
        return Coordinate{own + read(positions, image, channel, y, x), 1};
      };
      return {moved(points.down, y, by_taps.quotient(column), 2 * tap),
              moved(points.across, x, by_taps.remainder(column), 2 * tap + 1),
              points.masks.data ? read(points.masks, image, tap, y, x) : 1,
              {image, tap, y, x}};
    }
    const auto given = [&](int channel, int size) {
      const auto term = [&](int index) { return read(positions, image, channel, 0, index); };
      const float value = points.source == Points::kGrid
                              ? read(positions, image, channel, row, column)
                              : term(0) * centred(column, samples.width) +
                                    term(1) * centred(row, samples.height) + term(2);
      if (!points.aligns_corners) return Coordinate{((value + 1) * size - 1) / 2, size / 2.0f};
      return Coordinate{(value + 1) / 2 * (size - 1), (size - 1) / 2.0f};
    };
    return {given(1, x.height), given(0, x.width), 1, sample};
  }

  Divisor by_width, by_taps;

 private:
  TK_DEVICE float centred(int index, int size) const {
    return (2.0f * index + 1 - size) / max(size - points.aligns_corners, 1);
  }
};

// Calls function(taps along a side), as a constant.
template <class Function>
void with_taps(Interpolation mode, Function&& function) {
  with_index<3>(static_cast<int>(mode), [&](auto index) {
    function(std::integral_constant<int, taps_per_side(Interpolation{index()})>{});
  });
}

}  // namespace tk::vision
