#pragma once

#include "kernels/common/device.h"
#include "kernels/common/dtype.h"

namespace tk {

// Writes a number of a floating dtype to device memory, `count` times. Unlike a memset, its launch
// overlaps those of its neighbours.
void store_scalar(const Queue& queue, void* address, DType dtype, float value, int64_t count = 1);

void copy_bytes(const Queue& queue, void* target, const void* source, size_t bytes);

void clear_bytes(const Queue& queue, void* target, size_t bytes);

}  // namespace tk
