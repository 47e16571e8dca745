// Chunks of an epilogue, and where they lie in a matrix.
#pragma once

#include "kernels/gemm/sm90/mainloop.cuh"
#include "kernels/sm90/chunk.cuh"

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

template <class T>
struct MatrixChunk : Chunk<T> {
  using Chunk<T>::at, Chunk<T>::buffer, Chunk<T>::lane, Chunk<T>::kColumns,
      Chunk<T>::kVectorColumns;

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

  // To a matrix with aligned rows, of which `n` columns are whole vectors.
  TK_DEVICE void store_vectors(const Matrix& matrix, const WarpOrigin& origin, int m, int n) const {
    constexpr int kLanesPerRow = kRowBytes / kVectorBytes;
    const int column = lane % kLanesPerRow * kVectorColumns;
    if (origin.column + column >= n) return;
    T* top = matrix.at<T>(origin.batch, origin.row, 0) + origin.column + column;
#pragma unroll 1
    for (int first = 0; first < kChunkRows; first += kWarpThreads / kLanesPerRow) {
      const int row = first + lane / kLanesPerRow;
      const uint4 vector = *reinterpret_cast<const uint4*>(at(row, column));
      if (origin.row + row < m) *reinterpret_cast<uint4*>(top + row * matrix.row_stride) = vector;
    }
  }

  // Starts copying from a matrix with aligned rows.
  TK_DEVICE void load_async(const Matrix& matrix, const WarpOrigin& origin, int m, int n) const {
    constexpr int kLanesPerRow = kRowBytes / kVectorBytes;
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
};

// A consumer warp's own part of shared memory.
struct WarpMemory {
  using Barriers = cutlass::arch::ClusterTransactionBarrier[2];

  uint8_t* buffers;
  Barriers& barriers;  // for an epilogue that loads by TMA
};

}  // namespace tk::gemm
