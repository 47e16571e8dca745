// A thread's run of channels, and which pixel's it is.
#pragma once

#include <algorithm>
#include <utility>

#include "kernels/common/launch.cuh"
#include "kernels/common/packed.cuh"
#include "kernels/vision/images.h"

namespace tk::vision {

constexpr int kThreads = 256;

// Each value has a register of its own: packing them would wait for their loads.
template <class T, int kLength>
struct Scalars {
  uint32_t words[kLength];

  TK_DEVICE float operator[](int i) const { return Packed<T>{{words[i]}}[0]; }
};

// Reads a run of `count` channels. Past its end, the last one repeats.
template <class T, bool kIsVector, int kLength = kPerVector<T>>
class Channels {
 public:
  using Run = std::conditional_t<kIsVector, Packed<T, kLength>, Scalars<T, kLength>>;

  TK_DEVICE Channels(const Images& images, int count) {
#pragma unroll
    for (int i = 0; i < kLength; ++i) offsets_[i] = min(i, count - 1) * images.channel_stride;
  }

  TK_DEVICE Run load(const T* pixel) const {
    if constexpr (kIsVector) {
      return *reinterpret_cast<const Run*>(pixel);
    } else {
      using Bits = std::conditional_t<sizeof(T) == 4, uint32_t,
                                      std::conditional_t<sizeof(T) == 2, uint16_t, T>>;
      Run run;
#pragma unroll
      for (int i = 0; i < kLength; ++i)
        run.words[i] = reinterpret_cast<const Bits*>(pixel)[offsets_[i]];
      return run;
    }
  }

  // The values that repeat must be equal.
  TK_DEVICE void store(T* pixel, const Vector<T, kLength>& run) const {
#pragma unroll
    for (int i = 0; i < kLength; ++i) pixel[offsets_[i]] = run.values[i];
  }

 private:
  int offsets_[kLength];
};

// A weight of zero would make a NaN of an infinity. In C++ the compiler may make this a branch.
TK_DEVICE float fma_if(bool is_wanted, float x, float y, float sum) {
  asm("{ .reg .pred p; setp.ne.b32 p, %3, 0; @p fma.rn.f32 %0, %1, %2, %0; }"
      : "+f"(sum)
      : "f"(x), "f"(y), "r"(int{is_wanted}));
  return sum;
}

struct Place {
  int image, channel, row, column;
};

// Images that a kernel writes.
struct Target : Images {
  Target(const Images& images, int run_length)
      : Images(images), takes_vectors(has_vectors(run_length)) {}

  // Stores kRows runs, one below the other, of which `rows` exist.
  template <class T, int kLength, int kRows>
  TK_DEVICE void store(const Place& place, int count, const Vector<T, kLength> (&runs)[kRows],
                       int rows = kRows) const {
    T* top = plane<T>(place.image, place.channel) + offset(place.row, place.column);
    const auto for_each_row = [&](auto function) {
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        if (i == 0 || i < rows) function(top + i * row_stride, runs[i]);
      }
    };
    if (takes_vectors) {
      for_each_row([](T* pixel, auto run) { *reinterpret_cast<decltype(run)*>(pixel) = run; });
    } else {
      const Channels<T, false, kLength> channels(*this, count);
      for_each_row([&](T* pixel, auto run) { channels.store(pixel, run); });
    }
  }

  template <class T, int kLength, int kRows>
  TK_DEVICE void round_and_store(const Place& place, int count, const float (&sums)[kRows][kLength],
                                 int rows = kRows) const {
    Vector<T, kLength> runs[kRows];
#pragma unroll
    for (int i = 0; i < kRows; ++i) runs[i] = round_to<T>(sums[i]);
    store(place, count, runs, rows);
  }

  bool takes_vectors;
};

// Calls function(TypeTag, whether runs are vectors), with both as constants.
template <class Function>
void with_runs(DType dtype, bool are_vectors, Function&& function) {
  with_type(dtype, [&](auto tag) {
    with_index<2>(are_vectors, [&](auto flag) { function(tag, std::bool_constant<flag == 1>{}); });
  });
}

// Numbers the runs of `out`, so that neighbouring threads are neighbours in memory.
class Walk {
 public:
  // Its rows are taken in `bands`, by which a place's row then counts.
  Walk(const Images& in, const Images& out, int bands)
      : length_(run_length(in.dtype)),
        runs_(ceil_div(out.channels, length_)),
        columns_(out.width),
        bands_(bands),
        pixels_(out.count * bands_.value() * out.width) {
    // Between the two layouts, a warp writes whole sectors, and L1 gathers what it reads.
    const bool reads_inner = in.has_inner_channels();
    together_ = Divisor(out.has_inner_channels() ? (reads_inner ? 1 : 8)
                        : reads_inner            ? 32
                                                 : bands_.value() * out.width);
  }

  int64_t threads() const { return round_up(int64_t{pixels_}, together_.value()) * runs_.value(); }

  // Returns whether there is such a run. If not, `place` is still inside the images.
  TK_DEVICE bool find(int index, Place& place) const {
    const int outer = together_.quotient(index);
    const int wanted = runs_.quotient(outer) * together_.value() + together_.remainder(index);
    const int pixel = min(wanted, pixels_ - 1), line = columns_.quotient(pixel);
    place = {bands_.quotient(line), runs_.remainder(outer) * length_, bands_.remainder(line),
             columns_.remainder(pixel)};
    return wanted < pixels_;
  }

 private:
  int length_;
  Divisor runs_, columns_, bands_, together_;
  int pixels_;
};

// Where all channels are treated alike, whole runs may span images: those with three have none.
template <class... All>
void join_planes(All&... images) {
  const auto are_even = [](const Images& each) {
    if (each.channels == 1) return each.image_stride <= INT32_MAX / kVectorBytes;
    return each.count == 1 || (each.image_stride == int64_t{each.channels} * each.channel_stride &&
                               each.channel_stride <= INT32_MAX / kVectorBytes);
  };
  if (!(... && (are_even(images) && int64_t{images.count} * images.channels <= INT32_MAX))) return;
  for (Images* each : {&images...}) {
    if (each->channels == 1) each->channel_stride = each->image_stride;
    each->channels *= std::exchange(each->count, 1);
  }
}

}  // namespace tk::vision
