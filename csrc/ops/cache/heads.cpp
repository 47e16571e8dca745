#include "ops/cache/heads.h"

#include <algorithm>
#include <cmath>

#include "kernels/common/error.h"
#include "ops/core/vectors.h"

namespace tk {

void require_shape(const Tensor* tensor, const Shape& wanted, bool may_broadcast) {
  if (tensor == nullptr) return;
  const bool has_all_columns = wanted.rank == 1 || tensor->shape.from_end(0) == wanted.from_end(0);
  if (may_broadcast ? !has_all_columns || !tensor->shape.broadcasts_to(wanted)
                    : !(tensor->shape == wanted)) {
    reject(tensor->name, " has shape ", tensor->shape, ", but needs ",
           may_broadcast ? "one that broadcasts to " : "", wanted);
  }
}

void CacheCall::check(int64_t capacity) const {
  const int64_t batch = q.shape[0], heads = q.shape[1], tokens = q.shape[2], size = q.shape[3];
  const Shape& keys = key_cache.shape;
  if (keys.rank != 4 || keys[0] != batch || keys[3] != size || keys[1] == 0 || capacity == 0 ||
      heads % keys[1] != 0) {
    reject("key_cache has shape ", keys, ", but needs [", batch, ", a divisor of ", heads,
           ", at least 1, ", size, "]");
  }
  if (!k != !v) reject("k and v go together");
  if (!cos != !sin) reject("cos and sin go together");
  for (const Tensor* tensor :
       {&key_cache, &value_cache, k, v, cos, sin, q_norm_weight, k_norm_weight, bias}) {
    if (tensor) require_same_dtype(*tensor, q);
  }
  require_shape(&value_cache, keys);
  for (const Tensor* rows : {k, v}) require_shape(rows, {4, {batch, keys[1], tokens, size}});
  for (const Tensor* weight : {q_norm_weight, k_norm_weight}) require_shape(weight, {1, {size}});
  require_shape(bias, {4, {batch, heads, tokens, capacity}}, true);
  if (cos == nullptr) return;
  const int64_t rotated = cos->shape.from_end(0);
  if (rotated % 2 != 0 || rotated > size) {
    reject("cos has ", rotated, " features, but needs an even number of at most ", size);
  }
  for (const Tensor* table : {cos, sin}) require_shape(table, {3, {batch, tokens, rotated}}, true);
}

Support CacheCall::support(int64_t capacity) const {
  if (!is_half(q.dtype)) return {kNoBackend, "the kernel needs float16 or bfloat16"};
  if (q.shape[1] == 0 || q.shape[3] % 8 != 0 || q.shape[3] > kMaxDecodeHeadSize) {
    return {kNoBackend, "the kernel needs heads of a size that is a multiple of 8, up to 256"};
  }
  if (std::max(q.shape[0] * q.shape[1], capacity) > INT32_MAX / 2) {
    return {kNoBackend, "the number of heads or of keys is past 2^30"};
  }
  return {kPortable};
}

Tensor CacheCall::filled(Sequence& sequence, const Tensor& output, const Tensor& cache) {
  const bool is_usable =
      has_vector_rows(output) && uint64_t(output.stride_from_end(1)) <= INT32_MAX;
  const Tensor target = is_usable ? output : sequence.temporary(output.shape, output.dtype);
  const int64_t rows = cache.shape[2];
  if (target.data != cache.data && rows > 0) sequence.copy(target.narrowed(2, 0, rows), cache);
  sequence.fill(target.narrowed(2, rows, target.shape[2] - rows), 0);
  return target;
}

DecodeAttention CacheCall::describe(Sequence& sequence, const Tensor& keys,
                                    const Tensor& values) const {
  const auto input = [&](const Tensor* tensor) {
    if (tensor == nullptr || tensor->shape.is_empty()) return DecodeAttention::Heads{};
    DecodeAttention::Heads heads = cache_heads(with_adjacent_columns(sequence, *tensor));
    // A table has no dimension of heads.
    if (tensor == cos || tensor == sin) heads.batch_stride = heads.head_stride;
    return heads;
  };
  const auto real = [&](const char* name) {
    return static_cast<float>(in.real(in.index_of(name)));
  };
  const double scale = in.optional_real(in.index_of("scale")).value_or(1 / std::sqrt(q.shape[3]));
  return {.dtype = q.dtype,
          .batch = static_cast<int>(q.shape[0]),
          .heads = static_cast<int>(q.shape[1]),
          .key_heads = static_cast<int>(keys.shape[1]),
          .capacity = static_cast<int>(keys.shape[2]),
          .head_size = static_cast<int>(q.shape[3]),
          .rotated = static_cast<int>(cos ? cos->shape.from_end(0) : 0),
          .window = static_cast<int>(keys.shape[2]),
          .q = input(&q),
          .k = input(k),
          .v = input(v),
          .keys = cache_heads(keys),
          .values = cache_heads(values),
          .cos = input(cos),
          .sin = input(sin),
          .bias = input(bias),
          .q_norm_weight = input(q_norm_weight).data,
          .k_norm_weight = input(k_norm_weight).data,
          .scale = static_cast<float>(scale),
          .softcap = real("softcap"),
          .eps = real("eps"),
          .weight_offset = real("weight_offset")};
}

DecodeAttention::Heads cache_heads(const Tensor& tensor) {
  return {tensor.data, tensor.stride_from_end(3), tensor.stride_from_end(2),
          tensor.stride_from_end(1)};
}

DecodeAttention::Positions positions_of(const Tensor* tensor) {
  if (tensor == nullptr) return {};
  return {tensor->data, tensor->stride_from_end(0), tensor->dtype == DType::kInt64};
}

void run_step([[maybe_unused]] Sequence& sequence,
              [[maybe_unused]] const DecodeAttention& problem) {
  if constexpr (kWithCuda) {
    void* scratch = sequence.reserve(decode_attention_scratch_bytes(sequence.device(), problem));
    sequence.launch([&](const Queue& queue) {
      sequence.report(launch_decode_attention(queue, problem, scratch));
    });
  }
}

}  // namespace tk
