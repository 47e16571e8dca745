// One way to run a product on Hopper. Every configuration is valid for every problem.
#pragma once

#include <string>
#include <string_view>

#include "kernels/gemm/plan/tiles.h"

namespace tk::gemm {

struct Config {
  int tile_index = 0;
  // Blocks of a cluster share their operands by multicast.
  int cluster_m = 1, cluster_n = 1;
  // Tiles are visited in bands of this many cluster rows, to keep their operands in L2.
  int swizzle = 1;
  // How K is divided: see TileSchedule. For kSkinny, `splits` is the cluster size.
  int splits = 1;
  int remainders = 0;  // that each helper takes
  // How many K blocks are fetched into L2 while the previous kernel finishes.
  int prefetch = 0;
  // Whether an operand is first copied to rows that start on cache lines, which TMA reads faster.
  int realign_a = 0, realign_b = 0;

  // Columns that the tile leaves out, so that more tiles share the work. It needs K-major operands.
  int trim = 0;
  // Whether a and b change places. All other fields are then those of the transposed product.
  int transposed = 0;

  int columns() const { return tile().n - trim; }
  int stages() const { return tile().stages_with(trim); }
  const Tile& tile() const { return kTiles[tile_index]; }
  int cluster_size() const { return cluster_m * cluster_n; }
};

// The tile is its kind, size and stage count. For example "pingpong_128x192_5 cluster=2x1 swizzle=8
// splits=2".
std::string to_string(const Config& config);

// Reads that form; fields that are left out keep their defaults.
Config parse_config(std::string_view text);

}  // namespace tk::gemm
