// What the core offers to the bindings that are shipped with it, and to no one else.
#pragma once

#include <torch_kernels/c_api.h>

#include "kernels/common/host.h"

extern "C" {

// Whether this build's kernels can run on any visible GPU. It does not start CUDA.
TK_API bool tk_private_serves_a_gpu();

// Whether the newest visible GPU is a Hopper GPU, and TORCH_KERNELS_ARCH lets it act as one.
TK_API bool tk_private_serves_hopper();

// Whether no other GPU has a route for the op, whatever its arguments.
TK_API bool tk_private_needs_hopper(const char* name);

// tk_run, but a loss's target that is out of range trips an assertion, as in PyTorch's own kernels.
// That ends the CUDA context, which no server can afford.
TK_API TkStatus tk_private_run_asserting(const TkOp* op, const TkValue* arguments,
                                         const DLTensor* outputs, const TkContext* context);

TK_API bool tk_private_has_host_kernel(const TkOp* op);

// tk_run for contiguous tensors in host memory. It returns when the outputs are written.
TK_API TkStatus tk_private_run_on_host(const TkOp* op, const TkValue* arguments,
                                       const DLTensor* outputs, const tk::HostThreads* threads);
}
