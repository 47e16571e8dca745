// What the attention rows share: their operands, checks and routes.
#pragma once

#include <optional>

#include "kernels/attention/problem.h"
#include "ops/sequence.h"

namespace tk {

struct Attention {
  enum Axis { kBatch, kHead, kRow, kColumn };

  const Tensor &q, &k, &v;
  const Tensor *attn_mask, *key_lengths;
  bool is_causal;
  std::optional<double> given_scale;
  int64_t window_left, window_right;
  bool lower_right;

  // Checks the arguments, and returns the shape of the output.
  Shape output_shape(bool enable_gqa) const;

  // The rest is for checked arguments.
  Support support(const Device& device) const;
  double scale() const;

  // These two are for a call that has a route.
  attention::Visibility visibility() const;
  attention::Mask mask() const;

  // TK_ROUTE_VENDOR: two products around a softmax, for a chunk of the queries at a time. There
  // must be keys, and `out` must have elements and adjacent columns.
  void run_in_chunks(Sequence& sequence, const Tensor& out) const;
};

// All but the last dimension of a tensor that broadcasts to four. Absent if the tensor is empty.
attention::Heads heads_of(const Tensor& tensor);

}  // namespace tk
