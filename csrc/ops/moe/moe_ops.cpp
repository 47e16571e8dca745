// The row `moe`; `_moe_forward`, which also returns the gate's input and the routing; and the steps
// of the backward pass that are no products, `_moe_gate_backward` and `_moe_sum`.
#include <algorithm>

#include "kernels/common/error.h"
#include "kernels/moe/moe.h"
#include "ops/core/dense.h"
#include "ops/core/matrices.h"
#include "ops/moe/grouped_product.h"

namespace tk {
namespace {

constexpr int64_t kMaxChoices = 1 << 30;

constexpr Parameter kGateParameters[] = {
    optional_integer("activation", TK_ACTIVATION_SILU),
    optional_integer("pairing", static_cast<int>(Pairing::kHalves)),
    optional("limit", TK_OPTIONAL_FLOAT), optional("up_offset", TK_FLOAT)};

// `first` is the position of the activation.
Gate gate_of(const Arguments& in, int first) {
  in.activation(first);
  const int64_t pairing = in.integer(first + 1);
  const double limit = in.optional_real(first + 2).value_or(INFINITY), offset = in.real(first + 3);
  if (pairing < 0 || pairing > 2) {
    reject("pairing is ", pairing, ", but needs 0 (no gate), 1 (halves) or 2 (interleaved)");
  }
  if (!(limit > 0)) reject("limit is ", limit, ", but needs to be positive");
  if (pairing == 0 && (limit != INFINITY || offset != 0)) {
    reject("limit or up_offset is given, but needs a gate");
  }
  return {static_cast<Pairing>(pairing), static_cast<float>(limit), static_cast<float>(offset)};
}

int64_t layer_columns(const Gate& gate, int64_t hidden) {
  return gate.pairing == Pairing::kNone ? hidden : 2 * hidden;
}

void require_shape(const Tensor* tensor, const Shape& wanted, const Tensor& model) {
  if (tensor != nullptr && !(tensor->shape == wanted)) {
    reject(tensor->name, " has shape ", tensor->shape, ", but needs ", wanted, " to match ",
           model.name, " of shape ", model.shape);
  }
}

void require_places(const Tensor& places) {
  require_rank(places, 2, "(tokens, choices)");
  if (places.dtype != DType::kInt32) reject("places has dtype ", places.dtype, ", but needs int32");
}

DenseLayout dense_like(const Tensor& tensor) {
  return DenseLayout(contiguous_output(tensor.shape, tensor.dtype));
}

// For results that only our own backward pass reads, and what it hands back.
template <class T>
T* dense_data(const Tensor& tensor) {
  if (!dense_like(tensor).is_that_of(tensor)) reject(tensor.name, " needs to be contiguous");
  return tensor.shape.is_empty() ? nullptr : reinterpret_cast<T*>(tensor.data);
}

moe::Choices choices_of(const Tensor& places, const Tensor* weights, int64_t rows) {
  return {dense_data<int>(places), weights ? *view_rows(*weights) : Matrix{},
          static_cast<int>(places.shape[0]), static_cast<int>(places.shape[1]),
          static_cast<int>(rows)};
}

Support row_support(const Tensor& rows, const Tensor& places, const Tensor* weights,
                    const Device& device) {
  if (weights != nullptr && weights->dtype == DType::kFloat64) {
    return {kNoBackend, "the kernels take no float64 weights"};
  }
  if (std::max({row_count(places.shape) * places.shape[1], rows.shape[0], 2 * rows.shape[1]}) >
      kMaxChoices) {
    return {kNoBackend, "the choices or the columns are past 2^30"};
  }
  if (places.shape[1] == 0 || rows.shape[1] == 0)
    return {kNoBackend, "there are no choices or no columns"};
  return best_of(kPortable | kOnlyHalves, rows.dtype, device);
}

void add_up(Sequence& sequence, const moe::Choices& choices, const Tensor& rows,
            const Tensor& out) {
  const moe::WeightedSum sum{choices, *view_rows(rows), output_rows(out),
                             static_cast<int>(out.shape[1])};
  if constexpr (kWithCuda) {
    sequence.launch([&](const Queue& queue) { moe::launch_weighted_sum(queue, sum); });
  }
}

namespace forward {

enum { kX, kExperts, kWeights, kInWeight, kOutWeight, kInBias, kOutBias, kActivation };
// The routing has two planes: each row's token, and each choice's row.
enum { kOut, kPreactivation, kRouting, kEnds };

constexpr Parameter kTensors[] = {required("x", TK_TENSOR),
                                  required("experts", TK_TENSOR).holding(Holds::kIndices),
                                  required("weights", TK_TENSOR),
                                  required("w_in", TK_TENSOR),
                                  required("w_out", TK_TENSOR),
                                  optional("b_in", TK_OPTIONAL_TENSOR),
                                  optional("b_out", TK_OPTIONAL_TENSOR)};
constexpr auto kParameters = concatenated(kTensors, kGateParameters);

template <bool kSaves>
void infer(const Arguments& in, TkOutput* outputs) {
  const Tensor &x = in.tensor(kX), &experts = in.tensor(kExperts), &w_out = in.tensor(kOutWeight);
  require_rank(x, 2, "(tokens, features)");
  require_rank(experts, 2, "(tokens, choices)");
  require_rank(w_out, 3, "(experts, out_features, hidden)");
  const int64_t count = w_out.shape[0], rows = x.shape[0] * experts.shape[1];
  const int64_t columns = layer_columns(gate_of(in, kActivation), w_out.shape[2]);
  require_shape(&experts, {2, {x.shape[0], experts.shape[1]}}, x);
  require_shape(&in.tensor(kWeights), experts.shape, experts);
  if (const Shape wanted{3, {count, columns, x.shape[1]}};
      !(in.tensor(kInWeight).shape == wanted)) {
    reject("w_in has shape ", in.tensor(kInWeight).shape, ", but needs ", wanted,
           " to match x of shape ", x.shape, " and w_out of shape ", w_out.shape);
  }
  require_shape(in.optional_tensor(kInBias), {2, {count, columns}}, in.tensor(kInWeight));
  require_shape(in.optional_tensor(kOutBias), {2, {count, w_out.shape[1]}}, w_out);
  for (const int index : {kInWeight, kOutWeight, kInBias, kOutBias}) {
    if (const Tensor* parameter = in.optional_tensor(index)) require_same_dtype(*parameter, x);
  }
  outputs[kOut] = contiguous_output({2, {x.shape[0], w_out.shape[1]}}, x.dtype);
  if (!kSaves) return;
  outputs[kPreactivation] = contiguous_output({2, {rows, columns}}, x.dtype);
  outputs[kRouting] = contiguous_output({3, {2, x.shape[0], experts.shape[1]}}, DType::kInt32);
  outputs[kEnds] = contiguous_output({1, {count}}, DType::kInt32);
}

Support supports(const Arguments& in, const TkOutput*, const Device& device) {
  const Tensor &x = in.tensor(kX), &experts = in.tensor(kExperts), &w_out = in.tensor(kOutWeight);
  if (const Support rows = row_support(x, experts, &in.tensor(kWeights), device); rows.reason)
    return rows;
  if (w_out.shape.is_empty()) return {kNoBackend, "w_out is empty"};
  Tensor rows = x;
  rows.shape = {2, {x.shape[0] * experts.shape[1], std::max(x.shape[1], w_out.shape[1])}};
  return grouped_support(rows, w_out.shape[0], 2 * w_out.shape[2], device);
}

class Experts {
 public:
  // `saved` is the outputs of `_moe_forward`, or null.
  Experts(const Arguments& in, Sequence& sequence, const Tensor* saved)
      : in_(in),
        sequence_(sequence),
        w_out_(in.tensor(kOutWeight)),
        choices_(in.tensor(kExperts).shape),
        rows_(choices_[0] * choices_[1]),
        preactivation_(saved ? &saved[kPreactivation] : nullptr),
        sources_(saved ? plane_of(saved[kRouting], 0) : integers(choices_)),
        places_(saved ? plane_of(saved[kRouting], 1) : integers(choices_)),
        ends_(saved ? saved[kEnds] : integers({1, {w_out_.shape[0]}})) {}

  void run(const Tensor& out) {
    route();
    if (rows_ == 0) return;
    const Tensor hidden = sequence_.temporary({2, {rows_, w_out_.shape[2]}}, out.dtype);
    const Tensor results = sequence_.temporary({2, {rows_, w_out_.shape[1]}}, out.dtype);
    Tensor matrices = w_out_;
    std::swap(matrices.shape.sizes[1], matrices.shape.sizes[2]);
    std::swap(matrices.strides[1], matrices.strides[2]);
    gate(hidden);
    GroupedProduct{hidden, matrices, ends_, in_.optional_tensor(kOutBias), TK_ACTIVATION_NONE}.run(
        sequence_, results, nullptr);
    add_up(sequence_, choices_of(places_, &in_.tensor(kWeights), rows_), results, out);
  }

 private:
  Tensor integers(const Shape& shape) {
    const int64_t count = row_count(shape) * shape.from_end(0);
    return {"a temporary", sequence_.reserve(count * sizeof(int)), DType::kInt32, in_.device(),
            shape,         {shape.rank == 2 ? shape[1] : 1, 1}};
  }

  void route() {
    const int count = w_out_.shape[0];
    const moe::Routing routing{
        *view_rows(in_.tensor(kExperts)),
        static_cast<int>(choices_[0]),
        static_cast<int>(choices_[1]),
        count,
        dense_data<int>(sources_),
        dense_data<int>(places_),
        dense_data<int>(ends_),
        dense_data<int>(integers({2, {moe::Routing::kMaxBlocks, count + 1}}))};
    if constexpr (kWithCuda) {
      sequence_.launch([&](const Queue& queue) { moe::launch_routing(queue, routing); });
    }
  }

  void gate(const Tensor& hidden) {
    const Tensor &x = in_.tensor(kX), &w_in = in_.tensor(kInWeight);
    const Gate gate = gate_of(in_, kActivation);
    const int64_t up_start = gate.pairing == Pairing::kHalves ? hidden.shape[1] : 0;
    Matrix tokens = *view_rows(x);
    // The kernel's offset from row to row has 32 bits.
    if (!has_aligned_rows(tokens) || tokens.row_stride < 0 || tokens.row_stride > kMaxChoices) {
      tokens = *view_rows(sequence_.copy_of(x));
    }
    GemmProblem first = product_of(tokens, per_group(w_in), output_rows(hidden), rows_,
                                   w_in.shape[1] - up_start, x.shape[1]);
    first.epilogue.activation = in_.activation(kActivation);
    first.epilogue.bias = bias_per_group(in_.optional_tensor(kInBias));
    if (preactivation_ != nullptr) {
      first.epilogue.preactivation = output_rows(*preactivation_);
      first.epilogue.preactivation.batch_strides[0] = up_start;
    }
    FusedGemm gemm = grouped(Fusion::kExpertGate, first, ends_);
    GemmProblem parts[] = {first, first};
    parts[1].b = moved(first.b, up_start, 0);
    parts[1].epilogue.bias = moved(first.epilogue.bias, 0, up_start);
    gemm.parts = parts;
    gemm.part_count = 2;
    gemm.gate = gate;
    gemm.sources = dense_data<int>(sources_);
    sequence_.multiply(gemm);
  }

  const Arguments& in_;
  Sequence& sequence_;
  const Tensor& w_out_;
  Shape choices_;
  int64_t rows_;
  const Tensor* preactivation_;
  Tensor sources_, places_, ends_;
};

template <bool kSaves>
const char* launch(const Call& call) {
  Sequence::run(call, [&](Sequence& sequence) {
    Experts(call.arguments, sequence, kSaves ? call.outputs : nullptr).run(call.outputs[kOut]);
  });
  return "moe";
}

}  // namespace forward

// The outputs are the gradient of the preactivation, the hidden layer times each row's weight, and
// the float32 gradient of those weights.
namespace gate_backward {

enum { kGrad, kPreactivation, kWeights, kPlaces, kNeedsHidden, kActivation };
constexpr Parameter kTensors[] = {required("grad", TK_TENSOR), required("preactivation", TK_TENSOR),
                                  required("weights", TK_TENSOR),
                                  required("places", TK_TENSOR).holding(Holds::kIndices),
                                  required("needs_hidden", TK_BOOL)};
constexpr auto kParameters = concatenated(kTensors, kGateParameters);

void infer(const Arguments& in, TkOutput* outputs) {
  const Tensor &grad = in.tensor(kGrad), &places = in.tensor(kPlaces);
  require_rank(grad, 2, "(rows, hidden)");
  require_places(places);
  require_shape(&grad, {2, {places.shape[0] * places.shape[1], grad.shape[1]}}, places);
  require_shape(&in.tensor(kWeights), places.shape, places);
  const Shape layer{2, {grad.shape[0], layer_columns(gate_of(in, kActivation), grad.shape[1])}};
  require_shape(&in.tensor(kPreactivation), layer, grad);
  require_same_dtype(in.tensor(kPreactivation), grad);
  outputs[0] = contiguous_output(layer, grad.dtype);
  outputs[1] = in.integer(kNeedsHidden) ? contiguous_output(grad.shape, grad.dtype)
                                        : absent_output(grad.dtype);
  outputs[2] = contiguous_output(places.shape, promote(grad.dtype, DType::kFloat32));
}

Support supports(const Arguments& in, const TkOutput*, const Device& device) {
  return row_support(in.tensor(kGrad), in.tensor(kPlaces), &in.tensor(kWeights), device);
}

const char* launch(const Call& call) {
  const Arguments& in = call.arguments;
  const Tensor &grad = in.tensor(kGrad), &saved = in.tensor(kPreactivation);
  Sequence::run(call, [&](Sequence& sequence) {
    const moe::GateGradient problem{
        choices_of(in.tensor(kPlaces), &in.tensor(kWeights), grad.shape[0]),
        grad.dtype,
        static_cast<int>(grad.shape[1]),
        in.activation(kActivation),
        gate_of(in, kActivation),
        dense_like(grad).input(sequence, grad).data,
        dense_like(saved).input(sequence, saved).data,
        dense_data<void>(call.outputs[0]),
        dense_data<void>(call.outputs[1]),
        dense_data<float>(call.outputs[2])};
    if constexpr (kWithCuda) {
      sequence.launch([&](const Queue& queue) { moe::launch_gate_gradient(queue, problem); });
    }
  });
  return "moe gate_gradient";
}

}  // namespace gate_backward

namespace sum {

enum { kRows, kPlaces, kWeights };
constexpr Parameter kParameters[] = {required("rows", TK_TENSOR),
                                     required("places", TK_TENSOR).holding(Holds::kIndices),
                                     optional("weights", TK_OPTIONAL_TENSOR)};

void infer(const Arguments& in, TkOutput* outputs) {
  const Tensor &rows = in.tensor(kRows), &places = in.tensor(kPlaces);
  require_rank(rows, 2, "(rows, features)");
  require_places(places);
  if (const Tensor* weights = in.optional_tensor(kWeights);
      weights && !(weights->shape == places.shape)) {
    reject("weights has shape ", weights->shape, ", but needs ", places.shape);
  }
  outputs[0] = contiguous_output({2, {places.shape[0], rows.shape[1]}}, rows.dtype);
}

Support supports(const Arguments& in, const TkOutput*, const Device& device) {
  return row_support(in.tensor(kRows), in.tensor(kPlaces), in.optional_tensor(kWeights), device);
}

const char* launch(const Call& call) {
  const Tensor& rows = call.arguments.tensor(kRows);
  Sequence::run(call, [&](Sequence& sequence) {
    add_up(sequence,
           choices_of(call.arguments.tensor(kPlaces), call.arguments.optional_tensor(kWeights),
                      rows.shape[0]),
           dense_like(rows).input(sequence, rows), call.outputs[0]);
  });
  return "moe weighted_sum";
}

}  // namespace sum

constexpr Op kRows[] = {
    {signature("moe", forward::kParameters, 1), kHopper, forward::infer<false>, forward::supports,
     forward::launch<false>},
    {signature("_moe_forward", forward::kParameters, 4), kHopper, forward::infer<true>,
     forward::supports, forward::launch<true>},
    {signature("_moe_gate_backward", gate_backward::kParameters, 3), kPortable | kOnlyHalves,
     gate_backward::infer, gate_backward::supports, gate_backward::launch},
    {signature("_moe_sum", sum::kParameters, 1), kPortable | kOnlyHalves, sum::infer, sum::supports,
     sum::launch},
};

const Registration kRegistration(kRows);

}  // namespace
}  // namespace tk
