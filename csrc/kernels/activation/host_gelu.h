#pragma once

#include <cstdint>

#include "kernels/common/dtype.h"
#include "kernels/common/host.h"

namespace tk {

// out = GELU(x) on `count` adjacent elements in host memory. Returns the kernel's name.
const char* run_host_gelu(const HostThreads& threads, DType dtype, bool approximate, const void* x,
                          void* out, int64_t count);

}  // namespace tk
