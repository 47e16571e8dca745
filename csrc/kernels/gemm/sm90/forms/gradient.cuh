// Fusion::kActivationGradient, whose pre-activation has one plane, and kGateGradient, with two.
#pragma once

#include "kernels/activation/functions.cuh"
#include "kernels/gemm/sm90/form.cuh"

namespace tk::gemm {

template <int kPlanes>
struct GradientEpilogue : DenseEpilogue {
  struct Params {
    Matrix hidden;
    bool hidden_is_aligned;
    CUtensorMap hidden_map;
  };

  template <class AllParams>
  static void describe(AllParams& params, const Launch& launch) {
    const Epilogue& epilogue = launch.first.epilogue;
    params.out_is_aligned =
        launch.describe_output(params.out_map, epilogue.out, params.n, epilogue.out_is_padded);
    launch.encode(params.preactivation_map, epilogue.preactivation, params.m, params.n, kChunkRows);
    params.hidden = launch.gemm.hidden;
    params.hidden_is_aligned = launch.describe_output(params.hidden_map, params.hidden, params.n);
  }

  template <class Block>
  class Warp;
};

struct ActivationGradientForm
    : Form<kActivationGradient, DenseScheduler, DenseOperands<>, GradientEpilogue<1>> {};
struct GateGradientForm
    : Form<kGateGradient, DenseScheduler, DenseOperands<>, GradientEpilogue<2>> {};

template <int kPlanes>
template <class Block>
class GradientEpilogue<kPlanes>::Warp {
  using Element = typename Block::Element;
  using Sums = typename Block::Sums;

 public:
  TK_DEVICE Warp(const Block& block, WarpMemory memory)
      : params_(block.params), buffers_(memory.buffers), barriers_(memory.barriers) {
    if (cute::elect_one_sync()) {
      for (auto& barrier : barriers_) barrier.init(1);
      cutlass::arch::fence_barrier_init();
    }
    __syncwarp();
  }

  TK_DEVICE void prepare(const WarpOrigin& origin, bool will_run) const {
    if (!will_run || is_outside(origin)) return;
#pragma unroll 1
    for (int index = 0; index < kLookahead; ++index) fetch(index, origin);
  }

  TK_DEVICE void run(Sums& sums, const WarpOrigin& origin) {
    if (is_outside(origin)) return;
    const Products products(sums);
#pragma unroll 1
    for (int index = 0; index < kChunks; ++index) {
      Fragment planes[kPlanes];
      receive(index, origin, planes);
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
  static_assert(Block::kBuffers == 4);
  static constexpr int kLookahead = 2 / kPlanes;
  using Products = RoundedSums<Element, Sums>;
  static constexpr int kChunksPerBlock = Products::kChunksPerBlock, kChunks = Products::kChunks;
  static_assert(kChunks % kLookahead == 0);

  TK_DEVICE bool is_outside(const WarpOrigin& origin) const {
    return origin.row >= params_.m || origin.column >= params_.n;
  }

  TK_DEVICE MatrixChunk<Element> incoming(unsigned index, int plane) const {
    return {buffers_ + (index % kLookahead + plane) * kChunkBytes, lane_index()};
  }

  TK_DEVICE MatrixChunk<Element> outgoing(int index) const {
    return {buffers_ + (2 + index) * kChunkBytes, lane_index()};
  }

  static TK_DEVICE WarpOrigin corner_of(unsigned index, const WarpOrigin& origin) {
    return origin.moved(index / kChunksPerBlock * kWgmmaRows,
                        index % kChunksPerBlock * kChunkColumns);
  }

  // By TMA: cp.async shares a scoreboard with TMA's stores, so waiting for one waits for both.
  TK_DEVICE void fetch(unsigned index, const WarpOrigin& origin) const {
    constexpr auto kHint = static_cast<uint64_t>(cute::TMA::CacheHintSm90::EVICT_NORMAL);
    if (!cute::elect_one_sync()) return;
    auto& barrier = barriers_[index % kLookahead];
    const WarpOrigin corner = corner_of(index, origin);
    barrier.arrive_and_expect_tx(kPlanes * kChunkBytes);
#pragma unroll
    for (int plane = 0; plane < kPlanes; ++plane) {
      cute::SM90_TMA_LOAD_4D::copy(
          &params_.preactivation_map, reinterpret_cast<uint64_t*>(&barrier), kHint,
          incoming(index, plane).buffer, corner.column, corner.row, plane, 0);
    }
  }

  TK_DEVICE void receive(int index, const WarpOrigin& origin, Fragment (&planes)[kPlanes]) {
    barriers_[received_ % kLookahead].wait(received_ / kLookahead % 2);
    ++received_;
    __syncwarp();
#pragma unroll
    for (int plane = 0; plane < kPlanes; ++plane) planes[plane] = incoming(index, plane).read();
    if (index + kLookahead >= kChunks) return;
    // Beside wgmmas, a read of shared memory can take longer than TMA's trip to L2.
    fence();
    fetch(index + kLookahead, origin);
  }

  // Orders the warp's accesses to its buffers before TMA's.
  static TK_DEVICE void fence() {
    cute::tma_store_fence();
    __syncwarp();
  }

  // Turns the pre-activation into its gradient, and the hidden value's gradient into that value.
  template <class Function>
  static TK_DEVICE void differentiate(Function function, Fragment (&planes)[kPlanes],
                                      Fragment& hidden) {
    // In halves, which change places: all at once, the compiler would spill.
    constexpr int kHalf = Fragment::kPairs / 2;
#pragma unroll 1
    for (int half = 0; half < 2; ++half) {
#pragma unroll
      for (int i = 0; i < kHalf; ++i) {
        const auto replace = [&](Fragment& fragment, float low, float high) {
          fragment.pairs[i] = fragment.pairs[kHalf + i];
          fragment.pairs[kHalf + i] = pack_pair<Element>(low, high);
        };
        float2 grad = unpack_pair<Element>(hidden.pairs[i]);
        const float2 x = unpack_pair<Element>(planes[0].pairs[i]);
        float2 value{value_beside_backward(function, x.x), value_beside_backward(function, x.y)};
        if constexpr (kPlanes == 2) {
          const float2 up = unpack_pair<Element>(planes[1].pairs[i]);
          replace(planes[1], grad.x * value.x, grad.y * value.y);
          grad = {grad.x * up.x, grad.y * up.y};
          value = {value.x * up.x, value.y * up.y};
        }
        replace(planes[0], function.backward(grad.x, x.x), function.backward(grad.y, x.y));
        replace(hidden, value.x, value.y);
      }
    }
  }

  TK_DEVICE void store(const Fragment (&planes)[kPlanes], const Fragment& hidden,
                       const WarpOrigin& corner) const {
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

  const typename Block::Params& params_;
  uint8_t* buffers_;
  WarpMemory::Barriers& barriers_;
  unsigned received_ = 0;  // chunks, over all tiles
};

}  // namespace tk::gemm
