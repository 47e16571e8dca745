// The row `decode_attention`.
#include "kernels/common/error.h"
#include "ops/cache/heads.h"

namespace tk {
namespace {

enum { kQ, kKeyCache, kValueCache, kEnds, kStarts, kK, kV };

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

CacheCall call_of(const Arguments& in) {
  return {in, in.tensor(kQ), in.optional_tensor(kK), in.optional_tensor(kV)};
}

void infer(const Arguments& arguments, TkOutput* outputs) {
  const Tensor &q = arguments.tensor(kQ), &keys = arguments.tensor(kKeyCache);
  if (q.rank() != 4 || q.shape[2] != 1) {
    reject("q has shape ", q.shape, ", but needs (batch, heads, 1, head size)");
  }
  call_of(arguments).check(keys.shape.from_end(1));
  for (const int index : {kEnds, kStarts}) {
    require_shape(arguments.optional_tensor(index), {1, {q.shape[0]}}, true);
  }
  outputs[0] = outputs[1] = contiguous_output(keys.shape, q.dtype);
  outputs[2] = contiguous_output(q.shape, q.dtype);
}

Support supports(const Arguments& arguments, const TkOutput* outputs, const Device&) {
  return call_of(arguments).support(outputs[0].shape[2]);
}

const char* launch(const Call& call) {
  const Arguments& in = call.arguments;
  return Sequence::run(call, [&](Sequence& sequence) {
    call_of(in).run(sequence, call.outputs, [&](DecodeAttention& problem, auto&...) {
      problem.out = cache_heads(call.outputs[2]);
      problem.starts = positions_of(in.optional_tensor(kStarts));
      problem.ends = positions_of(&in.tensor(kEnds));
      run_step(sequence, problem);
    });
  });
}

constexpr Op kRows[] = {{signature("decode_attention", kParameters, 3), kPortable | kOnlyHalves,
                         infer, supports, launch}};

const Registration kRegistration(kRows);

}  // namespace
}  // namespace tk
