// Predicts how long a configuration takes. It is a pure function of the problem and the device.
#pragma once

#include "kernels/common/device.h"
#include "kernels/gemm/plan/schedule.h"

namespace tk::gemm {

// All that the choice of a configuration depends on.
struct Workload {
  Extents extents;
  // Of the rows that TMA reads, in bytes, up to a cache line.
  int a_alignment = kCacheLineBytes, b_alignment = kCacheLineBytes;
  // The epilogue's passes over a tile beyond one aligned, half-precision store.
  int extra_passes = 0;
  bool may_use_scratch = true;
  bool a_k_major = true;
  // Only the tiles that match it are considered.
  TkBlockSize block = {};
  Fusion fusion = Fusion::kNone;
  FormBit form = kPlain;
  bool sums_rows = false, has_condition = false;
  // With a shared input, each part starts a tile of its own, so `extents.n` depends on the tile.
  int64_t part_columns[kMaxParts] = {};
  // Each of these starts a tile of its own along M.
  int row_groups = 0;
  // How often a convolution reads each element of `a`.
  int taps = 1;
  bool may_trim = false, may_transpose = false;

  Workload transposed() const;
  // How many clusters may work at once.
  int workers(const Config& config, const Device& device) const;
};

struct Costs;

double predict_microseconds(const Workload& workload, const Config& config, const Device& device,
                            const Costs& costs);

}  // namespace tk::gemm
