// The weights on their way to a warp.
#pragma once

#include "kernels/gemv/input.cuh"
#include "kernels/gemv/scales.cuh"

namespace tk::gemv {

// A stage of a ring is one cache line for each column of a strip. The halves of a strip are 8
// columns and the next 8, or with a gate the same 8 of both layers.
constexpr int kStripColumns = 16;
constexpr int kLineVectors = kCacheLineBytes / kVectorBytes;
constexpr int kStageVectors = kStripColumns * kLineVectors;
constexpr int kStageBytes = kWarps * kStageVectors * kVectorBytes;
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
 public:
  static constexpr int kScaleBytes = kThreads * ScaleRing<Format>::kLaneBytes;

  // `memory` has the weights of all stages, and then their scales.
  TK_DEVICE WeightRing(const Share& share, int k, int stages, char* memory)
      : share_(share), k_(k), stages_(stages), column_(share.first) {
    const int warp = threadIdx.x / kWarpThreads, lane = threadIdx.x % kWarpThreads;
    uint4* own = reinterpret_cast<uint4*>(memory) + warp * stages * kStageVectors;
    // Odd rows swap the halves of their line, against bank conflicts.
    const auto at = [&](int row, int vector) {
      return own + row * kLineVectors + (vector ^ row % 2 * 4);
    };
    row_ = lane / kLineVectors;
    own_depth_ = warp * kWarpDepth<Format> + lane % kLineVectors * kVectorDepth<Format>;
    target_ = shared_address(at(row_, lane % kLineVectors));
    for (int half = 0; half < 2; ++half) fragments_[half] = at(lane / 4, half * 4 + lane % 4);
    own_scales_ = memory + stages * kStageBytes + threadIdx.x * 4;
    // A weight is read once, and must not push the activations or the cache out of L2.
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy_));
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
      vectors[i] = fragments_[i / 2][stage_ * kStageVectors + i % 2 * kStageVectors / 2];
    }
    scales_.template read<4 * kThreads>(own_scales_ + stage_ * kScaleBytes, stages_ - 1, places(),
                                        scales);
    __syncwarp();
  }

  // Replaces that stage. What lies past the block's columns, or past K, is zero.
  TK_DEVICE void refill() {
    if (column_ < share_.end) {
      const int depth = depth_ + own_depth_, end = depth < k_ ? share_.end : 0;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const Weight& weight = i < 2 ? share_.upper : share_.lower;
        const uint32_t column = column_ + row_ + i % 2 * 4 + (i < 2 ? 0 : share_.strip_columns - 8);
        const char* source = weight.values + 2 * uint32_t(depth) / Format::kPieces +
                             uint64_t{column} * weight.row_bytes;
        asm volatile(
            "{ .reg .pred p; setp.ge.s32 p, %2, %3;"
            "  cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, p, %4; }" ::"r"(
                target_ + (stage_ * 4 + i) * kStageVectors * kVectorBytes / 4),
            "l"(source), "r"(column), "r"(end), "l"(policy_)
            : "memory");
      }
      scales_.template copy<4 * kThreads>(own_scales_ + stage_ * kScaleBytes, places());
      depth_ += kBlockDepth<Format>;
      if (depth_ >= k_) {
        depth_ = 0;
        column_ += share_.strip_columns;
      }
    } else {
      scales_.skip();
    }
    commit_copies();
    stage_ = stage_ + 1 == stages_ ? 0 : stage_ + 1;
  }

 private:
  // Of the vectors that `take` will give for the next stage to fill.
  TK_DEVICE auto places() const {
    return [this](int i) {
      const int warp = threadIdx.x / kWarpThreads, lane = threadIdx.x % kWarpThreads;
      const int column = column_ + lane / 4 + i % 2 * (share_.strip_columns - 8);
      const int depth =
          depth_ + warp * kWarpDepth<Format> + (i / 2 * 4 + lane % 4) * kVectorDepth<Format>;
      Place place{share_.upper, min(column, share_.end - 1), min(depth, k_ - 1)};
      if (i % 2) place.weight = share_.lower;
      return place;
    };
  }

  const Share& share_;
  int k_, stages_, column_, row_, own_depth_, depth_ = 0;
  // 0, but not known to be uniform. With a cache hint and a uniform register in its shared address,
  // ptxas 13.0 makes cp.async an illegal instruction.
  int stage_ = threadIdx.y;
  uint32_t target_;
  const uint4* fragments_[2];
  const char* own_scales_;
  ScaleRing<Format> scales_;
  uint64_t policy_;
};

}  // namespace tk::gemv
