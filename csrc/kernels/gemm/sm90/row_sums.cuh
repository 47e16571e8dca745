// Adds up an operand's rows while they pass through shared memory, in warps of the producer's
// warpgroup that are otherwise idle. A bias gradient thus costs no traffic of its own.
//
// The operand is not K-major, so a line of 128 bytes holds one k of 64 rows. All the tiles that
// load the same rows divide them, since shared memory is slow to answer while the tensor cores read
// it.
#pragma once

#include "kernels/gemm/sm90/matrix_chunk.cuh"
#include "kernels/gemm/sm90/partials.cuh"

namespace tk::gemm {

// One warp's work on one piece of a tile. A lane has one vector of rows, at some of the depths.
template <class Element, class Tile>
class RowSummer {
 public:
  TK_DEVICE RowSummer(const PersistentParams& params, const WarpOrigin& origin, int warp)
      : params_(params) {
    const bool of_b = params.row_sums.of_b;
    const int tiles = of_b ? ceil_div(params.m, Tile::kM) : ceil_div(params.n, Tile::kN);
    const int tile = of_b ? origin.first_own_row / Tile::kM : origin.first_own_column / Tile::kN;
    const int vectors = (of_b ? Tile::kN : Tile::kM) / kWidth;
    shift_ = 2;
    while (min(tiles, vectors) * kHelperWarps << shift_ < vectors) ++shift_;
    const int first =
        tile < min(tiles, vectors) ? (warp * min(tiles, vectors) + tile) << shift_ : vectors;
    is_active_ = first < vectors;

    // Spare lanes repeat the last vector.
    const int vector = min(first + (lane_index() & ((1 << shift_) - 1)), vectors - 1);
    // With four vectors, lanes that are served together take depths that are swizzled apart.
    const int group = lane_index() >> shift_;
    const int depth = shift_ == 2 ? group % 2 * 4 + group / 2 : group;
    offset_ = (of_b ? Tile::kM * kRowBytes : 0) + vector / 8 * kBlockBytes + depth * kRowBytes +
              (vector % 8 ^ depth) * kVectorBytes;
    row_ = (of_b ? origin.column : origin.row) + vector * kWidth;
    const bool is_own = row_ >= (of_b ? origin.first_own_column : origin.first_own_row);
    if (!is_own || first + lane_index() != vector || group > 0) row_ = -1;
  }

  // A warp without rows still takes part: a stage is freed by a fixed number of warps.
  TK_DEVICE void add_stages(Pipeline& pipeline, const uint8_t* stages, int block_count) {
#pragma unroll 1
    for (int step = 0; step < block_count; ++step) {
      pipeline.wait_until_full();
      if (is_active_)
        add_stage(cute::cast_smem_ptr_to_uint(stages) + pipeline.stage() * Tile::kStageBytes);
      __syncwarp();
      pipeline.release(pipeline.stage());
      pipeline.advance();
    }
  }

  // The caller is number `warp` of the cluster's `warps` summing warps.
  TK_DEVICE void finish(const Work& work, int warp, int warps) {
    if (!is_active_) return;
    const WarpPartials<Sums> partials(params_.row_sum_partials, warp, warps);
    if (work.contributes) return partials.contribute(sums_, work.first_slot);
    partials.collect(sums_, work.first_slot, work.slot_count);
#pragma unroll 1
    for (int lanes = 1 << shift_; lanes < kWarpThreads; lanes *= 2) {
      sums_.for_each([&](float& sum) { sum += __shfl_xor_sync(kAllLanes, sum, lanes); });
    }

    const RowSums& out = params_.row_sums;
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      if (row_ < 0 || row_ + i >= (out.of_b ? params_.n : params_.m)) break;
      const float sum = params_.alpha * sums_.values[0][i];
      if (out.dtype == DType::kFloat32) {
        float& total = static_cast<float*>(out.data)[(row_ + i) * out.stride];
        total = out.accumulates ? total + sum : sum;
      } else {
        static_cast<Element*>(out.data)[(row_ + i) * out.stride] = static_cast<Element>(sum);
      }
    }
  }

 private:
  static constexpr int kWidth = kVectorBytes / kOperandBytes;
  static constexpr int kLoads = 4;  // in flight, each 16 lines after the last
  static_assert(std::max(Tile::kM, Tile::kN) <= kHelperWarps * 16 * kWidth);
  using Sums = Accumulator<1, 2 * kWidth>;

  TK_DEVICE void add_stage(uint32_t stage) {
#pragma unroll 1
    for (int line = 0; line < kBlockK / kLoads; line += kWarpThreads >> shift_) {
      const uint32_t address = stage + (offset_ ^ line % 8 * kVectorBytes) + line * kRowBytes;
      uint32_t pairs[kLoads][4];
#pragma unroll
      for (int i = 0; i < kLoads; ++i) {
        asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
                     : "=r"(pairs[i][0]), "=r"(pairs[i][1]), "=r"(pairs[i][2]), "=r"(pairs[i][3])
                     : "r"(address + i * (kBlockBytes / kLoads))
                     : "memory");
      }
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        // Added among themselves first, so that the long sum is rounded less often.
        float2 sum = unpack_pair<Element>(pairs[0][j]);
#pragma unroll
        for (int i = 1; i < kLoads; ++i) {
          const float2 pair = unpack_pair<Element>(pairs[i][j]);
          sum = {sum.x + pair.x, sum.y + pair.y};
        }
        sums_.values[0][2 * j] += sum.x;
        sums_.values[0][2 * j + 1] += sum.y;
      }
    }
  }

  const PersistentParams& params_;
  int shift_;  // the warp has 2^shift_ vectors: 4, 8 or 16
  bool is_active_;
  int offset_;  // of the lane's first vector in a stage
  int row_;     // the first that the lane writes, or negative
  Sums sums_{};
};

}  // namespace tk::gemm
