// Private entry points for the bridges, which choose what runs our kernels before any call is made.
#include <cstdlib>
#include <string_view>

#include "kernels/common/error.h"
#include "ops/binding_api.h"
#include "ops/op.h"
#include "ops/status.h"

// The route that tk_plan would give on a Hopper GPU, wherever the tensors are.
extern "C" TK_API TkStatus tk_private_route_on_hopper(const char* name, const TkValue* values,
                                                      TkRoute* route) {
  return tk::guarded(name, [&] {
    const auto* op = static_cast<const tk::Op*>(tk_find_op(name));
    if (op == nullptr) tk::reject("is not in the op table");
    const tk::Arguments arguments(*op, values);
    TkOutput outputs[TK_MAX_OUTPUTS];
    op->infer(arguments, outputs);
    *route = op->supports(arguments, outputs, tk::Device{-1, 90, 0}).route;
  });
}

bool tk_private_needs_hopper(const char* name) {
  const TkOp* op = tk_find_op(name);
  for (const tk::OpFamily& family : {tk::kGroupedGemmOps, tk::kScaledGemmOps, tk::kConvOps}) {
    for (int row = 0; row < family.count; ++row) {
      if (op == &family.rows[row]) return true;
    }
  }
  return false;
}

bool tk_private_serves_hopper() {
  const char* forced = std::getenv("TORCH_KERNELS_ARCH");
  if (forced != nullptr && *forced != '\0' && std::string_view(forced) != "sm_90") return false;
  if constexpr (tk::kWithCuda) return tk::newest_arch() == 90;
  return false;
}
