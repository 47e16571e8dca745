// A private entry point for exporters, which choose nodes for a GPU that they may not have.
#include "kernels/common/error.h"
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
    *route = op->supports(arguments, outputs, tk::Device{-1, 90, 0, {}}).route;
  });
}
