// The capsule names of DLPack's Python protocol. A consumer takes ownership by renaming.
#pragma once

#include <dlpack/dlpack.h>

namespace tk::python {

template <class Managed>
struct CapsuleName;

template <>
struct CapsuleName<DLManagedTensor> {
  static constexpr const char* kFresh = "dltensor";
  static constexpr const char* kUsed = "used_dltensor";
};

template <>
struct CapsuleName<DLManagedTensorVersioned> {
  static constexpr const char* kFresh = "dltensor_versioned";
  static constexpr const char* kUsed = "used_dltensor_versioned";
};

}  // namespace tk::python
