// Moves a warp's accumulators to and from global memory through its own shared-memory buffers.
// No other warp touches them, so an epilogue needs no barrier wider than a warp.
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

  TK_DEVICE bool is_own() const { return row >= first_own_row && column >= first_own_column; }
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

// Its loops over chunks are not unrolled: that would repeat the address arithmetic and the
// unaligned paths up to twelve times each.
template <class Sums, int kBuffers>
class Staging {
 public:
  TK_DEVICE Staging(uint8_t* buffers, int m, int n) : buffers_(buffers), m_(m), n_(n) {}

  // Stores `sums` as T, through `map` unless that is null. With a map, the last chunks are still in
  // flight on return.
  template <class T>
  TK_DEVICE void store(Sums& sums, const Matrix& matrix, const CUtensorMap* map,
                       const WarpOrigin& origin) {
    static_assert(kChunkCount<T> % kBatch == 0);
    if (kBuffers > 1 && map == nullptr) wait_for_stores<0>();
    const int lane = lane_index();
#pragma unroll 1
    for (int first = 0; first < kChunkCount<T>; first += kBatch) {
      uint8_t* buffers = buffer(next_buffer_);
      next_buffer_ += kBatch;
      const auto chunk = [&](int i) { return Chunk<T>{buffers + i * kChunkBytes, lane}; };
      wait_for_stores<kBuffers / kBatch - 1>();
      with_values<T, kBatch>(sums, first, [&](int i, float* values) { chunk(i).write(values); });
      if (map != nullptr) {
        cute::tma_store_fence();
        __syncwarp();
        if (cute::elect_one_sync()) {
#pragma unroll
          for (int i = 0; i < kBatch; ++i) {
            const WarpOrigin corner = corner_of<T>(first + i, origin);
            if (!corner.is_own()) continue;
            cute::SM90_TMA_STORE_4D::copy(map, chunk(i).buffer, corner.column, corner.row,
                                          corner.batch.inner, corner.batch.outer);
          }
          cute::tma_store_arrive();
        }
      } else {
        __syncwarp();
#pragma unroll 1
        for (int i = 0; i < kBatch; ++i) {
          const WarpOrigin corner = corner_of<T>(first + i, origin);
          if (!corner.is_own()) continue;
          const Chunk<T> staged{buffers + i * kChunkBytes, lane_index()};
          staged.template copy_unaligned</*kToGlobal=*/true>(matrix, corner, m_, n_);
        }
      }
    }
  }

  // sums += scale * matrix, whose elements are T. The loads run kBuffers - 1 chunks ahead.
  template <class T>
  TK_DEVICE void add(Sums& sums, float scale, const Matrix& matrix, bool is_aligned,
                     const WarpOrigin& origin) {
    wait_for_stores<0>();
#pragma unroll 1
    for (int ahead = 0; ahead < kChunkCount<T> + kBuffers - 1; ++ahead) {
      if (ahead < kChunkCount<T>) {
        const Chunk<T> chunk{buffer(ahead), lane_index()};
        const WarpOrigin corner = corner_of<T>(ahead, origin);
        if (is_aligned) {
          chunk.load_async(matrix, corner, m_, n_);
        } else {
          chunk.template copy_unaligned</*kToGlobal=*/false>(matrix, corner, m_, n_);
        }
      }
      asm volatile("cp.async.commit_group;" ::: "memory");
      asm volatile("cp.async.wait_group %0;" ::"n"(kBuffers - 1) : "memory");
      __syncwarp();
      const int index = ahead - (kBuffers - 1);
      const Chunk<T> chunk{buffer(index), lane_index()};
      with_values<T, 1>(sums, index, [&](int, float* values) { chunk.add_to(values, scale); });
      __syncwarp();
    }
  }

  // Waits until TMA has read all but the last kPending batches. A block must do so before it exits.
  template <int kPending>
  TK_DEVICE void wait_for_stores() const {
    cute::tma_store_wait<kPending>();
    __syncwarp();
  }

 private:
  // The fence before a TMA store is slow, so several chunks share one where the buffers allow.
  static constexpr int kBatch = kBuffers >= 4 ? kBuffers / 2 : 1;

  template <class T>
  static constexpr int kChunksPerBlock = Sums::kColumns / Chunk<T>::kColumns;
  template <class T>
  static constexpr int kChunkCount = Sums::kBlocks * kChunksPerBlock<T>;

  template <class T>
  static TK_DEVICE WarpOrigin corner_of(int index, const WarpOrigin& origin) {
    static_assert(Sums::kBlocks <= 2);
    const int block = Sums::kBlocks > 1 && index >= kChunksPerBlock<T>;
    return {origin.batch, origin.row + block * kWgmmaRows,
            origin.column + (index - block * kChunksPerBlock<T>)*Chunk<T>::kColumns,
            origin.first_own_row, origin.first_own_column};
  }

  // Calls function(i, values of chunk first + i) for kCount chunks, if there are such. Registers
  // cannot be indexed at run time, so each value of `first` has a branch.
  template <class T, int kCount, class Function>
  static TK_DEVICE void with_values(Sums& sums, int first, Function&& function) {
#pragma unroll
    for (int index = 0; index < kChunkCount<T>; ++index) {
      if (index / kCount * kCount != first) continue;
      float* values =
          &sums.values[index / kChunksPerBlock<T>][index % kChunksPerBlock<T> * Chunk<T>::kValues];
      // The fences keep the work inside its branch; merged with the others, it would spill.
      const auto fence = [&] {
#pragma unroll
        for (int i = 0; i < Chunk<T>::kValues; ++i) cute::warpgroup_fence_operand(values[i]);
      };
      fence();
      function(index % kCount, values);
      fence();
    }
  }

  TK_DEVICE uint8_t* buffer(unsigned index) const {
    return buffers_ + index % kBuffers * kChunkBytes;
  }

  uint8_t* buffers_;
  int m_, n_;
  unsigned next_buffer_ = 0;
};

}  // namespace tk::gemm
