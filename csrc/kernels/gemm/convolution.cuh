// What the persistent kernel needs for a convolution. A row of the product is a position of the
// window, and a block of K is 64 channels of one tap.
#pragma once

#include "kernels/gemm/epilogue.cuh"

namespace tk::gemm {

// TMA walks the positions itself, across rows and images, and reads the padding as zeros.
template <int kRows>
class WindowLoader {
 public:
  static constexpr int kBytes = kRows * kRowBytes;

  TK_DEVICE WindowLoader(const ConvolutionParams& params, Sharing sharing, int first_row)
      : params_(params), sharing_(sharing) {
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
      cute::SM90_TMA_LOAD_IM2COL_MULTICAST_4D::copy(&params_.a_map, barrier, sharing_.mask,
                                                    tile + sharing_.index * (kBytes / 2), channel,
                                                    x_, y_, image_, right, down);
    } else {
      cute::SM90_TMA_LOAD_IM2COL_4D::copy(&params_.a_map, barrier, tile, channel, x_, y_, image_,
                                          right, down);
    }
  }

  // The images are what the previous kernel is still writing.
  TK_DEVICE void prefetch(int) const {}

 private:
  const ConvolutionParams& params_;
  Sharing sharing_;
  int x_, y_, image_;  // of the first window's first tap
};

template <int kRows>
struct FilterLoader {
  static constexpr int kBytes = kRows * kRowBytes;

  const ConvolutionParams& params;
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
    return {params.b_map, {/*k_major=*/true, {1, 0}}, sharing, first_row, plane};
  }
};

template <class Element, class Sums, int kStagingBuffers>
class ConvolutionEpilogue {
 public:
  TK_DEVICE ConvolutionEpilogue(const ConvolutionParams& params, uint8_t* buffers)
      : params_(params), staging_(buffers, params.m, params.n) {}

  TK_DEVICE void prepare(const WarpOrigin& origin) {
    bias_.load(params_.epilogue.bias, origin, params_.n);
  }

  TK_DEVICE void prepare_addend(const WarpOrigin& origin) {
    const Matrix& addend = params_.epilogue.addend;
    if (!addend || !is_inside(origin)) return;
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

  const ConvolutionParams& params_;
  Staging<Sums, kStagingBuffers> staging_;
  WarpColumns<Element, Sums> bias_;
};

}  // namespace tk::gemm
