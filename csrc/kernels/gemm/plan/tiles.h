// The tile shapes that are built. The kernels instantiate this table and the planner searches it.
#pragma once

#include <algorithm>
#include <iterator>

#include "kernels/common/device.h"
#include "kernels/common/integer.h"
#include "kernels/sm90/units.h"

namespace tk::gemm {

using namespace sm90;

enum class Kind {
  // Persistent. The consumer warpgroups split one tile by rows, and run its epilogue together.
  kCooperative,
  // Persistent. Two warpgroups take turns with whole tiles, so one's epilogue hides under the
  // other's products.
  kPingPong,
  // For few rows. The operands are swapped, since wgmma can be narrow only in N, and the blocks of
  // a cluster split K. `Tile::m` is then the narrow side.
  kSkinny,
};

// The forms that a tile is built for: one per Fusion, but kJoined serves both that share.
enum FormBit : unsigned {
  kPlain = 1,
  kJoined = 2,
  kGate = 4,  // half of the tile's columns are the gate's
  kActivationGradient = 8,
  kGateGradient = 16,
  kGroupedRows = 32,
  kGroupedDepth = 64,
  kScaled = 128,  // a stage holds twice as much of K
  kConvolution = 256,
  kExpertGate = 512,
  kTransposed = 1024,
  kNorm = 2048,
  // In blocks of FP8, whose stages are as those of kScaled.
  kBlocks = 4096,
  kFusedBlocks = 8192,
  kGroupedBlocks = 16384,
};
constexpr unsigned kEitherWay = kPlain | kTransposed;
constexpr unsigned kGrouped = kGroupedRows | kGroupedDepth;
constexpr unsigned kAllBlocks = kBlocks | kFusedBlocks | kGroupedBlocks;
constexpr unsigned kGradients = kActivationGradient | kGateGradient;

// One pipeline stage is a row of the swizzle deep.
constexpr int kBlockK = kRowBytes / kOperandBytes;

// kPlain and kTransposed may trim a tile's columns by up to three of these steps.
constexpr int kTrimStep = 16, kMostTrim = 3 * kTrimStep;
constexpr int kMostStages = 16;

// TMA is slow to fill in rows that lie past the edge. So a tile that overhangs is pulled back, by
// whole chunks of `step`, and stores only its own part. Returns where it then starts.
TK_HOST_DEVICE int pull_inside(int start, int size, int extent, unsigned step) {
  const int overhang = start + size - extent;
  if (overhang <= 0) return start;
  return overhang >= start ? 0 : start - overhang / step * step;
}

struct Tile {
  Kind kind;
  int m, n;
  int consumers;  // warpgroups
  int stages;
  int staging_buffers;  // chunks of shared memory per consumer warp
  unsigned forms;

  TK_HOST_DEVICE constexpr int stage_bytes() const { return (m + n) * kBlockK * kOperandBytes; }
  // All that the staging buffers and a page of barriers leave. A trimmed tile fills it with stages.
  constexpr int ring_bytes() const {
    const int staging = consumers * kWarpsPerWarpgroup * staging_buffers * kChunkBytes;
    return kHopperSharedBytes - staging - kSwizzlePeriodBytes;
  }
  constexpr int stages_with(int trim) const {
    if (trim == 0) return stages;
    return std::min(ring_bytes() / (stage_bytes() - trim * kRowBytes), kMostStages);
  }
  TK_HOST_DEVICE constexpr int warpgroups_per_tile() const {
    return kind == Kind::kPingPong ? 1 : consumers;
  }
};

// The host does not know how many tiles groups make, or how deep. And with the registers that the
// gate's gradient takes, adding up a wide tile's pieces would spill.
TK_HOST_DEVICE constexpr bool can_split_k(FormBit form, int tile_columns) {
  return !(form & (kGrouped | kExpertGate | kGroupedBlocks | kNorm)) &&
         (form != kGateGradient || tile_columns <= 128);
}

// The test would show in the few microseconds of a product on smaller tiles.
TK_HOST_DEVICE constexpr bool takes_condition(FormBit form, int tile_rows, int tile_columns) {
  return form == kPlain && tile_rows * tile_columns > 128 * 128;
}

// clang-format off
inline constexpr Tile kTiles[] = {
    // kind              m    n    consumers  stages  staging buffers  forms
    {Kind::kCooperative, 128, 256, 2,         4,      2,               kEitherWay | kJoined | kConvolution | kExpertGate | kAllBlocks},
    {Kind::kCooperative, 256, 128, 2,         4,      2,               kTransposed | kScaled},
    {Kind::kCooperative, 192, 192, 3,         4,      1,               kEitherWay},
    {Kind::kCooperative, 128, 192, 2,         5,      1,               kEitherWay | kScaled},
    {Kind::kCooperative, 128, 128, 2,         6,      2,               kEitherWay | kScaled | kBlocks},
    {Kind::kCooperative, 128, 64,  2,         8,      1,               kEitherWay | kScaled},
    {Kind::kPingPong,    128, 192, 2,         5,      1,               kEitherWay | kJoined | kGrouped},
    {Kind::kPingPong,    128, 192, 2,         4,      4,               kPlain | kGradients | kNorm},
    {Kind::kPingPong,    192, 128, 2,         5,      1,               kGate},
    {Kind::kPingPong,    128, 128, 2,         6,      2,               kEitherWay | kJoined | kGate | kGrouped | kConvolution | kNorm},
    {Kind::kPingPong,    128, 64,  2,         8,      2,               kConvolution},
    {Kind::kPingPong,    64,  128, 2,         8,      2,               kEitherWay | kJoined | kGate | kGroupedRows | kConvolution | kExpertGate},
    {Kind::kPingPong,    64,  128, 2,         6,      4,               kGradients},
    {Kind::kPingPong,    64,  64,  2,         13,     1,               kEitherWay},
    {Kind::kSkinny,      16,  64,  1,         10,     0,               kPlain | kJoined},
    {Kind::kSkinny,      32,  64,  1,         9,      0,               kPlain | kJoined},
    {Kind::kSkinny,      64,  64,  1,         7,      0,               kPlain | kJoined},
};
// clang-format on
constexpr int kTileCount = std::size(kTiles);

constexpr bool is_built(Kind kind, FormBit form) {
  for (const Tile& tile : kTiles) {
    if (tile.kind == kind && (tile.forms & form)) return true;
  }
  return false;
}

}  // namespace tk::gemm
