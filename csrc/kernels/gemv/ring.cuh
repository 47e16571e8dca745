// The weights on their way to a warp.
#pragma once

#include "kernels/gemv/input.cuh"
#include "kernels/gemv/scales.cuh"

namespace tk::gemv {

// A stage of a ring is one cache line for each column of a strip. The halves of a strip are 8
// columns and the next 8, or with a gate the same 8 of both layers.
constexpr int kStripColumns = 16;
constexpr int kLineVectors = kCacheLineBytes / kVectorBytes;
constexpr int kWeightBytes = kStripColumns * kCacheLineBytes;
constexpr int kFewestStages = 3, kMostStages = 4;

// The values of K in a vector, in a warp's stage, and in those of all warps.
template <class Format>
constexpr int kVectorDepth = Format::kPieces * kPieceValues;
template <class Format>
constexpr int kWarpDepth = kLineVectors * kVectorDepth<Format>;
template <class Format>
constexpr int kBlockDepth = kWarps * kWarpDepth<Format>;

// A block's columns, which are all of one layer and are counted within it.
struct Share {
  Gemv::Layer upper, lower;  // for the halves of a strip
  int first, end, strip_columns;
};

// The stages come in the order of the main loop: all of K for one strip, then the next strip.
template <class Format>
class WeightRing {
  using Scales = ScaleRing<Format, 4 * kWarpThreads>;

 public:
  // A warp's: its weights, and then their scales.
  static constexpr int kStageBytes = kWeightBytes + Scales::kStageBytes;

  TK_DEVICE WeightRing(const Share& share, int k, int stages, char* memory)
      : share_(share), k_(k), stages_(stages), column_(share.first) {
    const uint32_t own = shared_address(memory) + warp() * stages * kStageBytes;
    // Odd rows swap the halves of their line, against bank conflicts.
    const auto at = [&](int row, int vector) {
      return own + row * kCacheLineBytes + (vector ^ row % 2 * 4) * kVectorBytes;
    };
    target_ = at(lane() / kLineVectors, lane() % kLineVectors);
    for (int half = 0; half < 2; ++half) fragments_[half] = at(lane() / 4, half * 4 + lane() % 4);
    own_scales_ = own + kWeightBytes + lane() * 4;
    // A weight is read once, and must not push the activations or the cache out of L2.
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy_));
    const uint32_t column = column_ + lane() / kLineVectors;
    columns_left_ = share.end - column;
    for (int half = 0; half < 2; ++half) {
      const Weight& weight = half ? share.lower : share.upper;
      sources_[half] = weight.values + 2 * uint32_t(own_depth()) / Format::kPieces +
                       uint64_t{column + column_offset(2 * half)} * weight.row_bytes;
    }
    aim_scales();
#pragma unroll 1
    for (int i = 0; i < stages; ++i) refill();
  }

  // The oldest stage: for each half of its lines, the lane's vector of each half of the strip.
  TK_DEVICE void take(uint4 (&vectors)[4], Scale (&scales)[4]) {
    wait_for_copies<kMostStages - 1>();
    if (stages_ < kMostStages) wait_for_copies<kFewestStages - 1>();
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      vectors[i] = read_shared<uint4>(fragments_[i / 2] + offset_ + i % 2 * kWeightBytes / 2);
    }
    scales_.read(own_scales_ + offset_, stages_ - 1, scales);
    __syncwarp();
  }

  // Replaces that stage. What lies past the block's columns, or past K, is zero.
  TK_DEVICE void refill() {
    if (column_ < share_.end) {
      const int left = depth_ + own_depth() < k_ ? columns_left_ : 0;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        asm volatile(
            "{ .reg .pred p; setp.ge.s32 p, %2, %3;"
            "  cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, p, %4; }" ::"r"(
                target_ + offset_ + i * kWeightBytes / 4),
            "l"(sources_[i / 2] + uint32_t(depth_) / Format::kPieces * 2 +
                i % 2 * 4 * row_bytes(i / 2)),
            "r"(column_offset(i)), "r"(left), "l"(policy_)
            : "memory");
      }
      scales_.copy(own_scales_ + offset_, depth_, k_);
      depth_ += kBlockDepth<Format>;
      if (depth_ >= k_) {
        depth_ = 0;
        column_ += share_.strip_columns;
        columns_left_ -= share_.strip_columns;
        for (int half = 0; half < 2; ++half)
          sources_[half] += uint32_t(share_.strip_columns) * row_bytes(half);
        aim_scales();
      }
    } else {
      scales_.skip();
    }
    commit_copies();
    offset_ = offset_ == (stages_ - 1) * kStageBytes ? 0 : offset_ + kStageBytes;
  }

 private:
  static TK_DEVICE int warp() { return threadIdx.x / kWarpThreads; }
  static TK_DEVICE int lane() { return threadIdx.x % kWarpThreads; }
  static TK_DEVICE int depth_of(int vector) {
    return warp() * kWarpDepth<Format> + vector * kVectorDepth<Format>;
  }
  static TK_DEVICE int own_depth() { return depth_of(lane() % kLineVectors); }

  // From the column of a lane's first copy to that of copy i.
  TK_DEVICE int column_offset(int i) const {
    return i % 2 * 4 + i / 2 * (share_.strip_columns - 8);
  }

  TK_DEVICE uint64_t row_bytes(int half) const {
    return (half ? share_.lower : share_.upper).row_bytes;
  }

  // At the vectors that `take` gives.
  TK_DEVICE void aim_scales() {
    scales_.aim([this](int i) {
      const int own = column_ + lane() / 4 + i % 2 * (share_.strip_columns - 8);
      Place place{share_.upper, min(own, share_.end - 1), depth_of(i / 2 * 4 + lane() % 4)};
      if (i % 2) place.weight = share_.lower;
      return place;
    });
  }

  const Share& share_;
  int k_, stages_, column_, columns_left_, depth_ = 0;
  // Of the stage. At first 0, but not known to be uniform: with a cache hint and a uniform register
  // in its shared address, ptxas 13.0 makes cp.async an illegal instruction.
  uint32_t offset_ = threadIdx.y;
  uint32_t target_, fragments_[2], own_scales_;
  const char* sources_[2];  // of the lane in each half of the strip
  Scales scales_;
  uint64_t policy_;
};

}  // namespace tk::gemv
