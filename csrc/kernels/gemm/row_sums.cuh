// Adds up an operand's rows while they pass through shared memory, in warps of the producer's
// warpgroup that are otherwise idle. A bias gradient thus costs no traffic of its own.
//
// All the tiles that load the same rows divide them, in blocks of 64. A lane has two adjacent rows.
#pragma once

#include "kernels/gemm/chunk.cuh"
#include "kernels/gemm/partials.cuh"

namespace tk::gemm {

// One warp's work on one piece of a tile.
template <class Element, class Tile>
class RowSummer {
 public:
  TK_DEVICE RowSummer(const PersistentParams& params, const WarpOrigin& origin, int warp)
      : params_(params) {
    const bool of_b = params.row_sums.of_b;
    const int tiles = of_b ? ceil_div(params.m, Tile::kM) : ceil_div(params.n, Tile::kN);
    const int tile = of_b ? origin.first_own_row / Tile::kM : origin.first_own_column / Tile::kN;
    const int blocks = (of_b ? Tile::kN : Tile::kM) / kWgmmaRows;
    // A warp takes two blocks only where no other tile loads them.
    const int first = tiles == 1 ? warp * kMaxBlocks : warp * tiles + tile;
    count_ = tile < tiles ? min(blocks - first, tiles == 1 ? kMaxBlocks : 1) : 0;
    offset_ = (of_b ? Tile::kM * kRowBytes : 0) + first * kBlockBytes;
    row_ = (of_b ? origin.column : origin.row) + first * kWgmmaRows;
    first_own_row_ = of_b ? origin.first_own_column : origin.first_own_row;
  }

  // A warp without rows still takes part: a stage is freed by a fixed number of warps.
  TK_DEVICE void add_stages(Pipeline& pipeline, const uint8_t* stages, int block_count) {
    const bool k_major = params_.row_sums.of_b ? params_.b.k_major : params_.a.k_major;
    const uint32_t start = cute::cast_smem_ptr_to_uint(stages) + offset_;
#pragma unroll 1
    for (int step = 0; step < block_count; ++step) {
      pipeline.wait_until_full();
#pragma unroll 1
      for (int block = 0; block < count_; ++block) {
        const uint32_t address = start + pipeline.stage() * Tile::kStageBytes + block * kBlockBytes;
        const float2 sums = k_major ? add_along_lines(address) : add_across_lines(address);
        float* totals = sums_.values[0];
        if (block == 0) {
          totals[0] += sums.x;
          totals[1] += sums.y;
        } else {
          totals[2] += sums.x;
          totals[3] += sums.y;
        }
      }
      __syncwarp();
      pipeline.release(pipeline.stage());
      pipeline.advance();
    }
  }

  // The caller is number `warp` of the cluster's `warps` summing warps.
  TK_DEVICE void finish(const Work& work, int warp, int warps) {
    if (count_ <= 0) return;
    const WarpPartials<Sums> partials(params_.row_sum_partials, warp, warps);
    if (work.contributes) return partials.contribute(sums_, work.first_slot);
    partials.collect(sums_, work.first_slot, work.slot_count);

    const RowSums& out = params_.row_sums;
#pragma unroll
    for (int i = 0; i < 2 * kMaxBlocks; ++i) {
      const int row = row_ + i / 2 * kWgmmaRows + 2 * lane_index() + i % 2;
      if (i / 2 >= count_ || row < first_own_row_ || row >= (out.of_b ? params_.n : params_.m)) {
        continue;
      }
      const float sum = params_.alpha * sums_.values[0][i];
      if (out.dtype == DType::kFloat32) {
        float& total = static_cast<float*>(out.data)[row * out.stride];
        total = out.accumulates ? total + sum : sum;
      } else {
        static_cast<Element*>(out.data)[row * out.stride] = static_cast<Element>(sum);
      }
    }
  }

 private:
  static constexpr int kMaxBlocks = 2;
  static_assert(std::max(Tile::kM, Tile::kN) <= kSummingWarps * kMaxBlocks * kWgmmaRows);
  using Sums = Accumulator<1, 4 * kMaxBlocks>;

  static TK_DEVICE float2 load_pair(uint32_t address) {
    uint32_t bits;
    asm volatile("ld.shared.b32 %0, [%1];" : "=r"(bits) : "r"(address) : "memory");
    return unpack_pair<Element>(bits);
  }

  // A line of 128 bytes holds one k of all rows, and lines 8 apart are swizzled alike.
  static TK_DEVICE float2 add_across_lines(uint32_t block) {
    const int offset = 4 * lane_index();
    float2 sums{};
#pragma unroll 1
    for (int first = 0; first < 8; ++first) {
      const uint32_t address = block + first * kRowBytes + (offset ^ first * kVectorBytes);
#pragma unroll
      for (int line = 0; line < kBlockK; line += 8) {
        const float2 pair = load_pair(address + line * kRowBytes);
        sums = {sums.x + pair.x, sums.y + pair.y};
      }
    }
    return sums;
  }

  // A line holds one row, in any order. Each lane starts in a bank of its own.
  static TK_DEVICE float2 add_along_lines(uint32_t block) {
    const int lane = lane_index();
    float2 sums{};
#pragma unroll 4
    for (int word = 0; word < kRowBytes / 4; ++word) {
      const uint32_t address = block + 2 * lane * kRowBytes + 4 * (word ^ lane);
      const float2 upper = load_pair(address), lower = load_pair(address + kRowBytes);
      sums = {sums.x + (upper.x + upper.y), sums.y + (lower.x + lower.y)};
    }
    return sums;
  }

  const PersistentParams& params_;
  int count_;  // of blocks; may be negative
  int offset_, row_, first_own_row_;
  Sums sums_{};
};

}  // namespace tk::gemm
