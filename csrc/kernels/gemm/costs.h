#pragma once

namespace tk::gemm {

// What the hardware's parts cost on an H100, in SM cycles and bytes per cycle.
// `python -m benchmarks.calibrate` fits them; every member must be a positive double.
struct Costs {
  double sm_bandwidth = 60.2;
  double l2_bandwidth = 8070;
  double dram_bandwidth = 2100;
  double load_latency = 1500;
  double row_at_16_bytes = 3.72;
  double row_at_32_bytes = 2.13;
  double row_out_of_bounds = 3.69;
  double l2_interference = 0.173;
  double launch = 3200;
  double cluster_launch = 457;
  double store_bandwidth = 34;
  double store_crowding = 1.49;
  double remainder = 788;
  double partial_latency = 899;
  double partial_bandwidth = 30.1;
  double copy_launch = 1960;
  double copy_bandwidth = 1900;
  double overlap = 2.05;
  double skinny_launch = 3150;
  double skinny_split = 160;
  double skinny_load = 0.848;
  double skinny_row = 27.5;
  double skinny_crowding = 673;
  double skinny_overlap = 2.99;
};

}  // namespace tk::gemm
