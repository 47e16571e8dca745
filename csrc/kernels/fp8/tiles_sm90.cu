// The kernels that work on tiles of 128 x 128, and so can write a transposed copy at once.
#include "kernels/activation/functions.cuh"
#include "kernels/common/launch.cuh"
#include "kernels/common/packed.cuh"
#include "kernels/fp8/producers.h"
#include "kernels/fp8/tile.cuh"

namespace tk::fp8 {
namespace {

// In each pass over a tile, a thread has one vector of FP8.
constexpr int kQuarters = Tile::kQuarters, kWarps = 8, kThreads = kWarps * 32;
constexpr int kCount = kVectorBytes, kLanes = Tile::kVectors, kPasses = kBlock * kLanes / kThreads;

template <class Problem>
struct Tiled : Problem {
  Divisor across, down;  // in tiles
};

struct Place {
  // Last rows first: the previous kernel left those in L2, and the next starts with the first.
  template <class Problem>
  TK_DEVICE explicit Place(const Tiled<Problem>& tiled) {
    const int index = gridDim.x - 1 - blockIdx.x, line = tiled.across.quotient(index);
    band = tiled.down.remainder(line);
    block = tiled.across.remainder(index);
    batch = tiled.down.quotient(line);
    let_next_kernel_start();
    wait_for_previous_kernel();
  }

  static TK_DEVICE int vector() { return threadIdx.x % kLanes; }
  static TK_DEVICE int row_in_tile(int pass) { return (pass * kThreads + threadIdx.x) / kLanes; }
  TK_DEVICE int64_t row(int pass) const { return int64_t{band} * kBlock + row_in_tile(pass); }

  TK_DEVICE Copies in(const Copies& whole) const {
    return {whole.plain.moved(int64_t{band} * kBlock, block, batch),
            whole.transposed.moved(int64_t{block} * kBlock, band, batch)};
  }

  int band, block, batch;
};

// A thread's values of one pass. Those outside the matrix are zeros.
template <class T>
struct Loaded {
  template <class Problem>
  TK_DEVICE void load(const Matrix& matrix, const Problem& problem, const Place& place, int pass) {
#pragma unroll
    for (int i = 0; i < kCount / kPiece; ++i) {
      const int64_t column = int64_t{place.block} * kBlock + Place::vector() * kCount + i * kPiece;
      pieces[i] = {};
      if (place.row(pass) >= problem.rows || column >= problem.columns) continue;
      const T* first = matrix.at<T>({place.batch, 0}, place.row(pass), 0) + column;
      pieces[i] = *reinterpret_cast<const Packed<T, kPiece>*>(first);
    }
  }

  TK_DEVICE float operator[](int i) const { return pieces[i / kPiece][i % kPiece]; }

  Packed<T, kPiece> pieces[kCount / kPiece];
};

// Likewise, from blocks of FP8.
struct Widened {
  TK_DEVICE void load(const Blocks& matrix, int64_t row, int block) {
    rounded = reinterpret_cast<const Rounded<kCount>*>(matrix.values(row, block))[Place::vector()];
    exponent = matrix.scales(row)[block];
  }

  TK_DEVICE float operator[](int i) const {
    const float2 pair = __half22float2(widen_pair(rounded.values[i / 4], i / 2 % 2));
    return (i % 2 == 0 ? pair.x : pair.y) * scale_of(exponent);
  }

  Rounded<kCount> rounded = {};
  unsigned exponent = 1;
};

// The values go to the plain copy at once.
TK_DEVICE void put(Tile& tile, const Blocks& plain, int pass, const float (&values)[kCount],
                   Scale scale) {
  const int row = Place::row_in_tile(pass);
  const Tile::Values rounded = scale.round(values);
  tile.set(row, Place::vector(), rounded, scale.exponent);
  if (plain) reinterpret_cast<Tile::Values*>(plain.values(row, 0))[Place::vector()] = rounded;
}

// The tile's largest magnitude. As integers, magnitudes have their order, and a NaN is the largest.
template <class T>
TK_DEVICE float peak_of(const Loaded<T> (&loaded)[kPasses]) {
  __shared__ unsigned by_warp[kWarps];
  unsigned bits = 0;
#pragma unroll
  for (const Loaded<T>& each : loaded) {
#pragma unroll
    for (const Packed<T, kPiece>& piece : each.pieces) {
#pragma unroll
      for (const uint32_t word : piece.words) {
        bits = sizeof(T) == 2 ? __vmaxu2(bits, word & 0x7fff7fff) : max(bits, word & 0x7fffffff);
      }
    }
  }
  if constexpr (sizeof(T) == 2)
    bits = __float_as_uint(unpack_pair<T>(max(bits >> 16, bits & 0xffff)).x);
  by_warp[threadIdx.x / 32] = __reduce_max_sync(~0u, bits);
  __syncthreads();
  return __uint_as_float(__reduce_max_sync(~0u, by_warp[threadIdx.x % kWarps]));
}

template <class T, bool kIsSquare>
__global__ void __launch_bounds__(kThreads, sizeof(T) == 2 ? 4 : 2)
    fp8_quantize(const __grid_constant__ Tiled<Quantization> params) {
  __shared__ Tile tile;
  const Place place(params);
  const Copies out = place.in(params.out);
  Loaded<T> loaded[kPasses];
#pragma unroll
  for (int pass = 0; pass < kPasses; ++pass) loaded[pass].load(params.x, params, place, pass);
  const float peak = kIsSquare ? peak_of(loaded) : 0;
#pragma unroll
  for (int pass = 0; pass < kPasses; ++pass) {
    float values[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] = loaded[pass][i];
    put(tile, out.plain, pass, values, kIsSquare ? Scale::of<1>(peak) : Scale::of_pieces(values));
  }
  __syncthreads();
  if (threadIdx.x / 32 < kQuarters) tile.finish<kIsSquare>(out, threadIdx.x / 32);
}

__global__ void __launch_bounds__(kQuarters * 32)
    fp8_transpose(const __grid_constant__ Tiled<Transposition> params) {
  __shared__ Tile tile;
  const Place place(params);
  tile.fetch(params.x.moved(0, place.block), threadIdx.x, kQuarters * 32, [&](int row) {
    row += place.band * kBlock;
    if (row >= params.rows) return -1;
    if (params.sources) row = params.sources[row];
    return row < params.source_rows ? row : -1;
  });
  __syncthreads();
  tile.finish(place.in({{}, params.out}), threadIdx.x / 32);
}

// The tiles of the gate's gradient, the hidden layer, and the gradient of `up`.
enum { kGate, kHidden, kUp };
template <bool kIsGated>
constexpr int kTiles = kIsGated ? 3 : 2;

template <bool kIsGated>
__global__ void __launch_bounds__(kThreads, 3)
    fp8_hidden_gradient(const __grid_constant__ Tiled<HiddenGradient> params) {
  extern __shared__ Tile tiles[];
  const Place place(params);
  const int blocks = params.across.value();
  const auto copies_of = [&](int tile) {
    Place moved = place;
    if (tile == kUp) moved.block += blocks;
    return moved.in(tile == kHidden ? Copies{{}, params.transposed_hidden} : params.out);
  };

  dispatch_activation_or_identity<__nv_bfloat16>(params.activation, [&](auto function) {
#pragma unroll 1
    for (int pass = 0; pass < kPasses; ++pass) {
      const auto put_tile = [&](int tile, const float (&values)[kCount]) {
        put(tiles[tile], copies_of(tile).plain, pass, values, Scale::of_pieces(values));
      };
      Loaded<__nv_bfloat16> grad;
      Widened gate, up;
      grad.load(params.grad, params, place, pass);
      if (place.row(pass) < params.rows) {
        gate.load(params.preactivation, place.row(pass), place.block);
        if (kIsGated) up.load(params.preactivation, place.row(pass), blocks + place.block);
      }
      float values[kCount], activated[kCount];
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        activated[i] = value_beside_backward(function, gate[i]);
        values[i] = function.backward(kIsGated ? grad[i] * up[i] : grad[i], gate[i]);
      }
      put_tile(kGate, values);
      if constexpr (kIsGated) {
#pragma unroll
        for (int i = 0; i < kCount; ++i) {
          values[i] = grad[i] * activated[i];
          activated[i] *= up[i];
        }
        put_tile(kUp, values);
      }
      put_tile(kHidden, activated);
    }
  });
  __syncthreads();
#pragma unroll 1
  for (int part = threadIdx.x / 32; part < kTiles<kIsGated> * kQuarters; part += kWarps) {
    tiles[part / kQuarters].finish(copies_of(part / kQuarters), part % kQuarters);
  }
}

// `block` is a grid of one.
template <auto kKernel, class Problem>
void launch_tiles(const Queue& queue, const Problem& problem, Grid block, int64_t columns,
                  int64_t batch = 1) {
  const int64_t across = ceil_div(columns, kBlock), down = ceil_div(problem.rows, kBlock);
  block.blocks = across * down * batch;
  if (block.blocks == 0) return;
  launch<kKernel>(queue, block, Tiled<Problem>{problem, Divisor(across), Divisor(down)});
}

}  // namespace

void run(const Queue& queue, const Quantization& problem) {
  with_type(problem.x.dtype, [&](auto tag) {
    with_index<2>(problem.is_square, [&](auto is_square) {
      launch_tiles<fp8_quantize<typename decltype(tag)::Type, is_square == 1>>(
          queue, problem, {1, kThreads}, problem.columns, problem.batch);
    });
  });
}

void run(const Queue& queue, const Transposition& problem) {
  launch_tiles<fp8_transpose>(queue, problem, {1, kQuarters * 32},
                              int64_t{problem.x.blocks} * kBlock);
}

void run(const Queue& queue, const HiddenGradient& problem) {
  with_index<2>(problem.is_gated, [&](auto is_gated) {
    const Grid block{1, kThreads, kTiles<is_gated == 1> * kTileBytes};
    launch_tiles<fp8_hidden_gradient<is_gated == 1>>(queue, problem, block, problem.columns);
  });
}

}  // namespace tk::fp8
