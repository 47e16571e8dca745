// What a caller of tk_gemm_with_options may decide for itself.
#pragma once

#include "ops/core/op.h"

namespace tk {

// Needs no GPU.
void require_valid(const TkGemmOptions* options);

// The route that is left of `best` when the caller insists on `backend`.
Support restrict_to(TkGemmBackend backend, const Support& best);

}  // namespace tk
