// torch_kernels.dlpack: one Python function for each public row of the op table.
#include <pybind11/native_enum.h>
#include <pybind11/pybind11.h>
#include <torch_kernels/c_api.h>

#include <string>
#include <utility>
#include <vector>

#include "bindings/python/array.h"
#include "bindings/python/call.h"
#include "bindings/python/cuda/launch.h"
#include "bindings/python/errors.h"
#include "ops/core/binding_api.h"

namespace py = pybind11;

namespace tk::python {
namespace {

constexpr bool kWithCuda = TK_WITH_CUDA;

py::object run(const TkOp& op, const py::args& args, const py::kwargs& kwargs) {
  const Call call = parse_call(op, args, kwargs);
  if (const char* reason = tk_cuda_unavailable_reason()) {
    raise_error(PyExc_RuntimeError, std::string(op.name) + ": " + reason);
  }
  std::vector<Array> outputs;
  if constexpr (kWithCuda) outputs = launch(call);

  py::tuple results(outputs.size());
  for (size_t i = 0; i < outputs.size(); ++i) {
    results[i] = to_library_of(call.tensors[0], std::move(outputs[i]));
  }
  if (results.size() == 1) return results[0];
  return std::move(results);
}

void define_op(py::module_& module, const TkOp& op) {
  // inspect.signature reads a first line that ends in this way.
  const std::string doc = signature_of(op) + "\n--\n\nQueues " + op.name +
                          " on DLPack CUDA tensors, and returns " +
                          (op.output_count == 1 ? "a new array." : "a tuple of new arrays.");
  py::options options;
  options.disable_function_signatures();
  module.def(
      op.name,
      [&op](const py::args& args, const py::kwargs& kwargs) { return run(op, args, kwargs); },
      doc.c_str());
}

void define_module(py::module_& module) {
  // A checkout keeps one module per Python version beside a single core.
  if (tk_abi_version() != TK_ABI_VERSION || (tk_cuda_version() != 0) != kWithCuda) {
    throw py::import_error("torch_kernels.dlpack and its core are from different builds: rebuild");
  }
  module.doc() = "The ops of torch_kernels on any library's DLPack CUDA tensors, without torch.";
  define_array_class(module);
  py::native_enum<TkActivation>(module, "Activation", "enum.IntEnum")
      .value("NONE", TK_ACTIVATION_NONE)
      .value("GELU", TK_ACTIVATION_GELU)
      .value("GELU_TANH", TK_ACTIVATION_GELU_TANH)
      .value("RELU", TK_ACTIVATION_RELU)
      .value("SILU", TK_ACTIVATION_SILU)
      .value("QUICK_GELU", TK_ACTIVATION_QUICK_GELU)
      .value("SQUARED_RELU", TK_ACTIVATION_SQUARED_RELU)
      .finalize();
  for (int32_t i = 0; i < tk_op_count(); ++i) {
    const TkOp& op = whole_op_at(i);
    if (op.name[0] != '_') define_op(module, op);
  }
  module.def(
      "synchronize",
      [] {
        if constexpr (kWithCuda) synchronize();
      },
      "Waits for every queued op, and lets go of their inputs.");
}

}  // namespace
}  // namespace tk::python

PYBIND11_MODULE(dlpack, module) { tk::python::define_module(module); }
