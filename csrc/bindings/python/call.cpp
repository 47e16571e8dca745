#include "bindings/python/call.h"

#include <optional>
#include <utility>

#include "bindings/python/dtype_names.h"

namespace py = pybind11;

namespace tk::python {
namespace {

struct Argument {
  const TkOp& op;
  const char* name;
  py::handle object;

  std::string must(const std::string& need, const std::string& got) const {
    return std::string(op.name) + ": " + name + " must be " + need + ", got " + got;
  }

  [[noreturn]] void wrong_type(const char* need) const {
    throw py::type_error(must(need, Py_TYPE(object.ptr())->tp_name));
  }

  template <class T>
  T as(const char* need, bool convert) const {
    py::detail::make_caster<T> caster;
    if (!caster.load(object, convert)) wrong_type(need);
    return py::detail::cast_op<T>(caster);
  }
};

// Takes "float32", and equally torch.float32, numpy.float32 or an array's dtype.
DLDataType to_dtype(const Argument& argument) {
  if (argument.object.is_none()) return {};
  const std::string text = py::str(py::getattr(argument.object, "__name__", argument.object));
  if (auto dtype = dtype_named(text.substr(text.rfind('.') + 1))) return *dtype;
  throw py::value_error(argument.must("float16, bfloat16, float32 or float64", text));
}

Stream to_stream(const Argument& argument) {
  if (!argument.object || argument.object.is_none()) return kDefaultStream;
  const Stream stream =
      py::hasattr(argument.object, "__cuda_stream__")
          ? argument.object.attr("__cuda_stream__")().cast<std::pair<int, Stream>>().second
          : argument.as<Stream>("a stream object or its non-negative handle", false);
  return stream == 0 ? kDefaultStream : stream;
}

int gpu_of(const Argument& tensor) {
  if (!py::hasattr(tensor.object, "__dlpack_device__")) tensor.wrong_type("a DLPack tensor");
  const py::tuple device = tensor.object.attr("__dlpack_device__")();
  const int type = device[0].cast<int>();
  if (type == kDLCUDA || type == kDLCUDAManaged) return device[1].cast<int>();
  const bool on_cpu = type == kDLCPU || type == kDLCUDAHost;
  throw py::value_error(tensor.must(
      "a CUDA tensor", on_cpu ? "a CPU tensor" : "DLPack device type " + std::to_string(type)));
}

// One object per parameter, null where the caller gave none.
std::array<py::handle, TK_MAX_ARGUMENTS> match(const TkOp& op, const py::args& args,
                                               const py::kwargs& kwargs) {
  const auto error = [&](const std::string& problem) {
    return py::type_error(signature_of(op) + " " + problem);
  };
  const size_t count = op.parameter_count;
  if (args.size() > count) throw error("got too many positional arguments");

  std::array<py::handle, TK_MAX_ARGUMENTS> objects;
  for (size_t i = 0; i < args.size(); ++i) objects[i] = PyTuple_GET_ITEM(args.ptr(), i);
  for (auto [key, object] : kwargs) {
    const std::string name = py::str(key);
    if (name == "stream") continue;
    size_t i = 0;
    while (i < count && name != op.parameters[i].name) ++i;
    if (i == count) throw error("got an unexpected keyword argument '" + name + "'");
    if (objects[i]) throw error("got multiple values for argument '" + name + "'");
    objects[i] = object;
  }
  for (size_t i = 0; i < count; ++i) {
    if (objects[i] || op.parameters[i].has_default) continue;
    throw error("is missing the argument '" + std::string(op.parameters[i].name) + "'");
  }
  return objects;
}

// Tensors are only noted here; common_gpu checks them.
void convert(Call& call, int index, py::handle object) {
  const TkParameter& parameter = call.op->parameters[index];
  const Argument argument{*call.op, parameter.name, object};
  TkValue& value = call.values[index];
  switch (parameter.kind) {
    case TK_TENSOR:
    case TK_OPTIONAL_TENSOR:
      value.tensor = nullptr;
      if (parameter.kind == TK_TENSOR || !object.is_none()) call.tensors[index] = object;
      break;
    case TK_FLOAT:
      value.real = argument.as<double>("a number", true);
      break;
    case TK_OPTIONAL_FLOAT:
      value = object.is_none() ? TkValue{.integer = TK_ABSENT_FLOAT}
                               : TkValue{.real = argument.as<double>("a number or None", true)};
      break;
    case TK_INT:
      value.integer = argument.as<int64_t>("an int", false);
      break;
    case TK_BOOL:  // never by truth value: PyTorch's approximate="none" would mean true
      value.integer = argument.as<bool>("a bool", false);
      break;
    case TK_OPTIONAL_DTYPE:
      value.dtype = to_dtype(argument);
      break;
  }
}

int common_gpu(const Call& call) {
  std::optional<int> common;
  for (int i = 0; i < call.op->parameter_count; ++i) {
    if (!call.tensors[i]) continue;
    const Argument tensor{*call.op, call.op->parameters[i].name, call.tensors[i]};
    const int gpu = gpu_of(tensor);
    if (common && gpu != *common) {
      throw py::value_error(tensor.must("on cuda:" + std::to_string(*common) + " like the others",
                                        "cuda:" + std::to_string(gpu)));
    }
    common = gpu;
  }
  return common.value();
}

py::object default_of(const TkParameter& parameter) {
  const TkValue value = parameter.default_value;
  switch (parameter.kind) {
    case TK_FLOAT:
      return py::float_(value.real);
    case TK_INT:
      return py::int_(value.integer);
    case TK_BOOL:
      return py::bool_(value.integer != 0);
    default:
      return py::none();
  }
}

}  // namespace

Call parse_call(const TkOp& op, const py::args& args, const py::kwargs& kwargs) {
  const auto objects = match(op, args, kwargs);
  Call call{};
  call.op = &op;
  for (int i = 0; i < op.parameter_count; ++i) {
    if (objects[i]) {
      convert(call, i, objects[i]);
    } else {
      call.values[i] = op.parameters[i].default_value;
    }
  }
  call.stream = to_stream({op, "stream", PyDict_GetItemString(kwargs.ptr(), "stream")});
  call.device = common_gpu(call);
  return call;
}

std::string signature_of(const TkOp& op) {
  std::string text = std::string(op.name) + "(";
  for (int i = 0; i < op.parameter_count; ++i) {
    const TkParameter& parameter = op.parameters[i];
    text += parameter.name;
    if (parameter.has_default) text += "=" + std::string(py::repr(default_of(parameter)));
    text += ", ";
  }
  return text + "*, stream=None)";
}

}  // namespace tk::python
