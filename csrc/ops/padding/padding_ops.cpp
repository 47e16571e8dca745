// The rows `unpad_indices`, `gather_rows` and `place_tokens`.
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

enum { kIds, kMask, kCache };

constexpr Parameter kPlaceParameters[] = {
    required("input_ids", TK_TENSOR).holding(Holds::kIndices),
    required("attention_mask", TK_TENSOR).holding(Holds::kIndices), required("cache", TK_TENSOR)};

void infer_place(const Arguments& arguments, TkOutput* outputs) {
  const Tensor &ids = arguments.tensor(kIds), &mask = arguments.tensor(kMask);
  for (const Tensor* tensor : {&ids, &mask}) {
    require_rank(*tensor, 2, "(batch, length)");
    if (tensor->dtype != DType::kInt64) {
      reject(tensor->name, " has dtype ", tensor->dtype, ", but needs int64");
    }
  }
  require_rank(arguments.tensor(kCache), 4, "(batch, key heads, capacity, head size)");
  if (ids.shape[1] == 0) reject("input_ids has shape ", ids.shape, ", but needs at least 1 token");
  if (mask.shape[0] != ids.shape[0] || mask.shape[1] < ids.shape[1]) {
    reject("attention_mask has shape ", mask.shape, ", but needs [", ids.shape[0], ", at least ",
           ids.shape[1], "] to cover input_ids");
  }
  outputs[0] = outputs[1] = outputs[3] = contiguous_output(ids.shape, DType::kInt64);
  outputs[2] = contiguous_output({2, {ids.shape[0], 2}}, DType::kInt64);
}

Support supports_place(const Arguments& arguments, const TkOutput*, const Device&) {
  const Shape& shape = arguments.tensor(kMask).shape;
  if (std::max(shape[0], shape[1]) > Unpadding::kMaxTokens) {
    return {kNoBackend, "a size of the mask is past 2^30"};
  }
  return {kPortable};
}

const char* launch_place(const Call& call) {
  const Tensor &ids = call.arguments.tensor(kIds), &mask = call.arguments.tensor(kMask);
  const Placement problem{
      .ids = per_token<const int64_t>(ids),
      .mask = per_token<const int64_t>(mask),
      .tokens = per_token<int64_t>(call.outputs[0]),
      .positions = per_token<int64_t>(call.outputs[1]),
      .spans = per_token<int64_t>(call.outputs[2]),
      .places = per_token<int64_t>(call.outputs[3]),
      .batch = static_cast<int>(ids.shape[0]),
      .count = static_cast<int>(ids.shape[1]),
      .length = static_cast<int>(mask.shape[1]),
      .ends_at_last_token = mask.shape[1] == call.arguments.tensor(kCache).shape[2],
      .scratch = static_cast<int*>(call.allocate_scratch(2 * sizeof(int) * ids.shape[0]))};
  if constexpr (kWithCuda) return launch_placement(call.queue, problem);
  return nullptr;
}

constexpr Op kRows[] = {{signature("place_tokens", kPlaceParameters, 4), kPortable, infer_place,
                         supports_place, launch_place},
                        {signature("unpad_indices", kUnpadParameters, 3), kPortable, infer_unpad,
                         supports_unpad, launch_unpad},
                        {signature("gather_rows", kGatherParameters, 1), kPortable, infer_gather,
                         supports_gather, launch_gather}};

const Registration kRegistration(kRows);

}  // namespace
}  // namespace tk
