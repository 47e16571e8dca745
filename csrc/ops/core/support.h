// Which backend serves a call, and why not a better one. These rules stand nowhere else.
#pragma once

#include <torch_kernels/c_api.h>

#include "kernels/common/device.h"
#include "kernels/common/dtype.h"

namespace tk {

// Bits, so that a row can list those that it has.
enum Backend : unsigned {
  kNoBackend = 0,
  kCublasLt = 1,  // with our elementwise kernels around it
  kPortable = 2,  // our kernels for every GPU from sm_80 on
  kHopper = 4,    // our tensor-core kernels
};

// Beside kPortable in a row's list: those kernels do not take float32.
constexpr unsigned kOnlyHalves = 8;

struct Support {
  Backend backend;
  const char* reason = nullptr;  // why none of our own kernels serves the call

  TkRoute route() const {
    if (backend == kNoBackend) return TK_ROUTE_NONE;
    return backend == kCublasLt ? TK_ROUTE_VENDOR : TK_ROUTE_KERNEL;
  }
};

// The best of `backends` for operands of `dtype`. A row may still refuse the call's sizes.
Support best_of(unsigned backends, DType dtype, const Device& device);

}  // namespace tk
