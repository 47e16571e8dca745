#include "ops/attention/attention.h"

#include <algorithm>
#include <cfloat>
#include <cmath>

#include "kernels/attention/attention.h"
#include "kernels/attention/plan.h"
#include "kernels/common/error.h"

namespace tk {
namespace {

using attention::kMaxLength;
using attention::kUnlimited;

constexpr int kHeadSizeStep = 8;

void require_operands(const Attention& call, bool enable_gqa) {
  const Tensor &q = call.q, &k = call.k, &v = call.v;
  for (const Tensor* tensor : {&q, &k, &v}) {
    if (tensor->rank() != 4) {
      reject(tensor->name, " has shape ", tensor->shape,
             ", but needs (batch, heads, seq, head_dim)");
    }
    require_same_dtype(*tensor, q);
  }
  if (k.shape[Attention::kBatch] != q.shape[Attention::kBatch] ||
      k.shape[Attention::kColumn] != q.shape[Attention::kColumn]) {
    reject("k has shape ", k.shape, ", but needs the batch and head size of q's ", q.shape);
  }
  const int64_t heads = q.shape[Attention::kHead], key_heads = k.shape[Attention::kHead];
  if (key_heads != heads && key_heads != 1) {
    if (key_heads == 0 || heads % key_heads != 0) {
      reject("k has ", key_heads, " heads, but needs a number that divides q's ", heads);
    }
    if (!enable_gqa) {
      reject("k has ", key_heads, " heads, but needs 1 or q's ", heads, " without enable_gqa");
    }
  }
  if (!std::equal(v.shape.sizes, v.shape.sizes + Attention::kColumn, k.shape.sizes)) {
    reject("v has shape ", v.shape, ", but needs the first three sizes of k's ", k.shape);
  }
}

void require_mask(const Tensor& mask, DType dtype, const Shape& scores) {
  if (mask.dtype != DType::kBool && mask.dtype != DType::kFloat32 && mask.dtype != dtype) {
    reject("attn_mask has dtype ", mask.dtype, ", but needs bool, float32 or q's ", dtype);
  }
  if (!mask.shape.broadcasts_to(scores)) {
    reject("attn_mask has shape ", mask.shape, ", but needs one that broadcasts to ", scores);
  }
}

void require_window(const char* name, int64_t size) {
  if (size < -1) reject(name, " is ", size, ", but needs to be at least 0, or -1 for no limit");
}

void require_packing(const Attention& call) {
  const Tensor *offsets = call.offsets, *of_keys = call.key_offsets, *mask = call.attn_mask;
  if (offsets == nullptr) reject("key_offsets needs offsets");
  if (call.key_lengths) reject("key_lengths cannot be given with offsets");
  if (offsets->rank() != 1 || offsets->shape[0] == 0) {
    reject("offsets has shape ", offsets->shape, ", but needs (sequences + 1,)");
  }
  if (of_keys && !(of_keys->shape == offsets->shape)) {
    reject("key_offsets has shape ", of_keys->shape, ", but needs offsets' ", offsets->shape);
  }
  const Shape &q = call.q.shape, &k = call.k.shape;
  if (q[Attention::kBatch] != 1) reject("q has shape ", q, ", but needs a batch of 1 with offsets");
  if (!of_keys && k[Attention::kRow] != q[Attention::kRow]) {
    reject("k has shape ", k, ", but needs the rows of q's ", q, " without key_offsets");
  }
  const Shape keys{4, {1, 1, 1, k[Attention::kRow]}};
  if (mask && (mask->dtype != DType::kBool || !mask->shape.broadcasts_to(keys))) {
    reject("attn_mask is ", mask->dtype, " of shape ", mask->shape, ", but needs bool and ", keys,
           " with offsets");
  }
}

void require_sinks(const Tensor& sinks, const Tensor& q) {
  if (sinks.dtype != DType::kFloat32 && sinks.dtype != q.dtype) {
    reject("sinks has dtype ", sinks.dtype, ", but needs float32 or q's ", q.dtype);
  }
  if (const Shape heads{1, {q.shape[Attention::kHead]}}; !(sinks.shape == heads)) {
    reject("sinks has shape ", sinks.shape, ", but needs ", heads, ", q's heads");
  }
}

attention::Integers integers_of(const Tensor* tensor) {
  if (tensor == nullptr) return {};
  return {tensor->data, tensor->dtype, tensor->stride_from_end(0)};
}

bool is_kernel_head_size(int64_t head_size) {
  return head_size > 0 && head_size <= attention::kMaxHeadSize && head_size % kHeadSizeStep == 0;
}

// Null if the call suits the Hopper kernels.
const char* kernel_refusal(const Attention& call) {
  const Shape &q = call.q.shape, &v = call.v.shape;
  if (!is_kernel_head_size(q[Attention::kColumn]) || !is_kernel_head_size(v[Attention::kColumn])) {
    return "the kernels need head sizes that are multiples of 8, up to 256";
  }
  // It has to stay a normal float32 when it is multiplied by log2(e).
  if (!(call.scale() >= FLT_MIN && call.scale() <= FLT_MAX / 2)) {
    return "the kernels need a positive, finite scale";
  }
  if (call.softcap != 0 && !(call.softcap >= 0x1p-30 && call.softcap <= 0x1p30)) {
    return "the kernels need a softcap from 2^-30 to 2^30";
  }
  if (call.attn_mask && !call.attn_mask->shape.is_empty() && v[Attention::kRow] > 1 &&
      call.attn_mask->stride_from_end(0) > 1) {
    return "the kernels need a mask with stride 0 or 1 along the keys";
  }
  const int64_t longest = std::max({q[Attention::kRow], v[Attention::kRow], int64_t{1}});
  // Each of the packed sequences may end in a tile of two strips.
  const int64_t strips = ceil_div(longest, attention::kStripRows) +
                         (call.offsets ? 2 * (call.offsets->shape[0] + 1) : 0);
  if (q[Attention::kBatch] * q[Attention::kHead] > attention::kMaxStrips / strips) {
    return "the kernels take at most 2^30 tiles of 64 rows";
  }
  return nullptr;
}

}  // namespace

Shape Attention::output_shape(bool enable_gqa) const {
  require_operands(*this, enable_gqa);
  Shape shape = q.shape;
  shape.sizes[kColumn] = k.shape[kRow];
  if (attn_mask) require_mask(*attn_mask, q.dtype, shape);
  if (const Shape batch{1, {q.shape[kBatch]}}; key_lengths && !(key_lengths->shape == batch)) {
    reject("key_lengths has shape ", key_lengths->shape, ", but needs ", batch, ", q's batch");
  }
  if (offsets || key_offsets) require_packing(*this);
  require_window("window_left", window_left);
  require_window("window_right", window_right);
  if (!(softcap >= 0 && std::isfinite(softcap))) {
    reject("softcap is ", softcap, ", but needs to be positive and finite, or 0 for none");
  }
  if (sinks) require_sinks(*sinks, q);
  shape.sizes[kColumn] = v.shape[kColumn];
  return shape;
}

Support Attention::support(const Device& device) const {
  if (std::max({q.shape[kBatch], q.shape[kHead], q.shape[kRow], q.shape[kColumn], v.shape[kRow],
                v.shape[kColumn]}) > kMaxLength) {
    return {kNoBackend, "a dimension of q, k or v is past 2^29"};
  }
  const Support best = best_of(kHopper | kCublasLt, q.dtype, device);
  const char* refusal = best.backend == kHopper ? kernel_refusal(*this) : nullptr;
  const Support found = refusal ? Support{kCublasLt, refusal} : best;
  return offsets && found.backend == kCublasLt ? Support{kNoBackend, found.reason} : found;
}

double Attention::scale() const {
  return given_scale.value_or(1 / std::sqrt(std::max<int64_t>(q.shape[kColumn], 1)));
}

attention::Visibility Attention::visibility() const {
  attention::Visibility seen{static_cast<int>(q.shape[kRow]), static_cast<int>(k.shape[kRow])};
  // No key is as far from a query as the longer sequence is long.
  const auto reach = [&](int64_t window) {
    const bool limits = window >= 0 && window < std::max(seen.queries, seen.keys);
    return limits ? static_cast<int>(window) : kUnlimited;
  };
  seen.left = reach(window_left);
  seen.right = is_causal ? 0 : reach(window_right);
  seen.lower_right = lower_right;
  seen.key_lengths = integers_of(key_lengths);
  return seen;
}

attention::Packing Attention::packing() const {
  if (offsets == nullptr) return {};
  return {integers_of(offsets), integers_of(key_offsets ? key_offsets : offsets),
          static_cast<int>(offsets->shape[0] - 1)};
}

attention::Sinks Attention::sink_logits() const {
  if (sinks == nullptr) return {};
  return {sinks->data, sinks->dtype == DType::kFloat32, sinks->stride_from_end(0)};
}

attention::Mask Attention::mask() const {
  if (attn_mask == nullptr) return {};
  return {heads_of(*attn_mask), attn_mask->dtype, attn_mask->stride_from_end(0)};
}

Tensor split_heads(const Tensor& tensor, int64_t heads) {
  if (tensor.rank() != 3 || tensor.shape[2] % heads != 0) {
    reject(tensor.name, " has shape ", tensor.shape, ", but needs (batch, seq, ", heads,
           " * head_dim)");
  }
  const int64_t head_size = tensor.shape[2] / heads;
  Tensor split = tensor;
  split.shape = {4, {tensor.shape[0], heads, tensor.shape[1], head_size}};
  split.strides[Attention::kHead] = head_size * tensor.strides[2];
  split.strides[Attention::kRow] = tensor.strides[1];
  split.strides[Attention::kColumn] = tensor.strides[2];
  return split;
}

attention::Heads heads_of(const Tensor& tensor) {
  if (tensor.shape.is_empty()) return {};
  return {tensor.data, tensor.stride_from_end(3), tensor.stride_from_end(2),
          tensor.stride_from_end(1)};
}

}  // namespace tk
