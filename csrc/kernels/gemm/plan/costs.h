#pragma once

namespace tk::gemm {

// What the hardware's parts cost on an H100, in SM cycles and bytes per cycle.
// `python -m benchmarks.calibrate` fits them; every member must be a positive double.
struct Costs {
  double sm_bandwidth = 86.5;  // into one SM
  double l2_bandwidth = 10900;
  double dram_bandwidth = 1790;
  double cold_row = 0.419;  // more, for a row of a stage that comes from DRAM
  double stage_issue = 104;
  double lone_stage = 12.4;  // beside its products, if one warpgroup has the tile
  double shared_stage = 9.15;
  double cluster_stage = 7.13;  // per further block of the cluster
  double load_latency = 396;
  double load_overlap = 12.3;  // see `overlapped`; 1 is no overlap at all
  double stage_overlap = 13.5;
  double row_at_16_bytes = 3.69;  // TMA, per row of that alignment
  double row_at_32_bytes = 2.31;
  double row_out_of_bounds = 2.69;
  double l2_interference = 0.187;  // the share of L2's time that is never hidden
  double launch = 4530;
  double cluster_launch = 319;
  double prefetch = 27.6;          // per block
  double first_stage = 0.503;      // per row
  double pipeline_restart = 1870;  // from a cooperative tile's stores to the next one's wgmmas
  double lone_store = 0.784;       // of the last tile, by one warpgroup
  double shared_store = 0.16;
  double trimmed_store = 2.46;  // over a whole tile's, for each byte
  double transposed_store = 2.43;
  double store_crowding = 0.468;  // the slowdown when all SMs store at once
  double remainder = 2040;        // per remainder that a helper takes
  double partial_latency = 985;
  double partial_bandwidth = 36;
  double copy_launch = 2080;
  double copy_bandwidth = 1510;
  double overlap = 2.98;  // of DRAM with the main loop
  double skinny_launch = 3270;
  double skinny_split = 182;     // per block of the cluster
  double skinny_load = 1.08;     // per row of `a` and stage
  double skinny_row = 28.7;      // per row of the epilogue
  double skinny_crowding = 303;  // per further block on an SM
  double skinny_wave = 3300;     // per further pair of blocks
  double skinny_overlap = 3.69;
};

}  // namespace tk::gemm
