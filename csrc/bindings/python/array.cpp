#include "bindings/python/array.h"

#include <pybind11/stl.h>

#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "bindings/python/capsule.h"
#include "bindings/python/dtype_names.h"

namespace py = pybind11;
using namespace pybind11::literals;

namespace tk::python {
namespace {

using IntPair = std::pair<int, int>;

template <class Managed>
py::capsule to_capsule(const Array& array) {
  struct Export {
    Array array;
    Managed managed;
  };
  auto owned = std::make_unique<Export>(Export{array, {}});
  Managed& managed = owned->managed;
  managed.dl_tensor = owned->array.view();
  managed.manager_ctx = owned.get();
  managed.deleter = [](Managed* self) { delete static_cast<Export*>(self->manager_ctx); };
  if constexpr (std::is_same_v<Managed, DLManagedTensorVersioned>) {
    // The oldest that can describe the array: FP8 came with 1.1.
    managed.version = {1, array.layout.dtype.code == kDLFloat8_e4m3fn ? 1u : 0u};
  }

  const PyCapsule_Destructor delete_unless_consumed = [](PyObject* capsule) {
    constexpr const char* name = CapsuleName<Managed>::kFresh;
    if (!PyCapsule_IsValid(capsule, name)) return;
    auto* unused = static_cast<Managed*>(PyCapsule_GetPointer(capsule, name));
    unused->deleter(unused);
  };
  py::capsule capsule(&managed, CapsuleName<Managed>::kFresh, delete_unless_consumed);
  owned.release();
  return capsule;
}

IntPair dlpack_device(const Array& array) { return {kDLCUDA, array.device}; }

std::optional<Stream> consumer_stream(std::optional<intptr_t> stream) {
  if (stream == -1) return std::nullopt;
  if (stream.value_or(0) < 0) throw py::value_error("stream must be a CUDA stream, -1 or None");
  return stream.value_or(0) == 0 ? kDefaultStream : static_cast<Stream>(*stream);
}

py::capsule export_array(const Array& array, std::optional<intptr_t> stream,
                         std::optional<IntPair> max_version, std::optional<IntPair> dl_device,
                         std::optional<bool> copy) {
  if (copy.value_or(false) || (dl_device && *dl_device != dlpack_device(array))) {
    throw py::buffer_error("an Array is only shared in place: import it, then copy or move it");
  }
  array.storage->share_with(consumer_stream(stream));
  return max_version && max_version->first >= DLPACK_MAJOR_VERSION
             ? to_capsule<DLManagedTensorVersioned>(array)
             : to_capsule<DLManagedTensor>(array);
}

py::tuple shape_of(const Array& array) {
  return py::cast(std::vector<int64_t>(array.layout.shape, array.layout.shape + array.layout.ndim));
}

// The array API's namespace where there is one (JAX); else the package of the type (torch) or,
// for a user's subclass, of a base. None if there is no such function.
py::object find_from_dlpack(py::handle example) {
  if (py::hasattr(example, "__array_namespace__")) {
    return py::getattr(example.attr("__array_namespace__")(), "from_dlpack", py::none());
  }
  const py::object find_module = py::handle(PyImport_GetModuleDict()).attr("get");
  for (py::handle type : py::type::handle_of(example).attr("__mro__")) {
    const std::string module = py::str(type.attr("__module__"));
    const py::object package = find_module(module.substr(0, module.find('.')));
    if (py::hasattr(package, "from_dlpack")) return package.attr("from_dlpack");
  }
  return py::none();
}

}  // namespace

void define_array_class(py::module_& module) {
  py::class_<Array>(module, "Array", "A result in GPU memory. Pass it to any from_dlpack.")
      .def_property_readonly("shape", &shape_of)
      .def_property_readonly("dtype", [](const Array& self) { return name_of(self.layout.dtype); })
      .def("__dlpack_device__", &dlpack_device)
      .def("__dlpack__", &export_array, py::kw_only(), "stream"_a = py::none(),
           "max_version"_a = py::none(), "dl_device"_a = py::none(), "copy"_a = py::none())
      .def("__repr__", [](const Array& self) {
        return py::str("Array(shape={}, dtype={}, device=cuda:{})")
            .format(shape_of(self), name_of(self.layout.dtype), self.device);
      });
}

py::object to_library_of(py::handle example, Array array) {
  py::object result = py::cast(std::move(array));
  const py::object from_dlpack = find_from_dlpack(example);
  return from_dlpack.is_none() ? result : from_dlpack(result);
}

}  // namespace tk::python
