// The epilogue of Fusion::kGate, for one warp. A tile is one chunk of the gate beside the same
// chunk of `up`, so each thread holds both factors of its outputs.
#pragma once

#include "kernels/activation/functions.cuh"
#include "kernels/gemm/chunk.cuh"

namespace tk::gemm {

template <class Element, class Sums, int kStagingBuffers>
class GateEpilogue {
 public:
  TK_DEVICE GateEpilogue(const GateParams& params, uint8_t* buffers)
      : params_(params), buffers_(buffers) {}

  TK_DEVICE void prepare(const WarpOrigin&) const {}

  TK_DEVICE void run(Sums& sums, const WarpOrigin& origin) {
    const Epilogue& epilogue = params_.epilogue;
    if (origin.row >= params_.m || origin.column >= params_.n) return;
    const RoundedSums<Element, Sums> products(sums);
#pragma unroll 1
    for (int block = 0; block < Sums::kBlocks; ++block) {
      Fragment gate, up;
      products.template select<2>(block, {&gate, &up});
      const WarpOrigin corner = origin.moved(block * kWgmmaRows, 0);
      if (epilogue.preactivation) {
        const auto* map = params_.preactivation_is_aligned ? &params_.preactivation_map : nullptr;
        store(gate, epilogue.preactivation, map, corner.in_plane(0));
        store(up, epilogue.preactivation, map, corner.in_plane(1));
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
      store(up, epilogue.out, params_.out_is_aligned ? &params_.out_map : nullptr, corner);
    }
  }

 private:
  static_assert(Sums::kColumns == 2 * kChunkColumns);

  TK_DEVICE void store(const Fragment& fragment, const Matrix& matrix, const CUtensorMap* map,
                       const WarpOrigin& corner) {
    const Chunk<Element> chunk{buffers_ + next_buffer_++ % kStagingBuffers * kChunkBytes,
                               lane_index()};
    wait_for_stores<kStagingBuffers - 1>();
    chunk.write(fragment);
    cute::tma_store_fence();
    __syncwarp();
    chunk.send(matrix, map, corner, params_.m, params_.n);
    cute::tma_store_arrive();
  }

  const GateParams& params_;
  uint8_t* buffers_;
  unsigned next_buffer_ = 0;
};

}  // namespace tk::gemm
