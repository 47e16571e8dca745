// What the attention rows share: their operands, checks and routes.
#pragma once

#include <optional>

#include "kernels/attention/problem.h"
#include "ops/core/sequence.h"

namespace tk {

// Every attention row ends in these. A new option is appended here, and is a field of Attention.
constexpr Parameter kAttentionOptions[] = {
    optional("key_lengths", TK_OPTIONAL_TENSOR).holding(Holds::kIndices),
    optional_integer("window_left", -1),
    optional_integer("window_right", -1),
    optional("lower_right", TK_BOOL),
    optional("offsets", TK_OPTIONAL_TENSOR).holding(Holds::kIndices).appended(),
    optional("key_offsets", TK_OPTIONAL_TENSOR).holding(Holds::kIndices).appended(),
    optional("softcap", TK_FLOAT).appended(),
    optional("sinks", TK_OPTIONAL_TENSOR).appended()};

struct Attention {
  enum Axis { kBatch, kHead, kRow, kColumn };

  const Arguments& in;
  const Tensor& q = in.tensor(in.index_of("q"));
  const Tensor& k = in.tensor(in.index_of("k"));
  const Tensor& v = in.tensor(in.index_of("v"));
  const Tensor* attn_mask = in.optional_tensor(in.index_of("attn_mask"));
  bool is_causal = in.integer(in.index_of("is_causal"));
  std::optional<double> given_scale = in.optional_real(in.index_of("scale"));
  const Tensor* key_lengths = in.optional_tensor(in.index_of("key_lengths"));
  int64_t window_left = in.integer(in.index_of("window_left"));
  int64_t window_right = in.integer(in.index_of("window_right"));
  bool lower_right = in.integer(in.index_of("lower_right"));
  const Tensor* offsets = in.optional_tensor(in.index_of("offsets"));
  const Tensor* key_offsets = in.optional_tensor(in.index_of("key_offsets"));
  double softcap = in.real(in.index_of("softcap"));
  const Tensor* sinks = in.optional_tensor(in.index_of("sinks"));

  // Checks the arguments, and returns the shape of the output.
  Shape output_shape(bool enable_gqa) const;

  // The rest is for checked arguments.
  Support support(const Device& device) const;
  double scale() const;

  // These are for a call that has a backend.
  attention::Visibility visibility() const;
  attention::Mask mask() const;
  attention::Packing packing() const;
  attention::Sinks sink_logits() const;

  void run(Sequence& sequence, const Tensor& out, const attention::Dropout& dropout = {},
           const Tensor* statistics = nullptr) const;

  // kCublasLt: two products around a softmax, for a chunk of the queries at a time. There
  // must be keys, and `out` must have elements and adjacent columns.
  void run_in_chunks(Sequence& sequence, const Tensor& out) const;
};

// A (batch, seq, heads * head_dim) tensor as (batch, heads, seq, head_dim).
Tensor split_heads(const Tensor& tensor, int64_t heads);

// All but the last dimension of a tensor that broadcasts to four. Absent if the tensor is empty.
attention::Heads heads_of(const Tensor& tensor);

}  // namespace tk
