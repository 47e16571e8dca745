// The rows `quantized_linear` and `dequantize`.
#include "kernels/common/error.h"
#include "ops/core/matrices.h"
#include "ops/gemm/product.h"
#include "ops/gemv/stored_weight.h"
#include "ops/moe/grouped_product.h"

namespace tk {
namespace {

constexpr Parameter kWeight[] = {
    required("weight", TK_TENSOR).holding(Holds::kAnything), required("scale", TK_TENSOR),
    optional("zero_point", TK_OPTIONAL_TENSOR).holding(Holds::kBytes), kGroupSize};

StoredWeight weight_at(const Arguments& arguments, int first) {
  return {arguments.tensor(first), &arguments.tensor(first + 1),
          arguments.optional_tensor(first + 2), arguments.integer(first + 3)};
}

namespace linear {

enum { kX, kStored, kBias = kStored + std::size(kWeight), kResidual, kOffsets, kActivation };
constexpr Parameter kInput[] = {required("x", TK_TENSOR)};
constexpr Parameter kOthers[] = {optional("bias", TK_OPTIONAL_TENSOR),
                                 optional("residual", TK_OPTIONAL_TENSOR),
                                 optional("offsets", TK_OPTIONAL_TENSOR).holding(Holds::kIndices),
                                 optional("activation", TK_INT)};
constexpr auto kParameters = concatenated(kInput, kWeight, kOthers);

// For each matrix. Past this, writing it out once costs less than unpacking it for every 64 rows.
constexpr int64_t kMostUnpackedRows = 256;

void infer(const Arguments& arguments, TkOutput* outputs) {
  const Tensor &x = arguments.tensor(kX), *residual = arguments.optional_tensor(kResidual);
  const Tensor* offsets = arguments.optional_tensor(kOffsets);
  const Shape shape =
      weight_at(arguments, kStored).check_layer(x, arguments.optional_tensor(kBias), offsets);
  arguments.activation(kActivation);
  if (residual && offsets) reject("residual is given, but experts take none");
  if (residual) require_broadcast(*residual, shape);
  outputs[0] = contiguous_output(shape, residual ? promote(x.dtype, residual->dtype) : x.dtype);
}

Support supports(const Arguments& arguments, const TkOutput*, const Device& device) {
  const Tensor &x = arguments.tensor(kX), *residual = arguments.optional_tensor(kResidual);
  const StoredWeight weight = weight_at(arguments, kStored);
  if (const Support support = weight.support(x.dtype); support.reason) return support;
  if (residual && !fits_epilogue(x.dtype, residual->dtype)) return kEpilogueTypeRefusal;
  const Support many_rows =
      arguments.optional_tensor(kOffsets)
          ? grouped_support(x, weight.values.shape[0], weight.columns(), device)
          : matrix_support(x.dtype, row_count(x.shape), weight.columns(), device);
  return many_rows.backend == kCublasLt ? Support{kPortable} : many_rows;
}

bool unpacks_in_registers(const Call& call) {
  const Arguments& arguments = call.arguments;
  const Tensor &x = arguments.tensor(kX), *residual = arguments.optional_tensor(kResidual);
  if (const Tensor* offsets = arguments.optional_tensor(kOffsets)) {
    return call.backend != kHopper || x.shape[0] <= kMostUnpackedRows * offsets->shape[0];
  }
  const bool is_plain =
      !residual || (residual->dtype == x.dtype && residual->shape == call.outputs[0].shape);
  return is_plain && row_count(x.shape) <= kMostUnpackedRows;
}

const char* launch(const Call& call) {
  const Arguments& arguments = call.arguments;
  const StoredWeight weight = weight_at(arguments, kStored);
  const Tensor &x = arguments.tensor(kX), &out = call.outputs[0];
  const Tensor *bias = arguments.optional_tensor(kBias),
               *residual = arguments.optional_tensor(kResidual),
               *offsets = arguments.optional_tensor(kOffsets);
  const TkActivation activation = arguments.activation(kActivation);
  return Sequence::run(call, [&](Sequence& sequence) {
    if (unpacks_in_registers(call)) {
      Gemv problem = gemv_of(sequence, weight, x, residual, out);
      problem.layers[0] = weight.as_layer(sequence, bias, 0);
      problem.activation = activation;
      if (offsets) problem.experts = groups_of(*offsets);
      return run_gemv(sequence, problem);
    }
    const Tensor plain = weight.plain(sequence, x.dtype);
    if (!offsets) {
      const Product product{x, plain, true, bias, residual, 1, 1, activation};
      return product.run(sequence, out, nullptr);
    }
    GroupedProduct{x, plain.permuted({0, 2, 1}), *offsets, bias, activation}.run(sequence, out,
                                                                                 nullptr);
  });
}

}  // namespace linear

namespace dequantize {

enum { kStored, kOutDType = std::size(kWeight) };
constexpr Parameter kOthers[] = {optional("out_dtype", TK_OPTIONAL_DTYPE)};
constexpr auto kParameters = concatenated(kWeight, kOthers);

DType out_dtype(const Arguments& arguments) {
  return arguments.optional_dtype(kOutDType).value_or(weight_at(arguments, kStored).scale->dtype);
}

void infer(const Arguments& arguments, TkOutput* outputs) {
  const StoredWeight weight = weight_at(arguments, kStored);
  if (weight.values.rank() != 2 && weight.values.rank() != 3) {
    reject("weight has shape ", weight.values.shape, ", but needs 2 or 3 dimensions");
  }
  weight.check(out_dtype(arguments));
  outputs[0] = contiguous_output(weight.shape(), out_dtype(arguments));
}

Support supports(const Arguments& arguments, const TkOutput*, const Device&) {
  return weight_at(arguments, kStored).support(out_dtype(arguments));
}

const char* launch(const Call& call) {
  return Sequence::run(call, [&](Sequence& sequence) {
    weight_at(call.arguments, kStored).dequantize(sequence, call.outputs[0]);
  });
}

}  // namespace dequantize

constexpr Op kRows[] = {
    {signature("quantized_linear", linear::kParameters, 1), kHopper | kPortable | kOnlyHalves,
     linear::infer, linear::supports, linear::launch},
    {signature("dequantize", dequantize::kParameters, 1), kPortable | kOnlyHalves,
     dequantize::infer, dequantize::supports, dequantize::launch},
};

const Registration kRegistration(kRows);

}  // namespace
}  // namespace tk
