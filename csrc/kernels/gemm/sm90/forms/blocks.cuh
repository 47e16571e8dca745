// Products of FP8 with a scale for each block (fp8/blocks.h). A stage is one block deep, and `b` is
// square, so a stage's sums are scaled by the instruction that adds them in float32.
#pragma once

#include "kernels/fp8/blocks.cuh"
#include "kernels/gemm/sm90/forms/gate.cuh"
#include "kernels/gemm/sm90/forms/grouped.cuh"
#include "kernels/gemm/sm90/forms/plain.cuh"

namespace tk::gemm {

static_assert(fp8::kBlock == kRowBytes);

// The scales of kCount rows, for four blocks.
template <int kCount>
struct ScaleWords {
  TK_DEVICE ScaleWords(const uint8_t* const (&rows)[kCount], unsigned block) {
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      words[i] = reinterpret_cast<const uint32_t*>(rows[i])[block / 4];
  }

  TK_DEVICE float scale(int row, unsigned block) const {
    return fp8::scale_of(__byte_perm(words[row], 0, 0x4440 | block % 4));
  }

  uint32_t words[kCount];
};

template <class Base, bool kGroupsAlongK = false>
struct BlockOperands : Base {
  struct Params : Base::Params {
    fp8::Blocks a_blocks, b_blocks;
    int scale_mask;  // gives the row of `a` that has a row's scales
  };
  static constexpr Major kA = Major::kK, kB = Major::kK;
  static constexpr int kDepth = fp8::kBlock, kColumnStep = fp8::kBlock, kExtraBlocks = 1;

  static DType half_type(const GemmProblem& problem) {
    const Epilogue& epilogue = problem.epilogue;
    const bool has_halves = epilogue.addend.dtype == DType::kFloat16;
    return has_halves ? DType::kFloat16 : scaled_half_type(epilogue.out.dtype, epilogue.bias.dtype);
  }

  template <class AllParams>
  static void describe(AllParams& params, Launch& launch) {
    Base::describe(params, launch);
    params.a_blocks = launch.gemm.a_blocks;
    params.scale_mask = launch.gemm.a_is_square ? -fp8::kBlock : -1;
    params.b_blocks = launch.gemm.b_blocks;
  }

  template <class Block, class Function>
  static TK_DEVICE void for_each_run(const Block& block, const WarpOrigin& origin, int first,
                                     int count, Function&& function) {
    Base::for_each_run(block, origin, first + start_of(block, origin), count, function);
  }

  template <class Block, int, class Callback>
  static TK_DEVICE void multiply(const Block& block, const WarpOrigin& origin, Pipeline& pipeline,
                                 const ConsumerView& view, typename Block::Sums& sums, int first,
                                 int count, Callback&&) {
    constexpr int kHalves = Block::Tile::kN / fp8::kBlock;
    sums.for_each([](float& value) { value = 0; });
    if (count == 0) return;
    const uint8_t* rows[2 + kHalves];
    find_scales(rows, block.params, origin);
    unsigned index = first + start_of(block, origin);
    const unsigned end = index + count;
    ScaleWords<2 + kHalves> scales(rows, index);
    Partial partial;
    partial.for_each([](float& value) { value = 0; });
#pragma unroll 1
    while (index < end) {
      const unsigned stop = min((index | 3) + 1, end);
      const ScaleWords<2 + kHalves> next(rows, min(stop, end - 1));
#pragma unroll 1
      do {
        add_stage<typename Block::Tile>(pipeline, view, sums, partial, scales, index);
      } while (++index < stop);
      scales = next;
    }
  }

 private:
  using Partial = Accumulator<1, fp8::kBlock>;

  // Groups along K start on whole blocks.
  template <class Block>
  static TK_DEVICE int start_of(const Block& block, const WarpOrigin& origin) {
    if constexpr (kGroupsAlongK) return block.table.starts[origin.batch.inner] / kDepth;
    return 0;
  }

  // Those of the thread's two rows of `a`, and then of each half of the tile's rows of `b`.
  template <int kCount, class AllParams>
  static TK_DEVICE void find_scales(const uint8_t* (&rows)[kCount], const AllParams& params,
                                    const WarpOrigin& origin) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int row = min(origin.row + 8 * i + lane_index() / 4, params.m - 1);
      rows[i] = params.a_blocks.scales(row & params.scale_mask);
    }
#pragma unroll
    for (int half = 0; half < kCount - 2; ++half) {
      const int row = Base::kRightMatrices == 2
                          ? min(origin.column, params.n - 1) + half * params.n
                          : min(origin.column + half * fp8::kBlock, params.n - 1);
      rows[2 + half] = params.b_blocks.scales(row, origin.batch.inner);
    }
  }

  // The tensor cores keep too few bits for longer sums. While a warpgroup adds, the other
  // multiplies.
  template <class Tile, class Sums, int kCount>
  static TK_DEVICE void add_stage(Pipeline& pipeline, const ConsumerView& view, Sums& sums,
                                  Partial& partial, const ScaleWords<kCount>& scales,
                                  unsigned index) {
    using Instruction = Wgmma<uint8_t, fp8::kBlock, true, true>;
    static_assert(Tile::kKind == Kind::kCooperative && Sums::kBlocks == 1);
    const uint32_t stage = view.address() + pipeline.stage() * (Tile::kStageBytes >> 4);
    const uint32_t left = stage + view.first_row * (kRowBytes >> 4);
    pipeline.wait_until_full();
#pragma unroll
    for (int half = 0; half < kCount - 2; ++half) {
      const uint32_t right = stage + (Tile::kM + half * fp8::kBlock) * (kRowBytes >> 4);
      partial.fence();
      cute::warpgroup_arrive();
#pragma unroll
      for (int step = 0; step < Instruction::kSteps; ++step) {
        Instruction::issue(partial.values[0], left, right, step, /*adds=*/step > 0);
      }
      cute::warpgroup_commit_batch();
      const float shared = scales.scale(2 + half, index);
      const float factors[] = {shared * scales.scale(0, index), shared * scales.scale(1, index)};
      cute::warpgroup_wait<0>();
      partial.fence();
      if (half == kCount - 3) pipeline.release(pipeline.stage());
      float* totals = sums.values[0] + half * Partial::kValuesPerBlock;
#pragma unroll
      for (int i = 0; i < Partial::kValuesPerBlock; ++i) {
        totals[i] = fmaf(factors[i / 2 % 2], partial.values[0][i], totals[i]);
      }
    }
    pipeline.advance();
  }
};

// The main loop has no registers to spare for what `prepare` loads.
template <class Eager>
struct UnpreparedEpilogue : Eager {
  static constexpr bool kTakesRowSums = false;

  template <class Block>
  struct Warp : Eager::template Warp<Block> {
    using Base = typename Eager::template Warp<Block>;
    using Base::Base;

    TK_DEVICE void prepare(const WarpOrigin&, bool) {}

    TK_DEVICE void run(typename Block::Sums& sums, const WarpOrigin& origin) {
      Base::prepare(origin, true);
      Base::run(sums, origin);
    }
  };
};

// An MLP's hidden layer and its pre-activation, rounded to blocks. A tile is two blocks wide: the
// gate's and `up`'s, or else two that follow each other. The bias is float32.
struct HiddenEpilogue : DenseEpilogue {
  struct Params {
    fp8::Blocks hidden, saved;
  };

  template <class AllParams>
  static void describe(AllParams& params, const Launch& launch) {
    const auto encode = [&](CUtensorMap& map, const fp8::Blocks& matrix) {
      const Matrix values{matrix.data, DType::kFloat8, matrix.row_stride, 1};
      return launch.describe_output(map, values, int64_t{matrix.blocks} * fp8::kBlock);
    };
    params.out_is_aligned = encode(params.out_map, params.hidden = launch.gemm.hidden_blocks);
    encode(params.preactivation_map, params.saved = launch.gemm.saved_blocks);
  }

  template <class Block>
  class Warp;
};

template <class Block>
class HiddenEpilogue::Warp {
  using Sums = typename Block::Sums;

 public:
  TK_DEVICE Warp(const Block& block, WarpMemory memory)
      : params_(block.params), buffers_(memory.buffers) {}

  TK_DEVICE void prepare(const WarpOrigin&, bool) {}

  TK_DEVICE void run(Sums& sums, const WarpOrigin& origin) {
    if (origin.row >= params_.m || origin.column >= params_.n) return;
    if (params_.epilogue.bias) add_bias(sums, origin);
    float *first = sums.values[0], *second = first + kValues;
    const WarpOrigin next = origin.moved(0, kIsGated ? params_.n : fp8::kBlock);
    const bool has_next = kIsGated ? origin.is_own() : next.column < params_.n;
    if (params_.saved) {
      send(first, params_.saved, params_.preactivation_map, origin);
      if (has_next) send(second, params_.saved, params_.preactivation_map, next);
    }
    dispatch_activation_or_identity<__nv_bfloat16>(params_.epilogue.activation, [&](auto function) {
#pragma unroll
      for (int i = 0; i < (kIsGated ? 1 : 2) * kValues; ++i) {
        first[i] = function.value(first[i]) * (kIsGated ? second[i] : 1);
      }
    });
    send(first, params_.hidden, params_.out_map, origin);
    if (!kIsGated && has_next) send(second, params_.hidden, params_.out_map, next);
  }

 private:
  static_assert(Sums::kColumns == 2 * fp8::kBlock);
  static constexpr bool kIsGated = Block::Operands::kRightMatrices == 2;
  static constexpr int kValues = Sums::kValuesPerBlock / 2;

  TK_DEVICE void add_bias(Sums& sums, const WarpOrigin& origin) const {
    const Matrix& bias = params_.epilogue.bias;
    WarpColumns<__nv_bfloat16, Sums> columns;
    if constexpr (kIsGated) {
      columns.template load_part<0, 2>(bias, origin, params_.n);
      columns.template load_part<1, 2>(bias, origin.moved(0, params_.n), 2 * params_.n);
    } else {
      columns.load(bias, origin, params_.n);
    }
    columns.add_to(sums, DType::kFloat32, 1, 1);
  }

  TK_DEVICE void send(const float* values, const fp8::Blocks& matrix, const CUtensorMap& map,
                      const WarpOrigin& corner) {
    if (!corner.is_own()) return;
    const int lane = lane_index();
    const Chunk<uint8_t> chunk{buffers_ + next_buffer_++ % Block::kBuffers * kChunkBytes, lane};
    wait_for_stores<Block::kBuffers - 1>();
#pragma unroll
    for (int lower = 0; lower < 2; ++lower) {
      const float* own = values + 2 * lower;
      float peak = 0;
#pragma unroll
      for (int i = 0; i < kValues / 2; ++i) {
        peak = fp8::larger_magnitude(peak, own[i / 2 * 4 + i % 2]);
      }
      const fp8::Scale scale = fp8::Scale::of<4>(peak);
      const int row = 8 * lower + lane / 4;
#pragma unroll
      for (int i = 0; i < kValues; i += 4) {
        *reinterpret_cast<uint16_t*>(chunk.at(row, 2 * i) + lane % 4 * 2) =
            scale.round(own[i], own[i + 1]);
      }
      if (lane % 4 == 0 && corner.row + row < params_.m) {
        fp8::store_scale(matrix, corner.row + row, corner.column / fp8::kBlock, scale.exponent);
      }
    }
    cute::tma_store_fence();
    __syncwarp();
    if (cute::elect_one_sync()) {
      cute::SM90_TMA_STORE_4D::copy(&map, chunk.buffer, corner.column, corner.row, 0, 0);
    }
    cute::tma_store_arrive();
  }

  const typename Block::Params& params_;
  uint8_t* buffers_;
  unsigned next_buffer_ = 0;
};

using DenseBlocks = BlockOperands<DenseOperands<>>;

struct BlockForm : Form<kBlocks, DenseScheduler, DenseBlocks, UnpreparedEpilogue<PlainEpilogue>> {};
struct BlockHiddenForm : Form<kFusedBlocks, DenseScheduler, DenseBlocks, HiddenEpilogue> {};
struct BlockGateForm
    : Form<kFusedBlocks, DenseScheduler, BlockOperands<StackedOperands>, HiddenEpilogue> {};
struct BlockRowsForm
    : Form<kGroupedBlocks, RowGroupScheduler, DenseBlocks, UnpreparedEpilogue<GroupEpilogue>> {};
struct BlockDepthForm : Form<kGroupedBlocks, DepthGroupScheduler,
                             BlockOperands<DenseOperands<>, true>, StoreEpilogue> {};

}  // namespace tk::gemm
