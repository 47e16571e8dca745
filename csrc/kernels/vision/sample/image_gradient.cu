// All channels share the points, so sorting the taps once costs less than an atomic for each value.
//
// The sort is stable and looks only at the pixel's number within its image. The taps that read one
// pixel of one image thus end up together, in the order of their points.
#include <cub/device/device_radix_sort.cuh>

#include "kernels/common/scalar.h"
#include "kernels/common/scratch.h"
#include "kernels/vision/sample/points.cuh"

namespace tk::vision {
namespace {

// Bounds the scratch memory, unless one image has more.
constexpr int kTapsPerPass = 1 << 23;
// Thousands of points may read one pixel, as under border padding. Each whole chunk of its taps is
// added up beforehand, by threads of its own.
constexpr int kChunk = 64;

struct alignas(8) Tap {
  int offset;  // of the sample, in its plane
  float weight;
};

// A key is a plane's number above `bits` bits of the pixel's. Outside the image, that is `pixels`.
struct Sorted {
  unsigned* keys;
  Tap* taps;
  int2* lists;      // of each pixel's taps
  float* partials;  // of each chunk and channel
  int count, pixels, bits, pitch;

  TK_DEVICE bool is_inside(unsigned key) const { return (key & ((1u << bits) - 1)) != pixels; }
  TK_DEVICE int pixel(unsigned key) const {
    return (key >> bits) * pixels + (key & ((1u << bits) - 1));
  }
};

struct Params {
  Sampler sampler;
  Pixels pixels;
  Target out;
  Sorted sorted;
};

template <int kCount>
__global__ void __launch_bounds__(kThreads) list_taps(const __grid_constant__ Params params) {
  const auto& [x, samples, points] = static_cast<const Sampling&>(params.sampler);
  const Sorted& sorted = params.sorted;
  const int index = blockIdx.x * kThreads + threadIdx.x;
  const Place place = params.pixels.place(index);
  let_next_kernel_start();
  wait_for_previous_kernel();
  if (!params.pixels.has(index)) return;

  const Point point = params.sampler.point(place);
  const Taps<kCount> down(point.y, x.height, points), across(point.x, x.width, points);
  const unsigned plane = (place.image * points.parts + place.channel) << sorted.bits;
  Vector<unsigned, kCount * kCount> keys;
  Vector<Tap, kCount * kCount> taps;
#pragma unroll
  for (int i = 0; i < kCount * kCount; ++i) {
    const int row = down.indices[i / kCount], column = across.indices[i % kCount];
    keys.values[i] = plane | ((row | column) < 0 ? sorted.pixels : row * x.width + column);
    taps.values[i] = {samples.offset(place.row, place.column),
                      point.factor * down.weights[i / kCount] * across.weights[i % kCount]};
  }
  reinterpret_cast<decltype(keys)*>(sorted.keys)[index] = keys;
  reinterpret_cast<decltype(taps)*>(sorted.taps)[index] = taps;
}

__global__ void __launch_bounds__(kThreads) find_lists(const __grid_constant__ Sorted sorted) {
  const int index = blockIdx.x * kThreads + threadIdx.x;
  let_next_kernel_start();
  wait_for_previous_kernel();
  if (index >= sorted.count) return;
  const unsigned key = sorted.keys[index];
  if (!sorted.is_inside(key)) return;
  int2& list = sorted.lists[sorted.pixel(key)];
  if (index == 0 || sorted.keys[index - 1] != key) list.x = index;
  if (index + 1 == sorted.count || sorted.keys[index + 1] != key) list.y = index + 1;
}

// A thread has a pixel, or else a chunk.
template <class T, bool kIsVector, bool kTakesChunks>
__global__ void __launch_bounds__(kThreads) gather_taps(const __grid_constant__ Params params) {
  constexpr int kLength = kPerVector<T>, kAtOnce = 4;
  using Partial = Vector<float, kLength>;
  const Pixels& pixels = params.pixels;
  const Sorted& sorted = params.sorted;
  const Images& grad = params.sampler.samples;
  const int own = pixels.own();
  let_next_kernel_start();
  wait_for_previous_kernel();

  int2 list = {own * kChunk, (own + 1) * kChunk};
  if (kTakesChunks) {
    if (own >= sorted.count / kChunk) return;
    const unsigned key = sorted.keys[list.x];
    if (key != sorted.keys[list.y - 1] || !sorted.is_inside(key)) return;
  } else {
    if (!pixels.has(own)) return;
    list = sorted.lists[own];
  }
  const Place place = pixels.place(kTakesChunks ? sorted.pixel(sorted.keys[list.x]) : own);
  pixels.for_each_run<T>(place, [&](const Place& run, int count) {
    const T* plane = grad.plane<T>(run.image, run.channel);
    const Channels<T, kIsVector> channels(grad, count);
    const auto partial = [&](int chunk) {
      float* row = sorted.partials + int64_t{chunk} * sorted.pitch;
      return reinterpret_cast<Partial*>(row + (pixels.channels() - count));
    };
    float sums[1][kLength] = {};
#pragma unroll 1
    for (int at = list.x, step; at < list.y; at += step) {
      step = min(kChunk - at % kChunk, list.y - at);
      if (!kTakesChunks && step == kChunk) {
        const Partial sum = *partial(at / kChunk);
#pragma unroll
        for (int k = 0; k < kLength; ++k) sums[0][k] += sum.values[k];
        continue;
      }
      step = min(step, kAtOnce);
      float terms[kLength] = {};  // Added up apart, they are rounded less.
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const Tap tap = sorted.taps[at + min(i, step - 1)];
        const auto values = channels.load(plane + tap.offset);
#pragma unroll
        for (int k = 0; k < kLength; ++k)
          terms[k] = fma_if(i < step, tap.weight, values[k], terms[k]);
      }
#pragma unroll
      for (int k = 0; k < kLength; ++k) sums[0][k] += terms[k];
    }
    if constexpr (kTakesChunks) {
      *partial(own) = round_to<float>(sums[0]);
    } else {
      params.out.round_and_store<T>(run, count, sums);
    }
  });
}

// As many images at a time as the scratch memory is meant for.
class Passes {
 public:
  Passes(const Sampling& problem, void* scratch) : layout(scratch), problem_(problem) {
    const auto& [x, samples, points] = problem;
    const int side = taps_per_side(points.mode);
    taps_per_image_ = points.parts * samples.height * samples.width * side * side;
    sorted_.pixels = x.height * x.width;
    sorted_.bits = 32 - __builtin_clz(sorted_.pixels);
    sorted_.pitch = round_up(x.channels / points.parts, run_length(x.dtype));
    const int64_t most = std::max<int64_t>(taps_per_image_, int64_t{points.parts} * sorted_.pixels);
    images_ = std::clamp<int64_t>(kTapsPerPass / most, 1, x.count);
    const size_t count = size_t{1} * images_ * taps_per_image_;
    keys_ = {layout.take<unsigned>(count), layout.take<unsigned>(count)};
    taps_ = {layout.take<uint64_t>(count), layout.take<uint64_t>(count)};
    sorted_.lists = layout.take<int2>(size_t{1} * images_ * points.parts * sorted_.pixels);
    sorted_.partials = layout.take<float>(count / kChunk * sorted_.pitch);
    sort(count, nullptr);
    sort_memory_ = layout.take<char>(sort_bytes_);
  }

  void run(const Queue& queue) {
    for (int first = 0; first < problem_.x.count; first += images_) {
      Sampling part = problem_;
      for (Images* each : {&part.x, &part.samples, &part.points.positions, &part.points.masks}) {
        if (each->data) each->data += first * each->image_stride * size_of(each->dtype);
        each->count = std::min(images_, problem_.x.count - first);
      }
      run(queue, part);
    }
  }

  ScratchLayout layout;

 private:
  // Without its memory, it only measures that.
  void sort(int count, void* stream) {
    check(cub::DeviceRadixSort::SortPairs(sort_memory_, sort_bytes_, keys_, taps_, count, 0,
                                          sorted_.bits, static_cast<cudaStream_t>(stream)),
          "sorting the taps");
    sorted_.keys = keys_.Current();
    sorted_.taps = reinterpret_cast<Tap*>(taps_.Current());
  }

  void run(const Queue& queue, const Sampling& part) {
    const Images &x = part.x, &grad = part.samples;
    const int parts = part.points.parts, length = run_length(x.dtype);
    sorted_.count = x.count * taps_per_image_;
    clear_bytes(queue, sorted_.lists, sizeof(int2) * x.count * parts * sorted_.pixels);
    Params params{part, {grad, grad, parts, queue.device}, {one_part(x, parts), length}, sorted_};
    with_taps(part.points.mode, [&](auto side) {
      const Grid grid{ceil_div(sorted_.count / (side * side), kThreads), kThreads};
      launch<list_taps<side>>(queue, grid, params);
    });
    sort(sorted_.count, queue.stream);
    launch<find_lists>(queue, {ceil_div(sorted_.count, kThreads), kThreads}, sorted_);

    params.sorted = sorted_;
    params.pixels = {x, grad, parts, queue.device};
    with_runs(x.dtype, one_part(grad, parts).has_vectors(length), [&](auto tag, auto is_vector) {
      using T = typename decltype(tag)::Type;
      if (const int threads = sorted_.count / kChunk * params.pixels.lanes(); threads > 0) {
        const Grid grid{ceil_div(threads, kThreads), kThreads};
        launch<gather_taps<T, is_vector, true>>(queue, grid, params);
      }
      launch<gather_taps<T, is_vector, false>>(queue, params.pixels.grid(), params);
    });
  }

  const Sampling& problem_;
  int taps_per_image_, images_;
  Sorted sorted_{};
  cub::DoubleBuffer<unsigned> keys_;
  cub::DoubleBuffer<uint64_t> taps_;
  void* sort_memory_ = nullptr;
  size_t sort_bytes_ = 0;
};

}  // namespace

size_t image_gradient_bytes(const Sampling& problem) {
  return Passes(problem, nullptr).layout.bytes();
}

void differentiate_images(const Queue& queue, const Sampling& problem, void* scratch) {
  Passes(problem, scratch).run(queue);
}

}  // namespace tk::vision
