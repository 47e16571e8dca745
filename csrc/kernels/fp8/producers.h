// The kernels that make blocks of FP8. They read rows of whole, aligned vectors.
#pragma once

#include "kernels/common/device.h"
#include "kernels/fp8/blocks.h"
#include "kernels/gemm/problem.h"

namespace tk::fp8 {

// This and HiddenGradient write whole tiles of the plain copy too.
struct Quantization {
  int64_t rows, columns, batch;
  Matrix x;
  Copies out;
  bool is_square;
};

// Row i is row sources[i] of x, and zero if there is no such row. Without them, it is row i.
struct Transposition {
  int64_t rows, source_rows;
  Blocks x;
  const int* sources;
  Blocks out;
};

// From the gradient of an MLP's hidden layer, in bfloat16, to that of its pre-activation. A gated
// one has the gate's blocks, and then as many of `up`.
struct HiddenGradient {
  int64_t rows, columns;
  Matrix grad;
  Blocks preactivation;
  TkActivation activation;
  bool is_gated;
  Copies out;
  Blocks transposed_hidden;
};

// sum = x + residual, and out = normalize(sum) * (weight + weight_offset) + bias.
struct Normalization {
  int64_t rows, columns;
  Matrix x, residual, weight, bias, sum;
  bool centered;
  float eps, weight_offset;
  TrailedRows out;
};

constexpr int kWidestNorm = 16384;

void run(const Queue& queue, const Quantization& problem);
void run(const Queue& queue, const Transposition& problem);
void run(const Queue& queue, const HiddenGradient& problem);
void run(const Queue& queue, const Normalization& problem);

}  // namespace tk::fp8
