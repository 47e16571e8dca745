// Linear layers that read one input, which Hopper runs as one kernel.
#pragma once

#include "ops/core/sequence.h"

namespace tk {

struct Layer {
  const Tensor *weight, *bias;
};

// There are at most kMaxParts layers, and an output for each.
void multiply_side_by_side(Sequence& sequence, const Tensor& x, const Layer* layers,
                           const Tensor* outputs, int count);

// hidden = activation(gate(x)) * up(x). It is not empty, and each of its rows may be written up to
// the next 16 bytes. Only Hopper's kernel saves the two `preactivations`.
void multiply_gated(Sequence& sequence, const Tensor& x, Layer gate, Layer up,
                    TkActivation activation, const Tensor& hidden,
                    const Tensor* preactivations = nullptr);

}  // namespace tk
