// Describes tensors to TMA.
#pragma once

#include "kernels/common/driver.cuh"
#include "kernels/common/dtype.h"

namespace tk {

// A dimension around the contiguous one. With a stride of 0 it has only the coordinate 0.
struct MapDimension {
  int64_t size, stride;  // in elements
};

// Four dimensions, moved in boxes of `box_planes` by `box_rows` by 128 bytes with the 128-byte
// swizzle. The address and the strides must be multiples of 16 bytes.
void encode_tensor_map(CUtensorMap& map, void* data, DType dtype, int64_t columns,
                       const MapDimension (&outer)[3], int box_rows, int box_planes = 1);

}  // namespace tk
