// Which weights dropout keeps: a pure function of the seed and of a weight's position.
//
// One Philox block serves a thread's 8 weights of a 16 x 16 tile, as the forward pass holds them;
// the backward pass transposes its words. A weight's draw is a byte of its own, above one that
// breaks ties. Two draws are compared at once, as the bits of bfloat16 numbers.
#pragma once

#include "kernels/attention/products.cuh"

namespace tk::attention {

inline constexpr uint32_t kGoldenRatio = 0x9e3779b9;

// Philox2x32-7, of Salmon et al., "Parallel random numbers: as easy as 1, 2, 3".
TK_DEVICE uint2 philox(uint2 counter, uint32_t key) {
#pragma unroll
  for (int round = 0; round < 7; ++round, key += kGoldenRatio) {
    const uint64_t product = uint64_t{0xd256d193} * counter.x;
    counter = {static_cast<uint32_t>(product >> 32) ^ key ^ counter.y,
               static_cast<uint32_t>(product)};
  }
  return counter;
}

// Calls apply(index among Rounded's pairs, a mask with ones for each of the two that is kept). The
// warp's first row and the first column are multiples of 16. `batch` is a packed sequence's first
// key.
template <bool kRowsAreKeys, int kColumns, class Apply>
TK_DEVICE void for_each_kept(const Dropout& dropout, int batch, int head, int first_row,
                             int first_column, Apply&& apply) {
  const uint2 seed = *static_cast<const uint2*>(dropout.seed);
  // The batch is spread over the word, or seeds that count up would only swap its entries' masks.
  const uint2 stream = philox({seed.x ^ batch * kGoldenRatio, static_cast<uint32_t>(head)}, seed.y);
  const uint32_t query =
      stream.x + (kRowsAreKeys ? first_column : first_row) / 2 + lane_index() / 4;
  const uint32_t key = (kRowsAreKeys ? first_row : first_column) / 4 + lane_index() % 4;
  const auto as_numbers = [](const uint32_t& bits) {
    return reinterpret_cast<const __nv_bfloat162&>(bits);
  };
#pragma unroll
  for (int tile = 0; tile < kColumns / 16; ++tile) {
    const uint2 block =
        philox({query + kRowsAreKeys * 8 * tile, key + !kRowsAreKeys * 4 * tile}, stream.y);
    uint32_t words[] = {block.x, block.y};  // by the half of the queries
    if constexpr (kRowsAreKeys) {
      for (uint32_t& word : words)
        asm("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(word));
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int query_half = kRowsAreKeys ? i / 2 : i % 2, key_half = kRowsAreKeys ? i % 2 : i / 2;
      const uint32_t own = key_half ? __byte_perm(words[query_half], 0, 0x2301) : words[query_half];
      const uint32_t draws = own ^ (words[1 - query_half] & 0x00ff00ff);
      apply(4 * tile + i,
            __hle2_mask(as_numbers(draws), as_numbers(dropout.highest_rare)) ^ dropout.common_mask);
    }
  }
}

}  // namespace tk::attention
