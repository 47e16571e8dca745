// The row `cached_attention`: a prompt or a step, for graphs that cannot branch between the two.
#include <algorithm>

#include "kernels/common/error.h"
#include "ops/attention/attention.h"
#include "ops/cache/heads.h"
#include "ops/core/matrices.h"

namespace tk {
namespace {

enum { kQkv, kKeyCache, kValueCache, kSpans, kMask };

constexpr Parameter kParameters[] = {required("qkv", TK_TENSOR),
                                     required("key_cache", TK_TENSOR).written(),
                                     required("value_cache", TK_TENSOR).written(),
                                     required("spans", TK_TENSOR).holding(Holds::kIndices),
                                     optional("mask", TK_OPTIONAL_TENSOR).holding(Holds::kIndices),
                                     optional("cos", TK_OPTIONAL_TENSOR),
                                     optional("sin", TK_OPTIONAL_TENSOR),
                                     optional("q_norm_weight", TK_OPTIONAL_TENSOR),
                                     optional("k_norm_weight", TK_OPTIONAL_TENSOR),
                                     optional("bias", TK_OPTIONAL_TENSOR),
                                     optional("scale", TK_OPTIONAL_FLOAT),
                                     optional_real("softcap", 0),
                                     optional_real("eps", 1e-5),
                                     optional_real("weight_offset", 0),
                                     optional("window", TK_INT)};

// Owns the views that `call` refers to.
struct Unpacked {
  explicit Unpacked(const Arguments& in)
      : all(by_heads(in.tensor(kQkv), in.tensor(kKeyCache))),
        key_heads(in.tensor(kKeyCache).shape[1]),
        heads(all.shape[1] - 2 * key_heads),
        call{in, q, &k, &v} {}
  Unpacked(const Unpacked&) = delete;

  static Tensor by_heads(const Tensor& qkv, const Tensor& cache) {
    require_rank(cache, 4, "(batch, key heads, capacity, head size)");
    const int64_t size = cache.shape[3], columns = qkv.shape.from_end(0);
    if (qkv.rank() != 3 || qkv.shape[1] == 0 || size == 0 || columns % size != 0 ||
        columns / size / 3 < cache.shape[1]) {
      reject("qkv has shape ", qkv.shape, ", but needs (batch, at least 1, (heads + 2 * ",
             cache.shape[1], ") * ", size, ") to match key_cache");
    }
    return split_heads(qkv, columns / size);
  }

  Tensor bound(int column) const {
    return plane_of(call.in.tensor(kSpans).permuted({1, 0}), column);
  }

  int64_t window() const { return call.in.integer(call.in.index_of("window")); }

  Attention attention(const Tensor& queries, const Tensor& keys, const Tensor& values,
                      const Tensor* bias, const Tensor& ends) const {
    const Arguments& in = call.in;
    return {.in = in,
            .q = queries,
            .k = keys,
            .v = values,
            .attn_mask = bias,
            .is_causal = true,
            .given_scale = in.optional_real(in.index_of("scale")),
            .key_lengths = &ends,
            .window_left = window() - 1,
            .window_right = -1,
            .lower_right = true,
            .offsets = nullptr,
            .key_offsets = nullptr,
            .softcap = in.real(in.index_of("softcap")),
            .sinks = nullptr};
  }

  const Tensor all;
  const int64_t key_heads, heads;
  const Tensor q = all.narrowed(1, 0, heads), k = all.narrowed(1, heads, key_heads),
               v = all.narrowed(1, heads + key_heads, key_heads);
  const CacheCall call;
};

void infer(const Arguments& arguments, TkOutput* outputs) {
  const Unpacked given(arguments);
  const Tensor &spans = arguments.tensor(kSpans), *mask = arguments.optional_tensor(kMask);
  const Shape& q = given.q.shape;
  Shape cache = arguments.tensor(kKeyCache).shape;
  if (mask) {
    require_rank(*mask, 2, "(batch, length)");
    cache.sizes[2] = std::max(cache[2], mask->shape[1]);
  }
  given.call.check(cache[2]);
  if (spans.dtype != DType::kInt64) reject("spans has dtype ", spans.dtype, ", but needs int64");
  require_shape(&spans, {2, {q[0], 2}});
  if (given.window() < 0) reject("window is ", given.window(), ", but needs to be at least 0");
  given.attention(given.q, given.k, given.v, nullptr, given.bound(1)).output_shape(true);
  outputs[0] = outputs[1] = contiguous_output(cache, given.q.dtype);
  outputs[2] = contiguous_output({3, {q[0], q[2], q[1] * q[3]}}, given.q.dtype);
}

Support supports(const Arguments& arguments, const TkOutput* outputs, const Device& device) {
  const Unpacked given(arguments);
  if (const Support step = given.call.support(outputs[0].shape[2]); step.reason) return step;
  Tensor keys = given.k;
  keys.shape = shape_of(outputs[0]);
  const Support prompt =
      given.attention(given.q, keys, keys, given.call.bias, given.bound(1)).support(device);
  return prompt.backend == kCublasLt ? Support{kPortable} : prompt;
}

const char* launch(const Call& call) {
  const Unpacked given(call.arguments);
  const Tensor firsts = given.bound(0), ends = given.bound(1);
  const Tensor out = split_heads(call.outputs[2], given.heads);
  const int tokens = static_cast<int>(out.shape[2]);
  return Sequence::run(call, [&](Sequence& sequence) {
    const auto attend = [&](DecodeAttention& problem, const Tensor& keys, const Tensor& values) {
      problem.ends = positions_of(&ends);
      if (tokens == 1) {
        problem.out = cache_heads(out);
        if (given.window() > 0) problem.window = std::min(given.window(), keys.shape[2]);
        return run_step(sequence, problem);
      }
      const Tensor queries =
          split_heads(sequence.temporary(call.outputs[2].shape, out.dtype), given.heads);
      problem.out = cache_heads(queries);
      problem.starts = positions_of(&firsts);
      if constexpr (kWithCuda) {
        sequence.launch([&](const Queue& queue) { launch_prompt_heads(queue, problem, tokens); });
      }
      given.attention(queries, keys, values, given.call.bias, ends).run(sequence, out);
    };
    given.call.run(sequence, call.outputs, attend);
  });
}

constexpr Op kRows[] = {{signature("cached_attention", kParameters, 3),
                         kHopper | kPortable | kOnlyHalves, infer, supports, launch}};

const Registration kRegistration(kRows);

}  // namespace
}  // namespace tk
