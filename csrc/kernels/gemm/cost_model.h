// Predicts how long a configuration takes. It is a pure function of the problem and the device.
#pragma once

#include "kernels/common/device.h"
#include "kernels/gemm/schedule.h"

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
};

// What the hardware's parts cost on an H100, in SM cycles and bytes per cycle.
// `python -m benchmarks.calibrate` fits them; every member must be a positive double.
struct Costs {
  double sm_bandwidth = 55;
  double l2_bandwidth = 7500;
  double dram_bandwidth = 1850;
  double load_latency = 1500;
  double row_at_16_bytes = 5.4;
  double row_at_32_bytes = 3.5;
  double row_out_of_bounds = 4;
  double block_overhead = 10;
  double launch = 3500;
  double cluster_launch = 300;
  double store_bandwidth = 20;
  double partial_latency = 2000;
  double partial_bandwidth = 50;
  double copy_launch = 2500;
  double copy_bandwidth = 1700;
  double overlap = 5;
  double skinny_launch = 3200;
  double skinny_split = 40;
  double skinny_row = 25;
  double skinny_crowding = 1200;
  double skinny_overlap = 4;
};

double predict_microseconds(const Workload& workload, const Config& config, const Device& device,
                            const Costs& costs = {});

}  // namespace tk::gemm
