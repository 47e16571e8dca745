// The tiles as callers name them: by size alone, with 0 for a side that they leave to the planner.
#pragma once

#include <torch_kernels/c_api.h>

#include "kernels/gemm/plan/tiles.h"

namespace tk::gemm {

bool matches(const Tile& tile, const TkBlockSize& size);

struct BlockSizes {
  TkBlockSize sizes[kTileCount];
  int count;
};

// Each size once, in ascending order.
const BlockSizes& built_block_sizes();

// Rejects a size that no tile matches.
void require_built(const TkBlockSize& size);

}  // namespace tk::gemm
