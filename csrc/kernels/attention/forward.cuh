// The forward kernel: persistent, with a producer warp and a warpgroup per strip of queries.
//
// Two overlaps keep the tensor cores busy, as in FlashAttention-3. A warpgroup runs one tile's
// softmax under the previous tile's product with V. And the warpgroups take turns at starting their
// products, so that one's softmax also lies under another's products. Short sequences would spend
// their time starting and finishing jobs, so there each SM has several blocks of one warpgroup.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include "kernels/attention/dropout.cuh"
#include "kernels/attention/schedule.cuh"
#include "kernels/attention/softmax.cuh"
#include "kernels/common/launch.cuh"

namespace tk::attention {

template <class Element, int kTileIndex>
class ForwardKernel {
  static constexpr ForwardTile kTile = kForwardTiles[kTileIndex];
  static constexpr int kHeadSize = kTile.head_size, kValueSize = kTile.value_head_size;
  static constexpr int kConsumers = kTile.consumers;
  static constexpr int kQueryStages = kTile.query_stages, kStages = kTile.key_stages;
  static constexpr int kKeys = kTile.keys;
  static constexpr bool kDecodes = kTile.decodes, kTakesMask = kTile.takes >= Takes::kMasks;
  static constexpr bool kTakesDropout = kTile.takes == Takes::kAll && !kDecodes;
  static constexpr int kRows = kConsumers * kStripRows, kWarps = kConsumers * kWarpsPerWarpgroup;
  static constexpr bool kTradesRegisters = kTile.consumer_registers > 0;
  // That takes a whole warpgroup. A lone producer warp comes last, to keep the others aligned.
  static constexpr int kProducerWarp = kTradesRegisters ? 0 : kWarps;
  static constexpr int kFirstConsumerWarp = kTradesRegisters ? kWarpsPerWarpgroup : 0;
  using QueryTile = SharedTile<kRows, kHeadSize>;
  using KeyTile = SharedTile<kKeys, kHeadSize>;
  static constexpr int kValuePanels = ceil_div(kValueSize, kChunkColumns);
  static constexpr int kStagedChunks = std::min(kValuePanels, 2);

 public:
  static constexpr int kThreads =
      (kWarps + (kTradesRegisters ? kWarpsPerWarpgroup : 1)) * kWarpThreads;
  static constexpr int kBlocksPerSm = kTile.blocks_per_sm;

  struct Shared {
    QueryTile queries[kQueryStages];
    // Keys and values, in the order of their use: K0, K1, V0, K2, V1 and so on.
    KeyTile stages[kStages];
    uint8_t staging[kWarps][kDecodes ? 1 : kStagedChunks * kChunkBytes];
    Channel<Job, kQueryStages> jobs;
    Channel<LiveTile, kStages> tiles;
  };
  static_assert(sizeof(Shared) <= hopper_shared_bytes(kBlocksPerSm));

  TK_DEVICE ForwardKernel(const ForwardParams& params, Shared& shared)
      : params_(params),
        problem_(params.problem),
        shared_(shared),
        jobs_(shared.jobs),
        tiles_(shared.tiles) {}

  TK_DEVICE void run() {
    const int warp = warp_index();
    if (warp == 0 && cute::elect_one_sync()) {
      shared_.jobs.initialise(kWarps);
      shared_.tiles.initialise(kWarps);
      cutlass::arch::fence_barrier_init();
    } else if (warp == 1 && cute::elect_one_sync()) {
      for (const HeadsMap* source : {&params_.q, &params_.k, &params_.v}) {
        cute::prefetch_tma_descriptor(&source->map);
      }
    }
    if constexpr (kDecodes) clear_queries();
    __syncthreads();
    let_next_kernel_start();
    if (kTradesRegisters ? warp < kFirstConsumerWarp : warp == kProducerWarp) {
      if constexpr (kTradesRegisters)
        cutlass::arch::warpgroup_reg_dealloc<kTile.producer_registers>();
      if (warp == kProducerWarp) run_producer();
    } else {
      if constexpr (kTradesRegisters)
        cutlass::arch::warpgroup_reg_alloc<kTile.consumer_registers>();
      run_consumer(warp - kFirstConsumerWarp);
    }
  }

 private:
  TK_DEVICE int queries() const { return problem_.visibility.queries; }

  // TMA fills only the rows that exist, but the others take part in the softmax's votes.
  TK_DEVICE void clear_queries() const {
    auto* vectors = reinterpret_cast<uint4*>(shared_.queries);
    for (unsigned i = threadIdx.x; i < sizeof(shared_.queries) / sizeof(uint4); i += kThreads) {
      vectors[i] = {};
    }
    cute::tma_store_fence();
  }

  // It waits for the previous kernel as late as it can, because code that runs for the first time
  // is slow. The consumers touch global memory only for a job that it has sent.
  TK_DEVICE void run_producer() {
    for_each_job(params_, [&](Job job) {
      if constexpr (kDecodes) job.head *= params_.packed_heads;
      // Under a causal bound the last queries see the most keys.
      job.tile = (kDecodes ? params_.tiles : ceil_div(job.queries, kRows)) - 1 - job.tile;
      const int first_row = kDecodes ? 0 : job.tile * kRows;
      const int end_row = min(first_row + kRows, job.queries);
      int first_block = job.band.first_key(first_row) / kKeys;
      int blocks = ceil_div(max(job.band.end_key(end_row - 1), 0), kKeys) - first_block;
      if constexpr (kDecodes) {
        const int per_split = ceil_div(max(blocks, 0), params_.tiles);
        first_block += job.tile * per_split;
        blocks = min(blocks - job.tile * per_split, per_split);
      }
      if (kTakesMask && params_.states.data != nullptr) wait_for_previous_kernel();
      LiveTiles live(first_block, first_block + blocks, [&](int block) {
        const MaskStates states = kTakesMask ? params_.states : MaskStates{};
        return states.classify(job.band, job.batch, job.head, first_row, end_row, block, kKeys);
      });
      job.is_empty = live.is_done();

      const int key_head = params_.group.quotient(job.head);
      const auto send = [&](const HeadsMap& source, int panels, LiveTile tile) {
        tiles_.send(tile, panels * KeyTile::kPanelBytes, [&](int stage, uint64_t* barrier) {
          shared_.stages[stage].load(source, job.key(key_head, tile.index * kKeys), barrier,
                                     panels);
        });
      };
      wait_for_previous_kernel();
      // The first keys find room before the queries do.
      LiveTile previous{-1};
      do {
        LiveTile tile{-1};
        if (!live.is_done()) send(params_.k, KeyTile::kPanels, tile = live.next());
        if (previous.index >= 0) {
          send(params_.v, kValuePanels, previous);
        } else {
          const int rows = kDecodes ? queries() * params_.packed_heads : kRows;
          jobs_.send(job, job.is_empty ? 0 : rows * QueryTile::kPanels * kRowBytes,
                     [&](int stage, uint64_t* barrier) {
                       shared_.queries[stage].load(
                           params_.q, job.query(problem_.visibility, job.head, first_row), barrier);
                     });
        }
        previous.index = tile.index;
      } while (previous.index >= 0);
    });
    jobs_.send({-1}, 0, [](int, uint64_t*) {});
  }

  // Named barrier 1 + w gives warpgroup w its turn.
  TK_DEVICE void await_turn(int warpgroup) const {
    if (kConsumers > 1) cutlass::arch::NamedBarrier::sync(2 * kWarpgroupThreads, 1 + warpgroup);
  }
  TK_DEVICE void pass_turn(int warpgroup) const {
    const int next = warpgroup + 1 == kConsumers ? 0 : warpgroup + 1;
    if (kConsumers > 1) cutlass::arch::NamedBarrier::arrive(2 * kWarpgroupThreads, 1 + next);
  }

  TK_DEVICE void run_consumer(int warp) {
    const int warpgroup = warp / kWarpsPerWarpgroup;
    if (warpgroup == kConsumers - 1) pass_turn(warpgroup);
#pragma unroll 1
    while (true) {
      const int job_stage = jobs_.receive();
      // It stays in shared memory, where it takes no registers, until its stage is released.
      const Job& job = jobs_.message(job_stage);
      if (job.batch < 0) break;
      Sums<kValueSize> out;
      out.clear();
      RunningSoftmax softmax(params_.exponent_scale);
      const Place place =
          job.is_empty ? finish_with_queries(job_stage) : attend(job_stage, warp, out, softmax);
      if constexpr (kDecodes) {
        write_split(place, warp, out, softmax);
      } else {
        write_rows(place, warp, out, softmax);
      }
    }
    wait_for_stores<0>();
  }

  // Returns where the results go. When decoding, its row is the number of the split.
  TK_DEVICE Place finish_with_queries(int job_stage) const {
    const Job& job = jobs_.message(job_stage);
    const Place place = job.query(problem_.visibility, job.head, job.tile * (kDecodes ? 1 : kRows));
    jobs_.release(job_stage);
    return place;
  }

  TK_DEVICE Place attend(int job_stage, int warp, Sums<kValueSize>& out, RunningSoftmax& softmax) {
    const int warpgroup = warp / kWarpsPerWarpgroup;
    const Job& job = jobs_.message(job_stage);
    const auto strip = shared_.queries[job_stage].rows_from(warpgroup * kStripRows);
    Sums<kKeys> scores;
    Rounded<Element, kKeys> weights;
    LiveTile tile;
    // Returns whether the output needs rescaling.
    const auto weigh = [&](int key_stage) {
      tiles_.release(key_stage);
      apply_masks(job, warp, tile, scores);
      return softmax.exponentiate(scores);
    };
    // Once the last weights are free, because dropout needs their registers.
    const auto round_weights = [&] {
      weights.assign(scores);
      if (kTakesDropout && problem_.dropout) {
        for_each_kept</*kRowsAreKeys=*/false, kKeys>(
            problem_.dropout, job.batch, job.head, job.tile * kRows + warp * kChunkRows,
            tile.index * kKeys, [&](int i, uint32_t kept) { weights.pairs[i] &= kept; });
      }
    };

    int key_stage = tiles_.receive();
    start_product<Element>(scores, strip, shared_.stages[key_stage].rows_from(0));
    tile = tiles_.message(key_stage);
    await_products<0>(scores);
    weigh(key_stage);
    // The next keys, or the last values.
    int stage = tiles_.receive();
    round_weights();

#pragma unroll 1
    while (!(tile.state & kLast)) {
      key_stage = stage;
      await_turn(warpgroup);
      start_product<Element>(scores, strip, shared_.stages[key_stage].rows_from(0));
      const int value_stage = tiles_.receive();
      start_accumulating(out, weights, shared_.stages[value_stage].columns_from(0));
      pass_turn(warpgroup);
      tile = tiles_.message(key_stage);
      await_products<1>(scores);
      const bool rescales = weigh(key_stage);
      scores.fence();
      softmax.fence();
      // Its loop also keeps ptxas from moving the wait below up into the softmax.
      stage = tiles_.receive();
      await_products<0>(out, weights);
      tiles_.release(value_stage);
      if (rescales) softmax.rescale(out);
      round_weights();
    }

    if (const int first_key = tile.index * kKeys;
        problem_.visibility.ends_within(job.band, first_key, kKeys)) {
      shared_.stages[stage].clear_rows(job.band.keys - first_key, warpgroup);
    }
    const Place place = finish_with_queries(job_stage);
    start_accumulating(out, weights, shared_.stages[stage].columns_from(0));
    await_products<0>(out, weights);
    tiles_.release(stage);
    return place;
  }

  // The thread's row `h` within the block's tile.
  static TK_DEVICE int row_of(int warp, int h) {
    return warp * kChunkRows + 8 * h + lane_index() / 4;
  }

  // Rows past the last query repeat an earlier one.
  TK_DEVICE int query_of(const Job& job, int warp, int h) const {
    if (kDecodes) return row_of(warp, h) % queries();
    return min(job.tile * kRows + row_of(warp, h), queries() - 1);
  }

  TK_DEVICE void apply_masks(const Job& job, int warp, const LiveTile& tile,
                             Sums<kKeys>& scores) const {
    Scores<kTile.takes>(problem_).make(scores);
    if (kTakesMask && __builtin_expect(tile.state & kNeedsMask, false)) {
      with_mask_type<Element>(problem_.mask,
                              [&](auto* type) { add_mask(type, job, warp, tile, scores); });
    }
    if (tile.state & kNeedsBounds) {
      const int own_key = tile.index * kKeys + lane_index() % 4 * 2;
      int ends[2];
#pragma unroll
      for (int h = 0; h < 2; ++h) ends[h] = job.band.end_key(query_of(job, warp, h)) - own_key;
      scores.for_each([&](float& score, int h, int column) {
        if (column >= ends[h]) score = -INFINITY;
      });
      if (problem_.visibility.left != kUnlimited) {
        const int firsts[] = {job.band.first_key(query_of(job, warp, 0)) - own_key,
                              job.band.first_key(query_of(job, warp, 1)) - own_key};
        scores.for_each([&](float& score, int h, int column) {
          if (column < firsts[h]) score = -INFINITY;
        });
      }
    }
  }

  template <class T>
  TK_DEVICE void add_mask(const T*, const Job& job, int warp, const LiveTile& tile,
                          Sums<kKeys>& scores) const {
    const Mask& mask = problem_.mask;
    if (mask.column_stride == 0) {
      const auto bias = [&](int h) {
        return as_bias(*mask.row<T>(job.batch, job.head, query_of(job, warp, h)));
      };
      const float biases[] = {bias(0), bias(1)};
      return scores.for_each([&](float& score, int h, int) { score += biases[h]; });
    }
    const int own_key = tile.index * kKeys + lane_index() % 4 * 2;
    const int present = job.band.keys - own_key;
    // Adds one row of the mask to the rows `h` for which `applies` holds.
    const auto add_row = [&](int query, auto applies) {
      const T* row = mask.row<T>(job.batch, job.head, query) + own_key;
      constexpr int kPerBatch = 16;
#pragma unroll
      for (int first = 0; first < kKeys / 4; first += kPerBatch) {
        // A branch, so that the compiler cannot start more loads than there are registers for.
        if (tile.index * kKeys + 4 * first >= problem_.visibility.keys) break;
        T loaded[kPerBatch];
#pragma unroll
        for (int i = 0; i < kPerBatch; ++i) {
          const int column = (first + i) / 2 * 8 + i % 2;
          loaded[i] = column < present ? __ldg(row + column) : T{};
        }
#pragma unroll
        for (int i = 0; i < 2 * kPerBatch; ++i) {
          if (applies(i / 2 % 2)) scores[2 * first + i] += as_bias(loaded[i / 4 * 2 + i % 2]);
        }
      }
    };
    if (tile.state & kRowsDiffer) {
      add_row(query_of(job, warp, 0), [](int h) { return h == 0; });
      add_row(query_of(job, warp, 1), [](int h) { return h == 1; });
    } else {
      add_row(query_of(job, warp, 0) / kStripRows * kStripRows, [](int) { return true; });
    }
  }

  TK_DEVICE int64_t flat_row(int batch, int head, int query) const {
    return (int64_t{batch} * problem_.heads + head) * queries() + query;
  }

  TK_DEVICE void write_rows(const Place& at, int warp, Sums<kValueSize>& out,
                            const RunningSoftmax& softmax) const {
    float factors[2];
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const float sum = softmax.sum(h);
      factors[h] = sum == 0 ? 0 : approximate_reciprocal(sum);
      RowStatistics found{0, INFINITY};
      if (sum != 0) found = {softmax.reference(h), __log2f(sum)};
      if (problem_.sinks) {
        found =
            with_sink(found, problem_.sinks.template at<Element>(at.head), params_.exponent_scale);
        factors[h] = approximate_exp2(-found.log_sum);
      }
      if (kTakesDropout) factors[h] *= problem_.dropout.gain;
      const int query = at.row + row_of(warp, h);
      if (params_.statistics && lane_index() % 4 == 0 && query < queries()) {
        *params_.statistics.row<RowStatistics>(at.plane, at.head, query) = found;
      }
    }
    out.for_each([&](float& value, int h, int) { value *= factors[h]; });
    wait_for_stores<0>();
    store_rows<Element, kStagedChunks>(out, shared_.staging[warp], params_.out,
                                       {at.plane, at.head, at.row + warp * kChunkRows});
  }

  // The packed heads follow each other, as they do among all rows.
  TK_DEVICE void write_split(const Place& at, int warp, Sums<kValueSize>& out,
                             const RunningSoftmax& softmax) const {
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const float sum = softmax.sum(h);
      const int row = row_of(warp, h), column = lane_index() % 4 * 2;
      if (row >= queries() * params_.packed_heads) continue;
      float* split =
          params_.split_rows +
          (flat_row(at.plane, at.head, row) * params_.tiles + at.row) * split_floats(kValueSize);
#pragma unroll
      for (int j = 0; j < kValueSize / 8; ++j) {
        *reinterpret_cast<float2*>(split + 8 * j + column) = {out[4 * j + 2 * h],
                                                              out[4 * j + 2 * h + 1]};
      }
      if (column == 0)
        *reinterpret_cast<SplitEnd*>(split + kValueSize) = {softmax.reference(h), sum};
    }
  }

  const ForwardParams& params_;
  const Problem& problem_;
  Shared& shared_;
  Cursor<Job, kQueryStages> jobs_;
  Cursor<LiveTile, kStages> tiles_;
};

// The head size and the consumers are repeated in the name for the sake of profiles.
template <class Element, int kHeadSize, int kConsumers, class Kernel>
__global__ void __launch_bounds__(Kernel::kThreads, Kernel::kBlocksPerSm)
    attention_sm90_forward(const __grid_constant__ ForwardParams params) {
  extern __shared__ __align__(kSwizzlePeriodBytes) uint8_t shared[];
  Kernel(params, *reinterpret_cast<typename Kernel::Shared*>(shared)).run();
}

template <DType kDType>
void launch_forward_tiles(const Queue& queue, int blocks, const ForwardTile& tile,
                          const ForwardParams& params) {
  using Element = std::conditional_t<kDType == DType::kFloat16, __half, __nv_bfloat16>;
  with_index<std::size(kForwardTiles)>(&tile - kForwardTiles, [&](auto index) {
    constexpr ForwardTile kTile = kForwardTiles[decltype(index)::value];
    using Kernel = ForwardKernel<Element, decltype(index)::value>;
    launch<attention_sm90_forward<Element, kTile.head_size, kTile.consumers, Kernel>>(
        queue, {blocks, Kernel::kThreads, sizeof(typename Kernel::Shared)}, params);
  });
}

}  // namespace tk::attention
