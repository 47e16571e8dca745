#pragma once

#include "kernels/common/device.h"
#include "kernels/common/dtype.h"

namespace tk {

// Writes one number of a floating dtype to device memory.
void store_scalar(const Queue& queue, void* address, DType dtype, float value);

void copy_bytes(const Queue& queue, void* target, const void* source, size_t bytes);

void clear_bytes(const Queue& queue, void* target, size_t bytes);

}  // namespace tk
