// The kernels that write a transposed copy. A block holds a tile of 128 x 128 in registers.
#include "kernels/activation/functions.cuh"
#include "kernels/common/launch.cuh"
#include "kernels/common/packed.cuh"
#include "kernels/fp8/blocks.cuh"
#include "kernels/fp8/producers.h"

namespace tk::fp8 {
namespace {

constexpr int kThreads = kLanesPerBlock * kLanesPerBlock;

template <class Problem>
struct Tiled : Problem {
  Divisor across, down;  // in tiles
};

// A thread has one piece of eight rows that follow each other.
struct Place {
  // Last rows first: the previous kernel left those in L2, and the next starts with the first.
  template <class Problem>
  TK_DEVICE explicit Place(const Tiled<Problem>& tiles) {
    const int index = gridDim.x - 1 - blockIdx.x, line = tiles.across.quotient(index);
    row_block = tiles.down.remainder(line);
    block = tiles.across.remainder(index);
    batch = tiles.down.quotient(line);
    let_next_kernel_start();
    wait_for_previous_kernel();
  }

  static TK_DEVICE int piece() { return threadIdx.x % kLanesPerBlock; }
  static TK_DEVICE int band() { return threadIdx.x / kLanesPerBlock; }
  TK_DEVICE int64_t row(int i) const { return int64_t{row_block} * kBlock + band() * kPiece + i; }
  TK_DEVICE int64_t column() const { return int64_t{block} * kBlock + piece() * kPiece; }

  int row_block, block, batch;
};

struct Shared {
  uint2 pieces[kBlock][kLanesPerBlock];
  unsigned peaks[kThreads / 32];
};

class Tile {
 public:
  // row_of(i) is negative for a row of zeros.
  template <class Function>
  TK_DEVICE void load(const Blocks& matrix, int block, Function&& row_of) {
    const int64_t own = row_of(Place::piece() % kPiece);
    exponent_ = own < 0 ? 1 : matrix.scales(own)[block];
#pragma unroll
    for (int i = 0; i < kPiece; ++i) {
      const int64_t row = row_of(i);
      pieces_[i] = {};
      if (row < 0) continue;
      pieces_[i] = reinterpret_cast<const uint2*>(matrix.values(row, block))[Place::piece()];
    }
  }

  TK_DEVICE void get(int i, float (&values)[kPiece]) const {
    const float scale = scale_of(exponent_of(i));
#pragma unroll
    for (int j = 0; j < kPiece; j += 2) {
      const uint32_t word = j < 4 ? pieces_[i].x : pieces_[i].y;
      const float2 pair = __half22float2(widen_pair(word >> j % 4 * 8));
      values[j] = pair.x * scale;
      values[j + 1] = pair.y * scale;
    }
  }

  TK_DEVICE void set(int i, const float (&values)[kPiece]) {
    unsigned exponent;
    pieces_[i] = round_piece(values, exponent);
    if (Place::piece() % kPiece == i) exponent_ = exponent;
  }

  // For the whole block.
  TK_DEVICE void store(const Copies& out, Place place, Shared& shared, bool is_square = false) {
    if (!is_square) store(out.plain, place);
    if (!is_square && !out.transposed) return;
    share_one_scale(shared);
    if (is_square) store(out.plain, place);
    if (!out.transposed) return;
    transpose(shared);
    const int block = place.block;
    place.block = place.row_block;
    place.row_block = block;
    store(out.transposed, place);
  }

 private:
  TK_DEVICE unsigned exponent_of(int i) const {
    return __shfl_sync(~0u, exponent_, i, kLanesPerBlock);
  }

  TK_DEVICE void store(const Blocks& matrix, const Place& place) const {
    if (!matrix) return;
#pragma unroll
    for (int i = 0; i < kPiece; ++i) {
      uint8_t* values = matrix.values(place.row(i), place.block, place.batch);
      reinterpret_cast<uint2*>(values)[Place::piece()] = pieces_[i];
    }
    if (Place::piece() < kPiece) {
      store_scale(matrix, place.row(Place::piece()), place.block, exponent_, place.batch);
    }
  }

  // Only values that become subnormal are rounded again.
  TK_DEVICE void share_one_scale(Shared& shared) {
    unsigned peak = shared.peaks[threadIdx.x / 32] = __reduce_max_sync(~0u, exponent_);
    __syncthreads();
#pragma unroll
    for (const unsigned each : shared.peaks) peak = max(peak, each);
#pragma unroll
    for (int i = 0; i < kPiece; ++i) {
      const __half2 ratio = __float2half2_rn(scale_of(127 - min(peak - exponent_of(i), 126u)));
      const auto lowered = [&](uint16_t pair) -> uint32_t {
        const __half2 product = __hmul2(widen_pair(pair), ratio);
        asm("cvt.rn.satfinite.e4m3x2.f16x2 %0, %1;"
            : "=h"(pair)
            : "r"(reinterpret_cast<const uint32_t&>(product)));
        return pair;
      };
      const auto [low, high] = pieces_[i];
      pieces_[i] = {lowered(low) | lowered(low >> 16) << 16, lowered(high) | lowered(high >> 16)
                                                                                 << 16};
    }
    exponent_ = peak;
  }

  // The same byte of four words.
  static TK_DEVICE uint32_t column(uint32_t a, uint32_t b, uint32_t c, uint32_t d, int byte) {
    const unsigned pairs = byte < 2 ? 0x5140 : 0x7362;
    return __byte_perm(__byte_perm(a, b, pairs), __byte_perm(c, d, pairs),
                       byte % 2 == 0 ? 0x5410 : 0x7632);
  }

  TK_DEVICE void transpose(Shared& shared) {
    const int slot = Place::band() ^ Place::piece();  // spreads a half-warp over the banks
#pragma unroll
    for (int j = 0; j < kPiece; ++j) {
      const auto at = [&](int i) { return j < 4 ? pieces_[i].x : pieces_[i].y; };
      shared.pieces[Place::piece() * kPiece + j][slot] = {
          column(at(0), at(1), at(2), at(3), j % 4), column(at(4), at(5), at(6), at(7), j % 4)};
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kPiece; ++i) pieces_[i] = shared.pieces[Place::band() * kPiece + i][slot];
  }

  uint2 pieces_[kPiece];
  unsigned exponent_ = 0;  // of row `piece() % 8`
};

template <class T>
TK_DEVICE void load_pieces(const Matrix& matrix, int64_t rows, int64_t columns, const Place& place,
                           Packed<T, kPiece> (&pieces)[kPiece]) {
#pragma unroll
  for (int i = 0; i < kPiece; ++i) {
    pieces[i] = {};
    if (place.row(i) >= rows || place.column() >= columns) continue;
    const T* first = matrix.at<T>({place.batch, 0}, place.row(i), 0) + place.column();
    pieces[i] = *reinterpret_cast<const Packed<T, kPiece>*>(first);
  }
}

template <class T>
__global__ void __launch_bounds__(kThreads, sizeof(T) == 2 ? 4 : 2)
    fp8_quantize(const __grid_constant__ Tiled<Quantization> params) {
  __shared__ Shared shared;
  const Place place(params);
  Packed<T, kPiece> pieces[kPiece];
  load_pieces(params.x, params.rows, params.columns, place, pieces);
  Tile tile;
#pragma unroll
  for (int i = 0; i < kPiece; ++i) {
    float values[kPiece];
    pieces[i].unpack(values);
    tile.set(i, values);
  }
  tile.store(params.out, place, shared, params.is_square);
}

__global__ void __launch_bounds__(kThreads, 4)
    fp8_transpose(const __grid_constant__ Tiled<Transposition> params) {
  __shared__ Shared shared;
  const Place place(params);
  Tile tile;
  tile.load(params.x, place.block, [&](int i) -> int64_t {
    if (place.row(i) >= params.rows) return -1;
    const int64_t row = params.sources ? params.sources[place.row(i)] : place.row(i);
    return row < params.source_rows ? row : -1;
  });
  tile.store({{}, params.out}, place, shared);
}

template <bool kIsGated>
__global__ void __launch_bounds__(kThreads, 2)
    fp8_hidden_gradient(const __grid_constant__ Tiled<HiddenGradient> params) {
  __shared__ Shared shared;
  const Place place(params);
  const int blocks = params.across.value();
  const auto row_of = [&](int i) { return place.row(i) < params.rows ? place.row(i) : -1; };
  Packed<__nv_bfloat16, kPiece> grads[kPiece];
  load_pieces(params.grad, params.rows, params.columns, place, grads);
  Tile gate, up, hidden;  // The first two become their gradients.
  gate.load(params.preactivation, place.block, row_of);
  if (kIsGated) up.load(params.preactivation, blocks + place.block, row_of);

  dispatch_activation_or_identity<__nv_bfloat16>(params.activation, [&](auto function) {
#pragma unroll
    for (int i = 0; i < kPiece; ++i) {
      float x[kPiece], y[kPiece], products[kPiece];
      gate.get(i, x);
      if (kIsGated) up.get(i, y);
#pragma unroll
      for (int j = 0; j < kPiece; ++j) {
        const float value = value_beside_backward(function, x[j]), factor = kIsGated ? y[j] : 1;
        x[j] = function.backward(grads[i][j] * factor, x[j]);
        y[j] = grads[i][j] * value;
        products[j] = value * factor;
      }
      gate.set(i, x);
      if (kIsGated) up.set(i, y);
      hidden.set(i, products);
    }
  });

  const auto& [plain, transposed] = params.out;
  gate.store(params.out, place, shared);
  if (kIsGated) {
    up.store({plain.moved(0, blocks), transposed.moved(blocks * kBlock, 0)}, place, shared);
  }
  hidden.store({{}, params.transposed_hidden}, place, shared);
}

template <auto kKernel, class Problem>
void launch_tiles(const Queue& queue, const Problem& problem, int64_t columns, int64_t batch = 1) {
  const int64_t across = ceil_div(columns, kBlock), down = ceil_div(problem.rows, kBlock);
  if (across * down * batch == 0) return;
  const Tiled<Problem> params{problem, Divisor(across), Divisor(down)};
  launch<kKernel>(queue, {across * down * batch, kThreads}, params);
}

}  // namespace

void run(const Queue& queue, const Quantization& problem) {
  with_type(problem.x.dtype, [&](auto tag) {
    launch_tiles<fp8_quantize<typename decltype(tag)::Type>>(queue, problem, problem.columns,
                                                             problem.batch);
  });
}

void run(const Queue& queue, const Transposition& problem) {
  launch_tiles<fp8_transpose>(queue, problem, int64_t{problem.x.blocks} * kBlock);
}

void run(const Queue& queue, const HiddenGradient& problem) {
  with_index<2>(problem.is_gated, [&](auto is_gated) {
    launch_tiles<fp8_hidden_gradient<is_gated == 1>>(queue, problem, problem.columns);
  });
}

}  // namespace tk::fp8
