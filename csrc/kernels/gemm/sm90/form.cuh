// A form is one use of the persistent kernel. Its three parts combine freely:
//
//   Scheduler  which tiles there are, and where each lies
//   Operands   how a tile's stages are loaded and multiplied
//   Epilogue   what becomes of the accumulators
//
// Each adds its `Params` to the kernel's, and fills them on the host in `describe`. The dense parts
// here list all that one can decide, so another derives from them and hides what it changes.
#pragma once

#include "kernels/gemm/sm90/launch.cuh"
#include "kernels/gemm/sm90/matrix_chunk.cuh"

namespace tk::gemm {

template <FormBit kFormBit, class SchedulerPart, class OperandsPart, class EpiloguePart>
struct Form {
  static constexpr FormBit kBit = kFormBit;
  using Scheduler = SchedulerPart;
  using Operands = OperandsPart;
  using Epilogue = EpiloguePart;

  struct Params : PersistentParams, Scheduler::Params, Operands::Params, Epilogue::Params {};
  static_assert(sizeof(Params) <= 4096, "the limit on a kernel's parameters");
};

// What the parts know of their thread block.
template <class ElementType, class TileType, class Form>
struct Block {
  using Element = ElementType;
  using Tile = TileType;
  using Params = typename Form::Params;
  using Scheduler = typename Form::Scheduler;
  using Operands = typename Form::Operands;
  using Sums = Accumulator<Tile::kM / Tile::kWarpgroupsPerTile / kWgmmaRows, Tile::kN>;

  static constexpr int kOutputColumns = Tile::kN / Operands::kRightMatrices;
  // A scheduler's table takes the place of further staging buffers.
  static constexpr int kBuffers =
      std::is_empty_v<typename Scheduler::Table> ? Tile::kStagingBuffers : 1;

  const Params& params;
  typename Scheduler::Table& table;

  TK_DEVICE int cluster_size() const { return params.cluster_m * params.cluster_n; }
  // A cluster's sides are 1 or 2, and its ranks run along M first.
  TK_DEVICE int rank_m() const { return cute::block_rank_in_cluster() & (params.cluster_m - 1); }
  TK_DEVICE int rank_n() const { return cute::block_rank_in_cluster() >> (params.cluster_m - 1); }

  TK_DEVICE int columns() const {
    return Operands::kMayBeTrimmed ? params.columns : kOutputColumns;
  }

  // Of the block's tile within a cluster's.
  TK_DEVICE int row_at(const TilePosition& position) const {
    return (position.row * params.cluster_m + rank_m()) * Tile::kM;
  }
  TK_DEVICE int column_at(const TilePosition& position) const {
    return (position.column * params.cluster_n + rank_n()) * columns();
  }

  // Forms that have only one layout get only its code.
  TK_DEVICE OperandLayout a_layout() const { return known(params.a, Operands::kA); }
  TK_DEVICE OperandLayout b_layout() const { return known(params.b, Operands::kB); }

  TK_DEVICE Sharing a_sharing() const {
    const uint16_t same_rows = (1 | 1 << params.cluster_m) << rank_m();
    return {params.cluster_n, rank_n(), same_rows};
  }

  TK_DEVICE Sharing b_sharing() const {
    const uint16_t same_columns = 0b11 << 2 * rank_n();
    return {params.cluster_m, rank_m(), same_columns};
  }

  TK_DEVICE TileLoader<Tile::kM, Operands::kDepth> a_loader(const CUtensorMap& map,
                                                            const WarpOrigin& origin,
                                                            int first_depth = 0) const {
    return {map, a_layout(), a_sharing(), origin.row, origin.batch, first_depth};
  }

  TK_DEVICE TileLoader<kOutputColumns, Operands::kDepth> b_loader(const CUtensorMap& map,
                                                                  const WarpOrigin& origin,
                                                                  int first_depth = 0) const {
    return {map, b_layout(), b_sharing(), origin.column, origin.batch, first_depth, columns()};
  }

  // Whether TMA may store a warp's rows. It knows only where the whole matrix ends.
  TK_DEVICE bool suits_maps(const WarpOrigin& origin, int row_end) const {
    return !Scheduler::kIsRagged ||
           origin.row + (Sums::kBlocks - 1) * kWgmmaRows + kChunkRows <= row_end;
  }

 private:
  static TK_DEVICE OperandLayout known(OperandLayout layout, Major major) {
    layout.k_major = reads_along_k(major, layout.k_major);
    return layout;
  }
};

// The tiles of the host's TileSchedule.
struct DenseScheduler {
  struct Params {};
  struct Table {};  // in shared memory
  // Whether only the device knows how many tiles there are, and how many rows each has.
  static constexpr bool kIsRagged = false;

  static void describe(PersistentParams& params, Launch& launch) {
    launch.describe_schedule(params);
  }

  // For the whole block.
  template <class Block>
  static TK_DEVICE void fill_table(const Block&) {}

  template <class Block>
  static TK_DEVICE int job_count(const Block& block) {
    return block.params.schedule.jobs();
  }

  template <class Block>
  static TK_DEVICE Work work(const Block& block, int index) {
    return block.params.schedule.work(index);
  }

  template <class Block>
  static TK_DEVICE WarpOrigin origin(const Block& block, int tile) {
    const TilePosition position = block.params.schedule.order.position(tile);
    const int row = block.row_at(position);
    return pulled_inside(block, position.batch, row, block.column_at(position), block.params.n);
  }

  // Where the rows end that the tile at `origin` may store.
  template <class Block>
  static TK_DEVICE int row_end(const Block& block, const WarpOrigin&) {
    return block.params.m;
  }

 protected:
  template <class Block>
  static TK_DEVICE WarpOrigin pulled_inside(const Block& block, int batch, int row, int column,
                                            int n, int part = 0) {
    return {block.params.batch_index(batch),
            pull_inside(row, Block::Tile::kM, block.params.m, kChunkRows),
            pull_inside(column, block.columns(), n, Block::Operands::kColumnStep),
            row,
            column,
            part};
  }
};

// Two half-precision matrices.
template <Major kMajorOfA = Major::kAny, Major kMajorOfB = Major::kAny>
struct DenseOperands {
  struct Params {};
  using ForSkinny = SkinnyParams;
  static constexpr Major kA = kMajorOfA, kB = kMajorOfB;
  static constexpr bool kMayBeCopied = true;
  static constexpr bool kMayBeTrimmed = false;
  static constexpr bool kGathers = false;            // whether a `Gatherer` loads the left tile
  static constexpr int kDepth = kBlockK;             // elements of K in a stage
  static constexpr int kRightMatrices = 1;           // that share a tile's columns
  static constexpr int kColumnStep = kChunkColumns;  // on which a tile may start
  static constexpr int kExtraBlocks = 0;             // of accumulators, beside the tile's

  // The epilogue's.
  static DType half_type(const GemmProblem& problem) { return problem.a.dtype; }

  template <class AllParams>
  static void describe(AllParams& params, Launch& launch) {
    params.a = launch.describe_a(params.a_map, 0);
    params.b = launch.describe_b(params.b_map, 0);
  }

  static TK_DEVICE void prefetch_descriptors(const PersistentParams& params) {
    cute::prefetch_tma_descriptor(&params.a_map);
    cute::prefetch_tma_descriptor(&params.b_map);
  }

  // Calls function(left loader, right loader, first block, block count) for the K blocks of a tile
  // from `first` on, once for each pair of operands that they lie in.
  template <class Block, class Function>
  static TK_DEVICE void for_each_run(const Block& block, const WarpOrigin& origin, int first,
                                     int count, Function&& function) {
    function(block.a_loader(block.params.a_map, origin), block.b_loader(block.params.b_map, origin),
             first, count);
  }

  // As `consume`.
  template <class Block, int kIdleBlocks, class Callback>
  static TK_DEVICE void multiply(const Block&, const WarpOrigin&, Pipeline& pipeline,
                                 const ConsumerView& view, typename Block::Sums& sums,
                                 int /*first*/, int count, Callback&& when_issued) {
    consume<typename Block::Element, Block::Tile::kM, kIdleBlocks>(pipeline, view, sums, count,
                                                                   when_issued);
  }
};

// The same, with a main loop for each trim.
template <Major kMajor>
struct TrimmedOperands : DenseOperands<kMajor, kMajor> {
  static constexpr bool kMayBeTrimmed = true;

  template <class Block, int kIdleBlocks, int kTrim = kMostTrim, class Callback>
  static TK_DEVICE void multiply(const Block& block, const WarpOrigin& origin, Pipeline& pipeline,
                                 const ConsumerView& view, typename Block::Sums& sums, int first,
                                 int count, Callback&& when_issued) {
    using Element = typename Block::Element;
    using Tile = typename Block::Tile;
    if constexpr (kTrim == 0) {
      consume<Element, Tile::kM, kIdleBlocks>(pipeline, view, sums, count, when_issued);
    } else if (block.columns() == Tile::kN - kTrim) {
      sums.for_each([](float& value) { value = 0; });
      consume_with<Wgmma<Element, Tile::kN - kTrim, true, true>, Tile::kM, Block::Sums::kBlocks>(
          pipeline, view, sums, count, when_issued);
    } else {
      multiply<Block, kIdleBlocks, kTrim - kTrimStep>(block, origin, pipeline, view, sums, first,
                                                      count, when_issued);
    }
  }
};

// An epilogue also has `template <class Block> class Warp`, which each consumer warp makes from the
// block and its WarpMemory:
//
//   prepare(origin, will_run)  before the main loop, starts the reads whose latency that can hide
//   run(sums, origin)          finishes the warp's rows; under split-K, only in a tile's last piece
struct DenseEpilogue {
  struct Params {};
  static constexpr bool kTakesRowSums = false;

  static void describe(PersistentParams& params, const Launch& launch) {
    const Epilogue& epilogue = launch.first.epilogue;
    params.out_is_aligned =
        launch.describe_output(params.out_map, epilogue.out, params.n, epilogue.out_is_padded);
    params.preactivation_is_aligned =
        launch.describe_output(params.preactivation_map, epilogue.preactivation, params.n);
    params.accumulates = params.out_is_aligned && epilogue.accumulates();
    if (params.accumulates) params.epilogue.addend = {};
    // A part of a vector is read as a whole one, which may end past the tensor.
    params.addend_is_aligned = has_whole_vectors(params.epilogue.addend, params.n);
  }
};

}  // namespace tk::gemm
