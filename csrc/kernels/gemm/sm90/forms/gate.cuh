// Fusion::kGate. A tile is one chunk of the gate beside the same chunk of `up`, so each thread
// holds both factors of its outputs.
#pragma once

#include "kernels/activation/functions.cuh"
#include "kernels/gemm/sm90/form.cuh"

namespace tk::gemm {

// Loads two matrices' rows as the halves of one tile.
template <int kRows>
struct StackedLoader {
  using Half = TileLoader<kRows / 2>;
  static constexpr int kBytes = 2 * Half::kBytes;

  Half top, bottom;

  TK_DEVICE void load(int k_block, uint8_t* tile, uint64_t* barrier) const {
    top.load(k_block, tile, barrier);
    bottom.load(k_block, tile + Half::kBytes, barrier);
  }

  TK_DEVICE void prefetch(int k_block) const {
    top.prefetch(k_block);
    bottom.prefetch(k_block);
  }
};

struct StackedOperands : DenseOperands<> {
  struct Params {
    CUtensorMap up_map;
  };
  static constexpr int kRightMatrices = 2;

  template <class AllParams>
  static void describe(AllParams& params, Launch& launch) {
    params.a = launch.describe_a(params.a_map, 0);
    params.b = launch.describe_b(params.b_map, 0, kRightMatrices);
    launch.describe_b(params.up_map, 1, kRightMatrices);
  }

  template <class AllParams>
  static TK_DEVICE void prefetch_descriptors(const AllParams& params) {
    DenseOperands::prefetch_descriptors(params);
    cute::prefetch_tma_descriptor(&params.up_map);
  }

  template <class Block, class Function>
  static TK_DEVICE void for_each_run(const Block& block, const WarpOrigin& origin, int first,
                                     int count, Function&& function) {
    const StackedLoader<Block::Tile::kN> both{block.b_loader(block.params.b_map, origin),
                                              block.b_loader(block.params.up_map, origin)};
    function(block.a_loader(block.params.a_map, origin), both, first, count);
  }
};

struct GateEpilogue : DenseEpilogue {
  template <class Block>
  class Warp;
};

struct GateForm : Form<kGate, DenseScheduler, StackedOperands, GateEpilogue> {};

template <class Block>
class GateEpilogue::Warp {
  using Element = typename Block::Element;
  using Sums = typename Block::Sums;

 public:
  TK_DEVICE Warp(const Block& block, WarpMemory memory)
      : block_(block), params_(block.params), buffers_(memory.buffers) {}

  TK_DEVICE void prepare(const WarpOrigin&, bool) const {}

  TK_DEVICE void run(Sums& sums, const WarpOrigin& origin) {
    const Epilogue& epilogue = params_.epilogue;
    const int end = Block::Scheduler::row_end(block_, origin);
    if (origin.row >= end || origin.column >= params_.n) return;
    const bool suits_maps = block_.suits_maps(origin, end);
    const RoundedSums<Element, Sums> products(sums);
#pragma unroll 1
    for (int block = 0; block < Sums::kBlocks; ++block) {
      Fragment gate, up;
      products.template select<2>(block, {&gate, &up});
      const WarpOrigin corner = Block::Scheduler::in_output(origin).moved(block * kWgmmaRows, 0);
      if (epilogue.preactivation) {
        const auto* map =
            suits_maps && params_.preactivation_is_aligned ? &params_.preactivation_map : nullptr;
        store(gate, epilogue.preactivation, map, corner.in_plane(0), end);
        store(up, epilogue.preactivation, map, corner.in_plane(1), end);
      }
      dispatch_activation_or_identity<Element>(epilogue.activation, [&](auto function) {
#pragma unroll
        for (int i = 0; i < Fragment::kPairs; ++i) {
          const float2 x = unpack_pair<Element>(gate.pairs[i]);
          const float2 factor = unpack_pair<Element>(up.pairs[i]);
          up.pairs[i] =
              pack_pair<Element>(function.value(x.x) * factor.x, function.value(x.y) * factor.y);
        }
      });
      store(up, epilogue.out, suits_maps && params_.out_is_aligned ? &params_.out_map : nullptr,
            corner, end);
    }
  }

 private:
  static_assert(Sums::kColumns == 2 * kChunkColumns);

  TK_DEVICE void store(const Fragment& fragment, const Matrix& matrix, const CUtensorMap* map,
                       const WarpOrigin& corner, int row_end) {
    const MatrixChunk<Element> chunk{buffers_ + next_buffer_++ % Block::kBuffers * kChunkBytes,
                                     lane_index()};
    wait_for_stores<Block::kBuffers - 1>();
    chunk.write(fragment);
    cute::tma_store_fence();
    __syncwarp();
    chunk.send(matrix, map, corner, row_end, params_.n);
    cute::tma_store_arrive();
  }

  const Block& block_;
  const PersistentParams& params_;
  uint8_t* buffers_;
  unsigned next_buffer_ = 0;
};

}  // namespace tk::gemm
