// The kernels between the products of a chunked cross entropy.
#pragma once

#include <torch_kernels/c_api.h>

#include "kernels/common/device.h"
#include "kernels/gemm/problem.h"
#include "kernels/loss/chunks.h"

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

constexpr int kEmptySlot = -1;

// On the device. Those of one chunk start at its own entries.
struct Slots {
  int* sources;  // per slot, the row that it holds. A counted row's own slot always holds it.
  int* used;     // per chunk, how many of its slots are computed
};

struct SlotAssignment {
  Chunks chunks;
  bool skips;  // otherwise every slot is used
  PerRow target;
  int64_t ignore_index;
  Slots slots;
  int* moving;      // room for every row
  RowLoss* losses;  // those of ignored rows are written
};

void launch_slot_assignment(const Queue& queue, const SlotAssignment& assignment);

// Copies the rows of a chunk's used slots to `out`, whose rows are aligned. Empty ones get zeros.
struct Gather {
  Slots slots;
  Matrix x, out;
  int64_t columns;
};

void launch_gather(const Queue& queue, const Gather& gather, int64_t rows);

// Moves the float32 gradient of each slot to its row, in place. Ignored rows get zeros.
void launch_return(const Queue& queue, const int* sources, const Matrix& gradient, int64_t rows,
                   int64_t columns);

// Finds the loss of each row of a chunk, and may replace its logits with their gradient.
struct LogitsChunk {
  void* logits;  // rows are padded to 16 bytes, and start on them
  DType dtype;
  int64_t row_stride;
  Slots slots;
  int64_t rows;
  int classes;
  PerRow target;
  bool asserts;  // that each target is in range; otherwise a bad one's row is NaN
  float label_smoothing;
  // The softmax takes the logits times the scale, within a cap unless that is 0. The gradient that
  // is written lacks the scale.
  float logit_scale, softcap;
  float z_loss;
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
