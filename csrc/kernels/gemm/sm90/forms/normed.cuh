// Fusion::kNorm. The tiles of a row run at once, on workers that follow each other, and exchange
// their sums through global memory. Under ping-pong that wait hides behind the next main loop.
#pragma once

#include "kernels/gemm/sm90/columns.cuh"
#include "kernels/gemm/sm90/form.cuh"
#include "kernels/gemm/sm90/staging.cuh"

namespace tk::gemm {

struct NormEpilogue : DenseEpilogue {
  struct Params {
    RowNorm norm;
    // For each 32 rows, receiver, sender and row: two words, each a sum beside half of the token.
    // The receiver clears them, as it does the flags of Partials.
    uint4* letters;
    uint64_t token;
  };

  template <class AllParams>
  static void describe(AllParams& params, Launch& launch) {
    DenseEpilogue::describe(params, launch);
    params.norm = launch.gemm.norm;
    params.letters = reinterpret_cast<uint4*>(launch.take(launch.letter_bytes()));
    params.token = next_token();
  }

  template <class Block>
  class Warp;
};

struct NormForm : Form<kNorm, DenseScheduler, DenseOperands<Major::kK>, NormEpilogue> {};

template <class Block>
class NormEpilogue::Warp {
  using Element = typename Block::Element;
  using Sums = typename Block::Sums;

 public:
  TK_DEVICE Warp(const Block& block, WarpMemory memory)
      : params_(block.params), staging_(memory.buffers, params_.m, params_.n) {}

  TK_DEVICE void prepare(const WarpOrigin& origin, bool) {
    const Matrix& addend = params_.epilogue.addend;
    columns_.load(params_.epilogue.bias, origin, params_.n);
    if (addend) staging_.template start_adding<Element>(addend, params_.addend_is_aligned, origin);
  }

  TK_DEVICE void run(Sums& sums, const WarpOrigin& origin) {
    const Epilogue& epilogue = params_.epilogue;
    const RowNorm& norm = params_.norm;
    if (origin.row >= params_.m) return;
    if (epilogue.bias) columns_.add_to(sums, kDType, 1, 1);
    if (epilogue.addend) {
      staging_.template add<Element>(sums, 1, epilogue.addend, params_.addend_is_aligned, origin);
    }
    sums.fence();
    const float2 own = moments(sums);
    send(own, origin);
    const float2 whole = receive(own, origin);
    columns_.load(norm.weight, origin, params_.n);
    normalize(sums, whole);
    sums.fence();
    WarpColumns<Element, Sums> shifts;
    shifts.load(norm.bias, origin, params_.n);
    if (norm.weight) columns_.multiply(sums, kDType);
    if (norm.bias) shifts.add_to(sums, kDType, 1, 1);
    staging_.template store<Element>(sums, epilogue.out,
                                     params_.out_is_aligned ? &params_.out_map : nullptr, origin);
  }

 private:
  static constexpr DType kDType =
      std::is_same_v<Element, __half> ? DType::kFloat16 : DType::kBFloat16;
  // The four lanes that share four rows each take one of them.
  static_assert(Sums::kBlocks == 2);

  template <class Function>
  static TK_DEVICE void for_each_of_row(Sums& sums, int row, Function&& function) {
#pragma unroll
    for (int i = 0; i < Sums::kValuesPerBlock / 2; ++i) {
      function(sums.values[row / 2][i / 2 * 4 + row % 2 * 2 + i % 2]);
    }
  }

  // The sum, and that of the squares. Less cancels here than an unfused sum loses by its rounding.
  static TK_DEVICE float2 moments(Sums& sums) {
    float2 own{};
#pragma unroll
    for (int row = 0; row < 4; ++row) {
      float total = 0, squares = 0;
      for_each_of_row(sums, row, [&](float value) {
        total += value;
        squares = fmaf(value, value, squares);
      });
#pragma unroll
      for (int distance = 1; distance < 4; distance *= 2) {
        total += __shfl_xor_sync(kAllLanes, total, distance);
        squares += __shfl_xor_sync(kAllLanes, squares, distance);
      }
      if (lane_index() % 4 == row) own = {total, squares};
    }
    return own;
  }

  TK_DEVICE int partners() const { return static_cast<unsigned>(params_.n) / Sums::kColumns; }

  // `sender` counts the receiver's partners, without itself.
  TK_DEVICE uint4* letter(const WarpOrigin& origin, int receiver, int sender) const {
    const int64_t warp = origin.first_own_row / Block::Tile::kM * kWarpsPerWarpgroup +
                         warp_index() % kWarpsPerWarpgroup;
    return params_.letters + ((warp * partners() + receiver) * partners() + sender) * kWarpThreads +
           lane_index();
  }

  static TK_DEVICE void write(uint4* address, uint64_t low, uint64_t high) {
    asm volatile("st.relaxed.gpu.global.v2.b64 [%0], {%1, %2};" ::"l"(address), "l"(low), "l"(high)
                 : "memory");
  }

  TK_DEVICE void send(float2 own, const WarpOrigin& origin) const {
    const int self = origin.column / Sums::kColumns;
#pragma unroll 1
    for (int other = 0; other < partners(); ++other) {
      if (other == self) continue;
      write(letter(origin, other, self - (self > other)),
            params_.token << 32 | __float_as_uint(own.x),
            params_.token >> 32 << 32 | __float_as_uint(own.y));
    }
  }

  TK_DEVICE float2 receive(float2 sums, const WarpOrigin& origin) const {
    constexpr int kAtOnce = 3;
    const int self = origin.column / Sums::kColumns, last = partners() - 2;
    uint4* const letters = letter(origin, self, 0);
    const auto address = [&](int i) { return letters + min(i, last) * kWarpThreads; };
#pragma unroll 1
    for (int first = 0; first <= last; first += kAtOnce) {
      float2 parts;
      for (bool are_there = false; !are_there;) {
        uint64_t words[kAtOnce][2];
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i) {
          asm volatile("ld.relaxed.gpu.global.v2.b64 {%0, %1}, [%2];"
                       : "=l"(words[i][0]), "=l"(words[i][1])
                       : "l"(address(first + i))
                       : "memory");
        }
        parts = {};
        are_there = true;
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i) {
          const auto [low, high] = words[i];
          are_there &= (high >> 32 << 32 | low >> 32) == params_.token;
          if (first + i > last) continue;
          parts = {parts.x + __uint_as_float(low), parts.y + __uint_as_float(high)};
        }
        are_there = __all_sync(kAllLanes, are_there);
      }
      sums = {sums.x + parts.x, sums.y + parts.y};
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) write(address(first + i), 0, 0);
    }
    return sums;
  }

  TK_DEVICE void normalize(Sums& sums, float2 whole) const {
    const float share = __fdividef(1, params_.n),
                mean = params_.norm.centered ? whole.x * share : 0;
    const float variance = whole.y * share - mean * mean;
    // Not fmaxf, which would drop a NaN.
    const float own_scale = rsqrtf((variance < 0 ? 0 : variance) + params_.norm.eps);
#pragma unroll
    for (int row = 0; row < 4; ++row) {
      const float scale = __shfl_sync(kAllLanes, own_scale, row, 4);
      const float shift = __shfl_sync(kAllLanes, -mean * own_scale, row, 4);
      for_each_of_row(sums, row, [&](float& value) { value = fmaf(value, scale, shift); });
    }
  }

  const typename Block::Params& params_;
  Staging<Sums, Block::kBuffers> staging_;
  WarpColumns<Element, Sums> columns_;
};

}  // namespace tk::gemm
