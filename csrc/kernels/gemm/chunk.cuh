// The unit in which an epilogue moves data between registers, shared memory and global memory.
#pragma once

#include <cute/arch/copy_sm90.hpp>

#include "kernels/gemm/mainloop.cuh"

namespace tk::gemm {

// The first element of a warp's accumulators.
struct WarpOrigin {
  BatchIndex batch;
  int row, column;
  // Before these, a tile that was pulled inside the matrix repeats its neighbour's work.
  int first_own_row, first_own_column;
  int part = 0;  // of a joined product

  TK_DEVICE WarpOrigin moved(int rows, int columns) const {
    return {batch, row + rows, column + columns, first_own_row, first_own_column, part};
  }

  TK_DEVICE WarpOrigin in_plane(int plane) const {
    return {{plane, 0}, row, column, first_own_row, first_own_column, part};
  }

  TK_DEVICE bool is_own() const { return row >= first_own_row && column >= first_own_column; }
};

// A thread's part of a half-precision chunk, in pairs.
struct Fragment {
  static constexpr int kPairs = kChunkRows * kChunkColumns / kWarpThreads / 2;
  uint32_t pairs[kPairs];
};

// A thread's accumulators, rounded as an unfused product's would be. That frees half the registers,
// so what follows can be one loop over chunks, which stays in the instruction cache.
template <class Element, class Sums>
class RoundedSums {
 public:
  static constexpr int kChunksPerBlock = Sums::kColumns / kChunkColumns;
  static constexpr int kChunks = Sums::kBlocks * kChunksPerBlock;

  TK_DEVICE explicit RoundedSums(const Sums& sums) {
#pragma unroll
    for (int index = 0; index < kChunks; ++index) {
      const float* values =
          &sums.values[index / kChunksPerBlock][index % kChunksPerBlock * 2 * Fragment::kPairs];
#pragma unroll
      for (int i = 0; i < Fragment::kPairs; ++i) {
        fragments_[index].pairs[i] = pack_pair<Element>(values[2 * i], values[2 * i + 1]);
      }
    }
  }

  // Copies the kCount chunks from group * kCount on. Registers cannot be indexed at run time, so
  // each group has a branch.
  template <int kCount>
  TK_DEVICE void select(int group, Fragment* const (&chosen)[kCount]) const {
    for (Fragment* fragment : chosen) *fragment = {};
#pragma unroll
    for (int index = 0; index < kChunks; ++index) {
      if (index / kCount != group) continue;
#pragma unroll
      for (int i = 0; i < Fragment::kPairs; ++i) {
        asm volatile("mov.b32 %0, %1;"
                     : "=r"(chosen[index % kCount]->pairs[i])
                     : "r"(fragments_[index].pairs[i]));
      }
    }
  }

 private:
  Fragment fragments_[kChunks];
};

// 16 rows of 128 bytes in TMA's swizzle. A thread's part of it is kValues consecutive accumulators.
template <class T>
struct Chunk {
  static constexpr int kColumns = kChunkRowBytes / sizeof(T);
  static constexpr int kValues = kChunkRows * kColumns / kWarpThreads;
  static constexpr int kVectorColumns = kVectorBytes / sizeof(T);

  uint8_t* buffer;
  int lane;

  TK_DEVICE T* at(int row, int column) const {
    const int offset = row * kChunkRowBytes + (column * int{sizeof(T)} ^ (row & 7) * kVectorBytes);
    return reinterpret_cast<T*>(buffer + offset);
  }

  TK_DEVICE void write(const float* values) const {
    if constexpr (sizeof(T) == 2) {
#pragma unroll
      for (int i = 0; i < kValues; i += 8) {
        const float* v = values + i;
        cute::SM90_U32x4_STSM_N::copy(pack_pair<T>(v[0], v[1]), pack_pair<T>(v[2], v[3]),
                                      pack_pair<T>(v[4], v[5]), pack_pair<T>(v[6], v[7]),
                                      matrix_row(i));
      }
    } else {
#pragma unroll
      for (int i = 0; i < kValues; i += 2) pair(i) = {values[i], values[i + 1]};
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

  // Copies the chunk to `matrix`, through `map` unless that is null. The warp's writes must have
  // been fenced.
  TK_DEVICE void send(const Matrix& matrix, const CUtensorMap* map, const WarpOrigin& corner, int m,
                      int n) const {
    if (!corner.is_own()) return;
    if (map == nullptr) {
      copy_unaligned</*kToGlobal=*/true>(matrix, corner, m, n);
    } else if (cute::elect_one_sync()) {
      cute::SM90_TMA_STORE_4D::copy(map, buffer, corner.column, corner.row, corner.batch.inner,
                                    corner.batch.outer);
    }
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

  // Copies element by element. Lanes take adjacent columns, which coalesces at any alignment.
  template <bool kToGlobal>
  TK_DEVICE void copy_unaligned(const Matrix& matrix, const WarpOrigin& origin, int m,
                                int n) const {
    const int rows = min(m - origin.row, kChunkRows);
#pragma unroll 1
    for (int first = 0; first < min(n - origin.column, kColumns); first += kWarpThreads) {
      // Lanes past the edge repeat the last column, which saves a predicate.
      const int column = min(first + lane, n - origin.column - 1);
      T* global = matrix.at<T>(origin.batch, origin.row, origin.column + column);
#pragma unroll 1
      for (int top = 0; top < rows; top += 8) {
        // All reads come before the writes, which might alias them, so that they overlap.
        T held[8];
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          held[i] =
              kToGlobal ? *at(top + i, column) : global[min(top + i, rows - 1) * matrix.row_stride];
        }
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          if (!kToGlobal) {
            *at(top + i, column) = held[i];
          } else if (top + i < rows) {
            global[(top + i) * matrix.row_stride] = held[i];
          }
        }
      }
    }
  }

  // Starts copying from a matrix with aligned rows.
  TK_DEVICE void load_async(const Matrix& matrix, const WarpOrigin& origin, int m, int n) const {
    constexpr int kLanesPerRow = kChunkRowBytes / kVectorBytes;
    const int column = lane % kLanesPerRow * kVectorColumns;
    const int bytes = min(n - origin.column - column, kVectorColumns) * int{sizeof(T)};
#pragma unroll
    for (int first = 0; first < kChunkRows; first += kWarpThreads / kLanesPerRow) {
      const int row = first + lane / kLanesPerRow;
      if (origin.row + row >= m || origin.column + column >= n) continue;
      const T* source = matrix.at<T>(origin.batch, origin.row + row, 0) + origin.column + column;
      asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(
                       cute::cast_smem_ptr_to_uint(at(row, column))),
                   "l"(source), "r"(bytes)
                   : "memory");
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

}  // namespace tk::gemm
