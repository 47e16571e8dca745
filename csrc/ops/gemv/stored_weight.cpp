#include "ops/gemv/stored_weight.h"

#include <algorithm>

#include "kernels/common/error.h"
#include "kernels/common/scalar.h"
#include "ops/core/matrices.h"
#include "ops/core/vectors.h"

namespace tk {
namespace {

constexpr int kAllShareOne = 30;  // as a shift

bool is_contiguous_and_aligned(const Tensor& tensor) {
  if (reinterpret_cast<uintptr_t>(tensor.data) % 4 != 0) return false;
  int64_t stride = 1;
  for (int back = 0; back < tensor.rank(); ++back) {
    if (tensor.shape.from_end(back) > 1 && tensor.stride_from_end(back) != stride) return false;
    stride *= tensor.shape.from_end(back);
  }
  return true;
}

// The products read scales and zero points by the word. Those that end within one are copied. No
// kernel starts before a copy has ended, so they still count as constant.
const char* in_whole_words(Sequence& sequence, const Tensor* array) {
  if (array == nullptr) return nullptr;
  const size_t bytes = row_count(array->shape) * array->shape.from_end(0) * size_of(array->dtype);
  if (bytes % 4 == 0) return array->data;
  char* copy = sequence.reserve(round_up(bytes, 4));
  if constexpr (kWithCuda) {
    sequence.launch([&](const Queue& queue) { copy_bytes(queue, copy, array->data, bytes); });
  }
  return copy;
}

void check_scale_shape(const StoredWeight& weight) {
  const Shape &given = weight.scale->shape, &stored = weight.values.shape;
  const int64_t groups = ceil_div(weight.depth(), weight.group_size);
  const int64_t blocks = ceil_div(weight.columns(), weight.group_size);
  const int64_t rows = given.from_end(1), columns = given.from_end(0);
  if (given.rank != stored.rank || given.from_end(2) != stored.from_end(2) ||
      (rows != groups && rows != 1) ||
      (columns != weight.columns() && columns != blocks && columns != 1)) {
    reject(weight.scale->name, " has shape ", given, ", but with group_size ", weight.group_size,
           " and ", weight.values.name, " of shape ", stored, " needs ",
           stored.rank == 3 ? concat(stored[0], " matrices of ") : "", groups, " rows or 1, and ",
           weight.columns(), " columns, ", blocks, " or 1");
  }
}

}  // namespace

Shape StoredWeight::shape() const { return with_columns(values.shape, depth()); }

void StoredWeight::check(DType dtype) const {
  const bool has_nibbles = values.dtype == DType::kUInt8;
  if (!is_quantized()) {
    for (const Tensor* extra : {scale, zero_point}) {
      if (extra) reject(extra->name, " is given, but ", values.name, " has dtype ", values.dtype);
    }
    return;
  }
  if (size_of(values.dtype) != 1 || values.dtype == DType::kBool) {
    reject(values.name, " has dtype ", values.dtype,
           ", but needs uint8 (two 4-bit values), int8 or float8_e4m3fn");
  }
  if (!scale) reject(values.name, " has dtype ", values.dtype, ", but no scale");
  if (group_size != 64 && group_size != 128 && !(group_size == 32 && has_nibbles)) {
    reject("group_size is ", group_size, ", but needs 64 or 128, or 32 with 4 bits");
  }
  if (scale->dtype != dtype && (has_nibbles || scale->dtype != DType::kFloat32)) {
    reject(scale->name, " has dtype ", scale->dtype, ", but needs ", dtype,
           has_nibbles ? "" : " or float32");
  }
  check_scale_shape(*this);
  if (!zero_point) return;
  if (!has_nibbles) reject(zero_point->name, " is given, but only 4-bit weights take one");
  require_same_dtype(*zero_point, values);
  if (!(zero_point->shape == scale->shape)) {
    reject(zero_point->name, " has shape ", zero_point->shape, ", but needs ", scale->shape);
  }
}

Shape StoredWeight::check_layer(const Tensor& x, const Tensor* bias, const Tensor* offsets) const {
  if (offsets &&
      (x.rank() != 2 || values.rank() != 3 || !(offsets->shape == Shape{1, {values.shape[0]}}))) {
    reject("x, weight and offsets have shapes ", x.shape, ", ", values.shape, " and ",
           offsets->shape, ", but need (tokens, in), (experts, out, stored in) and (experts,)");
  }
  Tensor plain = offsets ? plane_of(values, 0) : values;
  if (is_quantized() && plain.rank() > 0) {
    plain.dtype = x.dtype;
    plain.shape = with_columns(plain.shape, depth());
    if (values.dtype == DType::kUInt8) plain.name = "the unpacked weight";
  }
  const bool has_rows = offsets && bias && bias->rank() == 2 && bias->shape[0] == values.shape[0];
  const Tensor row = has_rows ? plane_of(*bias, 0) : Tensor{};
  const Shape shape = layer_shape(x, plain, has_rows ? &row : bias);
  check(x.dtype);
  return shape;
}

Support StoredWeight::support(DType dtype) const {
  if (!is_half(dtype)) return {kNoBackend, "the kernel needs float16 or bfloat16"};
  if (std::max(depth(), columns()) >= 1 << kAllShareOne ||
      uint64_t(values.stride_from_end(1)) > INT32_MAX ||
      (scale && row_count(scale->shape) * scale->shape.from_end(0) > INT32_MAX / 2)) {
    return kExtentRefusal;
  }
  const int64_t row_bytes = values.shape.from_end(0) * size_of(values.dtype);
  if (row_bytes == 0 || row_bytes % kVectorBytes != 0 || !has_vector_rows(values)) {
    return {kNoBackend, "the kernel needs weights with rows of 16-byte vectors"};
  }
  if ((scale && !is_contiguous_and_aligned(*scale)) ||
      (zero_point && !is_contiguous_and_aligned(*zero_point))) {
    return {kNoBackend, "the kernel needs scales and zero points contiguous and 4-byte aligned"};
  }
  return {kPortable};
}

Weight StoredWeight::describe() const {
  const int bytes = size_of(values.dtype);
  Weight weight{.values = values.data,
                .columns = static_cast<int>(columns()),
                .row_bytes = static_cast<uint32_t>(values.stride_from_end(1) * bytes),
                .expert_bytes = values.stride_from_end(2) * bytes};
  if (!scale) return weight;
  const int64_t groups = scale->shape.from_end(1), across = scale->shape.from_end(0);
  const int group_shift = __builtin_ctz(group_size);
  weight.scales = scale->data;
  weight.zero_points = zero_point ? reinterpret_cast<uint8_t*>(zero_point->data) : nullptr;
  weight.scale_bytes = size_of(scale->dtype);
  weight.scale_stride = across;
  weight.depth_shift = groups == 1 ? kAllShareOne : group_shift;
  weight.column_shift = across == columns() ? 0 : across == 1 ? kAllShareOne : group_shift;
  weight.expert_scales = groups * across;
  return weight;
}

Gemv::Layer StoredWeight::as_layer(Sequence& sequence, const Tensor* bias, int first_column) const {
  Gemv::Layer layer{describe(), nullptr, 0, first_column};
  layer.scales = in_whole_words(sequence, scale);
  layer.zero_points = reinterpret_cast<const uint8_t*>(in_whole_words(sequence, zero_point));
  if (!bias || bias->shape.is_empty()) return layer;
  const Tensor rows = with_adjacent_columns(sequence, *bias);
  layer.bias = rows.data;
  layer.expert_biases = rows.stride_from_end(1);
  return layer;
}

void StoredWeight::dequantize(Sequence& sequence, const Tensor& out) const {
  if (!has_vector_rows(out) || !view_rows(out)) {
    const Tensor aligned = sequence.temporary(out.shape, out.dtype);
    dequantize(sequence, aligned);
    return sequence.copy(out, aligned);
  }
  const Dequantization problem{out.dtype,
                               values.dtype,
                               describe(),
                               static_cast<int>(depth()),
                               values.shape.from_end(2),
                               out.data,
                               output_rows(out).row_stride};
  if constexpr (kWithCuda) {
    sequence.launch([&](const Queue& queue) { launch_dequantization(queue, problem); });
  }
  sequence.report("dequantize");
}

Tensor StoredWeight::plain(Sequence& sequence, DType dtype) const {
  if (!is_quantized()) return values;
  const Tensor out = sequence.temporary(shape(), dtype);
  if (!out.shape.is_empty()) dequantize(sequence, out);
  return out;
}

Gemv gemv_of(Sequence& sequence, const StoredWeight& weight, const Tensor& x,
             const Tensor* residual, const Tensor& out) {
  const Matrix rows = sequence.input_rows(with_vector_rows(sequence, x));
  const Matrix added =
      residual ? sequence.input_rows(with_adjacent_columns(sequence, *residual)) : Matrix{};
  return {.dtype = out.dtype,
          .weight_dtype = weight.values.dtype,
          .m = static_cast<int>(row_count(out.shape)),
          .n = static_cast<int>(out.shape.from_end(0)),
          .k = static_cast<int>(x.shape.from_end(0)),
          .x = rows.data,
          .residual = added.data,
          .out = out.data,
          .x_stride = rows.row_stride,
          .residual_stride = added.row_stride,
          .out_stride = output_rows(out).row_stride,
          .has_short_groups = weight.group_size < 128};
}

void run_gemv([[maybe_unused]] Sequence& sequence, [[maybe_unused]] const Gemv& problem) {
  if constexpr (kWithCuda) {
    void* scratch = sequence.reserve(gemv_scratch_bytes(sequence.device(), problem));
    sequence.launch(
        [&](const Queue& queue) { sequence.report(launch_gemv(queue, problem, scratch)); });
  }
}

}  // namespace tk
