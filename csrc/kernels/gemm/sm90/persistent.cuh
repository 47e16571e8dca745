// The persistent, warp-specialised kernel: warpgroup 0 produces, and the others consume.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include "kernels/common/launch.cuh"
#include "kernels/gemm/sm90/dispatch.cuh"
#include "kernels/gemm/sm90/form.cuh"
#include "kernels/gemm/sm90/partials.cuh"
#include "kernels/gemm/sm90/row_sums.cuh"
#include "kernels/gemm/sm90/work_queue.cuh"

namespace tk::gemm {

template <class Element, class Tile, class Form>
class PersistentKernel {
  using Block = gemm::Block<Element, Tile, Form>;
  using Params = typename Form::Params;
  using Scheduler = typename Form::Scheduler;
  using Operands = typename Form::Operands;
  using Sums = typename Block::Sums;

 public:
  static constexpr int kThreads = (1 + Tile::kConsumers) * kWarpgroupThreads;

  struct Shared {
    uint8_t stages[Operands::kMayBeTrimmed ? Tile::kRingBytes : Tile::kStages * Tile::kStageBytes];
    uint8_t staging[Tile::kConsumers * kWarpsPerWarpgroup][Block::kBuffers * kChunkBytes];
    StageBarriers barriers[Operands::kMayBeTrimmed ? kMostStages : Tile::kStages];
    WarpMemory::Barriers load_barriers[Tile::kConsumers * kWarpsPerWarpgroup];
    WorkSlots slots;
    typename Scheduler::Table table;
  };
  static_assert(sizeof(Shared) <= kHopperSharedBytes);

  TK_DEVICE PersistentKernel(const Params& params, Shared& shared)
      : params_(params),
        shared_(shared),
        block_{params, shared.table},
        pipeline_(shared.barriers, Operands::kMayBeTrimmed ? params.stages : Tile::kStages,
                  cluster_size()) {}

  TK_DEVICE void run() {
    const int warp = warp_index();

    const int summers = sums_rows() ? kHelperWarps : 0;
    constexpr int kGatherers = Operands::kGathers ? kHelperWarps : 0;
    if (warp == 1 && cute::elect_one_sync()) {
      pipeline_.initialise(kWarpsPerTile + summers, 1 + kGatherers * kWarpThreads);
    }
    if (warp == 2 && cute::elect_one_sync()) Operands::prefetch_descriptors(params_);
    if (warp == kDealingWarp && draws_jobs() && cute::elect_one_sync()) {
      shared_.slots.initialise((1 + Tile::kConsumers * kWarpsPerWarpgroup + summers + kGatherers) *
                               cluster_size());
    }
    let_next_kernel_start();
    Scheduler::fill_table(block_);
    const int worker = cute::cluster_id_in_grid().x;
    // Unless it is known to be uniform, the main loop loses its uniform registers.
    const bool is_idle =
        Scheduler::kIsRagged && __shfl_sync(kAllLanes, worker >= Scheduler::job_count(block_), 0);
    dealt_ = WorkReader(is_idle ? -1 : worker);
    if (warp < kWarpsPerWarpgroup) {
      // Found while the barriers are set up: the first load waits for both.
      const Work first = work(0);
      const WarpOrigin origin = Scheduler::origin(block_, first.tile);
      wait_for_barriers();
      if (is_called_off()) return;
      if constexpr (kNeedsMoreRegisters) cutlass::arch::warpgroup_reg_dealloc<kProducerRegisters>();
      if (warp == 0) {
        if (!is_idle && cute::elect_one_sync()) run_producer(first, origin);
      } else if (warp == kDealingWarp) {
        const bool deals = draws_jobs() && !is_idle && cute::block_rank_in_cluster() == 0;
        if (deals && cute::elect_one_sync()) run_dealer();
      } else if constexpr (Operands::kGathers) {
        run_gatherer(warp - 1);
      } else if (sums_rows()) {
        run_summer(warp - 1);
      }
    } else {
      wait_for_barriers();
      if (is_called_off()) return;
      if constexpr (kNeedsMoreRegisters) cutlass::arch::warpgroup_reg_alloc<kConsumerRegisters>();
      run_consumer(warp - kWarpsPerWarpgroup);
    }
  }

 private:
  static constexpr bool kPingPong = Tile::kKind == Kind::kPingPong;
  static constexpr int kDealingWarp = 1 + kHelperWarps;
  static constexpr int kWarpsPerTile = Tile::kWarpgroupsPerTile * kWarpsPerWarpgroup;
  static constexpr int kRowsPerWarpgroup = Tile::kM / Tile::kWarpgroupsPerTile;
  // Named barriers 0 and 1 give the ping-pong warpgroups their turns.
  static constexpr int kSetUpBarrier = 2;

  // Tiles of unequal cost are drawn late, but so that the wait leaves no gap between the loads.
  static constexpr int kBlocksAfterDraw = 4;

  static constexpr int kProducerRegisters = 40;
  static constexpr int kConsumerRegisters = Tile::kConsumers == 2 ? 232 : 152;

  // Small tiles fit an even share of the registers, and start sooner without the exchange.
  static constexpr bool kNeedsMoreRegisters =
      (Sums::kBlocks + Operands::kExtraBlocks) * Sums::kValuesPerBlock > 64;

  // For a whole warp, after the set-up: any earlier, it would delay the first loads.
  TK_DEVICE bool is_called_off() const {
    const Condition& condition = params_.condition;
    if (!takes_condition(Form::kBit, Tile::kM, Tile::kN) || condition.value == nullptr)
      return false;
    wait_for_previous_kernel();
    // Unless it is known to be uniform, the main loop loses its uniform registers.
    return __any_sync(kAllLanes, __ldcg(condition.value) != condition.expected);
  }

  TK_DEVICE bool sums_rows() const {
    return Form::Epilogue::kTakesRowSums && params_.row_sums.data != nullptr;
  }
  TK_DEVICE bool draws_jobs() const {
    return Scheduler::kIsRagged || params_.counter.state != nullptr;
  }
  TK_DEVICE int cluster_size() const { return block_.cluster_size(); }

  // For a whole warp, or else for the producer.
  template <bool kIsWarp = true>
  TK_DEVICE Work work(int step) {
    const int index = draws_jobs() ? dealt_.index<kIsWarp>(shared_.slots, step)
                                   : cute::cluster_id_in_grid().x + step * params_.schedule.workers;
    return Scheduler::work(block_, index);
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
    Operands::for_each_run(block_, origin, next.first_block,
                           min(next.block_count, params_.prefetch_blocks),
                           [](const auto& left, const auto& right, int first, int count) {
#pragma unroll 1
                             for (int block = first; block < first + count; ++block) {
                               left.prefetch(block);
                               right.prefetch(block);
                             }
                           });
    wait_for_previous_kernel();
    const auto load = [&](int first_block, int block_count) {
      Operands::for_each_run(block_, origin, first_block, block_count,
                             [&](const auto& left, const auto& right, int first, int count) {
                               produce(pipeline_, shared_.stages, left, right, first, count,
                                       params_.clipped_bytes);
                             });
    };
#pragma unroll 1
    for (int step = 1;; ++step) {
      int early_blocks = 0;
      if constexpr (Scheduler::kIsRagged) {
        early_blocks = max(next.block_count - kBlocksAfterDraw, 0);
        load(0, early_blocks);
      }
      if (draws_jobs()) shared_.slots.ask_for_next();
      load(next.first_block + early_blocks, next.block_count - early_blocks);
      next = work</*kIsWarp=*/false>(step);
      if (next.tile < 0) break;
      origin = Scheduler::origin(block_, next.tile);
    }
    pipeline_.drain();
  }

  TK_DEVICE void run_dealer() const {
    wait_for_previous_kernel();
    WorkDealer(params_, shared_.slots, Scheduler::job_count(block_)).run();
  }

  TK_DEVICE void run_summer(int warp) {
    wait_for_previous_kernel();
#pragma unroll 1
    for (int step = 0;; ++step) {
      const Work next = work(step);
      if (next.tile < 0) break;
      RowSummer<Element, Tile> summer(params_, Scheduler::origin(block_, next.tile), warp);
      summer.add_stages(pipeline_, shared_.stages, next.block_count);
      summer.finish(next, cute::block_rank_in_cluster() * kHelperWarps + warp,
                    cluster_size() * kHelperWarps);
    }
  }

  TK_DEVICE void run_gatherer(int warp) {
    wait_for_previous_kernel();
#pragma unroll 1
    for (int step = 0;; ++step) {
      const Work next = work(step);
      if (next.tile < 0) break;
      const WarpOrigin origin = Scheduler::origin(block_, next.tile);
      const typename Operands::template Gatherer<Tile::kM> rows(
          params_, origin.row, Scheduler::row_end(block_, origin), warp);
#pragma unroll 1
      for (int block = 0; block < next.block_count; ++block) {
        pipeline_.wait_until_empty();
        rows.load(block, shared_.stages + pipeline_.stage() * Tile::kStageBytes);
        pipeline_.arrive_after_copies();
        pipeline_.advance();
      }
    }
    asm volatile("cp.async.wait_all;" ::: "memory");
  }

  // Ping-pong warpgroups use the tensor cores in turn. That also keeps each within one lap of the
  // ring, which a barrier's single phase bit needs.
  static TK_DEVICE void await_turn(int warpgroup) {
    cutlass::arch::NamedBarrier::sync(2 * kWarpgroupThreads, warpgroup);
  }
  static TK_DEVICE void give_turn(int warpgroup) {
    cutlass::arch::NamedBarrier::arrive(2 * kWarpgroupThreads, warpgroup);
  }

  template <class Callback>
  TK_DEVICE void multiply(const ConsumerView& view, const WarpOrigin& origin, Sums& sums,
                          const Work& work, Callback&& when_issued) {
    if constexpr (Scheduler::kIsRagged && Tile::kM == 2 * kWgmmaRows) {
      // Half of the ragged ends lie in the top half of a tile.
      const bool has_lower_half = kPingPong || view.first_row > 0;
      if (has_lower_half &&
          Scheduler::row_end(block_, origin) - origin.first_own_row <= kWgmmaRows) {
        return Operands::template multiply<Block, /*kIdleBlocks=*/1>(
            block_, origin, pipeline_, view, sums, work.first_block, work.block_count, when_issued);
      }
    }
    Operands::template multiply<Block, 0>(block_, origin, pipeline_, view, sums, work.first_block,
                                          work.block_count, when_issued);
  }

  TK_DEVICE void run_consumer(int warp) {
    const int warpgroup = warp / kWarpsPerWarpgroup;
    const int first_row = kPingPong ? 0 : warpgroup * kRowsPerWarpgroup;
    const ConsumerView view{shared_.stages, first_row, block_.a_layout().k_major,
                            block_.b_layout().k_major};
    typename Form::Epilogue::template Warp<Block> epilogue(
        block_, {shared_.staging[warp], shared_.load_barriers[warp]});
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
      WarpOrigin origin = Scheduler::origin(block_, next.tile);
      origin.row += first_row + warp % kWarpsPerWarpgroup * kChunkRows;

      wait_for_previous_kernel();
      epilogue.prepare(origin, /*will_run=*/!next.contributes);

      if (kPingPong && step > 0) {
        pipeline_.skip(work(step - 1).block_count);
        await_turn(warpgroup);
      }

      Sums sums;
      multiply(view, origin, sums, next, [&] {
        // Also after the last tile, which the dealer may not yet have shown to be the last.
        if (kPingPong) give_turn(1 - warpgroup);
      });

      const WarpPartials<Sums> partials(
          params_.partials, cute::block_rank_in_cluster() * kWarpsPerTile + warp % kWarpsPerTile,
          cluster_size() * kWarpsPerTile);
      if constexpr (!can_split_k(Form::kBit, Tile::kN)) {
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
  const Block block_;
  Pipeline pipeline_;
  WorkReader dealt_;
};

// The tile's size is repeated in the name for the sake of profiles.
template <class Element, int kM, int kN, class Form, class Tile>
__global__ void __launch_bounds__(PersistentKernel<Element, Tile, Form>::kThreads, 1)
    gemm_sm90_persistent(const __grid_constant__ typename Form::Params params) {
  using Kernel = PersistentKernel<Element, Tile, Form>;
  extern __shared__ __align__(kSwizzlePeriodBytes) uint8_t shared[];
  Kernel(params, *reinterpret_cast<typename Kernel::Shared*>(shared)).run();
}

template <DType kDType, Kind kKind, class Form>
void launch_persistent(const Queue& queue, int tile_index, const typename Form::Params& params) {
  using Element = std::conditional_t<kDType == DType::kFloat16, __half, __nv_bfloat16>;
  dispatch_tile<kKind, Form::kBit>(tile_index, [&](auto tile) {
    using Tile = decltype(tile);
    using Kernel = PersistentKernel<Element, Tile, Form>;
    const int cluster_size = params.cluster_m * params.cluster_n;
    const Grid grid{params.schedule.workers * cluster_size, Kernel::kThreads,
                    sizeof(typename Kernel::Shared), cluster_size};
    launch<gemm_sm90_persistent<Element, Tile::kM, Tile::kN, Form, Tile>>(queue, grid, params);
  });
}

}  // namespace tk::gemm
