// The row `linear_cross_entropy`; `_linear_cross_entropy_gradients`, which also returns the float32
// gradients of the rows' summed losses; and `_scale_and_round`, which finishes those.
#include <algorithm>
#include <cfloat>

#include "kernels/common/error.h"
#include "kernels/loss/loss.h"
#include "ops/core/dimensions.h"
#include "ops/core/matrices.h"
#include "ops/core/sequence.h"

namespace tk {
namespace {

// A probability of 1e-5 would be subnormal in float16. The products undo the scale.
constexpr float kFloat16GradientScale = 1 << 14;
// A z-loss takes a row's gradient past 1.
constexpr float kZLossHeadroom = 1 << 6;

PerRow per_row(const Tensor* tensor) {
  if (tensor == nullptr) return {};
  Dimensions<1> loops;
  for (int dim = tensor->rank() - 1; dim >= 0; --dim) {
    loops.wrap({tensor->shape[dim], {tensor->strides[dim]}});
  }
  PerRow values{tensor->data, tensor->dtype, loops.count(), {}, {}};
  for (int dim = 0; dim < values.rank; ++dim) {
    values.sizes[dim] = loops[dim].size;
    values.strides[dim] = loops[dim].strides[0];
  }
  return values;
}

// Each is null unless it is wanted.
struct Gradients {
  const Tensor *x, *weight, *bias;

  bool any() const { return x || weight || bias; }
};

enum { kX, kWeight, kTarget, kBias, kGradLosses };

class Loss {
 public:
  // `first_option` is the position of ignore_index.
  Loss(const Arguments& in, int first_option)
      : x_(in.tensor(kX)),
        weight_(in.tensor(kWeight)),
        target_(in.tensor(kTarget)),
        bias_(in.optional_tensor(kBias)),
        grad_losses_(in.optional_tensor(kGradLosses)),
        ignore_index_(in.integer(first_option)),
        reduction_(in.integer(first_option + 1)),
        label_smoothing_(in.real(first_option + 2)),
        dtype_(in.optional_dtype(first_option + 3).value_or(x_.dtype)),
        logit_scale_(in.real(first_option + 4)),
        softcap_(in.real(first_option + 5)),
        z_loss_(in.real(first_option + 6)) {}

  TkOutput output() const {
    Shape rows = layer_shape(x_, weight_, bias_);
    --rows.rank;
    for (const Tensor* values : {&target_, grad_losses_}) {
      if (values != nullptr && !(values->shape == rows)) {
        reject(values->name, " has shape ", values->shape, ", but needs ", rows,
               " to match x of shape ", x_.shape);
      }
    }
    if (reduction_ < 0 || reduction_ > 2) {
      reject("reduction is ", reduction_, ", but needs 0 (none), 1 (mean) or 2 (sum)");
    }
    if (!(label_smoothing_ >= 0 && label_smoothing_ <= 1)) {
      reject("label_smoothing is ", label_smoothing_, ", but needs to be from 0 to 1");
    }
    if (!(logit_scale_ > 0 && logit_scale_ <= FLT_MAX)) {
      reject("logit_scale is ", logit_scale_, ", but needs to be positive and finite");
    }
    for (const auto& [name, value] : {std::pair{"softcap", softcap_}, {"z_loss", z_loss_}}) {
      if (!(value >= 0 && value <= FLT_MAX)) {
        reject(name, " is ", value, ", but needs to be finite and not negative");
      }
    }
    if (dtype_ != x_.dtype && dtype_ != DType::kFloat32) {
      reject("out_dtype is ", dtype_, ", but needs float32 or ", x_.dtype, ", the dtype of x");
    }
    return contiguous_output(reduction() == Reduction::kNone ? rows : Shape{}, dtype_);
  }

  Support support(const Device& device) const {
    if (x_.dtype == DType::kFloat64) return {kNoBackend, "the loss has no float64 kernel"};
    if (rows() > kMaxGemmExtent) return kExtentRefusal;
    if (softcap_ != 0 && !(softcap_ >= 0x1p-30 && softcap_ <= 0x1p30)) {
      return {kNoBackend, "the kernel needs a softcap from 2^-30 to 2^30"};
    }
    const Support logits = matrix_support(x_.dtype, Chunks(rows(), classes(), features()).step,
                                          std::max(classes(), features()), device);
    if (logits.backend == kNoBackend) return logits;
    return matrix_support(x_.dtype, classes(), features(), device);
  }

  void run(Sequence& sequence, const Tensor& out, const Gradients& gradients) const {
    auto* losses = reserve<RowLoss>(sequence, rows());
    if (rows() > 0) {
      run_chunks(sequence, losses, gradients);
    } else {
      for (const Tensor* gradient : {gradients.weight, gradients.bias}) {
        if (gradient != nullptr) sequence.fill(*gradient, 0);
      }
    }
    sequence.launch([&](const Queue& queue) {
      if constexpr (kWithCuda)
        launch_loss_reduction(queue, losses, rows(), reduction(), per_row(&out));
    });
  }

  int64_t classes() const { return weight_.shape[0]; }
  int64_t features() const { return weight_.shape[1]; }

 private:
  struct Chunk {
    Matrix x, logits;
    Slots slots;
    int64_t first_slot, rows;
    int64_t grain;  // of the numbers of its slots that may be used
  };

  template <class T>
  static T* reserve(Sequence& sequence, int64_t count) {
    return reinterpret_cast<T*>(sequence.reserve(count * sizeof(T)));
  }

  int64_t rows() const { return row_count(x_.shape); }
  Reduction reduction() const { return static_cast<Reduction>(reduction_); }

  // The caller's own weights already hold a loss scale, if one is needed.
  float gradient_scale() const {
    if (x_.dtype != DType::kFloat16 || grad_losses_ != nullptr) return 1;
    return kFloat16GradientScale / (z_loss_ > 0 ? kZLossHeadroom : 1);
  }

  void run_chunks(Sequence& sequence, RowLoss* losses, const Gradients& gradients) const {
    const Chunks chunks(rows(), classes(), gradients.weight != nullptr ? features() : 0);
    const bool skips = sequence.is_on_hopper_kernels();
    const Matrix x = sequence.input_rows(x_);
    const auto temporary = [&](int64_t columns) {
      return output_rows(sequence.temporary({2, {chunks.step, columns}}, x_.dtype));
    };
    const Matrix gathered = temporary(features()), logits = temporary(classes());
    // The bias's gradient comes from the weight's product, of which one column will do.
    std::optional<Tensor> weight_gradient;
    if (gradients.weight != nullptr) {
      weight_gradient = *gradients.weight;
    } else if (gradients.bias != nullptr) {
      weight_gradient = sequence.temporary({2, {classes(), 1}}, DType::kFloat32);
    }
    const Slots slots{reserve<int>(sequence, rows()), reserve<int>(sequence, chunks.count())};
    const SlotAssignment assignment{chunks,        skips, per_row(&target_),
                                    ignore_index_, slots, reserve<int>(sequence, rows()),
                                    losses};
    sequence.launch([&](const Queue& queue) {
      if constexpr (kWithCuda) launch_slot_assignment(queue, assignment);
    });

    for (int64_t i = 0; i < chunks.count(); ++i) {
      const int64_t first = i * chunks.step, grain = skips && i == 0 ? chunks.grain : chunks.step;
      const Chunk chunk{gathered, logits,         {slots.sources + first, slots.used + i},
                        first,    chunks.size(i), grain};
      sequence.launch([&](const Queue& queue) {
        if constexpr (kWithCuda)
          launch_gather(queue, {chunk.slots, x, gathered, features()}, chunk.rows);
      });
      find_losses(sequence, chunk, losses, gradients.any());
      if (gradients.x) find_input_gradient(sequence, chunk, *gradients.x);
      if (weight_gradient) add_weight_gradient(sequence, chunk, *weight_gradient, gradients.bias);
    }
    if (gradients.x == nullptr) return;
    sequence.launch([&](const Queue& queue) {
      if constexpr (kWithCuda) {
        launch_return(queue, slots.sources, output_rows(*gradients.x), rows(), features());
      }
    });
  }

  // Launches product(rows) for each number of rows that the chunk may have. At most one runs.
  template <class Product>
  static void multiply(Sequence& sequence, const Chunk& chunk, Product&& product) {
    for (int64_t end = chunk.grain; end < chunk.rows + chunk.grain; end += chunk.grain) {
      const int rows = std::min(end, chunk.rows);
      GemmProblem problem = product(rows);
      const bool always_runs = chunk.first_slot == 0 && chunk.grain >= chunk.rows;
      if (!always_runs) problem.condition = {chunk.slots.used, rows};
      sequence.multiply(problem);
    }
  }

  void find_losses(Sequence& sequence, const Chunk& chunk, RowLoss* losses,
                   bool writes_gradient) const {
    multiply(sequence, chunk, [&](int64_t rows) {
      GemmProblem problem =
          product_of(chunk.x, *view_rows(weight_), chunk.logits, rows, classes(), features());
      problem.epilogue.bias = bias_row(bias_);
      problem.epilogue.out_is_padded = true;
      return problem;
    });
    sequence.launch([&](const Queue& queue) {
      if constexpr (kWithCuda) {
        launch_cross_entropy(
            queue, {chunk.logits.data, x_.dtype, chunk.logits.row_stride, chunk.slots, chunk.rows,
                    static_cast<int>(classes()), per_row(&target_), sequence.asserts(),
                    static_cast<float>(label_smoothing_), static_cast<float>(logit_scale_),
                    static_cast<float>(softcap_), static_cast<float>(z_loss_), writes_gradient,
                    gradient_scale(), per_row(grad_losses_), losses});
      }
    });
  }

  void find_input_gradient(Sequence& sequence, const Chunk& chunk, const Tensor& out) const {
    multiply(sequence, chunk, [&](int64_t rows) {
      GemmProblem problem =
          product_of(chunk.logits, transposed(*view_rows(weight_)),
                     moved(output_rows(out), chunk.first_slot, 0), rows, features(), classes());
      problem.epilogue.alpha = logit_scale_ / gradient_scale();
      return problem;
    });
  }

  void add_weight_gradient(Sequence& sequence, const Chunk& chunk, const Tensor& out,
                           const Tensor* bias) const {
    const bool accumulates = chunk.first_slot > 0;
    multiply(sequence, chunk, [&](int64_t rows) {
      GemmProblem problem = weight_gradient(chunk.logits, chunk.x, out, rows);
      problem.epilogue.alpha = logit_scale_ / gradient_scale();
      if (accumulates) problem.epilogue.addend = problem.epilogue.out;
      if (bias != nullptr) {
        problem.row_sums = {bias->data, bias->dtype, bias->strides[0], problem.row_sums.of_b,
                            accumulates};
      }
      return problem;
    });
  }

  const Tensor &x_, &weight_, &target_;
  const Tensor *bias_, *grad_losses_;
  int64_t ignore_index_, reduction_;
  double label_smoothing_;
  DType dtype_;
  double logit_scale_, softcap_, z_loss_;
};

const char* run(const Call& call, const Loss& loss, const Gradients& gradients) {
  Sequence::run(call, [&](Sequence& sequence) { loss.run(sequence, call.outputs[0], gradients); });
  return call.backend == kHopper ? "cross_entropy" : "cublaslt and cross_entropy";
}

namespace value {

constexpr int kFirstOption = 4;
constexpr Parameter kParameters[] = {required("x", TK_TENSOR),
                                     required("weight", TK_TENSOR),
                                     required("target", TK_TENSOR).holding(Holds::kClasses),
                                     optional("bias", TK_OPTIONAL_TENSOR),
                                     optional_integer("ignore_index", -100),
                                     optional_integer("reduction", 1),
                                     optional_real("label_smoothing", 0),
                                     optional("out_dtype", TK_OPTIONAL_DTYPE),
                                     optional_real("logit_scale", 1).appended(),
                                     optional("softcap", TK_FLOAT).appended(),
                                     optional("z_loss", TK_FLOAT).appended()};

void infer(const Arguments& in, TkOutput* outputs) { outputs[0] = Loss(in, kFirstOption).output(); }

Support supports(const Arguments& in, const TkOutput*, const Device& device) {
  return Loss(in, kFirstOption).support(device);
}

const char* launch(const Call& call) { return run(call, {call.arguments, kFirstOption}, {}); }

}  // namespace value

namespace gradients {

enum { kFirstOption = 5, kNeedsX = 12, kNeedsWeight, kNeedsBias, kTransposed };
constexpr Parameter kParameters[] = {required("x", TK_TENSOR),
                                     required("weight", TK_TENSOR),
                                     required("target", TK_TENSOR).holding(Holds::kClasses),
                                     required("bias", TK_OPTIONAL_TENSOR),
                                     required("grad_losses", TK_OPTIONAL_TENSOR),
                                     required("ignore_index", TK_INT),
                                     required("reduction", TK_INT),
                                     required("label_smoothing", TK_FLOAT),
                                     required("out_dtype", TK_OPTIONAL_DTYPE),
                                     required("logit_scale", TK_FLOAT),
                                     required("softcap", TK_FLOAT),
                                     required("z_loss", TK_FLOAT),
                                     required("needs_x", TK_BOOL),
                                     required("needs_weight", TK_BOOL),
                                     required("needs_bias", TK_BOOL),
                                     required("transposed", TK_BOOL)};

void infer(const Arguments& in, TkOutput* outputs) {
  const Loss loss(in, kFirstOption);
  const Tensor& x = in.tensor(kX);
  const DType dtype = promote(x.dtype, DType::kFloat32);
  outputs[0] = loss.output();
  outputs[1] = contiguous_output(x.shape, dtype);
  outputs[2] = weight_output(loss.classes(), loss.features(), dtype, in.integer(kTransposed));
  outputs[3] = contiguous_output({1, {loss.classes()}}, dtype);
  for (int i = 0; i < 3; ++i) {
    if (!in.integer(kNeedsX + i)) outputs[1 + i] = absent_output(dtype);
  }
}

Support supports(const Arguments& in, const TkOutput*, const Device& device) {
  const Loss loss(in, kFirstOption);
  if (loss.features() == 0) return {kNoBackend, "x has no features"};
  return loss.support(device);
}

const char* launch(const Call& call) {
  const auto wanted = [&](int i) {
    return call.arguments.integer(kNeedsX + i) ? &call.outputs[1 + i] : nullptr;
  };
  return run(call, {call.arguments, kFirstOption}, {wanted(0), wanted(1), wanted(2)});
}

}  // namespace gradients

namespace scale {

enum { kValues, kScale, kDType };
constexpr Parameter kParameters[] = {required("values", TK_TENSOR),
                                     required("scale", TK_OPTIONAL_TENSOR),
                                     required("dtype", TK_OPTIONAL_DTYPE)};

void infer(const Arguments& in, TkOutput* outputs) {
  Tensor model = in.tensor(kValues);
  if (const Tensor* scale = in.optional_tensor(kScale)) {
    require_same_dtype(*scale, model);
    if (scale->rank() != 0) reject("scale has shape ", scale->shape, ", but needs to be a scalar");
  }
  model.dtype = in.optional_dtype(kDType).value_or(model.dtype);
  outputs[0] = elementwise_output({&model});
}

bool has_strides(const Tensor& tensor, const int64_t* strides) {
  for (int dim = 0; dim < tensor.rank(); ++dim) {
    if (tensor.shape[dim] > 1 && tensor.strides[dim] != strides[dim]) return false;
  }
  return true;
}

Support supports(const Arguments& in, const TkOutput* outputs, const Device&) {
  const Tensor& values = in.tensor(kValues);
  if (values.dtype != DType::kFloat32 || in.optional_dtype(kDType) == DType::kFloat64 ||
      !(values.shape.is_empty() || has_strides(values, outputs[0].strides))) {
    return {kNoBackend, "the kernel takes dense float32 values, and does not widen them"};
  }
  return {kPortable};
}

const char* launch(const Call& call) {
  const Tensor &values = call.arguments.tensor(kValues), &out = call.outputs[0];
  if (!has_strides(out, values.strides)) reject("out needs the strides of values");
  if constexpr (kWithCuda) {
    const Tensor* scale = call.arguments.optional_tensor(kScale);
    launch_scale_and_round(call.queue, reinterpret_cast<const float*>(values.data),
                           scale ? reinterpret_cast<const float*>(scale->data) : nullptr, out.data,
                           out.dtype, row_count(out.shape) * out.shape.from_end(0));
  }
  return "scale_and_round";
}

}  // namespace scale

constexpr Op kRows[] = {
    {signature("linear_cross_entropy", value::kParameters, 1), kHopper | kCublasLt, value::infer,
     value::supports, value::launch},
    {signature("_linear_cross_entropy_gradients", gradients::kParameters, 4), kHopper,
     gradients::infer, gradients::supports, gradients::launch},
    {signature("_scale_and_round", scale::kParameters, 1), kPortable, scale::infer, scale::supports,
     scale::launch},
};

const Registration kRegistration(kRows);

}  // namespace
}  // namespace tk
