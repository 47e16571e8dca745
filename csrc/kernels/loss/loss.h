// The kernels between the products of a chunked cross entropy.
#pragma once

#include <torch_kernels/c_api.h>

#include "kernels/common/device.h"
#include "kernels/common/dtype.h"

namespace tk {

enum class Reduction { kNone, kMean, kSum };

// One value per row of the whole batch, with any strides.
struct PerRow {
  void* data;  // null if absent
  DType dtype;
  int rank;
  int64_t sizes[TK_MAX_RANK], strides[TK_MAX_RANK];  // innermost first
};

struct RowLoss {
  float loss;
  int is_counted;
};

// Finds the loss of each row of a chunk, and may replace its logits with their gradient.
struct LogitsChunk {
  void* logits;  // rows are padded to 16 bytes, and start on them
  DType dtype;
  int64_t row_stride;
  int64_t first_row, rows;  // within the batch
  int classes;
  PerRow target;
  int64_t ignore_index;
  bool asserts;  // that each target is in range; otherwise a bad one's row is NaN
  float label_smoothing;
  bool writes_gradient;
  float gradient_scale;
  PerRow grad_losses;  // a further scale
  RowLoss* losses;     // of the whole batch
};

void launch_cross_entropy(const Queue& queue, const LogitsChunk& chunk);

// Adds in a fixed order. `out` is a scalar unless the reduction is kNone.
void launch_loss_reduction(const Queue& queue, const RowLoss* losses, int64_t rows,
                           Reduction reduction, const PerRow& out);

// out = values * scale over `count` adjacent elements. `scale` is on the device, or null for 1.
void launch_scale_and_round(const Queue& queue, const float* values, const float* scale, void* out,
                            DType dtype, int64_t count);

}  // namespace tk
