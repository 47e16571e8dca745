// Two sums for each channel, added in a fixed order: by each thread in float32, and from there on
// in float64, first within a block and then by a small kernel of their own.
#pragma once

#include "kernels/common/launch.cuh"
#include "kernels/vision/batch_norm/walk.cuh"

namespace tk::batch_norm {

// The block's threads form `slots` rows of `lanes`. Leaves each column's total in its first row.
template <int kCount>
TK_DEVICE void add_over_slots(double2 (&sums)[kCount], int slot, int slots, int lanes) {
  // A thread writes its place once at most, so one barrier for each round is enough.
  __shared__ double2 exchange[kCount][kThreads];
#pragma unroll 1
  while (slots > 1) {
    const int kept = ceil_div(slots, 2);
    if (slot >= kept && slot < slots) {
#pragma unroll
      for (int j = 0; j < kCount; ++j) exchange[j][threadIdx.x] = sums[j];
    }
    __syncthreads();
    if (slot + kept < slots) {
#pragma unroll
      for (int j = 0; j < kCount; ++j) {
        const double2 other = exchange[j][threadIdx.x + kept * lanes];
        sums[j].x += other.x;
        sums[j].y += other.y;
      }
    }
    slots = kept;
  }
}

// The blocks' sums in scratch memory: for each split, a row with an entry for each element.
class Partials {
 public:
  Partials(const Plan& plan, int64_t channels, char* scratch)
      : sums_(reinterpret_cast<double2*>(scratch)),
        pitch_(plan.columns * plan.width),
        channels_(channels),
        terms_(plan.splits * plan.group),
        group_(plan.group),
        slots_(plan.threads_per_channel),
        lanes_(kThreads / plan.threads_per_channel) {}

  template <int kWidth, int kRows>
  TK_DEVICE void contribute(double2 (&sums)[kWidth], const Walk<kWidth, kRows>& walk,
                            const Tiling& tiling) const {
    add_over_slots(sums, walk.slot, tiling.slots, tiling.lanes.value());
    if (walk.slot > 0 || walk.column >= tiling.columns) return;
#pragma unroll
    for (int j = 0; j < kWidth; ++j)
      sums_[walk.split * pitch_ + walk.column * kWidth + j] = sums[j];
  }

  // The rest is for the kernel that finishes the sums.
  Grid finishing_grid() const { return {ceil_div(channels_, lanes_.value()), kThreads}; }

  // Threads past the last channel repeat it.
  TK_DEVICE int channel() const { return min(own_channel(), channels_ - 1); }
  TK_DEVICE bool holds_total() const { return slot() == 0 && own_channel() < channels_; }

  // All the block's threads must call it. The result is right where holds_total().
  TK_DEVICE double2 total() const {
    const double2* first_split = sums_ + channel() * group_.value();
    double2 sum[1] = {};
#pragma unroll 1
    for (int first = slot(); first < terms_; first += kLoadsInFlight * slots_) {
      double2 terms[kLoadsInFlight] = {};
#pragma unroll
      for (int i = 0; i < kLoadsInFlight; ++i) {
        const int term = first + i * slots_;
        if (term < terms_) {
          terms[i] = first_split[group_.quotient(term) * pitch_ + group_.remainder(term)];
        }
      }
#pragma unroll
      for (const double2& term : terms) {
        sum[0].x += term.x;
        sum[0].y += term.y;
      }
    }
    add_over_slots(sum, slot(), slots_, lanes_.value());
    return sum[0];
  }

 private:
  TK_DEVICE int slot() const { return lanes_.quotient(threadIdx.x); }
  TK_DEVICE int own_channel() const {
    return blockIdx.x * lanes_.value() + lanes_.remainder(threadIdx.x);
  }

  double2* sums_;
  int64_t pitch_;
  int channels_, terms_;
  Divisor group_;
  int slots_;
  Divisor lanes_;
};

}  // namespace tk::batch_norm
