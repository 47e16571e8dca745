// The kernels around the products of a mixture of experts. A choice is one of a token's experts,
// and a row is its place when the choices are sorted by expert.
#pragma once

#include "kernels/activation/gate.h"
#include "kernels/common/device.h"
#include "kernels/gemm/problem.h"

namespace tk::moe {

// A stable counting sort. Choices of no expert come last. The results are dense.
struct Routing {
  static constexpr int kMaxBlocks = 128;

  Matrix experts;  // int32 or int64, by token and choice
  int tokens, per_token, expert_count;
  int* sources;  // each row's token
  int* places;   // each choice's row
  int* ends;     // of each expert's rows
  int* counts;   // scratch memory, for kMaxBlocks times one more than the experts
};

void launch_routing(const Queue& queue, const Routing& routing);

// The rows of a batch's choices, of which any that does not exist counts as zeros.
struct Choices {
  const int* places;  // dense
  Matrix weights;     // by token and choice; absent for ones
  int tokens, per_token, rows;
};

// Adds each token's weighted rows, in the order of its choices. Columns are adjacent.
struct WeightedSum {
  Choices choices;
  Matrix rows, out;
  int columns;
};

void launch_weighted_sum(const Queue& queue, const WeightedSum& sum);

// From the gradient of a row's weighted hidden layer. All but the weights are dense.
struct GateGradient {
  Choices choices;
  DType dtype;
  int hidden_columns;
  TkActivation activation;
  Gate gate;
  const void *grad, *preactivation;
  void *grad_preactivation, *weighted_hidden;  // the second may be null
  float* grad_weights;
};

void launch_gate_gradient(const Queue& queue, const GateGradient& gradient);

}  // namespace tk::moe
