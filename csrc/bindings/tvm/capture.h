// Scratch memory for a call that is being captured in a CUDA graph.
#pragma once

#include "bindings/tvm/convert.h"

namespace tk::tvm {

// From `tvm_bridge.allocate`. A pool would put nodes between the kernels, and end their overlap.
class LentScratch {
 public:
  LentScratch() = default;
  LentScratch(const LentScratch&) = delete;
  LentScratch& operator=(const LentScratch&) = delete;
  ~LentScratch();

  // `context` as it is, unless the capture has such a function.
  TkContext in_place_of(TkContext context, int device);

 private:
  TVMFFIObjectHandle function_ = nullptr;
  TVMFFIAny tensor_{};
};

}  // namespace tk::tvm
