// Fusion::kGroupedRows and kGroupedDepth. An origin's batch is its group.
#pragma once

#include "kernels/activation/functions.cuh"
#include "kernels/gemm/sm90/columns.cuh"
#include "kernels/gemm/sm90/form.cuh"
#include "kernels/gemm/sm90/group_table.cuh"
#include "kernels/gemm/sm90/staging.cuh"

namespace tk::gemm {

struct GroupScheduler : DenseScheduler {
  using Params = GroupParams;
  using Table = GroupTable;

  template <class AllParams>
  static void describe(AllParams& params, Launch& launch) {
    launch.describe_schedule(params);
    params.groups = launch.gemm.groups;
    params.rows = launch.gemm.fusion == Fusion::kGroupedDepth ? launch.first.k : launch.first.m;
    params.swizzle = launch.config().swizzle;
  }

  template <class Block>
  static TK_DEVICE void fill_table(const Block& block) {
    block.table.fill(block.params, Block::Tile::kM * block.params.cluster_m);
  }
};

// For groups along M. A group's tiles start on its first row, and are not pulled inside it.
struct RowGroupScheduler : GroupScheduler {
  static constexpr bool kIsRagged = true;

  template <class Block>
  static TK_DEVICE int job_count(const Block& block) {
    return tiles_before(block, block.params.groups.count + 1);
  }

  template <class Block>
  static TK_DEVICE Work work(const Block& block, int tile) {
    const bool is_left_over = tile >= tiles_before(block, block.params.groups.count);
    return {tile, 0, is_left_over ? 0 : block.params.schedule.k_blocks};
  }

  template <class Block>
  static TK_DEVICE WarpOrigin origin(const Block& block, int tile) {
    const TilePosition at = position(block, max(tile, 0));
    const int row = block.table.starts[at.batch] + block.row_at(at), column = block.column_at(at);
    const int inside =
        pull_inside(column, Block::kOutputColumns, block.params.n, Block::Operands::kColumnStep);
    return {{at.batch, 0}, row, inside, row, column};
  }

  template <class Block>
  static TK_DEVICE int row_end(const Block& block, const WarpOrigin& origin) {
    return block.table.starts[origin.batch.inner + 1];
  }

 private:
  template <class Block>
  static TK_DEVICE int tiles_before(const Block& block, int group) {
    return block.table.first_tiles[group] * block.params.schedule.order.columns();
  }

  // A group's tiles follow each other, so that those which read the same matrix run together. They
  // are ordered as TileOrder's are, but in bands of equal height, which the host cannot know to
  // make Divisors of.
  template <class Block>
  static TK_DEVICE TilePosition position(const Block& block, unsigned tile) {
    const GroupTable& table = block.table;
    const unsigned columns = block.params.schedule.order.columns();
    const int group = table.group_of(tile / columns, block.params.groups.count);
    const unsigned rows = max(table.first_tiles[group + 1] - table.first_tiles[group], 1);
    const unsigned band = ceil_div(rows, ceil_div(rows, block.params.swizzle));
    const unsigned in_group = tile - tiles_before(block, group);
    const unsigned band_index = in_group / (band * columns), in_band = in_group % (band * columns);
    const unsigned first_row = band_index * band, height = min(band, rows - first_row);
    const int row = first_row + in_band % height;
    return {row, column_in_band(band_index, in_band / height, columns), group};
  }
};

// For groups along K, each of which has a whole output.
struct DepthGroupScheduler : GroupScheduler {
  template <class Block>
  static TK_DEVICE Work work(const Block& block, int tile) {
    const TileOrder& order = block.params.schedule.order;
    if (tile < 0 || tile >= order.count()) return {-1};
    return {tile, 0, block.table.blocks(order.position(tile).batch, Block::Operands::kDepth)};
  }
};

// A plane of the maps starts on every row: see GroupTable::blocks.
struct DepthGroupOperands : DenseOperands<Major::kMN, Major::kMN> {
  static void describe(PersistentParams& params, Launch& launch) {
    const auto describe = [&](CUtensorMap& map, const OperandSource& source, int sharers) {
      const Matrix matrix = launch.prepare(source);
      if (source.outer_extent() == 0 || source.inner_extent() == 0) return OperandLayout{};
      const MapDimension each_row{source.outer_extent(), matrix.row_stride};
      encode_tensor_map(map, matrix.data, matrix.dtype, source.inner_extent(),
                        {each_row, each_row, {}}, kBlockK / sharers);
      return OperandLayout{false, {1, 0}};
    };
    params.a = describe(params.a_map, *launch.a[0], launch.config().cluster_n);
    params.b = describe(params.b_map, *launch.b[0], launch.config().cluster_m);
  }

  template <class Block, class Function>
  static TK_DEVICE void for_each_run(const Block& block, const WarpOrigin& origin, int first,
                                     int count, Function&& function) {
    const int group = origin.batch.inner;
    const WarpOrigin in_group = origin.in_plane(block.table.starts[group]);
    const int first_depth = block.table.size(group) - block.table.blocks(group, kDepth) * kDepth;
    function(block.a_loader(block.params.a_map, in_group, first_depth),
             block.b_loader(block.params.b_map, in_group, first_depth), first, count);
  }
};

// The group's bias, and an activation.
struct GroupEpilogue : DenseEpilogue {
  template <class Block>
  class Warp;
};

// Stores the products as they are.
struct StoreEpilogue : DenseEpilogue {
  template <class Block>
  class Warp;
};

struct GroupedRowsForm
    : Form<kGroupedRows, RowGroupScheduler, DenseOperands<Major::kK>, GroupEpilogue> {};
struct GroupedDepthForm
    : Form<kGroupedDepth, DepthGroupScheduler, DepthGroupOperands, StoreEpilogue> {};

template <class Block>
class GroupEpilogue::Warp {
  using Element = typename Block::Element;
  using Sums = typename Block::Sums;

 public:
  TK_DEVICE Warp(const Block& block, WarpMemory memory)
      : block_(block), params_(block.params), staging_(memory.buffers, 0, params_.n) {}

  TK_DEVICE void prepare(const WarpOrigin& origin, bool) {
    const int group = min(origin.batch.inner, params_.groups.count - 1);
    bias_.load(params_.epilogue.bias, origin.in_plane(group), params_.n);
  }

  TK_DEVICE void run(Sums& sums, const WarpOrigin& origin) {
    const Epilogue& epilogue = params_.epilogue;
    const int group = origin.batch.inner, end = Block::Scheduler::row_end(block_, origin);
    if (origin.row >= end || origin.column >= params_.n) return;
    // The rows that are left over stay zero, also through every activation.
    if (epilogue.bias && group < params_.groups.count) {
      bias_.add_to(sums, epilogue.bias.dtype, 1, 1);
    }
    const bool is_whole = block_.suits_maps(origin, end);
    staging_.set_rows(end);
    if (epilogue.preactivation) {
      const bool uses_map = is_whole && params_.preactivation_is_aligned;
      staging_.template store<Element>(sums, epilogue.preactivation,
                                       uses_map ? &params_.preactivation_map : nullptr,
                                       origin.in_plane(0));
    }
    dispatch_activation<Element>(epilogue.activation, [&](auto function) {
      sums.for_each([&](float& value) { value = function.value(value); });
    });
    staging_.template store<Element>(
        sums, epilogue.out, is_whole && params_.out_is_aligned ? &params_.out_map : nullptr,
        origin.in_plane(0));
  }

 private:
  const Block& block_;
  const typename Block::Params& params_;
  Staging<Sums, Block::kBuffers> staging_;
  WarpColumns<Element, Sums> bias_;
};

template <class Block>
class StoreEpilogue::Warp {
  using Element = typename Block::Element;
  using Sums = typename Block::Sums;

 public:
  TK_DEVICE Warp(const Block& block, WarpMemory memory)
      : params_(block.params), staging_(memory.buffers, params_.m, params_.n) {}

  TK_DEVICE void prepare(const WarpOrigin&, bool) {}

  TK_DEVICE void run(Sums& sums, const WarpOrigin& origin) {
    if (origin.row >= params_.m || origin.column >= params_.n) return;
    staging_.template store<Element>(sums, params_.epilogue.out,
                                     params_.out_is_aligned ? &params_.out_map : nullptr, origin);
  }

 private:
  const PersistentParams& params_;
  Staging<Sums, Block::kBuffers> staging_;
};

}  // namespace tk::gemm
