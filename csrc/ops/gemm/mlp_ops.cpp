// The rows `mlp` and `gated_mlp`, and for each a `_forward` row, which also returns what the
// activation was applied to, and a `_backward` row, which carries a gradient back through it.
#include <algorithm>

#include "kernels/common/error.h"
#include "ops/core/matrices.h"
#include "ops/gemm/layers.h"
#include "ops/gemm/product.h"

namespace tk {
namespace {

Shape two_planes(const Shape& shape, const char* name) {
  if (shape.rank == TK_MAX_RANK) {
    reject(name, " has ", shape.rank, " dimensions, but can have at most ", TK_MAX_RANK - 1);
  }
  Shape planes{1, {2}};
  for (int dim = 0; dim < shape.rank; ++dim) planes.append(shape[dim]);
  return planes;
}

// Either MLP's arguments.
struct Mlp {
  const Tensor& x;
  const Tensor& first;  // the gate's weight, if there is an `up`
  const Tensor* first_bias;
  const Tensor *up, *up_bias;
  const Tensor& second;
  const Tensor* second_bias;
  const Tensor* residual;
  TkActivation activation;

  Shape hidden_shape() const { return with_columns(x.shape, first.shape[0]); }

  TkOutput output() const {
    Tensor hidden = x;
    hidden.name = "the hidden layer";
    hidden.shape = layer_shape(x, first, first_bias);
    if (up != nullptr && !(layer_shape(x, *up, up_bias) == hidden.shape)) {
      reject(up->name, " has shape ", up->shape, ", but needs ", first.shape, ", the shape of ",
             first.name);
    }
    require_same_dtype(second, x);
    const Shape shape = layer_shape(hidden, second, second_bias);
    if (residual == nullptr) return contiguous_output(shape, x.dtype);
    require_broadcast(*residual, shape);
    return contiguous_output(shape, promote(x.dtype, residual->dtype));
  }

  Support support(const Device& device) const {
    if (residual && !fits_epilogue(x.dtype, residual->dtype)) return kEpilogueTypeRefusal;
    const int64_t width = std::max({first.shape[1], 2 * first.shape[0], second.shape[0]});
    return matrix_support(x.dtype, row_count(x.shape), width, device);
  }

  void run(Sequence& sequence, const Tensor& out, const Tensor* preactivation) const {
    const Tensor hidden = sequence.temporary(hidden_shape(), x.dtype);
    if (!hidden.shape.is_empty()) {
      if (up == nullptr) {
        Product{x, first, true, first_bias, nullptr, 1, 1, activation}.run(sequence, hidden,
                                                                           preactivation);
      } else {
        multiply_gated(sequence, x, {&first, first_bias}, {up, up_bias}, activation, hidden,
                       preactivation);
      }
    }
    if (!out.shape.is_empty()) {
      Product{hidden, second, true, second_bias, residual}.run(sequence, out, nullptr);
    }
  }
};

constexpr Parameter kPlainParameters[] = {required("x", TK_TENSOR),
                                          required("w1", TK_TENSOR),
                                          required("b1", TK_OPTIONAL_TENSOR),
                                          required("w2", TK_TENSOR),
                                          required("b2", TK_OPTIONAL_TENSOR),
                                          optional("residual", TK_OPTIONAL_TENSOR),
                                          optional_integer("activation", TK_ACTIVATION_GELU)};

constexpr Parameter kGatedParameters[] = {required("x", TK_TENSOR),
                                          required("w_gate", TK_TENSOR),
                                          required("w_up", TK_TENSOR),
                                          required("w_down", TK_TENSOR),
                                          optional("residual", TK_OPTIONAL_TENSOR),
                                          optional_integer("activation", TK_ACTIVATION_SILU),
                                          optional("b_gate", TK_OPTIONAL_TENSOR).appended(),
                                          optional("b_up", TK_OPTIONAL_TENSOR).appended(),
                                          optional("b_down", TK_OPTIONAL_TENSOR).appended()};

template <bool kGated>
Mlp describe(const Arguments& in) {
  if (kGated) {
    return {in.tensor(0),          in.tensor(1),          in.optional_tensor(6),
            &in.tensor(2),         in.optional_tensor(7), in.tensor(3),
            in.optional_tensor(8), in.optional_tensor(4), in.activation(5)};
  }
  return {in.tensor(0), in.tensor(1),          in.optional_tensor(2), nullptr,         nullptr,
          in.tensor(3), in.optional_tensor(4), in.optional_tensor(5), in.activation(6)};
}

template <bool kGated, bool kSaves>
struct Forward {
  static void infer(const Arguments& arguments, TkOutput* outputs) {
    const Mlp mlp = describe<kGated>(arguments);
    outputs[0] = mlp.output();
    // In the public row too, so that a call does not fail only when it needs gradients.
    const Shape saved = kGated ? two_planes(mlp.hidden_shape(), "x") : mlp.hidden_shape();
    const TkOutput preactivation = contiguous_output(saved, mlp.x.dtype);
    if (kSaves) outputs[1] = preactivation;
  }

  static Support supports(const Arguments& arguments, const TkOutput*, const Device& device) {
    return describe<kGated>(arguments).support(device);
  }

  static const char* launch(const Call& call) {
    const Mlp mlp = describe<kGated>(call.arguments);
    return Sequence::run(call, [&](Sequence& sequence) {
      mlp.run(sequence, call.outputs[0], kSaves ? &call.outputs[1] : nullptr);
    });
  }

  template <int kCount>
  static constexpr Op row(const char* name, const Parameter (&parameters)[kCount]) {
    return {signature(name, parameters, 1 + kSaves), kSaves ? kHopper : kHopper | kCublasLt, infer,
            supports, launch};
  }
};

template <bool kGated>
struct Backward {
  enum { kGrad, kSaved, kWeight, kActivation, kNeedsHidden };
  static constexpr Parameter kParameters[] = {
      required("grad", TK_TENSOR), required(kGated ? "preactivations" : "preactivation", TK_TENSOR),
      required(kGated ? "w_down" : "w2", TK_TENSOR), required("activation", TK_INT),
      required("needs_hidden", TK_BOOL)};

  static void infer(const Arguments& arguments, TkOutput* outputs) {
    const Tensor &grad = arguments.tensor(kGrad), &saved = arguments.tensor(kSaved);
    arguments.activation(kActivation);
    const Shape hidden = input_gradient_shape(grad, arguments.tensor(kWeight));
    const Shape wanted = kGated ? two_planes(hidden, "grad") : hidden;
    require_same_dtype(saved, grad);
    if (!(saved.shape == wanted)) {
      reject(saved.name, " has shape ", saved.shape, ", but needs ", wanted);
    }
    outputs[0] = contiguous_output(wanted, grad.dtype);
    outputs[1] = arguments.integer(kNeedsHidden) ? contiguous_output(hidden, grad.dtype)
                                                 : absent_output(grad.dtype);
  }

  static Tensor first_plane(const Tensor& tensor) { return kGated ? plane_of(tensor, 0) : tensor; }

  static Matrix planes(const Matrix& rows, const Tensor& tensor) {
    return kGated ? with_planes(rows, tensor) : rows;
  }

  static Matrix aligned_planes(Sequence& sequence, const Tensor& saved) {
    const std::optional<Matrix> rows = view_rows(first_plane(saved));
    const bool repeats = std::count(saved.strides, saved.strides + saved.rank(), 0) > 0;
    if (rows && !repeats && has_aligned_rows(planes(*rows, saved))) return planes(*rows, saved);
    const Tensor copy = sequence.copy_of(saved);
    return planes(*view_rows(first_plane(copy)), copy);
  }

  static Support supports(const Arguments& arguments, const TkOutput*, const Device& device) {
    const Tensor& weight = arguments.tensor(kWeight);
    return matrix_support(weight.dtype, row_count(arguments.tensor(kGrad).shape),
                          std::max(weight.shape[0], weight.shape[1]), device);
  }

  static const char* launch(const Call& call) {
    const Arguments& arguments = call.arguments;
    const Tensor &grad = arguments.tensor(kGrad), &weight = arguments.tensor(kWeight);
    const Tensor &saved = arguments.tensor(kSaved), &out = call.outputs[0];
    return Sequence::run(call, [&](Sequence& sequence) {
      GemmProblem problem = product_of(sequence.input_rows(grad), transposed(*view_rows(weight)),
                                       planes(output_rows(first_plane(out)), out),
                                       row_count(grad.shape), weight.shape[1], weight.shape[0]);
      problem.epilogue.activation = arguments.activation(kActivation);
      problem.epilogue.preactivation = aligned_planes(sequence, saved);
      sequence.multiply(
          {kGated ? Fusion::kGateGradient : Fusion::kActivationGradient, &problem, 1,
           arguments.integer(kNeedsHidden) ? output_rows(call.outputs[1]) : Matrix{}});
    });
  }

  static constexpr Op row(const char* name) {
    return {signature(name, kParameters, 2), kHopper, infer, supports, launch};
  }
};

constexpr Op kRows[] = {
    Forward<false, false>::row("mlp", kPlainParameters),
    Forward<false, true>::row("_mlp_forward", kPlainParameters),
    Backward<false>::row("_mlp_backward"),
    Forward<true, false>::row("gated_mlp", kGatedParameters),
    Forward<true, true>::row("_gated_mlp_forward", kGatedParameters),
    Backward<true>::row("_gated_mlp_backward"),
};

const Registration kRegistration(kRows);

}  // namespace
}  // namespace tk
