// The two sides of TrailedRows.
#pragma once

#include "kernels/fp8/tile.cuh"

namespace tk::fp8 {

// For each warp that has stored its part of those rows.
TK_DEVICE void publish(const TrailedRows& out, int64_t first, int64_t end, int64_t step = 1) {
  if (!out.transposed) return;
  __syncwarp();
  if (threadIdx.x % 32 != 0) return;
  asm volatile("fence.release.gpu;" ::: "memory");
#pragma unroll 1
  for (int64_t row = first; row < end; row += step) atomicAdd(out.counter(row / kBlock), 1);
}

// Some whole warps transpose a tile of a matrix of `rows`. They wait for its band, which only
// blocks with lower numbers may write: those start first, and wait for nothing.
TK_DEVICE void trail(const TrailedRows& out, int rows, int warps_per_row, int band, int block,
                     Tile& tile, int thread, int threads, int barrier) {
  const int first = band * kBlock;
  const volatile unsigned& finished = *out.counter(band);
  while (finished != min(rows - first, kBlock) * warps_per_row) __nanosleep(200);
  asm volatile("fence.acquire.gpu;" ::: "memory");
  tile.fetch(out.plain.moved(0, block), thread, threads,
             [&](int row) { return first + row < rows ? first + row : -1; });
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
#pragma unroll 1
  for (int quarter = thread / 32; quarter < Tile::kQuarters; quarter += threads / 32) {
    tile.finish({{}, out.transposed.moved(block * kBlock, band)}, quarter);
  }
}

}  // namespace tk::fp8
