#pragma once

#include <torch_kernels/c_api.h>

#include "kernels/common/device.h"
#include "kernels/common/dtype.h"

namespace tk {

enum class Elementwise {
  kValue,     // out = activation(x)
  kBackward,  // out = factor * activation'(x)
  kGate,      // out = factor * activation(x)
};

struct ActivationProblem {
  struct Operand {
    void* data;
    int64_t strides[TK_MAX_RANK];
  };

  Elementwise formula;
  TkActivation activation;
  DType dtype;
  int rank;                    // at least 1
  int64_t shape[TK_MAX_RANK];  // innermost dimension first
  Operand out, x, factor;      // factor.data is null for kValue
};

// Returns the kernel's name.
const char* launch_activation(const Queue& queue, const ActivationProblem& problem);

}  // namespace tk
