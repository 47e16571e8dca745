// The rows `rope`, `_rope_backward` and `rms_norm_rope`.
#include <algorithm>

#include "kernels/common/error.h"
#include "kernels/rope/rope.h"
#include "ops/core/dimensions.h"
#include "ops/core/staged.h"

namespace tk {
namespace {

enum { kQ, kK, kCos, kSin, kInterleaved, kQWeight, kKWeight, kEps, kWeightOffset };

constexpr Parameter kForward[] = {required("q", TK_TENSOR), required("k", TK_TENSOR),
                                  required("cos", TK_TENSOR), required("sin", TK_TENSOR),
                                  optional("interleaved", TK_BOOL)};

// `grad` is the gradient of either output, and `other_grad` that of the other if it is needed too.
constexpr Parameter kBackward[] = {
    required("grad", TK_TENSOR), required("other_grad", TK_OPTIONAL_TENSOR),
    required("cos", TK_TENSOR), required("sin", TK_TENSOR), optional("interleaved", TK_BOOL)};

// Against (batch, heads, seq, features), a table of (batch, seq, rotated) serves every head.
Tensor with_implied_heads(Tensor table, const Tensor& x) {
  if (table.rank() != 3 || x.rank() != 4) return table;
  table.shape = {4, {table.shape[0], 1, table.shape[1], table.shape[2]}};
  std::copy_backward(table.strides + 1, table.strides + 3, table.strides + 4);
  return table;
}

void require_table_for(const Tensor& x, const Tensor& cos) {
  Shape rows = with_implied_heads(cos, x).shape;
  rows.sizes[rows.rank - 1] = 1;
  if (!rows.broadcasts_to(x.shape)) {
    reject("cos has shape ", cos.shape, ", but needs (seq, rotated), (batch, seq, rotated) or ",
           "leading dimensions that broadcast to those of ", x.name, ", which has shape ", x.shape);
  }
}

void infer(const Arguments& arguments, TkOutput* outputs) {
  const Tensor &q = arguments.tensor(kQ), *k = arguments.optional_tensor(kK);
  const Tensor &cos = arguments.tensor(kCos), &sin = arguments.tensor(kSin);
  for (const Tensor* tensor : {&q, &cos}) {
    if (tensor->rank() == 0) reject(tensor->name, " has shape [], but needs a feature dimension");
  }
  const int64_t features = q.shape.from_end(0), rotated = cos.shape.from_end(0);
  if (features > kMaxRopeFeatures) {
    reject(q.name, " has ", features, " features, but can have at most 2^30");
  }
  if (rotated % 2 != 0 || rotated > features) {
    reject("cos has ", rotated, " features, but needs an even number of at most ", features,
           ", the head size of ", q.name);
  }
  require_same_dtype(sin, cos);
  if (!(sin.shape == cos.shape)) {
    reject("sin has shape ", sin.shape, ", but needs ", cos.shape, ", the shape of cos");
  }
  require_table_for(q, cos);
  if (k != nullptr) {
    require_same_dtype(*k, q);
    if (k->rank() != q.rank() || k->shape.from_end(0) != features) {
      reject(k->name, " has shape ", k->shape, ", but needs ", q.rank(), " dimensions and ",
             features, " features, as ", q.name, " has");
    }
    require_table_for(*k, cos);
  }
  outputs[0] = elementwise_output({&q});
  outputs[1] = k != nullptr ? elementwise_output({k}) : absent_output(q.dtype);
}

RopeProblem::Rows rows_of(const Tensor& out, const Tensor* x, const Tensor& given_cos,
                          const Tensor& given_sin) {
  RopeProblem::Rows rows{};
  if (out.shape.is_empty()) return rows;
  const Tensor cos = with_implied_heads(given_cos, *x);
  const Tensor sin = with_implied_heads(given_sin, *x);
  const auto strides = [&](int back) -> RopeProblem::Strides {
    return {out.stride_from_end(back), x->stride_from_end(back), cos.stride_from_end(back),
            sin.stride_from_end(back)};
  };

  using Loop = Dimension<RopeProblem::kOperands>;
  std::array<Loop, TK_MAX_RANK> by_out_stride;
  const int count = out.rank() - 1;
  for (int i = 0; i < count; ++i) by_out_stride[i] = {out.shape.from_end(i + 1), strides(i + 1)};
  std::sort(by_out_stride.begin(), by_out_stride.begin() + count,
            [](const Loop& left, const Loop& right) {
              return left.strides[RopeProblem::kOut] < right.strides[RopeProblem::kOut];
            });
  Dimensions<RopeProblem::kOperands> loops;
  for (int i = 0; i < count; ++i) loops.wrap(by_out_stride[i]);

  rows.data = {out.data, x->data, cos.data, sin.data};
  rows.feature_strides = strides(0);
  rows.rank = std::max(loops.count(), 1);
  for (int dim = 0; dim < rows.rank; ++dim) {
    rows.shape[dim] = loops[dim].size;
    rows.strides[dim] = loops[dim].strides;
  }
  return rows;
}

Operands<8> operands_of(const Call& call) {
  const Arguments& in = call.arguments;
  return {&call.outputs[0],
          &call.outputs[1],
          &in.tensor(kQ),
          in.optional_tensor(kK),
          &in.tensor(kCos),
          &in.tensor(kSin),
          in.optional_tensor(kQWeight),
          in.optional_tensor(kKWeight)};
}

RopeProblem describe(const Arguments& arguments, const Operands<8>& operands, bool transposed) {
  const auto [new_q, new_k, q, k, cos, sin, q_weight, k_weight] = operands;
  return {q->dtype,
          cos->dtype,
          static_cast<int>(q->shape.from_end(0)),
          static_cast<int>(cos->shape.from_end(0)),
          arguments.integer(kInterleaved) != 0,
          transposed,
          {rows_of(*new_q, q, *cos, *sin), rows_of(*new_k, k, *cos, *sin)},
          {}};
}

const char* run([[maybe_unused]] const Queue& queue, [[maybe_unused]] const RopeProblem& problem) {
  if constexpr (kWithCuda) return launch_rope(queue, problem);
  return nullptr;
}

template <bool kTransposed>
const char* launch(const Call& call) {
  return run(call.queue, describe(call.arguments, operands_of(call), kTransposed));
}

namespace with_norm {

constexpr Parameter kNorm[] = {optional("q_weight", TK_OPTIONAL_TENSOR),
                               optional("k_weight", TK_OPTIONAL_TENSOR), optional_real("eps", 1e-6),
                               optional("weight_offset", TK_FLOAT)};
constexpr auto kParameters = concatenated(kForward, kNorm);

void infer(const Arguments& arguments, TkOutput* outputs) {
  tk::infer(arguments, outputs);
  const Shape wanted{1, {arguments.tensor(kQ).shape.from_end(0)}};
  for (const Tensor* weight :
       {arguments.optional_tensor(kQWeight), arguments.optional_tensor(kKWeight)}) {
    if (weight != nullptr && !(weight->shape == wanted)) {
      reject(weight->name, " has shape ", weight->shape, ", but needs ", wanted, ", the head size");
    }
  }
}

Support supports(const Arguments& in, const TkOutput*, const Device& device) {
  const Tensor &q = in.tensor(kQ), &cos = in.tensor(kCos);
  const Tensor *first = in.optional_tensor(kQWeight), *second = in.optional_tensor(kKWeight);
  for (const Tensor* factor : {&cos, first, second}) {
    if (factor != nullptr && factor->dtype != q.dtype && factor->dtype != DType::kFloat32) {
      return {kNoBackend, "the kernel takes tables and weights of q's dtype, or float32"};
    }
  }
  if (first && second && first->dtype != second->dtype)
    return {kNoBackend, "the weights differ in dtype"};
  // A row's threads take 32 bytes each, and add up by shuffles.
  const int64_t bytes = q.shape.from_end(0) * size_of(q.dtype);
  if (bytes < 32 || bytes > 1024 || (bytes & (bytes - 1)) != 0 ||
      cos.shape.from_end(0) * size_of(q.dtype) % 32 != 0) {
    return {kNoBackend,
            "the kernel takes heads of 32, 64 and so on to 1024 bytes, and turns multiples of 32"};
  }
  return best_of(kPortable, q.dtype, device);
}

const char* launch(const Call& call) {
  const Arguments& in = call.arguments;
  const auto with_norm = [&](const Operands<8>& operands) -> std::optional<RopeProblem> {
    RopeProblem problem = describe(in, operands, /*transposed=*/false);
    problem.norm = {problem.dtype, static_cast<float>(in.real(kEps)),
                    static_cast<float>(in.real(kWeightOffset))};
    for (const int i : {0, 1}) {
      const Tensor* weight = operands[6 + i];
      if (weight == nullptr) continue;
      if (weight->strides[0] != 1 || !is_vector_aligned(weight->data)) return {};
      problem.norm->weight_dtype = weight->dtype;
      problem.tensors[i].weight = weight->data;
    }
    if (!problem.allows_width(kVectorBytes / size_of(problem.dtype))) return {};
    return problem;
  };
  return run_staged<2>(call, operands_of(call), with_norm, run);
}

}  // namespace with_norm

constexpr Op kRows[] = {
    {signature("rope", kForward, 2), kPortable, infer, always, launch<false>},
    {signature("_rope_backward", kBackward, 2), kPortable, infer, always, launch<true>},
    {signature("rms_norm_rope", with_norm::kParameters, 2), kPortable, with_norm::infer,
     with_norm::supports, with_norm::launch},
};

const Registration kRegistration(kRows);

}  // namespace
}  // namespace tk
