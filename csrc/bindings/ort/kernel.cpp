#include "bindings/ort/kernel.h"

#include "bindings/ort/convert.h"
#include "bindings/ort/scratch.h"
#include "ops/core/binding_api.h"

namespace tk::ort {
namespace {

// `cause` is what ONNX Runtime said when the core called back into it.
void raise_on(TkStatus status, const std::string& cause = {}) {
  if (status == TK_OK) return;
  throw Error(status == TK_INVALID_ARGUMENT ? ErrorCode::kInvalidArgument
              : status == TK_UNSUPPORTED    ? ErrorCode::kNotImplemented
                                            : ErrorCode::kFail,
              tk_last_error() + (cause.empty() ? "" : ": " + cause));
}

void run_on_host(const Runtime& ort, KernelContext* context, const TkOp& op,
                 const TkValue* arguments, const DLTensor* outputs) {
  struct Pool {
    const Runtime& ort;
    KernelContext* context;
  } pool{ort, context};
  const HostThreads threads{
      [](void* state, size_t count, void (*task)(void*, size_t), void* task_state) {
        const auto& [ort, context] = *static_cast<Pool*>(state);
        ort.check(ort.KernelContext_ParallelFor(context, task, count, 0, task_state));
      },
      &pool};
  raise_on(tk_private_run_on_host(&op, arguments, outputs, &threads));
}

void run_on_gpu(const Runtime& ort, KernelContext* context, const TkOp& op,
                const TkValue* arguments, const DLTensor* outputs, const Value* first_output) {
  Scratch scratch(ort, context, first_output);
  TkContext call{nullptr, Scratch::allocate, &scratch, 0};
  ort.check(ort.KernelContext_GetGPUComputeStream(context, &call.stream));
  // The provider returns the flag in place of a pointer.
  void* uses_tf32 = nullptr;
  ort.check(
      ort.KernelContext_GetResource(context, kCudaResourceVersion, kCudaUsesTf32, &uses_tf32));
  call.allow_tf32 = uses_tf32 != nullptr;

  const TkStatus status = tk_run(&op, arguments, outputs, &call);
  raise_on(status, scratch.failure());
}

}  // namespace

Kernel::Kernel(const Runtime& ort, const TkOp& op, DLDeviceType device, const KernelInfo* node)
    : ort_(ort), op_(op), device_(device), subject_(subject_of(ort, node)) {
  size_t most_inputs = 0;
  for (int i = 0; i < op.parameter_count; ++i) {
    if (is_input(op.parameters[i])) {
      ++most_inputs;
    } else {
      attributes_[i] = read_attribute(ort, node, op.parameters[i]);
    }
  }
  size_t inputs = 0, outputs = 0;
  ort.check(ort.KernelInfo_GetInputCount(node, &inputs));
  ort.check(ort.KernelInfo_GetOutputCount(node, &outputs));
  if (inputs > most_inputs || outputs != static_cast<size_t>(op.output_count)) {
    throw Error(ErrorCode::kInvalidArgument,
                "it has " + std::to_string(inputs) + " inputs and " + std::to_string(outputs) +
                    " outputs, but needs at most " + std::to_string(most_inputs) + " and exactly " +
                    std::to_string(op.output_count));
  }
}

std::string Kernel::subject_of(const Runtime& ort, const KernelInfo* node) {
  size_t size = 0;
  ort.check(ort.KernelInfo_GetNodeName(node, nullptr, &size));
  std::string name(size, '\0');
  ort.check(ort.KernelInfo_GetNodeName(node, name.data(), &size));
  return std::string("torch_kernels node '") + name.c_str() + "'";
}

Status* Kernel::compute(KernelContext* context) const noexcept {
  return ort_.guarded(subject_, [&] { run(context); });
}

void Kernel::run(KernelContext* context) const {
  size_t input_count = 0;
  ort_.check(ort_.KernelContext_GetInputCount(context, &input_count));
  std::array<TkValue, TK_MAX_ARGUMENTS> arguments = attributes_;
  TensorView inputs[TK_MAX_ARGUMENTS];
  size_t input = 0;
  for (int i = 0; i < op_.parameter_count && input < input_count; ++i) {
    if (!is_input(op_.parameters[i])) continue;
    const Value* value = nullptr;
    ort_.check(ort_.KernelContext_GetInput(context, input++, &value));
    if (value == nullptr) continue;
    arguments[i].tensor = inputs[i].describe(ort_, value, device_, op_.parameters[i].name);
  }

  TkPlan plan;
  raise_on(tk_plan(&op_, arguments.data(), &plan));
  Value* values[TK_MAX_OUTPUTS] = {};
  TensorView views[TK_MAX_OUTPUTS];
  DLTensor outputs[TK_MAX_OUTPUTS];
  for (int i = 0; i < op_.output_count; ++i) {
    const TkOutput& wanted = plan.outputs[i];
    ort_.check(ort_.KernelContext_GetOutput(context, i, wanted.shape, wanted.ndim, &values[i]));
    if (values[i] == nullptr) throw Error(ErrorCode::kInvalidArgument, "an output has no name");
    outputs[i] = *views[i].describe(ort_, values[i], device_, "out");
  }

  if (device_ == kDLCPU) {
    run_on_host(ort_, context, op_, arguments.data(), outputs);
  } else {
    run_on_gpu(ort_, context, op_, arguments.data(), outputs, values[0]);
  }
}

}  // namespace tk::ort
