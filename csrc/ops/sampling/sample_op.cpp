// The row `sample`.
#include <cmath>

#include "kernels/common/error.h"
#include "kernels/sampling/sample.h"
#include "ops/core/vectors.h"

namespace tk {
namespace {

enum { kLogits, kUniform, kFinished, kEndTokens, kPadToken, kTemperature, kTopK, kTopP, kMinP };

constexpr Parameter kParameters[] = {
    required("logits", TK_TENSOR),
    optional("uniform", TK_OPTIONAL_TENSOR),
    optional("finished", TK_OPTIONAL_TENSOR).holding(Holds::kMask),
    optional("end_tokens", TK_OPTIONAL_TENSOR).holding(Holds::kIndices),
    optional("pad_token", TK_INT),
    optional_real("temperature", 1),
    optional("top_k", TK_INT),
    optional_real("top_p", 1),
    optional_real("min_p", 0)};

void infer(const Arguments& arguments, TkOutput* outputs) {
  const Shape& shape = arguments.tensor(kLogits).shape;
  if (shape.rank != 2 || shape[1] == 0) {
    reject("logits has shape ", shape, ", but needs (batch, vocabulary), with at least one token");
  }
  const Shape rows{1, {shape[0]}};
  for (const auto& [index, dtype] : {std::pair{kUniform, DType::kFloat32},
                                     {kFinished, DType::kBool},
                                     {kEndTokens, DType::kInt64}}) {
    const Tensor* vector = arguments.optional_tensor(index);
    if (vector == nullptr) continue;
    if (vector->dtype != dtype) {
      reject(vector->name, " has dtype ", vector->dtype, ", but needs ", dtype);
    }
    if (index == kEndTokens ? vector->rank() != 1 : !(vector->shape == rows)) {
      reject(vector->name, " has shape ", vector->shape, ", but needs ",
             index == kEndTokens ? "one dimension" : concat(rows));
    }
  }
  if (const float temperature = arguments.real(kTemperature);
      !std::isnormal(temperature) || temperature < 0) {
    reject("temperature is ", arguments.real(kTemperature), ", but needs to be positive");
  }
  if (arguments.integer(kTopK) < 0) {
    reject("top_k is ", arguments.integer(kTopK), ", but needs to be at least 0");
  }
  for (const int index : {kTopP, kMinP}) {
    if (const double share = arguments.real(index); !(0 <= share && share <= 1)) {
      reject(kParameters[index].name, " is ", share, ", but needs to be from 0 to 1");
    }
  }
  outputs[0] = contiguous_output(rows, DType::kInt64);
  outputs[1] = contiguous_output(rows, DType::kBool);
}

Support supports(const Arguments& arguments, const TkOutput*, const Device& device) {
  const Tensor& logits = arguments.tensor(kLogits);
  if (logits.shape[1] > INT32_MAX / 2) return {kNoBackend, "the vocabulary is past 2^30"};
  return best_of(kPortable, logits.dtype, device);
}

void sample(Sequence& sequence, const Arguments& arguments, const Tensor* outputs) {
  const Tensor logits = with_adjacent_columns(sequence, arguments.tensor(kLogits));
  const auto vector_at = [&](int index) {
    const Tensor* vector = arguments.optional_tensor(index);
    return vector ? *vector : Tensor{.shape = {1, {0}}};
  };
  const Tensor uniform = vector_at(kUniform), finished = vector_at(kFinished);
  const Tensor end_tokens = vector_at(kEndTokens);
  const int64_t top_k = arguments.integer(kTopK);
  const Sampling problem{.dtype = logits.dtype,
                         .rows = logits.shape[0],
                         .vocabulary = static_cast<int>(logits.shape[1]),
                         .logits = logits.data,
                         .row_stride = logits.stride_from_end(1),
                         .uniform = reinterpret_cast<const float*>(uniform.data),
                         .finished = reinterpret_cast<const bool*>(finished.data),
                         .end_tokens = reinterpret_cast<const int64_t*>(end_tokens.data),
                         .uniform_stride = uniform.stride_from_end(0),
                         .finished_stride = finished.stride_from_end(0),
                         .end_stride = end_tokens.stride_from_end(0),
                         .end_count = end_tokens.shape[0],
                         .tokens = reinterpret_cast<int64_t*>(outputs[0].data),
                         .now_finished = reinterpret_cast<bool*>(outputs[1].data),
                         .temperature = static_cast<float>(arguments.real(kTemperature)),
                         .top_p = static_cast<float>(arguments.real(kTopP)),
                         .min_p = static_cast<float>(arguments.real(kMinP)),
                         .top_k = static_cast<int>(top_k < logits.shape[1] ? top_k : 0),
                         .pad_token = arguments.integer(kPadToken)};
  if constexpr (kWithCuda) {
    sequence.launch([&](const Queue& queue) { sequence.report(launch_sampling(queue, problem)); });
  }
}

const char* launch(const Call& call) {
  return Sequence::run(call,
                       [&](Sequence& sequence) { sample(sequence, call.arguments, call.outputs); });
}

constexpr Op kRows[] = {{signature("sample", kParameters, 2), kPortable, infer, supports, launch}};

const Registration kRegistration(kRows);

}  // namespace
}  // namespace tk
