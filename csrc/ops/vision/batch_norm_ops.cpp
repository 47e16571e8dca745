// The rows `batch_norm`, `_batch_norm_training` and `_batch_norm_backward`.
#include "kernels/common/error.h"
#include "kernels/vision/batch_norm/batch_norm.h"
#include "ops/core/dense.h"
#include "ops/core/matrices.h"

namespace tk {
namespace {

// An input of shape (batch, channels, ...), and what follows from it for the other tensors.
class Batch {
 public:
  explicit Batch(const Tensor& x) : x_(x) {
    if (x.rank() < 2) {
      reject("x has shape ", x.shape, ", but needs the shape (batch, channels, ...)");
    }
    for (int dim = 2; dim < x.rank(); ++dim) {
      plane_ *= x.shape[dim];
      is_channels_last_ |= x.shape[dim] > 1 && x.shape[1] > 1 && x.strides[1] == 1;
    }
  }

  batch_norm::Extents extents() const {
    if (is_channels_last_) return {x_.shape[0] * plane_, x_.shape[1], 1};
    return {x_.shape[0], x_.shape[1], plane_};
  }

  TkOutput output() const {
    return (is_channels_last_ ? channels_last_output : contiguous_output)(x_.shape, x_.dtype);
  }

  Shape statistics_shape() const { return {2, {2, x_.shape[1]}}; }
  DType statistics_dtype() const { return promote(x_.dtype, DType::kFloat32); }

  // For a parameter's gradient, or a running statistic's next value.
  TkOutput output_like(const Tensor* vector) const {
    return vector ? contiguous_output(vector->shape, vector->dtype) : absent_output(x_.dtype);
  }

  void require_per_channel(const Arguments& arguments, std::initializer_list<int> indices) const {
    for (const int index : indices) {
      const Tensor* vector = arguments.optional_tensor(index);
      if (vector == nullptr) continue;
      if (const Shape wanted{1, {x_.shape[1]}}; !(vector->shape == wanted)) {
        reject(vector->name, " has shape ", vector->shape, ", but needs ", wanted,
               ", a value for each channel of x");
      }
      if (vector->dtype != x_.dtype && vector->dtype != statistics_dtype()) {
        reject(vector->name, " has dtype ", vector->dtype, ", but needs ", x_.dtype,
               ", the dtype of x", is_half(x_.dtype) ? ", or float32" : "");
      }
    }
  }

 private:
  const Tensor& x_;
  int64_t plane_ = 1;
  bool is_channels_last_ = false;
};

batch_norm::PerChannel per_channel(const Tensor* vector) {
  if (vector == nullptr || vector->shape.is_empty()) return {};
  return {vector->data, vector->dtype, vector->strides[0]};
}

batch_norm::Norm describe(const Tensor& x, TkActivation activation, const Tensor& mean,
                          const Tensor& spread, const Tensor* weight, const Tensor* bias) {
  return {
      Batch(x).extents(),  x.dtype,          activation, per_channel(&mean), per_channel(&spread),
      per_channel(weight), per_channel(bias)};
}

template <int kX>
Support supports(const Arguments& arguments, const TkOutput*, const Device&) {
  const Tensor& x = arguments.tensor(kX);
  if (x.dtype == DType::kFloat64) {
    return {kNoBackend, "the batch norm kernels do not compute in float64"};
  }
  if (!batch_norm::is_indexable(Batch(x).extents())) {
    return {kNoBackend, "a channel has about 2^31 values or more, or there are over 2^27 channels"};
  }
  return {kPortable};
}

template <class Problem>
void run(Sequence& sequence, const char* pass, const Problem& problem) {
  const batch_norm::Plan plan = batch_norm::plan(problem, sequence.device());
  [[maybe_unused]] char* scratch = sequence.reserve(plan.scratch_bytes);
  if constexpr (kWithCuda) {
    sequence.launch([&](const Queue& queue) { batch_norm::run(queue, problem, plan, scratch); });
  }
  sequence.report(batch_norm::describe(pass, plan));
}

// Both forward rows start with these.
enum { kX, kRunningMean, kRunningVar, kWeight, kBias };

// `problem` lacks only x and y.
const char* launch_forward(const Call& call, batch_norm::Forward problem) {
  const Tensor& x = call.arguments.tensor(kX);
  const DenseLayout layout(Batch(x).output());
  return Sequence::run(call, [&](Sequence& sequence) {
    problem.x = layout.input(sequence, x).data;
    layout.output(sequence, call.outputs[0], [&](char* y) {
      problem.y = y;
      run(sequence, problem.training ? "training" : "inference", problem);
    });
  });
}

namespace inference {

enum { kEps = kBias + 1, kActivation };
constexpr Parameter kParameters[] = {required("x", TK_TENSOR),
                                     required("running_mean", TK_TENSOR),
                                     required("running_var", TK_TENSOR),
                                     optional("weight", TK_OPTIONAL_TENSOR),
                                     optional("bias", TK_OPTIONAL_TENSOR),
                                     optional_real("eps", 1e-5),
                                     optional("activation", TK_INT)};

void infer(const Arguments& arguments, TkOutput* outputs) {
  const Batch batch(arguments.tensor(kX));
  batch.require_per_channel(arguments, {kRunningMean, kRunningVar, kWeight, kBias});
  arguments.activation(kActivation);
  outputs[0] = batch.output();
}

const char* launch(const Call& call) {
  const Arguments& arguments = call.arguments;
  const batch_norm::Norm norm =
      describe(arguments.tensor(kX), arguments.activation(kActivation),
               arguments.tensor(kRunningMean), arguments.tensor(kRunningVar),
               arguments.optional_tensor(kWeight), arguments.optional_tensor(kBias));
  return launch_forward(call, {norm, nullptr, nullptr, arguments.real(kEps)});
}

}  // namespace inference

// The outputs are y, the batch's mean above its 1 / sqrt(variance + eps), and the running
// statistics' next values.
namespace training {

enum { kMomentum = kBias + 1, kEps, kActivation };
constexpr Parameter kParameters[] = {required("x", TK_TENSOR),
                                     required("running_mean", TK_OPTIONAL_TENSOR),
                                     required("running_var", TK_OPTIONAL_TENSOR),
                                     required("weight", TK_OPTIONAL_TENSOR),
                                     required("bias", TK_OPTIONAL_TENSOR),
                                     required("momentum", TK_FLOAT),
                                     required("eps", TK_FLOAT),
                                     required("activation", TK_INT)};

void infer(const Arguments& arguments, TkOutput* outputs) {
  const Batch batch(arguments.tensor(kX));
  const Tensor *mean = arguments.optional_tensor(kRunningMean),
               *variance = arguments.optional_tensor(kRunningVar);
  if ((mean == nullptr) != (variance == nullptr)) {
    reject(mean ? "running_var" : "running_mean", " is missing, but is needed beside ",
           (mean ? mean : variance)->name);
  }
  batch.require_per_channel(arguments, {kRunningMean, kRunningVar, kWeight, kBias});
  arguments.activation(kActivation);
  outputs[0] = batch.output();
  outputs[1] = contiguous_output(batch.statistics_shape(), batch.statistics_dtype());
  outputs[2] = batch.output_like(mean);
  outputs[3] = batch.output_like(variance);
}

const char* launch(const Call& call) {
  const Arguments& arguments = call.arguments;
  const Tensor& statistics = call.outputs[1];
  const batch_norm::Norm norm =
      describe(arguments.tensor(kX), arguments.activation(kActivation), plane_of(statistics, 0),
               plane_of(statistics, 1), arguments.optional_tensor(kWeight),
               arguments.optional_tensor(kBias));
  const auto running = [&](int input, int output) -> batch_norm::RunningStatistic {
    return {per_channel(arguments.optional_tensor(input)), per_channel(&call.outputs[output])};
  };
  return launch_forward(
      call, {norm, nullptr, nullptr, arguments.real(kEps), true, arguments.real(kMomentum),
             running(kRunningMean, 2), running(kRunningVar, 3)});
}

}  // namespace training

// The outputs are the gradients of x, the weight and the bias.
namespace backward {

enum { kGrad, kX, kStatistics, kWeight, kBias, kActivation, kTraining, kNeedsX };
constexpr Parameter kParameters[] = {
    required("grad", TK_TENSOR),          required("x", TK_TENSOR),
    required("statistics", TK_TENSOR),    required("weight", TK_OPTIONAL_TENSOR),
    required("bias", TK_OPTIONAL_TENSOR), required("activation", TK_INT),
    required("training", TK_BOOL),        required("needs_x", TK_BOOL)};

void infer(const Arguments& arguments, TkOutput* outputs) {
  const Tensor &grad = arguments.tensor(kGrad), &x = arguments.tensor(kX),
               &statistics = arguments.tensor(kStatistics);
  const Batch batch(x);
  require_same_dtype(grad, x);
  if (!(grad.shape == x.shape)) {
    reject("grad has shape ", grad.shape, ", but needs ", x.shape, ", the shape of x");
  }
  if (!(statistics.shape == batch.statistics_shape())) {
    reject("statistics has shape ", statistics.shape, ", but needs ", batch.statistics_shape());
  }
  if (statistics.dtype != batch.statistics_dtype()) {
    reject("statistics has dtype ", statistics.dtype, ", but needs ", batch.statistics_dtype());
  }
  batch.require_per_channel(arguments, {kWeight, kBias});
  arguments.activation(kActivation);
  outputs[0] = arguments.integer(kNeedsX) ? batch.output() : absent_output(x.dtype);
  outputs[1] = batch.output_like(arguments.optional_tensor(kWeight));
  outputs[2] = batch.output_like(arguments.optional_tensor(kBias));
}

const char* launch(const Call& call) {
  const Arguments& arguments = call.arguments;
  const Tensor &x = arguments.tensor(kX), &statistics = arguments.tensor(kStatistics),
               &grad_x = call.outputs[0];
  const batch_norm::Norm norm = describe(
      x, arguments.activation(kActivation), plane_of(statistics, 0), plane_of(statistics, 1),
      arguments.optional_tensor(kWeight), arguments.optional_tensor(kBias));
  const DenseLayout layout(Batch(x).output());
  return Sequence::run(call, [&](Sequence& sequence) {
    const Tensor dense_grad = layout.input(sequence, arguments.tensor(kGrad));
    const Tensor dense_x = layout.input(sequence, x);
    layout.output(sequence, grad_x, [&](char* dense_grad_x) {
      run(sequence, "backward",
          batch_norm::Backward{norm, dense_grad.data, dense_x.data,
                               grad_x.shape.is_empty() ? nullptr : dense_grad_x,
                               per_channel(&call.outputs[1]), per_channel(&call.outputs[2]),
                               arguments.integer(kTraining) != 0});
    });
  });
}

}  // namespace backward

constexpr Op kRows[] = {
    {signature("batch_norm", inference::kParameters, 1), kPortable, inference::infer, supports<kX>,
     inference::launch},
    {signature("_batch_norm_training", training::kParameters, 4), kPortable, training::infer,
     supports<kX>, training::launch},
    {signature("_batch_norm_backward", backward::kParameters, 3), kPortable, backward::infer,
     supports<backward::kX>, backward::launch},
};

const Registration kRegistration(kRows);

}  // namespace
}  // namespace tk
