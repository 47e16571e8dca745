// The persistent, warp-specialised kernel: warpgroup 0 produces, and the others consume.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include "kernels/common/launch.cuh"
#include "kernels/gemm/convolution.cuh"
#include "kernels/gemm/dispatch.cuh"
#include "kernels/gemm/epilogue.cuh"
#include "kernels/gemm/gate_epilogue.cuh"
#include "kernels/gemm/gradient_epilogue.cuh"
#include "kernels/gemm/grouped.cuh"
#include "kernels/gemm/partials.cuh"
#include "kernels/gemm/row_sums.cuh"
#include "kernels/gemm/scaled.cuh"
#include "kernels/gemm/work_queue.cuh"

namespace tk::gemm {

template <class Element, class Tile, Form kForm>
class PersistentKernel {
 public:
  using Params = ParamsOf<kForm>;
  static constexpr int kThreads = (1 + Tile::kConsumers) * kWarpgroupThreads;

  // The table of groups takes the place of further buffers.
  static constexpr int kBuffers = kForm & kGrouped ? 1 : Tile::kStagingBuffers;

  struct Shared {
    uint8_t stages[Tile::kStages * Tile::kStageBytes];
    uint8_t staging[Tile::kConsumers * kWarpsPerWarpgroup][kBuffers * kChunkBytes];
    StageBarriers barriers[Tile::kStages];
    LoadBarriers load_barriers[Tile::kConsumers * kWarpsPerWarpgroup];
    WorkSlots slots;
    std::conditional_t<(kForm & kGrouped) != 0, GroupTable, char> groups;
  };
  static_assert(sizeof(Shared) <= kHopperSharedBytes);

  TK_DEVICE PersistentKernel(const Params& params, Shared& shared)
      : params_(params),
        shared_(shared),
        pipeline_(shared.barriers, Tile::kStages, cluster_size()) {}

  TK_DEVICE void run() {
    const int warp = warp_index();

    const int summers = sums_rows() ? kSummingWarps : 0;
    if (warp == 1 && cute::elect_one_sync()) pipeline_.initialise(kWarpsPerTile + summers);
    if (warp == 2 && cute::elect_one_sync()) prefetch_descriptors();
    if (warp == kDealingWarp && draws_jobs() && cute::elect_one_sync()) {
      shared_.slots.initialise((1 + Tile::kConsumers * kWarpsPerWarpgroup + summers) *
                               cluster_size());
    }
    let_next_kernel_start();
    if constexpr (kForm & kGrouped) shared_.groups.fill(params_, Tile::kM * params_.cluster_m);
    const int worker = cute::cluster_id_in_grid().x;
    // Unless it is known to be uniform, the main loop loses its uniform registers.
    const bool is_idle = kForm == kGroupedRows && __shfl_sync(kAllLanes, worker >= job_count(), 0);
    dealt_ = WorkReader(is_idle ? -1 : worker);
    if (warp < kWarpsPerWarpgroup) {
      // Found while the barriers are set up: the first load waits for both.
      const Work first = work(0);
      const WarpOrigin origin = tile_origin(first.tile);
      wait_for_barriers();
      if constexpr (kNeedsMoreRegisters) cutlass::arch::warpgroup_reg_dealloc<kProducerRegisters>();
      if (warp == 0) {
        if (!is_idle && cute::elect_one_sync()) run_producer(first, origin);
      } else if (warp == kDealingWarp) {
        const bool deals = draws_jobs() && !is_idle && cute::block_rank_in_cluster() == 0;
        if (deals && cute::elect_one_sync()) run_dealer();
      } else if (sums_rows()) {
        run_summer(warp - 1);
      }
    } else {
      wait_for_barriers();
      if constexpr (kNeedsMoreRegisters) cutlass::arch::warpgroup_reg_alloc<kConsumerRegisters>();
      run_consumer(warp - kWarpsPerWarpgroup);
    }
  }

 private:
  static constexpr bool kPingPong = Tile::kKind == Kind::kPingPong;
  static constexpr int kDealingWarp = 1 + kSummingWarps;
  static constexpr int kWarpsPerTile = Tile::kWarpgroupsPerTile * kWarpsPerWarpgroup;
  static constexpr int kRowsPerWarpgroup = Tile::kM / Tile::kWarpgroupsPerTile;
  // Named barriers 0 and 1 give the ping-pong warpgroups their turns.
  static constexpr int kSetUpBarrier = 2;

  // Tiles of unequal cost are drawn late, but so that the wait leaves no gap between the loads.
  static constexpr int kBlocksAfterDraw = 4;

  static constexpr int kProducerRegisters = 40;
  static constexpr int kConsumerRegisters = Tile::kConsumers == 2 ? 232 : 152;

  using Sums = Accumulator<kRowsPerWarpgroup / kWgmmaRows, Tile::kN>;

  using Finisher =
      ByForm<kForm, WarpEpilogue<Element, Sums, kBuffers>, PartEpilogue<Element, Sums, kBuffers>,
             GateEpilogue<Element, Sums, kBuffers>, GradientEpilogue<Element, Sums, kBuffers, 1>,
             GradientEpilogue<Element, Sums, kBuffers, 2>, GroupEpilogue<Element, Sums, kBuffers>,
             StoreEpilogue<Element, Sums, kBuffers>, ScaledEpilogue<Element, Sums, kBuffers>,
             ConvolutionEpilogue<Element, Sums, kBuffers>>;

  static constexpr int kDepth = kForm == kScaled ? 2 * kBlockK : kBlockK;
  static constexpr int kOutputColumns = kForm == kGate ? Tile::kN / 2 : Tile::kN;

  // Small tiles fit an even share of the registers, and start sooner without the exchange.
  static constexpr bool kNeedsMoreRegisters =
      (Sums::kBlocks + (kForm == kScaled)) * Sums::kValuesPerBlock > 64;

  TK_DEVICE bool sums_rows() const { return kForm == kPlain && params_.row_sums.data != nullptr; }
  TK_DEVICE bool draws_jobs() const {
    return kForm == kGroupedRows || params_.counter.state != nullptr;
  }
  TK_DEVICE int cluster_size() const { return params_.cluster_m * params_.cluster_n; }
  // A cluster's sides are 1 or 2, and its ranks run along M first.
  TK_DEVICE int rank_m() const { return cute::block_rank_in_cluster() & (params_.cluster_m - 1); }
  TK_DEVICE int rank_n() const { return cute::block_rank_in_cluster() >> (params_.cluster_m - 1); }

  TK_DEVICE int job_count() const {
    if constexpr (kForm == kGroupedRows) return shared_.groups.tile_count(params_);
    return params_.schedule.jobs();
  }

  // For a whole warp, or else for the producer.
  template <bool kIsWarp = true>
  TK_DEVICE Work work(int step) {
    const int index = draws_jobs() ? dealt_.index<kIsWarp>(shared_.slots, step)
                                   : cute::cluster_id_in_grid().x + step * params_.schedule.workers;
    if constexpr (kForm == kGroupedRows) {
      return shared_.groups.work_on_rows(params_, index);
    } else if constexpr (kForm == kGroupedDepth) {
      return shared_.groups.work_in_depth(params_, index);
    } else {
      return params_.schedule.work(index);
    }
  }

  // A group's tiles start on its first row, and are not pulled inside it.
  TK_DEVICE WarpOrigin origin_in_group(int tile) const {
    const TilePosition position = shared_.groups.position_on_rows(params_, tile);
    const int group = position.batch;
    const int row =
        shared_.groups.starts[group] + (position.row * params_.cluster_m + rank_m()) * Tile::kM;
    const int column = (position.column * params_.cluster_n + rank_n()) * Tile::kN;
    return {{group, 0}, row, pull_inside(column, Tile::kN, params_.n, kChunkColumns), row, column};
  }

  TK_DEVICE WarpOrigin tile_origin(int tile) const {
    if constexpr (kForm == kGroupedRows) return origin_in_group(max(tile, 0));
    const TilePosition position = params_.schedule.order.position(tile);
    const int row = (position.row * params_.cluster_m + rank_m()) * Tile::kM;
    int column = (position.column * params_.cluster_n + rank_n()) * kOutputColumns;
    int part = 0, n = params_.n;
    if constexpr (kForm == kJoined) {
      part = params_.part_at(column);
      column -= params_.parts[part].first_column;
      n = params_.parts[part].n;
    }
    return {params_.batch_index(position.batch),
            pull_inside(row, Tile::kM, params_.m, kChunkRows),
            pull_inside(column, kOutputColumns, n, kChunkColumns),
            row,
            column,
            part};
  }

  // Forms that have only one layout get only its code.
  static TK_DEVICE OperandLayout known(OperandLayout layout, bool is_a) {
    if (kForm & (kScaled | kConvolution) || (kForm == kGroupedRows && is_a)) layout.k_major = true;
    if (kForm == kGroupedDepth) layout.k_major = false;
    return layout;
  }
  TK_DEVICE OperandLayout a_layout() const { return known(params_.a, true); }
  TK_DEVICE OperandLayout b_layout() const { return known(params_.b, false); }

  TK_DEVICE Sharing a_sharing() const {
    const uint16_t same_rows = (1 | 1 << params_.cluster_m) << rank_m();
    return {params_.cluster_n, rank_n(), same_rows};
  }

  TK_DEVICE Sharing b_sharing() const {
    const uint16_t same_columns = 0b11 << 2 * rank_n();
    return {params_.cluster_m, rank_m(), same_columns};
  }

  TK_DEVICE TileLoader<Tile::kM, kDepth> a_loader(const CUtensorMap& map, const WarpOrigin& origin,
                                                  int first_depth = 0) const {
    return {map, a_layout(), a_sharing(), origin.row, origin.batch, first_depth};
  }

  TK_DEVICE TileLoader<kOutputColumns, kDepth> b_loader(const CUtensorMap& map,
                                                        const WarpOrigin& origin,
                                                        int first_depth = 0) const {
    return {map, b_layout(), b_sharing(), origin.column, origin.batch, first_depth};
  }

  // Calls function(left loader, right loader, first block, block count) for the K blocks of a tile
  // from `first` on, once for each pair of operands that they lie in.
  template <class Function>
  TK_DEVICE void for_each_run(const WarpOrigin& origin, int first, int count,
                              Function&& function) const {
    if constexpr (kForm == kJoined) {
      const int end_part = params_.shares_output ? params_.part_count : origin.part + 1;
#pragma unroll 1
      for (int index = origin.part; index < end_part; ++index) {
        const Part& part = params_.parts[index];
        const int start = max(first, part.first_block), end = min(first + count, part.end_block);
        function(a_loader(part.a_map, origin), b_loader(part.b_map, origin),
                 start - part.first_block, end - start);
      }
    } else if constexpr (kForm == kGate) {
      const StackedLoader<Tile::kN> both{b_loader(params_.b_map, origin),
                                         b_loader(params_.up_map, origin)};
      function(a_loader(params_.a_map, origin), both, first, count);
    } else if constexpr (kForm == kGroupedDepth) {
      const int group = origin.batch.inner;
      const WarpOrigin in_group = origin.in_plane(shared_.groups.starts[group]);
      const int first_depth = shared_.groups.size(group) - shared_.groups.blocks(group) * kBlockK;
      function(a_loader(params_.a_map, in_group, first_depth),
               b_loader(params_.b_map, in_group, first_depth), first, count);
    } else if constexpr (kForm == kConvolution) {
      function(WindowLoader<Tile::kM>(params_, a_sharing(), origin.row),
               FilterLoader<Tile::kN>{params_, b_sharing(), origin.column}, first, count);
    } else {
      function(a_loader(params_.a_map, origin), b_loader(params_.b_map, origin), first, count);
    }
  }

  TK_DEVICE void prefetch_descriptors() const {
    if constexpr (kForm == kJoined) {
#pragma unroll 1
      for (int index = 0; index < params_.part_count; ++index) {
        cute::prefetch_tma_descriptor(&params_.parts[index].a_map);
        cute::prefetch_tma_descriptor(&params_.parts[index].b_map);
      }
    } else {
      cute::prefetch_tma_descriptor(&params_.a_map);
      cute::prefetch_tma_descriptor(&params_.b_map);
      if constexpr (kForm == kGate) cute::prefetch_tma_descriptor(&params_.up_map);
    }
  }

  TK_DEVICE void wait_for_barriers() const {
    cutlass::arch::NamedBarrier::sync(kThreads, kSetUpBarrier);
    if (cluster_size() > 1) {
      // Relaxed, since `initialise` has its own, much cheaper fence.
      cute::cluster_arrive_relaxed();
      cute::cluster_wait();
    }
  }

  TK_DEVICE void run_producer(Work next, WarpOrigin origin) {
    for_each_run(origin, next.first_block, min(next.block_count, params_.prefetch_blocks),
                 [](const auto& left, const auto& right, int first, int count) {
#pragma unroll 1
                   for (int block = first; block < first + count; ++block) {
                     left.prefetch(block);
                     right.prefetch(block);
                   }
                 });
    wait_for_previous_kernel();
    const auto load = [&](int first_block, int block_count) {
      for_each_run(origin, first_block, block_count,
                   [&](const auto& left, const auto& right, int first, int count) {
                     produce(pipeline_, shared_.stages, left, right, first, count);
                   });
    };
#pragma unroll 1
    for (int step = 1;; ++step) {
      int early_blocks = 0;
      if constexpr (kForm == kGroupedRows) {
        early_blocks = max(next.block_count - kBlocksAfterDraw, 0);
        load(0, early_blocks);
      }
      if (draws_jobs()) shared_.slots.ask_for_next();
      load(next.first_block + early_blocks, next.block_count - early_blocks);
      next = work</*kIsWarp=*/false>(step);
      if (next.tile < 0) break;
      origin = tile_origin(next.tile);
    }
    pipeline_.drain();
  }

  TK_DEVICE void run_dealer() const {
    wait_for_previous_kernel();
    WorkDealer(params_, shared_.slots, job_count()).run();
  }

  TK_DEVICE void run_summer(int warp) {
    wait_for_previous_kernel();
#pragma unroll 1
    for (int step = 0;; ++step) {
      const Work next = work(step);
      if (next.tile < 0) break;
      RowSummer<Element, Tile> summer(params_, tile_origin(next.tile), warp);
      summer.add_stages(pipeline_, shared_.stages, next.block_count);
      summer.finish(next, cute::block_rank_in_cluster() * kSummingWarps + warp,
                    cluster_size() * kSummingWarps);
    }
  }

  // Ping-pong warpgroups use the tensor cores in turn. That also keeps each within one lap of the
  // ring, which a barrier's single phase bit needs.
  static TK_DEVICE void await_turn(int warpgroup) {
    cutlass::arch::NamedBarrier::sync(2 * kWarpgroupThreads, warpgroup);
  }
  static TK_DEVICE void give_turn(int warpgroup) {
    cutlass::arch::NamedBarrier::arrive(2 * kWarpgroupThreads, warpgroup);
  }

  TK_DEVICE Finisher make_epilogue(int warp) const {
    if constexpr (kForm & kGradients) {
      return {params_, shared_.staging[warp], shared_.load_barriers[warp]};
    } else if constexpr (kForm == kGroupedRows) {
      return {params_, shared_.staging[warp], shared_.groups};
    } else {
      return {params_, shared_.staging[warp]};
    }
  }

  template <class Callback>
  TK_DEVICE void multiply(const ConsumerView& view, const WarpOrigin& origin, Sums& sums,
                          int blocks, Callback&& when_issued) {
    if constexpr (kForm == kScaled) {
      static_assert(!kPingPong, "another warpgroup must multiply while one adds");
      consume_fp8<Tile::kM>(pipeline_, view, sums, blocks);
    } else {
      if constexpr (kForm == kGroupedRows && kPingPong && Sums::kBlocks == 2) {
        // Half of the groups end in the top half of a tile.
        if (shared_.groups.starts[origin.batch.inner + 1] - origin.first_own_row <= kWgmmaRows) {
          return consume<Element, Tile::kM, /*kIdleBlocks=*/1>(pipeline_, view, sums, blocks,
                                                               when_issued);
        }
      }
      consume<Element, Tile::kM>(pipeline_, view, sums, blocks, when_issued);
    }
  }

  TK_DEVICE void run_consumer(int warp) {
    const int warpgroup = warp / kWarpsPerWarpgroup;
    const int first_row = kPingPong ? 0 : warpgroup * kRowsPerWarpgroup;
    const ConsumerView view{shared_.stages, first_row, a_layout().k_major, b_layout().k_major};
    Finisher epilogue = make_epilogue(warp);
    if (warp == 0 && params_.out_is_aligned && cute::elect_one_sync()) {
      cute::prefetch_tma_descriptor(&params_.out_map);
    }

#pragma unroll 1
    for (int step = kPingPong ? warpgroup : 0;; step += kPingPong ? 2 : 1) {
      const Work next = work(step);
      if (next.tile < 0) {
        if (kPingPong && step > 0 && work(step - 1).tile >= 0) await_turn(warpgroup);
        break;
      }
      WarpOrigin origin = tile_origin(next.tile);
      origin.row += first_row + warp % kWarpsPerWarpgroup * kChunkRows;

      wait_for_previous_kernel();
      // The gradient epilogues and an addend start loads that only `run` completes.
      if (!(kForm & kGradients) || !next.contributes) epilogue.prepare(origin);
      if constexpr (kForm & (kPlain | kConvolution)) {
        if (!next.contributes) epilogue.prepare_addend(origin);
      }

      if (kPingPong && step > 0) {
        pipeline_.skip(work(step - 1).block_count);
        await_turn(warpgroup);
      }

      Sums sums;
      multiply(view, origin, sums, next.block_count, [&] {
        // Also after the last tile, which the dealer may not yet have shown to be the last.
        if (kPingPong) give_turn(1 - warpgroup);
      });

      const WarpPartials<Sums> partials(
          params_.partials, cute::block_rank_in_cluster() * kWarpsPerTile + warp % kWarpsPerTile,
          cluster_size() * kWarpsPerTile);
      if constexpr (!can_cut(kForm, Tile::kN)) {
        epilogue.run(sums, origin);
      } else if (next.contributes) {
        partials.contribute(sums, next.first_slot);
      } else {
        partials.collect(sums, next.first_slot, next.slot_count);
        epilogue.run(sums, origin);
      }
    }
    wait_for_stores<0>();
  }

  const Params& params_;
  Shared& shared_;
  Pipeline pipeline_;
  WorkReader dealt_;
};

// The tile's size is repeated in the name for the sake of profiles.
template <class Element, int kM, int kN, Form kForm, class Tile, class Params>
__global__ void __launch_bounds__(PersistentKernel<Element, Tile, kForm>::kThreads, 1)
    gemm_sm90_persistent(const __grid_constant__ Params params) {
  using Kernel = PersistentKernel<Element, Tile, kForm>;
  extern __shared__ __align__(kSwizzlePeriodBytes) uint8_t shared[];
  Kernel(params, *reinterpret_cast<typename Kernel::Shared*>(shared)).run();
}

template <DType kDType, Kind kKind, Form kForm>
void launch_persistent(const Queue& queue, int tile_index, const ParamsOf<kForm>& params) {
  using Element = std::conditional_t<kDType == DType::kFloat16, __half, __nv_bfloat16>;
  dispatch_tile<kKind, kForm>(tile_index, [&](auto tile) {
    using Tile = decltype(tile);
    using Kernel = PersistentKernel<Element, Tile, kForm>;
    const int cluster_size = params.cluster_m * params.cluster_n;
    const Grid grid{params.schedule.workers * cluster_size, Kernel::kThreads,
                    sizeof(typename Kernel::Shared), cluster_size};
    launch<gemm_sm90_persistent<Element, Tile::kM, Tile::kN, kForm, Tile, ParamsOf<kForm>>>(
        queue, grid, params);
  });
}

}  // namespace tk::gemm
