#include "ops/core/dense.h"

namespace tk {

bool DenseLayout::is_that_of(const Tensor& tensor) const {
  if (tensor.shape.is_empty()) return true;
  for (int dim = 0; dim < tensor.rank(); ++dim) {
    if (tensor.shape[dim] > 1 && tensor.strides[dim] != model_.strides[dim]) return false;
  }
  return true;
}

Tensor DenseLayout::input(Sequence& sequence, const Tensor& tensor) const {
  if (is_that_of(tensor)) return tensor;
  const Tensor copy = temporary_like(sequence, tensor);
  sequence.copy(copy, tensor);
  return copy;
}

Tensor DenseLayout::temporary_like(Sequence& sequence, const Tensor& tensor) const {
  Tensor temporary = tensor;
  size_t bytes = size_of(tensor.dtype);
  for (int dim = 0; dim < tensor.rank(); ++dim) {
    temporary.strides[dim] = model_.strides[dim];
    bytes *= tensor.shape[dim];
  }
  temporary.data = sequence.reserve(bytes);
  return temporary;
}

}  // namespace tk
