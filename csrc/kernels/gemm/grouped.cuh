// What the persistent kernel needs for groups whose sizes only the device knows.
#pragma once

#include "kernels/common/launch.cuh"
#include "kernels/gemm/epilogue.cuh"

namespace tk::gemm {

// In shared memory. After the given groups comes one more, of the rows that they leave.
struct GroupTable {
  int starts[kMaxGroups + 2];
  // For groups along M, whose row tiles are numbered through.
  int first_tiles[kMaxGroups + 2];

  // For the whole block. A row tile has `tile_rows` rows.
  TK_DEVICE void fill(const GroupedParams& params, int tile_rows) {
    const Groups& groups = params.groups;
    wait_for_previous_kernel();
    for (int group = threadIdx.x; group <= groups.count; group += blockDim.x) {
      const int64_t end = group < groups.count ? given_end(groups, group) : params.rows;
      starts[group + 1] = min(max(end, int64_t{0}), int64_t{params.rows});
    }
    __syncthreads();
    if (threadIdx.x < kWarpThreads) {
      accumulate(groups.count + 1, tile_rows);
      if (threadIdx.x == 0) starts[0] = first_tiles[0] = 0;
    }
    __syncthreads();
  }

  TK_DEVICE int size(int group) const { return starts[group + 1] - starts[group]; }

  // Along K, a group's blocks end on its last row. The first may then start before the group, which
  // is outside the tensor map's plane of that group: TMA reads zeros there, not the neighbour's
  // rows.
  TK_DEVICE int blocks(int group) const { return ceil_div(size(group), kBlockK); }

  // The tiles of the groups before `group`, along M.
  TK_DEVICE int tiles_before(const GroupedParams& params, int group) const {
    return first_tiles[group] * params.schedule.order.columns();
  }

  TK_DEVICE int tile_count(const GroupedParams& params) const {
    return tiles_before(params, params.groups.count + 1);
  }

  // A group's tiles follow each other, so that those which read the same matrix run together. They
  // are ordered as TileOrder's are, but in bands of equal height, which the host cannot know to
  // make Divisors of. The position's batch is the group.
  TK_DEVICE TilePosition position_on_rows(const GroupedParams& params, unsigned tile) const {
    const unsigned columns = params.schedule.order.columns();
    const int group = group_of(tile / columns, params.groups.count);
    const unsigned rows = max(first_tiles[group + 1] - first_tiles[group], 1);
    const unsigned band = ceil_div(rows, ceil_div(rows, params.band));
    const unsigned in_group = tile - tiles_before(params, group);
    const unsigned band_index = in_group / (band * columns), in_band = in_group % (band * columns);
    const unsigned first_row = band_index * band, height = min(band, rows - first_row);
    const int row = first_row + in_band % height;
    return {row, column_in_band(band_index, in_band / height, columns), group};
  }

  TK_DEVICE Work work_on_rows(const GroupedParams& params, int tile) const {
    const bool is_left_over = tile >= tiles_before(params, params.groups.count);
    return {tile, 0, is_left_over ? 0 : params.schedule.k_blocks};
  }

  TK_DEVICE Work work_in_depth(const GroupedParams& params, int tile) const {
    if (tile < 0 || tile >= params.schedule.order.count()) return {-1};
    return {tile, 0, blocks(params.schedule.order.position(tile).batch)};
  }

 private:
  static TK_DEVICE int64_t given_end(const Groups& groups, int group) {
    const int64_t index = group * groups.stride;
    return groups.dtype == DType::kInt64 ? static_cast<const int64_t*>(groups.ends)[index]
                                         : static_cast<const int32_t*>(groups.ends)[index];
  }

  // The last group that starts at or before the tile; earlier ones that do are empty.
  TK_DEVICE int group_of(int row_tile, int count) const {
    int low = 0, high = count;
    while (low < high) {
      const int middle = (low + high + 1) / 2;
      if (first_tiles[middle] <= row_tile) {
        low = middle;
      } else {
        high = middle - 1;
      }
    }
    return low;
  }

  template <class Combine>
  static TK_DEVICE int scan(int value, Combine combine) {
#pragma unroll
    for (int distance = 1; distance < kWarpThreads; distance *= 2) {
      const int earlier = __shfl_up_sync(kAllLanes, value, distance);
      if (lane_index() >= distance) value = combine(value, earlier);
    }
    return value;
  }

  // For one warp: makes the ends rise, and counts the tiles.
  TK_DEVICE void accumulate(int count, int tile_rows) {
    int earlier_rows = 0, earlier_tiles = 0;
    for (int first = 0; first < count; first += kWarpThreads) {
      const int group = first + lane_index();
      const int given = max(group < count ? starts[group + 1] : 0, earlier_rows);
      const int end = scan(given, [](int x, int y) { return max(x, y); });
      const int previous_end = __shfl_up_sync(kAllLanes, end, 1);
      const unsigned rows = end - (lane_index() == 0 ? earlier_rows : previous_end);
      const int end_tile =
          earlier_tiles + scan(ceil_div(rows, tile_rows), [](int x, int y) { return x + y; });
      if (group < count) {
        starts[group + 1] = end;
        first_tiles[group + 1] = end_tile;
      }
      earlier_rows = __shfl_sync(kAllLanes, end, kWarpThreads - 1);
      earlier_tiles = __shfl_sync(kAllLanes, end_tile, kWarpThreads - 1);
    }
  }
};

// For groups along M. An origin's batch is its group.
template <class Element, class Sums, int kStagingBuffers>
class GroupEpilogue {
 public:
  TK_DEVICE GroupEpilogue(const GroupedParams& params, uint8_t* buffers, const GroupTable& groups)
      : params_(params), groups_(groups), staging_(buffers, 0, params.n) {}

  TK_DEVICE void prepare(const WarpOrigin& origin) {
    const int group = min(origin.batch.inner, params_.groups.count - 1);
    bias_.load(params_.epilogue.bias, origin.in_plane(group), params_.n);
  }

  TK_DEVICE void run(Sums& sums, const WarpOrigin& origin) {
    const Epilogue& epilogue = params_.epilogue;
    const int group = origin.batch.inner, end = groups_.starts[group + 1];
    if (origin.row >= end || origin.column >= params_.n) return;
    // The rows that are left over stay zero, also through every activation.
    if (epilogue.bias && group < params_.groups.count) {
      bias_.add_to(sums, epilogue.bias.dtype, 1, 1);
    }
    // TMA would write on into the next group.
    const bool is_whole = origin.row + (Sums::kBlocks - 1) * kWgmmaRows + kChunkRows <= end;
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
  const GroupedParams& params_;
  const GroupTable& groups_;
  Staging<Sums, kStagingBuffers> staging_;
  WarpColumns<Element, Sums> bias_;
};

// For groups along K, whose products are stored as they are.
template <class Element, class Sums, int kStagingBuffers>
class StoreEpilogue {
 public:
  TK_DEVICE StoreEpilogue(const PersistentParams& params, uint8_t* buffers)
      : params_(params), staging_(buffers, params.m, params.n) {}

  TK_DEVICE void prepare(const WarpOrigin&) {}

  TK_DEVICE void run(Sums& sums, const WarpOrigin& origin) {
    if (origin.row >= params_.m || origin.column >= params_.n) return;
    staging_.template store<Element>(sums, params_.epilogue.out,
                                     params_.out_is_aligned ? &params_.out_map : nullptr, origin);
  }

 private:
  const PersistentParams& params_;
  Staging<Sums, kStagingBuffers> staging_;
};

}  // namespace tk::gemm
