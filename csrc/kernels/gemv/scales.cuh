// Where the scales of a weight lie, and their way to the lanes.
#pragma once

#include <algorithm>

#include "kernels/gemv/copies.cuh"
#include "kernels/gemv/formats.cuh"

namespace tk::gemv {

TK_DEVICE uint32_t scale_index(const Weight& weight, int column, int k) {
  return weight.first_scale + (k >> weight.depth_shift) * weight.scale_stride +
         (column >> weight.column_shift);
}

TK_DEVICE StoredScale scale_at(const Weight& weight, uint32_t index) {
  return {weight.scale_bytes == 2 ? reinterpret_cast<const uint16_t*>(weight.scales)[index]
                                  : reinterpret_cast<const uint32_t*>(weight.scales)[index],
          weight.zero_points ? weight.zero_points[index] : kMiddle};
}

TK_DEVICE void go_to_expert(Weight& weight, int expert) {
  weight.values += expert * weight.expert_bytes;
  weight.first_scale += expert * weight.expert_scales;
}

// Of a vector, with `k` counted from the start of its stage.
struct Place {
  Weight weight;
  int column, k;
};

// The scales of the four vectors that a lane has in each stage. They are copied as the weights are:
// a plain load would return only after the copies before it, and so empty the ring at every stage.
// A copy moves the aligned word that holds the element. A lane's words are kStride bytes apart.
template <class Format, int kStride>
class ScaleRing {
 public:
  // Where four lanes share their scales, each copies one.
  static constexpr int kCopies = !kIsQuantized<Format> ? 0 : Format::kScalesSums ? 1 : 4;
  static constexpr int kStageBytes = kCopies * kStride * (Format::kPieces == 4 ? 2 : 1);

  // For the stages to come. `find(i)` gives the Place of vector i, always with the same weight.
  template <class Find>
  TK_DEVICE void aim(Find find) {
#pragma unroll
    for (int i = 0; i < kCopies; ++i) {
      places_[i] = find(kCopies == 1 ? threadIdx.x % 4 : i);
      places_[i].weight.first_scale = scale_index(places_[i].weight, places_[i].column, 0);
    }
  }

  // For the stage that starts at `k`. `own` is the lane's first word in it.
  TK_DEVICE void copy(uint32_t own, int k, int end_k) {
#pragma unroll
    for (int i = 0; i < kCopies; ++i) {
      const Weight& weight = places_[i].weight;
      const uint32_t index = scale_index(weight, 0, min(k + places_[i].k, end_k - 1));
      copy_word(own + i * kStride, weight.scales, index * scale_bytes(weight) / 4);
      if (Format::kPieces == 4 && weight.zero_points) {
        copy_word(own + (kCopies + i) * kStride, weight.zero_points, index / 4);
      }
      remainders_ = remainders_ << 2 | index % 4;
    }
  }

  // For a stage that has nothing to copy.
  TK_DEVICE void skip() { remainders_ <<= 2 * kCopies; }

  // Of the stage after which `age` others were copied.
  TK_DEVICE void read(uint32_t own, int age, Scale (&scales)[4]) const {
#pragma unroll
    for (int i = 0; i < kCopies; ++i) {
      const Weight& weight = places_[i].weight;
      const uint32_t bits = (remainders_ >> 2 * ((age + 1) * kCopies - 1 - i) & 3) * 8;
      StoredScale stored{
          read_shared<uint32_t>(own + i * kStride) >> bits * scale_bytes(weight) % 32, kMiddle};
      if (Format::kPieces == 4 && weight.zero_points) {
        stored.zero_point = read_shared<uint32_t>(own + (kCopies + i) * kStride) >> bits;
      }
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

  static TK_DEVICE void copy_word(uint32_t target, const void* array, uint32_t index) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(target),
                 "l"(static_cast<const uint32_t*>(array) + index)
                 : "memory");
  }

  Place places_[std::max(kCopies, 1)];
  uint32_t remainders_ = 0;  // of the latest elements' indices by 4, two bits each
};

}  // namespace tk::gemv
