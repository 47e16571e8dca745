// The tiles that are built. The kernels instantiate these tables, and the planner chooses from
// them.
#pragma once

#include <iterator>

#include "kernels/attention/problem.h"

namespace tk::attention {

// A warpgroup takes a strip of queries in the forward pass. Keys come in blocks, of which a tile
// may take half.
constexpr int kStripRows = 64;
constexpr int kBlockKeys = 128;

struct ForwardTile {
  int head_size, value_head_size;
  Takes takes;
  bool decodes;
  int consumers;  // warpgroups
  int keys, blocks_per_sm;
  int query_stages, key_stages;
  int producer_registers, consumer_registers;  // 0 keeps an even share
  double time_per_score;                       // relative
};

struct BackwardTile {
  int head_size;
  Takes takes;
  int rows;  // the queries of one step
  int keys;  // with half a block, one warpgroup has their gradient and the other the values'
  int key_stages;
  double time_per_score;
};

// clang-format off
inline constexpr ForwardTile kForwardTiles[] = {
    // heads                   decodes  consumers  keys  blocks  stages  registers  time
    {64,  64,  Takes::kAll,    true,    1,         128,  1,      2, 8,   0,  0,     1},
    {128, 128, Takes::kAll,    true,    1,         128,  1,      2, 6,   0,  0,     2},
    {256, 256, Takes::kAll,    true,    1,         64,   1,      1, 6,   0,  0,     4},
    {32,  32,  Takes::kMasks,  false,   1,         64,   3,      2, 6,   0,  0,     0.8},
    {64,  64,  Takes::kMasks,  false,   1,         64,   3,      2, 6,   0,  0,     1},
    {64,  64,  Takes::kBounds, false,   3,         128,  1,      2, 8,   32, 160,   0.87},
    {64,  64,  Takes::kAll,    false,   1,         64,   3,      2, 6,   0,  0,     1.1},
    {80,  80,  Takes::kMasks,  false,   2,         128,  1,      1, 5,   40, 232,   1.3},
    {80,  80,  Takes::kMasks,  false,   3,         64,   1,      1, 8,   32, 160,   1.17},
    {96,  96,  Takes::kMasks,  false,   2,         128,  1,      1, 5,   40, 232,   1.4},
    {128, 128, Takes::kMasks,  false,   2,         128,  1,      1, 5,   40, 232,   1.7},
    {128, 128, Takes::kAll,    false,   2,         128,  1,      1, 5,   40, 232,   1.8},
    {192, 128, Takes::kAll,    false,   2,         64,   1,      1, 6,   40, 232,   2.3},
    {256, 256, Takes::kAll,    false,   2,         64,   1,      1, 4,   40, 232,   3.4},
};

inline constexpr BackwardTile kBackwardTiles[] = {
    // head              rows  keys  stages  time
    {32,  Takes::kMasks, 128,  128,  2,      0.8},
    {64,  Takes::kMasks, 128,  128,  2,      1},
    {64,  Takes::kAll,   64,   128,  2,      1.15},
    {80,  Takes::kMasks, 64,   128,  1,      1.35},
    {96,  Takes::kMasks, 64,   128,  1,      1.5},
    {128, Takes::kMasks, 64,   128,  1,      1.75},
    {128, Takes::kAll,   64,   128,  1,      1.9},
    {256, Takes::kAll,   64,   64,   1,      4},
};
// clang-format on

}  // namespace tk::attention
