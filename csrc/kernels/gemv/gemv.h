#pragma once

#include "kernels/common/device.h"
#include "kernels/common/dtype.h"

namespace tk {

constexpr int kMaxGemvRows = 64;
constexpr int kMaxGemvLayers = 3;

enum class GemvNorm { kNone, kRms, kLayer };

// out = activation(norm(x) @ weight.T + bias) + residual, for layers that lie side by side along N.
// With a gate there are two, and the second multiplies the activation of the first.
//
// All tensors have one half dtype and adjacent columns. Rows along K are 16-byte aligned.
struct Gemv {
  struct Layer {
    const void *weight, *bias;
    uint32_t row_bytes;
    int first_column, columns;  // of the output; none for a layer that is absent
  };

  DType dtype;
  int m, n, k;
  const void *x, *residual, *norm_weight, *norm_bias;
  void* out;
  int64_t x_stride, residual_stride, out_stride;
  Layer layers[kMaxGemvLayers];
  GemvNorm norm;
  float eps, weight_offset;
  TkActivation activation;
  bool is_gated;
  bool has_constant_weights;  // no kernel that may still be running writes them
};

size_t gemv_scratch_bytes(const Device& device, const Gemv& problem);

// Returns the kernel's name.
const char* launch_gemv(const Queue& queue, const Gemv& problem, void* scratch);

}  // namespace tk
