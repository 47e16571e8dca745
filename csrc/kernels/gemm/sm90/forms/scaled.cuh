// Fusion::kScaled: FP8 operands with scales.
#pragma once

#include "kernels/gemm/sm90/columns.cuh"
#include "kernels/gemm/sm90/form.cuh"
#include "kernels/gemm/sm90/staging.cuh"

namespace tk::gemm {

// As `consume`, for K-major FP8. The tensor cores keep too few bits of such sums for a long K, so
// each stage is summed apart and then added in float32, while another warpgroup multiplies.
template <int kLeftRows, class Sums>
TK_DEVICE void consume_fp8(Pipeline& pipeline, const ConsumerView& view, Sums& sums,
                           int block_count) {
  using Instruction = Wgmma<uint8_t, Sums::kColumns, true, true>;
  constexpr int kStageBytes = (kLeftRows + Sums::kColumns) * kRowBytes;
  const uint32_t first_stage = view.address();
  Accumulator<1, Sums::kColumns> partial;
  partial.for_each([](float& value) { value = 0; });
  sums.for_each([](float& value) { value = 0; });
#pragma unroll 1
  for (int block = 0; block < block_count; ++block) {
    const uint32_t stage = first_stage + pipeline.stage() * (kStageBytes >> 4);
    const uint32_t left = stage + view.first_row * (kRowBytes >> 4);
    const uint32_t right = stage + kLeftRows * (kRowBytes >> 4);
    pipeline.wait_until_full();
#pragma unroll
    for (int i = 0; i < Sums::kBlocks; ++i) {
      partial.fence();
      cute::warpgroup_arrive();
#pragma unroll
      for (int step = 0; step < Instruction::kSteps; ++step) {
        Instruction::issue(partial.values[0], left + i * (kBlockBytes >> 4), right, step,
                           /*adds=*/step > 0);
      }
      cute::warpgroup_commit_batch();
      cute::warpgroup_wait<0>();
      partial.fence();
      if (i == Sums::kBlocks - 1) pipeline.release(pipeline.stage());
#pragma unroll
      for (int j = 0; j < Sums::kValuesPerBlock; ++j) sums.values[i][j] += partial.values[0][j];
    }
    pipeline.advance();
  }
}

struct Fp8Operands : DenseOperands<Major::kK, Major::kK> {
  static constexpr int kDepth = kRowBytes;
  static constexpr int kExtraBlocks = 1;

  static DType half_type(const GemmProblem& problem) {
    return scaled_half_type(problem.epilogue.out.dtype, problem.epilogue.bias.dtype);
  }

  template <class Block, int, class Callback>
  static TK_DEVICE void multiply(const Block&, const WarpOrigin&, Pipeline& pipeline,
                                 const ConsumerView& view, typename Block::Sums& sums, int,
                                 int count, Callback&&) {
    static_assert(Block::Tile::kKind == Kind::kCooperative,
                  "another warpgroup must multiply while one adds");
    consume_fp8<Block::Tile::kM>(pipeline, view, sums, count);
  }
};

struct ScaledEpilogue : DenseEpilogue {
  struct Params {
    Matrix row_scales, column_scales;
  };

  template <class AllParams>
  static void describe(AllParams& params, const Launch& launch) {
    DenseEpilogue::describe(params, launch);
    params.row_scales = launch.gemm.row_scales;
    params.column_scales = launch.gemm.column_scales;
  }

  template <class Block>
  class Warp;
};

struct ScaledForm : Form<kScaled, DenseScheduler, Fp8Operands, ScaledEpilogue> {};

template <class Block>
class ScaledEpilogue::Warp {
  using Element = typename Block::Element;
  using Sums = typename Block::Sums;

 public:
  TK_DEVICE Warp(const Block& block, WarpMemory memory)
      : params_(block.params), staging_(memory.buffers, params_.m, params_.n) {}

  TK_DEVICE void prepare(const WarpOrigin& origin, bool) {
    // The warp holds its rows' scales, one per lane.
    static_assert(Sums::kBlocks * kChunkRows <= kWarpThreads);
    const int lane = lane_index();
    const int row = origin.row + lane / kChunkRows * kWgmmaRows + lane % kChunkRows;
    row_scale_ = *params_.row_scales.template at<float>({}, min(row, params_.m - 1), 0);
    column_scales_.load(params_.column_scales, origin, params_.n);
    bias_.load(params_.epilogue.bias, origin, params_.n);
  }

  TK_DEVICE void run(Sums& sums, const WarpOrigin& origin) {
    const Epilogue& epilogue = params_.epilogue;
    if (origin.row >= params_.m || origin.column >= params_.n) return;
    scale_rows(sums);
    column_scales_.multiply(sums, DType::kFloat32);
    if (epilogue.bias) bias_.add_to(sums, epilogue.bias.dtype, 1, 1);
    const CUtensorMap* map = params_.out_is_aligned ? &params_.out_map : nullptr;
    if (epilogue.out.dtype == DType::kFloat32) {
      staging_.template store<float>(sums, epilogue.out, map, origin);
    } else {
      staging_.template store<Element>(sums, epilogue.out, map, origin);
    }
  }

 private:
  TK_DEVICE void scale_rows(Sums& sums) const {
#pragma unroll
    for (int block = 0; block < Sums::kBlocks; ++block) {
      const int upper = block * kChunkRows + lane_index() / 4;
      const float scales[] = {__shfl_sync(kAllLanes, row_scale_, upper),
                              __shfl_sync(kAllLanes, row_scale_, upper + 8)};
#pragma unroll
      for (int i = 0; i < Sums::kValuesPerBlock; ++i) sums.values[block][i] *= scales[i / 2 % 2];
    }
  }

  const typename Block::Params& params_;
  Staging<Sums, Block::kBuffers> staging_;
  float row_scale_;
  WarpColumns<Element, Sums> column_scales_, bias_;
};

}  // namespace tk::gemm
