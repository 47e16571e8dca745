#include "bindings/python/cuda/borrow.h"

#include <string>

#include "bindings/python/capsule.h"

namespace py = pybind11;
using namespace pybind11::literals;

namespace tk::python {
namespace {

py::object request_capsule(py::handle producer, Stream stream) {
  const py::object request = producer.attr("__dlpack__");
  try {
    return request("stream"_a = stream,
                   "max_version"_a = py::make_tuple(DLPACK_MAJOR_VERSION, DLPACK_MINOR_VERSION));
  } catch (const py::error_already_set& error) {
    if (!error.matches(PyExc_TypeError)) throw;
  }
  return request("stream"_a = stream);  // producers older than DLPack 1.0 know no max_version
}

// Null when the capsule is of another kind.
template <class Managed>
std::shared_ptr<Managed> consume(py::handle capsule) {
  using Name = CapsuleName<Managed>;
  if (!PyCapsule_IsValid(capsule.ptr(), Name::kFresh)) return nullptr;
  auto* managed = static_cast<Managed*>(PyCapsule_GetPointer(capsule.ptr(), Name::kFresh));
  PyCapsule_SetName(capsule.ptr(), Name::kUsed);
  return {managed, [](Managed* self) {
            if (self->deleter) self->deleter(self);
          }};
}

BorrowedTensor unpack(py::handle capsule) {
  if (auto managed = consume<DLManagedTensorVersioned>(capsule)) {
    if (managed->version.major != DLPACK_MAJOR_VERSION) {
      throw py::buffer_error("__dlpack__ gave a tensor of DLPack " +
                             std::to_string(managed->version.major) + ", newer than asked for");
    }
    return {managed->dl_tensor, managed};
  }
  if (auto managed = consume<DLManagedTensor>(capsule)) return {managed->dl_tensor, managed};
  throw py::buffer_error("__dlpack__ must return an unused DLPack capsule, got " +
                         std::string(py::repr(capsule)));
}

}  // namespace

BorrowedTensor borrow(py::handle producer, Stream stream) {
  BorrowedTensor borrowed = unpack(request_capsule(producer, stream));
  DLDeviceType& device_type = borrowed.tensor.device.device_type;
  if (device_type == kDLCUDAManaged) device_type = kDLCUDA;  // the same, to a kernel
  return borrowed;
}

}  // namespace tk::python
