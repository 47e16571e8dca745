#pragma once

#include "kernels/fp8/plan.h"

namespace tk::quantize {

// `scratch` has plan.scratch_bytes.
void run(const Queue& queue, const Problem& problem, const Plan& plan, char* scratch);

}  // namespace tk::quantize
