// Groups whose sizes only the device knows.
#pragma once

#include "kernels/common/launch.cuh"
#include "kernels/gemm/plan/tiles.h"
#include "kernels/gemm/problem.h"
#include "kernels/sm90/warp.cuh"

namespace tk::gemm {

struct GroupParams {
  Groups groups;
  int rows;  // that the groups divide
  int swizzle;
};

// In shared memory. After the given groups comes one more, of the rows that they leave.
struct GroupTable {
  int starts[kMaxGroups + 2];
  // For groups along M, whose row tiles are numbered through.
  int first_tiles[kMaxGroups + 2];

  // For the whole block. A row tile has `tile_rows` rows.
  TK_DEVICE void fill(const GroupParams& params, int tile_rows) {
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
  TK_DEVICE int blocks(int group, int depth) const { return ceil_div(size(group), depth); }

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

 private:
  static TK_DEVICE int64_t given_end(const Groups& groups, int group) {
    const int64_t index = group * groups.stride;
    return groups.dtype == DType::kInt64 ? static_cast<const int64_t*>(groups.ends)[index]
                                         : static_cast<const int32_t*>(groups.ends)[index];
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

}  // namespace tk::gemm
