#include "ops/core/tensor.h"

#include <algorithm>
#include <numeric>

#include "kernels/common/error.h"

namespace tk {
namespace {

struct DTypeInfo {
  DType dtype;
  DLDataType dlpack;
  const char* name;
};

// In the order of the enum.
constexpr DTypeInfo kDTypes[] = {
    {DType::kFloat16, {kDLFloat, 16, 1}, "float16"},
    {DType::kBFloat16, {kDLBfloat, 16, 1}, "bfloat16"},
    {DType::kFloat32, {kDLFloat, 32, 1}, "float32"},
    {DType::kFloat64, {kDLFloat, 64, 1}, "float64"},
    {DType::kInt32, {kDLInt, 32, 1}, "int32"},
    {DType::kInt64, {kDLInt, 64, 1}, "int64"},
    {DType::kBool, {kDLBool, 8, 1}, "bool"},
    {DType::kFloat8, {kDLFloat8_e4m3fn, 8, 1}, "float8_e4m3fn"},
    {DType::kUInt8, {kDLUInt, 8, 1}, "uint8"},
    {DType::kInt8, {kDLInt, 8, 1}, "int8"},
};

const DTypeInfo& info(DType dtype) { return kDTypes[static_cast<int>(dtype)]; }

bool may_hold(Holds holds, DType dtype) {
  if (holds == Holds::kIndices) return dtype == DType::kInt32 || dtype == DType::kInt64;
  if (holds == Holds::kClasses) return dtype == DType::kUInt8 || may_hold(Holds::kIndices, dtype);
  if (holds == Holds::kBytes) return dtype == DType::kInt8 || dtype == DType::kUInt8;
  if (holds == Holds::kAnything) return true;
  if (holds == Holds::kFloat8) return dtype == DType::kFloat8;
  return is_floating(dtype) || (holds == Holds::kMask && dtype == DType::kBool);
}

std::string describe(DLDataType dtype) {
  const int bits = dtype.bits;
  if (dtype.lanes != 1) return concat("a vector of ", dtype.lanes, " lanes");
  switch (dtype.code) {
    case kDLInt:
      return concat("int", bits);
    case kDLUInt:
      return concat("uint", bits);
    case kDLFloat:
      return concat("float", bits);
    case kDLBfloat:
      return concat("bfloat", bits);
    case kDLBool:
      return "bool";
    case kDLFloat8_e4m3fn:
      return "float8_e4m3fn";
    case kDLComplex:
      return concat("complex", bits);
    default:
      return concat("an unsupported ", bits, "-bit type");
  }
}

std::string device_name(DLDevice device) {
  if (device.device_type == kDLCPU) return "cpu";
  if (device.device_type == kDLCUDA) return concat("cuda:", device.device_id);
  return "a device that is neither the CPU nor a CUDA GPU";
}

// Keeps every element count, and its size in bytes, inside int64_t.
constexpr int64_t kMaxElements = int64_t{1} << 59;

void require_countable(const Shape& shape, const char* name) {
  int64_t count = 1;
  for (int dim = 0; dim < shape.rank; ++dim) {
    if (shape[dim] < 0) reject(name, " has shape ", shape, ", but sizes cannot be negative");
    if (__builtin_mul_overflow(count, std::max<int64_t>(shape[dim], 1), &count) ||
        count > kMaxElements) {
      reject(name, " has shape ", shape, ", but can have at most 2^59 elements");
    }
  }
}

// `order` lists the dimensions, innermost first.
TkOutput dense_output(const Shape& shape, DType dtype, const int* order) {
  require_countable(shape, "the output");
  TkOutput output;
  output.dtype = info(dtype).dlpack;
  output.ndim = shape.rank;
  int64_t stride = 1;
  for (int i = 0; i < shape.rank; ++i) {
    output.shape[order[i]] = shape[order[i]];
    output.strides[order[i]] = stride;
    stride *= std::max<int64_t>(shape[order[i]], 1);
  }
  return output;
}

// Positive if `first` belongs outside `second`, negative if inside, 0 if no input tells.
int compare_dimensions(std::initializer_list<const Tensor*> inputs, int first, int second) {
  for (const Tensor* input : inputs) {
    const int64_t first_stride = input->strides[first], second_stride = input->strides[second];
    if (first_stride == 0 || second_stride == 0) continue;
    if (first_stride != second_stride) return first_stride > second_stride ? 1 : -1;
    if (input->shape[first] > input->shape[second]) return 1;
  }
  return 0;
}

}  // namespace

int64_t Shape::count() const {
  return std::accumulate(sizes, sizes + rank, int64_t{1}, std::multiplies());
}

bool Shape::is_empty() const { return std::find(sizes, sizes + rank, 0) != sizes + rank; }

bool Shape::broadcasts_to(const Shape& target) const {
  if (rank > target.rank) return false;
  for (int back = 0; back < rank; ++back) {
    if (from_end(back) != 1 && from_end(back) != target.from_end(back)) return false;
  }
  return true;
}

bool Shape::operator==(const Shape& other) const {
  return std::equal(sizes, sizes + rank, other.sizes, other.sizes + other.rank);
}

int64_t Tensor::span() const {
  int64_t elements = 1;
  for (int dim = 0; dim < rank(); ++dim) elements += strides[dim] * (shape[dim] - 1);
  return elements;
}

bool Tensor::overlaps(const Tensor& other) const {
  const auto last = [](const Tensor& tensor) {
    return tensor.data + (tensor.span() - 1) * size_of(tensor.dtype);
  };
  return !shape.is_empty() && !other.shape.is_empty() && data <= last(other) &&
         other.data <= last(*this);
}

DType from_dlpack(DLDataType dtype, const char* name, Holds holds) {
  for (const DTypeInfo& known : kDTypes) {
    if (known.dlpack.code == dtype.code && known.dlpack.bits == dtype.bits && dtype.lanes == 1 &&
        may_hold(holds, known.dtype)) {
      return known.dtype;
    }
  }
  constexpr const char* kNeeds[] = {"float16, bfloat16, float32 or float64",
                                    "int32 or int64",
                                    "int32, int64 or uint8",
                                    "bool, float16, bfloat16, float32 or float64",
                                    "float8_e4m3fn",
                                    "int8 or uint8",
                                    "one that the ops know"};
  reject(name, " has dtype ", describe(dtype), ", but needs ", kNeeds[static_cast<int>(holds)]);
}

Tensor view_tensor(const DLTensor& source, const char* name, Holds holds) {
  if (source.ndim < 0 || source.ndim > TK_MAX_RANK) {
    reject(name, " has ", source.ndim, " dimensions, but can have at most ", TK_MAX_RANK);
  }
  if (source.ndim > 0 && source.shape == nullptr) reject(name, " has a null shape");
  Tensor tensor;
  tensor.name = name;
  tensor.data = source.data ? static_cast<char*>(source.data) + source.byte_offset : nullptr;
  tensor.dtype = from_dlpack(source.dtype, name, holds);
  tensor.device = source.device;
  for (int dim = 0; dim < source.ndim; ++dim) tensor.shape.append(source.shape[dim]);
  require_countable(tensor.shape, name);
  int64_t row_major = 1;
  for (int dim = source.ndim - 1; dim >= 0; --dim) {
    tensor.strides[dim] = source.strides ? source.strides[dim] : row_major;
    row_major *= source.shape[dim];
    if (tensor.strides[dim] < 0 && source.shape[dim] > 1) {
      reject(name, " has stride ", tensor.strides[dim], " in dimension ", dim,
             ", but strides cannot be negative");
    }
  }
  return tensor;
}

Shape shape_of(const TkOutput& output) {
  Shape shape;
  for (int dim = 0; dim < output.ndim; ++dim) shape.append(output.shape[dim]);
  return shape;
}

TkOutput contiguous_output(const Shape& shape, DType dtype) {
  int order[TK_MAX_RANK];
  std::iota(std::make_reverse_iterator(order + shape.rank), std::make_reverse_iterator(order), 0);
  return dense_output(shape, dtype, order);
}

TkOutput absent_output(DType dtype) { return contiguous_output({1, {0}}, dtype); }

TkOutput elementwise_output(std::initializer_list<const Tensor*> inputs) {
  const Tensor& first = **inputs.begin();
  int order[TK_MAX_RANK];
  std::iota(std::make_reverse_iterator(order + first.rank()), std::make_reverse_iterator(order), 0);
  // Broadcast dimensions compare equal to all others, so this is no strict order and the result
  // depends on the algorithm: an insertion sort that steps over ties gives PyTorch's.
  for (int next = 1; next < first.rank(); ++next) {
    int position = next;
    for (int inner = next - 1; inner >= 0; --inner) {
      const int comparison = compare_dimensions(inputs, order[inner], order[position]);
      if (comparison < 0) break;
      if (comparison == 0) continue;
      std::swap(order[inner], order[position]);
      position = inner;
    }
  }
  return dense_output(first.shape, first.dtype, order);
}

bool is_channels_last(const Tensor& tensor) {
  if (tensor.rank() != 4 || tensor.shape.is_empty() || tensor.strides[1] == 0) return false;
  int64_t span = 0;
  for (const int dim : {1, 3, 2}) {
    if (tensor.strides[dim] < span) return false;
    span = tensor.strides[dim] * tensor.shape[dim];
  }
  // Images of one value could be either, and count as contiguous.
  return tensor.strides[0] >= span && span != tensor.strides[1];
}

TkOutput channels_last_output(const Shape& shape, DType dtype) {
  int order[TK_MAX_RANK] = {1};
  for (int i = 1; i < shape.rank - 1; ++i) order[i] = shape.rank - i;
  return dense_output(shape, dtype, order);
}

Tensor Tensor::expanded(const Shape& target) const {
  Tensor view = *this;
  view.shape = target;
  for (int back = 0; back < target.rank; ++back)
    view.strides[target.rank - 1 - back] = stride_from_end(back);
  return view;
}

Tensor Tensor::narrowed(int dim, int64_t first, int64_t count) const {
  Tensor view = *this;
  view.shape.sizes[dim] = count;
  if (!view.shape.is_empty()) view.data += first * strides[dim] * size_of(dtype);
  return view;
}

Tensor Tensor::permuted(std::initializer_list<int> dims) const {
  Tensor view = *this;
  view.shape.rank = 0;
  for (const int dim : dims) {
    view.strides[view.rank()] = strides[dim];
    view.shape.append(shape[dim]);
  }
  return view;
}

void require_rank(const Tensor& tensor, int rank, const char* form) {
  if (tensor.rank() != rank) {
    reject(tensor.name, " has shape ", tensor.shape, ", but needs the shape ", form);
  }
}

void require_same_device(const Tensor& tensor, const Tensor& model) {
  if (tensor.device.device_type != model.device.device_type ||
      tensor.device.device_id != model.device.device_id) {
    reject(tensor.name, " is on ", device_name(tensor.device), ", but needs to be on ",
           device_name(model.device), ", the device of ", model.name);
  }
}

void require_same_dtype(const Tensor& tensor, const Tensor& model) {
  if (tensor.dtype != model.dtype) {
    reject(tensor.name, " has dtype ", tensor.dtype, ", but needs ", model.dtype, ", the dtype of ",
           model.name);
  }
}

// Each dimension must step past all those with smaller strides.
void require_distinct_elements(const Tensor& tensor) {
  if (tensor.shape.is_empty()) return;
  for (int dim = 0; dim < tensor.rank(); ++dim) {
    int64_t inner_span = 0;
    for (int other = 0; other < tensor.rank(); ++other) {
      if (other != dim && tensor.strides[other] <= tensor.strides[dim]) {
        inner_span += tensor.strides[other] * (tensor.shape[other] - 1);
      }
    }
    if (tensor.shape[dim] > 1 && tensor.strides[dim] <= inner_span) {
      reject(tensor.name, " has stride ", tensor.strides[dim], " in dimension ", dim,
             ", but needs more than ", inner_span, " for its elements not to overlap");
    }
  }
}

void require_broadcast(const Tensor& tensor, const Shape& output) {
  if (!tensor.shape.broadcasts_to(output)) {
    reject(tensor.name, " has shape ", tensor.shape,
           ", but needs one that broadcasts to the output's shape ", output);
  }
}

std::ostream& operator<<(std::ostream& text, DType dtype) { return text << info(dtype).name; }

std::ostream& operator<<(std::ostream& text, const Shape& shape) {
  text << '[';
  for (int dim = 0; dim < shape.rank; ++dim) text << (dim > 0 ? ", " : "") << shape[dim];
  return text << ']';
}

}  // namespace tk
