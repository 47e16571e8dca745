// Fusion::kGate. A tile is one chunk of the gate beside the same chunk of `up`, so each thread
// holds both factors of its outputs.
#pragma once

#include "kernels/activation/functions.cuh"
#include "kernels/gemm/sm90/columns.cuh"
#include "kernels/gemm/sm90/form.cuh"

namespace tk::gemm {

// Loads two matrices' rows as the halves of one tile.
template <class Half>
struct StackedLoader {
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
    const auto top = block.b_loader(block.params.b_map, origin);
    const StackedLoader<decltype(top)> both{top, block.b_loader(block.params.up_map, origin)};
    function(block.a_loader(block.params.a_map, origin), both, first, count);
  }
};

// Sends a warp's chunks out through its buffers in turn.
template <class Block>
class ChunkSender {
 public:
  TK_DEVICE explicit ChunkSender(uint8_t* buffers) : buffers_(buffers) {}

  TK_DEVICE void send(const Fragment& fragment, const Matrix& matrix, const CUtensorMap* map,
                      const WarpOrigin& corner, int row_end, int column_end) {
    const MatrixChunk<typename Block::Element> chunk{
        buffers_ + next_buffer_++ % Block::kBuffers * kChunkBytes, lane_index()};
    wait_for_stores<Block::kBuffers - 1>();
    chunk.write(fragment);
    cute::tma_store_fence();
    __syncwarp();
    chunk.send(matrix, map, corner, row_end, column_end);
    cute::tma_store_arrive();
  }

 private:
  uint8_t* buffers_;
  unsigned next_buffer_ = 0;
};

// up = function(gate, up), for each element.
template <class Element, class Function>
TK_DEVICE void combine(const Fragment& gate, Fragment& up, Function&& function) {
#pragma unroll
  for (int i = 0; i < Fragment::kPairs; ++i) {
    const float2 x = unpack_pair<Element>(gate.pairs[i]), y = unpack_pair<Element>(up.pairs[i]);
    up.pairs[i] = pack_pair<Element>(function(x.x, y.x), function(x.y, y.y));
  }
}

struct GateEpilogue : DenseEpilogue {
  struct Params {
    Matrix up_bias;
  };

  template <class AllParams>
  static void describe(AllParams& params, const Launch& launch) {
    DenseEpilogue::describe(params, launch);
    params.up_bias = launch.gemm.parts[1].epilogue.bias;
  }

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
      : params_(block.params), sender_(memory.buffers) {}

  TK_DEVICE void prepare(const WarpOrigin& origin, bool) {
    bias_.template load_part<0, 2>(params_.epilogue.bias, origin, params_.n);
    bias_.template load_part<1, 2>(params_.up_bias, origin, params_.n);
  }

  TK_DEVICE void run(Sums& sums, const WarpOrigin& origin) {
    const Epilogue& epilogue = params_.epilogue;
    const int m = params_.m, n = params_.n;
    if (origin.row >= m || origin.column >= n) return;
    if (epilogue.bias || params_.up_bias) bias_.add_to(sums, epilogue.out.dtype, 1, 1);
    const RoundedSums<Element, Sums> products(sums);
#pragma unroll 1
    for (int block = 0; block < Sums::kBlocks; ++block) {
      Fragment gate, up;
      products.template select<2>(block, {&gate, &up});
      const WarpOrigin corner = origin.moved(block * kWgmmaRows, 0);
      if (epilogue.preactivation) {
        const auto* map = params_.preactivation_is_aligned ? &params_.preactivation_map : nullptr;
        sender_.send(gate, epilogue.preactivation, map, corner.in_plane(0), m, n);
        sender_.send(up, epilogue.preactivation, map, corner.in_plane(1), m, n);
      }
      dispatch_activation_or_identity<Element>(epilogue.activation, [&](auto function) {
        combine<Element>(gate, up, [&](float x, float y) { return function.value(x) * y; });
      });
      sender_.send(up, epilogue.out, params_.out_is_aligned ? &params_.out_map : nullptr, corner, m,
                   n);
    }
  }

 private:
  static_assert(Sums::kColumns == 2 * kChunkColumns);

  const typename Block::Params& params_;
  ChunkSender<Block> sender_;
  WarpColumns<Element, Sums> bias_;
};

}  // namespace tk::gemm
