// Moves a warp's accumulators to and from global memory through its own shared-memory buffers.
// No other warp touches them, so an epilogue needs no barrier wider than a warp.
#pragma once

#include "kernels/gemm/sm90/matrix_chunk.cuh"

namespace tk::gemm {

// Fetches into L2 the part of `matrix` that lies under a warp's accumulators.
template <class T, class Sums>
TK_DEVICE void prefetch_under(const Matrix& matrix, const WarpOrigin& origin, int m, int n) {
  const int lane = lane_index();
  const int row = origin.row + lane / kChunkRows % Sums::kBlocks * kWgmmaRows + lane % kChunkRows;
  const T* start = matrix.at<T>(origin.batch, min(row, m - 1), 0);
#pragma unroll
  for (int offset = 0; offset < Sums::kColumns; offset += MatrixChunk<T>::kColumns) {
    prefetch_to_l2(start + min(origin.column + offset, n - 1));
  }
}

// Its loops over chunks are not unrolled: that would repeat the address arithmetic and the
// unaligned paths up to twelve times each.
template <class Sums, int kBuffers, bool kMayBeTrimmed = false>
class Staging {
 public:
  TK_DEVICE Staging(uint8_t* buffers, int m, int n) : buffers_(buffers), m_(m), n_(n) {}

  // Stores `sums` as T, through `map` unless that is null. With a map, the last chunks are still in
  // flight on return, and floats may be added to what is there.
  //
  // transform(values) changes each chunk on its way, and `sums` is then lost. Its code stands once:
  // as a pass over all sums, a GELU would spend half its time on instruction-cache misses.
  template <class T, class Transform = std::nullptr_t>
  TK_DEVICE void store(Sums& sums, const Matrix& matrix, const CUtensorMap* map,
                       const WarpOrigin& origin, bool accumulates = false,
                       Transform transform = nullptr) {
    static_assert(kChunkCount<T> % kBatch == 0);
    if (kBuffers > 1 && map == nullptr) wait_for_stores<0>();
    const int lane = lane_index();
#pragma unroll 1
    for (int first = 0; first < kChunkCount<T>; first += kBatch) {
      uint8_t* buffers = buffer(next_buffer_);
      next_buffer_ += kBatch;
      const auto chunk = [&](int i) { return MatrixChunk<T>{buffers + i * kChunkBytes, lane}; };
      if constexpr (std::is_null_pointer_v<Transform>) {
        wait_for_stores<kBuffers / kBatch - 1>();
        with_values<T, kBatch>(sums, first, [&](int i, float* values) { chunk(i).write(values); });
      } else {
#pragma unroll 1
        for (int i = 0; i < kBatch; ++i) {
          auto& front = reinterpret_cast<float (&)[MatrixChunk<T>::kValues]>(sums.values);
          with_values<T, 1>(sums, first + i, [&](int, float* values) {
#pragma unroll
            for (int j = 0; j < MatrixChunk<T>::kValues; ++j) {
              asm volatile("mov.f32 %0, %1;" : "=f"(front[j]) : "f"(values[j]));
            }
          });
          transform(front);
          wait_for_stores<kBuffers / kBatch - 1>();
          chunk(i).write(front);
        }
      }
      if (map != nullptr) {
        cute::tma_store_fence();
        __syncwarp();
        if (cute::elect_one_sync()) {
#pragma unroll
          for (int i = 0; i < kBatch; ++i) {
            const WarpOrigin corner = corner_of<T>(first + i, origin);
            if (!corner.is_own() || is_cut<T>(corner)) continue;
            if (sizeof(T) == 4 && accumulates) {
              cute::SM90_TMA_REDUCE_ADD_4D::copy(map, chunk(i).buffer, corner.column, corner.row,
                                                 corner.batch.inner, corner.batch.outer);
            } else {
              cute::SM90_TMA_STORE_4D::copy(map, chunk(i).buffer, corner.column, corner.row,
                                            corner.batch.inner, corner.batch.outer);
            }
          }
          cute::tma_store_arrive();
        }
#pragma unroll 1
        for (int i = 0; kMayBeTrimmed && is_trimmed_ && i < kBatch; ++i) {
          const WarpOrigin corner = corner_of<T>(first + i, origin);
          if (corner.is_own() && is_cut<T>(corner)) {
            const MatrixChunk<T> staged{buffers + i * kChunkBytes, lane_index()};
            staged.store_vectors(matrix, corner, m_, n_);
          }
        }
      } else {
        __syncwarp();
#pragma unroll 1
        for (int i = 0; i < kBatch; ++i) {
          const WarpOrigin corner = corner_of<T>(first + i, origin);
          if (!corner.is_own()) continue;
          const MatrixChunk<T> staged{buffers + i * kChunkBytes, lane_index()};
          staged.template copy_unaligned</*kToGlobal=*/true>(matrix, corner, m_, n_);
        }
      }
    }
  }

  // Fills the buffers with the first chunks of `matrix`, whose elements are T. Nothing may be
  // stored until `add` has taken them.
  template <class T>
  TK_DEVICE void start_adding(const Matrix& matrix, bool is_aligned, const WarpOrigin& origin) {
    wait_for_stores<0>();
#pragma unroll 1
    for (int index = 0; index < kBuffers; ++index) load<T>(index, matrix, is_aligned, origin);
  }

  // sums += scale * matrix
  template <class T>
  TK_DEVICE void add(Sums& sums, float scale, const Matrix& matrix, bool is_aligned,
                     const WarpOrigin& origin) {
#pragma unroll 1
    for (int index = 0; index < kChunkCount<T>; ++index) {
      asm volatile("cp.async.wait_group %0;" ::"n"(kBuffers - 1) : "memory");
      __syncwarp();
      const MatrixChunk<T> chunk{buffer(index), lane_index()};
      with_values<T, 1>(sums, index, [&](int, float* values) { chunk.add_to(values, scale); });
      __syncwarp();
      load<T>(index + kBuffers, matrix, is_aligned, origin);
    }
  }

  // Whether `add` takes so many trips to memory that L2 should have the matrix by then. Otherwise
  // a prefetch only delays the operands.
  template <class T>
  static TK_DEVICE constexpr bool adds_in_many_trips() {
    return kChunkCount<T> > 2 * kBuffers;
  }

  TK_DEVICE void set_rows(int m) { m_ = m; }
  TK_DEVICE void set_columns(int n) { n_ = n; }

  // The next tile's columns end at `end`, of the matrix's `n`.
  TK_DEVICE void trim(int end, int n) {
    n_ = end;
    is_trimmed_ = end < n;
  }

 private:
  // TMA knows only where the matrix ends.
  template <class T>
  TK_DEVICE bool is_cut(const WarpOrigin& corner) const {
    return kMayBeTrimmed && is_trimmed_ && corner.column + MatrixChunk<T>::kColumns > n_;
  }

  // The fence before a TMA store is slow, so several chunks share one where the buffers allow.
  static constexpr int kBatch = kBuffers >= 4 ? kBuffers / 2 : 1;

  template <class T>
  static constexpr int kChunksPerBlock = Sums::kColumns / MatrixChunk<T>::kColumns;
  template <class T>
  static constexpr int kChunkCount = Sums::kBlocks * kChunksPerBlock<T>;

  template <class T>
  static TK_DEVICE WarpOrigin corner_of(int index, const WarpOrigin& origin) {
    static_assert(Sums::kBlocks <= 2);
    const int block = Sums::kBlocks > 1 && index >= kChunksPerBlock<T>;
    const int in_block = index - block * kChunksPerBlock<T>;
    return origin.moved(block * kWgmmaRows, in_block * MatrixChunk<T>::kColumns);
  }

  // Past the last chunk the group is empty, so that each wait counts alike.
  template <class T>
  TK_DEVICE void load(int index, const Matrix& matrix, bool is_aligned, const WarpOrigin& origin) {
    if (index < kChunkCount<T>) {
      const MatrixChunk<T> chunk{buffer(index), lane_index()};
      const WarpOrigin corner = corner_of<T>(index, origin);
      if (is_aligned) {
        chunk.load_async(matrix, corner, m_, n_);
      } else {
        chunk.template copy_unaligned</*kToGlobal=*/false>(matrix, corner, m_, n_);
      }
    }
    asm volatile("cp.async.commit_group;" ::: "memory");
  }

  // Calls function(i, values of chunk first + i) for kCount chunks, if there are such. Registers
  // cannot be indexed at run time, so each value of `first` has a branch.
  template <class T, int kCount, class Function>
  static TK_DEVICE void with_values(Sums& sums, int first, Function&& function) {
#pragma unroll
    for (int index = 0; index < kChunkCount<T>; ++index) {
      if (index / kCount * kCount != first) continue;
      float* values = &sums.values[index / kChunksPerBlock<T>]
                                  [index % kChunksPerBlock<T> * MatrixChunk<T>::kValues];
      // The fences keep the work inside its branch; merged with the others, it would spill.
      const auto fence = [&] {
#pragma unroll
        for (int i = 0; i < MatrixChunk<T>::kValues; ++i) cute::warpgroup_fence_operand(values[i]);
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
  bool is_trimmed_ = false;
  unsigned next_buffer_ = 0;
};

}  // namespace tk::gemm
