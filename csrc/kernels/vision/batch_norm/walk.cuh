// A thread's way down its column of the matrix that plan.h describes.
#pragma once

#include <algorithm>

#include "kernels/common/packed.cuh"
#include "kernels/vision/batch_norm/plan.h"

namespace tk::batch_norm {

// A plan, in the form that kernels read.
struct Tiling {
  explicit Tiling(const Plan& plan)
      : rows(plan.rows),
        columns(plan.columns),
        slots(kThreads / plan.lanes),
        lanes(plan.lanes),
        splits(std::max(plan.splits, 1)),
        run(plan.run),
        group(plan.group),
        gap(int64_t{plan.run} * (plan.columns - 1)) {}

  int rows, columns;
  int slots;  // a block's threads for each column
  Divisor lanes, splits, run, group;
  int64_t gap;  // accesses between two runs of a column
};

// In each step a thread takes kRows rows. The blocks of a tile take turns, so together they sweep
// the tensor once, and a pass the other way starts on what they left in L2.
template <int kWidth, int kRows>
class Walk {
 public:
  static TK_DEVICE Walk downward(const Tiling& tiling) { return Walk(tiling, blockIdx.x); }

  static TK_DEVICE Walk upward(const Tiling& tiling) {
    Walk walk(tiling, gridDim.x - 1 - blockIdx.x);
    walk.row_ += (tiling.rows - 1 - walk.row_) / walk.step_ * walk.step_;
    walk.step_ = -walk.step_;
    return walk;
  }

  // Whether there is another step.
  TK_DEVICE bool advance() {
    row_ += step_;
    return row_ >= 0 && row_ < end_;
  }

  // How many rows this step has. Only the step at the bottom, or a thread with no column, has fewer
  // than kRows.
  TK_DEVICE int row_count() const {
    int count = 0;
    for_each_row([&](int, int64_t) { ++count; });
    return count;
  }

  // Calls function(i, index) for this step's rows. The index counts accesses in the tensor.
  template <class Function>
  TK_DEVICE void for_each_row(Function&& function) const {
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const int row = row_ + i * tiling_.slots;
      if (row < end_) function(i, top_ + row + tiling_.run.quotient(row) * tiling_.gap);
    }
  }

  // Gives each element of the thread's access the value read(channel). The block reads each of its
  // channels once, so all its threads must call this, and only once.
  template <class Value, class Read>
  TK_DEVICE void gather(Value (&values)[kWidth], Read&& read) const {
    // A gap after each access spreads the lanes over the banks.
    __shared__ Value table[kMaxLanes * (kWidth + 1)];
    const auto entry = [&](unsigned index) -> Value& { return table[index + index / kWidth]; };
    const int first_column = column - lane;
    const int end_column = min(first_column + tiling_.lanes.value(), tiling_.columns);
    const int first = tiling_.group.quotient(first_column * kWidth);
    const int last = tiling_.group.quotient(end_column * kWidth - 1);
#pragma unroll 1
    for (int channel = first + threadIdx.x; channel <= last; channel += kThreads) {
      entry(channel - first) = read(channel);
    }
    __syncthreads();
#pragma unroll
    for (int j = 0; j < kWidth; ++j) {
      values[j] = entry(tiling_.group.quotient(min(column, end_column - 1) * kWidth + j) - first);
    }
  }

  int slot, lane;  // the thread's place among those of its column, and its column in the tile
  int split, column;

 private:
  TK_DEVICE Walk(const Tiling& tiling, int block) : tiling_(tiling) {
    slot = tiling.lanes.quotient(threadIdx.x);
    lane = threadIdx.x - slot * tiling.lanes.value();
    split = tiling.splits.remainder(block);
    column = tiling.splits.quotient(block) * tiling.lanes.value() + lane;
    top_ = int64_t{column} * tiling.run.value();
    row_ = split * tiling.slots * kRows + slot;
    step_ = tiling.splits.value() * tiling.slots * kRows;
    end_ = slot < tiling.slots && column < tiling.columns && row_ < tiling.rows ? tiling.rows : 0;
  }

  const Tiling& tiling_;
  int64_t top_;
  int row_, step_;
  int end_;  // 0 for a thread with nothing to do
};

}  // namespace tk::batch_norm
