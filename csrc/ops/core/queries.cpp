// What the bindings, the rewrite and the exporters ask before any call is made. None needs a GPU.
#include <cstdlib>
#include <string_view>

#include "ops/core/binding_api.h"
#include "ops/core/status.h"
#include "ops/core/table.h"

namespace {

// As for a GPU with this compute capability, wherever the tensors are.
tk::Device some_gpu(int arch) { return {-1, arch, 0}; }

}  // namespace

// Checks a call with all its arguments, and says what would serve it.
extern "C" TK_API TkStatus tk_private_call_support(const char* name, const TkValue* values,
                                                   int32_t arch, tk::Support* support) {
  return tk::guarded(name, [&] {
    const tk::Op& op = tk::row_of(tk_find_op(name));
    const tk::Arguments arguments(op, values, op.parameter_count);
    TkOutput outputs[TK_MAX_OUTPUTS];
    op.infer(arguments, outputs);
    *support = arch < tk::kOldestArch
                   ? tk::best_of(op.backends, arguments.tensor(0).dtype, some_gpu(arch))
                   : op.support(arguments, outputs, some_gpu(arch));
  });
}

// The same for the usual call whose operands have `dtype`.
extern "C" TK_API TkStatus tk_private_dtype_support(const char* name, DLDataType dtype,
                                                    int32_t arch, tk::Support* support) {
  return tk::guarded(name, [&] {
    const tk::Op& op = tk::row_of(tk_find_op(name));
    const tk::DType operands = tk::from_dlpack(dtype, op.parameters->name, op.parameters->holds);
    *support = tk::best_of(op.backends, operands, some_gpu(arch));
  });
}

bool tk_private_serves_a_gpu(const TkOp* op) {
  int arch = 0;
  if constexpr (tk::kWithCuda) arch = tk::newest_arch();
  // A call checks the setting, and raises if it is bad.
  const char* forced = std::getenv("TORCH_KERNELS_ARCH");
  if (forced != nullptr && *forced != '\0' && std::string_view(forced) != "sm_90") {
    arch = std::min(arch, tk::kOldestArch);
  }
  return tk::best_of(tk::row_of(op).backends, tk::DType::kFloat16, some_gpu(arch)).backend !=
         tk::kNoBackend;
}

int tk_private_written_by(const TkOp* op, int output) { return tk::row_of(op).written_by(output); }

bool tk_private_has_host_kernel(const TkOp* op) { return tk::row_of(op).run_on_host != nullptr; }
