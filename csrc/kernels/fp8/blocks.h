// Matrices in FP8 with a scale for each block of 128 columns.
//
// A row is its e4m3 values, padded with zeros to whole blocks, and then a byte e for each block,
// whose scale is 2^(e - 127). Zeros pad those to a cache line. A block that is not finite has an e
// of 255. In a square matrix, each run of 128 rows has the scales of its first, and the others have
// zeros in their place: a byte for every row would double the requests that L2 has to serve.
#pragma once

#include "kernels/common/integer.h"

namespace tk::fp8 {

constexpr int kBlock = 128;
constexpr int kTileBytes = kBlock * (kBlock + 1);  // of 128 rows of one block, with their scales

TK_HOST_DEVICE constexpr int64_t row_bytes(int64_t blocks) {
  return blocks * kBlock + round_up(blocks, kBlock);
}

constexpr int64_t blocks_in(int64_t row_bytes) {
  return row_bytes / kBlock - ceil_div(row_bytes / kBlock, kBlock + 1);
}

// The rows from `data` on, and their blocks from `first_block` on.
struct Blocks {
  uint8_t* data = nullptr;  // null for a matrix that is not wanted
  int64_t row_stride = 0, batch_stride = 0;
  int blocks = 0;  // of a whole row
  int first_block = 0;

  TK_HOST_DEVICE explicit operator bool() const { return data != nullptr; }

  TK_HOST_DEVICE uint8_t* values(int64_t row, int block, int batch = 0) const {
    return data + batch * batch_stride + row * row_stride + int64_t{first_block + block} * kBlock;
  }

  TK_HOST_DEVICE uint8_t* scales(int64_t row, int batch = 0) const {
    return values(row, blocks - first_block, batch) + first_block;
  }

  TK_HOST_DEVICE Blocks moved(int64_t rows, int more_blocks, int batch = 0) const {
    return {data ? data + batch * batch_stride + rows * row_stride : data, row_stride, batch_stride,
            blocks, first_block + more_blocks};
  }
};

// Where a matrix goes. The transposed copy is square, and in whole tiles of 128 x 128.
struct Copies {
  Blocks plain, transposed;
};

// Where a kernel that holds whole rows puts them. A transposed copy needs bands of 128, so some of
// the kernel's blocks trail the others and read each band back once it is done.
struct TrailedRows : Copies {
  // A cache line for each, since the atomics on one take turns.
  static constexpr int kCounterStride = 32;

  unsigned* counters = nullptr;  // of the warps that are done with a band; they start at zero

  TK_HOST_DEVICE unsigned* counter(int64_t band) const { return counters + band * kCounterStride; }
};

}  // namespace tk::fp8
