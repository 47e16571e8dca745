// The epilogue of Fusion::kActivationGradient (one plane) and kGateGradient (two), for one warp.
#pragma once

#include "kernels/activation/functions.cuh"
#include "kernels/gemm/chunk.cuh"

namespace tk::gemm {

template <class Element, class Sums, int kStagingBuffers, int kPlanes>
class GradientEpilogue {
 public:
  TK_DEVICE GradientEpilogue(const GradientParams& params, uint8_t* buffers)
      : params_(params), buffers_(buffers) {}

  TK_DEVICE void prepare(const WarpOrigin& origin) const {
    // A piece of a cut tile leaves its loads unused, and they must not land on these.
    wait_for_loads<0>();
    if (params_.preactivation_is_aligned) {
#pragma unroll
      for (int plane = 0; plane < kPlanes; ++plane) {
        prefetch_under<Element, Sums>(params_.epilogue.preactivation, origin.in_plane(plane),
                                      params_.m, params_.n);
      }
    }
#pragma unroll 1
    for (int index = 0; index < kLookahead; ++index) fetch(index, origin);
  }

  TK_DEVICE void run(Sums& sums, const WarpOrigin& origin) const {
    if (origin.row >= params_.m || origin.column >= params_.n) return;
    const Products products(sums);
#pragma unroll 1
    for (int index = 0; index < kChunks; ++index) {
      Fragment planes[kPlanes];
      wait_for_loads<kLookahead - 1>();
#pragma unroll
      for (int plane = 0; plane < kPlanes; ++plane) planes[plane] = incoming(index, plane).read();
      __syncwarp();
      fetch(index + kLookahead, origin);

      Fragment hidden;
      products.template select<1>(index, {&hidden});
      dispatch_activation_or_identity<Element>(params_.epilogue.activation, [&](auto function) {
        differentiate(function, planes, hidden);
      });
      store(planes, hidden, corner_of(index, origin));
    }
  }

 private:
  // Two buffers take the pre-activation in, and two send the results out.
  static_assert(kStagingBuffers == 4);
  static constexpr int kLookahead = 2 / kPlanes;
  using Products = RoundedSums<Element, Sums>;
  static constexpr int kChunksPerBlock = Products::kChunksPerBlock, kChunks = Products::kChunks;

  TK_DEVICE Chunk<Element> incoming(unsigned index, int plane) const {
    return {buffers_ + (index % kLookahead + plane) * kChunkBytes, lane_index()};
  }

  TK_DEVICE Chunk<Element> outgoing(int index) const {
    return {buffers_ + (2 + index) * kChunkBytes, lane_index()};
  }

  static TK_DEVICE WarpOrigin corner_of(unsigned index, const WarpOrigin& origin) {
    return origin.moved(index / kChunksPerBlock * kWgmmaRows,
                        index % kChunksPerBlock * kChunkColumns);
  }

  TK_DEVICE void fetch(int index, const WarpOrigin& origin) const {
    const Matrix& saved = params_.epilogue.preactivation;
#pragma unroll 1
    for (int plane = 0; plane < kPlanes && index < kChunks; ++plane) {
      const WarpOrigin corner = corner_of(index, origin).in_plane(plane);
      const Chunk<Element> chunk = incoming(index, plane);
      if (params_.preactivation_is_aligned) {
        chunk.load_async(saved, corner, params_.m, params_.n);
      } else {
        chunk.template copy_unaligned</*kToGlobal=*/false>(saved, corner, params_.m, params_.n);
      }
    }
    commit_loads();
  }

  // Turns the pre-activation into its gradient, and the hidden value's gradient into that value.
  template <class Function>
  static TK_DEVICE void differentiate(Function function, Fragment (&planes)[kPlanes],
                                      Fragment& hidden) {
#pragma unroll
    for (int i = 0; i < Fragment::kPairs; ++i) {
      float2 grad = unpack_pair<Element>(hidden.pairs[i]);
      const float2 x = unpack_pair<Element>(planes[0].pairs[i]);
      float2 value{value_beside_backward(function, x.x), value_beside_backward(function, x.y)};
      if constexpr (kPlanes == 2) {
        const float2 up = unpack_pair<Element>(planes[1].pairs[i]);
        planes[1].pairs[i] = pack_pair<Element>(grad.x * value.x, grad.y * value.y);
        grad = {grad.x * up.x, grad.y * up.y};
        value = {value.x * up.x, value.y * up.y};
      }
      planes[0].pairs[i] =
          pack_pair<Element>(function.backward(grad.x, x.x), function.backward(grad.y, x.y));
      hidden.pairs[i] = pack_pair<Element>(value.x, value.y);
    }
  }

  TK_DEVICE void store(const Fragment (&planes)[kPlanes], const Fragment& hidden,
                       const WarpOrigin& corner) const {
    const auto fence = [] {
      cute::tma_store_fence();
      __syncwarp();
    };
    wait_for_stores<0>();
    outgoing(0).write(planes[0]);
    outgoing(1).write(kPlanes == 2 ? planes[kPlanes - 1] : hidden);
    fence();
#pragma unroll 1
    for (int plane = 0; plane < kPlanes; ++plane) {
      outgoing(plane).send(params_.epilogue.out,
                           params_.out_is_aligned ? &params_.out_map : nullptr,
                           corner.in_plane(plane), params_.m, params_.n);
    }
    if (params_.hidden) {
      if constexpr (kPlanes == 2) {
        cute::tma_store_arrive();
        wait_for_stores<0>();
        outgoing(1).write(hidden);
        fence();
      }
      outgoing(1).send(params_.hidden, params_.hidden_is_aligned ? &params_.hidden_map : nullptr,
                       corner, params_.m, params_.n);
    }
    cute::tma_store_arrive();
  }

  const GradientParams& params_;
  uint8_t* buffers_;
};

}  // namespace tk::gemm
