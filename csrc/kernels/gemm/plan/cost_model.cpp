#include "kernels/gemm/plan/cost_model.h"

#include <cmath>

#include "kernels/gemm/plan/costs.h"

namespace tk::gemm {
namespace {

// The clock varies with the power drawn, but alike for all configurations of one problem.
constexpr double kCyclesPerMicrosecond = 1600;
constexpr double kProductsPerCycle = 2048;
// The bytes per cycle that an SM stores. Only traces of single tiles can tell it from other costs.
constexpr double kStoreBandwidth = 32;
// Of an epilogue's extra passes: what they cost with several staging buffers rather than one, and
// how much of that they take from a main loop that runs beside them.
constexpr double kBufferedPassCost = 0.75;
constexpr double kPassInterference = 0.25;

// The time of two things that run side by side. The lower `sharpness`, the more they interfere.
double overlapped(double first, double second, double sharpness) {
  const auto [shorter, longer] = std::minmax(first, second);
  return longer * std::pow(1 + std::pow(shorter / longer, sharpness), 1 / sharpness);
}

// One operand, as a block loads it.
struct Side {
  int64_t extent;
  int tile_rows, cluster_tiles;
  int sharers;
  int alignment;
  int pull_step;  // see pull_inside
  bool may_clip;  // its box, to the rows that there are

  double tiles() const { return round_up(ceil_div(extent, tile_rows), cluster_tiles); }
  double rows_read() const { return std::min<double>(extent, tile_rows) / sharers; }
  bool is_clipped() const { return may_clip && sharers == 1 && extent < tile_rows; }
  double rows_received() const { return is_clipped() ? extent : tile_rows; }

  // TMA takes longer over a row that straddles cache lines, or lies past the edge. The blocks at
  // the edge set the pace unless the rounds spread them among many others.
  double issue_cycles(const Costs& costs, double rounds) const {
    const double per_row = alignment == 16               ? costs.row_at_16_bytes
                           : alignment < kCacheLineBytes ? costs.row_at_32_bytes
                                                         : 1;
    if (is_clipped()) return extent * per_row;
    const int last =
        pull_inside((extent - 1) / tile_rows * tile_rows, tile_rows, extent, pull_step);
    const double outside =
        (last + tile_rows - extent) / (tiles() <= 8 ? 1 : std::min(rounds, tiles()));
    return ((tile_rows - outside) * per_row + outside * costs.row_out_of_bounds) / sharers;
  }
};

class Model {
 public:
  Model(const Workload& workload, const Config& config, const Device& device, const Costs& costs)
      : extents_(workload.extents),
        config_(config),
        tile_(config.tile()),
        device_(device),
        costs_(costs),
        passes_(1 + workload.extra_passes),
        taps_(workload.taps),
        workers_(workload.workers(config, device)),
        a_{extents_.m,
           tile_.m,
           config.cluster_m,
           config.cluster_n,
           config.realign_a ? kCacheLineBytes : workload.a_alignment,
           tile_.kind == Kind::kSkinny ? tile_.m : kChunkRows,
           !config.transposed},
        b_{extents_.n,
           config.columns(),
           config.cluster_n,
           config.cluster_m,
           config.realign_b ? kCacheLineBytes : workload.b_alignment,
           config.transposed ? kTrimStep : kChunkColumns,
           config.transposed != 0} {}

  double cycles() const {
    return config_.realign_a * copy(extents_.m) + config_.realign_b * copy(extents_.n) +
           (tile_.kind == Kind::kSkinny ? skinny() : persistent());
  }

 private:
  double bytes(int64_t rows, int64_t columns) const {
    return 1.0 * kOperandBytes * extents_.batch * rows * columns;
  }

  double copy(int64_t rows) const {
    return costs_.copy_launch + 2 * bytes(rows, extents_.k) / costs_.copy_bandwidth;
  }

  double dram() const {
    return (bytes(extents_.m / taps_ + extents_.n, extents_.k) + bytes(extents_.m, extents_.n)) /
           (costs_.dram_bandwidth * device_.memory_speed);
  }

  // One pipeline stage takes as long as the slowest resource on its way.
  double stage(double running_blocks, double blocks_per_sm, double rounds) const {
    const double products =
        1.0 * tile_.m * b_.tile_rows * kBlockK / kProductsPerCycle +
        (tile_.warpgroups_per_tile() == 1 ? costs_.lone_stage : costs_.shared_stage);
    // An SM has only so many requests on their way, and those to DRAM take longer.
    const double cold = a_.rows_read() / b_.tiles() + b_.rows_read() / a_.tiles();
    const double arrival =
        (a_.rows_received() + b_.rows_received()) * kRowBytes / costs_.sm_bandwidth +
        cold * costs_.cold_row;
    const double issue =
        costs_.stage_issue + a_.issue_cycles(costs_, rounds) + b_.issue_cycles(costs_, rounds);
    const double l2 = running_blocks * (a_.rows_read() + b_.rows_read()) * kBlockK * kOperandBytes /
                      costs_.l2_bandwidth;
    const double latency = costs_.load_latency / (config_.stages() - 1);
    const double loading =
        overlapped(blocks_per_sm * overlapped(arrival, issue, costs_.load_overlap), latency,
                   costs_.load_overlap);
    // Traffic through L2 costs a little even when there is bandwidth to spare.
    return costs_.l2_interference * l2 + costs_.cluster_stage * (config_.cluster_size() - 1) +
           overlapped(blocks_per_sm * products, std::max(loading, l2), costs_.stage_overlap);
  }

  double skinny() const {
    const double blocks = extents_.batch * a_.tiles() * b_.tiles() * config_.splits;
    const double per_sm =
        std::ceil(blocks / (device_.max_clusters[config_.splits] * config_.splits));
    const double depth = ceil_div(ceil_div(extents_.k, kBlockK), config_.splits);
    const double main_loop =
        depth * (stage(blocks, per_sm, 1) + costs_.skinny_load * a_.rows_read() * per_sm);
    const double uneven = per_sm * device_.sm_count / std::max<double>(blocks, device_.sm_count);
    const double rows = passes_ * a_.rows_read() / config_.splits;
    return costs_.skinny_launch + costs_.skinny_split * config_.splits +
           costs_.skinny_crowding * (per_sm - 1) +
           costs_.skinny_wave * (std::ceil(per_sm / 2) - 1) +
           costs_.skinny_row * rows * std::ceil(per_sm / 2) +
           overlapped(main_loop, dram() * (1 + costs_.skinny_tail * (uneven - 1)),
                      costs_.skinny_overlap);
  }

  double persistent() const {
    const TileSchedule schedule(extents_, config_, workers_);
    const int steps = schedule.whole_rounds + (schedule.split_tiles > 0);
    const double per_stage = stage(schedule.workers * config_.cluster_size(), 1, steps);
    const double main_loop = schedule.k_blocks * per_stage;

    const double passes = 1 + (passes_ - 1) * (tile_.staging_buffers > 1 ? kBufferedPassCost : 1);

    const double slowdown = config_.transposed ? costs_.transposed_store
                            : config_.trim > 0 ? costs_.trimmed_store
                                               : 1;
    const double epilogue =
        slowdown * passes * tile_.m * b_.tile_rows * kOperandBytes / kStoreBandwidth;
    // Ping-pong hides an epilogue under the next main loop.
    const double between_tiles =
        tile_.kind == Kind::kPingPong
            ? std::max(epilogue - main_loop, 0.0) / 2 +
                  kPassInterference * epilogue * (1 - 1 / (passes * slowdown))
            : epilogue + costs_.pipeline_restart;
    double busy = schedule.whole_rounds * main_loop + (steps - 1) * between_tiles;

    // When all blocks store at once, they share L2's write bandwidth.
    const double finishing = schedule.split_tiles > 0
                                 ? schedule.split_tiles
                                 : (schedule.whole_tiles - 1) % schedule.workers + 1;
    double last_tile =
        epilogue * ((tile_.kind == Kind::kPingPong ? costs_.lone_store : costs_.shared_store) +
                    costs_.store_crowding * finishing * config_.cluster_size() / device_.sm_count);
    if (schedule.split_tiles > 0) {
      const double partial = tile_.m * tile_.n * sizeof(float) / costs_.partial_bandwidth;
      const int piece =
          ceil_div(schedule.k_blocks - schedule.remainder_blocks, schedule.splits.value());
      const int remainders =
          schedule.helpers ? ceil_div(schedule.split_tiles, schedule.helpers) : 0;
      const double helper =
          remainders * (schedule.remainder_blocks * per_stage + costs_.remainder) +
          (tile_.kind == Kind::kPingPong ? 0 : (remainders - 1) * partial);
      busy += std::max(piece * per_stage, helper);
      last_tile += costs_.partial_latency + (1 + schedule.slots_per_tile()) * partial;
    }
    return costs_.launch + std::sqrt(config_.cluster_size() - 1) * costs_.cluster_launch +
           config_.prefetch * costs_.prefetch +
           costs_.first_stage * (a_.rows_received() + b_.rows_received()) + last_tile +
           overlapped(busy, dram(), costs_.overlap);
  }

  const Extents& extents_;
  const Config& config_;
  const Tile& tile_;
  const Device& device_;
  const Costs& costs_;
  double passes_;
  int taps_, workers_;
  Side a_, b_;
};

}  // namespace

Workload Workload::transposed() const {
  Workload swapped = *this;
  std::swap(swapped.extents.m, swapped.extents.n);
  std::swap(swapped.a_alignment, swapped.b_alignment);
  swapped.form = kTransposed;
  return swapped;
}

int Workload::workers(const Config& config, const Device& device) const {
  const int available = device.max_clusters[config.cluster_size()];
  // A norm's tiles wait for all others of their rows.
  return form == kNorm ? available - available % (extents.n / config.tile().n) : available;
}

double predict_microseconds(const Workload& workload, const Config& config, const Device& device,
                            const Costs& costs) {
  return Model(workload, config, device, costs).cycles() / kCyclesPerMicrosecond;
}

}  // namespace tk::gemm
