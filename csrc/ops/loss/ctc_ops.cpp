// The rows `ctc_loss`, which gives each sequence's loss, and `_ctc_loss_backward`.
#include <algorithm>

#include "kernels/common/error.h"
#include "kernels/loss/ctc.h"
#include "ops/core/op.h"

namespace tk {
namespace {

enum { kScores, kTargets, kInputLengths, kTargetLengths, kGrad };
constexpr Parameter kTensors[] = {required("scores", TK_TENSOR),
                                  required("targets", TK_TENSOR).holding(Holds::kIndices),
                                  required("input_lengths", TK_TENSOR).holding(Holds::kIndices),
                                  required("target_lengths", TK_TENSOR).holding(Holds::kIndices)};
constexpr Parameter kGradient[] = {required("grad", TK_TENSOR)};
constexpr Parameter kOptions[] = {optional("blank", TK_INT), optional("zero_infinity", TK_BOOL),
                                  optional("from_logits", TK_BOOL)};
constexpr auto kParameters = concatenated(kTensors, kOptions);
constexpr auto kBackwardParameters = concatenated(kTensors, kGradient, kOptions);

void infer(const Arguments& in, TkOutput* outputs) {
  const Tensor &scores = in.tensor(kScores), &targets = in.tensor(kTargets);
  require_rank(scores, 3, "(frames, batch, classes)");
  const Shape batch{1, {scores.shape[1]}};
  if (targets.rank() != 1 && (targets.rank() != 2 || targets.shape[0] != batch[0])) {
    reject("targets has shape ", targets.shape, ", but needs a row for each of ", batch[0],
           " sequences, or one for all");
  }
  for (const int index : {kInputLengths, kTargetLengths}) {
    if (const Tensor& lengths = in.tensor(index); !(lengths.shape == batch)) {
      reject(lengths.name, " has shape ", lengths.shape, ", but needs ", batch);
    }
  }
  if (const int blank = in.at_least(0, in.index_of("blank")); blank >= scores.shape[2]) {
    reject("blank is ", blank, ", but needs to be one of the ", scores.shape[2], " classes");
  }
  outputs[0] = contiguous_output(batch, promote(scores.dtype, DType::kFloat32));
}

void infer_backward(const Arguments& in, TkOutput* outputs) {
  infer(in, outputs);
  const Tensor &scores = in.tensor(kScores), &grad = in.tensor(kGrad);
  if (!(grad.shape == shape_of(*outputs)) || grad.dtype != promote(scores.dtype, DType::kFloat32)) {
    reject("grad has shape ", grad.shape, " and dtype ", grad.dtype, ", but needs the losses'");
  }
  outputs[0] = elementwise_output({&scores});
}

Support supports(const Arguments& in, const TkOutput*, const Device& device) {
  const Shape& shape = in.tensor(kScores).shape;
  const int64_t width = in.tensor(kTargets).shape.from_end(0);
  if (std::min(width, shape[0]) > ctc::kMostLabels) {
    return {kNoBackend, "the kernels take up to 4095 labels, or up to 4095 frames"};
  }
  if (std::max({(shape[0] + 3) * shape[1], shape[2], width}) > INT32_MAX / 2) {
    return {kNoBackend, "the kernels take up to 2^30 rows, classes and labels"};
  }
  return best_of(kPortable, in.tensor(kScores).dtype, device);
}

ctc::Strided strided(const Tensor& tensor) {
  ctc::Strided view{tensor.data, tensor.dtype};
  std::copy_n(tensor.strides, tensor.rank(), view.strides);
  return view;
}

template <bool kIsBackward>
const char* launch(const Call& call) {
  const Arguments& in = call.arguments;
  const Tensor &scores = in.tensor(kScores), &targets = in.tensor(kTargets);
  const auto size = [&](int dim) -> int { return scores.shape[dim]; };
  const int options = in.index_of("blank");
  [[maybe_unused]] const ctc::Problem problem{
      size(0),
      size(1),
      size(2),
      in.at_least(0, options),
      strided(scores),
      {targets.data, targets.dtype, {targets.stride_from_end(1), targets.stride_from_end(0)}},
      static_cast<int>(targets.shape.from_end(0)),
      targets.rank() == 1,
      strided(in.tensor(kInputLengths)),
      strided(in.tensor(kTargetLengths)),
      in.integer(options + 2) != 0,
      in.integer(options + 1) != 0,
      strided(kIsBackward ? in.tensor(kGrad) : call.outputs[0]),
      kIsBackward ? strided(call.outputs[0]) : ctc::Strided{}};
  if constexpr (kWithCuda)
    ctc::run(call.queue, problem, call.allocate_scratch(scratch_bytes(problem)));
  return kIsBackward ? "ctc backward" : "ctc";
}

constexpr Op kRows[] = {
    {signature("ctc_loss", kParameters, 1), kPortable, infer, supports, launch<false>},
    {signature("_ctc_loss_backward", kBackwardParameters, 1), kPortable, infer_backward, supports,
     launch<true>},
};

const Registration kRegistration(kRows);

}  // namespace
}  // namespace tk
