#pragma once

#include "kernels/activation/activation.h"
#include "ops/core/tensor.h"

namespace tk {

// The tensors have one shape and dtype, and any strides. Returns the kernel's name.
const char* run_elementwise(const Queue& queue, Elementwise formula, TkActivation activation,
                            const Tensor& out, const Tensor& x, const Tensor* factor = nullptr);

}  // namespace tk
