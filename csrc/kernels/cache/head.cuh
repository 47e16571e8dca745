#pragma once

#include "kernels/cache/attend.h"
#include "kernels/common/mma.cuh"

namespace tk {

template <class T>
TK_DEVICE T* row_of(const DecodeAttention::Heads& tensor, int batch, int head, int row = 0) {
  return static_cast<T*>(tensor.data) + batch * tensor.batch_stride + head * tensor.head_stride +
         row * tensor.row_stride;
}

// One head on its way to be normalised and rotated. Lane l has the features l, l + 32, and so on.
template <class T, int kCount>
class Head {
 public:
  TK_DEVICE Head(const DecodeAttention& p, int batch, int token, const T* x,
                 const void* norm_weight, int rotated)
      : x_(x),
        weight_(static_cast<const T*>(norm_weight)),
        cos_(row_of<T>(p.cos, batch, 0, token)),
        sin_(row_of<T>(p.sin, batch, 0, token)),
        half_(rotated / 2) {}

  TK_DEVICE void prepare(const DecodeAttention& p, T (&prepared)[kCount]) const {
    const auto load = [](const T* row, int index, bool exists, float otherwise = 0) {
      return exists ? row[index] : T(otherwise);
    };
    T own[kCount][3], other[kCount][3];
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const int partner = feature(i) + (feature(i) < half_ ? half_ : -half_);
      const bool exists = feature(i) < p.head_size, turns = feature(i) < 2 * half_;
      own[i][0] = load(x_, feature(i), exists);
      other[i][0] = load(x_, partner, turns);
      own[i][1] = load(weight_, feature(i), exists && weight_);
      other[i][1] = load(weight_, partner, turns && weight_);
      own[i][2] = load(cos_, feature(i), turns, 1);
      other[i][2] = load(sin_, feature(i), turns);
    }
    const float offset = weight_ ? p.weight_offset : 1;
    const auto term = [&](const T(&x)[3]) {
      return float(x[0]) * (float(x[1]) + offset) * float(x[2]);
    };
    float scale = 1;
    if (weight_) {
      float squares = 0;
#pragma unroll
      for (const auto& x : own) squares += float(x[0]) * float(x[0]);
      scale = rsqrtf(__fdividef(warp_sum(squares), p.head_size) + p.eps);
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      prepared[i] = T((term(own[i]) + (feature(i) < half_ ? -1 : 1) * term(other[i])) * scale);
    }
  }

  static TK_DEVICE int feature(int i) { return i * kWarpThreads + threadIdx.x % kWarpThreads; }

 private:
  const T *x_, *weight_, *cos_, *sin_;
  int half_;
};

}  // namespace tk
