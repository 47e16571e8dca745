// The row `write_cache`.
#include "kernels/cache/write.h"
#include "kernels/common/error.h"
#include "ops/core/op.h"

namespace tk {
namespace {

enum { kCache, kValues, kStarts };

constexpr Parameter kParameters[] = {required("cache", TK_TENSOR).written(),
                                     required("values", TK_TENSOR),
                                     required("starts", TK_TENSOR).holding(Holds::kIndices)};

void infer(const Arguments& arguments, TkOutput* outputs) {
  const Tensor &cache = arguments.tensor(kCache), &values = arguments.tensor(kValues);
  const Shape& shape = cache.shape;
  if (shape.rank != 4) {
    reject("cache has shape ", shape, ", but needs (batch, heads, length, head size)");
  }
  require_same_dtype(values, cache);
  if (values.rank() != 4 || values.shape[2] > shape[2] ||
      !(values.shape == Shape{4, {shape[0], shape[1], values.shape[2], shape[3]}})) {
    reject("values has shape ", values.shape, ", but needs [", shape[0], ", ", shape[1],
           ", at most ", shape[2], ", ", shape[3], "] to fit the cache");
  }
  if (const Shape& starts = arguments.tensor(kStarts).shape;
      !starts.broadcasts_to({1, {shape[0]}})) {
    reject("starts has shape ", starts, ", but needs [", shape[0], "], [1] or []");
  }
  outputs[0] = contiguous_output(shape, cache.dtype);
}

CacheWrite::Rows rows_of(const Tensor& tensor) {
  CacheWrite::Rows rows{tensor.data, {}};
  for (int dim = 0; dim < 4; ++dim) {
    rows.strides[dim] = tensor.stride_from_end(3 - dim) * size_of(tensor.dtype);
  }
  return rows;
}

const char* launch(const Call& call) {
  const Tensor &cache = call.arguments.tensor(kCache), &values = call.arguments.tensor(kValues);
  const Tensor& starts = call.arguments.tensor(kStarts);
  const CacheWrite problem{.out = rows_of(call.outputs[0]),
                           .cache = rows_of(cache),
                           .values = rows_of(values),
                           .starts = starts.data,
                           .start_stride = starts.stride_from_end(0),
                           .starts_are_int64 = starts.dtype == DType::kInt64,
                           .element_bytes = size_of(cache.dtype),
                           .batch = cache.shape[0],
                           .heads = cache.shape[1],
                           .length = cache.shape[2],
                           .count = values.shape[2],
                           .features = cache.shape[3]};
  if constexpr (kWithCuda) return launch_cache_write(call.queue, problem);
  return nullptr;
}

constexpr Op kRows[] = {
    {signature("write_cache", kParameters, 1), kPortable, infer, always, launch}};

const Registration kRegistration(kRows);

}  // namespace
}  // namespace tk
