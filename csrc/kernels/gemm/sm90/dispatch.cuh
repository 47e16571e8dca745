#pragma once

#include <utility>

#include "kernels/gemm/plan/tiles.h"

namespace tk::gemm {

// A row of kTiles as constants that device code can use.
template <int kIndex>
struct StaticTile {
  static constexpr Kind kKind = kTiles[kIndex].kind;
  static constexpr int kM = kTiles[kIndex].m;
  static constexpr int kN = kTiles[kIndex].n;
  static constexpr int kConsumers = kTiles[kIndex].consumers;
  static constexpr int kStages = kTiles[kIndex].stages;
  static constexpr int kStagingBuffers = kTiles[kIndex].staging_buffers;
  static constexpr int kStageBytes = kTiles[kIndex].stage_bytes();
  static constexpr int kRingBytes = kTiles[kIndex].ring_bytes();
  static constexpr int kWarpgroupsPerTile = kTiles[kIndex].warpgroups_per_tile();
};

// Calls `function` with the StaticTile of `index`, instantiating it for the tiles of one kind
// that are built for a form.
template <Kind kKind, FormBit kForm, int kIndex = 0, class Function>
void dispatch_tile(int index, Function&& function) {
  if constexpr (kIndex < kTileCount) {
    if constexpr (kTiles[kIndex].kind == kKind && (kTiles[kIndex].forms & kForm)) {
      if (index == kIndex) return function(StaticTile<kIndex>{});
    }
    dispatch_tile<kKind, kForm, kIndex + 1>(index, function);
  }
}

}  // namespace tk::gemm
