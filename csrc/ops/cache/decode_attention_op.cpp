// The row `decode_attention`.
#include <cmath>

#include "kernels/cache/attend.h"
#include "kernels/common/error.h"
#include "ops/core/vectors.h"

namespace tk {
namespace {

enum {
  kQ,
  kKeyCache,
  kValueCache,
  kEnds,
  kStarts,
  kK,
  kV,
  kCos,
  kSin,
  kQNormWeight,
  kKNormWeight,
  kBias,
  kScale,
  kSoftcap,
  kEps,
  kWeightOffset,
};

constexpr Parameter kParameters[] = {
    required("q", TK_TENSOR),
    required("key_cache", TK_TENSOR).written(),
    required("value_cache", TK_TENSOR).written(),
    required("ends", TK_TENSOR).holding(Holds::kIndices),
    optional("starts", TK_OPTIONAL_TENSOR).holding(Holds::kIndices),
    optional("k", TK_OPTIONAL_TENSOR),
    optional("v", TK_OPTIONAL_TENSOR),
    optional("cos", TK_OPTIONAL_TENSOR),
    optional("sin", TK_OPTIONAL_TENSOR),
    optional("q_norm_weight", TK_OPTIONAL_TENSOR),
    optional("k_norm_weight", TK_OPTIONAL_TENSOR),
    optional("bias", TK_OPTIONAL_TENSOR),
    optional("scale", TK_OPTIONAL_FLOAT),
    optional_real("softcap", 0),
    optional_real("eps", 1e-5),
    optional_real("weight_offset", 0)};

void infer(const Arguments& arguments, TkOutput* outputs) {
  const Tensor &q = arguments.tensor(kQ), &keys = arguments.tensor(kKeyCache);
  if (q.rank() != 4 || q.shape[2] != 1) {
    reject("q has shape ", q.shape, ", but needs (batch, heads, 1, head size)");
  }
  const int64_t batch = q.shape[0], heads = q.shape[1], size = q.shape[3];
  if (keys.rank() != 4 || keys.shape[0] != batch || keys.shape[3] != size || keys.shape[1] == 0 ||
      keys.shape[2] == 0 || heads % keys.shape[1] != 0) {
    reject("key_cache has shape ", keys.shape, ", but needs [", batch, ", a divisor of ", heads,
           ", at least 1, ", size, "]");
  }
  const auto require = [&](int index, const Shape& wanted, bool may_broadcast = false) {
    const Tensor* tensor = arguments.optional_tensor(index);
    if (tensor == nullptr) return;
    if (kParameters[index].holds == Holds::kReals) require_same_dtype(*tensor, q);
    const bool has_all_columns =
        wanted.rank == 1 || tensor->shape.from_end(0) == wanted.from_end(0);
    if (may_broadcast ? !has_all_columns || !tensor->shape.broadcasts_to(wanted)
                      : !(tensor->shape == wanted)) {
      reject(tensor->name, " has shape ", tensor->shape, ", but needs ",
             may_broadcast ? "one that broadcasts to " : "", wanted);
    }
  };
  for (const int first : {kK, kCos}) {
    if (!arguments.optional_tensor(first) != !arguments.optional_tensor(first + 1)) {
      reject(kParameters[first].name, " and ", kParameters[first + 1].name, " go together");
    }
  }
  for (const int index : {kKeyCache, kValueCache}) require(index, keys.shape);
  for (const int index : {kEnds, kStarts}) require(index, {1, {batch}}, true);
  for (const int index : {kK, kV}) require(index, {4, {batch, keys.shape[1], 1, size}});
  for (const int index : {kQNormWeight, kKNormWeight}) require(index, {1, {size}});
  require(kBias, {4, {batch, heads, 1, keys.shape[2]}}, true);
  if (const Tensor* cos = arguments.optional_tensor(kCos)) {
    const int64_t rotated = cos->shape.from_end(0);
    if (rotated % 2 != 0 || rotated > size) {
      reject("cos has ", rotated, " features, but needs an even number of at most ", size);
    }
    for (const int index : {kCos, kSin}) require(index, {3, {batch, 1, rotated}}, true);
  }
  outputs[0] = outputs[1] = contiguous_output(keys.shape, q.dtype);
  outputs[2] = contiguous_output(q.shape, q.dtype);
}

Support supports(const Arguments& arguments, const TkOutput*, const Device&) {
  const Tensor& q = arguments.tensor(kQ);
  if (!is_half(q.dtype)) return {kNoBackend, "the kernel needs float16 or bfloat16"};
  if (q.shape[1] == 0 || q.shape[3] % 8 != 0 || q.shape[3] > kMaxDecodeHeadSize) {
    return {kNoBackend, "the kernel needs heads of a size that is a multiple of 8, up to 256"};
  }
  if (std::max(q.shape[0] * q.shape[1], arguments.tensor(kKeyCache).shape[2]) > INT32_MAX / 2) {
    return {kNoBackend, "the number of heads or of keys is past 2^30"};
  }
  return {kPortable};
}

DecodeAttention::Heads heads_of(const Tensor& tensor) {
  return {tensor.data, tensor.stride_from_end(3), tensor.stride_from_end(2),
          tensor.stride_from_end(1)};
}

DecodeAttention::Positions positions_of(const Tensor* tensor) {
  if (tensor == nullptr) return {};
  return {tensor->data, tensor->stride_from_end(0), tensor->dtype == DType::kInt64};
}

void attend(Sequence& sequence, const Arguments& arguments, const Tensor* outputs) {
  const auto input = [&](int index) {
    const Tensor* tensor = arguments.optional_tensor(index);
    if (tensor == nullptr || tensor->shape.is_empty()) return DecodeAttention::Heads{};
    DecodeAttention::Heads heads = heads_of(with_adjacent_columns(sequence, *tensor));
    // A table has no dimension of heads.
    if (index == kCos || index == kSin) heads.batch_stride = heads.head_stride;
    return heads;
  };
  // The kernel works in place: on the outputs if it can, and otherwise on copies.
  Tensor caches[2];
  for (int i = 0; i < 2; ++i) {
    const Tensor& old = arguments.tensor(kKeyCache + i);
    const bool is_usable =
        has_vector_rows(outputs[i]) && uint64_t(outputs[i].stride_from_end(1)) <= INT32_MAX;
    caches[i] = is_usable ? outputs[i] : sequence.temporary(old.shape, old.dtype);
    if (caches[i].data != old.data) sequence.copy(caches[i], old);
  }
  const Shape &q = arguments.tensor(kQ).shape, &keys = caches[0].shape;
  const Tensor* cos = arguments.optional_tensor(kCos);
  const DecodeAttention problem{
      .dtype = outputs[2].dtype,
      .batch = static_cast<int>(q[0]),
      .heads = static_cast<int>(q[1]),
      .key_heads = static_cast<int>(keys[1]),
      .capacity = static_cast<int>(keys[2]),
      .head_size = static_cast<int>(q[3]),
      .rotated = static_cast<int>(cos ? cos->shape.from_end(0) : 0),
      .out = heads_of(outputs[2]),
      .q = input(kQ),
      .k = input(kK),
      .v = input(kV),
      .keys = heads_of(caches[0]),
      .values = heads_of(caches[1]),
      .cos = input(kCos),
      .sin = input(kSin),
      .bias = input(kBias),
      .q_norm_weight = input(kQNormWeight).data,
      .k_norm_weight = input(kKNormWeight).data,
      .starts = positions_of(arguments.optional_tensor(kStarts)),
      .ends = positions_of(&arguments.tensor(kEnds)),
      .scale = static_cast<float>(arguments.optional_real(kScale).value_or(1 / std::sqrt(q[3]))),
      .softcap = static_cast<float>(arguments.real(kSoftcap)),
      .eps = static_cast<float>(arguments.real(kEps)),
      .weight_offset = static_cast<float>(arguments.real(kWeightOffset))};
  if constexpr (kWithCuda) {
    void* scratch = sequence.reserve(decode_attention_scratch_bytes(sequence.device(), problem));
    sequence.launch([&](const Queue& queue) {
      sequence.report(launch_decode_attention(queue, problem, scratch));
    });
  }
  for (int i = 0; i < 2; ++i) {
    if (caches[i].data != outputs[i].data) sequence.copy(outputs[i], caches[i]);
  }
}

const char* launch(const Call& call) {
  return Sequence::run(call,
                       [&](Sequence& sequence) { attend(sequence, call.arguments, call.outputs); });
}

constexpr Op kRows[] = {{signature("decode_attention", kParameters, 3), kPortable | kOnlyHalves,
                         infer, supports, launch}};

const Registration kRegistration(kRows);

}  // namespace
}  // namespace tk
