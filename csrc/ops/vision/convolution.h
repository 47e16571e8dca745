// A convolution as a product of its windows' pixels and its filters, with the copies that bring
// other layouts to channels-last and back.
#pragma once

#include "ops/core/sequence.h"

namespace tk {

// A window of one tap over a `(batch, channels, height, width)` tensor, or one broadcast to that.
Window pixels_of(const Tensor& tensor);

struct Convolution {
  const Tensor& x;
  const Tensor& weight;
  const Tensor* bias;
  const Tensor* residual;
  Window window;  // over x
  TkActivation activation;
  bool residual_first;

  // `out` is not empty.
  void run(Sequence& sequence, const Tensor& out) const;
};

}  // namespace tk
