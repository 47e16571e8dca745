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
  int consumers;  // warpgroups; one decodes
  int query_stages, key_stages;
  int producer_registers, consumer_registers;  // 0 keeps an even share
  bool takes_mask;  // three warpgroups have no registers to spare for reading one
};

struct BackwardTile {
  int head_size;
  int rows;  // the queries of one step
  int key_stages;
};

// clang-format off
inline constexpr ForwardTile kForwardTiles[] = {
    // head size  consumers  stages  registers  mask
    {64,          1,         2, 8,   0,  0,     true},
    {64,          2,         2, 8,   40, 232,   true},
    {64,          3,         2, 8,   32, 160,   false},
    {128,         1,         2, 6,   0,  0,     true},
    {128,         2,         1, 5,   40, 232,   true},
};
// clang-format on

inline constexpr BackwardTile kBackwardTiles[] = {{64, 128, 2}, {128, 64, 1}};

// Null if it is not built.
constexpr const ForwardTile* find_forward_tile(int head_size, int consumers) {
  for (const ForwardTile& tile : kForwardTiles) {
    if (tile.head_size == head_size && tile.consumers == consumers) return &tile;
  }
  return nullptr;
}

// The smallest that holds a head. The last must.
constexpr const BackwardTile& backward_tile(int head_size) {
  const BackwardTile* tile = kBackwardTiles;
  while (tile->head_size < head_size) ++tile;
  return *tile;
}

}  // namespace tk::attention
