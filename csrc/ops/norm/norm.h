// A norm as a step of another op.
#pragma once

#include "ops/core/sequence.h"

namespace tk {

// Over the last dimension, into a temporary. Only a centred one takes a bias.
Tensor normalized(Sequence& sequence, const Tensor& x, const Tensor* weight, const Tensor* bias,
                  bool centered, double eps, double weight_offset);

}  // namespace tk
