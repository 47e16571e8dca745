// Between PyTorch's values and the core's.
#pragma once

#include <torch_kernels/c_api.h>

#include <memory>

#include "bindings/torch/stable_abi.h"

namespace tk::torch_binding {

struct TensorDeleter {
  void operator()(torch_abi::TensorHandle tensor) const;
};
using OwnedTensor = std::unique_ptr<AtenTensorOpaque, TensorDeleter>;

// Allocates on a CUDA device, and describes the tensor in `descriptor`, which points into `output`.
// Returns null when the memory is not there.
OwnedTensor allocate(TkOutput& output, DLDevice device, DLTensor& descriptor);

// The arguments of a boxed call, as the core takes them. It owns the stack's values.
class BoxedArguments {
 public:
  BoxedArguments(const TkOp& op, torch_abi::Value* stack);
  BoxedArguments(const BoxedArguments&) = delete;
  BoxedArguments& operator=(const BoxedArguments&) = delete;

  const TkValue* values() const { return values_; }
  DLDevice device() const { return descriptors_[0].device; }

  // A tensor argument as an output. Call it first: it may move a copy-on-write tensor's data.
  const DLTensor& writable(int index);

  // Leaves the stack's values to a call that consumes them.
  void release();

 private:
  OwnedTensor tensors_[TK_MAX_ARGUMENTS];
  std::unique_ptr<torch_abi::Value> optionals_[TK_MAX_ARGUMENTS];
  DLTensor descriptors_[TK_MAX_ARGUMENTS];
  TkValue values_[TK_MAX_ARGUMENTS];
};

}  // namespace tk::torch_binding
