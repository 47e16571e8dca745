// The choice among the tiles. Nothing is timed or compiled.
#pragma once

#include <optional>

#include "kernels/attention/problem.h"
#include "kernels/attention/tiles.h"
#include "kernels/common/device.h"

namespace tk::attention {

// The order of a kernel's jobs, each of which is one tile of one head.
//
// A section of heads, whose operands fit in L2, is done before the next. Within it tile 0 of every
// head comes first, so if that is the longest, short jobs are left to even out the end. Heads
// run from the last to the first, because the previous kernel left the last rows in L2.
class JobOrder {
 public:
  struct Position {
    int batch, head, tile;
  };

  JobOrder() = default;
  JobOrder(int batches, int heads, int tiles, int64_t section_heads);

  TK_HOST_DEVICE int count() const { return count_; }

  TK_HOST_DEVICE Position position(int job) const {
    const int section = per_section_.quotient(job), within = per_section_.remainder(job);
    const Divisor heads = section == last_section_ ? last_section_heads_ : section_heads_;
    const int head = last_head_ - (section * section_heads_.value() + heads.remainder(within));
    return {heads_.quotient(head), heads_.remainder(head), heads.quotient(within)};
  }

 private:
  int count_, last_section_, last_head_;
  Divisor heads_, section_heads_, last_section_heads_, per_section_;
};

struct ForwardPlan {
  const ForwardTile& tile;
  // In decoding, the queries of `packed_heads` heads that share their keys fill one strip, and a
  // job takes one of `tiles` parts of those keys.
  int packed_heads;
  int tiles;  // per head
  JobOrder order;
};

ForwardPlan plan_forward(const Problem& problem, const Device& device);

struct BackwardPlan {
  const BackwardTile& tile;
  JobOrder order;  // over the tiles of keys, and the key heads
};

BackwardPlan plan_backward(const Problem& problem, const Gradients& gradients);

// For tests and tuning: this thread's choices, where they apply. 0 leaves one to the planner.
struct Overrides {
  int consumers = 0, splits = 0;
};
Overrides& overrides();

}  // namespace tk::attention
