#pragma once

namespace tk::gemm {

// What the hardware's parts cost on an H100, in SM cycles and bytes per cycle.
// `python -m benchmarks.calibrate` fits them; every member must be a positive double.
struct Costs {
  double sm_bandwidth = 61.1;  // into one SM
  double l2_bandwidth = 8310;
  double dram_bandwidth = 2060;
  double load_latency = 1470;
  double row_at_16_bytes = 3.85;  // TMA, per row of that alignment
  double row_at_32_bytes = 2.35;
  double row_out_of_bounds = 3.72;
  double l2_interference = 0.202;  // the share of L2's time that is never hidden
  double launch = 3340;
  double cluster_launch = 448;
  double store_bandwidth = 45;    // out of one SM
  double pipeline_restart = 445;  // between two cooperative tiles
  double store_crowding = 1.95;   // the slowdown when all SMs store at once
  double remainder = 743;         // per remainder that a helper takes
  double partial_latency = 1240;
  double partial_bandwidth = 29.9;
  double copy_launch = 2120;
  double copy_bandwidth = 1800;
  double overlap = 2.1;  // how well DRAM hides under the main loop; 1 is not at all
  double skinny_launch = 3000;
  double skinny_split = 165;     // per block of the cluster
  double skinny_load = 0.547;    // per row of `a` and stage
  double skinny_row = 32.7;      // per row of the epilogue
  double skinny_crowding = 670;  // per further block on an SM
  double skinny_overlap = 2.96;
};

}  // namespace tk::gemm
