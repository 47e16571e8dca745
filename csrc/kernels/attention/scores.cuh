// How a product q.k becomes a score, before any mask is added. Both passes take this as a policy.
#pragma once

#include "kernels/attention/problem.h"

namespace tk::attention {

struct ScaledScores {
  // Otherwise `score` is skipped, and the scale is part of the exponent, where it costs nothing.
  static TK_HOST_DEVICE bool is_explicit(const Problem& problem) {
    return problem.mask.is_additive();
  }

  // Rounded on its own, so that both passes get the same bits.
  static TK_DEVICE float score(const Problem& problem, float product) {
    return __fmul_rn(product, problem.scale);
  }

  // The c of RowStatistics.
  static float exponent_scale(const Problem& problem) {
    constexpr double kLog2E = 1.4426950408889634;
    return kLog2E * (is_explicit(problem) ? 1 : problem.scale);
  }

  // What the gradients of q and k are multiplied by at the end.
  static TK_HOST_DEVICE float gradient_scale(const Problem& problem) { return problem.scale; }
};

}  // namespace tk::attention
