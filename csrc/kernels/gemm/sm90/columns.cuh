// A value per column of a warp's accumulators: a bias, or scales.
#pragma once

#include "kernels/gemm/sm90/matrix_chunk.cuh"

namespace tk::gemm {

// The bits stay raw: converting them would wait for the load.
template <class Element, class Sums>
class WarpColumns {
 public:
  TK_DEVICE void load(const Matrix& row, const WarpOrigin& origin, int n) {
    // Otherwise the last tile's values would stay live through the whole epilogue.
    for (uint32_t& bits : bits_) bits = 0;
    if (!row) return;
    if (row.dtype == DType::kFloat32) {
      load_as<uint32_t>(row, origin, n);
    } else {
      load_as<uint16_t>(row, origin, n);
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

  template <class Bits>
  TK_DEVICE void load_as(const Matrix& row, const WarpOrigin& origin, int n) {
    const int first = origin.column + lane_index();
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      bits_[i] = *row.at<Bits>(origin.batch, 0, min(first + i * kWarpThreads, n - 1));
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
