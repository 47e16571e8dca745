// The tiles that are built. The kernels instantiate these tables, and the planner chooses from
// them.
#pragma once

#include <iterator>

namespace tk::attention {

// A warpgroup takes a strip of queries in the forward pass. Keys come in blocks.
constexpr int kStripRows = 64;
constexpr int kBlockKeys = 128;

struct ForwardTile {
  int head_size;
  int consumers;  // warpgroups
  bool decodes;
  int block_keys, blocks_per_sm;
  int query_stages, key_stages;
  int producer_registers, consumer_registers;  // 0 keeps an even share
  bool takes_mask;        // three warpgroups have no registers to spare for reading one
  double time_per_score;  // relative to the other tiles of the head size
};

struct BackwardTile {
  int head_size;
  int rows;  // the queries of one step
  int key_stages;
};

// clang-format off
inline constexpr ForwardTile kForwardTiles[] = {
    // head size  consumers  decodes  keys  blocks  stages  registers  mask   time
    {64,          1,         true,    128,  1,      2, 8,   0,  0,     true,  1},
    {64,          1,         false,   64,   3,      2, 6,   0,  0,     true,  1},
    {64,          3,         false,   128,  1,      2, 8,   32, 160,   false, 0.87},
    {128,         1,         true,    128,  1,      2, 6,   0,  0,     true,  1},
    {128,         2,         false,   128,  1,      1, 5,   40, 232,   true,  1},
};
// clang-format on

inline constexpr BackwardTile kBackwardTiles[] = {{64, 128, 2}, {128, 64, 1}};

// The smallest that holds a head. The last must.
constexpr const BackwardTile& backward_tile(int head_size) {
  const BackwardTile* tile = kBackwardTiles;
  while (tile->head_size < head_size) ++tile;
  return *tile;
}

}  // namespace tk::attention
