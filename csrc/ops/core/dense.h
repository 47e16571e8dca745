// For kernels that need their tensors without gaps, and with the dimensions in one given order.
#pragma once

#include "ops/core/sequence.h"

namespace tk {

// Its functions take tensors of the model's shape. An empty tensor has every layout.
class DenseLayout {
 public:
  explicit DenseLayout(const TkOutput& model) : model_(model) {}

  bool is_that_of(const Tensor& tensor) const;

  // `tensor`, or a copy of it in this layout.
  Tensor input(Sequence& sequence, const Tensor& tensor) const;

  // Calls write(char*) to fill `tensor`, through scratch memory if it has another layout.
  template <class Write>
  void output(Sequence& sequence, const Tensor& tensor, Write&& write) const {
    if (is_that_of(tensor)) return write(tensor.data);
    const Tensor staged = temporary_like(sequence, tensor);
    write(staged.data);
    sequence.copy(tensor, staged);
  }

  Tensor temporary_like(Sequence& sequence, const Tensor& tensor) const;

 private:
  TkOutput model_;
};

}  // namespace tk
