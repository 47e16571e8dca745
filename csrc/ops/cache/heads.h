// What the rows `decode_attention` and `cached_attention` share.
#pragma once

#include "kernels/cache/attend.h"
#include "ops/core/sequence.h"

namespace tk {

// The tensors of a call, by heads: q is (batch, heads, tokens, head size). Both rows have
// parameters of these names.
struct CacheCall {
  const Arguments& in;
  const Tensor &q, *k, *v;
  const Tensor &key_cache = in.tensor(in.index_of("key_cache")),
               &value_cache = in.tensor(in.index_of("value_cache"));
  const Tensor *cos = named("cos"), *sin = named("sin"), *q_norm_weight = named("q_norm_weight"),
               *k_norm_weight = named("k_norm_weight"), *bias = named("bias");

  const Tensor* named(const char* name) const { return in.optional_tensor(in.index_of(name)); }

  // `capacity` is that of the caches after the call.
  void check(int64_t capacity) const;
  Support support(int64_t capacity) const;

  // Calls steps(problem, keys, values) on the first two outputs if the kernels can use those, and
  // otherwise on copies. They then hold the caches, and zeros in any further rows.
  template <class Steps>
  void run(Sequence& sequence, const Tensor* outputs, Steps&& steps) const {
    const Tensor keys = filled(sequence, outputs[0], key_cache);
    const Tensor values = filled(sequence, outputs[1], value_cache);
    DecodeAttention problem = describe(sequence, keys, values);
    steps(problem, keys, values);
    if (keys.data != outputs[0].data) sequence.copy(outputs[0], keys);
    if (values.data != outputs[1].data) sequence.copy(outputs[1], values);
  }

  static Tensor filled(Sequence& sequence, const Tensor& output, const Tensor& cache);
  DecodeAttention describe(Sequence& sequence, const Tensor& keys, const Tensor& values) const;
};

DecodeAttention::Heads cache_heads(const Tensor& tensor);
DecodeAttention::Positions positions_of(const Tensor* tensor);

// The last dimension of `tensor` must not broadcast, unless it is the only one.
void require_shape(const Tensor* tensor, const Shape& wanted, bool may_broadcast = false);

void run_step(Sequence& sequence, const DecodeAttention& problem);

}  // namespace tk
