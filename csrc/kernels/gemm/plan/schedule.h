// Which worker, a persistent cluster, computes which part of the output.
//
// Workers take whole tiles in rounds. When the last round would leave many idle, its tiles are
// split along K: each into `splits` equal pieces with a worker of their own, plus a shorter
// remainder. The workers left over become helpers and take several remainders each. Unlike in
// stream-K, all tiles are split at the same depths, so workers that share an operand still read it
// together.
//
// A job is a whole tile, an equal piece, or a helper's remainders. The job with a tile's last equal
// piece adds the others in a fixed order. It waits only for jobs with lower numbers, which never
// wait. So any worker may take any job, in their order, and the grid need not be resident at once.
#pragma once

#include <algorithm>

#include "kernels/gemm/plan/config.h"
#include "kernels/gemm/problem.h"

namespace tk::gemm {

struct Extents {
  int64_t m, n, k, batch;
};

struct Work {
  int tile;  // negative when the worker is done
  int first_block, block_count;
  // Slots for partial sums: the one to write if `contributes`, else those to add.
  int first_slot, slot_count;
  bool contributes;
};

struct TilePosition {
  int row, column, batch;  // in cluster tiles
};

// Every other band of rows runs backwards, so that it starts on the columns that are still in L2.
TK_HOST_DEVICE int column_in_band(int band_index, int step, int columns) {
  return band_index % 2 == 0 ? step : columns - 1 - step;
}

// Tiles run down the columns of a band of rows, one band after the other.
class TileOrder {
 public:
  TileOrder() = default;
  TileOrder(const Extents& extents, const Config& config)
      : rows_(ceil_div(extents.m, config.tile().m * config.cluster_m)),
        columns_(ceil_div(extents.n, config.columns() * config.cluster_n)),
        count_(extents.batch * rows_ * columns_),
        band_(std::min(config.swizzle, rows_)),
        last_band_((rows_ - 1) % band_.value() + 1),
        per_band_(band_.value() * columns_),
        per_batch_(rows_ * columns_) {}

  TK_HOST_DEVICE int count() const { return count_; }
  TK_HOST_DEVICE int columns() const { return columns_; }

  TK_HOST_DEVICE TilePosition position(int tile) const {
    const int in_batch = per_batch_.remainder(tile);
    const int band_index = per_band_.quotient(in_batch), in_band = per_band_.remainder(in_batch);
    const int first_row = band_index * band_.value();
    const Divisor height = rows_ - first_row < band_.value() ? last_band_ : band_;
    const int column = column_in_band(band_index, height.quotient(in_band), columns_);
    return {first_row + height.remainder(in_band), column, per_batch_.quotient(tile)};
  }

 private:
  int rows_, columns_, count_;
  Divisor band_, last_band_, per_band_, per_batch_;
};

// Where piece number `piece` starts when `blocks` are divided evenly.
TK_HOST_DEVICE int piece_start(int blocks, const Divisor& pieces, int piece) {
  return pieces.quotient(piece * blocks);  // below 64 * 2^25
}

struct TileSchedule {
  TileOrder order;
  int k_blocks;
  int workers;
  int whole_tiles, whole_rounds, split_tiles;
  int helpers, remainder_blocks;
  Divisor splits, by_split_tiles, by_workers;

  TileSchedule() = default;

  // The configuration's splits are reduced to what the problem and `available` workers allow.
  TileSchedule(const Extents& extents, const Config& config, int available)
      : order(extents, config), k_blocks(ceil_div(extents.k, kBlockK)) {
    const int last_round = order.count() % available;
    if (last_round > 0 && k_blocks > 0) {
      splits = Divisor(std::min({config.splits, available / last_round, k_blocks}));
    }
    helpers = config.remainders > 0 ? ceil_div(last_round, config.remainders) : 0;
    remainder_blocks = k_blocks / (splits.value() * config.remainders + 1);
    if (helpers == 0 || remainder_blocks == 0 ||
        last_round * splits.value() + helpers > available) {
      helpers = remainder_blocks = 0;
    }
    split_tiles = slots_per_tile() > 0 ? last_round : 0;
    by_split_tiles = Divisor(std::max(split_tiles, 1));
    whole_tiles = order.count() - split_tiles;
    workers = std::max(std::min(whole_tiles, available), jobs() - whole_tiles);
    by_workers = Divisor(workers);
    whole_rounds = ceil_div(whole_tiles, workers);
  }

  TK_HOST_DEVICE int slots_per_tile() const { return splits.value() - 1 + (helpers > 0); }
  int slots() const { return split_tiles * slots_per_tile(); }

  TK_HOST_DEVICE int jobs() const { return whole_tiles + split_tiles * splits.value() + helpers; }

  // A job's first work has its number for an index, and each further one `workers` more.
  TK_HOST_DEVICE bool job_goes_on(int index) const {
    return helpers > 0 && index >= whole_tiles && work(index + workers).tile >= 0;
  }

  TK_HOST_DEVICE Work work(int index) const {
    if (index < whole_tiles) return {index, 0, k_blocks, 0, 0, false};
    constexpr Work kDone{-1, 0, 0, 0, 0, false};
    if (split_tiles == 0) return kDone;

    const int split_step = by_workers.quotient(index - whole_tiles);
    const int worker = by_workers.remainder(index - whole_tiles);
    const int equal_blocks = k_blocks - remainder_blocks;
    const int last_piece = splits.value() - 1;
    if (worker < helpers) {
      const int tile = worker + split_step * helpers;
      if (tile >= split_tiles) return kDone;
      const int slot = tile * slots_per_tile() + last_piece;
      return {whole_tiles + tile, equal_blocks, remainder_blocks, slot, 1, true};
    }
    const int piece = by_split_tiles.quotient(worker - helpers);
    const int tile = by_split_tiles.remainder(worker - helpers);
    if (split_step > 0 || piece > last_piece) return kDone;
    const int first = piece_start(equal_blocks, splits, piece);
    const int count = piece_start(equal_blocks, splits, piece + 1) - first;
    const int slot = tile * slots_per_tile();
    if (piece < last_piece) return {whole_tiles + tile, first, count, slot + piece, 1, true};
    return {whole_tiles + tile, first, count, slot, slots_per_tile(), false};
  }
};

}  // namespace tk::gemm
