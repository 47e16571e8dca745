#pragma once

#include <cstdint>

namespace tk::python {

// A cudaStream_t as the integer that DLPack's Python protocol passes around.
using Stream = uintptr_t;

// cudaStreamLegacy. The protocol forbids 0, whose meaning depends on compiler flags.
constexpr Stream kDefaultStream = 1;

}  // namespace tk::python
