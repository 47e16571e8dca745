// Registers each row of the op table as the op `TorchKernels<Name>`, or
// `TorchKernelsPrivate<Name>`. It ships as source, because TensorFlow's C++ ABI changes with each
// release.
//
// Tensors are inputs, and the other parameters attributes. What is optional is a list of at most
// one. A graph needs its dtypes before it has shapes, so the outputs are a list of the types
// `Tout`.
#include <tensorflow/core/framework/op.h>
#include <tensorflow/core/framework/op_kernel.h>
#include <tensorflow/core/framework/shape_inference.h>
#include <tensorflow/core/platform/tensor_float_32_utils.h>
#include <tensorflow/core/platform/threadpool.h>
#include <xla/stream_executor/stream.h>
#include <xla/stream_executor/stream_executor.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <optional>
#include <string>
#include <vector>

#include "ops/core/binding_api.h"

namespace tk::tf {
namespace {

using namespace tensorflow;
using absl::Status;
using absl::StrCat;
using shape_inference::InferenceContext;

constexpr int64_t kUnknown = InferenceContext::kUnknownDim;

// The core decides which of them an argument may have.
constexpr std::pair<DataType, DLDataType> kDTypes[] = {
    {DT_HALF, {kDLFloat, 16, 1}},  {DT_BFLOAT16, {kDLBfloat, 16, 1}},
    {DT_FLOAT, {kDLFloat, 32, 1}}, {DT_DOUBLE, {kDLFloat, 64, 1}},
    {DT_INT32, {kDLInt, 32, 1}},   {DT_INT64, {kDLInt, 64, 1}},
    {DT_BOOL, {kDLBool, 8, 1}},    {DT_FLOAT8_E4M3FN, {kDLFloat8_e4m3fn, 8, 1}},
    {DT_UINT8, {kDLUInt, 8, 1}},   {DT_INT8, {kDLInt, 8, 1}},
};

std::optional<DLDataType> to_dlpack(DataType type) {
  for (const auto& [known, dtype] : kDTypes) {
    if (known == type) return dtype;
  }
  return std::nullopt;
}

DataType from_dlpack(DLDataType dtype) {
  for (const auto& [type, known] : kDTypes) {
    if (known.code == dtype.code && known.bits == dtype.bits) return type;
  }
  return DT_INVALID;
}

bool is_input(const TkParameter& parameter) {
  return parameter.kind == TK_TENSOR || parameter.kind == TK_OPTIONAL_TENSOR;
}

std::string type_name(const TkOp& op) {
  std::string name = op.name[0] == '_' ? "TorchKernelsPrivate" : "TorchKernels";
  for (const char* c = op.name; *c != '\0'; ++c) {
    if (*c != '_') name += c == op.name || c[-1] == '_' ? static_cast<char>(std::toupper(*c)) : *c;
  }
  return name;
}

Status to_status(TkStatus status, absl::string_view more = "") {
  if (status == TK_OK) return absl::OkStatus();
  using absl::StatusCode;
  return Status(status == TK_INVALID_ARGUMENT ? StatusCode::kInvalidArgument
                : status == TK_UNSUPPORTED    ? StatusCode::kUnimplemented
                : status == TK_OUT_OF_MEMORY  ? StatusCode::kResourceExhausted
                                              : StatusCode::kInternal,
                StrCat(tk_last_error(), more));
}

// A call, with the shapes that its descriptors point to. A size may be kUnknown until it is run.
struct Call {
  struct Input {
    int parameter;
    DLTensor tensor;
    absl::InlinedVector<int64_t, 6> shape;
  };

  // Valid until the call is copied or changed.
  const TkValue* arguments() {
    for (auto& [parameter, tensor, shape] : inputs) {
      tensor.ndim = static_cast<int32_t>(shape.size());
      tensor.shape = shape.data();
      values[parameter].tensor = &tensor;
    }
    return values.data();
  }

  const TkOp* op;
  std::array<TkValue, TK_MAX_ARGUMENTS> values{};
  std::vector<Input> inputs;  // in the node's order
};

// `node` is an InferenceContext or an OpKernelConstruction.
template <class T, class Node>
Status read(const Node& node, const TkOp& op, const TkParameter& parameter, std::optional<T>& out) {
  const std::string name = StrCat(is_input(parameter) ? "T_" : "", parameter.name);
  if (parameter.kind == TK_TENSOR || parameter.kind == TK_FLOAT) {
    return node.GetAttr(name, &out.emplace());
  }
  std::vector<T> list;
  TF_RETURN_IF_ERROR(node.GetAttr(name, &list));
  if (list.size() > 1) {
    return absl::InvalidArgumentError(StrCat(op.name, ": ", parameter.name, " is a list of ",
                                             list.size(), ", but needs at most one element"));
  }
  out = list.empty() ? std::nullopt : std::optional(list[0]);
  return absl::OkStatus();
}

// Fills in all but the inputs' shapes and memory.
template <class Node>
Status read_attributes(const Node& node, Call& call) {
  const TkOp& op = *call.op;
  for (int i = 0; i < op.parameter_count; ++i) {
    const TkParameter& parameter = op.parameters[i];
    TkValue& value = call.values[i];
    if (parameter.kind == TK_INT) {
      TF_RETURN_IF_ERROR(node.GetAttr(parameter.name, &value.integer));
    } else if (parameter.kind == TK_BOOL) {
      bool flag = false;
      TF_RETURN_IF_ERROR(node.GetAttr(parameter.name, &flag));
      value.integer = flag;
    } else if (parameter.kind == TK_FLOAT || parameter.kind == TK_OPTIONAL_FLOAT) {
      std::optional<float> real;
      TF_RETURN_IF_ERROR(read(node, op, parameter, real));
      value = real ? TkValue{.real = *real} : TkValue{.integer = TK_ABSENT_FLOAT};
    } else {
      std::optional<DataType> type;
      TF_RETURN_IF_ERROR(read(node, op, parameter, type));
      if (!type) continue;
      const std::optional<DLDataType> dtype = to_dlpack(*type);
      if (!dtype) {
        return absl::InvalidArgumentError(StrCat(op.name, ": ", parameter.name, " has dtype ",
                                                 DataTypeString(*type), ", which no op takes"));
      }
      if (is_input(parameter)) {
        call.inputs.push_back({i, {nullptr, {kDLCPU, 0}, 0, *dtype}});
      } else {
        value.dtype = *dtype;
      }
    }
  }
  return absl::OkStatus();
}

Status check_output_count(const TkOp& op, int count) {
  if (count == op.output_count) return absl::OkStatus();
  return absl::InvalidArgumentError(
      StrCat(op.name, ": Tout has ", count, " dtypes, but needs ", op.output_count));
}

// The core plans only with numbers, so unknown sizes are given stand-ins.
class Probe {
 public:
  explicit Probe(Call& call) : call_(call) {
    for (Call::Input& input : call.inputs) {
      for (int64_t& size : input.shape) {
        if (size == kUnknown) {
          unknowns_.push_back(&size);
        } else {
          candidates_.push_back(size);
        }
      }
    }
  }

  bool has_unknowns() const { return !unknowns_.empty(); }

  // The outputs, with kUnknown for each size that may depend on an unknown one. Empty if no
  // stand-ins fit, as when the call is wrong.
  std::optional<TkPlan> outputs() {
    std::optional<TkPlan> common = plan(kSmall);
    if (common && !has_unknowns()) return common;
    if (common && merge(*common, plan(kLarge))) {
      // One at a time, or a difference of two would look constant. Those that are tied refuse.
      for (int64_t* unknown : unknowns_) {
        for (const int64_t size : {int64_t{1}, kLarge, kHuge}) {
          merge(*common, plan(kSmall, unknown, size));
        }
      }
      return common;
    }
    // An unknown size has to match a known one. That leaves the ranks and the dtypes.
    for (size_t i = 0; i < candidates_.size() && !common; ++i) common = plan(candidates_[i]);
    for (int i = 0; common && i < call_.op->output_count; ++i) {
      std::fill_n(common->outputs[i].shape, common->outputs[i].ndim, kUnknown);
    }
    return common;
  }

 private:
  static constexpr int64_t kSmall = 128, kLarge = 384, kHuge = 1 << 20;

  std::optional<TkPlan> plan(int64_t size, int64_t* exception = nullptr, int64_t its_size = 0) {
    for (int64_t* unknown : unknowns_) *unknown = unknown == exception ? its_size : size;
    TkPlan plan;
    if (tk_plan(call_.op, call_.arguments(), &plan) != TK_OK) return std::nullopt;
    return plan;
  }

  bool merge(TkPlan& common, const std::optional<TkPlan>& other) const {
    for (int i = 0; other && i < call_.op->output_count; ++i) {
      TkOutput& output = common.outputs[i];
      for (int dim = 0; dim < output.ndim; ++dim) {
        if (output.shape[dim] != other->outputs[i].shape[dim]) output.shape[dim] = kUnknown;
      }
    }
    return other.has_value();
  }

  Call& call_;
  std::vector<int64_t*> unknowns_;
  std::vector<int64_t> candidates_{1};
};

Status infer_shapes(const TkOp& op, InferenceContext* context) {
  Call call{&op};
  TF_RETURN_IF_ERROR(read_attributes(*context, call));
  TF_RETURN_IF_ERROR(check_output_count(op, context->num_outputs()));
  for (int i = 0; i < op.output_count; ++i) context->set_output(i, context->UnknownShape());
  for (int i = 0; i < context->num_inputs(); ++i) {
    const auto shape = context->input(i);
    if (!context->RankKnown(shape)) return absl::OkStatus();
    for (int dim = 0; dim < context->Rank(shape); ++dim) {
      call.inputs[i].shape.push_back(context->Value(context->Dim(shape, dim)));
    }
  }

  Probe probe(call);
  const std::optional<TkPlan> plan = probe.outputs();
  // With unknown sizes the stand-ins may be at fault, so the kernel judges.
  if (!plan) return to_status(probe.has_unknowns() ? TK_OK : TK_INVALID_ARGUMENT);
  for (int i = 0; i < op.output_count; ++i) {
    const TkOutput& output = plan->outputs[i];
    std::vector<shape_inference::DimensionHandle> sizes;
    for (int dim = 0; dim < output.ndim; ++dim)
      sizes.push_back(context->MakeDim(output.shape[dim]));
    context->set_output(i, context->MakeShape(sizes));
  }
  return absl::OkStatus();
}

class Kernel : public OpKernel {
 public:
  Kernel(OpKernelConstruction* node, const TkOp& op)
      : OpKernel(node), attributes_{&op}, is_on_gpu_(node->device_type() == DEVICE_GPU) {
    OP_REQUIRES_OK(node, read_attributes(*node, attributes_));
    OP_REQUIRES_OK(node, check_output_count(op, node->num_outputs()));
  }

  void Compute(OpKernelContext* context) override { OP_REQUIRES_OK(context, run(context)); }

 private:
  Status run(OpKernelContext* context) const {
    Call call = attributes_;
    const TkOp& op = *call.op;
    auto* stream = is_on_gpu_ ? context->op_device_context()->stream() : nullptr;
    const DLDevice device =
        is_on_gpu_ ? DLDevice{kDLCUDA, stream->parent()->device_ordinal()} : DLDevice{kDLCPU, 0};
    for (int i = 0; i < context->num_inputs(); ++i) {
      const tensorflow::Tensor& input = context->input(i);
      auto& [parameter, tensor, shape] = call.inputs[i];
      tensor.data = input.data();
      tensor.device = device;
      for (int dim = 0; dim < input.dims(); ++dim) shape.push_back(input.dim_size(dim));
    }

    const TkValue* arguments = call.arguments();
    TkPlan plan;
    TF_RETURN_IF_ERROR(to_status(tk_plan(&op, arguments, &plan)));
    DLTensor outputs[TK_MAX_OUTPUTS];
    bool has_elements = false;
    for (int i = 0; i < op.output_count; ++i) {
      TkOutput& wanted = plan.outputs[i];
      if (const DataType type = from_dlpack(wanted.dtype); type != output_type(i)) {
        return absl::InvalidArgumentError(
            StrCat(op.name, ": output ", i, " has dtype ", DataTypeString(type), ", but Tout says ",
                   DataTypeString(output_type(i)),
                   ". If torch_kernels.tensorflow chose it, give the inputs static shapes"));
      }
      TensorShape shape;
      TF_RETURN_IF_ERROR(TensorShapeUtils::MakeShape(wanted.shape, wanted.ndim, &shape));
      tensorflow::Tensor* output = nullptr;
      TF_RETURN_IF_ERROR(context->allocate_output(i, shape, &output));
      outputs[i] = {output->data(), device, wanted.ndim, wanted.dtype, wanted.shape};
      has_elements |= shape.num_elements() > 0;
    }

    if (!has_elements) return absl::OkStatus();
    if (!is_on_gpu_) return run_on_host(context, op, arguments, outputs);
    return run_on_gpu(context, op, arguments, outputs, stream->platform_specific_handle().stream);
  }

  static Status run_on_host(OpKernelContext* context, const TkOp& op, const TkValue* arguments,
                            const DLTensor* outputs) {
    if (!tk_private_has_host_kernel(&op)) {
      const char* reason = tk_cuda_unavailable_reason();
      return absl::UnimplementedError(
          StrCat(op.name, ": TensorFlow placed it on the CPU, but it needs a GPU",
                 reason ? ": " : "", reason ? reason : ""));
    }
    const HostThreads threads{
        [](void* pool, size_t count, void (*task)(void*, size_t), void* state) {
          using Pool = thread::ThreadPool;
          static_cast<Pool*>(pool)->ParallelFor(count, Pool::SchedulingParams::Fixed(1),
                                                [&](int64_t first, int64_t end) {
                                                  for (int64_t i = first; i < end; ++i)
                                                    task(state, i);
                                                });
        },
        context->device()->tensorflow_cpu_worker_threads()->workers};
    return to_status(tk_private_run_on_host(&op, arguments, outputs, &threads));
  }

  static Status run_on_gpu(OpKernelContext* context, const TkOp& op, const TkValue* arguments,
                           const DLTensor* outputs, void* stream) {
    // The allocator reuses memory in stream order, so this is returned once the work is queued.
    struct Scratch {
      OpKernelContext* context;
      tensorflow::Tensor memory;
      Status status;
    } scratch{context};
    const auto allocate = [](void* state, size_t bytes) -> void* {
      constexpr uintptr_t kSlack = 255;  // TensorFlow promises less alignment than the core needs
      auto& [context, memory, status] = *static_cast<Scratch*>(state);
      status = context->allocate_temp(DT_UINT8, {static_cast<int64_t>(bytes + kSlack)}, &memory);
      if (!status.ok()) return nullptr;
      return reinterpret_cast<void*>((reinterpret_cast<uintptr_t>(memory.data()) + kSlack) &
                                     ~kSlack);
    };
    const TkContext own{stream, allocate, &scratch, tensor_float_32_execution_enabled()};
    const TkStatus status = tk_run(&op, arguments, outputs, &own);
    return to_status(status, scratch.status.ok() ? "" : StrCat(": ", scratch.status.message()));
  }

  Call attributes_;
  bool is_on_gpu_;
};

OpKernel* create_kernel(OpKernelConstruction* node) {
  int row = 0;
  while (type_name(whole_op_at(row)) != node->def().op()) ++row;
  return new Kernel(node, whole_op_at(row));
}

OpDefBuilder define(const TkOp& op) {
  const auto attribute = [](const std::string& spec, bool has_default, absl::string_view text) {
    return has_default ? StrCat(spec, " = ", text) : spec;
  };

  OpDefBuilder builder(type_name(op));
  for (int i = 0; i < op.parameter_count; ++i) {
    const auto& [name, kind, has_default, value] = op.parameters[i];
    if (is_input(op.parameters[i])) builder.Input(StrCat(name, ": T_", name));
    switch (kind) {
      case TK_TENSOR:
        builder.Attr(StrCat("T_", name, ": type"));
        break;
      case TK_OPTIONAL_TENSOR:
        builder.Attr(StrCat("T_", name, ": list(type) >= 0 = []"));
        break;
      case TK_OPTIONAL_DTYPE:
        builder.Attr(StrCat(name, ": list(type) = []"));
        break;
      case TK_OPTIONAL_FLOAT:
        builder.Attr(StrCat(name, ": list(float) = []"));
        break;
      case TK_FLOAT:
        builder.Attr(attribute(StrCat(name, ": float"), has_default, StrCat(value.real)));
        break;
      case TK_INT:
        builder.Attr(attribute(StrCat(name, ": int"), has_default, StrCat(value.integer)));
        break;
      case TK_BOOL:
        builder.Attr(
            attribute(StrCat(name, ": bool"), has_default, value.integer ? "true" : "false"));
    }
  }
  builder.Output("outputs: Tout").Attr("Tout: list(type)");
  return builder.SetShapeFn([&op](InferenceContext* context) { return infer_shapes(op, context); });
}

[[maybe_unused]] const bool registered = [] {
  for (int row = 0; row < tk_op_count(); ++row) {
    const TkOp& op = whole_op_at(row);
    OpRegistry::Global()->Register(
        [builder = define(op)](OpRegistrationData* data) { return builder.Finalize(data); });
    // On both devices, so that a call that cannot run is told why.
    for (const char* device : {DEVICE_CPU, DEVICE_GPU}) {
      kernel_factory::OpKernelRegistrar(
          KernelDefBuilder(type_name(op).c_str()).Device(device).Build(), "tk::tf::Kernel",
          create_kernel);
    }
  }
  return true;
}();

}  // namespace
}  // namespace tk::tf

// Writes the `Tout` of a call whose unknown sizes are -1. It leaves `types` alone if it cannot
// tell.
extern "C" TK_API void tk_tensorflow_output_types(const TkOp* op, const TkValue* values,
                                                  int32_t* types) {
  using namespace tk::tf;
  Call call{op};
  for (int i = 0; i < op->parameter_count; ++i) {
    call.values[i] = values[i];
    if (const DLTensor* tensor = is_input(op->parameters[i]) ? values[i].tensor : nullptr) {
      call.inputs.push_back({i, *tensor, {tensor->shape, tensor->shape + tensor->ndim}});
    }
  }
  if (const std::optional<TkPlan> plan = Probe(call).outputs()) {
    for (int i = 0; i < op->output_count; ++i) types[i] = from_dlpack(plan->outputs[i].dtype);
  }
}
