// Attention on Hopper. Each pass is asked for its scratch size first, and returns its kernel's
// name.
//
// The operands are float16 or bfloat16, no size is 0, the scale is positive, and head sizes are
// multiples of 8 up to kMaxHeadSize. The addresses and strides of all tensors but the mask are
// multiples of 16 bytes, and no two of a head's rows coincide.
#pragma once

#include "kernels/attention/problem.h"
#include "kernels/common/device.h"

namespace tk::attention {

constexpr int kMaxHeadSize = 256;
// Of batches x heads x ceil(length / 64), for the queries and for the keys.
constexpr int64_t kMaxStrips = 1 << 30;

size_t forward_scratch_bytes(const Device& device, const Problem& problem);
const char* launch_forward(const Queue& queue, const Problem& problem, void* scratch);

size_t backward_scratch_bytes(const Problem& problem, const Gradients& gradients);
const char* launch_backward(const Queue& queue, const Problem& problem, const Gradients& gradients,
                            void* scratch);

}  // namespace tk::attention
