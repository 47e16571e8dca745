// The rows `multi_linear_2` to `multi_linear_4`, for layers that share an input, and
// `_multi_linear_backward`, which sums their gradients. A row has a fixed number of tensors, so
// that no binding and no file format needs lists.
#include <algorithm>
#include <array>

#include "kernels/common/error.h"
#include "ops/core/matrices.h"
#include "ops/gemm/layers.h"

namespace tk {
namespace {

// Each part may be rounded up to a whole tile.
constexpr int64_t kPartPadding = 256;

template <int kCount>
struct Forward {
  static constexpr auto kParameters = [] {
    constexpr const char* kWeights[] = {"weight0", "weight1", "weight2", "weight3"};
    constexpr const char* kBiases[] = {"bias0", "bias1", "bias2", "bias3"};
    std::array<Parameter, 1 + 2 * kCount> parameters{required("x", TK_TENSOR)};
    for (int i = 0; i < kCount; ++i) {
      parameters[1 + i] = required(kWeights[i], TK_TENSOR);
      parameters[1 + kCount + i] = optional(kBiases[i], TK_OPTIONAL_TENSOR);
    }
    return parameters;
  }();

  static const Tensor& weight(const Arguments& in, int i) { return in.tensor(1 + i); }
  static const Tensor* bias(const Arguments& in, int i) {
    return in.optional_tensor(1 + kCount + i);
  }

  static void infer(const Arguments& in, TkOutput* outputs) {
    const Tensor& x = in.tensor(0);
    for (int i = 0; i < kCount; ++i) {
      outputs[i] = contiguous_output(layer_shape(x, weight(in, i), bias(in, i)), x.dtype);
    }
  }

  static Support supports(const Arguments& in, const TkOutput*, const Device& device) {
    const Tensor& x = in.tensor(0);
    int64_t columns = 0;
    for (int i = 0; i < kCount; ++i) columns += weight(in, i).shape[0] + kPartPadding;
    return matrix_support(x.dtype, row_count(x.shape), std::max(columns, x.shape.from_end(0)),
                          device);
  }

  static const char* launch(const Call& call) {
    const Arguments& in = call.arguments;
    Layer layers[kCount];
    for (int i = 0; i < kCount; ++i) layers[i] = {&weight(in, i), bias(in, i)};
    return Sequence::run(call, [&](Sequence& sequence) {
      multiply_side_by_side(sequence, in.tensor(0), layers, call.outputs, kCount);
    });
  }

  static constexpr Op row(const char* name) {
    static_assert(kCount <= kMaxParts && kCount <= TK_MAX_OUTPUTS);
    return {signature(name, kParameters, kCount), kHopper | kCublasLt, infer, supports, launch};
  }
};

namespace backward {

constexpr Parameter kParameters[] = {
    required("grad0", TK_TENSOR),          required("weight0", TK_TENSOR),
    required("grad1", TK_TENSOR),          required("weight1", TK_TENSOR),
    optional("grad2", TK_OPTIONAL_TENSOR), optional("weight2", TK_OPTIONAL_TENSOR),
    optional("grad3", TK_OPTIONAL_TENSOR), optional("weight3", TK_OPTIONAL_TENSOR)};

template <class Function>
void for_each_pair(const Arguments& in, Function&& function) {
  for (int i = 0; i < 2 * kMaxParts; i += 2) {
    const Tensor *grad = in.optional_tensor(i), *weight = in.optional_tensor(i + 1);
    if (grad != nullptr && weight != nullptr) {
      function(*grad, *weight);
    } else if (grad != nullptr || weight != nullptr) {
      reject(kParameters[i].name, " and ", kParameters[i + 1].name, " need each other");
    }
  }
}

void infer(const Arguments& in, TkOutput* outputs) {
  const Shape shape = input_gradient_shape(in.tensor(0), in.tensor(1));
  for_each_pair(in, [&](const Tensor& grad, const Tensor& weight) {
    require_same_dtype(grad, in.tensor(0));
    if (const Shape own = input_gradient_shape(grad, weight); !(own == shape)) {
      reject(grad.name, " @ ", weight.name, " has shape ", own, ", but needs ", shape);
    }
  });
  outputs[0] = contiguous_output(shape, in.tensor(0).dtype);
}

Support supports(const Arguments& in, const TkOutput*, const Device& device) {
  int64_t depth = 0;
  for_each_pair(in, [&](auto&, const Tensor& weight) { depth += weight.shape[0] + kPartPadding; });
  return matrix_support(in.tensor(0).dtype, row_count(in.tensor(0).shape),
                        std::max(depth, in.tensor(1).shape[1]), device);
}

const char* launch(const Call& call) {
  const Tensor& out = call.outputs[0];
  return Sequence::run(call, [&](Sequence& sequence) {
    GemmProblem parts[kMaxParts];
    int count = 0;
    for_each_pair(call.arguments, [&](const Tensor& grad, const Tensor& weight) {
      parts[count++] =
          product_of(sequence.input_rows(grad), transposed(*view_rows(weight)), output_rows(out),
                     row_count(out.shape), weight.shape[1], weight.shape[0]);
    });
    sequence.multiply({Fusion::kSharedOutput, parts, count});
  });
}

}  // namespace backward

constexpr Op kRows[] = {
    Forward<2>::row("multi_linear_2"),
    Forward<3>::row("multi_linear_3"),
    Forward<4>::row("multi_linear_4"),
    {signature("_multi_linear_backward", backward::kParameters, 1), kHopper, backward::infer,
     backward::supports, backward::launch},
};

const Registration kRegistration(kRows);

}  // namespace
}  // namespace tk
