// One node of a session, running a row of the op table.
#pragma once

#include <torch_kernels/c_api.h>

#include <array>
#include <string>

#include "bindings/ort/runtime.h"

namespace tk::ort {

// It does not change after construction, so any number of runs may use it at once.
class Kernel {
 public:
  // Throws if the node's attributes, or its numbers of inputs and outputs, do not fit the op.
  Kernel(const Runtime& ort, const TkOp& op, DLDeviceType device, const KernelInfo* node);

  // "torch_kernels node 'name'", for errors.
  static std::string subject_of(const Runtime& ort, const KernelInfo* node);

  Status* compute(KernelContext* context) const noexcept;

 private:
  void run(KernelContext* context) const;

  const Runtime& ort_;
  const TkOp& op_;
  DLDeviceType device_;
  std::string subject_;
  std::array<TkValue, TK_MAX_ARGUMENTS> attributes_{};
};

}  // namespace tk::ort
