#include "ops/op.h"

#include "kernels/common/error.h"

namespace tk {

const std::vector<const Op*>& op_table() {
  static const std::vector<const Op*> rows = [] {
    std::vector<const Op*> all;
    for (const OpFamily& family : {kGemmOps, kLinearOps, kActivationOps, kMlpOps, kMultiLinearOps,
                                   kLossOps, kNormOps, kRopeOps, kAttentionOps, kGroupedGemmOps,
                                   kScaledGemmOps, kConvOps, kBatchNormOps, kQuantizeOps}) {
      for (int i = 0; i < family.count; ++i) all.push_back(family.rows + i);
    }
    return all;
  }();
  return rows;
}

Arguments::Arguments(const Op& op, const TkValue* values) : op_(op), values_(values) {
  if (values == nullptr) reject("the arguments are null");
  for (int i = 0; i < op.parameter_count; ++i) {
    const TkParameter& parameter = op.parameters[i];
    if (parameter.kind != TK_TENSOR && parameter.kind != TK_OPTIONAL_TENSOR) continue;
    if (values[i].tensor == nullptr) {
      if (parameter.kind == TK_TENSOR) reject(parameter.name, " is null, but needs a tensor");
      continue;
    }
    const Holds holds = op.holds != nullptr ? op.holds(i) : Holds::kReals;
    const Tensor& added =
        tensors_[i].emplace(view_tensor(*values[i].tensor, parameter.name, holds));
    require_same_device(added, tensor(0));
  }
}

std::optional<DType> Arguments::optional_dtype(int index) const {
  if (values_[index].dtype.bits == 0) return std::nullopt;
  return from_dlpack(values_[index].dtype, op_.parameters[index].name);
}

TkActivation Arguments::activation(int index) const {
  const int64_t code = integer(index);
  if (code < TK_ACTIVATION_NONE || code > TK_ACTIVATION_SILU) {
    reject(op_.parameters[index].name, " is ", code,
           ", but needs 0 (none), 1 (gelu), 2 (gelu_tanh), 3 (relu) or 4 (silu)");
  }
  return static_cast<TkActivation>(code);
}

void* Call::allocate_scratch(size_t bytes) const {
  if (bytes == 0) return nullptr;
  if (context.allocate == nullptr) {
    throw Error(TK_OUT_OF_MEMORY, concat("this call needs ", bytes, " bytes of scratch memory, ",
                                         "but the context has no allocator"));
  }
  void* memory = context.allocate(context.allocator_state, bytes);
  if (memory == nullptr) {
    throw Error(TK_OUT_OF_MEMORY,
                concat(kOutOfMemory, "Tried to allocate ", bytes, " bytes of scratch memory"));
  }
  return memory;
}

}  // namespace tk
