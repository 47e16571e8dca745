// Where the scales of a weight lie, and their way to the lanes.
#pragma once

#include "kernels/gemv/copies.cuh"
#include "kernels/gemv/formats.cuh"

namespace tk::gemv {

TK_DEVICE uint32_t scale_index(const Weight& weight, int column, int k) {
  return weight.first_scale + (k >> weight.depth_shift) * weight.scale_stride +
         (column >> weight.column_shift);
}

TK_DEVICE void go_to_expert(Weight& weight, int expert) {
  weight.values += expert * weight.expert_bytes;
  weight.first_scale += expert * weight.expert_scales;
}

struct Place {
  Weight weight;
  int column, k;
};

// The scales of the four vectors that a lane has in each stage. They are copied as the weights are:
// a plain load would return only after the copies before it, and so empty the ring at every stage.
template <class Format>
class ScaleRing {
 public:
  // Where four lanes share their scales, each copies one.
  static constexpr int kCopies = !kIsQuantized<Format> ? 0 : Format::kScalesSums ? 1 : 4;
  static constexpr int kLaneBytes = kCopies * (Format::kPieces == 4 ? 8 : 4);

  // `own` is the lane's first word in a stage, and `kStride` the bytes to its next one.
  // `find(i)` gives the Place of vector i.
  template <int kStride, class Find>
  TK_DEVICE void copy(const char* own, Find find) {
#pragma unroll
    for (int i = 0; i < kCopies; ++i) {
      const auto [weight, column, k] = find(kCopies == 1 ? threadIdx.x % 4 : i);
      const uint32_t index = scale_index(weight, column, k);
      copy_word_with(own + i * kStride, weight.scales, index, scale_bytes(weight));
      if (Format::kPieces == 4 && weight.zero_points) {
        copy_word_with(own + (kCopies + i) * kStride, weight.zero_points, index, 1);
      }
      places_ = places_ << 2 | index % 4;
    }
  }

  // For a stage that has nothing to copy.
  TK_DEVICE void skip() { places_ <<= 2 * kCopies; }

  // Of the stage after which `age` others were copied.
  template <int kStride, class Find>
  TK_DEVICE void read(const char* own, int age, Find find, Scale (&scales)[4]) const {
#pragma unroll
    for (int i = 0; i < kCopies; ++i) {
      const Weight weight = find(kCopies == 1 ? threadIdx.x % 4 : i).weight;
      const uint32_t place = places_ >> 2 * ((age + 1) * kCopies - 1 - i) & 3;
      const auto word = [&](int at) {
        return *reinterpret_cast<const uint32_t*>(own + at * kStride);
      };
      StoredScale stored{word(i) >> place * scale_bytes(weight) % 4 * 8, kMiddle};
      if (Format::kPieces == 4 && weight.zero_points)
        stored.zero_point = word(kCopies + i) >> place * 8;
      scales[i] = Format::prepare(weight, stored);
    }
    if constexpr (kCopies == 1) {
      const Scale shared = scales[0];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        scales[i].step = __shfl_sync(kAllLanes, shared.step, i, 4);
        if (Format::kPieces == 4) scales[i].zero = __shfl_sync(kAllLanes, shared.zero, i, 4);
      }
    }
  }

 private:
  static TK_DEVICE int scale_bytes(const Weight& weight) {
    return Format::kPieces == 4 ? 2 : weight.scale_bytes;
  }

  // A copy moves at least an aligned word. It reads nothing past the element.
  static TK_DEVICE void copy_word_with(const char* target, const void* array, uint32_t index,
                                       uint32_t bytes) {
    const uint32_t offset = index * bytes;
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(shared_address(target)),
                 "l"(static_cast<const char*>(array) + (offset & ~3)), "r"(offset % 4 + bytes)
                 : "memory");
  }

  uint32_t places_ = 0;  // of the latest elements in their words, two bits each
};

}  // namespace tk::gemv
