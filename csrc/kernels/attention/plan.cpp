#include "kernels/attention/plan.h"

#include <algorithm>
#include <tuple>

namespace tk::attention {
namespace {

// A section may be twice as large to get this many jobs, about two for each SM.
constexpr int64_t kSectionBytes = 8 << 20;
constexpr int kSectionJobs = 256;
// A split of fewer blocks would spend its time starting and finishing.
constexpr int kMinSplitBlocks = 2;

// Only under a causal bound do a head's tiles differ predictably in length.
int64_t section_heads(const Problem& problem, int64_t bytes_per_head, int tiles) {
  // The heads of a short sequence lie together.
  if (problem.packing) {
    return std::max<int64_t>(kSectionBytes * problem.packing.sequences / bytes_per_head, 1);
  }
  if (problem.visibility.right == kUnlimited) return 1;
  const int64_t to_even_out =
      std::min<int64_t>(ceil_div(kSectionJobs, tiles), 2 * kSectionBytes / bytes_per_head);
  return std::max<int64_t>({kSectionBytes / bytes_per_head, to_even_out, 1});
}

int packed_heads(const Problem& problem) {
  if (problem.mask.head_stride != 0 || problem.q.head_stride == 0) return 1;
  int heads = std::min(problem.group(), kStripRows / problem.visibility.queries);
  while (problem.group() % heads != 0) --heads;
  return heads;
}

// In the time of one score on one SM.
double estimated_time(const Problem& problem, const ForwardTile& tile, const Device& device) {
  const Visibility& all = problem.visibility;
  const int rows = tile.consumers * kStripRows, sequences = problem.packing.sequences;
  const int64_t tiles = ceil_div(all.queries, rows) + sequences / 2;
  const int64_t rounds = ceil_div(tiles * problem.batches * problem.heads, device.sm_count);
  const int length = all.keys / std::max(sequences, 1);
  int keys = round_up(length, tile.block_keys);
  if (all.is_banded()) {
    // The tiles along a bound reach past it.
    const int seen = std::min(all.left, length / 2) + std::min(all.right, length / 2);
    keys = std::min(keys, seen + (rows + tile.block_keys) / 2);
  }
  return tile.time_per_score * rounds * rows * keys;
}

const ForwardTile& choose_tile(const Problem& problem, const Device& device, bool decodes) {
  const auto rank = [&](const ForwardTile& tile) {
    const bool fits = tile.head_size == kernel_head_size(problem) && tile.decodes == decodes &&
                      (tile.takes_mask || !problem.mask);
    return std::tuple(!fits, tile.consumers != overrides().consumers,
                      fits ? estimated_time(problem, tile, device) : 0);
  };
  return *std::min_element(std::begin(kForwardTiles), std::end(kForwardTiles),
                           [&](const auto& a, const auto& b) { return rank(a) < rank(b); });
}

ForwardPlan plan_decoding(const Problem& problem, const Device& device) {
  const int packed = packed_heads(problem), strips = problem.batches * (problem.heads / packed);
  const int blocks = ceil_div(problem.visibility.keys, kBlockKeys);
  // Equal jobs are best in one round. Those of unknown length need several to even out.
  const bool is_ragged = problem.mask || problem.visibility.key_lengths;
  const int rounds = is_ragged || 4 * (device.sm_count % strips) > device.sm_count ? 4 : 1;
  const int wanted = overrides().splits ? overrides().splits : rounds * device.sm_count / strips;
  const int splits = std::clamp(wanted, 1, ceil_div(blocks, kMinSplitBlocks));
  const ForwardTile& tile = choose_tile(problem, device, /*decodes=*/true);
  return {tile, packed, splits, {problem.batches, problem.heads / packed, splits, 1}};
}

}  // namespace

int kernel_head_size(const Problem& problem) {
  return backward_tile(std::max(problem.head_size, problem.value_head_size)).head_size;
}

JobOrder::JobOrder(int batches, int heads, int tiles, int64_t section_heads)
    : count_(batches * heads * tiles), heads_(heads) {
  const int all = batches * heads;
  last_head_ = all - 1;
  // Equal sections, so that the last has enough short jobs.
  const int size = ceil_div(all, ceil_div<int64_t>(all, section_heads));
  last_section_ = (all - 1) / size;
  section_heads_ = Divisor(size);
  last_section_heads_ = Divisor(all - last_section_ * size);
  per_section_ = Divisor(size * tiles);
}

ForwardPlan plan_forward(const Problem& problem, const Device& device) {
  const Visibility& visibility = problem.visibility;
  if (visibility.queries <= kStripRows && !problem.packing && overrides().consumers == 0) {
    const ForwardPlan plan = plan_decoding(problem, device);
    // Its float32 results make a trip through memory, which only many keys repay.
    const bool has_many_keys = visibility.keys > 4 * visibility.queries * plan.packed_heads;
    if (overrides().splits > 0 || (has_many_keys && plan.packed_heads * plan.tiles > 1))
      return plan;
  }
  const ForwardTile& tile = choose_tile(problem, device, /*decodes=*/false);
  const int tiles = problem.tiles(visibility.queries, tile.consumers * kStripRows);
  const int64_t bytes =
      int64_t{2} * visibility.keys * (problem.head_size + problem.value_head_size);
  const int64_t section = section_heads(problem, ceil_div(bytes, problem.group()), tiles);
  return {tile, 1, tiles, {problem.batches, problem.heads, tiles, section}};
}

JobOrder plan_backward(const Problem& problem) {
  // q, its float32 gradient, and that of the output.
  const int64_t per_row = 6 * problem.head_size + 2 * problem.value_head_size;
  const int tiles = problem.tiles(problem.visibility.keys, kBlockKeys);
  const int64_t section = section_heads(problem, per_row * problem.visibility.queries, tiles);
  return {problem.batches, problem.key_heads, tiles, section};
}

Overrides& overrides() {
  thread_local Overrides chosen;
  return chosen;
}

}  // namespace tk::attention
