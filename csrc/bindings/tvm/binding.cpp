// Registers each row of the op table as the global packed function `torch_kernels.<name>`, which
// takes the op's parameters and then its outputs. The last parameters may be left to their
// defaults, so a saved library outlives those that are appended. An op that updates an argument
// returns its first output, so that Relax can order what reads it after the write.
//
// tvm-ffi's own functions are left to the process, which has loaded them before this library.
#include <tvm/ffi/extra/c_env_api.h>

#include <algorithm>

#include "bindings/tvm/capture.h"
#include "bindings/tvm/convert.h"
#include "ops/core/binding_api.h"

#if TK_WITH_CUDA
#include <torch_kernels/detail/call.h>
#endif

namespace tk::tvm {
namespace {

void raise_on(TkStatus status) {
  if (status == TK_OK) return;
  throw Error(status == TK_INVALID_ARGUMENT ? "ValueError" : "RuntimeError", tk_last_error());
}

#if TK_WITH_CUDA
// TVM's own workspaces know no streams, so scratch memory comes from the C++ API's pools.
void run_on_gpu(const TkOp& op, const TkValue* values, const DLTensor* outputs, int device) {
  using namespace torch_kernels;
  // TVM's own kernels, too, leave their device current.
  cudaError_t status = detail::record(cudaSetDevice(device), "select the tensors' device");
  TkStatus outcome = TK_OK;
  if (status == cudaSuccess) {
    const auto stream = static_cast<cudaStream_t>(TVMFFIEnvGetStream(kDLCUDA, device));
    status = detail::call(stream, [&](const TkContext& context, DLDevice) {
      LentScratch scratch;
      const TkContext own = scratch.in_place_of(context, device);
      return outcome = tk_run(&op, values, outputs, &own);
    });
  }
  if (outcome != TK_OUT_OF_MEMORY) raise_on(outcome);
  if (status != cudaSuccess)
    throw Error("RuntimeError", std::string(op.name) + ": " + last_error());
}
#endif

const TkOp& op_for(const TkOp& op, int count) {
  const TkOp* shorter = tk_op_with_parameters(&op, std::max(count - op.output_count, 0));
  if (shorter == nullptr) {
    std::string names;
    for (int i = 0; i < op.parameter_count; ++i) names += std::string(op.parameters[i].name) + ", ";
    throw Error("TypeError", std::string(op.name) + ": got " + std::to_string(count) +
                                 " arguments, but needs " + names + "and then " +
                                 std::to_string(op.output_count) + " to write to");
  }
  return *shorter;
}

void run(const TkOp& op, const TVMFFIAny* args) {
  TkValue values[TK_MAX_ARGUMENTS];
  for (int i = 0; i < op.parameter_count; ++i) values[i] = to_value(args[i], op, op.parameters[i]);
  DLTensor outputs[TK_MAX_OUTPUTS];
  for (int i = 0; i < op.output_count; ++i) {
    outputs[i] = *to_tensor(args[op.parameter_count + i], op, "out");
  }

#if TK_WITH_CUDA
  const DLDevice device = values[0].tensor->device;
  if (device.device_type == kDLCUDA && tk_cuda_unavailable_reason() == nullptr) {
    return run_on_gpu(op, values, outputs, device.device_id);
  }
#endif
  // The core reports bad arguments, and then why it cannot run.
  const TkContext context{};
  raise_on(tk_run(&op, values, outputs, &context));
}

int safe_call(void* whole_op, const TVMFFIAny* args, int32_t count, TVMFFIAny* result) noexcept {
  try {
    const TkOp& op = op_for(*static_cast<const TkOp*>(whole_op), count);
    run(op, args);
    const TVMFFIAny& out = args[op.parameter_count];
    if (out.type_index == kTVMFFITensor && tk_private_written_by(&op, 0) >= 0) {
      TVMFFIObjectIncRef(out.v_obj);
      *result = out;
    }
    return 0;
  } catch (const Error& error) {
    TVMFFIErrorSetRaisedFromCStr(error.kind, error.what());
  } catch (const std::exception& error) {
    TVMFFIErrorSetRaisedFromCStr("RuntimeError", error.what());
  }
  return -1;
}

[[maybe_unused]] const bool registered = [] {
  for (int row = 0; row < tk_op_count(); ++row) {
    const TkOp& op = whole_op_at(row);
    register_function(std::string("torch_kernels.") + op.name, safe_call, const_cast<TkOp*>(&op));
  }
  return true;
}();

}  // namespace
}  // namespace tk::tvm
