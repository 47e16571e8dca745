#pragma once

#include "kernels/gemm/problem.h"
#include "kernels/gemv/weight.h"

namespace tk {

constexpr int kMaxGemvLayers = 3;

enum class GemvNorm { kNone, kRms, kLayer };

// out = activation(norm(x) @ weight.T + bias) + residual, for layers that lie side by side along N.
// With a gate there are two, and the second multiplies the activation of the first.
//
// All other tensors have one half dtype and adjacent columns. Rows along K are 16-byte aligned.
struct Gemv {
  struct Layer : Weight {
    const void* bias;
    int64_t expert_biases;  // from one expert's to the next one's
    int first_column;       // of the output
  };

  DType dtype, weight_dtype;
  int m, n, k;
  const void *x, *residual, *norm_weight, *norm_bias;
  void* out;
  int64_t x_stride, residual_stride, out_stride;
  Layer layers[kMaxGemvLayers];
  Groups experts;  // of x's rows, if it has ends. The rows past the last have a product of zero.
  GemvNorm norm;
  float eps, weight_offset;
  TkActivation activation;
  bool is_gated;
  bool has_short_groups;      // of fewer than 128 values
  bool has_constant_weights;  // no kernel that may still be running writes them
};

size_t gemv_scratch_bytes(const Device& device, const Gemv& problem);

// Returns the kernel's name.
const char* launch_gemv(const Queue& queue, const Gemv& problem, void* scratch);

}  // namespace tk
