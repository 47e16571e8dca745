#include "kernels/attention/plan.h"

#include <algorithm>
#include <tuple>

namespace tk::attention {
namespace {

// A section may be twice as large to get this many jobs, about two for each SM.
constexpr int64_t kSectionBytes = 8 << 20;
constexpr int kSectionJobs = 256;
// In a fixed order, a job must start over a step after the one that it waits for. So the jobs
// between them need more steps than there are SMs.
constexpr int kOrderedSectionSteps = 192;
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

template <class Tile, int kCount, class Rank>
const Tile& least(const Tile (&tiles)[kCount], Rank&& rank) {
  decltype(rank(*tiles)) ranks[kCount];
  std::transform(tiles, tiles + kCount, ranks, rank);
  return tiles[std::min_element(ranks, ranks + kCount) - ranks];
}

// In the time of one score on one SM.
double estimated_time(const Problem& problem, const ForwardTile& tile, const Device& device) {
  const Visibility& all = problem.visibility;
  const int rows = tile.consumers * kStripRows, sequences = problem.packing.sequences;
  const int64_t tiles = ceil_div(all.queries, rows) + sequences / 2;
  const int64_t rounds = ceil_div(tiles * problem.batches * problem.heads, device.sm_count);
  const int length = all.keys / std::max(sequences, 1);
  int keys = round_up(length, tile.keys);
  if (all.is_banded()) {
    // The tiles along a bound reach past it.
    const int seen = std::min(all.left, length / 2) + std::min(all.right, length / 2);
    keys = std::min(keys, seen + (rows + tile.keys) / 2);
  }
  return tile.time_per_score * rounds * rows * keys;
}

const ForwardTile& choose_tile(const Problem& problem, const Device& device, bool decodes) {
  const auto rank = [&](const ForwardTile& tile) {
    const bool fits = tile.head_size >= problem.head_size &&
                      tile.value_head_size >= problem.value_head_size &&
                      tile.takes >= problem.needs() && tile.decodes == decodes;
    return std::tuple(!fits, tile.consumers != overrides().consumers,
                      fits ? estimated_time(problem, tile, device) : 0);
  };
  return least(kForwardTiles, rank);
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
  if (visibility.queries <= kStripRows && !problem.packing && !problem.dropout &&
      overrides().consumers == 0) {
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

BackwardPlan plan_backward(const Problem& problem, const Gradients& gradients) {
  const BackwardTile& tile = least(kBackwardTiles, [&](const BackwardTile& tile) {
    const bool fits = tile.head_size >= std::max(problem.head_size, problem.value_head_size) &&
                      tile.takes >= (gradients.mask ? Takes::kAll : problem.needs());
    const int length = problem.visibility.queries / std::max(problem.packing.sequences, 1);
    // Packed sequences end in half a step, on average.
    const int rows = problem.packing ? length + tile.rows / 2 : round_up(length, tile.rows);
    return std::pair(!fits, tile.time_per_score * rows);
  });
  // q, its float32 gradient, and that of the output.
  const int64_t per_row = 6 * problem.head_size + 2 * problem.value_head_size;
  const int tiles = problem.tiles(problem.visibility.keys, tile.keys);
  int64_t section = section_heads(problem, per_row * problem.visibility.queries, tiles);
  if (gradients.deterministic && gradients.q && !problem.packing) {
    const int steps = ceil_div(problem.visibility.queries, tile.rows) * problem.group();
    section = std::max<int64_t>(section, ceil_div(kOrderedSectionSteps, steps));
  }
  return {tile, {problem.batches, problem.key_heads, tiles, section}};
}

Overrides& overrides() {
  thread_local Overrides chosen;
  return chosen;
}

}  // namespace tk::attention
