#include "kernels/gemm/plan/planner.h"

#include <algorithm>
#include <array>
#include <cstdio>
#include <map>
#include <utility>

#include "kernels/gemm/plan/block_size.h"
#include "kernels/gemm/plan/costs.h"

namespace tk::gemm {
namespace {

// The worker that finishes a tile adds the other pieces one after another.
constexpr int kMaxSplits = 32;
constexpr int kMaxRemainders = 12;
constexpr int kMaxNormTiles = 8;  // in a row
constexpr int64_t kMaxSkinnyRows = 512;
// More rows fit whole tiles well enough, and their stores are faster.
constexpr int64_t kMaxTransposedRows = 2560;
// A longer product runs at the power limit, where the SMs that idle speed the others up.
constexpr int kMostSplitRounds = 6;

// A band of this many rows of `a` stays in L2 while `b` streams past, up to a K of about 8192.
constexpr int kBandRows = 1024;
constexpr int64_t kResidentBytes = 6 << 20;

int band_rows(const Workload& workload) {
  // A group is split into equal bands, which are a quarter lower than their limit on average. Rows
  // in FP8 are half as long.
  if (workload.row_groups > 0 || (workload.form & (kAllBlocks | kScaled))) return 2 * kBandRows;
  // If all of `b` stays in L2, whole rows are written one after the other.
  const Extents& extents = workload.extents;
  return extents.n * extents.k <= kResidentBytes / kOperandBytes ? 1 : kBandRows;
}

FormBit form_of(const FusedGemm& gemm) {
  if (gemm.is_in_blocks) {
    return gemm.hidden_blocks ? kFusedBlocks : gemm.groups.count > 0 ? kGroupedBlocks : kBlocks;
  }
  constexpr FormBit kForms[] = {
      kPlain,       kJoined,       kJoined, kGate,        kActivationGradient, kGateGradient,
      kGroupedRows, kGroupedDepth, kScaled, kConvolution, kExpertGate,         kNorm};
  return kForms[static_cast<int>(gemm.fusion)];
}

bool suits_norm(int64_t columns, const Tile& tile) {
  return (tile.forms & kNorm) && columns % tile.n == 0 && columns <= kMaxNormTiles * tile.n;
}

bool is_built_for(const Workload& workload, const Tile& tile) {
  if (workload.form == kNorm) return suits_norm(workload.extents.n, tile);
  const bool needs_persistent = workload.sums_rows || workload.fusion == Fusion::kSharedOutput;
  const FormBit form = workload.form;
  return (tile.forms & form) && !(needs_persistent && tile.kind == Kind::kSkinny) &&
         (!workload.has_condition || takes_condition(form, tile.m, tile.n));
}

Workload in_whole_tiles(Workload workload, const Config& config) {
  const Tile& tile = config.tile();
  if (workload.row_groups > 0) {
    // The sizes of the groups are on the device. Expect each to leave half a tile empty.
    const int64_t rows = tile.m * config.cluster_m, groups = workload.row_groups;
    workload.extents.m =
        round_up(std::max(workload.extents.m + groups * rows / 2, groups * rows), rows);
  }
  if (workload.fusion != Fusion::kSharedInput) return workload;
  workload.extents.n = 0;
  for (const int64_t columns : workload.part_columns)
    workload.extents.n += round_up(columns, tile.n);
  return workload;
}

bool suits_skinny(const Workload& workload, const Tile& tile) {
  // Tiles narrower than a wgmma block read a K-major copy of any other `a`.
  const bool can_read_a = tile.m >= kWgmmaRows || workload.a_k_major || workload.may_use_scratch;
  return can_read_a && workload.extents.m <= kMaxSkinnyRows && workload.extents.k > 0;
}

bool matches_only_skinny(const TkBlockSize& block) {
  return std::none_of(std::begin(kTiles), std::end(kTiles), [&](const Tile& tile) {
    return tile.kind != Kind::kSkinny && (tile.forms & kPlain) && matches(tile, block);
  });
}

template <class Function>
void for_each_skinny(const Workload& workload, const Device& device, Config config,
                     Function&& function) {
  const Extents& extents = workload.extents;
  config.swizzle = ceil_div(std::min<int64_t>(extents.m, kBandRows), config.tile().m);
  config.prefetch = 6;
  const int max_splits = std::clamp<int64_t>(ceil_div(extents.k, kBlockK), 1, kMaxClusterSize);
  for (; config.splits <= max_splits && device.max_clusters[config.splits] > 0; ++config.splits) {
    function(config);
  }
}

template <class Function>
void for_each_persistent(const Workload& workload, const Device& device, Config config,
                         Function&& function) {
  const int available = workload.workers(config, device);
  if (available == 0) return;
  config.swizzle = std::max(band_rows(workload) / (config.tile().m * config.cluster_m), 1);
  // With a small tile, a prefetch delays the first loads by more than it gains.
  config.prefetch = config.tile().n >= 192 ? 2 : 0;
  function(config);

  // Pieces of K fill the SMs too, so they get only the trim that adds no tile.
  const auto tiles = [&](int trim) { return ceil_div(workload.extents.n, config.tile().n - trim); };
  for (Config trimmed = config; workload.may_trim && trimmed.trim < kMostTrim;) {
    trimmed.trim += kTrimStep;
    function(trimmed);
    if (tiles(trimmed.trim) == tiles(0)) config.trim = trimmed.trim;
  }
  if (!workload.may_use_scratch || !can_split_k(workload.form, config.tile().n)) return;
  if (TileSchedule(workload.extents, config, available).whole_rounds > kMostSplitRounds) return;

  for (int splits = 1; splits <= kMaxSplits; splits += 1 + splits / 8) {
    config.splits = splits;
    config.remainders = 0;
    if (TileSchedule(workload.extents, config, available).splits.value() < splits) return;
    if (splits > 1) function(config);
    // The fewest remainders per helper that fit make the equal pieces shortest.
    for (config.remainders = 2; config.remainders * splits <= kMaxRemainders; ++config.remainders) {
      if (TileSchedule(workload.extents, config, available).helpers > 0) {
        function(config);
        break;
      }
    }
  }
}

template <class Function>
void for_each_one_way(const Workload& given, const Device& device, Function&& function) {
  Workload workload = given;
  const auto rate = [&](const Config& config) {
    function(Candidate{config, predict_microseconds(workload, config, device, Costs{})});
  };
  const auto rate_with_copies = [&](Config config) {
    const auto choices = [&](int alignment) {
      return workload.may_use_scratch && alignment < kCacheLineBytes ? 2 : 1;
    };
    for (config.realign_a = 0; config.realign_a < choices(workload.a_alignment);
         ++config.realign_a) {
      for (config.realign_b = 0; config.realign_b < choices(workload.b_alignment);
           ++config.realign_b) {
        rate(config);
      }
    }
  };
  for (int index = 0; index < kTileCount; ++index) {
    const Tile& tile = kTiles[index];
    if (!matches(tile, given.block) || !is_built_for(given, tile)) continue;
    // The fewer partners a norm's tile waits for, the better.
    if (given.form == kNorm && tile.n == 128 && given.extents.n % 192 == 0) continue;
    if (tile.kind == Kind::kSkinny) {
      workload = in_whole_tiles(given, {index});
      // A block size that the caller asks for must run, however poorly it suits the problem.
      if (suits_skinny(workload, tile) || matches_only_skinny(workload.block)) {
        for_each_skinny(workload, device, {index}, rate);
      }
      continue;
    }
    for (const auto& [rows, columns] : {std::pair{1, 1}, {2, 1}, {1, 2}, {2, 2}}) {
      // Gathered rows cannot be multicast, and a norm counts on one tile of a row for each worker.
      if (columns > 1 && (given.form & (kExpertGate | kNorm))) continue;
      Config config{index, rows, columns};
      config.transposed = given.form == kTransposed;
      workload = in_whole_tiles(given, config);
      for_each_persistent(workload, device, config, rate_with_copies);
    }
  }
}

template <class Function>
void for_each_candidate(const Workload& workload, const Device& device, Function&& function) {
  for_each_one_way(workload, device, function);
  if (workload.may_transpose && workload.extents.m <= kMaxTransposedRows) {
    for_each_one_way(workload.transposed(), device, function);
  }
}

Config choose(const Workload& workload, const Device& device) {
  std::optional<Candidate> best;
  for_each_candidate(workload, device, [&](const Candidate& candidate) {
    if (!best || candidate.microseconds < best->microseconds) best = candidate;
  });
  return best->config;
}

// In multiply-adds, about 5 us. A shorter tile cannot hide the draw of the next.
constexpr int64_t kLongTile = 1 << 24;

Workload oriented(const Workload& workload, const Config& config) {
  return config.transposed ? workload.transposed() : workload;
}

// A forced configuration loses what the workload cannot have.
Config allowed(Config config, const Workload& workload) {
  if (!workload.may_trim || config.tile().kind == Kind::kSkinny) config.trim = 0;
  if (!workload.may_transpose || !(config.tile().forms & kTransposed)) config.transposed = 0;
  return config;
}

Plan complete(Config config, const Workload& workload, const Device& device) {
  if (!can_split_k(workload.form, config.tile().n)) {
    config.splits = 1;
    config.remainders = 0;
  }
  if (workload.form == kNorm) config.swizzle = config.cluster_n = 1;
  Plan plan{config, in_whole_tiles(workload, config).extents, {}, false, {}};
  if (config.tile().kind != Kind::kSkinny) {
    const int available = workload.workers(config, device);
    plan.schedule = {plan.extents, config, available};
    if (workload.row_groups > 0) plan.schedule.workers = available;
    const bool hides_draw = plan.extents.k * config.tile().m * config.tile().n >= kLongTile;
    const bool has_rounds = plan.schedule.jobs() > plan.schedule.workers && workload.form != kNorm;
    plan.draws_jobs =
        workload.row_groups > 0 || (workload.may_use_scratch && has_rounds && hides_draw);
  }
  std::snprintf(plan.name, sizeof(plan.name), "gemm_sm90 %s", to_string(config).c_str());
  return plan;
}

// Searching costs more than a launch, so each thread remembers its recent choices.
struct Planner {
  static constexpr size_t kCapacity = 4096;
  using Key = std::array<int64_t, 24>;
  std::map<Key, Plan> plans;
  std::optional<Config> forced;
};

thread_local Planner planner;

// An operand that TMA cannot read is copied anyway, and the copy is aligned. The address does not
// count, or the bits of a result would depend on the allocator.
int row_alignment(const Matrix& matrix) {
  const int64_t pitch = std::max(matrix.row_stride, matrix.column_stride);
  const int64_t strides = pitch | matrix.batch_strides[0] | matrix.batch_strides[1];
  const int bits = strides * size_of(matrix.dtype) % kCacheLineBytes;
  const bool has_long_rows = pitch * size_of(matrix.dtype) > kCacheLineBytes;
  return has_long_rows && bits % kVectorBytes == 0 && bits != 0 ? bits & -bits : kCacheLineBytes;
}

int extra_passes(Fusion fusion, const Epilogue& epilogue) {
  const auto passes = [](const Matrix& matrix) {
    if (!matrix) return 0;
    const int bytes = size_of(matrix.dtype);
    return bytes / kOperandBytes * (matrix.row_stride * bytes % kVectorBytes == 0 ? 1 : 3);
  };
  const bool is_transcendental = epilogue.activation != TK_ACTIVATION_NONE &&
                                 epilogue.activation != TK_ACTIVATION_RELU &&
                                 epilogue.activation != TK_ACTIVATION_SQUARED_RELU;
  // The optional outputs do not count: saving them must not change the bits of the others.
  switch (fusion) {
    case Fusion::kGate:
    case Fusion::kHidden:
    case Fusion::kExpertGate:
      return is_transcendental;
    case Fusion::kActivationGradient:
      return 2 + 3 * is_transcendental;
    case Fusion::kGateGradient:
      return 4 + 3 * is_transcendental;
    case Fusion::kNorm:
      return 3 + passes(epilogue.addend);
    case Fusion::kScaled:
      return passes(epilogue.out);
    default:
      if (epilogue.accumulates()) return 3 * is_transcendental;
      return passes(epilogue.out) - 1 + passes(epilogue.addend) + 3 * is_transcendental;
  }
}

bool suits_transposing(const GemmProblem& problem) {
  const Epilogue& epilogue = problem.epilogue;
  const auto has_vectors = [&](const Matrix& matrix) {
    const bool is_aligned = matrix.column_stride == 1 && (matrix.row_stride | problem.n) % 8 == 0;
    return !matrix || (matrix.dtype == problem.a.dtype && is_aligned);
  };
  return problem.batch_count() == 1 && has_vectors(epilogue.out) && has_vectors(epilogue.addend) &&
         (!epilogue.bias || epilogue.bias.dtype == problem.a.dtype);
}

}  // namespace

Workload workload_of(const FusedGemm& gemm, const GemmOptions& options) {
  const GemmProblem& first = gemm.parts[0];
  Workload workload{{first.m, first.n, first.k, first.batch_count()}};
  workload.extra_passes = extra_passes(gemm.fusion, first.epilogue);
  workload.may_use_scratch = options.may_use_scratch;
  workload.a_k_major = is_k_major(first.a);
  workload.block = options.block;
  workload.fusion = gemm.fusion;
  workload.form = form_of(gemm);
  workload.sums_rows = first.row_sums.data != nullptr;
  workload.has_condition = first.condition.value != nullptr;
  workload.may_trim = workload.form == kPlain && workload.a_k_major && is_k_major(first.b) &&
                      !workload.sums_rows && !workload.has_condition &&
                      !first.epilogue.accumulates() && options.block.m == 0 && options.block.n == 0;
  workload.may_transpose = workload.may_trim && suits_transposing(first);
  Extents& extents = workload.extents;
  if (first.a.dtype == DType::kFloat8) extents.k = ceil_div(first.k, kOperandBytes);
  switch (gemm.fusion) {
    case Fusion::kGate:
      extents.n = 2 * round_up(first.n, kChunkColumns);
      break;
    case Fusion::kSharedOutput:
      extents.k = 0;
      break;
    case Fusion::kExpertGate:
      if (gemm.gate.pairing == Pairing::kHalves) extents.n = 2 * round_up(first.n, kChunkColumns);
      workload.row_groups = std::min<int64_t>(std::exchange(extents.batch, 1), first.m);
      return workload;  // A copy of all experts would cost more than it gains.
    case Fusion::kGroupedRows:
      workload.row_groups = std::min<int64_t>(std::exchange(extents.batch, 1), first.m);
      break;
    case Fusion::kGroupedDepth:
      extents.k = ceil_div(extents.k, extents.batch);
      break;
    case Fusion::kConvolution:
      workload.taps = gemm.window.taps();
      return workload;  // Its operands are never realigned.
    default:
      break;
  }
  for (int i = 0; i < gemm.part_count; ++i) {
    const GemmProblem& part = gemm.parts[i];
    workload.a_alignment = std::min(workload.a_alignment, row_alignment(part.a));
    workload.b_alignment = std::min(workload.b_alignment, row_alignment(part.b));
    if (gemm.fusion == Fusion::kSharedInput) workload.part_columns[i] = part.n;
    if (gemm.fusion == Fusion::kSharedOutput) extents.k += round_up(part.k, kBlockK);
  }
  return workload;
}

bool gains_from_norm_epilogue(const GemmProblem& problem, const Device& device) {
  // With less than a tile for each SM, a product wants small tiles, and its norm takes little.
  return device.max_clusters[1] >= 2 * kMaxNormTiles &&
         problem.m * problem.n >= int64_t{device.sm_count} * 128 * 192 &&
         std::any_of(std::begin(kTiles), std::end(kTiles),
                     [&](const Tile& tile) { return suits_norm(problem.n, tile); });
}

std::vector<Candidate> rank_candidates(const Workload& workload, const Device& device) {
  std::vector<Candidate> candidates;
  for_each_candidate(workload, device,
                     [&](const Candidate& candidate) { candidates.push_back(candidate); });
  std::stable_sort(candidates.begin(), candidates.end(), [](const auto& left, const auto& right) {
    return left.microseconds < right.microseconds;
  });
  return candidates;
}

const Plan& plan_for(const Workload& workload, const Device& device) {
  const Extents& extents = workload.extents;
  const Planner::Key key = {extents.m,
                            extents.n,
                            extents.k,
                            extents.batch,
                            workload.a_alignment,
                            workload.b_alignment,
                            workload.extra_passes,
                            workload.may_use_scratch,
                            workload.a_k_major,
                            workload.block.m,
                            workload.block.n,
                            static_cast<int>(workload.fusion),
                            workload.form,
                            workload.sums_rows,
                            workload.has_condition,
                            workload.part_columns[0],
                            workload.part_columns[1],
                            workload.part_columns[2],
                            workload.part_columns[3],
                            workload.row_groups,
                            workload.taps,
                            workload.may_trim,
                            workload.may_transpose,
                            reinterpret_cast<intptr_t>(&device)};
  auto& [plans, forced] = planner;
  if (const auto found = plans.find(key); found != plans.end()) return found->second;
  if (plans.size() == Planner::kCapacity) plans.clear();
  std::optional<Config> config;
  if (forced) config = allowed(*forced, workload);
  if (!config || !is_built_for(oriented(workload, *config), config->tile())) {
    config = choose(workload, device);
  }
  return plans.emplace(key, complete(*config, oriented(workload, *config), device)).first->second;
}

void force_config(const std::optional<Config>& config) {
  planner.forced = config;
  planner.plans.clear();
}

}  // namespace tk::gemm
