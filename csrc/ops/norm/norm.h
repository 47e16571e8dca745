// A norm as a step of another op.
#pragma once

#include "ops/core/sequence.h"

namespace tk {

// Over the last dimension. Only a centred one takes a bias.
void normalize(Sequence& sequence, const Tensor& x, const Tensor* weight, const Tensor* bias,
               bool centered, double eps, double weight_offset, const Tensor& out);

// The same into a temporary.
Tensor normalized(Sequence& sequence, const Tensor& x, const Tensor* weight, const Tensor* bias,
                  bool centered, double eps, double weight_offset);

}  // namespace tk
