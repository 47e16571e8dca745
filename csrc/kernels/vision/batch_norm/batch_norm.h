#pragma once

#include "kernels/vision/batch_norm/plan.h"

namespace tk::batch_norm {

// `scratch` has plan.scratch_bytes.
void run(const Queue& queue, const Forward& problem, const Plan& plan, char* scratch);
void run(const Queue& queue, const Backward& problem, const Plan& plan, char* scratch);

}  // namespace tk::batch_norm
