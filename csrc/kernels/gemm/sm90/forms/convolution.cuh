// Fusion::kConvolution. A row of the product is a position of the window, and a block of K is 64
// channels of one tap.
#pragma once

#include "kernels/activation/functions.cuh"
#include "kernels/gemm/sm90/columns.cuh"
#include "kernels/gemm/sm90/form.cuh"
#include "kernels/gemm/sm90/staging.cuh"
#include "kernels/vision/conv/window_map.cuh"

namespace tk::gemm {

struct WindowParams {
  struct Axis {
    Divisor positions;
    int step, padding, dilation;
  };
  Axis height, width;
  Divisor blocks_per_tap, taps_per_row;
};

// TMA walks the positions itself, across rows and images, and reads the padding as zeros.
template <int kRows>
class WindowLoader {
 public:
  static constexpr int kBytes = kRows * kRowBytes;

  TK_DEVICE WindowLoader(const CUtensorMap& map, const WindowParams& params, Sharing sharing,
                         int first_row)
      : map_(map), params_(params), sharing_(sharing) {
    const auto &height = params.height, &width = params.width;
    const int position = first_row + sharing.index * (kRows / 2);
    const int line = width.positions.quotient(position);
    x_ = width.positions.remainder(position) * width.step - width.padding;
    y_ = height.positions.remainder(line) * height.step - height.padding;
    image_ = height.positions.quotient(line);
  }

  TK_DEVICE void load(int k_block, uint8_t* tile, uint64_t* barrier) const {
    const int tap = params_.blocks_per_tap.quotient(k_block);
    const int channel = params_.blocks_per_tap.remainder(k_block) * kBlockK;
    const uint16_t right = params_.taps_per_row.remainder(tap) * params_.width.dilation;
    const uint16_t down = params_.taps_per_row.quotient(tap) * params_.height.dilation;
    if (sharing_.count > 1) {
      cute::SM90_TMA_LOAD_IM2COL_MULTICAST_4D::copy(&map_, barrier, sharing_.mask,
                                                    tile + sharing_.index * (kBytes / 2), channel,
                                                    x_, y_, image_, right, down);
    } else {
      cute::SM90_TMA_LOAD_IM2COL_4D::copy(&map_, barrier, tile, channel, x_, y_, image_, right,
                                          down);
    }
  }

  // The images are what the previous kernel is still writing.
  TK_DEVICE void prefetch(int) const {}

 private:
  const CUtensorMap& map_;  // in im2col mode
  const WindowParams& params_;
  Sharing sharing_;
  int x_, y_, image_;  // of the first window's first tap
};

template <int kRows>
struct FilterLoader {
  static constexpr int kBytes = kRows * kRowBytes;

  const CUtensorMap& map;  // with a plane per tap
  const WindowParams& params;
  Sharing sharing;
  int first_row;

  TK_DEVICE void load(int k_block, uint8_t* tile, uint64_t* barrier) const {
    tap_of(k_block).load(params.blocks_per_tap.remainder(k_block), tile, barrier);
  }

  TK_DEVICE void prefetch(int k_block) const {
    tap_of(k_block).prefetch(params.blocks_per_tap.remainder(k_block));
  }

  TK_DEVICE TileLoader<kRows> tap_of(int k_block) const {
    const BatchIndex plane{params.blocks_per_tap.quotient(k_block), 0};
    return {map, {/*k_major=*/true, {1, 0}}, sharing, first_row, plane};
  }
};

struct WindowOperands : DenseOperands<Major::kK, Major::kK> {
  using Params = WindowParams;
  static constexpr bool kMayBeCopied = false;

  template <class AllParams>
  static void describe(AllParams& params, const Launch& launch) {
    const Window& window = launch.gemm.window;
    const Matrix& b = launch.first.b;
    conv::encode_window_map(params.a_map, launch.first.a.data, window,
                            launch.tile().m / launch.config().cluster_n);
    encode_tensor_map(params.b_map, b.data, b.dtype, window.channels,
                      {{params.n, b.row_stride}, {window.taps(), b.batch_strides[0]}, {}},
                      launch.tile().n / launch.config().cluster_m);
    const auto walk = [](const WindowAxis& axis) {
      return Params::Axis{Divisor(axis.positions()), static_cast<int>(axis.step),
                          static_cast<int>(axis.padding), static_cast<int>(axis.dilation)};
    };
    params.height = walk(window.height);
    params.width = walk(window.width);
    params.blocks_per_tap = Divisor(ceil_div(window.channels, kBlockK));
    params.taps_per_row = Divisor(window.width.taps);
  }

  template <class Block, class Function>
  static TK_DEVICE void for_each_run(const Block& block, const WarpOrigin& origin, int first,
                                     int count, Function&& function) {
    const auto& params = block.params;
    function(WindowLoader<Block::Tile::kM>(params.a_map, params, block.a_sharing(), origin.row),
             FilterLoader<Block::Tile::kN>{params.b_map, params, block.b_sharing(), origin.column},
             first, count);
  }
};

struct ConvolutionEpilogue : DenseEpilogue {
  struct Params {
    bool adds_first;
  };

  template <class AllParams>
  static void describe(AllParams& params, const Launch& launch) {
    DenseEpilogue::describe(params, launch);
    params.adds_first = launch.gemm.adds_first;
  }

  template <class Block>
  class Warp;
};

struct ConvolutionForm : Form<kConvolution, DenseScheduler, WindowOperands, ConvolutionEpilogue> {};

template <class Block>
class ConvolutionEpilogue::Warp {
  using Element = typename Block::Element;
  using Sums = typename Block::Sums;

 public:
  TK_DEVICE Warp(const Block& block, WarpMemory memory)
      : params_(block.params), staging_(memory.buffers, params_.m, params_.n) {}

  TK_DEVICE void prepare(const WarpOrigin& origin, bool will_run) {
    bias_.load(params_.epilogue.bias, origin, params_.n);
    const Matrix& addend = params_.epilogue.addend;
    if (!will_run || !addend || !is_inside(origin)) return;
    staging_.template start_adding<Element>(addend, params_.addend_is_aligned, origin);
    // With few channels the main loop is short, and one trip to DRAM outlasts it.
    if (params_.addend_is_aligned) {
      prefetch_under<Element, Sums>(addend, origin, params_.m, params_.n);
    }
  }

  TK_DEVICE void run(Sums& sums, const WarpOrigin& origin) {
    const Epilogue& epilogue = params_.epilogue;
    if (!is_inside(origin)) return;
    if (epilogue.bias) bias_.add_to(sums, epilogue.bias.dtype, 1, 1);
    if (params_.adds_first) add(sums, origin);
    dispatch_activation<Element>(epilogue.activation, [&](auto function) {
      sums.for_each([&](float& value) { value = function.value(value); });
    });
    if (epilogue.addend && !params_.adds_first) add(sums, origin);
    staging_.template store<Element>(sums, epilogue.out,
                                     params_.out_is_aligned ? &params_.out_map : nullptr, origin);
  }

 private:
  TK_DEVICE bool is_inside(const WarpOrigin& origin) const {
    return origin.row < params_.m && origin.column < params_.n;
  }

  TK_DEVICE void add(Sums& sums, const WarpOrigin& origin) {
    staging_.template add<Element>(sums, 1, params_.epilogue.addend, params_.addend_is_aligned,
                                   origin);
  }

  const typename Block::Params& params_;
  Staging<Sums, Block::kBuffers> staging_;
  WarpColumns<Element, Sums> bias_;
};

}  // namespace tk::gemm
