// The unit in which a warp moves data between registers, shared memory and global memory.
#pragma once

#include <cute/arch/cluster_sm90.hpp>
#include <cute/arch/copy_sm90.hpp>

#include "kernels/common/numeric.cuh"
#include "kernels/sm90/warp.cuh"

namespace tk::sm90 {

// A thread's part of a half-precision chunk, in pairs.
struct Fragment {
  static constexpr int kPairs = kChunkRows * kChunkColumns / kWarpThreads / 2;
  uint32_t pairs[kPairs];
};

// 16 rows of 128 bytes in TMA's swizzle. A thread's part of it is kValues consecutive accumulators.
template <class T>
struct Chunk {
  static constexpr int kColumns = kRowBytes / sizeof(T);
  static constexpr int kValues = kChunkRows * kColumns / kWarpThreads;
  static constexpr int kVectorColumns = kVectorBytes / sizeof(T);

  uint8_t* buffer;
  int lane;

  TK_DEVICE T* at(int row, int column) const {
    const int offset = row * kRowBytes + (column * int{sizeof(T)} ^ (row & 7) * kVectorBytes);
    return reinterpret_cast<T*>(buffer + offset);
  }

  TK_DEVICE void write(const float* values, int count = kValues) const {
    if constexpr (sizeof(T) == 2) {
#pragma unroll
      for (int i = 0; i < count; i += 8) {
        const float* v = values + i;
        cute::SM90_U32x4_STSM_N::copy(pack_pair<T>(v[0], v[1]), pack_pair<T>(v[2], v[3]),
                                      pack_pair<T>(v[4], v[5]), pack_pair<T>(v[6], v[7]),
                                      matrix_row(i));
      }
    } else {
#pragma unroll
      for (int i = 0; i < count; i += 2) pair(i) = {values[i], values[i + 1]};
    }
  }

  TK_DEVICE void write(const Fragment& fragment) const {
#pragma unroll
    for (int i = 0; i < Fragment::kPairs; i += 4) {
      const uint32_t* p = fragment.pairs + i;
      cute::SM90_U32x4_STSM_N::copy(p[0], p[1], p[2], p[3], matrix_row(2 * i));
    }
  }

  TK_DEVICE Fragment read() const {
    Fragment fragment;
#pragma unroll
    for (int i = 0; i < Fragment::kPairs; i += 4) {
      uint32_t* p = fragment.pairs + i;
      cute::SM75_U32x4_LDSM_N::copy(matrix_row(2 * i), p[0], p[1], p[2], p[3]);
    }
    return fragment;
  }

  TK_DEVICE void add_to(float* values, float scale) const {
    const auto add = [&](int i, float2 addend) {
      values[i] = fmaf(scale, addend.x, values[i]);
      values[i + 1] = fmaf(scale, addend.y, values[i + 1]);
    };
    if constexpr (sizeof(T) == 2) {
#pragma unroll
      for (int i = 0; i < kValues; i += 8) {
        uint32_t pairs[4];
        cute::SM75_U32x4_LDSM_N::copy(matrix_row(i), pairs[0], pairs[1], pairs[2], pairs[3]);
#pragma unroll
        for (int j = 0; j < 4; ++j) add(i + 2 * j, unpack_pair<T>(pairs[j]));
      }
    } else {
#pragma unroll
      for (int i = 0; i < kValues; i += 2) add(i, pair(i));
    }
  }

 private:
  // The row that this lane hands to stmatrix or ldmatrix for the eight values from `value` on.
  TK_DEVICE cute::uint128_t& matrix_row(int value) const {
    return *reinterpret_cast<cute::uint128_t*>(at(lane % 16, 2 * value + lane / 16 * 8));
  }

  TK_DEVICE float2& pair(int value) const {
    return *reinterpret_cast<float2*>(at(value % 4 * 4 + lane / 4, value / 4 * 8 + lane % 4 * 2));
  }
};

// Waits until TMA has read all but the warp's last kPending groups of stores. A block must do so
// before it exits.
template <int kPending>
TK_DEVICE void wait_for_stores() {
  cute::tma_store_wait<kPending>();
  __syncwarp();
}

}  // namespace tk::sm90
