// How the loss divides its rows among products, when only the device knows how many of them count.
//
// Each row has a slot, and the slots lie in chunks. The counted rows are moved to some whole chunks
// and a part of the first. A product is launched for each chunk, and for each size that this part
// can have, and runs only if the device finds it used. So each has a plan that fits its size.
#pragma once

#include <algorithm>

#include "kernels/common/integer.h"

namespace tk {

struct Chunks {
  int64_t rows, step;
  int64_t grain;  // of the first chunk's sizes

  // Each chunk reads and writes the whole float32 weight gradient, so fewer are faster. A chunk is
  // a quarter of the batch; or more, if its logits are small and no larger than that gradient.
  Chunks(int64_t rows, int64_t classes, int64_t gradient_columns) : rows(rows) {
    constexpr int64_t kFewLogits = 1 << 28;
    const int64_t modest =
        std::min(2 * gradient_columns, kFewLogits / std::max<int64_t>(classes, 1)) / 256 * 256;
    const int64_t most = std::clamp<int64_t>(std::max(round_up(rows / 4, 256), modest), 512, 4096);
    const int64_t chunks = ceil_div(rows, most);
    step = std::min(rows, round_up(ceil_div(rows, std::max<int64_t>(chunks, 1)), 256));
    grain = round_up(std::max<int64_t>(ceil_div(step, 4), 1), 128);
  }

  // These are for a batch that is not empty.
  TK_HOST_DEVICE int64_t count() const { return ceil_div(rows, step); }
  TK_HOST_DEVICE int64_t size(int64_t chunk) const { return least(step, rows - chunk * step); }

  // The slots below `first_end`, and those from `step` up to `end`.
  struct Used {
    int64_t first_end, end;
  };

  // The first chunk is never unused: its product sets the weight's gradient, to which others add.
  TK_HOST_DEVICE Used used_by(int64_t counted) const {
    if (counted == 0) counted = 1;
    const int64_t end = least(round_up(counted, step), rows);
    return {least(round_up(counted - (end - step), grain), step), end};
  }

  TK_HOST_DEVICE int64_t used_in(int64_t chunk, const Used& used) const {
    return chunk == 0 ? used.first_end : chunk * step < used.end ? size(chunk) : 0;
  }

 private:
  static TK_HOST_DEVICE int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
};

}  // namespace tk
