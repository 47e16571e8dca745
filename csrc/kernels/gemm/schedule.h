// Which worker, a persistent cluster, computes which part of the output.
//
// Workers take whole tiles in rounds. When the last round would leave many idle, its tiles are cut
// along K: each into `splits` equal pieces with a worker of their own, plus a shorter remainder.
// The workers left over become helpers and take several remainders each. Unlike in stream-K, all
// tiles are cut at the same depths, so workers that share an operand still read it together.
//
// The worker with a tile's last equal piece adds the other pieces in a fixed order. It waits only
// for lower-numbered workers, which never wait, so the grid need not be resident all at once.
#pragma once

#include <algorithm>

#include "kernels/gemm/config.h"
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

struct TileSchedule {
  int tiles_m, tiles_n, band;
  int k_blocks;
  int workers;
  int whole_tiles, cut_tiles;
  int splits;
  int helpers, remainder_blocks;

  TileSchedule() = default;

  // The configuration's cuts are reduced to what the problem and `available` workers allow.
  TileSchedule(const Extents& extents, const Config& config, int available)
      : tiles_m(ceil_div(extents.m, config.tile().m * config.cluster_m)),
        tiles_n(ceil_div(extents.n, config.tile().n * config.cluster_n)),
        band(std::min(config.band, tiles_m)),
        k_blocks(ceil_div(extents.k, kBlockK)) {
    const int tiles = static_cast<int>(extents.batch * tiles_m * tiles_n);
    const int last_round = tiles % available;
    splits = last_round == 0 ? 1 : std::min({config.splits, available / last_round, k_blocks});
    splits = std::max(splits, 1);
    helpers = config.helped > 0 ? ceil_div(last_round, config.helped) : 0;
    remainder_blocks = k_blocks / (splits * config.helped + 1);
    if (helpers == 0 || remainder_blocks == 0 || last_round * splits + helpers > available) {
      helpers = remainder_blocks = 0;
    }
    cut_tiles = slots_per_tile() > 0 ? last_round : 0;
    whole_tiles = tiles - cut_tiles;
    workers = std::max(std::min(whole_tiles, available), cut_tiles * splits + helpers);
  }

  TK_HOST_DEVICE int slots_per_tile() const { return splits - 1 + (helpers > 0); }
  TK_HOST_DEVICE int slots() const { return cut_tiles * slots_per_tile(); }

  // The worker's piece of work number `step`.
  TK_HOST_DEVICE Work work(int worker, int step) const {
    const int64_t whole = worker + int64_t{step} * workers;
    if (whole < whole_tiles) return {static_cast<int>(whole), 0, k_blocks, 0, 0, false};
    constexpr Work kDone{-1, 0, 0, 0, 0, false};
    if (cut_tiles == 0) return kDone;

    const int cut_step = step - whole_tiles / workers;
    const int equal_blocks = k_blocks - remainder_blocks;
    if (worker < helpers) {
      const int cut = worker + cut_step * helpers;
      if (cut >= cut_tiles) return kDone;
      const int slot = cut * slots_per_tile() + splits - 1;
      return {whole_tiles + cut, equal_blocks, remainder_blocks, slot, 1, true};
    }
    const int piece = (worker - helpers) / cut_tiles, cut = (worker - helpers) % cut_tiles;
    if (cut_step > 0 || piece >= splits) return kDone;
    const int first = piece_start(equal_blocks, splits, piece);
    const int count = piece_start(equal_blocks, splits, piece + 1) - first;
    const int slot = cut * slots_per_tile();
    if (piece < splits - 1) return {whole_tiles + cut, first, count, slot + piece, 1, true};
    return {whole_tiles + cut, first, count, slot, slots_per_tile(), false};
  }

  // Tiles run down the columns of a band, and every other band runs backwards, so that it starts
  // on the columns that are still in L2.
  TK_HOST_DEVICE TilePosition position(unsigned tile) const {
    const unsigned per_batch = tiles_m * tiles_n, per_band = band * tiles_n;
    const unsigned batch = tile / per_batch, in_batch = tile % per_batch;
    const unsigned band_index = in_batch / per_band, in_band = in_batch % per_band;
    const int first_row = band_index * band;
    const unsigned rows = tiles_m - first_row < band ? tiles_m - first_row : band;
    const int column = in_band / rows;
    return {first_row + static_cast<int>(in_band % rows),
            band_index % 2 == 0 ? column : tiles_n - 1 - column, static_cast<int>(batch)};
  }

  static TK_HOST_DEVICE int piece_start(unsigned blocks, unsigned pieces, unsigned piece) {
    return piece * blocks / pieces;  // at most 64 * 2^25
  }
};

}  // namespace tk::gemm
