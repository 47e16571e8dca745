// The rows `attention`, `multi_head_attention`, `_attention_forward` and `_attention_backward`.
#include <algorithm>
#include <cmath>

#include "kernels/attention/attention.h"
#include "kernels/common/error.h"
#include "ops/attention/attention.h"
#include "ops/core/matrices.h"

namespace tk {
namespace {

constexpr int kBatch = Attention::kBatch, kHead = Attention::kHead, kRow = Attention::kRow,
              kColumn = Attention::kColumn;

constexpr Parameter kOperands[] = {required("q", TK_TENSOR), required("k", TK_TENSOR),
                                   required("v", TK_TENSOR)};
constexpr Parameter kMask = optional("attn_mask", TK_OPTIONAL_TENSOR).holding(Holds::kMask);

// Dense, with the heads inside the rows if `model` has them there: merging them is then a view.
TkOutput heads_output(const Tensor& model, int64_t head_size) {
  TkOutput output = contiguous_output(with_columns(model.shape, head_size), model.dtype);
  if (model.shape[kHead] > 1 && model.shape[kRow] > 1 &&
      model.strides[kHead] < model.strides[kRow]) {
    output.strides[kHead] = output.strides[kRow];
    output.strides[kRow] *= model.shape[kHead];
  }
  return output;
}

TkOutput statistics_output(const Tensor& q) {
  return contiguous_output(with_columns(q.shape, 2), promote(q.dtype, DType::kFloat32));
}

bool has_adjacent_columns(const Tensor& tensor) {
  return tensor.shape[kColumn] == 1 || tensor.strides[kColumn] == 1;
}

bool suits_tma(const Tensor& tensor) {
  const attention::Heads heads = heads_of(tensor);
  const int64_t strides = heads.batch_stride | heads.head_stride | heads.row_stride;
  return has_adjacent_columns(tensor) && is_vector_aligned(tensor.data) &&
         strides * size_of(tensor.dtype) % kVectorBytes == 0 &&
         (tensor.shape[kRow] == 1 || heads.row_stride >= tensor.shape[kColumn]);
}

attention::Heads readable(Sequence& sequence, Tensor tensor) {
  if (suits_tma(tensor)) return heads_of(tensor);
  for (const int dim : {kBatch, kHead}) {
    if (tensor.strides[dim] == 0) tensor.shape.sizes[dim] = 1;
  }
  return heads_of(sequence.copy_of(tensor));
}

// The tensor itself if the kernels can write it, and otherwise a temporary.
Tensor writable(Sequence& sequence, const Tensor& tensor) {
  if (tensor.shape.is_empty() || suits_tma(tensor)) return tensor;
  return sequence.temporary(tensor.shape, tensor.dtype);
}

// The same for the statistics, which the kernels take as one array.
Tensor as_array(Sequence& sequence, const Tensor& statistics) {
  Tensor array = statistics;
  bool is_array = reinterpret_cast<uintptr_t>(array.data) % alignof(attention::RowStatistics) == 0;
  int64_t elements = 1;
  for (int dim = kColumn; dim >= kBatch; --dim) {
    is_array &= array.shape[dim] == 1 || array.strides[dim] == elements;
    array.strides[dim] = elements;
    elements *= array.shape[dim];
  }
  if (!is_array) array.data = sequence.reserve(elements * size_of(array.dtype));
  return array;
}

void copy_unless_same(Sequence& sequence, const Tensor& target, const Tensor& source) {
  if (target.data != source.data) sequence.copy(target, source);
}

attention::Problem problem_of(Sequence& sequence, const Attention& call,
                              const attention::Dropout& dropout) {
  const auto size = [](const Tensor& tensor, int dim) {
    return static_cast<int>(tensor.shape[dim]);
  };
  attention::Problem problem{};
  problem.dtype = call.q.dtype;
  problem.batches = size(call.q, kBatch);
  problem.heads = size(call.q, kHead);
  problem.key_heads = size(call.k, kHead);
  problem.head_size = size(call.q, kColumn);
  problem.value_head_size = size(call.v, kColumn);
  problem.q = readable(sequence, call.q);
  problem.k = readable(sequence, call.k);
  problem.v = readable(sequence, call.v);
  problem.mask = call.mask();
  problem.visibility = call.visibility();
  problem.packing = call.packing();
  problem.scale = static_cast<float>(call.scale());
  problem.softcap = static_cast<float>(call.softcap);
  problem.sinks = call.sink_logits();
  problem.dropout = dropout;
  return problem;
}

namespace forward {

enum { kEnableGqa = 7 };
constexpr Parameter kOfSdpa[] = {
    kMask, optional("dropout_p", TK_FLOAT), optional("is_causal", TK_BOOL),
    optional("scale", TK_OPTIONAL_FLOAT), optional("enable_gqa", TK_BOOL)};
constexpr Parameter kSeed[] = {
    optional("seed", TK_OPTIONAL_TENSOR).holding(Holds::kIndices).appended()};
constexpr auto kParameters = concatenated(kOperands, kOfSdpa, kAttentionOptions, kSeed);

// Those of the arguments that `multi_head_attention` lacks.
struct DropoutCall {
  const Arguments& in;
  double probability = in.real(in.index_of("dropout_p"));
  const Tensor* seed = in.optional_tensor(in.index_of("seed"));

  void check() const {
    if (!(probability >= 0 && probability <= 1)) {
      reject("dropout_p is ", probability, ", but needs to be between 0 and 1");
    }
    if (seed && (seed->dtype != DType::kInt64 || seed->rank() != 0)) {
      reject("seed is ", seed->dtype, " of shape ", seed->shape,
             ", but needs to be an int64 scalar");
    }
  }

  // A draw has 16 bits. In their order as bfloat16 they fall from minus infinity's, and rise from
  // 0.
  attention::Dropout dropout() const {
    if (probability == 0) return {};
    constexpr uint32_t kNegatives = 0x7f81, kMinusInfinity = 0xff80;
    const uint32_t rare = std::llround(std::min(probability, 1 - probability) * 0x1p16);
    const uint32_t highest = rare < kNegatives ? kMinusInfinity + 1 - rare : rare - kNegatives;
    return {seed->data, highest * 0x10001, probability <= 0.5 ? ~0u : 0,
            probability == 1 ? 0 : static_cast<float>(1 / (1 - probability))};
  }
};

template <bool kKeepsStatistics>
void infer(const Arguments& arguments, TkOutput* outputs) {
  const Attention call{arguments};
  const Shape shape = call.output_shape(arguments.integer(kEnableGqa) != 0);
  DropoutCall{arguments}.check();
  outputs[0] = heads_output(call.q, shape[kColumn]);
  if (kKeepsStatistics) outputs[1] = statistics_output(call.q);
}

Support supports(const Arguments& arguments, const TkOutput*, const Device& device) {
  const Support found = Attention{arguments}.support(device);
  const DropoutCall call{arguments};
  if (call.probability == 0) return found;
  if (found.backend != kHopper) return {kNoBackend, found.reason};
  return call.seed ? found : Support{kNoBackend, "the kernels need a seed for dropout"};
}

void run_without_keys(Sequence& sequence, const Tensor& out, const Tensor* statistics) {
  sequence.fill(out, 0);
  if (statistics == nullptr) return;
  Tensor term = *statistics;
  term.shape.sizes[kColumn] = 1;
  sequence.fill(term, 0);
  term.data += term.strides[kColumn] * size_of(term.dtype);
  sequence.fill(term, INFINITY);
}

void run_kernels(Sequence& sequence, const Attention& call, const attention::Dropout& dropout,
                 const Tensor& out, const Tensor* statistics) {
  attention::Problem problem = problem_of(sequence, call, dropout);
  const Tensor written = writable(sequence, out);
  problem.out = heads_of(written);
  const Tensor array = statistics ? as_array(sequence, *statistics) : Tensor{};
  problem.statistics = reinterpret_cast<attention::RowStatistics*>(array.data);
  if constexpr (kWithCuda) {
    char* scratch = sequence.reserve(attention::forward_scratch_bytes(sequence.device(), problem));
    sequence.launch([&](const Queue& queue) {
      sequence.report(attention::launch_forward(queue, problem, scratch));
    });
  }
  copy_unless_same(sequence, out, written);
  if (statistics) copy_unless_same(sequence, *statistics, array);
}

template <bool kKeepsStatistics>
const char* launch(const Call& call) {
  return Sequence::run(call, [&](Sequence& sequence) {
    Attention{call.arguments}.run(sequence, call.outputs[0], DropoutCall{call.arguments}.dropout(),
                                  kKeepsStatistics ? call.outputs + 1 : nullptr);
  });
}

}  // namespace forward

// Attention between projections as they lie, for runtimes in which a transpose is a copy.
namespace multi_head {

enum { kQ, kK, kV, kHeads, kKeyHeads };
constexpr Parameter kOwn[] = {required("heads", TK_INT), required("key_heads", TK_INT), kMask,
                              optional("is_causal", TK_BOOL), optional("scale", TK_OPTIONAL_FLOAT)};
constexpr auto kParameters = concatenated(kOperands, kOwn, kAttentionOptions);

int64_t head_count(const Arguments& arguments, int parameter) {
  const int64_t count = arguments.integer(parameter);
  if (count < 1) reject(kParameters[parameter].name, " is ", count, ", but needs to be at least 1");
  return count;
}

// Owns the views that `attention` refers to.
struct SplitCall {
  explicit SplitCall(const Arguments& arguments)
      : q(split_heads(arguments.tensor(kQ), head_count(arguments, kHeads))),
        k(split_heads(arguments.tensor(kK), head_count(arguments, kKeyHeads))),
        v(split_heads(arguments.tensor(kV), k.shape[kHead])),
        attention{arguments, q, k, v} {}
  SplitCall(const SplitCall&) = delete;

  const Tensor q, k, v;
  const Attention attention;
};

void infer(const Arguments& arguments, TkOutput* outputs) {
  const Shape split = SplitCall(arguments).attention.output_shape(/*enable_gqa=*/true);
  int64_t columns;
  if (__builtin_mul_overflow(split[kHead], split[kColumn], &columns)) {
    reject("heads is ", split[kHead], ", which is too many for values of size ", split[kColumn]);
  }
  outputs[0] =
      contiguous_output({3, {split[kBatch], split[kRow], columns}}, arguments.tensor(kQ).dtype);
}

Support supports(const Arguments& arguments, const TkOutput*, const Device& device) {
  return SplitCall(arguments).attention.support(device);
}

const char* launch(const Call& call) {
  const SplitCall split(call.arguments);
  const Tensor out = split_heads(call.outputs[0], split.q.shape[kHead]);
  return Sequence::run(call, [&](Sequence& sequence) { split.attention.run(sequence, out); });
}

}  // namespace multi_head

namespace backward {

constexpr int kGradients = 3;

// The forward call's arguments follow. `needs` has a bit for each of q, k, v and the mask.
enum { kGrad, kOut, kStatistics, kNeeds, kDeterministic, kQ, kK, kV, kMask };
constexpr Parameter kOwn[] = {required("grad", TK_TENSOR), required("out", TK_TENSOR),
                              required("statistics", TK_TENSOR), required("needs", TK_INT),
                              required("deterministic", TK_BOOL)};
constexpr auto kParameters = concatenated(kOwn, forward::kParameters);

bool needs(const Arguments& arguments, int operand) {
  return arguments.integer(kNeeds) >> (operand - kQ) & 1;
}

void require_form(const Tensor& tensor, const Shape& shape, DType dtype) {
  if (!(tensor.shape == shape)) {
    reject(tensor.name, " has shape ", tensor.shape, ", but needs ", shape);
  }
  if (tensor.dtype != dtype)
    reject(tensor.name, " has dtype ", tensor.dtype, ", but needs ", dtype);
}

void infer(const Arguments& arguments, TkOutput* outputs) {
  const Shape shape = Attention{arguments}.output_shape(/*enable_gqa=*/true);
  const DType dtype = arguments.tensor(kQ).dtype;
  require_form(arguments.tensor(kGrad), shape, dtype);
  require_form(arguments.tensor(kOut), shape, dtype);
  require_form(arguments.tensor(kStatistics), with_columns(shape, 2),
               promote(dtype, DType::kFloat32));
  for (int i = 0; i < kGradients; ++i) {
    const Tensor& operand = arguments.tensor(kQ + i);
    outputs[i] = needs(arguments, kQ + i) ? heads_output(operand, operand.shape[kColumn])
                                          : absent_output(dtype);
  }
  forward::DropoutCall{arguments}.check();
  const DType wide = promote(dtype, DType::kFloat32);
  const Tensor* mask = arguments.optional_tensor(kMask);
  if (needs(arguments, kMask) && (mask == nullptr || mask->dtype == DType::kBool)) {
    reject("only an additive attn_mask has a gradient");
  }
  outputs[kGradients] =
      needs(arguments, kMask) ? contiguous_output(mask->shape, wide) : absent_output(wide);
}

Support supports(const Arguments& arguments, const TkOutput* outputs, const Device& device) {
  if (needs(arguments, kMask)) {
    const Attention call{arguments};
    if (call.softcap != 0)
      return {kNoBackend, "the kernels give a mask no gradient under a softcap"};
    const Shape scores = with_columns(call.q.shape, call.k.shape[Attention::kRow]);
    if (arguments.integer(kDeterministic) && !(arguments.tensor(kMask).shape == scores)) {
      return {kNoBackend, "the gradient of a mask that broadcasts is summed in no fixed order"};
    }
  }
  return forward::supports(arguments, outputs, device);
}

void run_kernels(Sequence& sequence, const Arguments& arguments, const Tensor* outputs) {
  attention::Problem problem =
      problem_of(sequence, Attention{arguments}, forward::DropoutCall{arguments}.dropout());
  problem.out = readable(sequence, arguments.tensor(kOut));
  const Tensor array = as_array(sequence, arguments.tensor(kStatistics));
  copy_unless_same(sequence, array, arguments.tensor(kStatistics));
  problem.statistics = reinterpret_cast<attention::RowStatistics*>(array.data);

  Tensor written[kGradients];
  for (int i = 0; i < kGradients; ++i) written[i] = writable(sequence, outputs[i]);
  [[maybe_unused]] const attention::Gradients gradients{
      readable(sequence, arguments.tensor(kGrad)),
      heads_of(written[0]),
      heads_of(written[1]),
      heads_of(written[2]),
      {heads_of(outputs[kGradients]), DType::kFloat32, outputs[kGradients].stride_from_end(0)},
      arguments.integer(kDeterministic) != 0};
  if constexpr (kWithCuda) {
    char* scratch = sequence.reserve(attention::backward_scratch_bytes(problem, gradients));
    sequence.launch([&](const Queue& queue) {
      sequence.report(attention::launch_backward(queue, problem, gradients, scratch));
    });
  }
  for (int i = 0; i < kGradients; ++i) copy_unless_same(sequence, outputs[i], written[i]);
}

const char* launch(const Call& call) {
  const Arguments& arguments = call.arguments;
  return Sequence::run(call, [&](Sequence& sequence) {
    sequence.fill(call.outputs[kGradients], 0);
    if (arguments.tensor(kQ).shape.is_empty() || arguments.tensor(kK).shape.is_empty()) {
      for (int i = 0; i < kGradients; ++i) sequence.fill(call.outputs[i], 0);
      sequence.report("zeros");
    } else {
      run_kernels(sequence, arguments, call.outputs);
    }
  });
}

}  // namespace backward

constexpr Op kRows[] = {
    {signature("attention", forward::kParameters, 1), kHopper | kCublasLt, forward::infer<false>,
     forward::supports, forward::launch<false>},
    {signature("multi_head_attention", multi_head::kParameters, 1), kHopper | kCublasLt,
     multi_head::infer, multi_head::supports, multi_head::launch},
    {signature("_attention_forward", forward::kParameters, 2), kHopper, forward::infer<true>,
     forward::supports, forward::launch<true>},
    {signature("_attention_backward", backward::kParameters, backward::kGradients + 1), kHopper,
     backward::infer, backward::supports, backward::launch},
};

const Registration kRegistration(kRows);

}  // namespace

void Attention::run(Sequence& sequence, const Tensor& out, const attention::Dropout& dropout,
                    const Tensor* statistics) const {
  if (k.shape[kRow] == 0) {
    forward::run_without_keys(sequence, out, statistics);
    sequence.report("zeros");
  } else if (sequence.is_on_hopper_kernels()) {
    forward::run_kernels(sequence, *this, dropout, out, statistics);
  } else {
    const Tensor written =
        has_adjacent_columns(out) ? out : sequence.temporary(out.shape, out.dtype);
    run_in_chunks(sequence, written);
    copy_unless_same(sequence, out, written);
  }
}

}  // namespace tk
