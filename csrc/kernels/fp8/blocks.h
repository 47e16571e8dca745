// Matrices in FP8 with a scale for each block of 128 columns.
//
// A row is its e4m3 values, padded with zeros to whole blocks, and then a byte e for each block,
// whose scale is 2^(e - 127). Zeros pad those to a cache line. A block that is not finite has an e
// of 255. In a square matrix, each run of 128 rows has the same scales.
#pragma once

#include "kernels/common/integer.h"

namespace tk::fp8 {

constexpr int kBlock = 128;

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

  TK_HOST_DEVICE Blocks moved(int64_t rows, int more_blocks) const {
    return {data ? data + rows * row_stride : data, row_stride, batch_stride, blocks,
            first_block + more_blocks};
  }
};

}  // namespace tk::fp8
