// How a layer's columns become the hidden ones of a gated MLP.
#pragma once

#include <cmath>

#include "kernels/common/integer.h"

namespace tk {

enum class Pairing {
  kNone,         // hidden = activation(column)
  kHalves,       // the gate's columns, and then those of `up`
  kInterleaved,  // the gate's are the even ones
};

// hidden = activation(min(gate, limit)) * (clamp(up, -limit, limit) + up_offset)
struct Gate {
  Pairing pairing = Pairing::kHalves;
  float limit = INFINITY, up_offset = 0;

  // These keep a NaN.
  TK_HOST_DEVICE float input(float gate) const { return gate > limit ? limit : gate; }
  TK_HOST_DEVICE float factor(float up) const {
    return (fabsf(up) > limit ? copysignf(limit, up) : up) + up_offset;
  }
};

}  // namespace tk
