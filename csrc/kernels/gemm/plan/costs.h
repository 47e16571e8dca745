#pragma once

namespace tk::gemm {

// What the hardware's parts cost on an H100, in SM cycles and bytes per cycle.
// `python -m benchmarks.calibrate` fits them; every member must be a positive double.
struct Costs {
  double sm_bandwidth = 82.7;  // into one SM
  double l2_bandwidth = 12200;
  double dram_bandwidth = 1820;
  double cold_row = 1.24;  // more, for a row of a stage that comes from DRAM
  double stage_issue = 111;
  double lone_stage = 5.17;  // beside its products, if one warpgroup has the tile
  double shared_stage = 5.03;
  double cluster_stage = 7.77;  // per further block of the cluster
  double load_latency = 1560;
  double load_overlap = 14.7;  // see `overlapped`; 1 is no overlap at all
  double stage_overlap = 9.65;
  double row_at_16_bytes = 3.69;  // TMA, per row of that alignment
  double row_at_32_bytes = 1.27;
  double row_out_of_bounds = 3.53;
  double l2_interference = 0.168;  // the share of L2's time that is never hidden
  double launch = 4360;
  double cluster_launch = 304;
  double prefetch = 18.9;          // per block
  double first_stage = 0.236;      // per row
  double pipeline_restart = 1380;  // from a cooperative tile's stores to the next one's wgmmas
  double lone_store = 0.72;        // of the last tile, by one warpgroup
  double shared_store = 0.0651;
  double trimmed_store = 2.29;  // over a whole tile's, for each byte
  double transposed_store = 2;
  double store_crowding = 0.686;  // the slowdown when all SMs store at once
  double remainder = 2150;        // per remainder that a helper takes
  double partial_latency = 658;
  double partial_bandwidth = 31.6;
  double copy_launch = 2080;
  double copy_bandwidth = 1510;
  double overlap = 2.94;  // of DRAM with the main loop
  double skinny_launch = 2970;
  double skinny_split = 99;      // per block of the cluster
  double skinny_load = 0.614;    // per row of `a` and stage
  double skinny_row = 43.5;      // per row of the epilogue
  double skinny_crowding = 396;  // per further block on an SM
  double skinny_wave = 1010;     // per further pair of blocks
  double skinny_tail = 0.19;     // of DRAM's time, while only some SMs have a further block
  double skinny_overlap = 3.51;
};

}  // namespace tk::gemm
