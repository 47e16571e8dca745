// The kernel for products with few rows, whose time is that of reading `b` once.
//
// It computes the transposed tile, so that `b` fills the wgmma's 64 rows and `a` its narrow side.
// The blocks of a cluster each take a part of K, and add their sums through distributed shared
// memory in a fixed order. A block leaves room for a second on its SM, so that the next kernel can
// start fetching its weights while this one finishes.
#pragma once

#include "kernels/common/launch.cuh"
#include "kernels/gemm/element_epilogue.cuh"
#include "kernels/gemm/sm90/dispatch.cuh"
#include "kernels/gemm/sm90/mainloop.cuh"

namespace tk::gemm {

template <class Element, class Tile, class Params>
class SkinnyKernel {
 public:
  // One consumer warpgroup and a producer warp.
  static constexpr int kThreads = kWarpgroupThreads + kWarpThreads;

  // The sums replace the stages after the main loop. The padding spreads them over the banks.
  using SharedSums = float[Tile::kM][Tile::kN + 4];

  TK_DEVICE SkinnyKernel(const Params& params, uint8_t* shared)
      : params_(params),
        stages_(shared),
        pipeline_(reinterpret_cast<StageBarriers*>(shared + Tile::kStages * Tile::kStageBytes),
                  Tile::kStages, 1) {
    const TilePosition position = params.order.position(cute::cluster_id_in_grid().x);
    batch_ = params.batch_index(position.batch);
    first_row_ = position.row * Tile::kM;
    first_column_ = position.column * Tile::kN;
    if constexpr (kIsJoined) {
      part_ = params.part_at(first_column_);
      first_column_ -= own().first_column;
    }
    first_block_ = piece_start(params.k_blocks, params.splits, rank());
    block_count_ = piece_start(params.k_blocks, params.splits, rank() + 1) - first_block_;
  }

  TK_DEVICE void run() {
    const int warp = warp_index();

    if (warp == 0 && cute::elect_one_sync()) pipeline_.initialise(kWarpsPerWarpgroup);

    __syncthreads();
    if (warp < kWarpsPerWarpgroup) {
      run_consumer(warp);
    } else if (cute::elect_one_sync()) {
      run_producer();
    }
  }

 private:
  static_assert(Tile::kN == kWgmmaRows);
  // In the epilogue a thread has this many adjacent columns.
  static constexpr int kWidth = 4;
  static constexpr int kThreadsPerRow = Tile::kN / kWidth;
  using Sums = Accumulator<1, Tile::kM>;
  using Values = Vector<float, kWidth>;

  static constexpr bool kIsJoined = !std::is_same_v<Params, SkinnyParams>;

  // Holds the maps, the epilogue and the `n` of this block's product.
  TK_DEVICE const auto& own() const {
    if constexpr (kIsJoined) {
      return params_.parts[part_];
    } else {
      return params_;
    }
  }

  static TK_DEVICE int rank() { return cute::block_rank_in_cluster(); }
  TK_DEVICE SharedSums& shared_sums() const { return *reinterpret_cast<SharedSums*>(stages_); }

  TK_DEVICE void run_producer() {
    const TileLoader<Tile::kN> left(own().b_map, params_.b, {}, first_column_, batch_);
    const TileLoader<Tile::kM> right(own().a_map, params_.a, {}, first_row_, batch_);
    cute::prefetch_tma_descriptor(&own().a_map);
#pragma unroll 1
    for (int i = 0; i < min(block_count_, params_.prefetch_blocks); ++i) {
      left.prefetch(first_block_ + i);
    }
    wait_for_previous_kernel();

    produce(pipeline_, stages_, left, right, first_block_, block_count_, params_.clipped_bytes);
    // Any earlier, the next kernel's blocks would be placed unevenly and compete for bandwidth.
    let_next_kernel_start();
  }

  TK_DEVICE void run_consumer(int warp) {
    const int column = threadIdx.x % kThreadsPerRow * kWidth;
    wait_for_previous_kernel();
    const ElementEpilogue<Element, kWidth> epilogue(own().epilogue, batch_, first_column_ + column,
                                                    own().n, params_.alpha, params_.beta);

    Sums sums;
    consume<Element, Tile::kN>(pipeline_, {stages_, 0, params_.b.k_major, params_.a.k_major}, sums,
                               block_count_, [] {});
    publish(sums, warp);

    // The blocks take rows in turn.
    const int rows = min(params_.m - first_row_, Tile::kM), splits = params_.splits.value();
#pragma unroll 1
    for (int row = threadIdx.x / kThreadsPerRow * splits + rank(); row < rows;
         row += kWarpgroupThreads / kThreadsPerRow * splits) {
      Values total = add_parts(row, column);
      epilogue.run(first_row_ + row, total.values);
    }
    // A block's shared memory must outlive its peers' reads.
    __syncwarp();
    cute::cluster_arrive_relaxed();
    cute::cluster_wait();
  }

  // Makes this block's sums readable by the whole cluster.
  TK_DEVICE void publish(const Sums& sums, int warp) const {
    cutlass::arch::NamedBarrier::sync(kWarpgroupThreads, 0);
    const int lane = lane_index();
#pragma unroll
    for (int i = 0; i < Sums::kValuesPerBlock; ++i) {
      const int row = i / 4 * 8 + lane % 4 * 2 + i % 2;
      const int column = warp * kChunkRows + i % 4 / 2 * 8 + lane / 4;
      shared_sums()[row][column] = sums.values[0][i];
    }
    publish_to_cluster();
  }

  TK_DEVICE Values add_parts(int row, int column) const {
    const uint32_t address = cute::cast_smem_ptr_to_uint(&shared_sums()[row][column]);
    Values parts[kMaxClusterSize] = {};
#pragma unroll
    for (int peer = 0; peer < kMaxClusterSize; ++peer) {
      float* part = parts[peer].values;
      if (peer >= params_.splits.value()) continue;
      asm volatile("ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [%4];"
                   : "=f"(part[0]), "=f"(part[1]), "=f"(part[2]), "=f"(part[3])
                   : "r"(cute::set_block_rank(address, peer))
                   : "memory");
    }
#pragma unroll
    for (int peer = 1; peer < kMaxClusterSize; ++peer) {
#pragma unroll
      for (int i = 0; i < kWidth; ++i) parts[0].values[i] += parts[peer].values[i];
    }
    return parts[0];
  }

  const Params& params_;
  uint8_t* stages_;
  Pipeline pipeline_;
  BatchIndex batch_;
  int first_row_, first_column_;
  int first_block_, block_count_;
  int part_ = 0;
};

template <class Element, int kM, int kN, class Tile, class Params>
__global__ void __launch_bounds__(SkinnyKernel<Element, Tile, Params>::kThreads, 2)
    gemm_sm90_skinny(const __grid_constant__ Params params) {
  extern __shared__ __align__(kSwizzlePeriodBytes) uint8_t shared[];
  SkinnyKernel<Element, Tile, Params>(params, shared).run();
}

constexpr int kStagesOfLongKernel = 4096;  // of all its blocks: 32 MB of weights

template <class Element, class Params>
void launch_skinny_as(const Queue& queue, int tile_index, const Params& params) {
  constexpr FormBit kForm = std::is_same_v<Params, SkinnyParams> ? kPlain : kJoined;
  dispatch_tile<Kind::kSkinny, kForm>(tile_index, [&](auto tile) {
    using Tile = decltype(tile);
    using Kernel = SkinnyKernel<Element, Tile, Params>;
    static_assert(sizeof(typename Kernel::SharedSums) <= Tile::kStages * Tile::kStageBytes);
    constexpr int kSharedBytes = Tile::kStages * (Tile::kStageBytes + sizeof(StageBarriers));
    static_assert(kSharedBytes <= hopper_shared_bytes(2));
    const int splits = params.splits.value();
    const int64_t blocks = int64_t{params.order.count()} * splits;
    // Without clusters, two blocks may land on one SM while others stay idle. In a long kernel that
    // costs more than an early start gains, so each asks for just over half an SM.
    const bool is_alone = splits == 1 && blocks <= queue.device.sm_count &&
                          blocks * params.k_blocks >= kStagesOfLongKernel;
    const Grid grid{blocks, Kernel::kThreads,
                    is_alone ? hopper_shared_bytes(2) + 1024 : kSharedBytes, splits};
    launch<gemm_sm90_skinny<Element, Tile::kM, Tile::kN, Tile, Params>>(queue, grid, params);
  });
}

template <class Params>
void launch_skinny(const Queue& queue, DType dtype, int tile_index, const Params& params) {
  if (dtype == DType::kFloat16) {
    launch_skinny_as<__half>(queue, tile_index, params);
  } else {
    launch_skinny_as<__nv_bfloat16>(queue, tile_index, params);
  }
}

}  // namespace tk::gemm
