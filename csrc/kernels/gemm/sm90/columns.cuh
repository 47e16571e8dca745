// A value per column of a warp's accumulators: a bias, or scales.
#pragma once

#include "kernels/gemm/sm90/matrix_chunk.cuh"

namespace tk::gemm {

// The bits stay raw: converting them would wait for the load.
template <class Element, class Sums>
class WarpColumns {
 public:
  TK_DEVICE void load(const Matrix& row, const WarpOrigin& origin, int n) {
    load_part<0, 1>(row, origin, n);
  }

  // For a tile whose columns come from kParts matrices.
  template <int kPart, int kParts>
  TK_DEVICE void load_part(const Matrix& row, const WarpOrigin& origin, int n) {
    constexpr int kCount = kPerLane / kParts;
    uint32_t* bits = bits_ + kPart * kCount;
    // Otherwise the last tile's values would stay live through the whole epilogue.
#pragma unroll
    for (int i = 0; i < kCount; ++i) bits[i] = 0;
    if (!row) return;
    if (row.dtype == DType::kFloat32) {
      load_as<uint32_t, kCount>(bits, row, origin, n);
    } else {
      load_as<uint16_t, kCount>(bits, row, origin, n);
    }
  }

  // sums = alpha * sums + beta * columns
  TK_DEVICE void add_to(Sums& sums, DType dtype, float alpha, float beta) const {
    for_each(sums, dtype, beta, [&](float& sum, float value) { sum = fmaf(alpha, sum, value); });
  }

  TK_DEVICE void multiply(Sums& sums, DType dtype) const {
    for_each(sums, dtype, 1, [](float& sum, float value) { sum *= value; });
  }

 private:
  static constexpr int kPerLane = Sums::kColumns / kWarpThreads;

  template <class Bits, int kCount>
  static TK_DEVICE void load_as(uint32_t* bits, const Matrix& row, const WarpOrigin& origin,
                                int n) {
    const int first = origin.column + lane_index();
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      bits[i] = *row.at<Bits>(origin.batch, 0, min(first + i * kWarpThreads, n - 1));
    }
  }

  // Calls function(sum, factor * its column's value).
  template <class Function>
  TK_DEVICE void for_each(Sums& sums, DType dtype, float factor, Function&& function) const {
    const int first_lane = lane_index() % 4 * 2;
    const bool is_float = dtype == DType::kFloat32;
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      const uint32_t bits = bits_[i];
      const float held = factor * (is_float ? __uint_as_float(bits) : unpack_pair<Element>(bits).x);
      // The warp holds 32 columns, one per lane; a thread needs eight of them.
#pragma unroll
      for (int j = 0; j < 8; ++j) {
        const float value = __shfl_sync(kAllLanes, held, first_lane + j / 2 * 8 + j % 2);
#pragma unroll
        for (int block = 0; block < Sums::kBlocks; ++block) {
          float* column = &sums.values[block][16 * i + j / 2 * 4 + j % 2];
          function(column[0], value);
          function(column[2], value);
        }
      }
    }
  }

  uint32_t bits_[kPerLane];
};

}  // namespace tk::gemm
