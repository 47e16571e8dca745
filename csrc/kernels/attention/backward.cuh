// The backward kernel: persistent, with a producer warp and two warpgroups of 64 keys each.
//
// A job is a block of keys, whose gradients stay in registers while the queries of every head that
// shares it pass by. Scores are computed transposed, so that they are the left operands of those
// gradients' products. The queries' gradients are added up in global memory.
//
// Of a wide head, one gradient fills a warpgroup's registers. Both then have the same 64 keys: the
// first computes the probabilities and the values' gradient, and the second the rest.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include "kernels/attention/query_sums.cuh"
#include "kernels/common/launch.cuh"

namespace tk::attention {

template <class Element, int kTileIndex>
class BackwardKernel {
  static constexpr BackwardTile kTile = kBackwardTiles[kTileIndex];
  static constexpr int kHeadSize = kTile.head_size, kKeyStages = kTile.key_stages;
  static constexpr int kRows = kTile.rows, kStrips = kRows / kStripRows;
  static constexpr int kWarps = 2 * kWarpsPerWarpgroup;
  static constexpr int kKeys = kTile.keys;
  static constexpr bool kIsWide = kKeys < kBlockKeys, kTakesAll = kTile.takes == Takes::kAll;
  // Two tiles of sums for 128 queries leave no registers for reading a mask, or for keeping the
  // unrounded probabilities.
  static constexpr bool kIsCrowded = kRows > 64;
  // Named barriers.
  static constexpr int kScoreGradsWritten = 1, kFactorsWritten = 2;
  using Scores = BackwardScores<Element, kRows, kTile.takes>;
  using Pairs = typename Scores::Pairs;

 public:
  static constexpr int kThreads = 3 * kWarpgroupThreads;

  struct Shared {
    SharedTile<kKeys, kHeadSize> keys[kKeyStages], values[kKeyStages];
    SharedTile<kRows, kHeadSize> queries[2], grads[2];
    // One for each stage; or for a wide head, these and the factors that lead to them.
    SharedTile<kKeys, kRows> score_grads[2];
    uint8_t staging[kWarps][kIsWide ? kChunkBytes : kFragmentFloats * sizeof(float)];
    StripStatistics statistics[2][kStrips];
    Channel<Job, kKeyStages> jobs;
    Channel<Step, 2> steps;
    Handover handovers[2];
  };
  static_assert(sizeof(Shared) <= kHopperSharedBytes);

  TK_DEVICE BackwardKernel(const BackwardParams& params, Shared& shared)
      : params_(params),
        problem_(params.problem),
        shared_(shared),
        jobs_(shared.jobs),
        steps_(shared.steps),
        query_sums_(params, shared.handovers) {}

  TK_DEVICE void run() {
    const int warp = warp_index();
    if (warp == 0 && cute::elect_one_sync()) {
      shared_.jobs.initialise(kWarps);
      shared_.steps.initialise(kWarps);
      for (Handover& handover : shared_.handovers) handover.initialise();
      cutlass::arch::fence_barrier_init();
    } else if (warp == 1 && cute::elect_one_sync()) {
      for (const HeadsMap* source : {&params_.k, &params_.v, &params_.q, &params_.grad_out}) {
        cute::prefetch_tma_descriptor(&source->map);
      }
    }
    __syncthreads();
    let_next_kernel_start();
    wait_for_previous_kernel();
    if (warp < kWarpsPerWarpgroup) {
      cutlass::arch::warpgroup_reg_dealloc<40>();
      if (warp == 0) {
        run_producer();
      } else if (!kIsWide && warp <= 2 && params_.turns != nullptr && cute::elect_one_sync()) {
        add_in_turn(params_, shared_.handovers[warp - 1],
                    shared_.staging[(warp - 1) * kWarpsPerWarpgroup]);
      }
    } else {
      cutlass::arch::warpgroup_reg_alloc<232>();
      run_consumer(warp - kWarpsPerWarpgroup);
    }
  }

 private:
  TK_DEVICE int classify(const Job& job, int head, int first_row, int block) const {
    return params_.states.classify(job.band, job.batch, head, first_row,
                                   min(first_row + kRows, job.queries), block, kKeys);
  }

  // Jobs are handed out in the order of their blocks, so those that one waits for have begun.
  TK_DEVICE int turn_of(const Job& job, int head, int first_row) const {
    int turn = 0;
    const int first_block = job.band.first_key(first_row) / kKeys;
#pragma unroll 1
    for (int block = first_block + lane_index(); block < job.tile; block += kWarpThreads) {
      turn += classify(job, head, first_row, block) & kLive;
    }
    return __reduce_add_sync(kAllLanes, turn);
  }

  TK_DEVICE void send_job(const Job& job) {
    jobs_.send(job, job.is_empty ? 0 : 2 * sizeof(shared_.keys[0]),
               [&](int stage, uint64_t* barrier) {
                 const Place place = job.key(job.head, job.tile * kKeys);
                 shared_.keys[stage].load(params_.k, place, barrier);
                 shared_.values[stage].load(params_.v, place, barrier);
               });
  }

  TK_DEVICE void send_step(const Job& job, const Step& step) {
    constexpr int kBytes = 2 * sizeof(shared_.queries[0]) + sizeof(shared_.statistics[0]);
    steps_.send(step, kBytes, [&](int stage, uint64_t* barrier) {
      const Place place = job.query(problem_.visibility, step.head, step.first_row);
      shared_.queries[stage].load(params_.q, place, barrier);
      cute::SM90_BULK_COPY_G2S::copy(params_.strip_statistics + flat_strip(params_, job, step),
                                     barrier, shared_.statistics[stage],
                                     sizeof(shared_.statistics[0]));
      shared_.grads[stage].load(params_.grad_out, place, barrier);
    });
  }

  TK_DEVICE void run_producer() {
    for_each_job(params_, [&](Job job) {
      const int first_key = job.tile * kKeys;
      const int last_tile = min(first_key + kKeys - 1 + job.band.before, job.queries - 1) / kRows;
      const int first_tile = max(first_key - job.band.after, 0) / kRows;
      const int tiles =
          first_key < job.band.keys && job.queries > 0 ? max(last_tile - first_tile + 1, 0) : 0;
      // From the last queries down: under a causal bound, jobs then read the same ones together.
      const Divisor& group = params_.group;
      const auto step_at = [&](int index) {
        return Step{job.head * group.value() + group.remainder(index),
                    (last_tile - group.quotient(index)) * kRows};
      };
      LiveTiles live(0, tiles * group.value(), [&](int index) {
        const Step step = step_at(index);
        return classify(job, step.head, step.first_row, job.tile);
      });
      job.is_empty = live.is_done();

      // The first queries find room before the keys do.
      bool is_first = true;
      do {
        if (!live.is_done()) {
          const LiveTile tile = live.next();
          Step step = step_at(tile.index);
          step.state = tile.state;
          if (params_.turns != nullptr) step.turn = turn_of(job, step.head, step.first_row);
          send_step(job, step);
        }
        if (is_first) send_job(job);
        is_first = false;
      } while (!live.is_done());
    });
    jobs_.send({-1}, 0, [](int, uint64_t*) {});
  }

  TK_DEVICE void run_consumer(int warp) {
#pragma unroll 1
    while (true) {
      const int job_stage = jobs_.receive();
      const Job& job = jobs_.message(job_stage);
      if (job.batch < 0) break;
      if (const int first_key = job.tile * kKeys;
          !job.is_empty && problem_.visibility.ends_within(job.band, first_key, kKeys)) {
#pragma unroll 1
        for (auto* tile : {&shared_.keys[job_stage], &shared_.values[job_stage]}) {
          tile->clear_rows(job.band.keys - first_key, warp / kWarpsPerWarpgroup);
        }
      }
      if constexpr (kIsWide) {
        run_wide_job(job_stage, warp);
      } else {
        run_job(job_stage, warp);
      }
    }
    if constexpr (kIsWide) return wait_for_stores<0>();
    query_sums_.close(warp, steps_.next_stage());
  }

  static TK_DEVICE int first_key_of(const Job& job, int warp) {
    return job.tile * kKeys + warp % (kKeys / kChunkRows) * kChunkRows;
  }

  // Returns where the warp's gradients go.
  TK_DEVICE Place finish_with_keys(int job_stage, int warp) {
    const Job& job = jobs_.message(job_stage);
    const Place place = job.key(job.head, first_key_of(job, warp));
    jobs_.release(job_stage);
    if constexpr (kIsWide) {
      wait_for_stores<0>();
    } else {
      query_sums_.free_staging(warp, steps_.next_stage());
    }
    return place;
  }

  TK_DEVICE void store(Sums<kHeadSize>& sums, bool are_of_keys, const Place& place,
                       uint8_t* staging) const {
    if (!(are_of_keys ? params_.gradients.k : params_.gradients.v)) return;
    const float gain = kUndoShift<Element> * (kTakesAll ? problem_.dropout.gain : 1);
    sums.for_each([&](float& value, int, int) { value *= are_of_keys ? problem_.scale : gain; });
    store_rows<Element, kIsWide ? 1 : 2>(sums, staging,
                                         are_of_keys ? params_.grad_k : params_.grad_v, place);
  }

  TK_DEVICE void run_job(int job_stage, int warp) {
    Sums<kHeadSize> key_grads, value_grads;
    key_grads.clear();
    value_grads.clear();
    if (!jobs_.message(job_stage).is_empty) {
#pragma unroll 1
      while (!(run_step(job_stage, warp, key_grads, value_grads) & kLast)) {
      }
    }
    const Place place = finish_with_keys(job_stage, warp);
    store(value_grads, /*are_of_keys=*/false, place, shared_.staging[warp]);
    if constexpr (kHeadSize > kChunkColumns) wait_for_stores<0>();
    store(key_grads, /*are_of_keys=*/true, place,
          shared_.staging[warp] + (kHeadSize > kChunkColumns ? 0 : kChunkBytes));
  }

  TK_DEVICE void run_wide_job(int job_stage, int warp) {
    Sums<kHeadSize> own_grads;
    own_grads.clear();
    if (!jobs_.message(job_stage).is_empty) {
#pragma unroll 1
      while (!(run_wide_step(job_stage, warp, own_grads) & kLast)) {
      }
    }
    store(own_grads, warp >= kWarpsPerWarpgroup, finish_with_keys(job_stage, warp),
          shared_.staging[warp]);
  }

  // As the left operand of the queries' gradients, which sum over the keys of all warps.
  static TK_DEVICE void exchange(const Pairs& score_grads, SharedTile<kKeys, kRows>& tile,
                                 int warp) {
#pragma unroll
    for (int panel = 0; panel < kStrips; ++panel) {
      Fragment fragment;
      memcpy(&fragment, score_grads.pairs + panel * fragment.kPairs, sizeof(fragment));
      Chunk<Element>{tile.panels[panel] + warp * kChunkBytes, lane_index()}.write(fragment);
    }
    cute::tma_store_fence();
  }

  // Each stretch of arithmetic has a product running beside it. Returns the tile's state.
  TK_DEVICE int run_step(int job_stage, int warp, Sums<kHeadSize>& key_grads,
                         Sums<kHeadSize>& value_grads) {
    const int warpgroup = warp / kWarpsPerWarpgroup;
    const Job& job = jobs_.message(job_stage);
    const auto& keys = shared_.keys[job_stage];
    const int stage = steps_.receive();
    const Step& step = steps_.message(stage);
    const auto &queries = shared_.queries[stage], &grads = shared_.grads[stage];

    Sums<kRows> scores, score_grads;
    start_product<Element>(scores, keys.rows_from(warpgroup * 64), queries.rows_from(0));
    const auto start_score_grads = [&] {
      start_product<Element>(score_grads, shared_.values[job_stage].rows_from(warpgroup * 64),
                             grads.rows_from(0));
    };
    constexpr bool kMasksFirst = kIsCrowded || (kTakesAll && kHeadSize > 64);
    if constexpr (!kMasksFirst) start_score_grads();
    const Scores arithmetic(params_, job, step, shared_.statistics[stage], first_key_of(job, warp));
    await_products<kMasksFirst ? 0 : 1>(scores);
    Pairs weights, factors, rounded_grads;
    arithmetic.mask(scores, factors);
    if constexpr (kMasksFirst) start_score_grads();
    arithmetic.weigh(scores, weights, factors);
    start_accumulating(value_grads, weights, grads.columns_from(0));

    await_products<1>(score_grads);
    arithmetic.differentiate(score_grads, rounded_grads, [&](int i) {
      return kTakesAll    ? factors.pair_at(i)
             : kIsCrowded ? weights.pair_at(i)
                          : float2{scores[i], scores[i + 1]};
    });

    // The warpgroups split the queries' gradient another way. The buffer is free: the other had
    // done with it before the last step's barrier.
    auto& exchanged = shared_.score_grads[stage];
    exchange(rounded_grads, exchanged, warp);
    // Of a single strip and panel, both compute the same, and one adds it.
    constexpr bool kSplitsColumns = kHeadSize > kChunkColumns;
    const int strip = kStrips == 2 ? warpgroup : 0, panel = kStrips == 2 ? 0 : warpgroup;
    Sums<std::min(kHeadSize, kChunkColumns)> query_grads;
    cutlass::arch::NamedBarrier::sync(2 * kWarpgroupThreads, kScoreGradsWritten);
    start_product<Element>(query_grads, exchanged.columns_from(strip),
                           keys.columns_from(kSplitsColumns ? panel : 0));
    start_accumulating(key_grads, rounded_grads, queries.columns_from(0));

    await_products<1>(query_grads, value_grads, weights);
    query_sums_.start_adding(query_grads, query_sums_.target(job, step, strip, panel, warp),
                             shared_.staging[warp], warp, stage);
    await_products<0>(key_grads, rounded_grads);
    steps_.release(stage);
    return arithmetic.state();
  }

  TK_DEVICE int run_wide_step(int job_stage, int warp, Sums<kHeadSize>& own_grads) {
    const int warpgroup = warp / kWarpsPerWarpgroup, own_warp = warp % kWarpsPerWarpgroup;
    const bool has_values = warpgroup == 0;
    const Job& job = jobs_.message(job_stage);
    const auto &keys = shared_.keys[job_stage], &values = shared_.values[job_stage];
    const int stage = steps_.receive();
    const Step& step = steps_.message(stage);
    const auto &queries = shared_.queries[stage], &grads = shared_.grads[stage];
    auto& exchanged = shared_.score_grads[0];
    const Chunk<Element> passed{shared_.score_grads[1].panels[0] + own_warp * kChunkBytes,
                                lane_index()};

    Sums<kRows> sums;
    const Scores arithmetic(params_, job, step, shared_.statistics[stage], first_key_of(job, warp));
    Pairs rounded, factors;
    Fragment fragment;
    if (has_values) {
      start_product<Element>(sums, keys.rows_from(0), queries.rows_from(0));
      await_products<0>(sums);
      arithmetic.mask(sums, factors);
      arithmetic.weigh(sums, rounded, factors);
      memcpy(&fragment, &factors, sizeof(fragment));
      passed.write(fragment);
      cutlass::arch::NamedBarrier::arrive(2 * kWarpgroupThreads, kFactorsWritten);
    } else {
      start_product<Element>(sums, values.rows_from(0), grads.rows_from(0));
      await_products<0>(sums);
      cutlass::arch::NamedBarrier::sync(2 * kWarpgroupThreads, kFactorsWritten);
      fragment = passed.read();
      memcpy(&factors, &fragment, sizeof(fragment));
      arithmetic.differentiate(sums, rounded, [&](int i) { return factors.pair_at(i); });
      exchange(rounded, exchanged, own_warp);
    }
    start_accumulating(own_grads, rounded, (has_values ? grads : queries).columns_from(0));

    cutlass::arch::NamedBarrier::sync(2 * kWarpgroupThreads, kScoreGradsWritten);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int panel = 2 * half + warpgroup;
      Sums<kChunkColumns> query_grads;
      start_product<Element>(query_grads, exchanged.columns_from(0), keys.columns_from(panel));
      const auto target = query_sums_.target(job, step, 0, panel, warp);
      if (half == 1) steps_.release(stage);
      await_products<0>(own_grads, rounded, query_grads);
      query_sums_.add(query_grads, target);
    }
    return arithmetic.state();
  }

  const BackwardParams& params_;
  const Problem& problem_;
  Shared& shared_;
  Cursor<Job, kKeyStages> jobs_;
  Cursor<Step, 2> steps_;
  QuerySums query_sums_;
};

template <class Element, int kHeadSize, class Kernel>
__global__ void __launch_bounds__(Kernel::kThreads, 1)
    attention_sm90_backward(const __grid_constant__ BackwardParams params) {
  extern __shared__ __align__(kSwizzlePeriodBytes) uint8_t shared[];
  Kernel(params, *reinterpret_cast<typename Kernel::Shared*>(shared)).run();
}

template <DType kDType>
void launch_backward_tiles(const Queue& queue, int blocks, const BackwardTile& tile,
                           const BackwardParams& params) {
  using Element = std::conditional_t<kDType == DType::kFloat16, __half, __nv_bfloat16>;
  with_index<std::size(kBackwardTiles)>(&tile - kBackwardTiles, [&](auto index) {
    constexpr int kIndex = decltype(index)::value;
    using Kernel = BackwardKernel<Element, kIndex>;
    launch<attention_sm90_backward<Element, kBackwardTiles[kIndex].head_size, Kernel>>(
        queue, {blocks, Kernel::kThreads, sizeof(typename Kernel::Shared)}, params);
  });
}

}  // namespace tk::attention
