// ONNX Runtime's tensors and attributes as the core's arguments.
#pragma once

#include <torch_kernels/c_api.h>

#include "bindings/ort/runtime.h"

namespace tk::ort {

// A descriptor of a contiguous tensor. It points into itself, so it cannot move.
class TensorView {
 public:
  TensorView() = default;
  TensorView(const TensorView&) = delete;
  TensorView& operator=(const TensorView&) = delete;

  // `name` is the argument that an error should blame.
  const DLTensor* describe(const Runtime& ort, const Value* value, DLDeviceType device,
                           const char* name);

 private:
  DLTensor descriptor_;
  int64_t shape_[TK_MAX_RANK];
};

constexpr bool is_input(const TkParameter& parameter) {
  return parameter.kind == TK_TENSOR || parameter.kind == TK_OPTIONAL_TENSOR;
}

// The node's attribute of the parameter's name, or the parameter's default.
TkValue read_attribute(const Runtime& ort, const KernelInfo* node, const TkParameter& parameter);

}  // namespace tk::ort
