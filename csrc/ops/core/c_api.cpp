#include <torch_kernels/c_api.h>

#include <algorithm>
#include <string>

#include "kernels/gemm/plan/block_size.h"
#include "ops/core/binding_api.h"
#include "ops/core/log.h"
#include "ops/core/status.h"
#include "ops/core/table.h"
#include "ops/gemm/gemm_options.h"

namespace tk {
namespace {

thread_local std::string last_kernel;

const char* subject(const TkOp* op) { return op != nullptr ? op->name : "torch_kernels"; }

Support find_support(const Op& op, const Arguments& arguments, const TkOutput* outputs) {
  if (arguments.device().device_type != kDLCUDA) {
    return {kNoBackend, "the kernels need CUDA tensors"};
  }
  const char* unavailable = tk_cuda_unavailable_reason();
  if constexpr (kWithCuda) {
    if (unavailable == nullptr) {
      const Device& device = query_device(arguments.device().device_id);
      if (device.failure != nullptr) return {kNoBackend, device.failure};
      return op.support(arguments, outputs, device);
    }
  }
  return {kNoBackend, unavailable};
}

void require_data(const Tensor& tensor) {
  if (tensor.shape.is_empty()) return;
  if (tensor.data == nullptr) reject(tensor.name, " has a null data pointer");
  if (reinterpret_cast<uintptr_t>(tensor.data) % size_of(tensor.dtype) != 0) {
    reject(tensor.name, " needs an address that is a multiple of its element size");
  }
}

Tensor view_output(const DLTensor& given, const TkOutput& wanted, const Arguments& arguments) {
  const Tensor out = view_tensor(given, "out", Holds::kAnything);
  require_same_device(out, arguments.tensor(0));
  require_data(out);
  const Shape shape = shape_of(wanted);
  if (!(out.shape == shape)) reject("out has shape ", out.shape, ", but needs ", shape);
  const DType dtype = from_dlpack(wanted.dtype, "out", Holds::kAnything);
  if (out.dtype != dtype) reject("out has dtype ", out.dtype, ", but needs ", dtype);
  require_distinct_elements(out);
  return out;
}

// A kernel's threads would read what others have already overwritten.
void require_safe_write(const Op& op, const Arguments& arguments, int written, const Tensor& out) {
  const Tensor& old = arguments.tensor(written);
  bool is_in_place = out.data == old.data;
  for (int back = 0; back < out.rank(); ++back) {
    is_in_place &= out.stride_from_end(back) == old.stride_from_end(back);
  }
  for (int i = 0; i < op.parameter_count; ++i) {
    const Tensor* input = arguments.optional_tensor(i);
    if (op.parameters[i].is_written && i != written) continue;  // these may be interleaved
    if (input != nullptr && !(i == written && is_in_place) && input->overlaps(out)) {
      reject(input->name, " overlaps the memory that the new ", old.name, " is written to");
    }
  }
}

// A call whose arguments and outputs fit the op and each other.
struct CheckedCall {
  CheckedCall(const TkOp* handle, const TkValue* values, const DLTensor* given)
      : op(row_of(handle)), arguments(op, values, handle->parameter_count) {
    if (given == nullptr) reject("out is null, but needs a tensor");
    op.infer(arguments, wanted);
    for (int i = 0; i < op.parameter_count; ++i) {
      if (const Tensor* input = arguments.optional_tensor(i)) require_data(*input);
    }
    for (int i = 0; i < op.output_count; ++i) {
      outputs[i] = view_output(given[i], wanted[i], arguments);
      if (const int written = op.written_by(i); written >= 0) {
        require_safe_write(op, arguments, written, outputs[i]);
      }
    }
  }

  const Op& op;
  Arguments arguments;
  TkOutput wanted[TK_MAX_OUTPUTS];
  Tensor outputs[TK_MAX_OUTPUTS];
};

void run(const TkOp* handle, const TkValue* values, const DLTensor* given, const TkContext* context,
         const TkGemmOptions& options = {}, bool asserts = false) {
  if (context == nullptr) reject("the context is null");
  const auto& [op, arguments, wanted, outputs] = CheckedCall(handle, values, given);
  const Support support = restrict_to(options.backend, find_support(op, arguments, wanted));
  if (support.backend == kNoBackend) throw Error(TK_UNSUPPORTED, support.reason);

  if (std::all_of(outputs, outputs + op.output_count,
                  [](const Tensor& output) { return output.shape.is_empty(); })) {
    last_kernel = "none";
  } else if constexpr (kWithCuda) {
    const Device& card = query_device(arguments.device().device_id);
    const DeviceGuard guard(card.ordinal);
    const Queue queue{share_of(card, context->stream), context->stream};
    last_kernel =
        op.launch({arguments, outputs, support.backend, queue, *context, options.block, asserts});
  }
  if (log_enabled()) log_call(op, arguments, last_kernel.c_str(), support.reason);
}

}  // namespace
}  // namespace tk

TkStatus tk_plan(const TkOp* op, const TkValue* values, TkPlan* plan) {
  return tk::guarded(tk::subject(op), [&] {
    const tk::Op& row = tk::row_of(op);
    if (plan == nullptr) tk::reject("the plan is null");
    const tk::Arguments arguments(row, values, op->parameter_count);
    row.infer(arguments, plan->outputs);
    const tk::Support support = tk::find_support(row, arguments, plan->outputs);
    plan->route = support.route();
    plan->reason = support.reason;
  });
}

TkStatus tk_run(const TkOp* op, const TkValue* values, const DLTensor* outputs,
                const TkContext* context) {
  return tk::guarded(tk::subject(op), [&] { tk::run(op, values, outputs, context); });
}

TkStatus tk_private_run_asserting(const TkOp* op, const TkValue* values, const DLTensor* outputs,
                                  const TkContext* context) {
  return tk::guarded(tk::subject(op),
                     [&] { tk::run(op, values, outputs, context, {}, /*asserts=*/true); });
}

TkStatus tk_gemm(const TkContext* context, const DLTensor* a, const DLTensor* b, const DLTensor* c,
                 double alpha, double beta, const DLTensor* out) {
  const TkGemmOptions defaults{};
  return tk_gemm_with_options(context, a, b, c, alpha, beta, out, &defaults);
}

TkStatus tk_gemm_with_options(const TkContext* context, const DLTensor* a, const DLTensor* b,
                              const DLTensor* c, double alpha, double beta, const DLTensor* out,
                              const TkGemmOptions* options) {
  const TkValue values[] = {{.tensor = a},  {.tensor = b},
                            {.tensor = c},  {.real = alpha},
                            {.real = beta}, {.dtype = out ? out->dtype : DLDataType{}}};
  return tk::guarded("gemm", [&] {
    tk::require_valid(options);
    tk::run(tk_find_op("gemm"), values, out, context, *options);
  });
}

int32_t tk_gemm_block_sizes(TkBlockSize* sizes, int32_t capacity) {
  const auto& built = tk::gemm::built_block_sizes();
  if (sizes != nullptr) std::copy_n(built.sizes, std::clamp(capacity, 0, built.count), sizes);
  return built.count;
}

TkStatus tk_linear(const TkContext* context, const DLTensor* x, const DLTensor* weight,
                   const DLTensor* bias, const DLTensor* residual, TkActivation activation,
                   const DLTensor* out) {
  const TkValue values[] = {{.tensor = x},
                            {.tensor = weight},
                            {.tensor = bias},
                            {.tensor = residual},
                            {.integer = activation}};
  return tk_run(tk_find_op("linear"), values, out, context);
}

TkStatus tk_gelu(const TkContext* context, const DLTensor* x, int32_t approximate,
                 const DLTensor* out) {
  const TkValue values[] = {{.tensor = x}, {.integer = approximate}};
  return tk_run(tk_find_op("gelu"), values, out, context);
}

const char* tk_last_kernel(void) { return tk::last_kernel.c_str(); }

// For the kernels that the Python package launches itself.
extern "C" TK_API TkStatus tk_private_record_kernel(const char* name) {
  return tk::guarded("record_kernel", [&] { tk::last_kernel = name; });
}

extern "C" TK_API int32_t tk_private_sm_count([[maybe_unused]] int32_t ordinal,
                                              [[maybe_unused]] void* stream) {
  int32_t count = 0;
  if constexpr (tk::kWithCuda) {
    tk::guarded("sm_count", [&] {
      const tk::DeviceGuard guard(ordinal);
      count = tk::share_of(tk::query_device(ordinal), stream).sm_count;
    });
  }
  return count;
}

TkStatus tk_log_fallback(const TkOp* op, const TkValue* values, const TkPlan* plan) {
  if (!tk::log_enabled()) return TK_OK;
  return tk::guarded(tk::subject(op), [&] {
    const tk::Op& row = tk::row_of(op);
    if (plan == nullptr) tk::reject("the plan is null");
    tk::log_call(row, tk::Arguments(row, values, op->parameter_count), "reference", plan->reason);
  });
}

int32_t tk_abi_version(void) { return TK_ABI_VERSION; }

int32_t tk_cuda_version(void) {
  if constexpr (tk::kWithCuda) return tk::cuda_runtime_version();
  return 0;
}

const char* tk_cuda_unavailable_reason(void) {
  if constexpr (tk::kWithCuda) return tk::cuda_failure();
  return "this is a CPU-only build; reinstall on a machine with an NVIDIA GPU, or with "
         "FORCE_CUDA=1";
}

TkStatus tk_private_run_on_host(const TkOp* op, const TkValue* values, const DLTensor* given,
                                const tk::HostThreads* threads) {
  return tk::guarded(tk::subject(op), [&] {
    const tk::CheckedCall call(op, values, given);
    tk::last_kernel = call.op.run_on_host(call.arguments, call.outputs, *threads);
    if (tk::log_enabled()) tk::log_call(call.op, call.arguments, tk::last_kernel.c_str(), nullptr);
  });
}
