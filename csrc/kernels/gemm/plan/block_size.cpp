#include "kernels/gemm/plan/block_size.h"

#include <algorithm>
#include <string>
#include <tuple>

#include "kernels/common/error.h"

namespace tk::gemm {
namespace {

std::string name_of(const TkBlockSize& size) { return concat(size.m, 'x', size.n, 'x', size.k); }

}  // namespace

bool matches(const Tile& tile, const TkBlockSize& size) {
  const auto allows = [](int wanted, int side) { return wanted == 0 || wanted == side; };
  return allows(size.m, tile.m) && allows(size.n, tile.n) && allows(size.k, kBlockK);
}

const BlockSizes& built_block_sizes() {
  static const BlockSizes built = [] {
    BlockSizes result{};
    TkBlockSize* const first = result.sizes;
    TkBlockSize* last = first;
    for (const Tile& tile : kTiles) {
      if (!(tile.forms & kPlain)) continue;
      if (std::none_of(first, last, [&](const auto& size) { return matches(tile, size); })) {
        *last++ = {tile.m, tile.n, kBlockK};
      }
    }
    std::sort(first, last, [](const auto& left, const auto& right) {
      return std::tie(left.m, left.n) < std::tie(right.m, right.n);
    });
    result.count = last - first;
    return result;
  }();
  return built;
}

void require_built(const TkBlockSize& size) {
  for (const Tile& tile : kTiles) {
    if ((tile.forms & kPlain) && matches(tile, size)) return;
  }
  const BlockSizes& built = built_block_sizes();
  std::string names;
  for (int i = 0; i < built.count; ++i) names += (i > 0 ? ", " : "") + name_of(built.sizes[i]);
  reject("the block size ", name_of(size), " is not built; these are: ", names);
}

}  // namespace tk::gemm
