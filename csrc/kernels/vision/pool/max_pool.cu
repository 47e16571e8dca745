#include "kernels/vision/images.cuh"
#include "kernels/vision/pool/max_pool.h"

namespace tk::vision {
namespace {

struct Side : Sliding {
  Side(const Sliding& sliding) : Sliding(sliding), by_stride(stride), by_dilation(dilation) {}

  // The taps of an output's window that lie inside the image.
  TK_DEVICE int2 taps(int output, int inputs) const {
    const int start = output * stride - padding;
    return {by_dilation.quotient(max(-start, 0) + dilation - 1),
            min(by_dilation.quotient(inputs - start + dilation - 1), size)};
  }

  // The outputs whose windows reach over any of `count` inputs.
  TK_DEVICE int2 readers(int first, int count, int outputs) const {
    return {by_stride.quotient(max(first + padding - (size - 1) * dilation, 0) + stride - 1),
            min(by_stride.quotient(first + padding + count - 1) + 1, outputs)};
  }

  // Negative if the window has none there.
  TK_DEVICE int tap_on(int input, int output) const {
    const int distance = input + padding - output * stride;
    const int tap = dilation == 1 ? distance : by_dilation.quotient(max(distance, 0));
    return tap * dilation == distance && tap < size ? tap : -1;
  }

  Divisor by_stride, by_dilation;
};

struct Params {
  Images in;
  Target out, choices;
  Side down, across;
  Walk walk;
};

template <class T, bool kIsVector, bool kChooses>
__global__ void __launch_bounds__(kThreads) max_pool(const __grid_constant__ Params params) {
  constexpr int kLength = kPerVector<T>, kTaps = 3;
  const auto& [in, out, choices, down, across, walk] = params;
  Place place;
  const bool exists = walk.find(blockIdx.x * kThreads + threadIdx.x, place);
  const int count = in.channels - place.channel;
  const int2 rows = down.taps(place.row, in.height), columns = across.taps(place.column, in.width);
  const T* plane = in.plane<T>(place.image, place.channel);
  const Channels<T, kIsVector> channels(in, count);
  const int top = place.row * down.stride - down.padding;
  const int left = place.column * across.stride - across.padding;
  let_next_kernel_start();
  wait_for_previous_kernel();
  if (!exists) return;

  float peaks[1][kLength];
  int chosen[kLength];
#pragma unroll
  for (int i = 0; i < kLength; ++i) {
    peaks[0][i] = -INFINITY;
    chosen[i] = rows.x * across.size + columns.x;
  }
#pragma unroll 1
  for (int row = rows.x; row < rows.y; ++row) {
#pragma unroll 1
    for (int first = columns.x; first < columns.y; first += kTaps) {
      // Taps past the end repeat the last one.
      const auto tap = [&](int j) { return min(first + j, columns.y - 1); };
      typename Channels<T, kIsVector>::Run held[kTaps];
#pragma unroll
      for (int j = 0; j < kTaps; ++j) {
        held[j] = channels.load(
            plane + in.offset(top + row * down.dilation, left + tap(j) * across.dilation));
      }
#pragma unroll
      for (int k = 0; k < kTaps * kLength; ++k) {
        const int i = k % kLength, j = k / kLength;
        const float value = held[j][i];
        if (value > peaks[0][i] || value != value) {
          peaks[0][i] = value;
          chosen[i] = row * across.size + tap(j);
        }
      }
    }
  }
  out.round_and_store<T>(place, count, peaks);
  if constexpr (kChooses) {
    Vector<uint8_t, kLength> bytes[1];
#pragma unroll
    for (int i = 0; i < kLength; ++i) bytes[0].values[i] = chosen[i];
    choices.store(place, count, bytes);
  }
}

// Of one column, for each thread of the backward pass.
constexpr int kRows = 4;

template <class T, bool kIsVector>
__global__ void __launch_bounds__(kThreads, 2 + kIsVector)
    max_pool_backward(const __grid_constant__ Params params) {
  constexpr int kLength = kPerVector<T>;
  const auto& [in, out, choices, down, across, walk] = params;
  Place place;
  const bool exists = walk.find(blockIdx.x * kThreads + threadIdx.x, place);
  place.row *= kRows;
  const int count = in.channels - place.channel;
  const int2 rows = down.readers(place.row, kRows, in.height);
  const int2 columns = across.readers(place.column, 1, in.width);
  const T* grads = in.plane<T>(place.image, place.channel);
  const auto* bytes = choices.plane<uint8_t>(place.image, place.channel);
  const Channels<T, kIsVector> of_grads(in, count);
  const Channels<uint8_t, kIsVector, kLength> of_bytes(choices, count);
  let_next_kernel_start();
  wait_for_previous_kernel();
  if (!exists) return;

  float sums[kRows][kLength] = {};
#pragma unroll 1
  for (int x = columns.x; x < columns.y; ++x) {
    const int column_tap = across.tap_on(place.column, x);
    if (column_tap < 0) continue;
#pragma unroll 1
    for (int y = rows.x; y < rows.y; ++y) {
      const auto grad = of_grads.load(grads + in.offset(y, x));
      const auto chosen = of_bytes.load(bytes + choices.offset(y, x));
      float terms[kLength];
      int taps[kLength];
#pragma unroll
      for (int i = 0; i < kLength; ++i) {
        terms[i] = grad[i];
        taps[i] = kIsVector ? __byte_perm(chosen.words[i / 4], 0, 0x4440 + i % 4) : chosen.words[i];
      }
#pragma unroll
      for (int row = 0; row < kRows; ++row) {
        const int row_tap = down.tap_on(place.row + row, y);
        if (row_tap < 0) continue;
#pragma unroll
        for (int i = 0; i < kLength; ++i) {
          if (taps[i] == row_tap * across.size + column_tap) sums[row][i] += terms[i];
        }
      }
    }
  }
  out.round_and_store<T>(place, count, sums, out.height - place.row);
}

Params describe(MaxPool& problem, Images& in, Images& out, int rows) {
  problem.choices.data ? join_planes(in, out, problem.choices) : join_planes(in, out);
  const int length = run_length(in.dtype);
  return {in,           {out, length},  {problem.choices, length},
          problem.down, problem.across, {in, out, ceil_div(out.height, rows)}};
}

}  // namespace

void run_forward(const Queue& queue, MaxPool problem) {
  const Params params = describe(problem, problem.whole, problem.pooled, 1);
  const Grid grid{ceil_div(params.walk.threads(), kThreads), kThreads};
  const DType dtype = params.in.dtype;
  with_runs(dtype, params.in.has_vectors(run_length(dtype)), [&](auto tag, auto is_vector) {
    using T = typename decltype(tag)::Type;
    if (params.choices.data) return launch<max_pool<T, is_vector, true>>(queue, grid, params);
    launch<max_pool<T, is_vector, false>>(queue, grid, params);
  });
}

void run_backward(const Queue& queue, MaxPool problem) {
  const Params params = describe(problem, problem.pooled, problem.whole, kRows);
  const Grid grid{ceil_div(params.walk.threads(), kThreads), kThreads};
  const DType dtype = params.in.dtype;
  const bool has_vectors = params.in.has_vectors(run_length(dtype)) && params.choices.takes_vectors;
  with_runs(dtype, has_vectors, [&](auto tag, auto is_vector) {
    launch<max_pool_backward<typename decltype(tag)::Type, is_vector>>(queue, grid, params);
  });
}

}  // namespace tk::vision
