// The row `decode_linear`.
#include "kernels/common/error.h"
#include "kernels/gemv/gemv.h"
#include "ops/core/matrices.h"
#include "ops/core/vectors.h"

namespace tk {
namespace {

enum {
  kX,
  kWeights,
  kBiases = kWeights + kMaxGemvLayers,
  kResidual = kBiases + kMaxGemvLayers,
  kNormWeight,
  kNormBias,
  kNorm,
  kEps,
  kWeightOffset,
  kActivation,
  kGated,
  kConstantWeights,
};

constexpr Parameter kParameters[] = {required("x", TK_TENSOR),
                                     required("weight0", TK_TENSOR),
                                     optional("weight1", TK_OPTIONAL_TENSOR),
                                     optional("weight2", TK_OPTIONAL_TENSOR),
                                     optional("bias0", TK_OPTIONAL_TENSOR),
                                     optional("bias1", TK_OPTIONAL_TENSOR),
                                     optional("bias2", TK_OPTIONAL_TENSOR),
                                     optional("residual", TK_OPTIONAL_TENSOR),
                                     optional("norm_weight", TK_OPTIONAL_TENSOR),
                                     optional("norm_bias", TK_OPTIONAL_TENSOR),
                                     optional("norm", TK_INT),
                                     optional_real("eps", 1e-5),
                                     optional_real("weight_offset", 0),
                                     optional("activation", TK_INT),
                                     optional("gated", TK_BOOL),
                                     optional("constant_weights", TK_BOOL)};

void check_norm(const Arguments& arguments) {
  const Tensor& x = arguments.tensor(kX);
  const int64_t norm = arguments.integer(kNorm);
  if (norm < 0 || norm > 2) reject("norm is ", norm, ", but needs 0 (none), 1 (rms) or 2 (layer)");
  for (const int index : {kNormWeight, kNormBias}) {
    const Tensor* vector = arguments.optional_tensor(index);
    if (vector == nullptr) continue;
    if (norm == 0) reject(vector->name, " is given, but there is no norm");
    require_same_dtype(*vector, x);
    if (const Shape wanted{1, {x.shape.from_end(0)}}; !(vector->shape == wanted)) {
      reject(vector->name, " has shape ", vector->shape, ", but needs ", wanted);
    }
  }
}

void infer(const Arguments& arguments, TkOutput* outputs) {
  const Tensor& x = arguments.tensor(kX);
  int64_t columns = 0;
  int layers = 0;
  for (int i = 0; i < kMaxGemvLayers; ++i) {
    const Tensor* weight = arguments.optional_tensor(kWeights + i);
    const Tensor* bias = arguments.optional_tensor(kBiases + i);
    if (weight == nullptr && bias != nullptr) reject(bias->name, " is given without its weight");
    if (weight == nullptr) continue;
    if (layers++ != i) reject(weight->name, " is given without the weight before it");
    columns += layer_shape(x, *weight, bias).from_end(0);
  }
  if (arguments.integer(kGated)) {
    if (layers != 2 || columns != 2 * arguments.tensor(kWeights).shape[0]) {
      reject("gated needs two weights of one shape");
    }
    columns /= 2;
  }
  check_norm(arguments);
  arguments.activation(kActivation);
  const Shape shape = with_columns(x.shape, columns);
  if (const Tensor* residual = arguments.optional_tensor(kResidual)) {
    require_same_dtype(*residual, x);
    if (!(residual->shape == shape)) {
      reject("residual has shape ", residual->shape, ", but needs ", shape, ", that of the output");
    }
  }
  outputs[0] = contiguous_output(shape, x.dtype);
}

Support supports(const Arguments& arguments, const TkOutput* outputs, const Device&) {
  const Tensor& x = arguments.tensor(kX);
  const int64_t k = x.shape.from_end(0);
  if (!is_half(x.dtype)) return {kNoBackend, "the kernel needs float16 or bfloat16"};
  if (row_count(x.shape) > kMaxGemvRows) return {kNoBackend, "the kernel takes at most 64 rows"};
  if (std::max(k, shape_of(outputs[0]).from_end(0)) > INT32_MAX / 2) return kExtentRefusal;
  bool has_vectors = k > 0 && k % 8 == 0;
  for (int i = 0; i < kMaxGemvLayers; ++i) {
    const Tensor* weight = arguments.optional_tensor(kWeights + i);
    if (weight == nullptr) break;
    if (uint64_t(weight->stride_from_end(1)) > INT32_MAX) return kExtentRefusal;
    has_vectors &= has_vector_rows(*weight);
  }
  if (!has_vectors) return {kNoBackend, "the kernel needs weights with rows of 16-byte vectors"};
  return {kPortable};
}

Gemv problem_of(Sequence& sequence, const Arguments& arguments, const Tensor& out) {
  const auto vector_at = [&](int index) -> const void* {
    const Tensor* vector = arguments.optional_tensor(index);
    return vector && !vector->shape.is_empty() ? with_vector_rows(sequence, *vector).data : nullptr;
  };
  const Tensor& given = arguments.tensor(kX);
  const Matrix x = sequence.input_rows(with_vector_rows(sequence, given));
  const Tensor* residual = arguments.optional_tensor(kResidual);
  const Matrix added =
      residual ? sequence.input_rows(with_adjacent_columns(sequence, *residual)) : Matrix{};
  Gemv p{.dtype = out.dtype,
         .m = static_cast<int>(row_count(out.shape)),
         .n = static_cast<int>(out.shape.from_end(0)),
         .k = static_cast<int>(given.shape.from_end(0)),
         .x = x.data,
         .residual = added.data,
         .norm_weight = vector_at(kNormWeight),
         .norm_bias = vector_at(kNormBias),
         .out = out.data,
         .x_stride = x.row_stride,
         .residual_stride = added.row_stride,
         .out_stride = output_rows(out).row_stride,
         .norm = static_cast<GemvNorm>(arguments.integer(kNorm)),
         .eps = static_cast<float>(arguments.real(kEps)),
         .weight_offset = static_cast<float>(arguments.real(kWeightOffset)),
         .activation = arguments.activation(kActivation),
         .is_gated = arguments.integer(kGated) != 0,
         .has_constant_weights = arguments.integer(kConstantWeights) != 0};
  for (const int index : {kNormWeight, kNormBias}) {
    // Its copy is written by the previous kernel.
    const Tensor* vector = arguments.optional_tensor(index);
    if (vector && !has_vector_rows(*vector)) p.has_constant_weights = false;
  }
  for (int i = 0, column = 0; i < kMaxGemvLayers; ++i) {
    const Tensor* weight = arguments.optional_tensor(kWeights + i);
    if (weight == nullptr) break;
    const uint32_t row_bytes = weight->stride_from_end(1) * size_of(weight->dtype);
    const int columns = weight->shape[0];
    p.layers[i] = {weight->data, vector_at(kBiases + i), row_bytes, column, columns};
    if (!p.is_gated) column += columns;
  }
  return p;
}

const char* launch(const Call& call) {
  return Sequence::run(call, [&](Sequence& sequence) {
    if constexpr (kWithCuda) {
      const Gemv problem = problem_of(sequence, call.arguments, call.outputs[0]);
      void* scratch = sequence.reserve(gemv_scratch_bytes(sequence.device(), problem));
      sequence.launch(
          [&](const Queue& queue) { sequence.report(launch_gemv(queue, problem, scratch)); });
    }
  });
}

constexpr Op kRows[] = {
    {signature("decode_linear", kParameters, 1), kPortable, infer, supports, launch}};

const Registration kRegistration(kRows);

}  // namespace
}  // namespace tk
