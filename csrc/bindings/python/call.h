// Matches a Python call to a row of the op table.
#pragma once

#include <pybind11/pybind11.h>
#include <torch_kernels/c_api.h>

#include <array>
#include <string>

#include "bindings/python/stream.h"

namespace tk::python {

// Both arrays are indexed by parameter. Tensors are not borrowed yet, so their values are null.
struct Call {
  const TkOp* op;
  std::array<TkValue, TK_MAX_ARGUMENTS> values;
  std::array<pybind11::handle, TK_MAX_ARGUMENTS> tensors;
  int device;
  Stream stream;
};

// Raises TypeError as a Python function would, and ValueError unless all tensors share a GPU.
// The result refers to the objects in `args` and `kwargs`.
Call parse_call(const TkOp& op, const pybind11::args& args, const pybind11::kwargs& kwargs);

// Such as "gelu(x, approximate=False, *, stream=None)".
std::string signature_of(const TkOp& op);

}  // namespace tk::python
