// An op's result, and the producer's half of DLPack's Python protocol.
#pragma once

#include <pybind11/pybind11.h>
#include <torch_kernels/c_api.h>

#include <memory>
#include <optional>

#include "bindings/python/stream.h"

namespace tk::python {

// Device memory that queued work may still be writing. Any thread may destroy it, GIL or not.
class Storage {
 public:
  virtual ~Storage() = default;
  virtual void* data() const = 0;
  // Orders `consumer` after that work. A consumer that names no stream does so itself.
  virtual void share_with(std::optional<Stream> consumer) = 0;
};

struct Array {
  TkOutput layout;
  int device;
  std::shared_ptr<Storage> storage;

  // Points into this object.
  DLTensor view() {
    return {storage->data(),
            {kDLCUDA, device},
            layout.ndim,
            layout.dtype,
            layout.shape,
            layout.strides,
            0};
  }
};

void define_array_class(pybind11::module_& module);

// `array` as an array of `example`'s library; as itself if that library has no from_dlpack.
pybind11::object to_library_of(pybind11::handle example, Array array);

}  // namespace tk::python
