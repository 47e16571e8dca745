#include "ops/gemm/layers.h"

#include "ops/core/elementwise.h"
#include "ops/core/matrices.h"
#include "ops/gemm/product.h"

namespace tk {
namespace {

GemmProblem problem_of(const Matrix& x, Layer layer, const Tensor& out) {
  const Shape& weight = layer.weight->shape;
  GemmProblem problem = product_of(x, *view_rows(*layer.weight), output_rows(out),
                                   row_count(out.shape), weight[0], weight[1]);
  problem.epilogue.bias = bias_row(layer.bias);
  return problem;
}

}  // namespace

void multiply_side_by_side(Sequence& sequence, const Tensor& x, const Layer* layers,
                           const Tensor* outputs, int count) {
  const Matrix rows = sequence.input_rows(x);
  GemmProblem parts[kMaxParts];
  int used = 0;
  for (int i = 0; i < count; ++i) {
    if (!outputs[i].shape.is_empty()) parts[used++] = problem_of(rows, layers[i], outputs[i]);
  }
  if (sequence.is_on_hopper_kernels()) {
    sequence.multiply({Fusion::kSharedInput, parts, used});
  } else {
    for (int i = 0; i < used; ++i) sequence.multiply(parts[i]);
  }
}

void multiply_gated(Sequence& sequence, const Tensor& x, Layer gate, Layer up,
                    TkActivation activation, const Tensor& hidden, const Tensor* preactivations) {
  if (!sequence.is_on_hopper_kernels()) {
    const Tensor factor = sequence.temporary(hidden.shape, x.dtype);
    Product{x, *gate.weight, true, gate.bias}.run(sequence, hidden, nullptr);
    Product{x, *up.weight, true, up.bias}.run(sequence, factor, nullptr);
    return sequence.launch([&](const Queue& queue) {
      run_elementwise(queue, Elementwise::kGate, activation, hidden, hidden, &factor);
    });
  }
  const Matrix rows = sequence.input_rows(x);
  GemmProblem parts[] = {problem_of(rows, gate, hidden), problem_of(rows, up, hidden)};
  for (GemmProblem& part : parts) {
    part.epilogue.activation = activation;
    part.epilogue.out_is_padded = true;
    if (preactivations == nullptr) continue;
    part.epilogue.preactivation =
        with_planes(output_rows(plane_of(*preactivations, 0)), *preactivations);
  }
  sequence.multiply({Fusion::kGate, parts, 2});
}

}  // namespace tk
