// One block lists the tiles, a thread for each sequence. The rows before the first offset and those
// after the last are two more sequences, in which no query sees a key. A second block scans the
// mask.
#include <cub/block/block_scan.cuh>

#include "kernels/attention/packing.h"
#include "kernels/common/launch.cuh"
#include "kernels/common/numeric.cuh"

namespace tk::attention {
namespace {

constexpr int kThreads = 512;

struct Params {
  Packing packing;
  int queries, keys, query_rows, key_rows;
  TileList query_tiles, key_tiles;
  const uint8_t* mask;
  int64_t mask_stride;
  uint8_t* states;
};

// Scans a pair, of queries and keys, over one round of sequences after another.
template <class Combine>
class RunningScan {
  using Scan = cub::BlockScan<int2, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;

 public:
  // Returns what all the earlier values combine to.
  TK_DEVICE int2 before(int2 value) {
    __shared__ typename Scan::TempStorage storage;
    const auto both = [](int2 a, int2 b) { return int2{Combine{}(a.x, b.x), Combine{}(a.y, b.y)}; };
    int2 of_round;
    Scan(storage).ExclusiveScan(value, value, total, both, of_round);
    total = both(total, of_round);
    __syncthreads();
    return value;
  }

  int2 total{0, 0};
};

TK_DEVICE void close(const TileList& list, int count) {
  for (int i = count + threadIdx.x; i < list.room; i += kThreads)
    list.tiles[i] = {0, 0, 0, 0, 0, -1};
}

TK_DEVICE void scan_mask(const Params& params) {
  for (int i = threadIdx.x; i * kBlockKeys < params.keys; i += kThreads) params.states[i] = kLive;
  __syncthreads();
  constexpr int kLoads = 16;
  for (int first = threadIdx.x; first < params.keys; first += kLoads * kThreads) {
    const auto key = [&](int i) { return min(first + i * kThreads, params.keys - 1); };
    uint8_t shown[kLoads];
#pragma unroll
    for (int i = 0; i < kLoads; ++i) shown[i] = params.mask[key(i) * params.mask_stride];
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      if (!shown[i]) params.states[key(i) / kBlockKeys] = kLive | kNeedsMask;
    }
  }
}

__global__ void __launch_bounds__(kThreads) list_tiles(const __grid_constant__ Params params) {
  const Packing& packing = params.packing;
  RunningScan<cuda::maximum<>> ends;
  RunningScan<cuda::std::plus<>> tiles;
  let_next_kernel_start();
  wait_for_previous_kernel();
  if (blockIdx.x == 1) return scan_mask(params);
  for (int first = 0; first < packing.sequences + 2; first += kThreads) {
    const int own = first + threadIdx.x;
    int2 end{params.queries, params.keys};
    if (own <= packing.sequences) {
      end = {packing.query_offsets.clamped(own, end.x), packing.key_offsets.clamped(own, end.y)};
    }
    const int2 start = ends.before(end);
    const int queries = max(end.x - start.x, 0), keys = max(end.y - start.y, 0);
    const int2 count{ceil_div(queries, params.query_rows), ceil_div(keys, params.key_rows)};
    const int2 place = tiles.before(count);
    const bool is_given = own > 0 && own <= packing.sequences;
    const int query_end = start.x + queries, key_end = start.y + keys;
    for (int i = 0; i < count.x; ++i) {
      params.query_tiles.tiles[place.x + i] = {query_end,           queries, key_end,
                                               is_given ? keys : 0, place.x, i};
    }
    for (int i = 0; i < count.y && params.key_tiles.room > 0; ++i) {
      params.key_tiles.tiles[place.y + i] = {
          query_end, is_given ? queries : 0, key_end, keys, place.x, i};
    }
  }
  close(params.query_tiles, tiles.total.x);
  close(params.key_tiles, tiles.total.y);
}

}  // namespace

PackedTiles::PackedTiles(const Problem& problem, int query_rows, int key_rows,
                         ScratchLayout& layout)
    : problem_(problem), query_rows_(query_rows), key_rows_(key_rows) {
  if (!problem.packing) return;
  const auto take = [&](int rows, int tile_rows) {
    const int room = problem.packing.most_tiles(rows, tile_rows);
    return TileList{layout.take<PackedTile>(room), room};
  };
  queries = take(problem.visibility.queries, query_rows);
  if (key_rows > 0) keys = take(problem.visibility.keys, key_rows);
  if (problem.mask) states_ = layout.take<uint8_t>(ceil_div(problem.visibility.keys, kBlockKeys));
}

MaskStates PackedTiles::launch(const Queue& queue) const {
  const Params params{problem_.packing,
                      problem_.visibility.queries,
                      problem_.visibility.keys,
                      query_rows_,
                      std::max(key_rows_, 1),
                      queries,
                      keys,
                      static_cast<const uint8_t*>(problem_.mask.data),
                      problem_.mask.column_stride,
                      states_};
  tk::launch<list_tiles>(queue, {problem_.mask ? 2 : 1, kThreads}, params);
  return {states_, 0, 0, 0, /*is_packed=*/true};
}

}  // namespace tk::attention
