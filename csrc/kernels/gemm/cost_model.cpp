#include "kernels/gemm/cost_model.h"

#include <cmath>

namespace tk::gemm {

double predict_microseconds(const Workload& workload, const Config& config, const Device& device) {
  const Extents& e = workload.extents;
  const Tile& tile = config.tile();
  const double dram = 2.0 * e.batch * (e.m * e.k + e.n * e.k + e.m * e.n) / 2.9e6;
  const double k_blocks = ceil_div(e.k, kBlockK);
  if (tile.kind == Kind::kSkinny) {
    const double blocks =
        1.0 * e.batch * ceil_div(e.m, tile.m) * ceil_div(e.n, tile.n) * config.splits;
    const double per_sm = std::ceil(blocks / (device.max_clusters[config.splits] * config.splits));
    const double block = std::max(tile.m * tile.n / 28.0, tile.stage_bytes() / 45.0);
    const double time = per_sm * std::ceil(k_blocks / config.splits) * block / 1750 + 2.2 +
                        per_sm * tile.m * tile.n / 8000.0 + 0.05 * config.splits;
    return std::pow(std::pow(time, 4) + std::pow(dram, 4), 0.25);
  }
  const TileSchedule s(e, config, device.max_clusters[config.cluster_size()]);
  const double blocks = s.workers * config.cluster_size();
  const double l2_bytes = (tile.m / config.cluster_n + tile.n / config.cluster_m) * 128.0;
  const double block =
      std::max({tile.m * tile.n / 32.0, tile.stage_bytes() / 58.0, blocks * l2_bytes / 3500});
  const double epilogue = tile.m * tile.n / 14.0 * (1 + workload.extra_passes);
  const double rounds = ceil_div(s.whole_tiles, s.workers);
  double clocks = tile.kind == Kind::kPingPong
                      ? rounds * std::max(k_blocks * block, epilogue) + epilogue
                      : rounds * (k_blocks * block + epilogue);
  if (s.cut_tiles)
    clocks += ceil_div(s.k_blocks - s.remainder_blocks, s.splits.value()) * block + epilogue + 1500 +
              (1 + s.slots_per_tile()) * tile.m * tile.n / 10.0;
  const double latency = 2 + clocks / 1750;
  const double energy = 2.0 * e.batch * e.m * e.n * e.k / 9000e6 +
                        (s.whole_tiles + s.cut_tiles) * config.cluster_size() * k_blocks *
                            (l2_bytes + tile.stage_bytes()) / 600e6;
  return std::pow(std::pow(latency, 4) + std::pow(energy, 4) + std::pow(dram, 4), 0.25);
}

}  // namespace tk::gemm
