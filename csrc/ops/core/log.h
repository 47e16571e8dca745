// TORCH_KERNELS_LOG=1: one line on stderr per distinct problem, saying what ran and why.
#pragma once

#include "ops/core/op.h"

namespace tk {

bool log_enabled();

// `reason` may be null.
void log_call(const Signature& op, const Arguments& arguments, const char* kernel,
              const char* reason);

}  // namespace tk
