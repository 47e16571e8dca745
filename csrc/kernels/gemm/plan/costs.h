#pragma once

namespace tk::gemm {

// What the hardware's parts cost on an H100, in SM cycles and bytes per cycle.
// `python -m benchmarks.calibrate` fits them; every member must be a positive double.
struct Costs {
  double sm_bandwidth = 62.9;  // into one SM
  double l2_bandwidth = 8500;
  double dram_bandwidth = 1740;
  double load_latency = 396;
  double load_overlap = 4.08;  // see `overlapped`; 1 is no overlap at all
  double stage_overlap = 18.3;
  double row_at_16_bytes = 3.69;  // TMA, per row of that alignment
  double row_at_32_bytes = 2.31;
  double row_out_of_bounds = 3.99;
  double l2_interference = 0.196;  // the share of L2's time that is never hidden
  double launch = 2930;
  double cluster_launch = 429;
  double store_crowding = 1.4;  // the slowdown when all SMs store at once
  double remainder = 774;       // per remainder that a helper takes
  double partial_latency = 1220;
  double partial_bandwidth = 29.5;
  double copy_launch = 2080;
  double copy_bandwidth = 1510;
  double overlap = 1.8;  // of DRAM with the main loop
  double skinny_launch = 2840;
  double skinny_split = 178;     // per block of the cluster
  double skinny_load = 0.876;    // per row of `a` and stage
  double skinny_row = 27.7;      // per row of the epilogue
  double skinny_crowding = 438;  // per further block on an SM
  double skinny_wave = 1800;     // per further pair of blocks
  double skinny_overlap = 2.71;
};

}  // namespace tk::gemm
