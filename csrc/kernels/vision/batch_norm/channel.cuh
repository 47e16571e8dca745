// A channel's parameters, and the affine map that they make.
#pragma once

#include "kernels/common/packed.cuh"
#include "kernels/vision/batch_norm/problem.h"

namespace tk::batch_norm {

// A load whose conversion is put off, so that several can be in flight.
class Fetched {
 public:
  TK_DEVICE Fetched(const PerChannel& source, int channel) : source_(source) {
    if (source.data == nullptr) return;
    const int64_t index = channel * source.stride;
    bits_ = is_half(source.dtype) ? reinterpret_cast<const uint16_t*>(source.data)[index]
                                  : reinterpret_cast<const uint32_t*>(source.data)[index];
  }

  TK_DEVICE float value(float if_absent = 0) const {
    float result = if_absent;
    if (source_.data == nullptr) return result;
    with_type(source_.dtype,
              [&](auto tag) { result = Packed<typename decltype(tag)::Type>{{bits_}}[0]; });
    return result;
  }

 private:
  const PerChannel& source_;
  uint32_t bits_ = 0;
};

// Does nothing if the target is absent.
TK_DEVICE void store(const PerChannel& target, int channel, double value) {
  if (target.data == nullptr) return;
  with_type(target.dtype, [&](auto tag) {
    using T = typename decltype(tag)::Type;
    reinterpret_cast<T*>(target.data)[channel * target.stride] =
        static_cast<T>(static_cast<float>(value));
  });
}

// The mean is subtracted first: folded into the bias, it would cancel when x lies far from zero.
struct Affine {
  float mean, scale, bias;

  // `to_inverse_std` takes a value of norm.spread.
  template <class Function>
  static TK_DEVICE Affine read(const Norm& norm, int channel, Function&& to_inverse_std) {
    const Fetched mean(norm.mean, channel), spread(norm.spread, channel),
        weight(norm.weight, channel), bias(norm.bias, channel);
    return {mean.value(), to_inverse_std(spread.value()) * weight.value(1), bias.value()};
  }

  static TK_DEVICE Affine read(const Norm& norm, int channel) {
    return read(norm, channel, [](float inverse_std) { return inverse_std; });
  }
};

// The activation's input, rounded as if it had been stored. Both directions get it here, so they
// agree on the side of zero where it lies. A Channel is an Affine.
template <class T, int kWidth, class Channel>
TK_DEVICE Packed<T, kWidth> preactivation(const Packed<T, kWidth>& x,
                                          const Channel (&channels)[kWidth]) {
  float values[kWidth];
#pragma unroll
  for (int j = 0; j < kWidth; ++j) {
    values[j] = fmaf(x[j] - channels[j].mean, channels[j].scale, channels[j].bias);
  }
  return Packed<T, kWidth>::from(values);
}

}  // namespace tk::batch_norm
