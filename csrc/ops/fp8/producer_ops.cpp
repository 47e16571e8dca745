// The rows that make blocks of FP8 without a product.
#include <utility>

#include "kernels/fp8/producers.h"
#include "ops/core/matrices.h"
#include "ops/fp8/blocks.h"
#include "ops/moe/grouped_product.h"

namespace tk {
namespace {

using fp8::kBlock;

// Null tensors are absent.
Support producer_support(std::initializer_list<const Tensor*> tensors, const Device& device) {
  for (const Tensor* tensor : tensors) {
    if (tensor == nullptr) continue;
    if (tensor->dtype == DType::kFloat64) return {kNoBackend, "the kernel takes no float64"};
    if (tensor->shape.from_end(0) % 8 != 0) {
      return {kNoBackend, "the kernel needs a width that is a multiple of 8"};
    }
  }
  return best_of(kHopper, DType::kFloat8, device);
}

Matrix vector_rows(Sequence& sequence, const Tensor* tensor) {
  if (tensor == nullptr || tensor->shape.is_empty()) return {};
  return per_group(with_vector_rows(sequence, *tensor));
}

template <class Problem>
void run_producer(Sequence& sequence, [[maybe_unused]] const Problem& problem) {
  if constexpr (kWithCuda) sequence.launch([&](const Queue& queue) { fp8::run(queue, problem); });
  sequence.report("fp8_blocks");
}

// Up to four matrices, each padded to whole tiles. Weights are square, and lie one below another.
// Any others lie side by side.
namespace quantize {

enum { kIsWeight = kMaxParts, kWantsPlain, kWantsTransposed };
constexpr Parameter kParameters[] = {required("x0", TK_TENSOR),
                                     required("x1", TK_OPTIONAL_TENSOR),
                                     required("x2", TK_OPTIONAL_TENSOR),
                                     required("x3", TK_OPTIONAL_TENSOR),
                                     required("is_weight", TK_BOOL),
                                     required("wants_plain", TK_BOOL),
                                     required("wants_transposed", TK_BOOL)};

void infer(const Arguments& arguments, TkOutput* outputs) {
  const Tensor& first = arguments.tensor(0);
  if (first.rank() != 3) require_rank(first, 2, "(rows, columns), or a batch of those");
  const int joined = first.rank() - 1 - (arguments.integer(kIsWeight) != 0);
  Shape padded = first.shape;
  padded.sizes[joined] = 0;
  for (int i = 0; i < kMaxParts; ++i) {
    const Tensor* part = arguments.optional_tensor(i);
    if (part == nullptr) continue;
    Shape wanted = first.shape;
    if (part->rank() == first.rank()) wanted.sizes[joined] = part->shape[joined];
    if (!(part->shape == wanted)) {
      reject(part->name, " has shape ", part->shape, ", but needs ", wanted, " to match x0");
    }
    padded.sizes[joined] += round_up(wanted[joined], kBlock);
  }
  const int64_t down = blocks_for(padded.from_end(1)), across = blocks_for(padded.from_end(0));
  --padded.rank;
  outputs[0] =
      blocks_output(with_columns(padded, down * kBlock), across, arguments.integer(kWantsPlain));
  outputs[1] = blocks_output(with_columns(padded, across * kBlock), down,
                             arguments.integer(kWantsTransposed));
}

Support supports(const Arguments& in, const TkOutput*, const Device& device) {
  return producer_support(
      {&in.tensor(0), in.optional_tensor(1), in.optional_tensor(2), in.optional_tensor(3)}, device);
}

const char* launch(const Call& call) {
  const bool is_weight = call.arguments.integer(kIsWeight) != 0;
  return Sequence::run(call, [&](Sequence& sequence) {
    fp8::Copies next{blocks_of(call.outputs[0]), blocks_of(call.outputs[1])};
    for (int i = 0; i < kMaxParts; ++i) {
      const Tensor* given = call.arguments.optional_tensor(i);
      if (given == nullptr) continue;
      Tensor x = *given;
      fp8::Copies out = next;
      fp8::Blocks& longer = is_weight ? next.plain : next.transposed;
      fp8::Blocks& wider = is_weight ? next.transposed : next.plain;
      const int blocks = blocks_for(x.shape.from_end(is_weight));
      longer = longer.moved(int64_t{blocks} * kBlock, 0);
      wider = wider.moved(0, blocks);
      // A square matrix is its transpose's transposed copy.
      if (is_weight && x.stride_from_end(1) == 1 && x.shape.from_end(1) % 8 == 0) {
        x = x.rank() == 2 ? x.permuted({1, 0}) : x.permuted({0, 2, 1});
        std::swap(out.plain, out.transposed);
      }
      const Shape& shape = x.shape;
      run_producer(sequence,
                   fp8::Quantization{shape.from_end(1), shape.from_end(0), shape.from_end(2),
                                     vector_rows(sequence, &x), out, is_weight});
    }
  });
}

}  // namespace quantize

namespace transpose {

enum { kX, kSources };
constexpr Parameter kParameters[] = {
    in_blocks("x"), optional("sources", TK_OPTIONAL_TENSOR).holding(Holds::kIndices)};

int64_t rows_of(const Arguments& arguments) {
  const Tensor* sources = arguments.optional_tensor(kSources);
  return (sources ? *sources : arguments.tensor(kX)).shape[0];
}

void infer(const Arguments& arguments, TkOutput* outputs) {
  const int64_t blocks = count_blocks(arguments.tensor(kX));
  if (const Tensor* sources = arguments.optional_tensor(kSources)) {
    require_rank(*sources, 1, "(rows,)");
    if (sources->dtype != DType::kInt32) reject("sources needs to be int32");
  }
  outputs[0] = blocks_output({1, {blocks * kBlock}}, blocks_for(rows_of(arguments)));
}

Support supports(const Arguments&, const TkOutput*, const Device& device) {
  return producer_support({}, device);
}

const char* launch(const Call& call) {
  const Tensor &x = call.arguments.tensor(kX), *sources = call.arguments.optional_tensor(kSources);
  if (sources && !has_adjacent_columns(*sources)) reject("sources needs to be contiguous");
  fp8::Transposition problem{rows_of(call.arguments), x.shape[0], blocks_of(x),
                             sources ? reinterpret_cast<const int*>(sources->data) : nullptr,
                             blocks_of(call.outputs[0])};
  problem.x.blocks = count_blocks(x);  // It may have no rows.
  return Sequence::run(call, [&](Sequence& sequence) { run_producer(sequence, problem); });
}

}  // namespace transpose

namespace normalize {

enum { kX, kResidual, kWeight, kBias, kEps, kOffset, kCentered, kWantsTransposed };
constexpr Parameter kParameters[] = {required("x", TK_TENSOR),
                                     required("residual", TK_OPTIONAL_TENSOR),
                                     required("weight", TK_OPTIONAL_TENSOR),
                                     required("bias", TK_OPTIONAL_TENSOR),
                                     required("eps", TK_FLOAT),
                                     required("weight_offset", TK_FLOAT),
                                     required("centered", TK_BOOL),
                                     required("wants_transposed", TK_BOOL)};

void infer(const Arguments& arguments, TkOutput* outputs) {
  const Tensor &x = arguments.tensor(kX), *residual = arguments.optional_tensor(kResidual);
  require_rank(x, 2, "(rows, columns)");
  for (const int index : {kResidual, kWeight, kBias}) {
    const Tensor* tensor = arguments.optional_tensor(index);
    const Shape wanted = index == kResidual ? x.shape : Shape{1, {x.shape[1]}};
    if (tensor && !(tensor->shape == wanted)) {
      reject(tensor->name, " has shape ", tensor->shape, ", but needs ", wanted);
    }
  }
  const int64_t across = blocks_for(x.shape[1]);
  outputs[0] = blocks_output({1, {x.shape[0]}}, across);
  outputs[1] = blocks_output({1, {across * kBlock}}, blocks_for(x.shape[0]),
                             arguments.integer(kWantsTransposed));
  outputs[2] = residual ? contiguous_output(x.shape, promote(x.dtype, residual->dtype))
                        : absent_output(x.dtype);
}

Support supports(const Arguments& in, const TkOutput*, const Device& device) {
  if (in.tensor(kX).shape[1] > fp8::kWidestNorm) {
    return {kNoBackend, "the kernel takes rows of up to 16384"};
  }
  return producer_support({&in.tensor(kX), in.optional_tensor(kResidual),
                           in.optional_tensor(kWeight), in.optional_tensor(kBias)},
                          device);
}

const char* launch(const Call& call) {
  const Arguments& in = call.arguments;
  const Tensor &x = in.tensor(kX), &sum = call.outputs[2];
  if (!sum.shape.is_empty() && !has_vector_rows(sum)) reject("out needs contiguous, aligned rows");
  return Sequence::run(call, [&](Sequence& sequence) {
    const auto rows = [&](int index) { return vector_rows(sequence, in.optional_tensor(index)); };
    const fp8::Copies out{blocks_of(call.outputs[0]), blocks_of(call.outputs[1])};
    run_producer(sequence,
                 fp8::Normalization{x.shape[0], x.shape[1], rows(kX), rows(kResidual),
                                    rows(kWeight), rows(kBias), per_group(sum),
                                    in.integer(kCentered) != 0, static_cast<float>(in.real(kEps)),
                                    static_cast<float>(in.real(kOffset)), trailed(sequence, out)});
  });
}

}  // namespace normalize

namespace hidden_backward {

enum { kGrad, kSaved, kActivation, kIsGated, kWantsPlain, kWantsTransposed, kWantsHidden };
constexpr Parameter kParameters[] = {
    required("grad", TK_TENSOR),      in_blocks("preactivation"),
    required("activation", TK_INT),   required("is_gated", TK_BOOL),
    required("wants_plain", TK_BOOL), required("wants_transposed", TK_BOOL),
    required("wants_hidden", TK_BOOL)};

void infer(const Arguments& in, TkOutput* outputs) {
  const Tensor &grad = in.tensor(kGrad), &saved = in.tensor(kSaved);
  require_rank(grad, 2, "(rows, columns)");
  in.activation(kActivation);
  const int64_t down = blocks_for(grad.shape[0]), hidden = blocks_for(grad.shape[1]);
  const int64_t across = hidden * (in.integer(kIsGated) ? 2 : 1);
  if (count_blocks(saved) != across || saved.shape[0] != grad.shape[0]) {
    reject("preactivation has shape ", saved.shape, ", but needs to match grad of ", grad.shape);
  }
  outputs[0] = blocks_output({1, {down * kBlock}}, across, in.integer(kWantsPlain));
  outputs[1] = blocks_output({1, {across * kBlock}}, down, in.integer(kWantsTransposed));
  outputs[2] = blocks_output({1, {hidden * kBlock}}, down, in.integer(kWantsHidden));
}

Support supports(const Arguments& in, const TkOutput*, const Device& device) {
  if (in.tensor(kGrad).dtype != DType::kBFloat16) return {kNoBackend, "the kernel needs bfloat16"};
  return producer_support({&in.tensor(kGrad)}, device);
}

const char* launch(const Call& call) {
  const Arguments& in = call.arguments;
  const Tensor &grad = in.tensor(kGrad), *out = call.outputs;
  return Sequence::run(call, [&](Sequence& sequence) {
    run_producer(sequence, fp8::HiddenGradient{grad.shape[0],
                                               grad.shape[1],
                                               vector_rows(sequence, &grad),
                                               blocks_of(in.tensor(kSaved)),
                                               in.activation(kActivation),
                                               in.integer(kIsGated) != 0,
                                               {blocks_of(out[0]), blocks_of(out[1])},
                                               blocks_of(out[2])});
  });
}

}  // namespace hidden_backward

constexpr Op kRows[] = {
    {signature("_fp8_quantize", quantize::kParameters, 2), kHopper, quantize::infer,
     quantize::supports, quantize::launch},
    {signature("_fp8_transpose", transpose::kParameters, 1), kHopper, transpose::infer,
     transpose::supports, transpose::launch},
    {signature("_fp8_normalize", normalize::kParameters, 3), kHopper, normalize::infer,
     normalize::supports, normalize::launch},
    {signature("_fp8_hidden_backward", hidden_backward::kParameters, 3), kHopper,
     hidden_backward::infer, hidden_backward::supports, hidden_backward::launch},
};

const Registration kRegistration(kRows);

}  // namespace
}  // namespace tk
