// What the core offers to the bindings that are shipped with it, and to no one else.
#pragma once

#include <torch_kernels/c_api.h>

#include "kernels/common/host.h"

extern "C" {

// Whether the newest visible GPU has a backend for the op. It does not start CUDA.
TK_API bool tk_private_serves_a_gpu(const TkOp* op);

// tk_run, but a loss's target that is out of range trips an assertion, as in PyTorch's own kernels.
// That ends the CUDA context, which no server can afford.
TK_API TkStatus tk_private_run_asserting(const TkOp* op, const TkValue* arguments,
                                         const DLTensor* outputs, const TkContext* context);

// The position of the parameter whose new value an output is, or -1. Such outputs come first.
TK_API int tk_private_written_by(const TkOp* op, int output);

TK_API bool tk_private_has_host_kernel(const TkOp* op);

// tk_run for contiguous tensors in host memory. It returns when the outputs are written.
TK_API TkStatus tk_private_run_on_host(const TkOp* op, const TkValue* arguments,
                                       const DLTensor* outputs, const tk::HostThreads* threads);
}

namespace tk {

// A binding serves every parameter, also those that were appended.
inline const TkOp& whole_op_at(int index) {
  return *tk_op_with_parameters(tk_op_at(index), TK_ALL_PARAMETERS);
}

}  // namespace tk
