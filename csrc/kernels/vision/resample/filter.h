// Average pooling and interpolation along one side: each output is a weighted run of inputs.
// Positions are computed as in PyTorch's CUDA kernels, down to their rounding.
#pragma once

#include <algorithm>
#include <cmath>

#include "kernels/common/integer.h"

namespace tk::vision {

// Keys' kernel at a distance of at most 1, and of 1 to 2.
TK_HOST_DEVICE float near_cubic(float x, float a) { return ((a + 2) * x - (a + 3)) * x * x + 1; }
TK_HOST_DEVICE float far_cubic(float x, float a) { return (((x - 5) * x + 8) * x - 4) * a; }

constexpr float kSharpness = -0.75f;

// Of tap 0 to 3, for a point that lies `share` of the way from tap 1 to tap 2.
TK_HOST_DEVICE float cubic_weight(int tap, float share) {
  const float x = tap < 2 ? share : 1 - share;
  return tap == 1 || tap == 2 ? near_cubic(x, kSharpness) : far_cubic(x + 1, kSharpness);
}

// A tap outside the image stands for the nearest pixel.
struct alignas(8) Span {
  int first, end;
};

struct Filter {
  enum Kind {
    kNearest,
    kNearestExact,
    kLinear,
    kCubic,
    kSmoothLinear,
    kSmoothCubic,
    kBox,
    kAdaptive
  };

  Kind kind;
  int inputs, outputs;
  float step;  // in inputs, from one output to the next
  bool aligns_corners = false;
  int size = 0, stride = 0, padding = 0;  // of a box
  bool counts_padding = false;
  float divisor = 0;  // in place of a box's own size

  // Both ends rise with the output.
  TK_HOST_DEVICE Span span(int output) const {
    switch (kind) {
      case kNearest:
      case kNearestExact: {
        const int nearest = floorf((output + (kind == kNearest ? 0 : 0.5f)) * step);
        return {nearest, nearest + 1};
      }
      case kLinear:
      case kCubic: {
        const int left = floorf(position(output)), margin = kind == kCubic;
        return {left - margin, left + 2 + margin};
      }
      case kBox:
        return inside(output * stride - padding, int64_t{output} * stride - padding + size);
      case kAdaptive:
        return inside(int64_t{output} * inputs / outputs,
                      ceil_div((output + int64_t{1}) * inputs, outputs));
      default:
        return inside(centre(output) - support() + 0.5f, centre(output) + support() + 0.5f);
    }
  }

  TK_HOST_DEVICE float weight(int output, int tap) const {
    const Span taps = span(output);
    if (kind == kLinear || kind == kCubic) {
      const float share = position(output) - floorf(position(output));
      if (kind == kCubic) return cubic_weight(tap - taps.first, share);
      return tap == taps.first ? 1 - share : share;
    }
    if (kind == kSmoothLinear || kind == kSmoothCubic) {
      float total = 0;
      for (int each = taps.first; each < taps.end; ++each) total += stretched(output, each);
      return stretched(output, tap) / (total == 0 ? 1 : total);
    }
    if (divisor != 0) return 1 / divisor;
    if (!counts_padding) return 1.0f / (taps.end - taps.first);
    return 1 / fminf(size, inputs + 2.0f * padding - output * stride);
  }

  // The taps of a typical output.
  double reach() const {
    if (kind == kAdaptive) return std::max(step, 1.0f);
    return kind == kSmoothLinear || kind == kSmoothCubic ? 2 * support() : most_taps();
  }

  // Bounds, with room for the rounding of positions.
  int most_taps() const {
    const double taps = kind <= kNearestExact ? 1
                        : kind <= kCubic      ? 2 + 2 * (kind == kCubic)
                        : kind == kBox        ? std::min(size, inputs)
                        : kind == kAdaptive   ? std::min(inputs / outputs + 2, inputs)
                                              : std::min(2.0 * support() + 3, 1.0 * inputs);
    return taps;
  }

  int most_readers() const {
    if (step == 0) return outputs;
    const double reach = kind == kBox ? size : most_taps() + 2;
    const double past_the_edge = std::max(outputs - 1.0 * inputs / step, 0.0);
    return std::min(reach / step + 2 + past_the_edge, 1.0 * outputs);
  }

 private:
  TK_HOST_DEVICE float centre(int output) const { return step * (output + 0.5f); }

  TK_HOST_DEVICE float position(int output) const {
    if (aligns_corners) return step * output;
    const float unbounded = fmaf(step, output + 0.5f, -0.5f);
    return kind == kLinear ? fmaxf(unbounded, 0) : unbounded;
  }

  // Antialiasing stretches the kernel over all the inputs that an output stands for.
  TK_HOST_DEVICE float support() const { return (kind == kSmoothCubic ? 2 : 1) * fmaxf(step, 1); }

  TK_HOST_DEVICE float stretched(int output, int tap) const {
    const float x = fabsf((tap - centre(output) + 0.5f) / fmaxf(step, 1));
    if (kind == kSmoothLinear) return fmaxf(1 - x, 0);
    return x < 1 ? near_cubic(x, -0.5f) : x < 2 ? far_cubic(x, -0.5f) : 0;
  }

  TK_HOST_DEVICE Span inside(int64_t first, int64_t end) const {
    return {static_cast<int>(first < 0 ? 0 : first), static_cast<int>(end < inputs ? end : inputs)};
  }
};

}  // namespace tk::vision
