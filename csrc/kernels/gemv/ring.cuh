// The weights on their way to a warp.
#pragma once

#include "kernels/gemv/input.cuh"

namespace tk::gemv {

// A stage of a ring is one cache line from each row of a group. The halves of a group are 8 rows
// and the next 8, or with a gate the same 8 of both layers.
constexpr int kGroupRows = 16;
constexpr int kWarpDepth = 64;
constexpr int kBlockDepth = kWarps * kWarpDepth;
constexpr int kLineVectors = kCacheLineBytes / kVectorBytes;
constexpr int kStageVectors = kGroupRows * kLineVectors;
constexpr int kStageBytes = kWarps * kStageVectors * kVectorBytes;
constexpr int kFewestStages = 3, kMostStages = 4;

// A block's columns, which are all of one layer and are counted within it.
struct Share {
  Gemv::Layer upper, lower;  // for the halves of a group
  int first, end, group_columns;
};

// Its stages come in the order of the main loop: kGroups groups at each depth, then the next
// groups.
template <int kGroups>
class WeightRing {
 public:
  TK_DEVICE WeightRing(const Share& share, int k, int stages, uint4* memory)
      : share_(share), k_(k), stages_(stages), column_(share.first) {
    const int warp = threadIdx.x / kWarpThreads, lane = threadIdx.x % kWarpThreads;
    memory += warp * stages * kStageVectors;
    // Odd rows swap the halves of their line, against bank conflicts.
    const auto at = [&](int row, int vector) {
      return memory + row * kLineVectors + (vector ^ row % 2 * 4);
    };
    row_ = lane / kLineVectors;
    own_depth_ = warp * kWarpDepth + lane % kLineVectors * 8;
    target_ = shared_address(at(row_, lane % kLineVectors));
    for (int half = 0; half < 2; ++half) fragments_[half] = at(lane / 4, half * 4 + lane % 4);
    // A weight is read once, and must not push the activations or the cache out of L2.
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy_));
#pragma unroll 1
    for (int i = 0; i < stages; ++i) refill();
  }

  // The oldest stage: for each half of its line, the lane's vectors of the upper and lower rows.
  TK_DEVICE void take(uint4 (&upper)[2], uint4 (&lower)[2]) {
    wait_for_copies<kMostStages - 1>();
    if (stages_ < kMostStages) wait_for_copies<kFewestStages - 1>();
    __syncwarp();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      upper[half] = fragments_[half][stage_ * kStageVectors];
      lower[half] = fragments_[half][stage_ * kStageVectors + kStageVectors / 2];
    }
    __syncwarp();
  }

  // Replaces that stage. What lies past the block's columns, or past K, is zero.
  TK_DEVICE void refill() {
    if (column_ < share_.end) {
      const int depth = depth_ + own_depth_, end = depth < k_ ? share_.end : 0;
      const int first = column_ + group_ * share_.group_columns + row_;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const Gemv::Layer& layer = i < 2 ? share_.upper : share_.lower;
        const uint32_t column = first + i % 2 * 4 + (i < 2 ? 0 : share_.group_columns - 8);
        const char* source = static_cast<const char*>(layer.weight) + 2 * uint32_t(depth) +
                             uint64_t{column} * layer.row_bytes;
        asm volatile(
            "{ .reg .pred p; setp.ge.s32 p, %2, %3;"
            "  cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, p, %4; }" ::"r"(
                target_ + (stage_ * 4 + i) * kStageVectors * kVectorBytes / 4),
            "l"(source), "r"(column), "r"(end), "l"(policy_)
            : "memory");
      }
      advance();
    }
    commit_copies();
    stage_ = stage_ + 1 == stages_ ? 0 : stage_ + 1;
  }

 private:
  TK_DEVICE void advance() {
    if (kGroups > 1 && ++group_ < kGroups && column_ + group_ * share_.group_columns < share_.end) {
      return;
    }
    group_ = 0;
    depth_ += kBlockDepth;
    if (depth_ < k_) return;
    depth_ = 0;
    column_ += kGroups * share_.group_columns;
  }

  const Share& share_;
  int k_, stages_, column_, row_, own_depth_;
  int stage_ = 0, group_ = 0, depth_ = 0;
  uint32_t target_;
  const uint4* fragments_[2];
  uint64_t policy_;
};

}  // namespace tk::gemv
