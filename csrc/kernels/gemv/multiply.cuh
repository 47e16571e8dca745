// The tensor cores' part of a main loop.
#pragma once

#include "kernels/gemv/formats.cuh"

namespace tk::gemv {

// A strip is 16 columns of the output, and a tile 8 rows of x. A lane has one vector for column
// lane / 4 of each half of each strip. `input(tile, piece)` gives its x for row lane / 4, in the
// format's order.
template <class Format, int kStrips, int kTiles, class Input>
TK_DEVICE void multiply(float (&sums)[kStrips][kTiles][4], const uint4* vectors,
                        const Scale* scales, Input input) {
  // An mma waits some 30 cycles for the previous one on its sums, so several sums take turns.
  constexpr int kBatch = kTiles < 4 ? kTiles : 4;
#pragma unroll
  for (int first = 0; first < kTiles; first += kBatch) {
    float unscaled[kStrips][kBatch][4] = {};
#pragma unroll
    for (int piece = 0; piece < Format::kPieces; ++piece) {
      uint4 weights[2 * kStrips], x[kBatch];
#pragma unroll
      for (int i = 0; i < 2 * kStrips; ++i)
        weights[i] = Format::piece(vectors[i], piece, scales[i]);
#pragma unroll
      for (int tile = 0; tile < kBatch; ++tile) x[tile] = input(first + tile, piece);
#pragma unroll
      for (int i = 0; i < 2 * kBatch * kStrips; ++i) {
        const int half = i / (kBatch * kStrips), tile = i / kStrips % kBatch, strip = i % kStrips;
        const uint4 upper = weights[2 * strip], lower = weights[2 * strip + 1];
        mma<typename Format::Half>(
            Format::kScalesSums ? unscaled[strip][tile] : sums[strip][first + tile],
            {word_of(upper, 2 * half), word_of(lower, 2 * half), word_of(upper, 2 * half + 1),
             word_of(lower, 2 * half + 1)},
            {word_of(x[tile], 2 * half), word_of(x[tile], 2 * half + 1)});
      }
    }
#pragma unroll
    for (int i = 0; Format::kScalesSums && i < kStrips * kBatch * 4; ++i) {
      const int strip = i / 4 / kBatch, tile = i / 4 % kBatch;
      sums[strip][first + tile][i % 4] +=
          unscaled[strip][tile][i % 4] * __uint_as_float(scales[2 * strip + i % 4 / 2].step);
    }
  }
}

}  // namespace tk::gemv
