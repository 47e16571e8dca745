// Raising Python's exceptions. Both functions need the GIL.
#pragma once

#include <pybind11/pybind11.h>
#include <torch_kernels/c_api.h>

#include <string>

namespace tk::python {

[[noreturn]] inline void raise_error(PyObject* type, const std::string& message) {
  PyErr_SetString(type, message.c_str());
  throw pybind11::error_already_set();
}

// Call it straight after the C API, while tk_last_error() is still about that call.
inline void raise_unless_ok(TkStatus status) {
  switch (status) {
    case TK_OK:
      return;
    case TK_INVALID_ARGUMENT:
      raise_error(PyExc_ValueError, tk_last_error());
    case TK_UNSUPPORTED:
      raise_error(PyExc_NotImplementedError, tk_last_error());
    case TK_OUT_OF_MEMORY:
      raise_error(PyExc_MemoryError, tk_last_error());
    default:
      raise_error(PyExc_RuntimeError, tk_last_error());
  }
}

}  // namespace tk::python
