#pragma once

#include "kernels/norm/plan.h"

namespace tk::norm {

void run(const Queue& queue, const Forward& problem, const Plan& plan);

// `scratch` has plan.scratch_bytes.
void run(const Queue& queue, const Backward& problem, const Plan& plan, char* scratch);

}  // namespace tk::norm
