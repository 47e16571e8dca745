// tvm-ffi's values as the core's arguments.
#pragma once

#include <torch_kernels/c_api.h>
#include <tvm/ffi/c_api.h>

#include <stdexcept>
#include <string>

namespace tk::tvm {

// `kind` is the name of the Python exception that it becomes.
class Error : public std::runtime_error {
 public:
  Error(const char* kind, const std::string& message) : std::runtime_error(message), kind(kind) {}
  const char* const kind;
};

// For initialisers, which have no caller to raise to: it prints a failure.
void register_function(const std::string& name, TVMFFISafeCallType call, void* state = nullptr);

// Both throw a TypeError that names the op and the argument.
const DLTensor* to_tensor(const TVMFFIAny& value, const TkOp& op, const char* name);
TkValue to_value(const TVMFFIAny& value, const TkOp& op, const TkParameter& parameter);

}  // namespace tk::tvm
