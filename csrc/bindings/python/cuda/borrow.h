// The consumer's half of DLPack's Python protocol.
#pragma once

#include <dlpack/dlpack.h>
#include <pybind11/pybind11.h>

#include <memory>

#include "bindings/python/stream.h"

namespace tk::python {

// Another library's tensor, whose memory stays valid until this is destroyed.
struct BorrowedTensor {
  DLTensor tensor;
  std::shared_ptr<void> owner;
};

// The producer orders `stream` after the work that writes the tensor.
BorrowedTensor borrow(pybind11::handle producer, Stream stream);

}  // namespace tk::python
