// The running softmax of a thread's two rows.
#pragma once

#include <cfloat>

#include "kernels/activation/functions.cuh"
#include "kernels/attention/products.cuh"

namespace tk::attention {

// The reference of the exponentials follows the largest score only when that has grown by a factor
// of 2^kHeadroom. So most tiles need neither an exchange between threads nor a rescaled output.
class RunningSoftmax {
 public:
  TK_DEVICE explicit RunningSoftmax(float exponent_scale) : scale_(exponent_scale) {}

  // Turns scores into exponentials. Returns whether the output so far needs `rescale`; the answer
  // is the same across the warp.
  template <int kColumns>
  TK_DEVICE bool exponentiate(Sums<kColumns>& scores) {
    float largest[2][2] = {{scores[0], scores[1]}, {scores[2], scores[3]}};
    scores.for_each([&](float score, int h, int column) {
      if (column >= 8) largest[h][column % 2] = fmaxf(largest[h][column % 2], score);
    });
    const float tops[] = {fmaxf(largest[0][0], largest[0][1]), fmaxf(largest[1][0], largest[1][1])};
    const float growth = fmaxf(tops[0] - references_[0], tops[1] - references_[1]) * scale_;
    const bool moves = __any_sync(kAllLanes, growth > kHeadroom);
    if (moves) move_references(tops);
    if (is_huge_) scores.for_each([&](float& score, int h, int) { score -= references_[h]; });
    scores.for_each([&](float& score, int h, int column) {
      score = approximate_exp2(fmaf(score, scale_, -offsets_[h]));
      sums_[h][column % 2] += score;
    });
    return moves;
  }

  template <int kColumns>
  TK_DEVICE void rescale(Sums<kColumns>& out) const {
    out.for_each([&](float& value, int h, int) { value *= factors_[h]; });
  }

  // Keeps the additions among the exponentials, whose unit leaves time for them.
  TK_DEVICE void fence() {
    for (auto& row : sums_) {
      for (float& sum : row) cute::warpgroup_fence_operand(sum);
    }
  }

  TK_DEVICE float reference(int h) const { return references_[h]; }

  // Of the whole row. For the whole warp.
  TK_DEVICE float sum(int h) const {
    float sum = sums_[h][0] + sums_[h][1];
    sum += __shfl_xor_sync(kAllLanes, sum, 1);
    return sum + __shfl_xor_sync(kAllLanes, sum, 2);
  }

 private:
  static constexpr float kHeadroom = 6;

  TK_DEVICE void move_references(const float (&tops)[2]) {
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      float top = fmaxf(tops[h], references_[h]);
      top = fmaxf(top, __shfl_xor_sync(kAllLanes, top, 1));
      top = fmaxf(top, __shfl_xor_sync(kAllLanes, top, 2));
      factors_[h] = approximate_exp2((references_[h] - top) * scale_);
      for (float& sum : sums_[h]) sum *= factors_[h];
      references_[h] = top;
      offsets_[h] = top * scale_;
    }
    is_huge_ = __any_sync(kAllLanes, fmaxf(fabsf(offsets_[0]), fabsf(offsets_[1])) > kHugeExponent);
    if (is_huge_) offsets_[0] = offsets_[1] = 0;
  }

  float scale_;
  // Finite, so that masked scores give zeros and not NaNs.
  float references_[2] = {-FLT_MAX, -FLT_MAX};
  // Huge references are subtracted before scaling; others are part of the offsets.
  bool is_huge_ = true;
  float offsets_[2] = {}, factors_[2] = {}, sums_[2][2] = {};
};

}  // namespace tk::attention
