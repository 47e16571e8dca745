// The row `decode_linear`.
#include "kernels/common/error.h"
#include "ops/core/matrices.h"
#include "ops/core/vectors.h"
#include "ops/gemm/layers.h"
#include "ops/gemm/product.h"
#include "ops/gemv/stored_weight.h"
#include "ops/norm/norm.h"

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
  kScales,
  kZeroPoints = kScales + kMaxGemvLayers,
  kGroup = kZeroPoints + kMaxGemvLayers,
};

constexpr int kMostRows = 64;
// Past these, Hopper's product of plain weights is faster, although the norm then runs apart.
constexpr int kMostPlainRowsOnHopper = 8;

constexpr Parameter kParameters[] = {
    required("x", TK_TENSOR),
    required("weight0", TK_TENSOR).holding(Holds::kAnything),
    optional("weight1", TK_OPTIONAL_TENSOR).holding(Holds::kAnything),
    optional("weight2", TK_OPTIONAL_TENSOR).holding(Holds::kAnything),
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
    optional("constant_weights", TK_BOOL),
    optional("scale0", TK_OPTIONAL_TENSOR),
    optional("scale1", TK_OPTIONAL_TENSOR),
    optional("scale2", TK_OPTIONAL_TENSOR),
    optional("zero_point0", TK_OPTIONAL_TENSOR).holding(Holds::kBytes),
    optional("zero_point1", TK_OPTIONAL_TENSOR).holding(Holds::kBytes),
    optional("zero_point2", TK_OPTIONAL_TENSOR).holding(Holds::kBytes),
    kGroupSize};

StoredWeight weight_at(const Arguments& arguments, int layer) {
  return {arguments.tensor(kWeights + layer), arguments.optional_tensor(kScales + layer),
          arguments.optional_tensor(kZeroPoints + layer), arguments.integer(kGroup)};
}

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
    for (const int first : {kBiases, kScales, kZeroPoints}) {
      const Tensor* other = arguments.optional_tensor(first + i);
      if (other && !weight) reject(other->name, " is given without its weight");
    }
    if (weight == nullptr) continue;
    if (layers++ != i) reject(weight->name, " is given without the weight before it");
    const Tensor* bias = arguments.optional_tensor(kBiases + i);
    columns += weight_at(arguments, i).check_layer(x, bias).from_end(0);
    require_same_dtype(*weight, arguments.tensor(kWeights));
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

// Whether no sequence of the other kernels computes the call.
bool needs_one_kernel(const Arguments& arguments) {
  const bool is_centered = static_cast<GemvNorm>(arguments.integer(kNorm)) == GemvNorm::kLayer;
  return (arguments.integer(kGated) && arguments.optional_tensor(kResidual)) ||
         (!is_centered && arguments.optional_tensor(kNormBias));
}

Support supports(const Arguments& arguments, const TkOutput* outputs, const Device& device) {
  const Tensor& x = arguments.tensor(kX);
  for (int i = 0; i < kMaxGemvLayers && arguments.optional_tensor(kWeights + i); ++i) {
    if (const Support own = weight_at(arguments, i).support(x.dtype); own.reason) return own;
  }
  const int64_t rows = row_count(x.shape), columns = shape_of(outputs[0]).from_end(0);
  if (rows > kMostRows && needs_one_kernel(arguments)) {
    return {kNoBackend, "past 64 rows, a gate takes no residual and an RMSNorm no bias"};
  }
  if (columns > INT32_MAX / 2) return kExtentRefusal;
  const Support many_rows = matrix_support(x.dtype, rows, columns, device);
  return many_rows.backend == kCublasLt ? Support{kPortable} : many_rows;
}

Gemv problem_of(Sequence& sequence, const Arguments& arguments, const Tensor& out) {
  Gemv p = gemv_of(sequence, weight_at(arguments, 0), arguments.tensor(kX),
                   arguments.optional_tensor(kResidual), out);
  p.norm = static_cast<GemvNorm>(arguments.integer(kNorm));
  p.eps = arguments.real(kEps);
  p.weight_offset = arguments.real(kWeightOffset);
  p.activation = arguments.activation(kActivation);
  p.is_gated = arguments.integer(kGated);
  p.has_constant_weights = arguments.integer(kConstantWeights);
  const auto vector_at = [&](int index) -> const void* {
    const Tensor* vector = arguments.optional_tensor(index);
    if (vector == nullptr) return nullptr;
    // A copy is written by the previous kernel.
    p.has_constant_weights &= has_vector_rows(*vector);
    return with_vector_rows(sequence, *vector).data;
  };
  p.norm_weight = vector_at(kNormWeight);
  p.norm_bias = vector_at(kNormBias);
  for (int i = 0, column = 0; i < kMaxGemvLayers && arguments.optional_tensor(kWeights + i); ++i) {
    const Tensor* bias = arguments.optional_tensor(kBiases + i);
    p.layers[i] = weight_at(arguments, i).as_layer(sequence, bias, column);
    if (!p.is_gated) column += p.layers[i].columns;
  }
  return p;
}

void run_in_steps(Sequence& sequence, const Arguments& arguments, const Tensor& out) {
  Tensor x = arguments.tensor(kX);
  if (const auto norm = static_cast<GemvNorm>(arguments.integer(kNorm)); norm != GemvNorm::kNone) {
    x = normalized(sequence, x, arguments.optional_tensor(kNormWeight),
                   arguments.optional_tensor(kNormBias), norm == GemvNorm::kLayer,
                   arguments.real(kEps), arguments.real(kWeightOffset));
  }
  Tensor weights[kMaxGemvLayers];
  Layer layers[kMaxGemvLayers];
  int count = 0;
  for (; count < kMaxGemvLayers && arguments.optional_tensor(kWeights + count); ++count) {
    weights[count] = weight_at(arguments, count).plain(sequence, x.dtype);
    layers[count] = {&weights[count], arguments.optional_tensor(kBiases + count)};
  }
  const TkActivation activation = arguments.activation(kActivation);
  if (arguments.integer(kGated)) {
    const bool is_whole = out.shape.from_end(0) * size_of(out.dtype) % kVectorBytes == 0;
    const Tensor hidden =
        is_whole && has_vector_rows(out) ? out : sequence.temporary(out.shape, out.dtype);
    multiply_gated(sequence, x, layers[0], layers[1], activation, hidden);
    if (hidden.data != out.data) sequence.copy(out, hidden);
    return;
  }
  const Tensor* residual = arguments.optional_tensor(kResidual);
  const bool are_joined = count > 1 && !residual && activation == TK_ACTIVATION_NONE;
  Tensor parts[kMaxGemvLayers];
  for (int i = 0, first = 0; i < count; first += weights[i++].shape[0]) {
    parts[i] = out.narrowed(out.rank() - 1, first, weights[i].shape[0]);
    if (are_joined || parts[i].shape.is_empty()) continue;
    const Tensor added =
        residual ? residual->narrowed(out.rank() - 1, first, weights[i].shape[0]) : Tensor{};
    Product{x, weights[i], true, layers[i].bias, residual ? &added : nullptr, 1, 1, activation}.run(
        sequence, parts[i], nullptr);
  }
  if (are_joined) multiply_side_by_side(sequence, x, layers, parts, count);
}

const char* launch(const Call& call) {
  const Arguments& arguments = call.arguments;
  const bool has_faster_product = call.backend == kHopper && !needs_one_kernel(arguments) &&
                                  !weight_at(arguments, 0).is_quantized();
  const int most_rows = has_faster_product ? kMostPlainRowsOnHopper : kMostRows;
  return Sequence::run(call, [&](Sequence& sequence) {
    if (row_count(arguments.tensor(kX).shape) > most_rows) {
      run_in_steps(sequence, arguments, call.outputs[0]);
    } else {
      run_gemv(sequence, problem_of(sequence, arguments, call.outputs[0]));
    }
  });
}

constexpr Op kRows[] = {{signature("decode_linear", kParameters, 1),
                         kHopper | kPortable | kOnlyHalves, infer, supports, launch}};

const Registration kRegistration(kRows);

}  // namespace
}  // namespace tk
