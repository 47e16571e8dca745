// The epilogue of the persistent kernels, for one warp. Each step is a pass over the accumulators
// behind a uniform branch, so a step that a call does not use costs it nothing.
#pragma once

#include "kernels/activation/functions.cuh"
#include "kernels/gemm/staging.cuh"

namespace tk::gemm {

template <class Element, class Sums, int kStagingBuffers>
class WarpEpilogue {
 public:
  TK_DEVICE WarpEpilogue(const PersistentParams& params, uint8_t* buffers)
      : params_(params), staging_(buffers, params.m, params.n) {}

  // Before the main loop: starts the reads whose latency it can hide.
  TK_DEVICE void prepare(const WarpOrigin& origin) {
    const Epilogue& epilogue = params_.epilogue;
    // Otherwise the last tile's bias would stay live through the whole epilogue.
    for (uint32_t& bits : bias_bits_) bits = 0;
    if (epilogue.bias) {
      with_type(epilogue.bias, [&](auto tag) { load_bias<sizeof(tag.value)>(origin); });
    }

    if (params_.addend_is_aligned) {
      with_type(epilogue.addend, [&](auto tag) { prefetch_addend<decltype(tag.value)>(origin); });
    }
  }

  TK_DEVICE void run(Sums& sums, const WarpOrigin& origin) {
    const Epilogue& epilogue = params_.epilogue;
    if (origin.row >= params_.m || origin.column >= params_.n) return;
    if (epilogue.bias) {
      scale_and_add_bias(sums);
    } else if (params_.alpha != 1) {
      sums.for_each([&](float& value) { value *= params_.alpha; });
    }
    if (epilogue.preactivation) {
      staging_.template store<Element>(
          sums, epilogue.preactivation,
          params_.preactivation_is_aligned ? &params_.preactivation_map : nullptr, origin);
    }
    dispatch_activation<Element>(epilogue.activation, [&](auto function) {
      sums.for_each([&](float& value) { value = function.value(value); });
    });
    if (epilogue.addend) {
      with_type(epilogue.addend, [&](auto tag) {
        staging_.template add<decltype(tag.value)>(sums, params_.beta, epilogue.addend,
                                                   params_.addend_is_aligned, origin);
      });
    }
    with_type(epilogue.out, [&](auto tag) {
      staging_.template store<decltype(tag.value)>(
          sums, epilogue.out, params_.out_is_aligned ? &params_.out_map : nullptr, origin);
    });
  }

  TK_DEVICE void finish() const { staging_.template wait_for_stores<0>(); }

 private:
  static constexpr int kBiasPerLane = Sums::kColumns / kWarpThreads;

  template <class T>
  struct Tag {
    T value;
  };

  template <class Function>
  static TK_DEVICE void with_type(const Matrix& matrix, Function&& function) {
    if (matrix.dtype == DType::kFloat32) {
      function(Tag<float>{});
    } else {
      function(Tag<Element>{});
    }
  }

  // The bits stay raw: converting them here would wait for the load.
  template <int kBytes>
  TK_DEVICE void load_bias(const WarpOrigin& origin) {
    using Bits = std::conditional_t<kBytes == 2, uint16_t, uint32_t>;
    const int first = origin.column + lane_index();
#pragma unroll
    for (int i = 0; i < kBiasPerLane; ++i) {
      const int column = min(first + i * kWarpThreads, params_.n - 1);
      bias_bits_[i] = *params_.epilogue.bias.template at<Bits>(origin.batch, 0, column);
    }
  }

  template <class T>
  TK_DEVICE void prefetch_addend(const WarpOrigin& origin) const {
    const int lane = lane_index();
    const int row = origin.row + lane / kChunkRows % Sums::kBlocks * kWgmmaRows + lane % kChunkRows;
    const T* start =
        params_.epilogue.addend.template at<T>(origin.batch, min(row, params_.m - 1), 0);
#pragma unroll
    for (int offset = 0; offset < Sums::kColumns; offset += Chunk<T>::kColumns) {
      prefetch_to_l2(start + min(origin.column + offset, params_.n - 1));
    }
  }

  TK_DEVICE void scale_and_add_bias(Sums& sums) const {
    const int first_lane = lane_index() % 4 * 2;
    const bool is_float = params_.epilogue.bias.dtype == DType::kFloat32;
#pragma unroll
    for (int i = 0; i < kBiasPerLane; ++i) {
      const uint32_t bits = bias_bits_[i];
      const float held =
          params_.beta * (is_float ? __uint_as_float(bits) : unpack_pair<Element>(bits).x);
      // The warp holds 32 columns, one per lane; a thread needs eight of them.
#pragma unroll
      for (int j = 0; j < 8; ++j) {
        const float bias = __shfl_sync(kAllLanes, held, first_lane + j / 2 * 8 + j % 2);
#pragma unroll
        for (int block = 0; block < Sums::kBlocks; ++block) {
          float* column = &sums.values[block][16 * i + j / 2 * 4 + j % 2];
          column[0] = fmaf(params_.alpha, column[0], bias);
          column[2] = fmaf(params_.alpha, column[2], bias);
        }
      }
    }
  }

  const PersistentParams& params_;
  Staging<Sums, kStagingBuffers> staging_;
  uint32_t bias_bits_[kBiasPerLane];
};

}  // namespace tk::gemm
