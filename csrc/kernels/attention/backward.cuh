// The backward kernel: persistent, with a producer warp and two warpgroups of 64 keys each.
//
// A job is a block of keys, whose gradients stay in registers while the queries of every head that
// shares it pass by. Scores are computed transposed, so that they are the left operands of those
// gradients' products. The queries' gradients are added up in global memory.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include "kernels/activation/functions.cuh"
#include "kernels/attention/schedule.cuh"
#include "kernels/common/launch.cuh"

namespace tk::attention {

template <class Element, int kTileIndex, class Scores>
class BackwardKernel {
  static constexpr BackwardTile kTile = kBackwardTiles[kTileIndex];
  static constexpr int kHeadSize = kTile.head_size, kKeyStages = kTile.key_stages;
  static constexpr int kRows = kTile.rows, kStrips = kRows / kStripRows;
  static constexpr int kWarps = 2 * kWarpsPerWarpgroup;
  // Two tiles of sums for 128 queries leave no registers for reading a mask, or for keeping the
  // unrounded probabilities.
  static constexpr bool kIsCrowded = kRows > 64;

  struct Step {
    int head, first_row, state;
    int turn;  // how many jobs add to these queries' gradients before this one
  };

 public:
  static constexpr int kThreads = 3 * kWarpgroupThreads;

  struct Shared {
    SharedTile<kBlockKeys, kHeadSize> keys[kKeyStages], values[kKeyStages];
    SharedTile<kRows, kHeadSize> queries[2], grads[2];
    SharedTile<kBlockKeys, kRows> score_grads[2];
    float staging[kWarps][kFragmentFloats];
    StripStatistics statistics[2][kStrips];
    Channel<Job, kKeyStages> jobs;
    Channel<Step, 2> steps;
  };
  static_assert(sizeof(Shared) <= kHopperSharedBytes);

  TK_DEVICE BackwardKernel(const BackwardParams& params, Shared& shared)
      : params_(params),
        problem_(params.problem),
        shared_(shared),
        jobs_(shared.jobs),
        steps_(shared.steps) {}

  TK_DEVICE void run() {
    const int warp = warp_index();
    if (warp == 0 && cute::elect_one_sync()) {
      shared_.jobs.initialise(kWarps);
      shared_.steps.initialise(kWarps);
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
      if (warp == 0) run_producer();
    } else {
      cutlass::arch::warpgroup_reg_alloc<232>();
      run_consumer(warp - kWarpsPerWarpgroup);
    }
  }

 private:
  TK_DEVICE int64_t flat_strip(const Job& job, int head, int row) const {
    const int batch = params_.packed_tiles != nullptr ? 0 : job.batch;
    return (batch * problem_.heads + head) * params_.strips + job.first_query_tile * kStrips +
           row / kStripRows;
  }

  TK_DEVICE int classify(const Job& job, int head, int first_row, int block) const {
    return params_.states.classify(job.band, job.batch, head, first_row,
                                   min(first_row + kRows, job.queries), block);
  }

  // Jobs are handed out in the order of their blocks, so those that one waits for have begun.
  TK_DEVICE int turn_of(const Job& job, int head, int first_row) const {
    int turn = 0;
#pragma unroll 1
    for (int block = lane_index(); block < job.tile; block += kWarpThreads) {
      turn += classify(job, head, first_row, block) & kLive;
    }
    return __reduce_add_sync(kAllLanes, turn);
  }

  TK_DEVICE void send_job(const Job& job) {
    jobs_.send(job, job.is_empty ? 0 : 2 * sizeof(shared_.keys[0]),
               [&](int stage, uint64_t* barrier) {
                 const Place place = job.key(job.head, job.tile * kBlockKeys);
                 shared_.keys[stage].load(params_.k, place, barrier);
                 shared_.values[stage].load(params_.v, place, barrier);
               });
  }

  TK_DEVICE void send_step(const Job& job, const Step& step) {
    constexpr int kBytes = 2 * sizeof(shared_.queries[0]) + sizeof(shared_.statistics[0]);
    steps_.send(step, kBytes, [&](int stage, uint64_t* barrier) {
      const Place place = job.query(problem_.visibility, step.head, step.first_row);
      shared_.queries[stage].load(params_.q, place, barrier);
      cute::SM90_BULK_COPY_G2S::copy(
          params_.strip_statistics + flat_strip(job, step.head, step.first_row), barrier,
          shared_.statistics[stage], sizeof(shared_.statistics[0]));
      shared_.grads[stage].load(params_.grad_out, place, barrier);
    });
  }

  TK_DEVICE void run_producer() {
    for_each_job(params_, [&](Job job) {
      const int first_key = job.tile * kBlockKeys;
      const int last_tile =
          min(first_key + kBlockKeys - 1 + job.band.before, job.queries - 1) / kRows;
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
      Sums<kHeadSize> key_grads, value_grads;
      key_grads.clear();
      value_grads.clear();
      if (!job.is_empty) {
        if (const int first_key = job.tile * kBlockKeys;
            problem_.visibility.ends_within(job.band, first_key, kBlockKeys)) {
#pragma unroll 1
          for (auto* tile : {&shared_.keys[job_stage], &shared_.values[job_stage]}) {
            tile->clear_rows(job.band.keys - first_key, warp / kWarpsPerWarpgroup);
          }
        }
#pragma unroll 1
        while (!(run_step(job_stage, warp, key_grads, value_grads) & kLast)) {
        }
      }
      const Place place = job.key(job.head, job.tile * kBlockKeys + warp * kChunkRows);
      jobs_.release(job_stage);
      finish_adding();
      key_grads.for_each(
          [&](float& value, int, int) { value *= Scores::gradient_scale(problem_); });
      value_grads.for_each([](float& value, int, int) { value *= kUndoShift<Element>; });
      const auto store = [&](Sums<kHeadSize>& sums, const HeadsMap& target, uint8_t* staging) {
        store_rows<Element>(sums, staging, target, place);
      };
      auto* staging = reinterpret_cast<uint8_t*>(shared_.staging[warp]);
      if (params_.gradients.v) store(value_grads, params_.grad_v, staging);
      if constexpr (kHeadSize > kChunkColumns) wait_for_stores<0>();
      if (params_.gradients.k)
        store(key_grads, params_.grad_k, staging + (kHeadSize == 64 ? kChunkBytes : 0));
    }
    wait_for_stores<0>();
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
    const auto& statistics = shared_.statistics[stage];

    Sums<kRows> scores, score_grads;
    start_product<Element>(scores, keys.rows_from(warpgroup * 64), queries.rows_from(0));
    const auto start_score_grads = [&] {
      start_product<Element>(score_grads, shared_.values[job_stage].rows_from(warpgroup * 64),
                             grads.rows_from(0));
    };
    if constexpr (!kIsCrowded) start_score_grads();
    const int state = step.state;
    await_products<kIsCrowded ? 0 : 1>(scores);
    apply_masks(job, step, state, warp, scores);
    if constexpr (kIsCrowded) start_score_grads();
    exponentiate(job, step, statistics, scores);
    Rounded<Element, kRows> weights, rounded_grads;
    weights.assign(scores);
    start_accumulating(value_grads, weights, grads.columns_from(0));

    await_products<1>(score_grads);
    for_each_pair([&](int strip) { return statistics[strip].deltas; },
                  [&](int i, float2 deltas) {
                    const float2 pair = kIsCrowded ? unpack_pair<Element>(weights.pairs[i / 2])
                                                   : float2{scores[i], scores[i + 1]};
                    rounded_grads.pairs[i / 2] = pack_pair<Element>(
                        pair.x * (score_grads[i] * kUndoShift<Element> - deltas.x),
                        pair.y * (score_grads[i + 1] * kUndoShift<Element> - deltas.y));
                  });

    // The queries' gradient sums over both warpgroups' keys, so they split it another way. The
    // buffer is free: the other warpgroup had done with it before the last step's barrier.
    auto& exchanged = shared_.score_grads[stage];
#pragma unroll
    for (int panel = 0; panel < kStrips; ++panel) {
      Fragment fragment;
      memcpy(&fragment, rounded_grads.pairs + panel * fragment.kPairs, sizeof(fragment));
      Chunk<Element>{exchanged.panels[panel] + warp * kChunkBytes, lane_index()}.write(fragment);
    }
    cute::tma_store_fence();
    const int strip = kStrips == 2 ? warpgroup : 0, panel = kStrips == 2 ? 0 : warpgroup;
    Sums<kChunkColumns> query_grads;
    cutlass::arch::NamedBarrier::sync(2 * kWarpgroupThreads, 1);
    start_product<Element>(query_grads, exchanged.columns_from(strip), keys.columns_from(panel));
    start_accumulating(key_grads, rounded_grads, queries.columns_from(0));

    await_products<1>(query_grads, value_grads, weights);
    if (params_.query_sums != nullptr) {
      const int64_t panels =
          (flat_strip(job, step.head, step.first_row) + strip) * (kHeadSize / kChunkColumns) +
          panel;
      start_adding(query_grads, warp, panels * kWarpsPerWarpgroup + warp % kWarpsPerWarpgroup,
                   step.turn);
    }
    await_products<0>(key_grads, rounded_grads);
    steps_.release(stage);
    return state;
  }

  // Calls function(i, the values for the queries of sums i and i + 1), for every even i.
  // values_of(strip) holds one value per query.
  template <class ValuesOf, class Function>
  static TK_DEVICE void for_each_pair(ValuesOf&& values_of, Function&& function) {
    const int own = lane_index() % 4;
#pragma unroll
    for (int j = 0; j < kRows / 8; ++j) {
      const float2 pair = reinterpret_cast<const float2*>(values_of(j / 8))[j % 8 * 4 + own];
      function(4 * j, pair);
      function(4 * j + 2, pair);
    }
  }

  TK_DEVICE void exponentiate(const Job& job, const Step& step,
                              const StripStatistics (&statistics)[kStrips],
                              Sums<kRows>& scores) const {
    if (statistics[0].has_references | statistics[kStrips - 1].has_references) {
      const float* references =
          params_.references + flat_strip(job, step.head, step.first_row) * kStripRows;
      for_each_pair([&](int strip) { return references + strip * kStripRows; },
                    [&](int i, float2 pair) {
                      scores[i] -= pair.x;
                      scores[i + 1] -= pair.y;
                    });
    }
    for_each_pair(
        [&](int strip) { return statistics[strip].offsets; },
        [&](int i, float2 offsets) {
          scores[i] = approximate_exp2(fmaf(scores[i], params_.exponent_scale, -offsets.x));
          scores[i + 1] = approximate_exp2(fmaf(scores[i + 1], params_.exponent_scale, -offsets.y));
        });
  }

  static TK_DEVICE int key_of(const Job& job, int warp, int h) {
    return job.tile * kBlockKeys + warp * kChunkRows + 8 * h + lane_index() / 4;
  }

  TK_DEVICE void apply_masks(const Job& job, const Step& step, int state, int warp,
                             Sums<kRows>& scores) const {
    if (Scores::is_explicit(problem_)) {
      scores.for_each([&](float& score, int, int) { score = Scores::score(problem_, score); });
    }
    if (__builtin_expect(state & kNeedsMask, false)) {
      with_mask_type<Element>(problem_.mask,
                              [&](auto* type) { add_mask(type, job, step, state, warp, scores); });
    }
    if (state & kNeedsBounds) {
      const int own_query = step.first_row + lane_index() % 4 * 2;
      int firsts[2], lasts[2];
#pragma unroll
      for (int h = 0; h < 2; ++h) {
        const int key = key_of(job, warp, h);
        firsts[h] = key - job.band.after - own_query;
        lasts[h] = key < job.band.keys ? key + job.band.before - own_query : -1;
      }
      scores.for_each([&](float& score, int h, int column) {
        if (column < firsts[h] || column > lasts[h]) score = -INFINITY;
      });
    }
  }

  template <class T>
  TK_DEVICE void add_mask(const T*, const Job& job, const Step& step, int state, int warp,
                          Sums<kRows>& scores) const {
    const Mask& mask = problem_.mask;
    const int own_query = state & kRowsDiffer ? lane_index() % 4 * 2 : 0;
    const int present = job.queries - step.first_row - own_query;
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const int key = mask.column_stride == 0 ? 0 : min(key_of(job, warp, h), job.band.keys - 1);
      const T* start = mask.row<T>(job.batch, step.head, step.first_row + own_query) + key;
      const auto load = [&](int row) {
        return row < present ? __ldg(start + row * mask.row_stride) : T{};
      };
#pragma unroll
      for (int strip = 0; strip < kStrips; ++strip) {
        float* values = &scores[32 * strip + 2 * h];
        if (state & kRowsDiffer) {
#pragma unroll
          for (int i = 0; i < 16; ++i) {
            values[i / 2 * 4 + i % 2] += as_bias(load(strip * kStripRows + i / 2 * 8 + i % 2));
          }
        } else {
          const float bias = as_bias(load(strip * kStripRows));
#pragma unroll
          for (int i = 0; i < 16; ++i) values[i / 2 * 4 + i % 2] += bias;
        }
      }
    }
  }

  // Starts adding the warp's sums to fragment number `fragment` of the queries' gradients.
  TK_DEVICE void start_adding(Sums<kChunkColumns>& sums, int warp, int64_t fragment, int turn) {
    finish_adding();
    auto* staging = reinterpret_cast<float4*>(shared_.staging[warp]);
#pragma unroll
    for (int i = 0; i < Sums<kChunkColumns>::kCount; i += 4) {
      staging[i / 4 * kWarpThreads + lane_index()] = {sums[i], sums[i + 1], sums[i + 2],
                                                      sums[i + 3]};
    }
    if (params_.turns != nullptr) {
      held_turn_ = fragment;
      while (!__all_sync(kAllLanes, turn_counter().load(cuda::memory_order_acquire) == turn)) {
      }
      asm volatile("fence.proxy.async.global;" ::: "memory");
    }
    cute::tma_store_fence();
    __syncwarp();
    if (cute::elect_one_sync()) {
      asm volatile(
          "cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;" ::"l"(
              params_.query_sums + fragment * kFragmentFloats),
          "r"(cute::cast_smem_ptr_to_uint(staging)), "n"(sizeof(shared_.staging[0]))
          : "memory");
    }
    cute::tma_store_arrive();
  }

  // Frees the staging buffer and, in a fixed order, passes the turn on once the sums have landed.
  TK_DEVICE void finish_adding() {
    wait_for_stores<0>();
    if (held_turn_ < 0) return;
    asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
    asm volatile("fence.proxy.async.global;" ::: "memory");
    __syncwarp();
    if (cute::elect_one_sync()) turn_counter().fetch_add(1, cuda::memory_order_release);
    held_turn_ = -1;
  }

  TK_DEVICE cuda::atomic_ref<int, cuda::thread_scope_device> turn_counter() const {
    return cuda::atomic_ref<int, cuda::thread_scope_device>(params_.turns[held_turn_]);
  }

  const BackwardParams& params_;
  const Problem& problem_;
  Shared& shared_;
  Cursor<Job, kKeyStages> jobs_;
  Cursor<Step, 2> steps_;
  int held_turn_ = -1;  // the fragment that the warp is adding to
};

template <class Element, int kHeadSize, class Kernel>
__global__ void __launch_bounds__(Kernel::kThreads, 1)
    attention_sm90_backward(const __grid_constant__ BackwardParams params) {
  extern __shared__ __align__(kSwizzlePeriodBytes) uint8_t shared[];
  Kernel(params, *reinterpret_cast<typename Kernel::Shared*>(shared)).run();
}

template <DType kDType>
void launch_backward_tiles(const Queue& queue, int blocks, const BackwardParams& params) {
  using Element = std::conditional_t<kDType == DType::kFloat16, __half, __nv_bfloat16>;
  const BackwardTile& tile = backward_tile(kernel_head_size(params.problem));
  with_index<std::size(kBackwardTiles)>(&tile - kBackwardTiles, [&](auto index) {
    constexpr int kIndex = decltype(index)::value;
    using Kernel = BackwardKernel<Element, kIndex, ScaledScores>;
    launch<attention_sm90_backward<Element, kBackwardTiles[kIndex].head_size, Kernel>>(
        queue, {blocks, Kernel::kThreads, sizeof(typename Kernel::Shared)}, params);
  });
}

}  // namespace tk::attention
