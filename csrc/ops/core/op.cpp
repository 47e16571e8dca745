#include "ops/core/op.h"

#include <new>

#include "kernels/common/error.h"

namespace tk {

int Signature::written_by(int output) const {
  for (int i = 0; i < parameter_count; ++i) {
    if (parameters[i].is_written && output-- == 0) return i;
  }
  return -1;
}

Support Op::support(const Arguments& arguments, const TkOutput* outputs,
                    const Device& device) const {
  const Support best = supports(arguments, outputs, device);
  return {static_cast<Backend>(best.backend & backends), best.reason};
}

Arguments::Arguments(const Signature& op, const TkValue* values, int count) : op_(op) {
  if (values == nullptr) reject("the arguments are null");
  for (int i = 0; i < op.parameter_count; ++i) {
    const Parameter& parameter = op.parameters[i];
    values_[i] = i < count ? values[i] : parameter.default_value;
    if (parameter.kind != TK_TENSOR && parameter.kind != TK_OPTIONAL_TENSOR) continue;
    if (values_[i].tensor == nullptr) {
      if (parameter.kind == TK_TENSOR) reject(parameter.name, " is null, but needs a tensor");
      continue;
    }
    new (&tensors_[i]) Tensor(view_tensor(*values_[i].tensor, parameter.name, parameter.holds));
    has_tensor_[i] = true;
    require_same_device(tensors_[i], tensor(0));
  }
}

int Arguments::index_of(std::string_view name) const {
  for (int i = 0; i < op_.parameter_count; ++i) {
    if (name == op_.parameters[i].name) return i;
  }
  throw Error(TK_INTERNAL_ERROR, concat("it has no parameter ", name));
}

int Arguments::at_least(int lowest, int index) const {
  const int64_t value = integer(index);
  if (value < lowest || value > INT32_MAX) {
    reject(op_.parameters[index].name, " is ", value, ", but needs to be from ", lowest,
           " to 2^31 - 1");
  }
  return value;
}

int Arguments::choice(int index, std::initializer_list<const char*> names) const {
  const int64_t value = integer(index);
  if (value >= 0 && static_cast<size_t>(value) < names.size()) return value;
  std::string known;
  for (const char* const& name : names) {
    known += concat(known.empty() ? "" : ", ", &name - names.begin(), " (", name, ")");
  }
  reject(op_.parameters[index].name, " is ", value, ", but needs one of ", known);
}

std::optional<DType> Arguments::optional_dtype(int index) const {
  if (values_[index].dtype.bits == 0) return std::nullopt;
  return from_dlpack(values_[index].dtype, op_.parameters[index].name);
}

TkActivation Arguments::activation(int index) const {
  const int64_t code = integer(index);
  if (code < TK_ACTIVATION_NONE || code > TK_ACTIVATION_SQUARED_RELU) {
    reject(op_.parameters[index].name, " is ", code,
           ", but needs 0 (none), 1 (gelu), 2 (gelu_tanh), 3 (relu), 4 (silu), ",
           "5 (quick_gelu) or 6 (squared_relu)");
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
