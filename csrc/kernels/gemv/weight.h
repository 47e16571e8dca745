// A layer's weight as it is stored: in a half type, or in 4 or 8 bits with scales.
#pragma once

#include "kernels/common/device.h"
#include "kernels/common/dtype.h"

namespace tk {

// A row for each column of the output, 16-byte aligned. uint8 holds two 4-bit values, the first in
// its low bits.
struct Weight {
  const char* values;
  const char* scales;          // of the half type, or with 8 bits of float32
  const uint8_t* zero_points;  // laid out as the scales are; if null, all are 8
  int columns;                 // none for a layer that is absent
  uint32_t row_bytes;
  // For `launch_gemv` both arrays are whole words. The scale of (column, k) is at
  // first_scale + (k >> depth_shift) * scale_stride + (column >> column_shift).
  uint32_t first_scale, scale_stride;
  int depth_shift, column_shift, scale_bytes;
  // From one expert's to the next one's.
  uint32_t expert_scales;
  int64_t expert_bytes;
};

struct Dequantization {
  DType dtype, weight_dtype;
  Weight weight;
  int k;
  int64_t experts;
  void* out;  // (experts * columns, k), with 16-byte aligned rows
  int64_t out_stride;
};

void launch_dequantization(const Queue& queue, const Dequantization& problem);

}  // namespace tk
