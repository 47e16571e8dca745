// The kernel for products with few rows, whose time is that of reading `b` once.
//
// It computes the transposed tile, so that `b` fills the wgmma's 64 rows and `a` its narrow side.
// The blocks of a cluster each take a part of K, and add their sums through distributed shared
// memory in a fixed order. A block leaves room for a second on its SM, so that the next kernel can
// start fetching its weights while this one finishes.
#include <cooperative_groups.h>

#include "kernels/common/launch.cuh"
#include "kernels/gemm/dispatch.cuh"
#include "kernels/gemm/element_epilogue.cuh"
#include "kernels/gemm/mainloop.cuh"

namespace tk::gemm {
namespace {

template <class Element, class Tile>
class SkinnyKernel {
 public:
  static constexpr int kConsumerWarps = Tile::kConsumers * kWarpsPerWarpgroup;
  static constexpr int kThreads = (kConsumerWarps + 1) * kWarpThreads;

  // The sums replace the stages after the main loop. The padding spreads them over the banks.
  using SharedSums = float[Tile::kM][Tile::kN + 4];

  TK_DEVICE SkinnyKernel(const SkinnyParams& params, uint8_t* shared)
      : params_(params),
        stages_(shared),
        pipeline_(reinterpret_cast<StageBarriers*>(shared + params.stages * Tile::kStageBytes),
                  params.stages, 1) {
    const unsigned tile = cute::cluster_id_in_grid().x;
    const unsigned in_batch = tile % (params.tiles_m * params.tiles_n);
    batch_ = params.batch_index(tile / (params.tiles_m * params.tiles_n));
    first_row_ = in_batch % params.tiles_m * Tile::kM;
    first_column_ = in_batch / params.tiles_m * Tile::kN;
    const int rank = cute::block_rank_in_cluster();
    first_block_ = TileSchedule::piece_start(params.k_blocks, params.splits, rank);
    block_count_ =
        TileSchedule::piece_start(params.k_blocks, params.splits, rank + 1) - first_block_;
  }

  TK_DEVICE void run() {
    const int warp = warp_index();
    let_next_kernel_start();
    if (warp == 0) pipeline_.initialise(kConsumerWarps);
    __syncthreads();
    if (warp < kConsumerWarps) {
      run_consumer(warp);
    } else {
      if (cute::elect_one_sync()) run_producer();
      __syncwarp();
    }
    cute::cluster_sync();
    reduce_and_store();
    // A block's shared memory must outlive its peers' reads.
    cute::cluster_arrive_relaxed();
    cute::cluster_wait();
  }

 private:
  static constexpr int kWidth = 4;

  TK_DEVICE SharedSums& shared_sums() const { return *reinterpret_cast<SharedSums*>(stages_); }

  TK_DEVICE void run_producer() {
    const TileLoader<Tile::kN> left(params_.b, {}, first_column_, batch_);
    const TileLoader<Tile::kM> right(params_.a, {}, first_row_, batch_);
    cute::prefetch_tma_descriptor(&params_.a.map);
    cute::prefetch_tma_descriptor(&params_.b.map);
#pragma unroll 1
    for (int i = 0; i < min(block_count_, params_.prefetch_blocks); ++i) {
      left.prefetch(first_block_ + i);
    }
    wait_for_previous_kernel();
    produce(pipeline_, stages_, left, right, first_block_, block_count_);
  }

  TK_DEVICE void prefetch_bias() const {
    const Matrix& bias = params_.epilogue.bias;
    const int column = first_column_ + threadIdx.x;
    if (!bias || threadIdx.x >= Tile::kN || column >= params_.n) return;
    const void* address = bias.dtype == DType::kFloat32
                              ? static_cast<void*>(bias.at<float>(batch_, 0, column))
                              : bias.at<Element>(batch_, 0, column);
    prefetch_to_l2(address);
  }

  TK_DEVICE void run_consumer(int warp) {
    prefetch_bias();
    const ConsumerView view{stages_, warp / kWarpsPerWarpgroup * kWgmmaRows, params_.b.k_major,
                            params_.a.k_major};
    Accumulator<1, Tile::kM> sums;
    consume<Element, Tile::kN>(pipeline_, view, sums, block_count_, [] {});
    cutlass::arch::NamedBarrier::sync(kConsumerWarps * kWarpThreads, 0);
#pragma unroll
    for (int i = 0; i < Tile::kM / 2; ++i) {
      const int row = i / 4 * 8 + lane_index() % 4 * 2 + i % 2;
      const int column = warp * kChunkRows + i % 4 / 2 * 8 + lane_index() / 4;
      shared_sums()[row][column] = sums.values[0][i];
    }
  }

  TK_DEVICE void reduce_and_store() const {
    constexpr int kPerRow = Tile::kN / kWidth;
    const int items = min(params_.m - first_row_, Tile::kM) * kPerRow;
    const int share = ceil_div(items, params_.splits);
    const int first = cute::block_rank_in_cluster() * share;
    wait_for_previous_kernel();
#pragma unroll 1
    for (int item = first + threadIdx.x; item < min(first + share, items); item += kThreads) {
      const int row = item / kPerRow, column = item % kPerRow * kWidth;
      const ElementEpilogue<Element, kWidth> epilogue(params_.epilogue, batch_, first_row_ + row,
                                                      first_column_ + column, params_.n);
      auto* local = reinterpret_cast<Vector<float, kWidth>*>(&shared_sums()[row][column]);
      Vector<float, kWidth> parts[kMaxClusterSize] = {};
#pragma unroll
      for (int rank = 0; rank < kMaxClusterSize; ++rank) {
        if (rank < params_.splits) {
          parts[rank] = *cooperative_groups::cluster_group::map_shared_rank(local, rank);
        }
      }
#pragma unroll
      for (int rank = 1; rank < kMaxClusterSize; ++rank) {
#pragma unroll
        for (int i = 0; i < kWidth; ++i) parts[0].values[i] += parts[rank].values[i];
      }
      epilogue.run(parts[0].values, params_.alpha, params_.beta);
    }
  }

  const SkinnyParams& params_;
  uint8_t* stages_;
  Pipeline pipeline_;
  BatchIndex batch_;
  int first_row_, first_column_;
  int first_block_, block_count_;
};

template <class Element, int kM, int kN, class Tile>
__global__ void __launch_bounds__(SkinnyKernel<Element, Tile>::kThreads, 2)
    gemm_sm90_skinny(const __grid_constant__ SkinnyParams params) {
  extern __shared__ __align__(kSwizzlePeriodBytes) uint8_t shared[];
  SkinnyKernel<Element, Tile>(params, shared).run();
}

template <class Element>
void launch_as(const Queue& queue, int tile_index, int64_t tiles, const SkinnyParams& params) {
  dispatch_tile<Kind::kSkinny>(tile_index, [&](auto tile) {
    using Tile = decltype(tile);
    using Kernel = SkinnyKernel<Element, Tile>;
    static_assert(sizeof(typename Kernel::SharedSums) <= Tile::kStages * Tile::kStageBytes);
    const int shared_bytes = params.stages * (Tile::kStageBytes + sizeof(StageBarriers));
    const Grid grid{tiles * params.splits, Kernel::kThreads, shared_bytes, params.splits};
    launch<gemm_sm90_skinny<Element, Tile::kM, Tile::kN, Tile>>(queue, grid, params);
  });
}

}  // namespace

void launch_skinny(const Queue& queue, DType dtype, int tile_index, int64_t tiles,
                   const SkinnyParams& params) {
  if (dtype == DType::kFloat16) {
    launch_as<__half>(queue, tile_index, tiles, params);
  } else {
    launch_as<__nv_bfloat16>(queue, tile_index, tiles, params);
  }
}

}  // namespace tk::gemm
