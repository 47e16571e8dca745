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
    // The outputs, then the gates, then the ups.
    Fragment fragments[3 * kBlocks];
    dispatch_activation_or_identity<Element>(epilogue.activation, [&](auto function) {
#pragma unroll
      for (int block = 0; block < kBlocks; ++block) {
#pragma unroll
        for (int i = 0; i < Fragment::kPairs; ++i) {
          const float* gate = &sums.values[block][2 * i];
          const float* up = gate + Chunk<Element>::kValues;
          fragments[block].pairs[i] =
              pack_pair<Element>(function.value(gate[0]) * up[0], function.value(gate[1]) * up[1]);
          fragments[kBlocks + block].pairs[i] = pack_pair<Element>(gate[0], gate[1]);
          fragments[2 * kBlocks + block].pairs[i] = pack_pair<Element>(up[0], up[1]);
        }
      }
    });

    const int count = epilogue.preactivation ? 3 * kBlocks : kBlocks;
#pragma unroll 1
    for (int index = 0; index < count; ++index) {
      const Fragment fragment = select(fragments, index);
      const Chunk<Element> chunk{buffers_ + next_buffer_++ % kStagingBuffers * kChunkBytes,
                                 lane_index()};
      wait_for_stores<kStagingBuffers - 1>();
      chunk.write(fragment);
      cute::tma_store_fence();
      __syncwarp();
      const bool is_out = index < kBlocks;
      const bool is_aligned = is_out ? params_.out_is_aligned : params_.preactivation_is_aligned;
      const CUtensorMap& map = is_out ? params_.out_map : params_.preactivation_map;
      chunk.send(is_out ? epilogue.out : epilogue.preactivation, is_aligned ? &map : nullptr,
                 origin.moved(index % kBlocks * kWgmmaRows, 0).in_plane(index >= 2 * kBlocks),
                 params_.m, params_.n);
      cute::tma_store_arrive();
    }
  }

 private:
  static_assert(Sums::kColumns == 2 * kChunkColumns);
  static constexpr int kBlocks = Sums::kBlocks;

  const GateParams& params_;
  uint8_t* buffers_;
  unsigned next_buffer_ = 0;
};

}  // namespace tk::gemm
