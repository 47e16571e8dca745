// The rows `unpad_indices` and `gather_rows`.
#include <algorithm>

#include "kernels/common/error.h"
#include "kernels/padding/padding.h"
#include "ops/core/dense.h"

namespace tk {
namespace {

template <class T>
PerToken<T> per_token(const Tensor& tensor) {
  return {reinterpret_cast<T*>(tensor.data), tensor.stride_from_end(1), tensor.stride_from_end(0)};
}

constexpr Parameter kUnpadParameters[] = {required("mask", TK_TENSOR).holding(Holds::kMask)};

void infer_unpad(const Arguments& arguments, TkOutput* outputs) {
  const Tensor& mask = arguments.tensor(0);
  if (mask.dtype != DType::kBool) reject("mask has dtype ", mask.dtype, ", but needs bool");
  if (mask.rank() != 2) reject("mask has shape ", mask.shape, ", but needs (batch, length)");
  outputs[0] = contiguous_output({1, {mask.shape[0] * mask.shape[1]}}, DType::kInt64);
  outputs[1] = contiguous_output(mask.shape, DType::kInt64);
  outputs[2] = contiguous_output({1, {mask.shape[0] + 1}}, DType::kInt64);
}

Support supports_unpad(const Arguments& arguments, const TkOutput*, const Device&) {
  const Shape& shape = arguments.tensor(0).shape;
  if (std::max({shape[0] * shape[1], shape[0], shape[1]}) > Unpadding::kMaxTokens) {
    return {kNoBackend, "the mask is past 2^30 tokens"};
  }
  return {kPortable};
}

const char* launch_unpad(const Call& call) {
  const Tensor& mask = call.arguments.tensor(0);
  const Unpadding problem{.mask = per_token<const bool>(mask),
                          .indices = per_token<int64_t>(call.outputs[0]),
                          .rows = per_token<int64_t>(call.outputs[1]),
                          .offsets = per_token<int64_t>(call.outputs[2]),
                          .batch = static_cast<int>(mask.shape[0]),
                          .length = static_cast<int>(mask.shape[1])};
  if constexpr (kWithCuda) return launch_unpadding(call.queue, problem);
  return nullptr;
}

enum { kX, kIndex };

constexpr Parameter kGatherParameters[] = {required("x", TK_TENSOR),
                                           required("index", TK_TENSOR).holding(Holds::kIndices)};

void infer_gather(const Arguments& arguments, TkOutput* outputs) {
  const Tensor &x = arguments.tensor(kX), &index = arguments.tensor(kIndex);
  if (x.rank() == 0 || x.rank() == TK_MAX_RANK) {
    reject("x has rank ", x.rank(), ", but needs 1 to ", TK_MAX_RANK - 1);
  }
  if (index.rank() > 2) reject("index has shape ", index.shape, ", but needs at most rank 2");
  Shape shape = index.shape;
  for (int dim = 1; dim < x.rank(); ++dim) shape.append(x.shape[dim]);
  outputs[0] = contiguous_output(shape, x.dtype);
}

void gather(Sequence& sequence, const Tensor& given, const Tensor& index, const Tensor& out) {
  const Tensor x = DenseLayout(contiguous_output(given.shape, given.dtype)).input(sequence, given);
  int64_t row_bytes = size_of(x.dtype);
  for (int dim = 1; dim < x.rank(); ++dim) row_bytes *= x.shape[dim];
  DenseLayout(contiguous_output(out.shape, out.dtype)).output(sequence, out, [&](char* data) {
    const RowGather problem{.x = x.data,
                            .out = data,
                            .index = per_token<const char>(index),
                            .index_is_int64 = index.dtype == DType::kInt64,
                            .x_rows = x.shape[0],
                            .batch = index.shape.from_end(1),
                            .length = index.shape.from_end(0),
                            .row_bytes = row_bytes};
    if constexpr (kWithCuda) {
      sequence.launch(
          [&](const Queue& queue) { sequence.report(launch_row_gather(queue, problem)); });
    }
  });
}

Support supports_gather(const Arguments& arguments, const TkOutput*, const Device& device) {
  return best_of(kPortable, arguments.tensor(kX).dtype, device);
}

const char* launch_gather(const Call& call) {
  return Sequence::run(call, [&](Sequence& sequence) {
    gather(sequence, call.arguments.tensor(kX), call.arguments.tensor(kIndex), call.outputs[0]);
  });
}

constexpr Op kRows[] = {{signature("unpad_indices", kUnpadParameters, 3), kPortable, infer_unpad,
                         supports_unpad, launch_unpad},
                        {signature("gather_rows", kGatherParameters, 1), kPortable, infer_gather,
                         supports_gather, launch_gather}};

const Registration kRegistration(kRows);

}  // namespace
}  // namespace tk
