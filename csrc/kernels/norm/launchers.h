// The kernels behind norm.h.
#pragma once

#include "kernels/norm/plan.h"

namespace tk::norm {

// Floats that add up to the parameters' gradients, each [plan.partial_rows][width] or null.
struct Partials {
  float *weight, *bias;
};

void launch_one_pass(const Queue& queue, const Forward& problem, const Plan& plan);
void launch_general(const Queue& queue, const Forward& problem, const Plan& plan);

void launch_one_pass(const Queue& queue, const Backward& problem, const Plan& plan,
                     Partials partials);
// `statistics` has 16 bytes for each row if the weight's gradient is wanted.
void launch_general(const Queue& queue, const Backward& problem, const Plan& plan,
                    Partials partials, void* statistics);

}  // namespace tk::norm
