// How a product q.k becomes a score, before any mask is added. Both passes take this as a policy.
#pragma once

#include "kernels/activation/functions.cuh"
#include "kernels/attention/problem.h"

namespace tk::attention {

constexpr double kLog2E = 1.4426950408889634;

// The c of RowStatistics. Where it can be, the scale is part of that, and costs nothing.
inline float exponent_scale(const Problem& problem) {
  return kLog2E * (problem.mask.is_additive() || problem.softcap > 0 ? 1 : problem.scale);
}

// Scores are rounded on their own, so that both passes get the same bits.
template <Takes kTakes>
class Scores {
 public:
  TK_DEVICE explicit Scores(const Problem& problem) : problem_(problem) {}

  TK_DEVICE bool are_capped() const { return kTakes == Takes::kAll && problem_.softcap > 0; }

  template <class Products>
  TK_DEVICE void make(Products& products) const {
    if (are_capped()) {
      const float factor = __fdividef(problem_.scale, problem_.softcap);
      products.for_each([&](float& value, int, int) {
        value = __fmul_rn(approximate_tanh(value * factor), problem_.softcap);
      });
    } else if (kTakes >= Takes::kMasks && problem_.mask.is_additive()) {
      products.for_each([&](float& value, int, int) { value = __fmul_rn(value, problem_.scale); });
    }
  }

  // The cap's derivative, from its result.
  TK_DEVICE float slope(float score) const {
    const float share = score * __fdividef(1, problem_.softcap);
    return fmaf(share, -share, 1);
  }

 private:
  const Problem& problem_;
};

}  // namespace tk::attention
