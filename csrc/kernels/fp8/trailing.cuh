// The two sides of TrailedRows.
#pragma once

#include "kernels/fp8/tile.cuh"

namespace tk::fp8 {

// For each warp that has stored its part of those rows.
TK_DEVICE void publish(const TrailedRows& out, int64_t first, int64_t end, int64_t step = 1) {
  if (!out.transposed) return;
  __syncwarp();
#pragma unroll 1
  for (int64_t row = first + threadIdx.x % 32 * step; row < end; row += 32 * step) {
    asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(out.counter(row / kBlock))
                 : "memory");
  }
}

// Some whole warps transpose a tile of a matrix of `rows`. They wait for its band, which only
// blocks with lower numbers may write: those start first, and wait for nothing.
TK_DEVICE void trail(const TrailedRows& out, int rows, int warps_per_row, int band, int block,
                     Tile& tile, int thread, int threads, int barrier) {
  const int first = band * kBlock;
  for (int finished;; __nanosleep(200)) {
    asm volatile("ld.acquire.gpu.global.u32 %0, [%1];"
                 : "=r"(finished)
                 : "l"(out.counter(band))
                 : "memory");
    if (finished == min(rows - first, kBlock) * warps_per_row) break;
  }
  tile.fetch(out.plain.moved(0, block), thread, threads,
             [&](int row) { return first + row < rows ? first + row : -1; });
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
#pragma unroll 1
  for (int quarter = thread / 32; quarter < Tile::kQuarters; quarter += threads / 32) {
    tile.finish({{}, out.transposed.moved(block * kBlock, band)}, quarter);
  }
}

}  // namespace tk::fp8
