// The checked form of a DLTensor, and the shape arithmetic that ops share.
#pragma once

#include <torch_kernels/c_api.h>

#include <initializer_list>
#include <ostream>

#include "kernels/common/dtype.h"

namespace tk {

struct Shape {
  int rank = 0;
  int64_t sizes[TK_MAX_RANK];

  int64_t operator[](int dim) const { return sizes[dim]; }
  // Counts from the last dimension, which is 0; a missing dimension has size 1.
  int64_t from_end(int back) const { return back < rank ? sizes[rank - 1 - back] : 1; }
  void append(int64_t size) { sizes[rank++] = size; }
  int64_t count() const;
  bool is_empty() const;
  bool broadcasts_to(const Shape& target) const;
  bool operator==(const Shape& other) const;
};

struct Tensor {
  const char* name;
  char* data;
  DType dtype;
  DLDevice device;
  Shape shape;
  int64_t strides[TK_MAX_RANK];

  int rank() const { return shape.rank; }
  // From its first element to its last, both included. It is not empty.
  int64_t span() const;
  // Whether the ranges of addresses that they span meet.
  bool overlaps(const Tensor& other) const;
  // Counts as Shape::from_end does; a dimension that is missing or has size 1 has stride 0.
  int64_t stride_from_end(int back) const {
    return shape.from_end(back) == 1 ? 0 : strides[rank() - 1 - back];
  }
  // The view that is broadcast to `target`.
  Tensor expanded(const Shape& target) const;
  Tensor narrowed(int dim, int64_t first, int64_t count) const;
  Tensor permuted(std::initializer_list<int> dims) const;
};

// Which dtypes a tensor may have. A mask is real or boolean, and classes are indices or uint8.
enum class Holds { kReals, kIndices, kClasses, kMask, kFloat8, kBytes, kAnything };

Tensor view_tensor(const DLTensor& tensor, const char* name, Holds holds = Holds::kReals);

// `name` is the argument that an error should blame.
DType from_dlpack(DLDataType dtype, const char* name, Holds holds = Holds::kReals);

Shape shape_of(const TkOutput& output);

TkOutput contiguous_output(const Shape& shape, DType dtype);

// An output that the caller did not ask for: it has shape [0].
TkOutput absent_output(DType dtype);

// A dense output whose dimensions lie in memory in the order of the inputs', as in PyTorch.
TkOutput elementwise_output(std::initializer_list<const Tensor*> inputs);

// Whether PyTorch would take these strides of (batch, channels, height, width) for channels-last.
bool is_channels_last(const Tensor& tensor);

// The shape has at least two dimensions, of which the second is innermost.
TkOutput channels_last_output(const Shape& shape, DType dtype);

// `form` names the dimensions.
void require_rank(const Tensor& tensor, int rank, const char* form);
void require_same_device(const Tensor& tensor, const Tensor& model);
void require_same_dtype(const Tensor& tensor, const Tensor& model);
void require_distinct_elements(const Tensor& tensor);
void require_broadcast(const Tensor& tensor, const Shape& output);

std::ostream& operator<<(std::ostream& text, DType dtype);
std::ostream& operator<<(std::ostream& text, const Shape& shape);

}  // namespace tk
