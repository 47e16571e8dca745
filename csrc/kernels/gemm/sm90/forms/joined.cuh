// Fusion::kSharedInput and kSharedOutput: the parts lie side by side along N, or along K.
#pragma once

#include "kernels/gemm/sm90/columns.cuh"
#include "kernels/gemm/sm90/form.cuh"
#include "kernels/gemm/sm90/staging.cuh"

namespace tk::gemm {

struct PartScheduler : DenseScheduler {
  template <class Block>
  static TK_DEVICE WarpOrigin origin(const Block& block, int tile) {
    const TilePosition position = block.params.schedule.order.position(tile);
    const int row = block.row_at(position), column = block.column_at(position);
    const int index = block.params.part_at(column);
    const Part& part = block.params.parts[index];
    return pulled_inside(block, position.batch, row, column - part.first_column, part.n, index);
  }
};

struct PartOperands : DenseOperands<> {
  using Params = Parts;
  using ForSkinny = JoinedSkinnyParams;

  template <class AllParams>
  static void describe(AllParams& params, Launch& launch) {
    params.part_count = launch.gemm.part_count;
    params.shares_output = launch.gemm.fusion == Fusion::kSharedOutput;
    int column = 0, block = 0;
    for (int i = 0; i < params.part_count; ++i) {
      const GemmProblem& problem = launch.gemm.parts[i];
      Part& part = params.parts[i];
      part.epilogue = problem.epilogue;
      part.n = problem.n;
      part.first_column = column;
      part.first_block = block;
      part.end_block = block + ceil_div(problem.k, kBlockK);
      if (params.shares_output) {
        block = part.end_block;
      } else {
        column += round_up(problem.n, launch.tile().n);
      }
      if (launch.a[i]) {
        params.a = launch.describe_a(part.a_map, i);
      } else {
        part.a_map = params.parts[0].a_map;
      }
      params.b = launch.describe_b(part.b_map, i);
    }
  }

  static TK_DEVICE void prefetch_descriptors(const Parts& params) {
#pragma unroll 1
    for (int index = 0; index < params.part_count; ++index) {
      cute::prefetch_tma_descriptor(&params.parts[index].a_map);
      cute::prefetch_tma_descriptor(&params.parts[index].b_map);
    }
  }

  template <class Block, class Function>
  static TK_DEVICE void for_each_run(const Block& block, const WarpOrigin& origin, int first,
                                     int count, Function&& function) {
    const Parts& params = block.params;
    const int end_part = params.shares_output ? params.part_count : origin.part + 1;
#pragma unroll 1
    for (int index = origin.part; index < end_part; ++index) {
      const Part& part = params.parts[index];
      const int start = max(first, part.first_block), end = min(first + count, part.end_block);
      function(block.a_loader(part.a_map, origin), block.b_loader(part.b_map, origin),
               start - part.first_block, end - start);
    }
  }
};

// The bias and the output are those of the tile's part.
struct PartEpilogue : DenseEpilogue {
  static void describe(Parts& params, const Launch& launch) {
    for (int i = 0; i < params.part_count; ++i) {
      Part& part = params.parts[i];
      part.out_is_aligned = launch.describe_output(part.out_map, part.epilogue.out, part.n);
    }
  }

  template <class Block>
  class Warp;
};

struct JoinedForm : Form<kJoined, PartScheduler, PartOperands, PartEpilogue> {};

template <class Block>
class PartEpilogue::Warp {
  using Element = typename Block::Element;
  using Sums = typename Block::Sums;

 public:
  TK_DEVICE Warp(const Block& block, WarpMemory memory)
      : params_(block.params), staging_(memory.buffers, params_.m, 0) {}

  TK_DEVICE void prepare(const WarpOrigin& origin, bool) {
    const Part& part = params_.parts[origin.part];
    bias_.load(part.epilogue.bias, origin, part.n);
  }

  TK_DEVICE void run(Sums& sums, const WarpOrigin& origin) {
    const Part& part = params_.parts[origin.part];
    if (origin.row >= params_.m || origin.column >= part.n) return;
    if (part.epilogue.bias) bias_.add_to(sums, part.epilogue.bias.dtype, 1, 1);
    staging_.set_columns(part.n);
    staging_.template store<Element>(sums, part.epilogue.out,
                                     part.out_is_aligned ? &part.out_map : nullptr, origin);
  }

 private:
  const typename Block::Params& params_;
  Staging<Sums, Block::kBuffers> staging_;
  WarpColumns<Element, Sums> bias_;
};

}  // namespace tk::gemm
