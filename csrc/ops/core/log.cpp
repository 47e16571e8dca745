#include "ops/core/log.h"

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <mutex>
#include <sstream>
#include <unordered_set>

namespace tk {
namespace {

void print(std::ostream& text, const Tensor& tensor) {
  text << tensor.dtype << tensor.shape;
  const TkOutput contiguous = contiguous_output(tensor.shape, tensor.dtype);
  for (int dim = 0; dim < tensor.rank(); ++dim) {
    if (tensor.shape[dim] > 1 && tensor.strides[dim] != contiguous.strides[dim]) {
      Shape strides;
      for (int i = 0; i < tensor.rank(); ++i) strides.append(tensor.strides[i]);
      text << " strides " << strides;
      return;
    }
  }
}

void print_arguments(std::ostream& text, const Signature& op, const Arguments& arguments) {
  for (int i = 0; i < op.parameter_count; ++i) {
    const auto named = [&]() -> std::ostream& {
      return text << (i > 0 ? ", " : "") << op.parameters[i].name << '=';
    };
    switch (op.parameters[i].kind) {
      case TK_TENSOR:
      case TK_OPTIONAL_TENSOR:
        if (const Tensor* tensor = arguments.optional_tensor(i)) print(named(), *tensor);
        break;
      case TK_FLOAT:
        named() << arguments.real(i);
        break;
      case TK_OPTIONAL_FLOAT:
        if (const auto real = arguments.optional_real(i)) named() << *real;
        break;
      case TK_INT:
      case TK_BOOL:
        named() << arguments.integer(i);
        break;
      case TK_OPTIONAL_DTYPE:
        if (const auto dtype = arguments.optional_dtype(i)) named() << *dtype;
        break;
    }
  }
}

}  // namespace

bool log_enabled() {
  static const bool enabled = [] {
    const char* value = std::getenv("TORCH_KERNELS_LOG");
    return value != nullptr && *value != '\0' && std::strcmp(value, "0") != 0;
  }();
  return enabled;
}

void log_call(const Signature& op, const Arguments& arguments, const char* kernel,
              const char* reason) {
  std::ostringstream text;
  text << "[torch_kernels] " << op.name << '(';
  print_arguments(text, op, arguments);
  text << ") -> " << kernel;
  if (reason != nullptr) text << " (" << reason << ')';
  text << '\n';

  static std::mutex mutex;
  static std::unordered_set<std::string> printed;
  const std::lock_guard lock(mutex);
  const auto [line, is_new] = printed.insert(text.str());
  if (is_new) std::fputs(line->c_str(), stderr);
}

}  // namespace tk
